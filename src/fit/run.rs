//! The training loop: epochs of shuffled batches, with a checkpoint after each and on a stop.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::examples;
use super::plan::{RunOptions, RunPlan, stretch};
use super::record::{Epoch, RunRecord, Settings};
use super::task::Task;
use crate::backend::device::Device;
use crate::base::{self, Arrays, Error};
use crate::data::messages::{Notices, typed};
use crate::data::schema::Schema;
use crate::engine::options::Options;
use crate::engine::statistics::Statistics;
use crate::engine::train::{Progress, Trainer, Training};
use crate::engine::variants::Key;
use crate::model::Model;

/// The settings that `--force` may change in the middle of a run.
const ADJUSTABLE: [&str; 3] = ["--lr", "--clip", "--weight-decay"];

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
    plan: RunPlan<'a>,
    pub(super) trainer: Trainer,
    pub(super) record: RunRecord,
    /// What the trained model is to remember of its data.
    schema: Schema,
    /// The steps between two looks at the loss.
    stretch: usize,
    /// The step of the checkpoint on disk.
    saved: Option<u64>,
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
        options.validate()?;
        if let Some(data) = task.test.iter().chain([&task.data]).find(|data| data.loss != options.loss) {
            return Err(Error::Options(format!(
                "the data is for {}, but the loss is {}",
                data.loss, options.loss
            )));
        }
        let start = || {
            let plan = RunPlan::new(task, options.batch, run, notices)?;
            let options = Options { batch: plan.batches.size, ..options.clone() };
            let cosine_steps = if run.cosine { Some(plan.steps()) } else { training.cosine_steps };
            let training = Training { cosine_steps, stop_on_bad_loss: true, ..training.clone() };
            let settings = plan.settings(task, &options, &training)?;
            let (inputs, targets) = plan.examples.batch(&Vec::from_iter(0..options.batch))?;
            let (model, first) = task.model.batch(&options, &inputs, &targets)?;
            let trainer = Trainer::for_key(device, &model, &options, &training, Key::of(&first))?;
            let stretch = stretch(device.info(), &trainer.statistics(), options.batch);
            let mut started = Self::with_trainer(plan, trainer, settings, stretch)?;
            started.schema = task.data.schema.clone();
            started.pick_up(run, notices)?;
            Ok(started)
        };
        start().map_err(typed)
    }

    pub(super) fn with_trainer(
        plan: RunPlan<'a>,
        mut trainer: Trainer,
        settings: Settings,
        stretch: usize,
    ) -> Result<Self> {
        if let Some((inputs, targets)) = plan.examples.whole() {
            trainer.load_named_data(&inputs, &targets)?;
        }
        if let Some(test) = plan.test {
            examples::score(&mut trainer, test, plan.batches).context("the test data")?;
        }
        let record = RunRecord { settings, ..RunRecord::default() };
        Ok(Self { plan, trainer, record, schema: Schema::default(), stretch, saved: None })
    }

    /// The rows in a step, which are no more than the data has.
    pub fn batch(&self) -> usize {
        self.plan.batches.size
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

    /// The model with its present weights. It remembers the loss and the data's names.
    pub fn model(&mut self) -> base::Result<Model> {
        let mut model = self.trainer.model()?;
        self.schema.store_in(&mut model).map_err(typed)?;
        Ok(model)
    }

    /// The steps taken, those before a resume included.
    pub fn steps(&self) -> u64 {
        (self.record.history.len() * self.plan.steps_per_epoch() + self.record.current.steps) as u64
    }

    /// Resumes from the checkpoint or discards it, as the options say.
    fn pick_up(&mut self, run: &RunOptions, notices: &Notices) -> Result<()> {
        let Some(path) = &run.checkpoint else { return Ok(()) };
        let name = path.display();
        match (path.exists(), run.resume) {
            (true, true) => {
                self.resume(path, run.force)?;
                notices.tell(format_args!("resuming from {name}, after step {}", self.steps()));
            }
            (true, false) if run.force => {
                std::fs::remove_file(path).with_context(|| format!("cannot remove {name}"))?;
                notices.tell(format_args!("discarded {name}"));
            }
            (true, false) => bail!(
                "{name} holds an unfinished run: add --resume to go on with it, or --force to discard it"
            ),
            (false, true) => {
                notices.tell(format_args!("there is no {name}, so the run starts from the beginning"))
            }
            (false, false) => {}
        }
        Ok(())
    }

    /// Goes back to the checkpoint, which must have this run's settings.
    pub(super) fn resume(&mut self, path: &Path, force: bool) -> Result<()> {
        const ADVICE: &str = "repeat that run's command, or start afresh with --force and no --resume";
        let notes = self.trainer.load_checkpoint(path).map_err(|error| anyhow!("{error}; {ADVICE}"))?;
        let saved =
            RunRecord::from_notes(&notes).with_context(|| format!("the notes in {}", path.display()))?;
        let (names, phrases): (Vec<_>, Vec<_>) = saved.differences(&self.record.settings).into_iter().unzip();
        let adjustable = names.iter().all(|name| ADJUSTABLE.contains(name));
        ensure!(
            names.is_empty() || force && adjustable,
            "{} is from another run: {}; {}",
            path.display(),
            phrases.join("; "),
            if adjustable { "add --force to go on with the new value" } else { ADVICE }
        );
        ensure!(
            saved.history.len() <= self.plan.epochs && saved.current.steps < self.plan.steps_per_epoch(),
            "{} is damaged: its place is beyond the end of the run",
            path.display()
        );
        (self.record.history, self.record.current) = (saved.history, saved.current);
        self.saved = Some(self.steps());
        self.write_log()
    }

    /// Trains to the end of the last epoch. Every few steps it calls `report` and reads `stop`; if that is set,
    /// it saves its place and returns [`Error::Interrupted`]. The checkpoint stays for the caller to remove, once
    /// the [`model`](Self::model) is safe.
    pub fn finish(&mut self, stop: &AtomicBool, mut report: impl FnMut(&RunProgress)) -> base::Result<()> {
        self.train(stop, &mut report).map_err(typed)
    }

    fn train(&mut self, stop: &AtomicBool, report: &mut dyn FnMut(&RunProgress)) -> Result<()> {
        let RunPlan { examples, epochs, batches, seed, .. } = self.plan;
        for epoch in self.record.history.len() + 1..=epochs {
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
                let stops = stop.load(Ordering::Relaxed) && steps < self.plan.steps();
                if ends_epoch || stops {
                    self.require_sound_weights(part[part.len() - 1])?;
                    let finished = ends_epoch.then(|| self.close_epoch(&progress)).transpose()?;
                    self.save()?;
                    if ends_epoch {
                        report(&RunProgress { finished, ..now });
                    }
                }
                if stops {
                    let place = format!("interrupted after step {steps} of {}", self.plan.steps());
                    bail!(Error::Interrupted(match &self.plan.checkpoint {
                        Some(path) =>
                            format!("{place}, which {} holds; add --resume to go on", path.display()),
                        None => place,
                    }));
                }
            }
        }
        Ok(())
    }

    /// Queues a step for each batch, and then waits for them all.
    fn take_steps(&mut self, batches: &[&[usize]]) -> Result<Progress> {
        let examples = self.plan.examples;
        for rows in batches {
            if examples.whole().is_some() {
                self.trainer.step_on(rows)?;
            } else {
                let (input, target) = examples.batch(rows)?;
                self.trainer.step_named(&input, &target)?;
            }
        }
        let progress = self.trainer.progress()?;
        if let Some(step) = progress.bad_step {
            // The trainer has kept the weights as that step found them.
            let (input, target) = examples.batch(batches[(step - self.steps() - 1) as usize])?;
            // This fails if an index out of range is the cause.
            self.trainer.evaluate_named(&input, &target).with_context(|| format!("step {step}"))?;
            return Err(self.diverged(&format!("at step {step}"), &input));
        }
        self.record.current.steps += batches.len();
        self.record.current.loss += progress.loss.unwrap_or(0.0) * progress.rows as f64;
        self.record.current.rows += progress.rows;
        Ok(progress)
    }

    /// A step's loss is that of the weights before it. Those after the last step are tried here,
    /// before they replace a good checkpoint.
    fn require_sound_weights(&mut self, rows: &[usize]) -> Result<()> {
        let (input, target) = self.plan.examples.batch(rows)?;
        if self.trainer.evaluate_named(&input, &target)?.loss.is_finite() {
            return Ok(());
        }
        Err(self.diverged(&format!("after step {}", self.steps()), &input))
    }

    fn diverged(&mut self, when: &str, input: &Arrays) -> anyhow::Error {
        let origin = match self.trainer.first_non_finite_named(input) {
            Ok(Some(layer)) => format!("the first layer affected is \"{layer}\""),
            Ok(None) => "every layer's output is finite, so the loss itself overflows".to_owned(),
            Err(error) => format!("the first layer affected could not be found ({error})"),
        };
        let remedy = match self.saved.zip(self.plan.checkpoint.as_ref()) {
            Some((step, checkpoint)) => format!(
                "{} keeps step {step}; go on from there with --resume --force and a lower --lr, or --clip",
                checkpoint.display()
            ),
            None => "Try a lower --lr, or --clip, and look for extreme values in the data".to_owned(),
        };
        let epoch = self.record.history.len() + 1;
        anyhow!("the loss is not finite {when} (epoch {epoch}): {origin}. No model is written. {remedy}")
    }

    fn close_epoch(&mut self, progress: &Progress) -> Result<Epoch> {
        let epoch = self.record.history.len() + 1;
        let skipped_before = self.record.history.last().map_or(0, |last| last.skipped_steps);
        ensure!(
            progress.skipped_steps - skipped_before < self.record.current.steps as u64,
            "no step of epoch {epoch} had a finite gradient, so nothing is learnt; \
             `nilgrad grad` names the parameters affected"
        );
        let score = |test| examples::score(&mut self.trainer, test, self.plan.batches);
        let score = self.plan.test.map(score).transpose()?;
        let finished = Epoch {
            epoch,
            steps: self.steps(),
            skipped_steps: progress.skipped_steps,
            learning_rate: progress.learning_rate,
            loss: std::mem::take(&mut self.record.current).mean_loss(),
            test_loss: score.map(|score| score.loss).filter(|loss| loss.is_finite()),
            test_accuracy: score.and_then(|score| score.accuracy),
        };
        self.record.history.push(finished.clone());
        Ok(finished)
    }

    fn save(&mut self) -> Result<()> {
        if let Some(path) = &self.plan.checkpoint {
            self.trainer.save_checkpoint(path, &self.record.to_notes()?)?;
            self.saved = Some(self.steps());
        }
        self.write_log()
    }

    fn write_log(&self) -> Result<()> {
        self.plan.log.as_ref().map_or(Ok(()), |path| self.record.write_log(path))
    }
}
