//! A model's inputs: arrays in memory, or images on disk.

use anyhow::{Result, bail, ensure};

use super::bytes::split_port;
use super::files::Files;
use super::images::folder::Folder;
use super::images::set::Images;
use super::messages::{Notices, listed, typed};
use super::read::{Data, read};
use super::schema::Schema;
use super::tables::features::{self, Freedom};
use super::tables::records::TableFormat;
use crate::base::{self, Array, Arrays};
use crate::model::Model;

/// Names of columns or of classes, where there are any.
pub(super) type MaybeNames = Option<Vec<String>>;

/// An input file or folder, before the model has a say in how it is read.
pub(super) enum InputSource {
    File(Data),
    Images(Folder),
}

/// The sources with their inputs' names. The first can be images, or a table whose columns count by name.
pub(super) struct Opened {
    sources: Vec<(String, InputSource)>,
    numbers: Option<Vec<usize>>,
}

/// A model's inputs, with a row for each example. Images stay on disk until their rows are needed.
#[derive(Clone, Debug)]
pub struct Inputs {
    /// Each under its input's name.
    pub(crate) parts: Vec<(String, InputRows)>,
    /// The names of those that have no row for each example.
    shared: Vec<String>,
    /// The rows' numbers in their file, where some have been left out.
    numbers: Option<Vec<usize>>,
}

#[derive(Clone, Debug)]
pub(crate) enum InputRows {
    Array(Array),
    Images(Images),
}

impl Opened {
    /// Opens the inputs, without the columns to be ignored.
    pub(super) fn new(files: &Files, known: &Schema, notices: &Notices) -> Result<Self> {
        let format = TableFormat::new(files, known.rules)?;
        let mut sources = Vec::new();
        for (name, path) in files.inputs().map(|path| split_port(path)) {
            let named = |name_in_file: String| name.map_or(name_in_file, str::to_owned);
            match Folder::open(path, files.rules, notices)? {
                Some(folder) => sources.push((named(String::new()), InputSource::Images(folder))),
                None => {
                    let wanted = name.map_or(known.inputs.clone(), |name| vec![name.to_owned()]);
                    let found = read(path, &wanted, format, notices)?;
                    sources.extend(
                        found
                            .into_iter()
                            .map(|(name_in_file, data)| (named(name_in_file), InputSource::File(data))),
                    );
                }
            }
        }
        let names = Vec::from_iter(sources.iter().map(|(name, _)| name));
        ensure!(
            !names.contains(&&String::new()) || names.len() == 1 && known.inputs.len() < 2,
            "say which input each file is for, as in --input NAME=FILE; the model takes {}",
            if known.inputs.is_empty() { "one".to_owned() } else { listed(&known.inputs) }
        );
        if let Some(name) = (1..names.len()).find(|&at| names[..at].contains(&names[at])).map(|at| names[at])
        {
            bail!("the input \"{name}\" is given twice");
        }
        sources.sort_by_key(|(name, _)| known.inputs.first() != Some(name));
        let mut opened = Self { sources, numbers: None };
        let mut chosen = files.ignore_columns.iter().chain(&files.keep_columns);
        match opened.main() {
            InputSource::File(Data::Table(table)) => {
                for name in &files.ignore_columns {
                    let name = table.column(name)?.name().to_owned();
                    table.set_aside(|column| column.name() == name);
                }
            }
            _ => ensure!(
                chosen.next().is_none(),
                "{} is no table, and so has no named columns to ignore or keep",
                files.input.display()
            ),
        }
        Ok(opened)
    }

    pub(super) fn main(&mut self) -> &mut InputSource {
        &mut self.sources[0].1
    }

    /// Leaves out all but these of the `count` examples, which are in order.
    pub(super) fn keep_rows(&mut self, rows: &[usize], count: usize) -> Result<()> {
        self.numbers = Some(rows.to_vec());
        for (number, (_, source)) in self.sources.iter_mut().enumerate() {
            match source {
                InputSource::File(Data::Table(table)) if table.rows() == count => table.keep_rows(rows),
                InputSource::File(Data::Array(array)) if array.rows() == count => {
                    *array = array.select_rows(rows)?
                }
                InputSource::Images(folder) if folder.files.len() == count => {
                    folder.files = rows.iter().map(|&row| folder.files[row].clone()).collect();
                }
                _ => ensure!(number > 0, "there are {count} targets, but not as many inputs"),
            }
        }
        Ok(())
    }

    /// The inputs, read as `schema` says. What it leaves open of a table is learnt from the `training` rows, and
    /// added to it.
    pub(super) fn inputs(
        self,
        files: &Files,
        schema: &mut Schema,
        (freedom, training): (Freedom, Option<&[usize]>),
        notices: &Notices,
    ) -> Result<Inputs> {
        let mut parts = Vec::new();
        for (name, source) in self.sources {
            let rows = match source {
                InputSource::Images(folder) if parts.is_empty() => {
                    schema.columns = None;
                    schema.features = None;
                    InputRows::Images(files.images.prepare(folder, schema, notices)?)
                }
                InputSource::Images(_) => {
                    bail!("only the first input of floats can be images; give \"{name}\" as an array")
                }
                InputSource::File(Data::Table(table)) if parts.is_empty() => {
                    let mut rows = training.map_or(Vec::from_iter(0..table.rows()), <[usize]>::to_vec);
                    rows.retain(|&row| row < table.rows());
                    InputRows::Array(features::encode(&table, files, schema, freedom, &rows)?)
                }
                InputSource::File(data) => InputRows::Array(data.into_array()?),
            };
            parts.push((name, rows));
        }
        let inputs = Inputs { parts, shared: Vec::new(), numbers: self.numbers };
        if inputs.images().is_none() {
            files.images.require_unused()?;
        }
        Ok(inputs)
    }
}

