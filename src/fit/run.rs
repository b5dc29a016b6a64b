//! The training loop: epochs of shuffled batches, with a checkpoint after each and on a stop.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::agreement;
use super::examples::{self, Examples};
use super::log::Log;
use super::plan::{RunOptions, RunPlan, stretch};
use super::record::{Epoch, NotesVersion, RunRecord, Settings};
use super::scaling::Scaling;
use super::task::Task;
use crate::backend::device::Device;
use crate::base::{self, Arrays, Error};
use crate::data::dataset::Dataset;
use crate::data::messages::{Notices, typed};
use crate::data::schema::{self, Schema};
use crate::data::targets::classifies;
use crate::engine::options::Options;
use crate::engine::statistics::Statistics;
use crate::engine::team::{Team, gather_json};
use crate::engine::train::{Evaluation, Progress, Trainer, Training, checkpoint};
use crate::engine::variants::Key;
use crate::graph::Mode;
use crate::model::Model;
use crate::system::classes::OutputReading;
use crate::system::loss::Loss;
use crate::system::normals::NormalLoss;

/// A loss this many times that of an untrained model counts as diverging.
const DIVERGING: f64 = 10.0;
/// After this many epochs, one replaces the checkpoint only if that is at least so old. Writing would outlast the steps.
const EPOCHS_ALWAYS_SAVED: usize = 100;
const SAVING_INTERVAL: Duration = Duration::from_millis(250);

/// Where a [`Run`] stands, each time that it looks at the loss.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunProgress {
    /// The epoch under way, from 1.
    pub epoch: usize,
    /// The steps taken, from the start of the run.
    pub steps: u64,
    /// The mean loss of the epoch so far.
    pub loss: f64,
    /// The present rate.
    pub learning_rate: f64,
    /// The epoch's figures, if it has just ended and been saved.
    pub finished: Option<Epoch>,
}

/// Trains a [`Task`]'s model for some epochs. A run that is stopped or killed resumes from its checkpoint,
/// and on the same device ends with the same bits as an unbroken one.
#[derive(Debug)]
pub struct Run<'a> {
    pub(super) plan: RunPlan<'a>,
    pub(super) trainer: Trainer,
    pub(super) record: RunRecord,
    /// What the trained model is to remember of its data.
    pub(super) schema: Schema,
    /// The steps between two looks at the loss.
    stretch: usize,
    /// The step of the checkpoint on disk, and whether its loss is within the limit.
    pub(super) saved: Option<(u64, bool)>,
    saved_at: Option<Instant>,
    /// Weights with a greater loss are diverging, and at an epoch's end do not replace the checkpoint.
    pub(super) loss_limit: f64,
    pub(super) log: Option<Log>,
    notices: Notices,
}

impl<'a> Run<'a> {
    /// Compiles the step, reads all the data once so that no fault in it waits for an epoch's end, and resumes from
    /// the checkpoint or discards it. `options.batch` is the rows in a step. A loss that is not finite always ends the run.
    pub fn new(
        device: &Device,
        task: &'a Task,
        options: &Options,
        training: &Training,
        run: &RunOptions,
        notices: &Notices,
    ) -> base::Result<Self> {
        Self::in_team(device, task, options, training, run, notices, None)
    }

    /// The same as one of a [`Team`]'s processes, which all make the same calls. `options.batch` is the whole batch. The
    /// first process writes the checkpoint and the log, and all read the checkpoint to resume.
    pub fn in_team(
        device: &Device,
        task: &'a Task,
        options: &Options,
        training: &Training,
        run: &RunOptions,
        notices: &Notices,
        team: Option<Arc<dyn Team>>,
    ) -> base::Result<Self> {
        options.validate()?;
        if let Some(data) = task.test.iter().chain([&task.data]).find(|data| data.loss != options.loss) {
            return Err(Error::Options(format!(
                "the data is for {}, but the loss is {}",
                data.loss, options.loss
            )));
        }
        Self::start(device, task, options, training, run, notices, team).map_err(typed)
    }

