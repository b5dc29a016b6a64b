//! A model together with the data that it is to learn, or to be measured on.

use std::sync::OnceLock;

use super::source::ModelSource;
use crate::base::{Array, Result};
use crate::data::dataset::Dataset;
use crate::data::files::Files;
use crate::data::images::splits::Subset;
use crate::data::messages::{Notices, typed};
use crate::data::reader::DataReader;
use crate::data::split::HeldOut;
use crate::model::Model;
use crate::system::loss::Loss;

/// A model and its data, made to suit each other.
#[derive(Debug)]
pub struct Task {
    pub(super) model: Model,
    pub(super) data: Dataset,
    pub(super) test: Option<Dataset>,
    pub(super) validation: Option<Dataset>,
    /// The parameters of a new head.
    pub(super) head: Vec<String>,
    /// Where the model has come from, with a file's model as it was read.
    origin: Option<(ModelSource, Option<Model>)>,
    earlier: OnceLock<Box<Self>>,
}

impl Task {
    /// A model and data that are at hand already. `test` is measured after each epoch of a run.
    pub fn new(mut model: Model, mut data: Dataset, mut test: Option<Dataset>) -> Result<Self> {
        data.input.fit(&mut model).map_err(typed)?;
        test.iter_mut().chain([&mut data]).for_each(|data| data.follow(&model));
        Ok(Self {
            model,
            data,
            test,
            validation: None,
            head: Vec::new(),
            origin: None,
            earlier: OnceLock::new(),
        })
    }

    /// Loads both. A table is read by the names that a saved model remembers, and a recipe gets its
    /// sizes from the data. A folder with `train/`, `val/` and `test/` gives those three sets.
    pub fn load(source: &ModelSource, files: &Files, loss: Loss, notices: &Notices) -> Result<Self> {
        Self::read(source, DataReader::new(files, loss, notices)).map_err(typed)
    }

    /// The same, with a `share` of the rows held out for validation, as [`hold_out`](Self::hold_out) does it with the
    /// source's seed. Scaling, categories and what fills a missing cell are learnt from the other rows alone.
    pub fn load_holding_out(
        source: &ModelSource,
        files: &Files,
        loss: Loss,
        share: f64,
        notices: &Notices,
    ) -> Result<Self> {
        let held_out = Some(HeldOut { share, seed: source.seed });
        Self::read(source, DataReader { held_out, ..DataReader::new(files, loss, notices) }).map_err(typed)
    }

    fn read(source: &ModelSource, reader: DataReader) -> anyhow::Result<Self> {
        let DataReader { files, notices, held_out, .. } = reader;
        let training = files.part(Subset::Training, notices);
        let (file, all) = source.read(DataReader { files: training.as_ref().unwrap_or(files), ..reader })?;
        let (data, validation) = match held_out.map(|held_out| all.split(held_out)).transpose()? {
            Some([data, validation]) => (data, Some(validation)),
            None => (all, None),
        };
        let (model, head) = source.shaped(file.as_ref(), &data, false, notices)?;
        let part = |split: Subset| {
            let files = source.standardise.then(|| files.part(split, notices)).flatten();
            files.map(|files| data.read_test(&files, notices)).transpose()
        };
        let validation = validation.map_or_else(|| part(Subset::Validation), |own| Ok(Some(own)))?;
        let (test, origin) = (part(Subset::Test)?, Some((source.clone(), file)));
        Ok(Self { model, data, test, validation, head, origin, earlier: OnceLock::new() })
    }

    /// Moves a random `share` of the training rows to a set for validation, that share of each class. A run then keeps
    /// the model of the epoch with the least loss on them.
    pub fn hold_out(&mut self, share: f64, seed: u64) -> Result<()> {
        let [data, validation] = self.data.split(HeldOut { share, seed }).map_err(typed)?;
        (self.data, self.validation) = (data, Some(validation));
        Ok(())
    }

    /// Reads the test data, by the names of the training data's columns and classes.
    pub fn read_test(&mut self, files: &Files, notices: &Notices) -> Result<()> {
        let files = files.part(Subset::Test, notices).unwrap_or_else(|| files.clone());
        self.test.insert(self.data.read_test(&files, notices).map_err(typed)?).follow(&self.model);
        Ok(())
    }

    /// The rows that are held out, if any are.
    pub fn validation(&self) -> Option<&Dataset> {
        self.validation.as_ref()
    }

    /// The text of the recipe that built the model. A checkpoint knows the model by it.
    pub(super) fn recipe(&self) -> Option<String> {
        self.origin.as_ref().filter(|(source, _)| !source.is_file()).map(|(source, _)| source.to_string())
    }

    /// The task as a run with notes of version 1 had it: with each label as the number of its output, and no more scaling.
    pub(super) fn as_in_version_1(&self) -> anyhow::Result<&Self> {
        let Some((source, file)) = &self.origin else { return Ok(self) };
        let unnamed = |data: &Dataset| {
            let mut data = data.clone();
            if let Some(names) = data.schema.classes.take_if(|_| data.schema.numbered) {
                let number = |label: f32| {
                    names.get(label as usize).filter(|_| label >= 0.0).and_then(|name| name.parse().ok())
                };
                let labels = data.target.values();
                data.target =
                    Array::from_fn(data.target.shape(), |at| number(labels[at]).unwrap_or(labels[at]));
            }
            (data.schema.numbered, data.schema.features) = (false, None);
            data
        };
        let (data, test, validation) =
            (unnamed(&self.data), self.test.as_ref().map(unnamed), self.validation.clone());
        let (model, head) = source.shaped(file.as_ref(), &data, true, &Notices::new(|_| ()))?;
        let earlier = Self {
            model,
            data,
            test,
            validation,
            head,
            origin: self.origin.clone(),
            earlier: OnceLock::new(),
        };
        Ok(self.earlier.get_or_init(|| Box::new(earlier)))
    }

    /// The model, before any training.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The data to learn from.
    pub fn data(&self) -> &Dataset {
        &self.data
    }
}
