//! Finds the parts of a table: a title, the header, an index column and the data.

use std::collections::HashSet;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};

use super::column::{Cells, Column, ColumnOrigin};
use super::number::{self, Marks, Style};
use super::records::{self, SAMPLE_ROWS, TableRow};
use super::table::Table;
use crate::data::messages::{DataFile, quoted};

pub(crate) fn read(bytes: &[u8], source: &DataFile) -> Result<Table> {
    let text = records::decode(bytes, source)?;
    let (text, delimiter) = records::delimiter(&text);
    let mut records = records::records(text, delimiter);
    let sample = records.by_ref().take(SAMPLE_ROWS).collect::<Result<Vec<_>>>()?;
    ensure!(!sample.is_empty(), "the file is empty");
    if delimiter == b',' {
        refuse_lone_decimal_column(&sample)?;
    }

    let (title, body) = sample.split_at(title_rows(&sample));
    for record in title {
        let text = quoted(record.cells().find(|cell| !cell.is_empty()).unwrap_or_default());
        source.notice(format_args!("skipped row {}, a title: {text}", record.row));
    }
    let has_header = is_header(&body[0], &body[1..], source)?;
    let (first_row, width) = (body[0].row, body[0].len());
    let names = has_header.then(|| header_names(&body[0]));
    let skipped = title.len() + usize::from(has_header);
    let needed = body[0].width();

    let mut columns = vec![Cells::default(); width];
    let mut rows = Vec::new();
    for record in sample.into_iter().skip(skipped).map(Ok).chain(records) {
        let record = record?;
        // Delimiters at the end of a row hold no data, so rows may differ in them.
        ensure!(
            record.len() >= needed && record.width() <= width,
            "row {} has {} cells, but row {first_row} has {width}",
            record.row,
            record.len(),
        );
        for (position, column) in columns.iter_mut().enumerate() {
            column.push(record.cell(position));
        }
        rows.push(record.row);
        // Every cell costs the file a byte, unless one row alone is padded with delimiters.
        ensure!(rows.len() * width <= 4 * text.len(), "row {first_row} has far more cells than the others");
    }
    ensure!(!rows.is_empty(), "the table has a header, but no rows of data");
    if let Some(row) = first_empty_row(text, delimiter, &rows) {
        source.notice(format_args!("skipped empty rows among the data, the first being row {row}"));
    }

    let style = columns.iter().fold(Style::default(), |style, column| style.with(column.style()));
    // A table that shows no decimal mark has the point, unless semicolons hint at another custom.
    let decimal =
        if style.decimal == Marks::NONE && delimiter != b';' { Marks::POINT } else { style.decimal };
    let origin = Rc::new(ColumnOrigin { source: source.clone(), rows, decimal });
    Ok(Table::new(name_columns(columns, names, &origin)?, origin, has_header))
}

fn is_number(cell: &str) -> bool {
    number::parse(cell).is_some()
}

fn is_word(cell: &str) -> bool {
    !is_number(cell) && !number::is_missing(cell)
}

fn is_integer(cell: &str) -> bool {
    cell.parse::<i64>().is_ok()
}

/// Whether most of these rows have a number in `column`.
fn has_numbers(records: &[TableRow], column: usize) -> bool {
    2 * records.iter().filter(|record| is_number(record.cell(column))).count() > records.len()
}

/// Under a single name, `1,5` is either one number, or two numbers below a title.
fn refuse_lone_decimal_column(sample: &[TableRow]) -> Result<()> {
    let Some(first) = sample.iter().position(|record| record.len() == 2) else { return Ok(()) };
    let (row, whole, fraction) = (sample[first].row, sample[first].cell(0), sample[first].cell(1));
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
fn title_rows(sample: &[TableRow]) -> usize {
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
            own if own == width => (next.row > record.row + 1 || opening.starts_with('#')) && names_follow(),
            _ => names_follow(),
        }
    };
    (0..sample.len()).take_while(|&at| is_title(&sample[at], &sample[at + 1..])).count()
}

/// Whether the table's first row names its columns.
fn is_header(first: &TableRow, below: &[TableRow], source: &DataFile) -> Result<bool> {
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
        if counted > 1 || fractions_below {
            source.notice(format_args!("row {row} is read as data; if it numbers the columns, remove it"));
        }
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

fn header_names(header: &TableRow) -> Vec<String> {
    let mut names: Vec<_> = header.cells().map(str::to_owned).collect();
    // NumPy's savetxt writes the header as a comment.
    if let Some(name) = names[0].strip_prefix("# ") {
        names[0] = name.to_owned();
    }
    names
}

/// The first line with no data between two rows of data.
fn first_empty_row(text: &str, delimiter: u8, rows: &[u64]) -> Option<u64> {
    let is_empty = |line: &str| line.bytes().all(|byte| byte == delimiter || b" \t\"".contains(&byte));
    let lines = (1..rows[rows.len() - 1]).zip(text.lines()).skip(rows[0] as usize);
    lines.filter(|(row, line)| is_empty(line) && rows.binary_search(row).is_err()).map(|(row, _)| row).next()
}

/// Gives each column its name, or else its number, and leaves out those that hold no data.
fn name_columns(
    cells: Vec<Cells>,
    names: Option<Vec<String>>,
    origin: &Rc<ColumnOrigin>,
) -> Result<Vec<Column>> {
    let mut columns = Vec::new();
    let mut seen = HashSet::new();
    for (at, cells) in cells.into_iter().enumerate() {
        let position = at + 1;
        let name = names.as_ref().map_or("", |names| &names[at]);
        if name.is_empty() && cells.iter().all(str::is_empty) {
            origin.source.notice(format_args!("skipped column {position}, which is empty"));
            continue;
        }
        // pandas writes its index with no name, and calls it "Unnamed: 0" once it has read that back.
        if names.is_some() && columns.is_empty() && (name.is_empty() || name.starts_with("Unnamed: 0")) {
            ensure!(
                cells.style().decimal == Marks::NONE,
                "column {position} has no name, but holds fractions, unlike an index: name it or remove it"
            );
            origin.source.notice(format_args!("skipped column {position}, an index with no name"));
            continue;
        }
        let name = if name.is_empty() { position.to_string() } else { name.to_owned() };
        ensure!(seen.insert(name.clone()), "column {position} repeats the name {}", quoted(&name));
        columns.push(Column::new(name, position, cells, origin.clone()));
    }
    ensure!(!columns.is_empty(), "the table has no column of data");
    Ok(columns)
}
