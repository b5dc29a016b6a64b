//! One column of a table, read as numbers or as names of classes.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::rc::Rc;

use anyhow::{Error, Result, anyhow};
use unicode_normalization::UnicodeNormalization;

use super::gaps::is_gap;
use super::number::{self, Marks, Number, Style};
use crate::base::Array;
use crate::data::arrays::elements::EXACT_INTEGERS;
use crate::data::messages::{DataFile, listed, quoted};
use crate::data::spelling::{self, LetterCase, Vocabulary};
use crate::data::write;

/// What the columns of one table share.
#[derive(Clone, Debug)]
pub(crate) struct ColumnOrigin {
    pub source: DataFile,
    /// The line of the file for each row of data.
    pub rows: Vec<u64>,
    /// The decimal marks in use across the table.
    pub decimal: Marks,
    /// The words, such as `NA`, that its columns of numbers have for a gap.
    pub gap_words: HashSet<String>,
}

/// The text of a column's cells, kept in one allocation, and what they show of its numbers.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cells {
    text: String,
    ends: Vec<usize>,
    style: Style,
    numbers: usize,
    words: usize,
    /// Those of the words that are true or false.
    truths: usize,
}

impl Cells {
    pub(crate) fn push(&mut self, cell: &str) {
        self.text.push_str(cell);
        self.ends.push(self.text.len());
        let number = number::parse(cell);
        if let Some(Number::Certain(_, style)) = number {
            self.style = self.style.with(style);
        }
        self.numbers += usize::from(number.is_some() && !number::is_missing(cell));
        self.words += usize::from(number.is_none() && !number::is_missing(cell));
        self.truths += usize::from(number.is_none() && number::truth(cell).is_some());
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &str> {
        self.ends.iter().scan(0, |start, &end| Some(&self.text[std::mem::replace(start, end)..end]))
    }

    pub(crate) fn style(&self) -> Style {
        self.style
    }

    /// If these are numbers: what they have in place of the missing ones.
    pub(super) fn gap_words(&self) -> impl Iterator<Item = &str> {
        let has_gaps = self.numbers > self.words && self.numbers + self.words < self.ends.len();
        self.iter().take_while(move |_| has_gaps).filter(|cell| number::is_missing(cell))
    }
}

/// What a column is known to be for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Data,
    /// An index with no name, or what the table is joined by.
    Key,
    /// A copy of the targets, among the inputs.
    Target,
}

/// A column of class names, as numbers that a loss can take.
#[derive(Debug, PartialEq)]
pub(crate) struct Labels {
    /// The names that occur, sorted, so that the order of the rows does not matter.
    pub classes: Vec<String>,
    /// For each row, its place in `classes`.
    pub indices: Array,
}

/// One column of a table.
#[derive(Clone, Debug)]
pub(crate) struct Column {
    pub role: Role,
    name: String,
    position: usize,
    cells: Cells,
    origin: Rc<ColumnOrigin>,
}

impl Column {
    pub(super) fn new(name: String, position: usize, cells: Cells, origin: Rc<ColumnOrigin>) -> Self {
        Self { role: Role::Data, name, position, cells, origin }
    }

    /// The same column with other text in its cells, whose numbers have this decimal mark unless they show another.
    pub(super) fn rewritten(&self, rewrite: impl Fn(&str) -> String, decimal: Marks) -> Self {
        let mut cells = Cells::default();
        self.cells().for_each(|cell| cells.push(&rewrite(cell)));
        Self::new(
            self.name.clone(),
            self.position,
            cells,
            Rc::new(ColumnOrigin { decimal, ..(*self.origin).clone() }),
        )
    }

    /// Its place in the file, from 1.
    pub(super) fn position(&self) -> usize {
        self.position
    }

    pub(super) fn origin(&self) -> &ColumnOrigin {
        &self.origin
    }

    pub(super) fn style(&self) -> Style {
        self.cells.style
    }

    pub(super) fn rows(&self) -> usize {
        self.cells.ends.len()
    }

