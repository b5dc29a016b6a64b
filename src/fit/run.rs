//! The training loop: epochs of shuffled batches, with a checkpoint after each and on a stop.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::earlier;
use super::examples::{self, Examples};
use super::log::Log;
use super::plan::RunPlan;
use super::record::{Epoch, RunRecord};
use crate::base::{self, Arrays, Error};
use crate::data::messages::typed;
use crate::data::schema::Schema;
use crate::engine::statistics::Statistics;
use crate::engine::team::Team;
use crate::engine::train::evaluation::Evaluation;
use crate::engine::train::trainer::{Progress, Trainer};
use crate::model::Model;

/// A loss this many times that of an untrained model counts as diverging.
pub(super) const DIVERGING: f64 = 10.0;
/// After this many epochs, one replaces the checkpoint only if that is at least so old. Writing would outlast the steps.
const EPOCHS_ALWAYS_SAVED: usize = 100;
const SAVING_INTERVAL: Duration = Duration::from_millis(250);

/// Where a [`Run`] stands, each time that it looks at the loss.
#[derive(Clone, Debug, serde::Serialize)]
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
    /// For text: see [`Run::tokens_per_second`].
    pub tokens_per_second: Option<f64>,
    /// The epoch's figures, if it has just ended and been saved.
    pub finished: Option<Epoch>,
}

/// Trains a [`Task`](super::Task)'s model for some epochs. A run that is stopped or killed resumes from its checkpoint,
/// and on the same device ends with the same bits as an unbroken one.
#[derive(Debug)]
pub struct Run<'a> {
    pub(super) plan: RunPlan<'a>,
    pub(super) trainer: Trainer,
    pub(super) record: RunRecord,
    /// What the trained model is to remember of its data.
    pub(super) schema: Schema,
    /// The steps between two looks at the loss.
    pub(super) stretch: usize,
    /// The step of the checkpoint on disk, and whether its loss is within the limit.
    pub(super) saved: Option<(u64, bool)>,
    pub(super) saved_at: Option<Instant>,
    /// Weights with a greater loss are diverging, and at an epoch's end do not replace the checkpoint.
    pub(super) loss_limit: f64,
    pub(super) log: Option<Log>,
    /// The tokens of the steps that this process has taken, and their time.
    pub(super) pace: (u64, Duration),
}

impl<'a> Run<'a> {
    fn team(&self) -> Option<&dyn Team> {
        self.trainer.membership.as_ref().map(|membership| &*membership.team)
    }

    /// Whether this process writes the files.
    pub(super) fn leads(&self) -> bool {
        self.team().is_none_or(|team| team.rank() == 0)
    }

    /// In a team: the share of its steps' time that this process has waited for the others and for the sums.
    pub fn waiting_share(&self) -> Option<f64> {
        self.trainer.membership.as_ref()?.waiting_share()
    }

    /// For text: the tokens of the steps since it was started or resumed, padding apart, over those steps' time.
    pub fn tokens_per_second(&self) -> Option<f64> {
        let (tokens, time) = self.pace;
        (tokens > 0).then(|| tokens as f64 / time.as_secs_f64())
    }

    /// The rows in a batch, which are no more than the data has.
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
        let RunPlan { examples, seed, .. } = self.plan;
        while !self.is_over() {
            let epoch = self.record.history.len() + 1;
            let order = examples::shuffled(examples.count(), seed, epoch);
            let epoch_steps = self.plan.cut_into_steps(&order);
            for part in epoch_steps[self.record.current.steps..].chunks(self.stretch) {
                let progress = self.take_steps(part)?;
                let steps = self.steps();
                let loss = self.record.current.mean_loss();
                let now = RunProgress {
                    epoch,
                    steps,
                    loss,
                    learning_rate: progress.learning_rate,
                    tokens_per_second: self.tokens_per_second(),
                    finished: None,
                };
                report(&now);
                let ends_epoch = self.record.current.steps == epoch_steps.len();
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
        let done = self.record.history.len();
        let best = self.record.best().map_or(0, |best| best.epoch);
        done >= self.plan.epochs || self.plan.patience.is_some_and(|patience| done - best >= patience)
    }

    /// A batch as the present epoch trains on it.
    fn training_batch(&self, rows: &[usize]) -> Result<(Arrays, Arrays)> {
        let (inputs, targets) = self.plan.examples.batch(rows)?;
        let Some(augmentation) = &self.plan.augmentation else { return Ok((inputs, targets)) };
        Ok((augmentation.apply(inputs, rows, self.plan.seed, self.record.history.len() + 1)?, targets))
    }

    /// Queues a step on these rows, a batch at a time.
    fn queue_step(&mut self, rows: &[usize]) -> Result<()> {
        let batches = rows.chunks(self.plan.batches.size);
        let count = batches.len();
        for (number, rows) in (1..).zip(batches) {
            let rows = self.plan.batches.share(rows, self.team());
            let is_last = number == count;
            if rows.is_empty() {
                self.trainer.step_without_rows()?;
            } else if self.plan.is_loaded() {
                if is_last { self.trainer.step_on(rows) } else { self.trainer.accumulate_on(rows) }?;
            } else {
                let (inputs, targets) = self.training_batch(rows)?;
                if is_last {
                    self.trainer.step_named(&inputs, &targets)
                } else {
                    self.trainer.accumulate(inputs, targets)
                }?;
            }
        }
        Ok(())
    }

    /// Queues some steps, and then waits for them all.
    fn take_steps(&mut self, steps: &[&[usize]]) -> Result<Progress> {
        let tokens = self.plan.examples.tokens(&steps.concat()).map(|tokens| (tokens, Instant::now()));
        steps.iter().try_for_each(|rows| self.queue_step(rows))?;
        let progress = self.trainer.progress()?;
        if let Some(step) = progress.bad_step {
            // The trainer has kept the weights as that step found them.
            let (input, target) = self.training_batch(steps[(step - self.steps() - 1) as usize])?;
            // This fails if an index out of range is the cause.
            self.trainer.evaluate_named(&input, &target).with_context(|| format!("step {step}"))?;
            return Err(self.diverged(&format!("at step {step}"), &input));
        }
        self.record.current.steps += steps.len();
        let mut count = progress.rows;
        if let Some((tokens, begun)) = tokens {
            self.pace = (self.pace.0 + tokens.all, self.pace.1 + begun.elapsed());
            count = tokens.trained;
        }
        self.record.current.loss += progress.loss.unwrap_or(0.0) * count as f64;
        self.record.current.rows += count;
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
        let (loss, accuracy) = if self.record.rules.are_earlier() {
            earlier::score(&mut self.trainer, examples, self.plan.batches)?
        } else {
            let score = examples::score(&mut self.trainer, examples, self.plan.batches)?;
            (score.loss, score.accuracy)
        };
        Ok((Some(loss).filter(|loss| loss.is_finite()), accuracy))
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
