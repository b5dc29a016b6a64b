//! A model together with the data that it is to learn, or to be measured on.

use super::source::ModelSource;
use crate::base::Result;
use crate::data::dataset::Dataset;
use crate::data::files::Files;
use crate::data::messages::{Notices, typed};
use crate::model::Model;
use crate::system::loss::Loss;

/// A model and its data, made to suit each other.
#[derive(Debug)]
pub struct Task {
    pub(super) model: Model,
    pub(super) data: Dataset,
    pub(super) test: Option<Dataset>,
    /// The text of the recipe that built the model. A checkpoint knows the model by it.
    pub(super) recipe: Option<String>,
}

impl Task {
    /// A model and data that are at hand already. `test` is measured after each epoch of a run.
    pub fn new(mut model: Model, mut data: Dataset, mut test: Option<Dataset>) -> Result<Self> {
        data.input.fit(&mut model).map_err(typed)?;
        test.iter_mut().chain([&mut data]).for_each(|data| data.follow(&model));
        Ok(Self { model, data, test, recipe: None })
    }

    /// Loads both. A table is read by the names that a saved model remembers, and a recipe gets its
    /// sizes from the data.
    pub fn load(source: &ModelSource, files: &Files, loss: Loss, notices: &Notices) -> Result<Self> {
        let (model, data) = source.load_with_data(files, loss, notices).map_err(typed)?;
        Ok(Self { model, data, test: None, recipe: (!source.is_file()).then(|| source.to_string()) })
    }

    /// Reads the test data, by the names of the training data's columns and classes.
    pub fn read_test(&mut self, files: &Files, notices: &Notices) -> Result<()> {
        self.test.insert(self.data.read_test(files, notices).map_err(typed)?).follow(&self.model);
        Ok(())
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