    /// The name in the header; with none, the column's number, from 1.
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn cells(&self) -> impl Iterator<Item = &str> {
        self.cells.iter()
    }

    /// The cells that could not be gaps.
    pub(crate) fn filled(&self) -> impl Iterator<Item = &str> {
        self.cells().filter(|cell| !is_gap(cell))
    }

    /// Each row's value, or `None` for a gap. A cell that `parse` cannot read is a fault, with this `cause`.
    pub(super) fn parsed(
        &self,
        parse: impl Fn(&str) -> Option<f64>,
        cause: &str,
    ) -> Result<Vec<Option<f64>>> {
        let value = |(at, cell)| match is_gap(cell) {
            true => Ok(None),
            false => parse(cell).map(Some).ok_or_else(|| self.fault(at, cell, cause)),
        };
        self.cells().enumerate().map(value).collect()
    }

    /// Whether any cell is neither a number nor missing.
    pub(super) fn has_words(&self) -> bool {
        self.cells.words > 0
    }

    /// For each row, its text, unless that says that it is missing. Among words, a dash can be one of them.
    pub(crate) fn present(&self) -> impl Iterator<Item = Option<&str>> {
        let dash_is_word = !self.is_numeric() && !self.is_truth();
        self.cells()
            .map(move |cell| (!number::is_missing(cell) || dash_is_word && cell == "-").then_some(cell))
    }

    /// Keeps these rows, in this order.
    pub(crate) fn keep_rows(&mut self, rows: &[usize], origin: &Rc<ColumnOrigin>) {
        let all = Vec::from_iter(self.cells());
        let mut cells = Cells::default();
        rows.iter().for_each(|&row| cells.push(all[row]));
        self.cells = cells;
        self.origin = origin.clone();
    }

    pub(crate) fn notice(&self, message: impl Display) {
        self.origin.source.notice(format_args!("column {}: {message}", quoted(&self.name)));
    }

    /// An error about the column as a whole.
    pub(crate) fn refusal(&self, cause: impl Display) -> Error {
        anyhow!("{}: column {}: {cause}", self.origin.source, quoted(&self.name))
    }

    /// Whether most of its cells say true or false. They are then read as 1 and 0.
    pub(crate) fn is_truth(&self) -> bool {
        2 * self.cells.truths > self.cells.words + self.cells.numbers
    }

    /// Whether the column is meant to hold numbers: it has at least as many numbers as words.
    /// A stray word is then an error, instead of turning every number into a class.
    pub(crate) fn is_numeric(&self) -> bool {
        self.cells.numbers >= self.cells.words
    }

    /// The numbers, with shape `[rows]`.
    pub(crate) fn numbers(&self) -> Result<Array> {
        let values = self.values(None)?;
        let is_rounded = |(cell, &value): (&str, &f64)| {
            value.abs() > EXACT_INTEGERS && f64::from(value as f32) != value && cell.parse::<i128>().is_ok()
        };
        if self.cells().zip(&values).any(is_rounded) {
            self.notice(format_args!("whole numbers beyond {EXACT_INTEGERS} are rounded to float32"));
        }
        Ok(Array::from_fn([values.len()], |at| values[at] as f32))
    }

    /// The numbers. One that is missing is `fill`, or else an error.
    pub(crate) fn values(&self, fill: Option<f64>) -> Result<Vec<f64>> {
        let value = |(at, cell)| match fill {
            Some(fill) if number::is_missing(cell) => Ok(fill),
            _ => self.number(cell).map_err(|cause| self.fault(at, cell, cause)),
        };
        self.cells().enumerate().map(value).collect()
    }

    /// The classes that the column names, and each row's class.
    pub(crate) fn labels(&self, letter_case: Option<LetterCase>) -> Result<Labels> {
        let classes = spelling::distinct(self.texts()?, letter_case).map_err(|cause| self.refusal(cause))?;
        Ok(Labels { indices: self.labels_among(&classes)?, classes })
    }

