//! A table that has been read: its columns, chosen by name and turned into arrays.

use std::rc::Rc;

use anyhow::{Context, Result, ensure};

use super::column::{Column, ColumnOrigin, NameIndex};
use crate::base::Array;
use crate::base::limits::MAX_ARRAY_ELEMENTS;
use crate::data::arrays::elements::to_row_major;
use crate::data::messages::{DataFile, listed, quoted};

/// Named columns of equal length, with at least one row.
#[derive(Debug)]
pub(crate) struct Table {
    columns: Vec<Column>,
    /// Those that are not read, but can still be keys.
    aside: Vec<Column>,
    origin: Rc<ColumnOrigin>,
    has_header: bool,
}

impl Table {
    pub(super) fn new(columns: Vec<Column>, origin: Rc<ColumnOrigin>, has_header: bool) -> Self {
        Self { columns, aside: Vec::new(), origin, has_header }
    }

    /// Whether the file names its columns. If not, they are called `1`, `2` and so on.
    pub(crate) fn has_header(&self) -> bool {
        self.has_header
    }

    /// The names of the columns that have not been taken, in the file's order.
    pub(crate) fn names(&self) -> Vec<String> {
        self.columns.iter().map(|column| column.name().to_owned()).collect()
    }

    pub(crate) fn columns(&self) -> &[Column] {
        &self.columns
    }

    pub(super) fn columns_mut(&mut self) -> &mut [Column] {
        &mut self.columns
    }

    /// With those that are [set aside](Self::set_aside).
    pub(super) fn all_columns(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().chain(&self.aside)
    }

    /// Leaves these columns unread.
    pub(crate) fn set_aside(&mut self, is_unread: impl Fn(&Column) -> bool) {
        self.aside.extend(self.columns.extract_if(.., |column| is_unread(column)));
    }

    /// Letter case and stray spaces in the name do not matter.
    pub(crate) fn column(&self, name: &str) -> Result<&Column> {
        Ok(&self.columns[self.place_of(name)?])
    }

    fn place_of(&self, name: &str) -> Result<usize> {
        self.lookup().find(name).with_context(|| self.lacks(&[name]))
    }

    pub(crate) fn rows(&self) -> usize {
        self.origin.rows.len()
    }

    pub(crate) fn source(&self) -> &DataFile {
        &self.origin.source
    }

    /// Keeps these rows, in this order.
    pub(crate) fn keep_rows(&mut self, rows: &[usize]) {
        let lines = rows.iter().map(|&row| self.origin.rows[row]).collect();
        self.origin = Rc::new(ColumnOrigin { rows: lines, ..(*self.origin).clone() });
        self.columns
            .iter_mut()
            .chain(&mut self.aside)
            .for_each(|column| column.keep_rows(rows, &self.origin));
    }

    /// Like [`Table::take_column`], as a table of its own.
    pub(crate) fn split_off(&mut self, name: &str) -> Result<Self> {
        Ok(Self::new(vec![self.take_column(name)?], self.origin.clone(), self.has_header))
    }

    /// Removes a column and returns it.
    pub(crate) fn take_column(&mut self, name: &str) -> Result<Column> {
        let found = self.place_of(name)?;
        Ok(self.columns.remove(found))
    }

    /// The columns that have not been taken, with shape `[rows, columns]`.
    pub(crate) fn numbers(&self) -> Result<Array> {
        self.joined(self.columns.iter().map(Column::numbers))
    }

    /// The numbers of the [`chosen`](Self::chosen) columns, with shape `[rows, names]`.
    pub(crate) fn select(&self, names: &[String]) -> Result<Array> {
        self.joined(self.chosen(names)?.into_iter().map(Column::numbers))
    }

    /// These columns in this order. The others are told in a notice.
    /// A table with no header and just as many columns is taken in its own order.
    pub(super) fn chosen(&self, names: &[String]) -> Result<Vec<&Column>> {
        let source = &self.origin.source;
        if !self.has_header && names.len() == self.columns.len() {
            if names != self.names() {
                source.notice(format_args!("with no header, the columns are read as {}", listed(names)));
            }
            return Ok(self.columns.iter().collect());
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
        Ok(chosen.into_iter().map(|at| &self.columns[at]).collect())
    }

    fn lookup(&self) -> NameIndex<'_> {
        NameIndex::new(self.columns.iter().map(Column::name))
    }

    fn lacks(&self, names: &[&str]) -> String {
        let present = if self.has_header { "its columns are" } else { "with no header, its columns are" };
        let source = &self.origin.source;
        format!("{source}: the table has no column {}; {present} {}", listed(names), listed(self.names()))
    }

    /// Joins lists that have a number for each row into an array of `[rows, lists]`.
    pub(super) fn joined(&self, lists: impl IntoIterator<Item = Result<Array>>) -> Result<Array> {
        let mut values = Vec::new();
        for list in lists {
            let list = list?;
            ensure!(
                values.len() + list.values().len() <= MAX_ARRAY_ELEMENTS,
                "{}: its inputs are over the limit of {MAX_ARRAY_ELEMENTS} numbers",
                self.source()
            );
            values.extend_from_slice(list.values());
        }
        ensure!(!values.is_empty(), "{}: the table has no column left to read", self.source());
        let shape = [self.rows(), values.len() / self.rows()];
        Ok(Array::new(shape, to_row_major(&values, &shape)?)?)
    }
}
