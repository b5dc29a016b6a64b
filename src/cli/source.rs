//! The MODEL argument: an ONNX file, a recipe or a workload, and the flags that set its weights.

use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use nilgrad::Model;

use crate::dataset::Dataset;
use crate::head;
use crate::recipe::{Ends, Recipe};
use crate::report::{Usage, notice};
use crate::schema::Schema;
use crate::targets::classifies;
use crate::workload::{WORKLOADS, Workload};

/// The batch of a command without data, where neither a flag nor the model gives one.
const DEFAULT_BATCH: usize = 128;

/// Where a model comes from.
#[derive(Clone, Debug)]
pub enum Source {
    File(PathBuf),
    /// With the text that it was written as.
    Recipe(String, Recipe),
    Workload(&'static Workload),
}

impl Source {
    /// For `value_parser`. A path need not be Unicode.
    pub fn parser() -> impl TypedValueParser<Value = Self> {
        OsStringValueParser::new().try_map(Self::parse)
    }

    fn parse(argument: OsString) -> Result<Self> {
        let text = argument.to_str().unwrap_or_default();
        if let Some(workload) = WORKLOADS.iter().find(|workload| workload.name == text) {
            return Ok(Self::Workload(workload));
        }
        // A single letter before the colon is a Windows drive.
        let is_word = |word: &str| word.len() > 1 && word.chars().all(char::is_alphabetic);
        if text.split_once(':').is_some_and(|(name, _)| is_word(name)) && !Path::new(text).exists() {
            return Ok(Self::Recipe(text.to_owned(), text.parse()?));
        }
        Ok(Self::File(argument.into()))
    }

    /// The batch size to take when none is given.
    pub fn default_batch(&self, model: &Model) -> usize {
        match self {
            Self::Workload(workload) => workload.batch,
            _ => model.fixed_batch().unwrap_or(DEFAULT_BATCH),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Recipe(text, _) => text.fmt(f),
            Self::Workload(workload) => workload.name.fmt(f),
        }
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// A safetensors file whose tensors replace the model's parameters of the same names
    #[arg(long, value_name = "FILE", requires = "model")]
    weights: Option<PathBuf>,
    /// Seeds what is random, such as a recipe's weights and the order of training
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

impl ModelFlags {
    /// The files that [`load`](Self::load) reads.
    pub fn files(&self, source: &Source) -> Vec<PathBuf> {
        let mut files = Vec::from_iter(self.weights.clone());
        if let Source::File(path) = source {
            files.push(path.clone());
            files.extend(nilgrad::__private::side_files(path));
        }
        files
    }

    /// Reads or builds the model, for a command that has no data to shape it.
    pub fn load(&self, source: &Source) -> Result<Model> {
        self.with_weights(match source {
            Source::File(path) => Model::load(path)?,
            Source::Recipe(_, recipe) => recipe.build(None, self.seed)?,
            Source::Workload(workload) => workload.build(self.seed)?,
        })
    }

    /// The model and its data. A file's names of columns and classes guide `read`, and a recipe is
    /// built with the `ends` that the data calls for.
    pub fn load_with_data(
        &self,
        source: &Source,
        read: impl FnOnce(&Schema) -> Result<Dataset>,
        ends: fn(&Dataset) -> Ends,
    ) -> Result<(Model, Dataset)> {
        let (model, data) = match source {
            Source::File(_) => {
                let mut model = self.load(source)?;
                let data = read(&Schema::of(&model)?)?;
                data.input.fit(&mut model)?;
                (model, data)
            }
            Source::Recipe(_, recipe) => {
                let data = read(&Schema::default())?;
                (self.with_weights(recipe.build(Some(ends(&data)), self.seed)?)?, data)
            }
            Source::Workload(_) => bail!(Usage(format!(
                "{source} is a workload, which only bench, tune and inspect take; for a file, write ./{source}"
            ))),
        };
        data.require_classes_of(&model)?;
        if classifies(data.loss) && model.summary().gives_probabilities {
            notice(format_args!(
                "the model ends in a softmax or a sigmoid, but {} takes logits; export it without that, or train with --new-head",
                data.loss
            ));
        }
        Ok((model, data))
    }

    /// A file's model with a new last layer, sized for the data.
    pub fn load_with_new_head(
        &self,
        source: &Source,
        read: impl FnOnce(&Schema) -> Result<Dataset>,
    ) -> Result<(Model, Dataset)> {
        let Source::File(_) = source else {
            bail!(Usage(format!("--new-head needs a trained model's file, and all of {source} is new")));
        };
        let mut model = self.load(source)?;
        let data = read(&Schema::of(&model)?.of_inputs())?;
        data.input.fit(&mut model)?;
        let model = head::replace(&model, &data, self.seed)?;
        data.require_classes_of(&model)?;
        Ok((model, data))
    }

    fn with_weights(&self, mut model: Model) -> Result<Model> {
        if let Some(weights) = &self.weights {
            model.load_weights(weights)?;
        }
        Ok(model)
    }
}