    /// For each row, the place of its class among `classes`, with shape `[rows]`.
    pub(crate) fn labels_among(&self, classes: &[String]) -> Result<Array> {
        let vocabulary = Vocabulary::new(classes);
        self.places_among(classes, |name| vocabulary.find(name))
    }

    /// The same, where `find` knows the places.
    pub(crate) fn places_among(
        &self,
        classes: &[String],
        find: impl Fn(&str) -> Option<usize>,
    ) -> Result<Array> {
        let index = |(at, name)| {
            let unknown = || self.fault(at, name, format_args!("is none of the classes {}", listed(classes)));
            find(name).map(|index| index as f32).ok_or_else(unknown)
        };
        let indices = self.texts()?.into_iter().enumerate().map(index).collect::<Result<Vec<_>>>()?;
        Ok(Array::new([indices.len()], indices)?)
    }

    /// The cells as text. An empty one is an error.
    pub(crate) fn texts(&self) -> Result<Vec<&str>> {
        let name = |(at, cell)| match cell {
            "" => Err(self.fault(at, cell, "is empty")),
            _ if str::contains(cell, '\n') => {
                Err(self.fault(at, cell, "spans several lines: check its quotes"))
            }
            _ => Ok(write::without_guard(cell)),
        };
        self.cells.iter().enumerate().map(name).collect()
    }

    /// A cell's value, or what is wrong with it.
    fn number(&self, cell: &str) -> Result<f64, &'static str> {
        let style = self.cells.style;
        let decimal = if style.decimal == Marks::NONE { self.origin.decimal } else { style.decimal };
        let value = match number::parse(cell) {
            None if cell.is_empty() => return Err("is empty"),
            None => number::truth(cell).filter(|_| self.is_truth()).ok_or("is no number")?,
            Some(Number::Certain(value, _)) => value,
            Some(Number::Ambiguous { mark, as_thousands, .. }) if style.thousands == mark => as_thousands,
            Some(Number::Ambiguous { mark, as_decimal, .. }) if decimal == mark => as_decimal,
            Some(Number::Ambiguous { .. }) => {
                return Err("has either a decimal mark or a thousands separator: leave out separators, \
                            or write a fourth decimal");
            }
        };
        match value {
            _ if (value as f32).is_finite() => Ok(value),
            _ if cell.bytes().any(|byte| byte.is_ascii_digit()) => Err("is too large for float32"),
            _ => Err("is not finite"),
        }
    }

    pub(crate) fn fault(&self, at: usize, cell: &str, cause: impl Display) -> Error {
        let ColumnOrigin { source, rows, .. } = &*self.origin;
        let position = self.position.to_string();
        let name = if self.name == position { String::new() } else { format!(" ({})", quoted(&self.name)) };
        let cell = if cell.is_empty() { "the cell".to_owned() } else { quoted(cell) };
        anyhow!("{source}: row {}, column {position}{name}: {cell} {cause}", rows[at])
    }
}

/// Finds a column's name by its exact spelling, or else as the only match when case and spaces are ignored.
pub(crate) struct NameIndex<'a> {
    exact: HashMap<&'a str, usize>,
    /// `None` where several names fold to the same text.
    loose: HashMap<String, Option<usize>>,
}

impl<'a> NameIndex<'a> {
    pub(crate) fn new(names: impl Iterator<Item = &'a str>) -> Self {
        let mut exact = HashMap::new();
        let mut loose = HashMap::new();
        for (index, name) in names.enumerate() {
            exact.insert(name, index);
            loose.entry(folded(name)).and_modify(|found| *found = None).or_insert(Some(index));
        }
        Self { exact, loose }
    }

    pub(crate) fn find(&self, name: &str) -> Option<usize> {
        self.exact.get(name.trim()).copied().or_else(|| *self.loose.get(&folded(name))?)
    }
}

fn folded(name: &str) -> String {
    let words: Vec<String> = name.split_whitespace().map(|word| word.nfkc().collect()).collect();
    // Upper case, because it makes ß and SS equal.
    words.join(" ").to_uppercase()
}
