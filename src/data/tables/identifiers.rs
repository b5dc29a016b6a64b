//! Tells the columns that only identify a row. A model that learns from one fails on new rows.

use std::collections::HashSet;

use super::column::{Column, Role};
use super::features::FEW;
use super::number::Marks;
use crate::data::spelling::{is_among, words};

const IDS: &str = "id uid uuid guid rownames";
const TIMES: &str = "year yr quarter month week day date hour minute second sec ms time timestamp timestep t step \
                     period epoch age";
const NUMBERINGS: &str = "no nr num number index idx key code serial seq sequence counter sl sr sno slno srno \
                          rownum unnamed pk nº";
/// What a table has a row for.
const THINGS: &str = "row line record entry case item instance example sample specimen observation obs passenger \
                      customer client user account order invoice ticket transaction patient subject participant \
                      respondent student employee member person product";
const LABELS: &str = "name surname firstname lastname fullname username email mail address url phone telephone \
                      tel mobile ip ssn iban isbn file filename path hash";
/// With fewer rows than these, measurements can follow each other, or all differ, by chance.
const SHORTEST_COUNT: usize = 8;
const SHORTEST_SAMPLE: usize = 20;

/// What a column's name says that it holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Naming {
    /// `id` or `CustomerID`.
    Id,
    /// `No.`, `row` or `invoice_number`.
    Numbering,
    /// `year` or `time_step`: a real input, though it may count.
    Time,
    /// `name` or `email`.
    Label,
    Other,
}

impl Naming {
    pub(super) fn of(column: &Column) -> Self {
        let words = words(column.name());
        let has = |list: &str| words.iter().any(|word| is_among(list, word));
        let is_compound_id =
            |word: &String| word.strip_suffix("id").is_some_and(|stem| is_among(THINGS, stem));
        let is_numbering = |word: &String| is_among(NUMBERINGS, word) || is_among(THINGS, word);
        // As in "S. No" and "Unnamed: 0".
        let mut long_words = words.iter().filter(|word| word.len() > 1).peekable();
        if has(TIMES) && !column.has_words() || column.name() == "x" {
            Self::Time
        } else if has(IDS) || words.iter().any(is_compound_id) {
            Self::Id
        } else if ["#", "№", "N°"].contains(&column.name())
            || long_words.peek().is_some() && long_words.all(is_numbering)
        {
            Self::Numbering
        } else if words
            .iter()
            .rfind(|word| !is_among(NUMBERINGS, word))
            .is_some_and(|word| is_among(LABELS, word))
        {
            Self::Label
        } else {
            Self::Other
        }
    }
}

/// What a column is, by its name and its values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Identity {
    /// It identifies the row.
    Row,
    /// It identifies something that has many rows, such as a shop, and so its numbers are names.
    Group,
    /// It counts the rows, and its name does not say whether that means anything.
    Counter,
    None,
}

/// The values, if all are whole numbers.
fn whole_numbers(column: &Column) -> Option<Vec<i64>> {
    let whole = |cell: &str| cell.parse::<f64>().ok().filter(|value| value.fract() == 0.0);
    column.filled().map(|cell| whole(cell).map(|value| value as i64)).collect()
}

pub(super) fn has_fractions(column: &Column) -> bool {
    !column.has_words() && column.style().decimal != Marks::NONE && whole_numbers(column).is_none()
}

/// Whether different numbers fill their range as only a count does: in any order, and with some left out.
fn is_count(numbers: &[i64]) -> bool {
    let mut sorted = numbers.to_vec();
    sorted.sort_unstable();
    sorted.dedup();
    let [least, .., most] = sorted[..] else { return false };
    let range = most.abs_diff(least);
    let count = numbers.len() as u64;
    let is_even = sorted.windows(2).all(|pair| pair[1].abs_diff(pair[0]) == range / (count - 1));
    let is_dense = range < 2 * count || numbers.is_sorted() && range < 10 * count;
    let are_years = least >= 1800 && most <= 2100;
    sorted.len() == numbers.len()
        && least >= 0
        && !are_years
        && (range < count && numbers.len() >= SHORTEST_COUNT
            || is_dense && !is_even && numbers.len() >= SHORTEST_SAMPLE)
}

impl Identity {
    pub(super) fn of(column: &Column) -> Self {
        let naming = Naming::of(column);
        if naming == Naming::Time || has_fractions(column) {
            return Self::None;
        }
        let numbers = whole_numbers(column).unwrap_or_default();
        if matches!(naming, Naming::Other) && column.role == Role::Data {
            return if is_count(&numbers) { Self::Counter } else { Self::None };
        }
        let rows = column.filled().count();
        let distinct = HashSet::<_>::from_iter(column.filled()).len();
        let is_unique = distinct == rows && rows > 2;
        // Tables that were put together count from the start again.
        let steps = numbers.windows(2).filter(|pair| pair[0].checked_add(1) == Some(pair[1])).count();
        let counts_on = distinct > FEW && 3 * distinct >= rows && 10 * steps >= 9 * rows;
        // A bare "product" or "sample" can be a measurement.
        let is_bare_thing = is_among(THINGS, column.name());
        let mostly_differs = rows >= SHORTEST_SAMPLE && 10 * distinct >= 9 * rows && !is_bare_thing;
        match naming {
            _ if column.role == Role::Key && is_unique && !numbers.is_empty() => Self::Row,
            Naming::Id if is_unique || counts_on || distinct > FEW && 2 * distinct >= rows => Self::Row,
            Naming::Id => Self::Group,
            Naming::Numbering | Naming::Label if numbers.is_empty() => Self::None,
            Naming::Numbering | Naming::Label if mostly_differs || counts_on => Self::Row,
            Naming::Numbering if is_unique && (numbers.is_sorted() || is_count(&numbers)) => Self::Row,
            _ => Self::None,
        }
    }
}
