//! A table that has been read: its columns, chosen by name and turned into arrays.

use std::rc::Rc;

use anyhow::{Context, Result, ensure};

use super::column::{Column, ColumnOrigin, NameIndex};
use crate::base::Array;
use crate::data::arrays::elements::{to_row_major, with_room};
use crate::data::messages::{listed, quoted};

/// Named columns of equal length, with at least one row.
#[derive(Debug)]
pub(crate) struct Table {
    columns: Vec<Column>,
    origin: Rc<ColumnOrigin>,
    has_header: bool,
}

impl Table {
    pub(super) fn new(columns: Vec<Column>, origin: Rc<ColumnOrigin>, has_header: bool) -> Self {
        Self { columns, origin, has_header }
    }

    /// Whether the file names its columns. If not, they are called `1`, `2` and so on.
    pub(crate) fn has_header(&self) -> bool {
        self.has_header
    }

    /// The names of the columns that have not been taken, in the file's order.
    pub(crate) fn names(&self) -> Vec<String> {
        self.columns.iter().map(|column| column.name().to_owned()).collect()
    }

    /// The first column that holds words and not numbers.
    pub(crate) fn first_text_column(&self) -> Option<&str> {
        self.columns.iter().find(|column| !column.is_numeric()).map(Column::name)
    }

    /// Removes a column and returns it. Letter case and stray spaces in the name do not matter.
    pub(crate) fn take_column(&mut self, name: &str) -> Result<Column> {
        let found = self.lookup().find(name).with_context(|| self.lacks(&[name]))?;
        Ok(self.columns.remove(found))
    }

    /// Removes and returns the first column whose first cell passes the test.
    pub(crate) fn take_column_of(&mut self, test: impl Fn(&str) -> bool) -> Option<Column> {
        let found = self.columns.iter().position(|column| column.first().is_some_and(&test))?;
        Some(self.columns.remove(found))
    }

    /// The columns that have not been taken, with shape `[rows, columns]`.
    pub(crate) fn numbers(&self) -> Result<Array> {
        self.gather(&Vec::from_iter(0..self.columns.len()))
    }

    /// These columns in this order, with shape `[rows, names]`. The others are told in a notice.
    /// A table with no header and just as many columns is taken in its own order.
    pub(crate) fn select(&self, names: &[String]) -> Result<Array> {
        let source = &self.origin.source;
        if !self.has_header && names.len() == self.columns.len() {
            if names != self.names() {
                source.notice(format_args!("with no header, the columns are read as {}", listed(names)));
            }
            return self.numbers();
        }
        let lookup = self.lookup();
        let missing: Vec<_> =
            names.iter().map(String::as_str).filter(|name| lookup.find(name).is_none()).collect();
        ensure!(missing.is_empty(), self.lacks(&missing));

        let chosen: Vec<_> = names.iter().filter_map(|name| lookup.find(name)).collect();
        let mut unused: Vec<_> = self.columns.iter().map(|column| Some(column.name())).collect();
        for &at in &chosen {
            let name = quoted(self.columns[at].name());
            ensure!(unused[at].take().is_some(), "{source}: column {name} matches two of {}", listed(names));
        }
        if unused.iter().any(Option::is_some) {
            source.notice(format_args!(
                "skipped columns that are not needed: {}",
                listed(unused.iter().flatten())
            ));
        }
        self.gather(&chosen)
    }

    fn lookup(&self) -> NameIndex<'_> {
        NameIndex::new(self.columns.iter().map(Column::name))
    }

    fn lacks(&self, names: &[&str]) -> String {
        let present = if self.has_header { "its columns are" } else { "with no header, its columns are" };
        let source = &self.origin.source;
        format!("{source}: the table has no column {}; {present} {}", listed(names), listed(self.names()))
    }

    fn gather(&self, chosen: &[usize]) -> Result<Array> {
        ensure!(!chosen.is_empty(), "{}: the table has no column left to read", self.origin.source);
        let shape = [self.origin.rows.len(), chosen.len()];
        let mut values = with_room(shape[0] * shape[1])?;
        for &at in chosen {
            values.extend_from_slice(self.columns[at].numbers()?.values());
        }
        Ok(Array::new(shape, to_row_major(&values, &shape)?)?)
    }
}
