//! A model's inputs: an array in memory, or images on disk.

use std::path::Path;

use anyhow::Result;
use nilgrad::{Array, Model};

use crate::data::{self, Data, Folder, Table};
use crate::images::{ImageFlags, Images};
use crate::schema::Schema;

/// Names of columns or of classes, where there are any.
pub type Names = Option<Vec<String>>;

/// What `--input` names, before the model has a say in how it is read.
pub enum Opened {
    File(Data),
    Images(Folder),
}

#[derive(Debug)]
pub enum Inputs {
    Array(Array),
    Images(Images),
}

impl Opened {
    pub fn at(path: &Path) -> Result<Self> {
        Folder::open(path)?
            .map_or_else(|| data::read(path).map(Self::File), |folder| Ok(Self::Images(folder)))
    }

    /// The inputs, and the names of their columns. A table's columns are chosen by the names that
    /// are `known`, or else all taken in the file's order.
    pub fn inputs(self, flags: &ImageFlags, known: &Schema) -> Result<(Inputs, Names)> {
        let (array, names) = match self {
            Self::Images(folder) => return Ok((Inputs::Images(flags.prepare(folder, known)?), None)),
            Self::File(Data::Table(table)) => columns_of(&table, &known.columns)?,
            Self::File(Data::Array(array)) => (array, known.columns.clone()),
        };
        flags.require_unused()?;
        Ok((Inputs::Array(array), names))
    }
}

pub fn columns_of(table: &Table, known: &Names) -> Result<(Array, Names)> {
    Ok(match known {
        Some(names) => (table.select(names)?, known.clone()),
        None => (table.numbers()?, Some(table.names())),
    })
}

impl Inputs {
    pub fn rows(&self) -> usize {
        match self {
            Self::Array(array) => array.rows(),
            Self::Images(images) => images.files().len(),
        }
    }

    pub fn row_shape(&self) -> &[usize] {
        match self {
            Self::Array(array) => array.shape().get(1..).unwrap_or_default(),
            Self::Images(images) => images.row_shape(),
        }
    }

    /// The rows with these numbers, in this order.
    pub fn select(&self, rows: &[usize]) -> Result<Array> {
        match self {
            Self::Array(array) => Ok(array.select_rows(rows)?),
            Self::Images(images) => images.select(rows),
        }
    }

    pub fn all(&self) -> Result<Array> {
        match self {
            Self::Array(array) => Ok(array.clone()),
            Self::Images(images) => images.select(&Vec::from_iter(0..self.rows())),
        }
    }

    /// Lets the model take images of the size that was asked for.
    pub fn fit(&self, model: &mut Model) -> Result<()> {
        if matches!(self, Self::Images(_)) && self.row_shape() != model.input_shape() {
            model.set_input_shape(self.row_shape())?;
        }
        Ok(())
    }
}
