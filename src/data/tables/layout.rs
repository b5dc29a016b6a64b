//! Finds the parts of a table: a title, the header, an index column and the data.

use std::collections::HashSet;
use std::rc::Rc;

use anyhow::{Result, ensure};

use super::column::{Cells, Column, ColumnOrigin};
use super::header::{header_names, is_header, refuse_lone_decimal_column, title_rows};
use super::number::{Marks, Style};
use super::records::{self, SAMPLE_ROWS};
use super::spaces;
use super::table::Table;
use crate::data::messages::{DataFile, quoted};

pub(crate) fn read(bytes: &[u8], source: &DataFile) -> Result<Table> {
    let text = records::decode(bytes, source)?;
    let (text, delimiter) = records::delimiter(&text);
    let spaced = spaces::with_tabs(text, delimiter);
    let (text, delimiter) = spaced.as_deref().map_or((text, delimiter), |text| (text, b'\t'));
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
