//! Where a model comes from: an ONNX file, a recipe or a workload.

use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::ends::Shaped;
use super::head;
use super::recipe::Recipe;
use super::workload::{DENSE, WORKLOADS, Workload};
use crate::base::{self, Error};
use crate::data::dataset::Dataset;
use crate::data::messages::{Notices, typed};
use crate::data::reader::DataReader;
use crate::data::rules::Rules;
use crate::data::schema::Schema;
use crate::data::tables::features::Freedom;
use crate::graph::Mode;
use crate::model::Model;
use crate::model::onnx::read::side_files;

/// The batch where neither the caller nor the model gives one.
const DEFAULT_BATCH: usize = 128;

/// A model as a user names it, and how it gets its weights. It displays as that name.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelSource {
    name: ModelName,
    /// A safetensors file whose tensors replace the parameters of the same names, or adapters.
    pub weights: Option<PathBuf>,
    /// Seeds the weights of a recipe, a workload or a new head.
    pub seed: u64,
    /// Whether the model is to be trained. A recipe then standardises a table's columns, a recipe or a new head
    /// a regression's targets, and missing numbers are filled in.
    pub standardise: bool,
    /// Whether a file's last weight layer is replaced with one sized for the data.
    pub new_head: bool,
    /// For [`Model::set_lengths`].
    pub lengths: Vec<(String, usize)>,
    /// The one output to keep.
    pub output: Option<String>,
}

#[derive(Clone, Debug)]
enum ModelName {
    File(PathBuf),
    /// With the text that it was written as.
    Recipe(String, Recipe),
    Workload(&'static Workload),
}

impl ModelSource {
    /// A workload's name, a recipe such as `mlp:256,128`, or else the path of an ONNX file. Nothing is read yet.
    pub fn parse(name: impl AsRef<OsStr>) -> base::Result<Self> {
        let text = name.as_ref().to_str().unwrap_or_default();
        // A file named `conv` or `attention` comes before the workload.
        let known = if Path::new(text).is_file() { &WORKLOADS[..DENSE] } else { &WORKLOADS[..] };
        if let Some(workload) = known.iter().find(|workload| workload.name == text) {
            return Ok(Self::new(ModelName::Workload(workload)));
        }
        // A single letter before the colon is a Windows drive.
        let is_word = |word: &str| word.len() > 1 && word.chars().all(char::is_alphabetic);
        if text.split_once(':').is_some_and(|(family, _)| is_word(family)) && !Path::new(text).exists() {
            let recipe = text.parse::<Recipe>().map_err(|error| Error::Usage(error.to_string()))?;
            return Ok(Self::new(ModelName::Recipe(text.to_owned(), recipe)));
        }
        Ok(Self::new(ModelName::File(name.as_ref().into())))
    }

    /// The dense benchmark workloads: `tiny`, `mnist`, `wide` and `deep`.
    pub fn workloads() -> Vec<Self> {
        WORKLOADS[..DENSE].iter().map(ModelName::Workload).map(Self::new).collect()
    }

    fn new(name: ModelName) -> Self {
        Self {
            name,
            weights: None,
            seed: 0,
            standardise: false,
            new_head: false,
            lengths: Vec::new(),
            output: None,
        }
    }

    /// Whether the model is read from a file, and not built anew.
    pub fn is_file(&self) -> bool {
        matches!(self.name, ModelName::File(_))
    }

    /// The files that loading reads, those that hold a model's external tensors included.
    pub fn paths(&self) -> Vec<PathBuf> {
        let mut files = Vec::from_iter(self.weights.iter().flat_map(Model::adapter_files));
        if let ModelName::File(path) = &self.name {
            files.push(path.clone());
            files.extend(side_files(path));
        }
        files
    }

    /// The batch size to take when none is given: the workload's or the model's own, else 128.
    pub fn default_batch(&self, model: &Model) -> usize {
        match self.name {
            ModelName::Workload(workload) => workload.batch,
            _ => model.fixed_batch().unwrap_or(DEFAULT_BATCH),
        }
    }

