//! A model together with the data that it is to learn, or to be measured on.

use std::path::Path;
use std::sync::OnceLock;

use super::ends::Shaped;
use super::record::RunRecord;
use super::source::ModelSource;
use crate::base::Result;
use crate::data::dataset::Dataset;
use crate::data::files::Files;
use crate::data::images::splits::Subset;
use crate::data::messages::{Notices, typed};
use crate::data::reader::DataReader;
use crate::data::rules::Rules;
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
    is_scaled: bool,
    origin: Option<TaskOrigin>,
    /// The same task, read again by the rules of a run that it resumes.
    earlier: OnceLock<Box<Self>>,
}

/// All that a task was loaded from.
#[derive(Clone, Debug)]
struct TaskOrigin {
    source: ModelSource,
    files: Files,
    held_out: Option<HeldOut>,
    /// What [`Task::hold_out`] and [`Task::read_test`] were given afterwards.
    held_out_later: Vec<HeldOut>,
    test_files: Option<Files>,
}

impl Files {
    /// Has a [`Task`] read these files as the run in this checkpoint did, if there is one. A [`Run`](super::Run) that
    /// resumes reads them again if need be, so this is for files that only an earlier nilgrad accepts, and saves time.
    pub fn read_as_in(&mut self, checkpoint: &Path) {
        let saved = RunRecord::in_checkpoint(checkpoint);
        self.rules = saved.map_or(Rules::default(), |saved| saved.rules);
    }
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
            is_scaled: false,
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
        let training = files.part(Subset::Training, notices)?;
        let (file, all) = source.read(DataReader { files: training.as_ref().unwrap_or(files), ..reader })?;
        let (data, validation) = match held_out.map(|held_out| all.split(held_out)).transpose()? {
            Some([data, validation]) => (data, Some(validation)),
            None => (all, None),
        };
        let Shaped { model, head, is_scaled } = source.shaped(file.as_ref(), &data, files.rules, notices)?;
        let part = |split: Subset| {
            let files = if source.standardise { files.part(split, notices)? } else { None };
            files.map(|files| data.read_test(&files, notices)).transpose()
        };
        let validation = validation.map_or_else(|| part(Subset::Validation), |held| Ok(Some(held)))?;
        let test = part(Subset::Test)?;
        let origin = Some(TaskOrigin {
            source: source.clone(),
            files: files.clone(),
            held_out,
            held_out_later: Vec::new(),
            test_files: None,
        });
        Ok(Self { model, data, test, validation, head, is_scaled, origin, earlier: OnceLock::new() })
    }

    /// Moves a random `share` of the training rows to a set for validation, that share of each class. A run then keeps
    /// the model of the epoch with the least loss on them.
    pub fn hold_out(&mut self, share: f64, seed: u64) -> Result<()> {
        let [data, validation] = self.data.split(HeldOut { share, seed }).map_err(typed)?;
        self.data = data;
        self.validation = Some(validation);
        self.origin.iter_mut().for_each(|origin| origin.held_out_later.push(HeldOut { share, seed }));
        self.earlier.take();
        Ok(())
    }

    /// Reads the test data, by the names of the training data's columns and classes.
    pub fn read_test(&mut self, files: &Files, notices: &Notices) -> Result<()> {
        let rules = self.origin.as_ref().map_or(files.rules, |origin| origin.files.rules);
        let files = Files { rules, ..files.clone() };
        let part = files.part(Subset::Test, notices).map_err(typed)?;
        let test = self.data.read_test(part.as_ref().unwrap_or(&files), notices).map_err(typed)?;
        self.test.insert(test).follow(&self.model);
        self.origin.iter_mut().for_each(|origin| origin.test_files = Some(files.clone()));
        self.earlier.take();
        Ok(())
    }

    /// The rows that are held out, if any are.
    pub fn validation(&self) -> Option<&Dataset> {
        self.validation.as_ref()
    }

    /// The text of the recipe that built the model. A checkpoint knows the model by it.
    pub(super) fn recipe(&self) -> Option<String> {
        let source = &self.origin.as_ref()?.source;
        (!source.is_file()).then(|| source.to_string())
    }

    /// The task as a run with these rules reads it.
    pub(super) fn read_by(&self, rules: Rules) -> anyhow::Result<&Self> {
        let Some(origin) = self.origin.as_ref().filter(|origin| origin.files.rules != rules) else {
            return Ok(self);
        };
        let files = Files { rules, ..origin.files.clone() };
        let silence = Notices::new(|_| ());
        let reader =
            DataReader { held_out: origin.held_out, ..DataReader::new(&files, self.data.loss, &silence) };
        let mut task = Self::read(&origin.source, reader)?;
        origin.held_out_later.iter().try_for_each(|held| task.hold_out(held.share, held.seed))?;
        origin.test_files.iter().try_for_each(|files| task.read_test(files, &silence))?;
        Ok(self.earlier.get_or_init(|| Box::new(task)))
    }

    /// The model, before any training.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Whether the model got constants that scale this data. Its weights alone are then of no use.
    pub fn is_scaled(&self) -> bool {
        self.is_scaled
    }

    /// The data to learn from.
    pub fn data(&self) -> &Dataset {
        &self.data
    }
}
