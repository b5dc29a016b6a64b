//! A column of text as a model's inputs: its categories, or the words of its sentences.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::column::Column;
use super::features::{FEW, SetInput};
use super::identifiers::Naming;
use super::quantity::is_default;
use super::{gaps, units};
use crate::base::text::counted;
use crate::data::messages::listed;
use crate::data::spelling::{self, LetterCase, Vocabulary};

/// The most words of a column that become inputs, and the fewest rows that one must be in.
const MOST_WORDS: usize = 2000;
const LEAST_WORD_ROWS: usize = 3;

/// An input for each name, which is 1 where the cell has that. The empty name is the gap.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Categories {
    pub names: Vec<String>,
    /// Whether many training rows had a name of their own, so that new rows will too.
    #[serde(default, skip_serializing_if = "is_default")]
    open: bool,
}

/// An input for each word, which is 1 where the cell has it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Words {
    pub names: Vec<String>,
}

/// Whether most cells have a text that no other has. As categories, those would tell nothing about new rows.
pub(super) fn seldom_repeats(column: &Column) -> bool {
    let mut counts = HashMap::<String, usize>::new();
    column.filled().for_each(|cell| *counts.entry(cell.to_lowercase()).or_default() += 1);
    let rows: usize = counts.values().sum();
    let singles = counts.values().filter(|&&count| count == 1).count();
    singles == rows && rows > 1 || counts.len() > FEW && 2 * singles > rows
}

/// Refuses measurements in a form that is not read, such as `120/80`, or `3 lb` beside `2 kg`.
pub(super) fn refuse_measurements(column: &Column) -> Result<()> {
    let rows = column.filled().count();
    let units = units::counts(column);
    let usual: usize = units.iter().filter(|(unit, _)| units::is_usual(unit)).map(|(_, cells)| cells).sum();
    let has_many_values = HashSet::<_>::from_iter(column.filled()).len() > FEW;
    if has_many_values && 2 * usual > rows {
        bail!(column.refusal(format_args!(
            "its numbers have several units, {}: write them all in one",
            listed(units.keys())
        )));
    }
    let is_measurement = |cell: &&str| {
        let bare = cell.trim_start_matches(['(', '[', '<', '>', '~', '≈', '-', '+', '$', '€', '£', ' ']);
        let parts = spelling::words(bare);
        let numbers = parts.iter().filter(|part| part.starts_with(char::is_numeric)).count();
        bare.starts_with(char::is_numeric)
            && parts.len() <= 6
            && (numbers > 1 || bare != *cell || parts.len() == 2)
    };
    if has_many_values
        && matches!(Naming::of(column), Naming::Other | Naming::Time)
        && 10 * column.filled().filter(is_measurement).count() > 9 * rows
        && seldom_repeats(column)
    {
        bail!(column.refusal(format_args!(
            "cells such as {} are no single number, date or time: give each value a column of its own",
            listed(column.filled().take(2))
        )));
    }
    Ok(())
}

impl Categories {
    /// Tells only whether a cell is empty.
    pub(super) fn gap_alone() -> Self {
        Self { names: vec![String::new()], open: true }
    }

    pub(super) fn learn(
        column: &Column,
        training: &[usize],
        letter_case: Option<LetterCase>,
    ) -> Result<Self> {
        let all = spelling::distinct(column.cells(), letter_case).map_err(|cause| column.refusal(cause))?;
        let vocabulary = Vocabulary::new(&all);
        let cells = Vec::from_iter(column.cells());
        let mut counts = vec![0; all.len()];
        training.iter().filter_map(|&row| vocabulary.find(cells[row])).for_each(|place| counts[place] += 1);
        let singles = counts.iter().filter(|&&count| count == 1).count();
        let mut names = Vec::from_iter(
            all.iter().zip(counts).filter(|&(_, count)| count > 0).map(|(name, _)| name.clone()),
        );
        // The gap has the same place however it is written.
        names.sort_by_cached_key(|name| (!gaps::may_be_gap(name), name.to_lowercase()));
        Ok(Self { open: names.len() > FEW && 10 * singles > column.filled().count(), names })
    }

    /// The name that the training rows had for a gap, if they had one.
    fn gap(&self) -> Option<usize> {
        let names = || self.names.iter().map(String::as_str);
        names().position(|name| gaps::may_be_gap(name) && !gaps::is_code_among(name, names()))
    }