    fn start(
        device: &Device,
        task: &'a Task,
        options: &Options,
        training: &Training,
        run: &RunOptions,
        notices: &Notices,
        team: Option<Arc<dyn Team>>,
    ) -> Result<Self> {
        let notes = run.checkpoint.as_deref().filter(|_| run.resume).and_then(checkpoint::notes_of);
        let saved = notes.as_deref().and_then(|notes| RunRecord::from_notes(notes).ok());
        let version = saved.as_ref().map(|saved| saved.version).unwrap_or_default();
        let is_version_1 = version == NotesVersion::One;
        let task = task.by_rules_of(version)?;
        let (mut options, run) = (options.clone(), &mut run.clone());
        if let Some(saved) = &saved {
            keep_defaults_of(saved, &mut options, run);
        }
        task.model.mode_notices(options.mode).iter().for_each(|notice| notices.tell(notice));
        let (model, trained) = with_adapters(task, &options, run)?;
        let model = trained.training_form(&model)?;
        if options.mode == Mode::Auto {
            options.mode = model.mode();
        }
        let plan = RunPlan::new(task, &model, options.batch, run, notices)?;
        options.batch = plan.batches.size;
        let cosine_steps = if run.cosine { Some(plan.steps()) } else { training.cosine_steps };
        let training = Training { cosine_steps, stop_on_bad_loss: true, ..training.clone() };
        let settings = plan.settings(task, &options, &training, run)?;
        if let Some(team) = team.as_deref() {
            agreement::require(team, settings.clone(), &options, notes.as_deref())?;
            if model.graph(options.batch)?.thinnest_norm().is_some() {
                notices.tell("batch norm uses the statistics of each process's own rows, so the result depends on their number");
            }
            options.batch =
                if plan.batches.exact { options.batch } else { plan.batches.largest_share(team.size()) };
        }

        options.parameters = trained.parameters;
        options.last_layers = trained.last_layers;
        let (inputs, targets) = plan.examples.batch(&Vec::from_iter(0..options.batch))?;
        let (model, first) = model.batch(&options, &inputs, &targets)?;
        // A scaling in a model from elsewhere is a part of it, and is trained through as PyTorch would.
        let is_ours = task.recipe().is_some()
            || !task.head.is_empty()
            || model.metadata(schema::KEY).is_some() && model.summary().producer.starts_with("nilgrad");
        options.units = Scaling::units_of(&first.graph).filter(|_| {
            is_ours && !is_version_1 && !classifies(options.loss) && options.normal_loss.is_none()
        });
        let trainer = Trainer::for_key(device, &model, &options, &training, Key::of(&first), team.clone())?;
        let stretch = stretch(device.info(), &trainer.statistics(), options.batch);
        // All must look at the loss after the same steps, whatever their devices.
        let stretch = team.map_or(Ok(stretch), |team| gather_json(&*team, &stretch).map(|all| all[0]))?;
        let mut started = Self::with_trainer(plan, trainer, settings, stretch)?;
        started.schema = task.data.schema.clone();
        started.record.version = version;
        let first_loss = started.loss_on(&Vec::from_iter(0..started.batch()))?;
        started.loss_limit = DIVERGING * first_loss.max(untrained_loss(&task.data));
        started.notices = notices.clone();
        started.pick_up(run, notices)?;
        Ok(started)
    }

    pub(super) fn with_trainer(
        plan: RunPlan<'a>,
        mut trainer: Trainer,
        settings: Settings,
        stretch: usize,
    ) -> Result<Self> {
        if let Some((inputs, targets)) = plan.examples.whole().filter(|_| plan.is_loaded()) {
            trainer.load_named_data(&inputs, &targets)?;
        }
        for (name, data) in [("the validation data", plan.validation), ("the test data", plan.test)] {
            data.map(|data| examples::score(&mut trainer, data, plan.batches)).transpose().context(name)?;
        }
        let leads = trainer.membership.as_ref().is_none_or(|own| own.team.rank() == 0);
        let log = plan.log.clone().filter(|_| leads).map(|path| Log::new(path, plan.validation.is_some()));
        let record = RunRecord { settings, ..RunRecord::default() };
        Ok(Self {
            plan,
            trainer,
            record,
            schema: Schema::default(),
            stretch,
            saved: None,
            saved_at: None,
            loss_limit: f64::INFINITY,
            log,
            notices: Notices::new(|_| ()),
        })
    }

    fn team(&self) -> Option<&dyn Team> {
        self.trainer.membership.as_ref().map(|own| &*own.team)
    }

    /// Whether this process writes the files.
    pub(super) fn leads(&self) -> bool {
        self.team().is_none_or(|team| team.rank() == 0)
    }

    /// In a team: the share of its steps' time that this process has waited for the others and for the sums.
    pub fn waiting_share(&self) -> Option<f64> {
        self.trainer.membership.as_ref()?.waiting_share()
    }

    /// The rows in a step, which are no more than the data has.
    pub fn batch(&self) -> usize {
        self.plan.batches.size
    }

    /// The epochs of the whole run.
    pub fn planned_epochs(&self) -> usize {
        self.plan.epochs
    }

