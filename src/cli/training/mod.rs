//! The training loop: epochs of shuffled batches, with a checkpoint after each and on Ctrl-C.

mod display;
mod examples;
mod optimizer;
mod record;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use nilgrad::{AdapterClass, Array, DeviceInfo, Progress, Statistics, Trainer};

use display::Display;
pub use display::loss_text;
pub use examples::{Batching, Examples};
pub use optimizer::OptimizerFlags;
pub use record::{Epoch, Fingerprint, Record, Settings};

/// The settings that `--force` may change in the middle of a run.
const ADJUSTABLE: [&str; 3] = ["--lr", "--clip", "--weight-decay"];

/// What a run is to do.
pub struct Course<'a> {
    pub examples: &'a dyn Examples,
    pub test: Option<&'a dyn Examples>,
    pub epochs: usize,
    pub batching: Batching,
    pub seed: u64,
    pub checkpoint: &'a Path,
    pub log: Option<&'a Path>,
}

impl Course<'_> {
    pub fn steps_per_epoch(&self) -> usize {
        self.batching.count(self.examples.count())
    }

    pub fn steps(&self) -> u64 {
        (self.epochs as u64).saturating_mul(self.steps_per_epoch() as u64)
    }
}

/// The steps between two looks at the loss, which are also where Ctrl-C takes effect. A look waits
/// for the device. It goes by the work and not the clock, so that each run sums its losses alike.
pub fn stretch(device: &DeviceInfo, step: &Statistics, batch: usize) -> usize {
    let on_processor = device.class.is_none_or(|class| class == AdapterClass::Software);
    let (flops, most) = if on_processor { (2e9, 16) } else { (2e11, 128) };
    let pieces = batch.div_ceil(step.rows_at_once) as f64;
    ((flops / (step.flops * pieces)) as usize).clamp(1, most)
}

pub struct Run<'a> {
    course: &'a Course<'a>,
    pub trainer: Trainer,
    pub record: Record,
    /// The step of the checkpoint on disk.
    saved: Option<u64>,
}

impl<'a> Run<'a> {
    /// Checks the data, so that no fault in it waits for the end of an epoch.
    pub fn new(course: &'a Course<'a>, mut trainer: Trainer, settings: Settings) -> Result<Self> {
        if let Some((inputs, targets)) = course.examples.whole() {
            trainer.load_data(inputs, targets)?;
        }
        if let Some(test) = course.test {
            examples::score(&mut trainer, test, course.batching).context("the test data")?;
        }
        Ok(Self { course, trainer, record: Record { settings, ..Record::default() }, saved: None })
    }

    /// The steps taken.
    pub fn steps(&self) -> u64 {
        (self.record.history.len() * self.course.steps_per_epoch() + self.record.current.steps) as u64
    }

    /// Goes back to the checkpoint, which must have this run's settings.
    pub fn resume(&mut self, force: bool) -> Result<()> {
        const ADVICE: &str = "repeat that run's command, or start afresh with --force and no --resume";
        let path = self.course.checkpoint;
        let notes = self.trainer.load_checkpoint(path).map_err(|error| anyhow!("{error}; {ADVICE}"))?;
        let saved = Record::from_notes(&notes).with_context(|| format!("the notes in {}", path.display()))?;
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
            saved.history.len() <= self.course.epochs && saved.current.steps < self.course.steps_per_epoch(),
            "{} is damaged: its place is beyond the end of the run",
            path.display()
        );
        (self.record.history, self.record.current) = (saved.history, saved.current);
        self.saved = Some(self.steps());
        self.write_log()
    }

    /// Trains to the end of the last epoch, looking at the loss and at `stop` after each `stretch` of steps.
    pub fn finish(&mut self, stretch: usize, stop: &AtomicBool) -> Result<()> {
        let &Course { examples, epochs, batching, seed, .. } = self.course;
        let mut display = Display::new(epochs, self.steps(), self.course.steps())?;
        for epoch in self.record.history.len() + 1..=epochs {
            let order = examples::shuffled(examples.count(), seed, epoch);
            let batches = batching.cut(&order);
            for part in batches[self.record.current.steps..].chunks(stretch) {
                let progress = self.take_steps(part)?;
                display.advance(epoch, self.steps(), self.record.current.mean_loss(), progress.learning_rate);
                let ends_epoch = self.record.current.steps == batches.len();
                // Read once, so that a run never stops without having saved.
                let stops = stop.load(Ordering::Relaxed) && self.steps() < self.course.steps();
                if ends_epoch || stops {
                    self.require_sound_weights(part[part.len() - 1])?;
                    let finished = ends_epoch.then(|| self.close_epoch(&progress)).transpose()?;
                    self.save()?;
                    finished.inspect(|epoch| display.finish_epoch(epoch, self.course.test.is_some()));
                }
                if stops {
                    bail!(
                        "interrupted after step {} of {}, which {} holds; add --resume to go on",
                        self.steps(),
                        self.course.steps(),
                        self.course.checkpoint.display()
                    );
                }
            }
        }
        Ok(())
    }

    /// Queues a step for each batch, and then waits for them all.
    fn take_steps(&mut self, batches: &[&[usize]]) -> Result<Progress> {
        let examples = self.course.examples;
        for rows in batches {
            if examples.whole().is_some() {
                self.trainer.step_on(rows)?;
            } else {
                let (input, target) = examples.batch(rows)?;
                self.trainer.step(&input, &target)?;
            }
        }
        let progress = self.trainer.progress()?;
        if let Some(step) = progress.bad_step {
            // The trainer has kept the weights as that step found them.
            let (input, _) = examples.batch(batches[(step - self.steps() - 1) as usize])?;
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
        let (input, target) = self.course.examples.batch(rows)?;
        if self.trainer.evaluate(&input, &target)?.loss.is_finite() {
            return Ok(());
        }
        Err(self.diverged(&format!("after step {}", self.steps()), &input))
    }

    fn diverged(&mut self, when: &str, input: &Array) -> Error {
        let origin = match self.trainer.first_non_finite(input) {
            Ok(Some(layer)) => format!("the first layer affected is \"{layer}\""),
            Ok(None) => "every layer's output is finite, so the loss itself overflows".to_owned(),
            Err(error) => format!("the first layer affected could not be found ({error})"),
        };
        let remedy = match self.saved {
            Some(step) => format!(
                "{} keeps step {step}; go on from there with --resume --force and a lower --lr, or --clip",
                self.course.checkpoint.display()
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
        let score = |test| examples::score(&mut self.trainer, test, self.course.batching);
        let score = self.course.test.map(score).transpose()?;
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
        self.trainer.save_checkpoint(self.course.checkpoint, &self.record.to_notes()?)?;
        self.saved = Some(self.steps());
        self.write_log()
    }

    fn write_log(&self) -> Result<()> {
        self.course.log.map_or(Ok(()), |path| self.record.write_log(path))
    }
}
