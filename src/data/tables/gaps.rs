//! Tells a word that marks a missing value from one that is a name, as `NA` is for North America.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Result, bail};

use super::column::Column;
use super::number;
use crate::data::messages::quoted;

/// Whether a cell marks a gap where a number, a date or a time should be.
pub(crate) fn is_gap(cell: &str) -> bool {
    const MORE: [&str; 10] = ["none", "<na>", "nat", "n.a.", "(null)", "\\n", ".", "--", "–", "—"];
    number::is_missing(cell) || MORE.iter().any(|word| cell.eq_ignore_ascii_case(word))
}

/// Whether a cell can mark a gap among names. No program writes one as `Na` or `Nan`, and `None` and a dash are
/// answers as often as not.
pub(super) fn may_be_gap(cell: &str) -> bool {
    cell == "<NA>" || number::is_missing(cell) && !["Na", "Nan", "-"].contains(&cell)
}

/// Whether such a word looks like one of the names beside it: `NA` beside `EU`, or `?` beside `!`.
pub(super) fn is_code_among<'a>(word: &str, names: impl IntoIterator<Item = &'a str>) -> bool {
    let is_alike = |name: &str| match word {
        "NA" => (2..=5).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_uppercase()),
        "na" => name.len() == 2 && name.bytes().all(|byte| byte.is_ascii_lowercase()),
        "?" => name.len() == 1 && name.bytes().all(|byte| byte.is_ascii_punctuation()),
        _ => false,
    };
    names.into_iter().any(|name| !is_gap(name) && is_alike(name))
}

/// The cells that mark a missing target, in a column whose names are to become the classes.
pub(crate) fn among_new_classes(column: &Column) -> Result<HashSet<&str>> {
    if column.is_numeric() && column.filled().next().is_some() || column.is_truth() {
        // "None" beside 1 and 2 can be a third answer.
        return match column.cells().find(|&cell| cell.eq_ignore_ascii_case("none")) {
            Some(word) => Err(undecided(column, word)),
            None => Ok(column.cells().filter(|cell| is_gap(cell)).collect()),
        };
    }
    let mut counts = BTreeMap::<&str, usize>::new();
    column.cells().filter(|cell| !cell.is_empty()).for_each(|cell| *counts.entry(cell).or_default() += 1);
    let (words, names): (BTreeMap<_, _>, BTreeMap<_, _>) =
        counts.into_iter().partition(|(cell, _)| may_be_gap(cell));
    let named_rows: usize = names.values().sum();
    let mut gaps = HashSet::from([""]);
    for (word, rows) in words {
        let is_code = is_code_among(word, names.keys().copied());
        // Half as many rows as an average class has.
        let is_common = 2 * rows * names.len() >= named_rows;
        let is_gap_elsewhere = column.origin().gap_words.contains(word);
        match (is_code, is_common && !is_gap_elsewhere) {
            (true, true) => {}
            (false, false) => _ = gaps.insert(word),
            _ => bail!(undecided(column, word)),
        }
    }
    Ok(gaps)
}

pub(crate) fn undecided(column: &Column, word: &str) -> anyhow::Error {
    column.fault(
        column.cells().position(|cell| cell == word).unwrap_or(0),
        word,
        format_args!(
            "is either a class or a missing target: give --missing-target={} to leave such rows out, or \
             --missing-target=\"\" to make it a class",
            quoted(word)
        ),
    )
}
