//! A language model with the chats that it is to learn.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use chrono::NaiveDate;
use rayon::prelude::*;
use wildmatch::WildMatch;

use super::chats::{self, ChatRecord};
use super::model::LanguageModel;
use super::packing::{self, Packs};
use super::template::{self, CLOCK};
use super::turns::{Tokens, TurnReader};
use crate::backend::device::Device;
use crate::backend::plan::AdapterClass;
use crate::base::text::counted;
use crate::base::{self, Array, Error, mapped};
use crate::data::messages::{Notices, typed};
use crate::data::rules::Rules;
use crate::data::split::HeldOut;
use crate::engine::check::Check;
use crate::engine::options::Options;
use crate::engine::solver::Solver;
use crate::engine::team::Team;
use crate::fit::examples::{BatchCut, Examples};
use crate::fit::record::{Fingerprint, RunRecord, Settings};
use crate::fit::subject::{Sets, Subject};
use crate::fit::{Run, RunOptions};
use crate::graph::Parameter;
use crate::model::Model;
use crate::optimizer::settings::{Optimizer, Training};
use crate::system::loss::Loss;

/// The weights that get adapters.
const MATRICES: &str = "model.layers.*_proj.weight";
const USUAL_RANK: usize = 8;
/// Rows are no longer than this, unless a conversation is.
const LONGEST_ROW: usize = 4096;
/// On a processor, more tokens at once are no faster.
pub(super) const PIECE_TOKENS: usize = 640;
/// A small file gets up to so many epochs, until it has so many steps.
const MOST_EPOCHS: usize = 10;
const FEWEST_STEPS: usize = 60;
const DATE_SETTING: &str = "the date in the chat template";

/// The files of a [`ChatTask`], and how its chats are taken.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct ChatOptions {
    /// The chats to train on.
    pub input: PathBuf,
    /// The folder for the adapters, which also holds the checkpoint while the run lasts.
    pub out: PathBuf,
    /// Chats to measure after each epoch.
    pub test_input: Option<PathBuf>,
    /// The share of the conversations to hold out. The run then keeps the epoch with the least loss on them.
    pub validation: Option<f64>,
    /// The conversations in a step; 8 by default.
    pub batch: usize,
    /// The most tokens of a conversation. By default it is the most that the model takes.
    pub length: Option<usize>,
    /// Whether a longer one is left out. Otherwise it is an error.
    pub skip_longer: bool,
    /// Whether `out` gets a whole model, in the form that it came in, with the adapters in `out/adapters`.
    pub merge: bool,
    /// Seeds the adapters, the order, and the choice for validation.
    pub seed: u64,
    /// Whether to go on from the checkpoint, if there is one.
    pub resume: bool,
    /// Pads all rows to one length. Where they differ much that is slower, but it keeps to a limit on memory.
    pub one_length: bool,
}

impl ChatOptions {
    /// The defaults.
    pub fn new(input: impl Into<PathBuf>, out: impl Into<PathBuf>) -> Self {
        Self {
            input: input.into(),
            out: out.into(),
            test_input: None,
            validation: None,
            batch: 8,
            length: None,
            skip_longer: false,
            merge: false,
            seed: 0,
            resume: false,
            one_length: false,
        }
    }

    /// The file that holds an unfinished run.
    pub fn checkpoint(&self) -> PathBuf {
        self.out.join("run.checkpoint")
    }
}

/// A language model and its chats, as tokens that are packed into rows.
#[derive(Debug)]
pub struct ChatTask {
    pub(super) source: LanguageModel,
    pub(super) options: ChatOptions,
    model: Model,
    pub(super) training: Packs,
    validation: Option<Packs>,
    test: Option<Packs>,
    /// The rows of a step.
    rows: usize,
    /// The day that a template writes into the chats. A resumed run keeps its own.
    date: NaiveDate,
}

impl ChatTask {
    /// Reads the chats, and checks that the results can be written.
    pub fn load(model: &LanguageModel, options: &ChatOptions, notices: &Notices) -> base::Result<Self> {
        Self::read(model, options, notices).map_err(typed)
    }

