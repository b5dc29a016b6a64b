//! Tells a table's title and header from its data.

use std::collections::HashSet;

use anyhow::{Result, bail};

use super::number::{self, is_word};
use super::records::{self, TableRow};
use crate::data::messages::{DataFile, quoted};

fn is_number(cell: &str) -> bool {
    number::parse(cell).is_some()
}

fn is_integer(cell: &str) -> bool {
    cell.parse::<i64>().is_ok()
}

/// Whether most of these rows have a number in `column`.
fn has_numbers(records: &[TableRow], column: usize) -> bool {
    2 * records.iter().filter(|record| is_number(record.cell(column))).count() > records.len()
}

/// Under a single name, `1,5` is either one number, or two numbers below a title.
pub(super) fn refuse_lone_decimal_column(sample: &[TableRow]) -> Result<()> {
    let Some(first) = sample.iter().position(|record| record.len() == 2) else { return Ok(()) };
    let row = sample[first].row;
    let whole = sample[first].cell(0);
    let fraction = sample[first].cell(1);
    let could_be_one = |record: &TableRow| {
        record.len() <= 2 && is_integer(record.cell(0)) && record.cell(1).bytes().all(|b| b.is_ascii_digit())
    };
    let leading_zero = |record: &TableRow| matches!(record.cell(1).as_bytes(), [b'0', _, ..]);
    if sample[first..].iter().all(could_be_one) && (first > 0 || sample.iter().any(leading_zero)) {
        bail!(
            "row {row}: \"{whole},{fraction}\" is either two cells or one number with a decimal comma: \
             name both columns in a header, or use decimal points"
        );
    }
    Ok(())
}

/// How many rows at the top are a title: they open with a word, and have fewer cells than the table.
pub(super) fn title_rows(sample: &[TableRow]) -> usize {
    let (width, _) = records::commonest(sample.iter().map(TableRow::width));
    let is_title = |record: &TableRow, below: &[TableRow]| {
        let Some(next) = below.first() else { return false };
        let opening = record.cells().find(|cell| !cell.is_empty()).unwrap_or_default();
        let names_follow = || {
            let is_names = |at: usize| {
                below[at].width() == width
                    && !below[at].cells().any(is_number)
                    && (0..width).any(|column| {
                        is_word(below[at].cell(column)) && has_numbers(&below[at + 1..], column)
                    })
            };
            (0..below.len()).take_while(|&at| !is_number(below[at].cell(0))).any(is_names)
        };
        match record.width() {
            _ if !is_word(opening) => false,
            1 if width > 1 => true,
            // As wide as the table, it could be the header, with a word in the first row of data.
            field_count if field_count == width => {
                (next.row > record.row + 1 || opening.starts_with('#')) && names_follow()
            }
            _ => names_follow(),
        }
    };
    (0..sample.len()).take_while(|&at| is_title(&sample[at], &sample[at + 1..])).count()
}

/// Whether the table's first row names its columns.
pub(super) fn is_header(first: &TableRow, below: &[TableRow], source: &DataFile) -> Result<bool> {
    let row = first.row;
    let word_above_numbers = (0..first.len()).find(|&at| is_word(first.cell(at)) && has_numbers(below, at));
    if !first.cells().any(is_number) {
        let recurs = |at| below.iter().any(|record| record.cell(at) == first.cell(at));
        let is_data = !first.cells().any(is_word) || (0..first.width()).all(recurs);
        if word_above_numbers.is_none() && !is_data {
            source.notice(format_args!("row {row} is read as the header: {}", quoted(first.cell(0))));
        }
        return Ok(word_above_numbers.is_some() || !is_data);
    }

    // Where columns have no names, pandas numbers them from 0.
    let indexed = usize::from(first.cell(0).is_empty());
    let cells = || first.cells().skip(indexed);
    let counted = cells().zip(0..).take_while(|(cell, count)| *cell == count.to_string()).count();
    if counted > 0 && !cells().skip(counted).any(is_number) {
        let fractions_below = below.iter().any(|record| !record.cells().take(counted).all(is_integer));
        if indexed == 1 || counted > 1 && word_above_numbers.is_some() || counted > 2 && fractions_below {
            source.notice(format_args!("row {row} counts the columns from 0, and is read as the header"));
            return Ok(true);
        }
        let starts_alike = |record: &TableRow| record.cells().take(counted).eq(first.cells().take(counted));
        let has_whole = |record: &TableRow| record.cells().take(counted).any(is_integer);
        let stands_apart =
            counted > 3 && !below.iter().any(starts_alike) || below.len() > 7 && !below.iter().any(has_whole);
        if stands_apart && counted == first.width() && !source.format.rules.are_earlier() {
            bail!(
                "row {row} is either data or the numbers of the columns, as pandas writes them: give the table a \
                 header with names"
            );
        }
    }
    if has_numbers_as_names(first, below) {
        source.notice(format_args!("row {row} has numbers, but is read as the header"));
        return Ok(true);
    }
    if let Some(at) = word_above_numbers {
        bail!(
            "row {row}, column {}: {} is no number, though other cells of the row are: correct it, or if \
             the row is the header, give every column a name that is no number",
            at + 1,
            quoted(first.cell(at)),
        );
    }
    Ok(false)
}

/// Whether a row's numbers name their columns, as years or wavelengths do. They must rise, and something else must
/// set the row apart from those below.
fn has_numbers_as_names(first: &TableRow, below: &[TableRow]) -> bool {
    let value = |row: &TableRow, at: usize| row.cell(at).parse::<f64>().ok();
    let (numeric, words): (Vec<usize>, Vec<usize>) =
        (0..first.width()).partition(|&at| is_number(first.cell(at)));
    let Some(names) = numeric.iter().map(|&at| first.cell(at).parse().ok()).collect::<Option<Vec<u32>>>()
    else {
        return false;
    };
    let steps = HashSet::<_>::from_iter(names.windows(2).map(|pair| pair[1].saturating_sub(pair[0])));
    let is_year = |value: f64| (1800.0..2200.0).contains(&value) && value.fract() == 0.0;
    let has_years = |row: &TableRow| numeric.iter().all(|&at| value(row, at).is_some_and(is_year));
    let is_new = |&at: &usize| below.iter().all(|row| row.cell(at) != first.cell(at));
    if below.is_empty() || steps.contains(&0) || !words.iter().all(is_new) {
        return false;
    }
    // A column in which all other cells recur, or are numbers.
    let stands_out = |&at: &usize| {
        let others = HashSet::<_>::from_iter(below.iter().map(|row| row.cell(at)));
        is_word(first.cell(at)) && (has_numbers(below, at) || 2 * others.len() <= below.len())
    };
    let rises = |row: &TableRow| numeric.windows(2).all(|pair| value(row, pair[0]) < value(row, pair[1]));
    let is_whole = |row: &TableRow| numeric.iter().all(|&at| is_integer(row.cell(at)));
    let is_unlike = !below.iter().any(|row| is_whole(row) && rises(row));
    has_years(first)
        && !below.iter().any(has_years)
        && (first.width() > 2 && steps.len() == 1 || words.iter().any(stands_out))
        || names.len() > 2
            && is_unlike
            && words.iter().any(|at| stands_out(at) && (steps.len() == 1 || !has_numbers(below, *at)))
}

pub(super) fn header_names(header: &TableRow) -> Vec<String> {
    let mut names: Vec<_> = header.cells().map(str::to_owned).collect();
    // NumPy's savetxt writes the header as a comment.
    if let Some(name) = names[0].strip_prefix("# ") {
        names[0] = name.to_owned();
    }
    names
}
