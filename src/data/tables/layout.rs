//! Finds the parts of a table: a title, the header, an index column and the data.

use std::collections::HashSet;
use std::rc::Rc;

use anyhow::{Result, ensure};

use super::column::{Cells, Column, ColumnOrigin, Role};
use super::header::{header_names, is_header, refuse_lone_decimal_column, title_rows};
use super::number::{self, Marks, Number, Style};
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
    let first_row = body[0].row;
    let width = body[0].len();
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
    let gap_words = HashSet::<_>::from_iter(columns.iter().flat_map(Cells::gap_words));
    let gap_words = gap_words.into_iter().map(str::to_owned).collect();
    let last_row = rows[rows.len() - 1];
    let origin = Rc::new(ColumnOrigin { source: source.clone(), rows, decimal, gap_words });
    let mut table = Table::new(name_columns(columns, names, &origin)?, origin, has_header);
    if !source.format.rules.are_earlier() && ends_in_totals(&table) {
        source.notice(format_args!("skipped row {last_row}, which has the totals"));
        table.keep_rows(&Vec::from_iter(0..table.rows() - 1));
    }
    table.set_aside(|column| column.role == Role::Key);
    Ok(table)
}

/// Whether the last row is called a total and has a column's sum, or has the sums of several under any other word.
fn ends_in_totals(table: &Table) -> bool {
    let above = table.rows() - 1;
    let last = |column: &Column| column.cells().last().unwrap_or_default().to_lowercase();
    let is_set_apart = |column: &&Column| {
        let cell = last(column);
        number::parse(&cell).is_none()
            && !column.cells().take(above).any(|other| other.eq_ignore_ascii_case(&cell))
    };
    let labels = Vec::from_iter(table.columns().iter().filter(is_set_apart).map(last));
    if above < 3 || labels.is_empty() {
        return false;
    }
    let value = |cell: &str| match number::parse(cell)? {
        Number::Certain(value, _) | Number::Ambiguous { as_decimal: value, .. } => Some(value),
    };
    let has_sum = |column: &&Column| {
        let Some(total) = value(&last(column)) else { return false };
        let terms =
            Vec::from_iter(column.cells().take(above).filter_map(value).filter(|term| term.abs() > 0.0));
        terms.len() > 2 && (terms.iter().sum::<f64>() - total).abs() < 1e-3 * total.abs()
    };
    let is_called_total = labels.iter().any(|label| label.contains("total") || label.starts_with("sum"));
    table.columns().iter().filter(has_sum).count() >= if is_called_total { 1 } else { 2 }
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
    let mut indices = Vec::new();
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
            let mut index = Column::new(position.to_string(), position, cells, origin.clone());
            index.role = Role::Key;
            indices.push(index);
            continue;
        }
        let name = if name.is_empty() { position.to_string() } else { name.to_owned() };
        ensure!(seen.insert(name.clone()), "column {position} repeats the name {}", quoted(&name));
        columns.push(Column::new(name, position, cells, origin.clone()));
    }
    ensure!(!columns.is_empty(), "the table has no column of data");
    columns.extend(indices);
    Ok(columns)
}