    /// A name that the model lacks has 0 for all. With `new_rows`, those must be the exception.
    pub(super) fn apply(&self, column: &Column, new_rows: bool, set: SetInput) -> Result<()> {
        let vocabulary = Vocabulary::new(&self.names);
        let gap = self.gap();
        let mut new_gaps = 0;
        let mut unknown = BTreeMap::<&str, usize>::new();
        for (row, cell) in column.cells().enumerate() {
            match vocabulary.find(cell).or(gap.filter(|_| gaps::may_be_gap(cell))) {
                Some(place) => set(row, place, 1.0),
                None if gaps::is_gap(cell) => new_gaps += 1,
                None => *unknown.entry(cell).or_default() += 1,
            }
        }
        if new_gaps > 0 {
            let cells = counted(new_gaps, "missing cell");
            column.notice(format_args!(
                "the training rows had no gap, so none of the categories holds for {cells}"
            ));
        }
        if unknown.is_empty() || *self == Self::gap_alone() {
            return Ok(());
        }
        let unknown_rows: usize = unknown.values().sum();
        let rows = column
            .cells()
            .filter(|cell| {
                !gaps::is_gap(cell) || gaps::is_code_among(cell, self.names.iter().map(String::as_str))
            })
            .count();
        let is_mostly_unknown = match self.open {
            true => unknown_rows > FEW && 4 * unknown_rows > 3 * rows,
            false => 2 * unknown_rows > rows,
        };
        // In a column that is mostly empty, a new name or two is no sign of a wrong file.
        if new_rows && is_mostly_unknown && (unknown_rows > 2 || 2 * unknown_rows > column.rows()) {
            bail!(column.refusal(format_args!(
                "{unknown_rows} of its {rows} values are unknown to the model, such as {}, where it knows {}. If \
                 letters look wrong, give --encoding; if the values are new, empty those cells, or train on them",
                listed(unknown.keys().take(5)),
                listed(self.names.iter().filter(|name| !name.is_empty()).take(5)),
            )));
        }
        column.notice(format_args!(
            "the model has no category {}, so such rows count as none of its own",
            listed(unknown.keys())
        ));
        Ok(())
    }
}

/// A text's words in lower case. In Chinese and Japanese, which have no spaces, each character counts as one.
fn words_of(text: &str) -> BTreeSet<String> {
    let stands_alone = |c: char| matches!(c, '\u{3040}'..='\u{9fff}');
    let words =
        text.split(|c: char| !c.is_alphanumeric() || stands_alone(c)).chain(text.matches(stands_alone));
    words
        .filter(|word| !word.is_empty() && word.chars().all(char::is_alphabetic))
        .map(str::to_lowercase)
        .collect()
}

impl Words {
    /// `None` for names and codes, and where no word recurs.
    pub(super) fn learn(column: &Column, training: &[usize]) -> Option<Self> {
        let is_phrase = |cell: &&str| {
            let is_capitalised = |word: &str| !word.starts_with(char::is_lowercase);
            let is_name =
                cell.contains(' ') && cell.split(' ').count() <= 3 && cell.split(' ').all(is_capitalised);
            let is_code = cell.is_ascii() && !cell.contains([' ', ',', ';', '|']);
            !is_name && !is_code && words_of(cell).len() > 1
        };
        if matches!(Naming::of(column), Naming::Id | Naming::Label)
            || 2 * column.filled().filter(is_phrase).count() <= column.filled().count()
        {
            return None;
        }
        let cells = Vec::from_iter(column.cells());
        let mut counts = BTreeMap::<String, usize>::new();
        training
            .iter()
            .flat_map(|&row| words_of(cells[row]))
            .for_each(|word| *counts.entry(word).or_default() += 1);
        counts.retain(|_, rows| (LEAST_WORD_ROWS..training.len()).contains(rows));
        let mut names = Vec::from_iter(counts.keys().cloned());
        names.sort_by_key(|word| Reverse(counts[word]));
        names.truncate(MOST_WORDS);
        names.sort();
        (!names.is_empty()).then_some(Self { names })
    }

    pub(super) fn apply(&self, column: &Column, set: SetInput) {
        let places = HashMap::<&str, usize>::from_iter(self.names.iter().map(String::as_str).zip(0..));
        for (row, cell) in column.cells().enumerate() {
            words_of(cell)
                .iter()
                .filter_map(|word| places.get(&**word))
                .for_each(|&place| set(row, place, 1.0));
        }
    }
}