    /// Reads or builds the model with no data to shape it, so `standardise` and `new_head` play no part.
    /// [`Task::load`](super::Task::load) loads a model with its data.
    pub fn load(&self) -> base::Result<Model> {
        self.adjusted(match &self.name {
            ModelName::File(path) => Model::load(path)?,
            ModelName::Recipe(_, recipe) => recipe.build(None, self.seed).map_err(typed)?,
            ModelName::Workload(workload) => workload.build(self.seed)?,
        })
    }

    /// The mode for its gradients: `Train` for a recipe with batch norm, whose statistics are still to be learnt, and else `Auto`.
    pub fn default_mode(&self) -> Mode {
        if matches!(&self.name, ModelName::Recipe(_, recipe) if recipe.convolves()) {
            Mode::Train
        } else {
            Mode::Auto
        }
    }

    /// Reads the data, guided by a file's names of columns and classes. Also returns that file's model.
    pub(super) fn read(&self, reader: DataReader) -> Result<(Option<Model>, Dataset)> {
        let reader = DataReader { trains: self.standardise, sizes_model: self.new_head, ..reader };
        match &self.name {
            ModelName::File(_) => {
                let mut model = self.load()?;
                let known = Schema::of(&model)?;
                let freedom = if reader.trains { Freedom::Fills } else { Freedom::None };
                let mut data = DataReader { freedom, ..reader }.read(&if self.new_head {
                    known.of_inputs()
                } else {
                    known
                })?;
                data.input.fit(&mut model)?;
                data.follow(&model);
                Ok((Some(model), data))
            }
            _ if self.new_head => bail!(Error::Usage(format!(
                "--new-head needs a trained model's file, and all of {self} is new"
            ))),
            ModelName::Recipe(_, recipe) => {
                let reader = DataReader { freedom: Freedom::All, sizes_model: true, ..reader };
                Ok((None, reader.read(&recipe.schema(reader.files.input.is_dir()))?))
            }
            ModelName::Workload(_) => bail!(Error::Usage(format!(
                "{self} is a workload, which only bench, tune and inspect take; for a file, write ./{self}"
            ))),
        }
    }

    /// Builds the recipe for the training data, or gives the `file`'s model any new head.
    /// Version 1 of a run's notes scaled only a recipe's targets from a table.
    pub(super) fn shaped(
        &self,
        file: Option<&Model>,
        data: &Dataset,
        rules: Rules,
        notices: &Notices,
    ) -> Result<Shaped> {
        let scales = self.standardise && rules != Rules::One;
        let shaped = match (&self.name, file) {
            (ModelName::Recipe(_, recipe), _) => {
                let ends = if self.standardise {
                    data.standardised_ends(scales && self.weights.is_none())
                } else {
                    data.ends()
                };
                let is_scaled = ends.input.scaling.is_some() || ends.output.scaling.is_some();
                let model = self.adjusted(recipe.build(Some(ends), self.seed)?)?;
                Shaped { model, head: Vec::new(), is_scaled }
            }
            (_, Some(model)) if self.new_head => head::replace(model, data, self.seed, scales, notices)?,
            (_, model) => {
                let model = model.context("no model has been read")?.clone();
                Shaped { model, head: Vec::new(), is_scaled: false }
            }
        };
        data.require_classes_of(&shaped.model)?;
        Ok(shaped)
    }

    fn adjusted(&self, mut model: Model) -> base::Result<Model> {
        if !self.lengths.is_empty() {
            model.set_lengths(self.lengths.iter().map(|(name, len)| (&**name, *len)))?;
        }
        if let Some(output) = &self.output {
            model.keep_outputs(&[output])?;
        }
        if let Some(weights) = &self.weights {
            model.load_weights(weights)?;
        }
        Ok(model)
    }
}

impl fmt::Display for ModelSource {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.name {
            ModelName::File(path) => path.display().fmt(f),
            ModelName::Recipe(text, _) => text.fmt(f),
            ModelName::Workload(workload) => workload.name.fmt(f),
        }
    }
}