    /// The steps of the whole run. Each epoch has equally many.
    pub fn planned_steps(&self) -> u64 {
        self.plan.steps()
    }

    /// The work and the memory of one step.
    pub fn statistics(&self) -> Statistics {
        self.trainer.statistics()
    }

    /// The finished epochs, those before a resume included.
    pub fn history(&self) -> &[Epoch] {
        &self.record.history
    }

    /// With rows for validation: the first epoch with the least loss on them so far.
    pub fn best_epoch(&self) -> Option<&Epoch> {
        self.record.best()
    }

    /// How a finished run's model does on its `validation` and `test` data, or else on its `training` data.
    pub fn evaluations(&mut self) -> base::Result<Vec<(&'static str, Evaluation)>> {
        let RunPlan { examples, validation, test, .. } = self.plan;
        let training = Some(examples).filter(|_| validation.or(test).is_none());
        let mut all = Vec::new();
        for (name, data) in [("training", training), ("validation", validation), ("test", test)] {
            all.extend(self.score(data).map_err(typed)?.map(|score| (name, score)));
        }
        Ok(all)
    }

    /// The name for each class number, where the classes have names.
    pub fn classes(&self) -> Option<&[String]> {
        self.schema.classes.as_deref()
    }

    /// The model of the [best epoch](Self::best_epoch), or else the present one. It remembers the loss and how its data is read.
    pub fn model(&mut self) -> base::Result<Model> {
        let mut model = self.trainer.best_model()?;
        self.schema.store_in(&mut model).map_err(typed)?;
        Ok(model)
    }

    /// The steps taken, those before a resume included.
    pub fn steps(&self) -> u64 {
        (self.record.history.len() * self.plan.steps_per_epoch() + self.record.current.steps) as u64
    }

    /// Trains to the end of the last epoch, or until the patience runs out. Every few steps it calls `report` and reads `stop`; if that is set,
    /// it saves its place and returns [`Error::Interrupted`]. The checkpoint stays for the caller to remove, once
    /// the [`model`](Self::model) is safe.
    pub fn finish(&mut self, stop: &AtomicBool, mut report: impl FnMut(&RunProgress)) -> base::Result<()> {
        self.train(stop, &mut report).map_err(typed)
    }

    fn train(&mut self, stop: &AtomicBool, report: &mut dyn FnMut(&RunProgress)) -> Result<()> {
        let RunPlan { examples, batches, seed, .. } = self.plan;
        while !self.is_over() {
            let epoch = self.record.history.len() + 1;
            let order = examples::shuffled(examples.count(), seed, epoch);
            let batches = batches.cut(&order);
            for part in batches[self.record.current.steps..].chunks(self.stretch) {
                let progress = self.take_steps(part)?;
                let (steps, loss) = (self.steps(), self.record.current.mean_loss());
                let now =
                    RunProgress { epoch, steps, loss, learning_rate: progress.learning_rate, finished: None };
                report(&now);
                let ends_epoch = self.record.current.steps == batches.len();
                // Read once, so that a run never stops without having saved.
                let mut asked = [f32::from(stop.load(Ordering::Relaxed))];
                self.team().map_or(Ok(()), |team| team.sum(&mut asked))?;
                let stops = asked[0] > 0.0 && steps < self.plan.steps();
                if ends_epoch || stops {
                    let is_sound = self.try_weights(part[part.len() - 1])?;
                    let finished = ends_epoch.then(|| self.close_epoch(&progress)).transpose()?;
                    if !is_sound && self.is_over() {
                        self.require_usable_model()?;
                    }
                    if is_sound && self.is_due_to_save() || stops || self.is_over() {
                        self.save(is_sound)?;
                    }
                    self.log.iter_mut().try_for_each(|log| log.update(&self.record.history, false))?;
                    if ends_epoch {
                        report(&RunProgress { finished, ..now });
                    }
                }
                if stops && !self.is_over() {
                    let place = format!("interrupted after step {steps} of {}", self.plan.steps());
                    bail!(Error::Interrupted(match &self.plan.checkpoint {
                        Some(path) =>
                            format!("{place}, which {} holds; add --resume to go on", path.display()),
                        None => place,
                    }));
                }
            }
        }
        Ok(self.trainer.return_to_best()?)
    }

    fn is_over(&self) -> bool {
        let (done, best) = (self.record.history.len(), self.record.best().map_or(0, |best| best.epoch));
        done >= self.plan.epochs || self.plan.patience.is_some_and(|patience| done - best >= patience)
    }

