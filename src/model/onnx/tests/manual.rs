//! The manual's table of operations is made from the importer's own.

use crate::graph::functions::FUNCTIONS;
use crate::model::onnx::operators::table::{OPERATORS, OTHERS};

const HEADER: &str = "| Kind | ONNX operators |\n|---|---|\n";

fn table() -> String {
    let mut text = String::new();
    for (kind, rows) in OPERATORS {
        let mut names = Vec::from_iter(rows.iter().map(|row| row.0));
        if *kind == "Element-wise" {
            names
                .extend(FUNCTIONS.iter().filter(|function| !function.internal).map(|function| function.name));
            names.sort_unstable();
            names.dedup();
        }
        text += &format!("| {kind} | {} |\n", names.join(", "));
    }
    let others = Vec::from_iter(OTHERS.iter().map(|(domain, row)| format!("{} of `{domain}`", row.0)));
    text + &format!("| Other domains | {} |\n", others.join(", "))
}

/// With `NILGRAD_UPDATE_MANUAL` set, it rewrites the table first.
#[test]
fn the_manual_lists_exactly_the_supported_operators() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/models.md");
    let manual = std::fs::read_to_string(path).unwrap().replace("\r\n", "\n");
    let (before, rest) = manual.split_once(HEADER).unwrap();
    let (listed, after) = rest.split_at(rest.find("\n\n").unwrap() + 1);
    if std::env::var_os("NILGRAD_UPDATE_MANUAL").is_some() {
        return std::fs::write(path, [before, HEADER, &table(), after].concat()).unwrap();
    }
    assert_eq!(listed, table(), "run this test with NILGRAD_UPDATE_MANUAL=1");
}
