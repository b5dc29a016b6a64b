//! A model's inputs: an array in memory, or images on disk.

use anyhow::{Result, bail};

use super::files::Files;
use super::images::folder::Folder;
use super::images::set::Images;
use super::messages::{Notices, typed};
use super::preparation::ImageOptions;
use super::read::{Data, read};
use super::schema::Schema;
use super::tables::table::Table;
use crate::base::{self, Array};
use crate::model::Model;

/// Names of columns or of classes, where there are any.
pub(super) type MaybeNames = Option<Vec<String>>;

/// The input file or folder, before the model has a say in how it is read.
pub(super) enum Opened {
    File(Data),
    Images(Folder),
}

/// A model's inputs, with a row for each example. Images stay on disk until their rows are needed.
#[derive(Debug)]
pub struct Inputs(pub(crate) InputRows);

#[derive(Debug)]
pub(crate) enum InputRows {
    Array(Array),
    Images(Images),
}

impl Opened {
    /// Opens the input, without the columns to be ignored.
    pub(super) fn new(files: &Files, notices: &Notices) -> Result<Self> {
        let mut opened = match Folder::open(&files.input, notices)? {
            Some(folder) => Self::Images(folder),
            None => Self::File(read(&files.input, notices)?),
        };
        for name in &files.ignore_columns {
            let Self::File(Data::Table(table)) = &mut opened else {
                bail!("{} is no table, and so has no named columns to ignore", files.input.display());
            };
            table.take_column(name)?;
        }
        Ok(opened)
    }

    /// The inputs, and the names of their columns. A table's columns are chosen by the names that
    /// are `known`, or else all taken in the file's order.
    pub(super) fn inputs(
        self,
        images: &ImageOptions,
        known: &Schema,
        notices: &Notices,
    ) -> Result<(Inputs, MaybeNames)> {
        let (array, names) = match self {
            Self::Images(folder) => {
                return Ok((Inputs(InputRows::Images(images.prepare(folder, known, notices)?)), None));
            }
            Self::File(Data::Table(table)) => columns_of(&table, &known.columns)?,
            Self::File(Data::Array(array)) => (array, known.columns.clone()),
        };
        images.require_unused()?;
        Ok((array.into(), names))
    }
}

pub(super) fn columns_of(table: &Table, known: &MaybeNames) -> Result<(Array, MaybeNames)> {
    Ok(match known {
        Some(names) => (table.select(names)?, known.clone()),
        None => (table.numbers()?, Some(table.names())),
    })
}

impl From<Array> for Inputs {
    fn from(array: Array) -> Self {
        Self(InputRows::Array(array))
    }
}

impl Inputs {
    /// Reads the inputs for `model`, by the names of columns and the preparation of images that it
    /// remembers. The files' targets play no part.
    pub fn read(files: &Files, model: &Model, notices: &Notices) -> base::Result<Self> {
        let read = || {
            let known = Schema::of(model)?;
            Ok(Opened::new(files, notices)?.inputs(&files.images, &known, notices)?.0)
        };
        read().map_err(typed)
    }

    /// The number of examples.
    pub fn rows(&self) -> usize {
        match &self.0 {
            InputRows::Array(array) => array.rows(),
            InputRows::Images(images) => images.files().len(),
        }
    }

    pub(crate) fn images(&self) -> Option<&Images> {
        match &self.0 {
            InputRows::Array(_) => None,
            InputRows::Images(images) => Some(images),
        }
    }

    pub(crate) fn row_shape(&self) -> &[usize] {
        match &self.0 {
            InputRows::Array(array) => array.shape().get(1..).unwrap_or_default(),
            InputRows::Images(images) => images.row_shape(),
        }
    }

    /// The rows with these numbers, in this order.
    pub(crate) fn select(&self, rows: &[usize]) -> Result<Array> {
        match &self.0 {
            InputRows::Array(array) => Ok(array.select_rows(rows)?),
            InputRows::Images(images) => images.select(rows),
        }
    }

    pub(crate) fn all(&self) -> Result<Array> {
        match &self.0 {
            InputRows::Array(array) => Ok(array.clone()),
            InputRows::Images(images) => images.select(&Vec::from_iter(0..self.rows())),
        }
    }

    /// Lets the model take images of the size that was asked for.
    pub(crate) fn resize(&self, model: &mut Model) -> Result<()> {
        if self.images().is_some() && self.row_shape() != model.input_shape() {
            model.set_input_shape(self.row_shape())?;
        }
        Ok(())
    }
}