    fn read(source: &LanguageModel, options: &ChatOptions, notices: &Notices) -> Result<Self> {
        let context = source.contents.decoder.context;
        let limit = options.length.unwrap_or(context);
        ensure!(options.batch > 0, Error::Usage("a step needs at least one conversation".to_owned()));
        let saved = options.resume.then(|| RunRecord::in_checkpoint(&options.checkpoint())).flatten();
        let date = saved.and_then(|saved| saved.setting(DATE_SETTING)).unwrap_or_else(template::today);
        let reader = TurnReader::new(&source.contents, date)?;
        let read = |path: &PathBuf| tokens_in(path, &reader, limit, options, notices);
        let mut training = read(&options.input)?;
        let test = options.test_input.as_ref().map(read).transpose()?;
        let longest = training.iter().chain(test.iter().flatten()).map(Vec::len).max().unwrap_or(1);
        if longest > context {
            notices.tell(format_args!(
                "the model was made for {context} tokens, and a conversation has {longest}"
            ));
        }
        let mut validation = None;
        if let Some(share) = options.validation {
            let alike = Array::from_fn([training.len()], |_| 0.0);
            let parts = HeldOut { share, seed: options.seed }.rows(&alike, Loss::Mse)?;
            let [kept, held] =
                parts.map(|part| part.iter().map(|&at| std::mem::take(&mut training[at])).collect());
            (training, validation) = (kept, Some(held));
        }
        let (mut training, rows) =
            Packs::for_training(training, options.batch, options.length.unwrap_or(LONGEST_ROW));
        if options.one_length {
            training.lengths.truncate(1);
        }
        let [validation, test] =
            [validation, test].map(|set| set.map(|set| Packs::for_scoring(set, &training.lengths)));
        let model = source.network(longest, false)?;
        let task = Self {
            source: source.clone(),
            options: options.clone(),
            model,
            training,
            validation,
            test,
            rows,
            date,
        };
        task.claim_folder()?;
        Ok(task)
    }

    /// The conversations to train on, and those held out.
    pub fn conversations(&self) -> [usize; 2] {
        [Some(&self.training), self.validation.as_ref()]
            .map(|set| set.map_or(0, |set| set.conversations().len()))
    }

    /// The default optimizer: Adam, with its gradient clipped to a norm of 1. Its rate is 0.001, and less for a model that
    /// is wider than 2,048.
    pub fn training(&self) -> Training {
        let rate = 1e-3 * (2048.0 / self.source.contents.decoder.width as f64).min(1.0);
        Training { clip_norm: Some(1.0), ..Training::new(Optimizer::Adam, rate) }
    }

    /// Compiles the step, and resumes as [`Run::in_team`] does. The task itself sets the loss, the batch, the seed and the
    /// checkpoint. By default the adapters have rank 8, and there is one epoch, or up to 10 for a small file.
    pub fn start(
        &self,
        device: &Device,
        options: &Options,
        training: &Training,
        run: &RunOptions,
        notices: &Notices,
        team: Option<Arc<dyn Team>>,
    ) -> base::Result<Run<'_>> {
        let steps = self.training.count().div_ceil(self.rows);
        let usual_epochs = FEWEST_STEPS.div_ceil(steps).min(MOST_EPOCHS);
        let run = RunOptions {
            epochs: if run.epochs == RunOptions::ENOUGH_EPOCHS { usual_epochs } else { run.epochs },
            lora_rank: Some(self.rank(run)),
            seed: self.options.seed,
            checkpoint: Some(self.options.checkpoint()),
            resume: self.options.resume,
            ..run.clone()
        };
        if team.as_ref().is_some_and(|team| team.size() > self.rows) {
            let rows = counted(self.rows, "row");
            notices.tell(format_args!(
                "a step is packed into {rows}, so some processes get none; raise --batch"
            ));
        }
        let mut options = self.completed(options)?;
        if device.info().class.is_none_or(|class| class == AdapterClass::Software) {
            options.piece = Some((PIECE_TOKENS / self.training.lengths[0]).max(1));
        }
        Run::start(device, self, &options, training, &run, notices, team).map_err(typed)
    }

    /// Compares the gradients for the shortest conversation with `f64`. The adapters get random values for that, since
    /// at the start half of the gradients are 0.
    pub fn check(&self, device: &Device, options: &Options, run: &RunOptions) -> base::Result<Check> {
        let mut options = Options { batch: 1, ..self.completed(options)? };
        let mut model = self.model.clone();
        options.train_adapters(&mut model, self.rank(run), self.rank(run) as f64, self.options.seed)?;
        let mut random = fastrand::Rng::with_seed(self.options.seed);
        for name in options.parameters.iter().filter(|name| name.contains(".lora_B.")) {
            let shape = model.parameter(name).map(Array::shape).unwrap_or_default().to_vec();
            model.set_parameter(name, Array::from_fn(shape, |_| 0.02 * (random.f32() - 0.5)))?;
        }
        let shortest = Vec::from_iter(self.training.conversations().iter().min_by_key(|tokens| tokens.len()));
        let length = shortest[0].len();
        let (inputs, targets) = packing::arrays(&[shortest], length).map_err(typed)?;
        Solver::for_batch(device, &model, &options, &inputs, &targets)?.check_named(&inputs, &targets)
    }

    /// That of any adapters that the model has already.
    fn rank(&self, run: &RunOptions) -> usize {
        let present = self.model.adapters().next().map(|(adapter, _)| adapter.rank);
        run.lora_rank.or(present).unwrap_or(USUAL_RANK)
    }

    fn completed(&self, options: &Options) -> base::Result<Options> {
        let mut options =
            Options { loss: Loss::CrossEntropy, batch: self.rows, class_axis: Some(-1), ..options.clone() };
        if options.parameters.is_empty() {
            options.parameters.push(MATRICES.to_owned());
        }
        let graph = self.model.any_graph()?;
        let chosen = options.wanted(graph)?.into_iter().map(|number| &graph.parameters[number]);
        let allowed = WildMatch::new(MATRICES);
        let mut matrices = chosen.filter(|weight| weight.values.shape().len() > 1).map(|weight| &weight.name);
        match matrices.find(|name| !allowed.matches(name) && !name.contains(".lora_")) {
            Some(name) => Err(Error::Usage(format!(
                "--params chooses \"{name}\", but only the layers' matrices get adapters, as with '*q_proj*'"
            ))),
            None => Ok(options),
        }
    }
}

