//! What a run trains: a model with its examples. A [`Task`] is one, and a language model with its chats is another.

use anyhow::{Result, bail, ensure};

use super::augment::Augmentation;
use super::examples::{BatchCut, Examples};
use super::plan::RunOptions;
use super::record::{Fingerprint, Settings};
use super::scaling::Scaling;
use super::task::Task;
use crate::base::Array;
use crate::data::messages::Notices;
use crate::data::rules::Rules;
use crate::data::schema::{self, Schema};
use crate::data::targets::classifies;
use crate::engine::options::Options;
use crate::graph::Graph;
use crate::model::Model;
use crate::system::loss::Loss;

pub(crate) struct Sets<'a> {
    pub training: &'a dyn Examples,
    pub validation: Option<&'a dyn Examples>,
    pub test: Option<&'a dyn Examples>,
}

pub(crate) trait Subject {
    /// Itself, as a run with these rules reads it.
    fn by_rules(&self, rules: Rules) -> Result<&dyn Subject>;

    fn model(&self) -> &Model;

    fn sets(&self) -> Sets<'_>;

    /// What a checkpoint knows the model by.
    fn identity(&self) -> Result<Settings>;

    /// Batches of about `size` rows, for its model as it is trained.
    fn batches(&self, model: &Model, size: usize, notices: &Notices) -> Result<BatchCut>;

    /// About the loss of a model that has learnt nothing.
    fn untrained_loss(&self) -> f64;

    fn augmentation(&self, _: &Model, _: &RunOptions) -> Result<Option<Augmentation>> {
        Ok(None)
    }

    /// The parameters of a new head.
    fn head(&self) -> &[String] {
        &[]
    }

    /// See [`Options::units`].
    fn units(&self, _: &Model, _: &Graph, _: &Options, _: Rules) -> Option<Array> {
        None
    }

    /// What the trained model is to remember of its data.
    fn schema(&self) -> Schema {
        Schema::default()
    }
}

impl Subject for Task {
    fn by_rules(&self, rules: Rules) -> Result<&dyn Subject> {
        Ok(self.read_by(rules)?)
    }

    fn model(&self) -> &Model {
        &self.model
    }

    fn sets(&self) -> Sets<'_> {
        let [validation, test] = [&self.validation, &self.test].map(|set| set.as_ref().map(|set| set as _));
        Sets { training: &self.data, validation, test }
    }

    fn identity(&self) -> Result<Settings> {
        let graph = match self.recipe() {
            Some(recipe) => recipe,
            None => Fingerprint::default().bytes(&self.model.identity()?).finish(),
        };
        let weights =
            self.model.parameters().fold(Fingerprint::default(), |print, (_, values)| print.array(values));
        Ok(Settings::from([
            ("the model".to_owned(), graph),
            ("the initial weights".to_owned(), weights.finish()),
        ]))
    }

    /// Batches of `size` rows, or of all the rows if those are fewer and the model is free to take them.
    fn batches(&self, model: &Model, mut size: usize, notices: &Notices) -> Result<BatchCut> {
        let Task { data, test, validation, .. } = self;
        if data.is_indivisible {
            notices.tell(
            "an input has no row for each example, and ties the rows together: each step takes all the data",
        );
            return Ok(BatchCut { size: 1, exact: true, least: 1 });
        }
        if model.fixed_batch().is_none() {
            size = size.min(data.rows().max(1));
        }
        let exact = model.mixes_rows();
        let sets = [("training", Some(data)), ("validation", validation.as_ref()), ("test", test.as_ref())];
        for (name, data) in sets.into_iter().filter_map(|(name, data)| Some((name, data?))) {
            let rows = data.rows();
            ensure!(rows > 0, "the {name} data has no rows");
            data.require_a_target_each(name)?;
            let rule = format!("the model mixes the rows of a batch, and so needs exactly {size} at a time");
            match rows % size {
                _ if exact && rows < size => bail!("{rule}, but the {name} data has {rows}"),
                rest @ 1.. if exact && name == "training" => notices
                    .tell(format_args!("{rule}: each epoch leaves out {rest} training rows, drawn anew")),
                _ => {}
            }
        }
        let needs_two =
            !exact && size > 1 && model.graph(size)?.thinnest_norm().is_some_and(|(_, count)| count == 1);
        if needs_two && data.rows() % size == 1 {
            notices.tell(
            "batch norm has no statistics for a batch of one row: each epoch leaves out a row, drawn anew",
        );
        }
        Ok(BatchCut { size, exact, least: 1 + usize::from(needs_two) })
    }

    fn untrained_loss(&self) -> f64 {
        let deviations = Scaling::of(&self.data.target).deviation;
        let deviation = f64::from(deviations.values().iter().copied().fold(0.0, f32::max));
        match self.data.loss {
            Loss::Mse => deviation * deviation,
            Loss::L1 | Loss::Huber => deviation,
            Loss::CrossEntropy | Loss::Bce => 1.0,
            _ => f64::INFINITY,
        }
    }

    fn augmentation(&self, model: &Model, run: &RunOptions) -> Result<Option<Augmentation>> {
        Augmentation::new(model, &self.data, run)
    }

    fn head(&self) -> &[String] {
        &self.head
    }

    fn units(&self, model: &Model, graph: &Graph, options: &Options, rules: Rules) -> Option<Array> {
        // A scaling in a model from elsewhere is a part of it, and is trained through as PyTorch would.
        let is_ours = self.recipe().is_some()
            || !self.head.is_empty()
            || model.metadata(schema::KEY).is_some() && model.summary().producer.starts_with("nilgrad");
        Scaling::units_of(graph).filter(|_| {
            is_ours && rules != Rules::One && !classifies(options.loss) && options.normal_loss.is_none()
        })
    }

    fn schema(&self) -> Schema {
        self.data.schema.clone()
    }
}
