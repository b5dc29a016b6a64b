//! The order of a folder's images: that of their paths, with numbers by their value.

use std::path::{Path, PathBuf};

/// A name cut where its digits start and end. The parts at odd places are the numbers.
fn parts(name: &str) -> Vec<&str> {
    let mut parts = Vec::new();
    let mut rest = name;
    while !rest.is_empty() {
        let wants_digits = parts.len() % 2 == 1;
        let end = rest.find(|c: char| c.is_ascii_digit() != wants_digits).unwrap_or(rest.len());
        parts.push(&rest[..end]);
        rest = &rest[end..];
    }
    parts
}

/// Text that sorts as the name should: each number is led by its length, in a form that sorts as a digit does.
fn sort_key(name: &str) -> String {
    let part = |(at, part): (usize, &str)| {
        let digits = part.trim_start_matches('0');
        if at % 2 == 0 { part.to_owned() } else { format!("{:04}{digits}", digits.len()) }
    };
    parts(name).into_iter().enumerate().map(part).collect()
}

/// Puts `2.png` before `10.png`.
pub(super) fn sort(files: &mut [PathBuf]) {
    files
        .sort_by_cached_key(|file| Vec::from_iter(file.iter().map(|name| sort_key(&name.to_string_lossy()))));
}

/// Whether programs disagree on the order of these two names, and neither is plainly right.
fn is_disputed(first: &str, second: &str) -> bool {
    if sort_key(&first.to_lowercase()) > sort_key(&second.to_lowercase()) {
        return true;
    }
    let [first_parts, second_parts] = [first, second].map(parts);
    let Some(at) = first_parts.iter().zip(&second_parts).position(|(a, b)| a != b).filter(|at| at % 2 == 1)
    else {
        return false;
    };
    // In 3fa9 and 12b0 the digits count nothing, and 0.25 comes before 0.5.
    let runs_into_letters = |parts: &[&str]| {
        parts.get(at + 1).is_some_and(|text| text.starts_with(char::is_alphabetic)) && parts.len() > at + 2
    };
    let is_code = (runs_into_letters(&first_parts) || runs_into_letters(&second_parts))
        && first_parts.get(at + 1) != second_parts.get(at + 1);
    let is_fraction = at > 1 && first_parts[at - 1] == ".";
    first > second && (is_code || is_fraction)
}

/// Two neighbours among the sorted `files` whose order a list of targets may well have the other way round.
pub(super) fn disputed(files: &[PathBuf]) -> Option<[&Path; 2]> {
    let is_unclear = |pair: &&[PathBuf]| {
        let names = pair[0].iter().zip(&pair[1]).find(|(a, b)| a != b);
        names.is_some_and(|(a, b)| is_disputed(&a.to_string_lossy(), &b.to_string_lossy()))
    };
    files.windows(2).find(is_unclear).map(|pair| [&*pair[0], &*pair[1]])
}
