//! How versions 1 and 2 of the [rules](super::rules::Rules) read data, where that differs from today.
//!
//! Saved models and interrupted runs depend on each of these choices, the poor ones too, so none may change.

mod dates;
pub(super) mod features;

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use anyhow::Result;
use chardetng::Utf8Detection;
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use super::images::splits::Subset;
use super::rules::Rules;
use super::tables::column::{Column, Labels, NameIndex};
use super::tables::records;
use crate::base::Array;

/// The encoding of a table with no byte-order mark. Every old Latin one counts as Windows-1252.
pub(super) fn encoding_of(bytes: &[u8], rules: Rules) -> &'static Encoding {
    match bytes {
        [1..=255, 0, _, 0, ..] => UTF_16LE,
        [0, 1..=255, 0, _, ..] => UTF_16BE,
        _ if str::from_utf8(bytes).is_ok() => UTF_8,
        _ if rules == Rules::One => WINDOWS_1252,
        _ => {
            let detector = records::detector(bytes);
            let guess = |region: &[u8]| detector.guess(Some(region), Utf8Detection::Deny);
            let western = guess(b"fr");
            let may_be_japanese =
                western != WINDOWS_1252 && bytes.iter().any(|byte| matches!(byte, 0x81..=0x9f));
            if may_be_japanese { guess(b"jp") } else { western }
        }
    }
}

/// The cells that mark a target as missing: every word such as `NA` that is not a class already.
pub(super) fn missing_targets<'a>(column: &'a Column, classes: &[String]) -> HashSet<&'a str> {
    let gaps = column.cells().zip(column.present()).filter(|(_, present)| present.is_none());
    gaps.map(|(cell, _)| cell).filter(|cell| !classes.iter().any(|class| class == cell)).collect()
}

/// Each spelling is a class of its own.
pub(super) fn classes<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    BTreeSet::from_iter(names).into_iter().map(str::to_owned).collect()
}

pub(super) fn labels(column: &Column) -> Result<Labels> {
    let classes = classes(column.texts()?);
    Ok(Labels { indices: labels_among(column, &classes)?, classes })
}

/// A final full stop makes another name.
pub(super) fn labels_among(column: &Column, classes: &[String]) -> Result<Array> {
    let index = NameIndex::new(classes.iter().map(String::as_str));
    column.places_among(classes, |name| index.find(name))
}

/// Only these bare names make a folder a part of the data.
pub(super) fn subset_of(folder: &Path) -> Option<Subset> {
    match &*folder.file_name()?.to_str()?.to_lowercase() {
        "train" | "training" => Some(Subset::Training),
        "val" | "valid" | "validation" | "dev" => Some(Subset::Validation),
        "test" | "testing" => Some(Subset::Test),
        _ => None,
    }
}