/// The conversations of a file that have at most `limit` tokens.
pub(super) fn tokens_in(
    path: &Path,
    reader: &TurnReader,
    limit: usize,
    options: &ChatOptions,
    notices: &Notices,
) -> Result<Vec<Tokens>> {
    let name = path.display();
    let samples = chats::read(path)?;
    let has_system = |(_, sample): &(_, ChatRecord)| matches!(sample, ChatRecord::Chat(chat) if chat.messages[0]["role"] == "system");
    if samples.iter().any(has_system) && reader.drops_system_message() {
        notices.tell(format_args!(
            "{name}: the model's chat template leaves out system messages; to train on one, put it into the first turn"
        ));
    }
    let results: Vec<_> = samples.par_iter().map(|(_, sample)| reader.tokens(sample)).collect();
    let mut kept = Vec::new();
    let mut longer = Vec::new();
    for ((spot, _), tokens) in samples.iter().zip(results) {
        match tokens.with_context(|| format!("{name}: {spot}"))? {
            tokens if tokens.len() > limit => longer.push((tokens.len(), spot)),
            tokens => kept.push(tokens),
        }
    }
    if let Some((most, spot)) = longer.iter().max_by_key(|(len, _)| *len) {
        let bound = if options.length.is_some() { "--length" } else { "the model's limit of" };
        let count = counted(longer.len(), "conversation");
        let finding = format!("{name}: {count} longer than {bound} {limit}, and {spot} has {most} tokens");
        ensure!(
            options.skip_longer && !kept.is_empty(),
            "{finding}; none is ever cut, so give --length {most}, or leave them out with --skip-longer"
        );
        notices.tell(format_args!("{finding}; those are left out"));
    }
    Ok(kept)
}

impl Subject for ChatTask {
    fn by_rules(&self, _: Rules) -> Result<&dyn Subject> {
        Ok(self)
    }

    fn model(&self) -> &Model {
        &self.model
    }

    fn sets(&self) -> Sets<'_> {
        let [validation, test] = [&self.validation, &self.test].map(|set| set.as_ref().map(|set| set as _));
        Sets { training: &self.training, validation, test }
    }

    fn identity(&self) -> Result<Settings> {
        let contents = &self.source.contents;
        let weight = |print: Fingerprint, Parameter { values, .. }: &Parameter| {
            let print = print.bytes(values.stored());
            mapped::let_go(values.stored());
            print
        };
        let weights = self.model.any_graph()?.parameters.iter().fold(Fingerprint::default(), weight);
        let turns = contents.decoder.rotations.iter().flat_map(|rotation| &rotation.0);
        // The angles may differ in their last bits from one system to another.
        let sizes = format!("{:?} {:.4e}", contents.decoder.windows, turns.sum::<f32>());
        let mut settings = Settings::from([
            ("the model".to_owned(), Fingerprint::default().bytes(sizes.as_bytes()).finish()),
            ("the initial weights".to_owned(), weights.finish()),
            ("the conversations in a step".to_owned(), self.options.batch.to_string()),
        ]);
        if contents.codec.template.as_ref().is_some_and(|source| source.contains(CLOCK)) {
            settings.insert(DATE_SETTING.to_owned(), self.date.to_string());
        }
        Ok(settings)
    }

    fn batches(&self, _: &Model, size: usize, _: &Notices) -> Result<BatchCut> {
        Ok(BatchCut { size, exact: false, least: 1 })
    }

    fn untrained_loss(&self) -> f64 {
        1.0
    }
}