impl From<Array> for Inputs {
    fn from(array: Array) -> Self {
        Arrays::from(array).into()
    }
}

impl From<Arrays> for Inputs {
    fn from(arrays: Arrays) -> Self {
        let parts = arrays.iter().map(|(name, array)| (name.to_owned(), InputRows::Array(array.clone())));
        Self { parts: parts.collect(), shared: Vec::new(), numbers: None }
    }
}

impl Inputs {
    /// Reads the inputs for `model`, by the names of columns and the preparation of images that it
    /// remembers. The files' targets play no part.
    pub fn read(files: &Files, model: &Model, notices: &Notices) -> base::Result<Self> {
        let read = || {
            let mut known = Schema::of(model)?;
            // The model's rules also give the order of a folder's images, and so of the answers.
            let files = &Files { rules: known.rules, ..files.clone() };
            Opened::new(files, &known, notices)?.inputs(files, &mut known, (Freedom::None, None), notices)
        };
        read().map_err(typed)
    }

    /// The number of examples.
    pub fn rows(&self) -> usize {
        match self.main() {
            Some(InputRows::Array(array)) => array.rows(),
            Some(InputRows::Images(images)) => images.files().len(),
            None => 0,
        }
    }

    /// Each row's number in its file, from 0.
    pub(crate) fn numbers(&self) -> Vec<usize> {
        self.numbers.clone().unwrap_or_else(|| (0..self.rows()).collect())
    }

    pub(crate) fn main(&self) -> Option<&InputRows> {
        self.parts.iter().find(|(name, _)| !self.shared.contains(name)).map(|(_, rows)| rows)
    }

    pub(crate) fn images(&self) -> Option<&Images> {
        if let Some(InputRows::Images(images)) = self.main() { Some(images) } else { None }
    }

    pub(crate) fn row_shape(&self) -> &[usize] {
        match self.main() {
            Some(InputRows::Array(array)) => array.shape().get(1..).unwrap_or_default(),
            Some(InputRows::Images(images)) => images.row_shape(),
            None => &[],
        }
    }

    /// The rows with these numbers, in this order, of each input that `has_rows`. The others come whole.
    pub(crate) fn select_by(&self, rows: &[usize], has_rows: impl Fn(&str) -> bool) -> Result<Arrays> {
        let select = |(name, part): &(String, InputRows)| {
            let array = match part {
                InputRows::Array(array) if has_rows(name) => array.select_rows(rows)?,
                InputRows::Array(array) => array.clone(),
                InputRows::Images(images) => images.select(rows)?,
            };
            Ok((name.clone(), array))
        };
        self.parts.iter().map(select).collect()
    }

    pub(crate) fn select(&self, rows: &[usize]) -> Result<Arrays> {
        self.select_by(rows, |name| !self.shared.iter().any(|shared| shared == name))
    }

    /// The examples with these numbers. Images stay on disk.
    pub(crate) fn subset(&self, rows: &[usize]) -> Result<Self> {
        let numbers = self.numbers();
        let mut subset =
            Self { numbers: Some(rows.iter().map(|&row| numbers[row]).collect()), ..self.clone() };
        for (_, part) in subset.parts.iter_mut().filter(|(name, _)| !self.shared.contains(name)) {
            match part {
                InputRows::Array(array) => *array = array.select_rows(rows)?,
                InputRows::Images(images) => images.keep(rows),
            }
        }
        Ok(subset)
    }

    pub(crate) fn all(&self) -> Result<Arrays> {
        self.select_by(&Vec::from_iter(0..self.images().map_or(0, |_| self.rows())), |_| false)
    }

    /// Gives the model the lengths of this data, or lets it take images of the size that was asked for.
    pub(crate) fn fit(&self, model: &mut Model) -> Result<()> {
        if self.images().is_none() {
            *model = model.bound_to(&self.all()?)?;
            return Ok(());
        }
        if !model.input_has_lengths() && self.row_shape() != model.input_shape() {
            model.set_input_shape(self.row_shape())?;
        }
        if !model.summary().lengths.is_empty() || model.input_has_lengths() {
            *model = model.bound_to(&self.select_by(&[0], |name| model.has_rows(name))?)?;
        }
        Ok(())
    }

    /// Learns from a model that they [`fit`](Self::fit) which inputs have rows.
    pub(crate) fn follow(&mut self, model: &Model) {
        self.shared =
            self.parts.iter().map(|(name, _)| name).filter(|name| !model.has_rows(name)).cloned().collect();
    }
}
