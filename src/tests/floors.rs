//! The layout of the source: folders are floors, and a type's name means one thing.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// A folder imports only from those with a lower number.
const FLOORS: [(&str, usize); 11] = [
    ("base", 0),
    ("program", 1),
    ("graph", 2),
    ("system", 3),
    ("backend", 4),
    ("model", 4),
    ("optimizer", 4),
    ("engine", 5),
    ("data", 6),
    ("fit", 7),
    ("language", 8),
];

/// Each Rust file under `folder` with its text, tests and comments left out.
fn sources(folder: &Path) -> Vec<(PathBuf, String)> {
    let mut found = Vec::new();
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.file_stem().is_some_and(|stem| stem == "tests") {
            continue;
        } else if path.is_dir() {
            found.extend(sources(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = std::fs::read_to_string(&path).unwrap();
            let lines = text.lines().take_while(|line| *line != "mod tests {");
            found.push((
                path,
                lines.filter(|line| !line.trim().starts_with("//")).collect::<Vec<_>>().join("\n"),
            ));
        }
    }
    found
}

fn source_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

fn first_word(text: &str) -> &str {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
}

#[test]
fn each_folder_imports_only_from_the_floors_below_it() {
    let floor = |name: &str| FLOORS.iter().find(|(listed, _)| *listed == name).map(|(_, floor)| *floor);
    let mut wrong = Vec::new();
    for (folder, folder_floor) in FLOORS {
        for (path, text) in sources(&source_folder().join(folder)) {
            // A name that is no floor is one of the re-exports of `lib.rs`.
            let imports = text.split("crate::").skip(1).map(first_word);
            let upward = imports
                .filter(|&name| name != folder && floor(name).is_none_or(|other| other >= folder_floor));
            wrong.extend(upward.map(|name| format!("{} uses crate::{name}", path.display())));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn every_folder_has_a_floor() {
    let known = |name: &str| {
        ["cli", "tests", "lib.rs"].contains(&name) || FLOORS.iter().any(|(listed, _)| *listed == name)
    };
    for entry in std::fs::read_dir(source_folder()).unwrap() {
        let name = entry.unwrap().file_name();
        assert!(known(name.to_str().unwrap()), "{name:?}");
    }
}

#[test]
fn no_two_types_share_a_name() {
    let mut places: BTreeMap<String, Vec<PathBuf>> = BTreeMap::new();
    for (path, text) in sources(&source_folder()) {
        for line in text.lines() {
            let line =
                line.strip_prefix("pub").and_then(|rest| rest.split_once(' ')).map_or(line, |(_, rest)| rest);
            let declared =
                ["struct ", "enum ", "trait ", "type "].iter().find_map(|kind| line.strip_prefix(kind));
            declared
                .into_iter()
                .for_each(|rest| places.entry(first_word(rest).to_owned()).or_default().push(path.clone()));
        }
    }
    assert!(places.contains_key("Solver"));
    places.retain(|_, paths| paths.len() > 1);
    assert!(places.is_empty(), "{places:#?}");
}