    /// A batch as the present epoch trains on it.
    fn training_batch(&self, rows: &[usize]) -> Result<(Arrays, Arrays)> {
        let (inputs, targets) = self.plan.examples.batch(rows)?;
        let Some(augmentation) = &self.plan.augmentation else { return Ok((inputs, targets)) };
        Ok((augmentation.apply(inputs, rows, self.plan.seed, self.record.history.len() + 1)?, targets))
    }

    /// Queues a step for each batch, and then waits for them all.
    fn take_steps(&mut self, batches: &[&[usize]]) -> Result<Progress> {
        for rows in batches {
            let rows = self.plan.batches.share(rows, self.team());
            if rows.is_empty() {
                self.trainer.step_without_rows()?;
            } else if self.plan.is_loaded() {
                self.trainer.step_on(rows)?;
            } else {
                let (input, target) = self.training_batch(rows)?;
                self.trainer.step_named(&input, &target)?;
            }
        }
        let progress = self.trainer.progress()?;
        if let Some(step) = progress.bad_step {
            // The trainer has kept the weights as that step found them.
            let (input, target) = self.training_batch(batches[(step - self.steps() - 1) as usize])?;
            // This fails if an index out of range is the cause.
            self.trainer.evaluate_named(&input, &target).with_context(|| format!("step {step}"))?;
            return Err(self.diverged(&format!("at step {step}"), &input));
        }
        self.record.current.steps += batches.len();
        self.record.current.loss += progress.loss.unwrap_or(0.0) * progress.rows as f64;
        self.record.current.rows += progress.rows;
        Ok(progress)
    }

    pub(super) fn loss_on(&mut self, rows: &[usize]) -> Result<f64> {
        Ok(examples::score_rows(&mut self.trainer, self.plan.examples, rows, self.plan.batches)?.loss)
    }

    /// A step's loss is that of the weights before it. Those after the last step are tried here, before they replace a
    /// good checkpoint. Says whether a run could go on from them.
    fn try_weights(&mut self, rows: &[usize]) -> Result<bool> {
        let loss = self.loss_on(rows)?;
        if loss.is_finite() {
            return Ok(loss <= self.loss_limit);
        }
        Err(self.diverged(&format!("after step {}", self.steps()), &self.plan.examples.batch(rows)?.0))
    }

    /// Fails if the model that the run would give has diverged. One batch may be an outlier, so all the data decides.
    fn require_usable_model(&mut self) -> Result<()> {
        if self.record.best().is_some_and(|best| best.epoch < self.record.history.len()) {
            return Ok(());
        }
        let loss = examples::score(&mut self.trainer, self.plan.examples, self.plan.batches)?.loss;
        ensure!(
            loss <= self.loss_limit,
            "the run has diverged: its last weights have a loss of {loss:.3e}, over {DIVERGING} times that of an untrained \
             model. No model is written. {}",
            self.remedy()
        );
        Ok(())
    }

    fn diverged(&mut self, when: &str, input: &Arrays) -> anyhow::Error {
        let origin = match self.trainer.first_non_finite_named(input) {
            Ok(Some(layer)) => format!("the first layer affected is \"{layer}\""),
            Ok(None) => "every layer's output is finite, so the loss itself overflows".to_owned(),
            Err(error) => format!("the first layer affected could not be found ({error})"),
        };
        let epoch = self.record.history.len() + 1;
        anyhow!(
            "the loss is not finite {when} (epoch {epoch}): {origin}. No model is written. {}",
            self.remedy()
        )
    }

    /// What to do about a run that has diverged.
    fn remedy(&self) -> String {
        match self.saved.zip(self.plan.checkpoint.as_deref().map(Path::display)) {
            Some(((step, true), checkpoint)) => {
                format!(
                    "{checkpoint} keeps step {step}; go on from there with --resume --force and a lower --lr, or --clip"
                )
            }
            Some((_, checkpoint)) => {
                format!(
                    "{checkpoint} was diverging already; start afresh with --force alone and a lower --lr, or --clip"
                )
            }
            None => "Try a lower --lr, or --clip, and look for extreme values in the data".to_owned(),
        }
    }

    fn score(&mut self, examples: Option<&dyn Examples>) -> Result<Option<Evaluation>> {
        examples.map(|examples| examples::score(&mut self.trainer, examples, self.plan.batches)).transpose()
    }

    /// The loss, if it is finite, and the accuracy that an epoch records for some data.
    fn figures(&mut self, examples: Option<&dyn Examples>) -> Result<(Option<f64>, Option<f64>)> {
        let Some(examples) = examples else { return Ok((None, None)) };
        let batches = self.plan.batches;
        // Earlier versions left out the eikonal loss, and rows that did not fill a batch. Epochs must stay comparable.
        let is_earlier = self.record.version < NotesVersion::Three;
        let score = match is_earlier && batches.exact {
            true => {
                let rows = Vec::from_iter(0..examples.count() / batches.size * batches.size);
                examples::score_rows(&mut self.trainer, examples, &rows, batches)?
            }
            false => examples::score(&mut self.trainer, examples, batches)?,
        };
        let has_eikonal = matches!(self.trainer.variants.options.normal_loss, Some(NormalLoss::Eikonal(_)));
        let loss = if is_earlier && has_eikonal { score.loss_without_last_term() } else { score.loss };
        Ok((Some(loss).filter(|loss| loss.is_finite()), score.accuracy))
    }

    fn close_epoch(&mut self, progress: &Progress) -> Result<Epoch> {
        let epoch = self.record.history.len() + 1;
        let skipped_before = self.record.history.last().map_or(0, |last| last.skipped_steps);
        ensure!(
            progress.skipped_steps - skipped_before < self.record.current.steps as u64,
            "no step of epoch {epoch} had a finite gradient, so nothing is learnt; \
             `nilgrad grad` names the parameters affected"
        );
        let (test_loss, test_accuracy) = self.figures(self.plan.test)?;
        let (validation_loss, validation_accuracy) = self.figures(self.plan.validation)?;
        let finished = Epoch {
            epoch,
            steps: self.steps(),
            skipped_steps: progress.skipped_steps,
            learning_rate: progress.learning_rate,
            loss: std::mem::take(&mut self.record.current).mean_loss(),
            test_loss,
            test_accuracy,
            validation_loss,
            validation_accuracy,
        };
        self.record.history.push(finished.clone());
        if self.record.best().is_some_and(|best| best.epoch == epoch) {
            self.trainer.keep_as_best()?;
        }
        Ok(finished)
    }

    fn is_due_to_save(&self) -> bool {
        self.record.history.len() <= EPOCHS_ALWAYS_SAVED
            || self.saved_at.is_none_or(|at| at.elapsed() >= SAVING_INTERVAL)
    }

    fn save(&mut self, is_sound: bool) -> Result<()> {
        if let Some(path) = &self.plan.checkpoint {
            if self.leads() {
                self.trainer.save_checkpoint(path, &self.record.to_notes()?)?;
            }
            self.saved = Some((self.steps(), is_sound));
            self.saved_at = Some(Instant::now());
        }
        Ok(())
    }
}

/// Gives a resumed run the rules that it began with, wherever the caller has left the choice to a default.
fn keep_defaults_of(saved: &RunRecord, options: &mut Options, run: &mut RunOptions) {
    if options.mode == Mode::Auto {
        options.mode = saved.setting("--mode").unwrap_or(Mode::Eval);
    }
    if run.epochs == RunOptions::ENOUGH_EPOCHS {
        run.epochs = saved.setting("--epochs").unwrap_or(run.epochs);
    }
    if saved.version < NotesVersion::Three {
        options.reading = OutputReading::Literal;
    }
}

/// The task's model with any adapters that the run asks for, and options that choose what is then trained.
fn with_adapters(task: &Task, options: &Options, run: &RunOptions) -> Result<(Model, Options)> {
    let mut model = task.model.clone();
    let Some(rank) = run.lora_rank else { return Ok((model, options.clone())) };
    let graph = task.model.any_graph()?;
    let chosen =
        Vec::from_iter(options.wanted(graph)?.into_iter().map(|number| &*graph.parameters[number].name));
    let is_chosen = |name: &str| chosen.contains(&name) && task.head.iter().all(|new| new != name);
    let size = (rank, run.lora_alpha.unwrap_or(rank as f64));
    let adapters = model.adapt(is_chosen, !options.parameters.is_empty(), size, run.seed)?;
    let parameters = [adapters, task.head.clone()].concat();
    Ok((model, Options { parameters, last_layers: None, ..options.clone() }))
}

/// About the loss of a model that has learnt nothing.
fn untrained_loss(data: &Dataset) -> f64 {
    let deviations = Scaling::of(&data.target).deviation;
    let deviation = f64::from(deviations.values().iter().copied().fold(0.0, f32::max));
    match data.loss {
        Loss::Mse => deviation * deviation,
        Loss::L1 | Loss::Huber => deviation,
        Loss::CrossEntropy | Loss::Bce => 1.0,
        _ => f64::INFINITY,
    }
}
