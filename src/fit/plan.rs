//! What a run is to do: the caller's options, and the batches and steps that follow for the data.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::augment::Augmentation;
use super::examples::{BatchCut, Examples};
use super::length::default_epochs;
use super::subject::{Sets, Subject};
use crate::backend::gpu::DeviceInfo;
use crate::backend::plan::AdapterClass;
use crate::base::Error;
use crate::data::messages::Notices;
use crate::engine::statistics::Statistics;
use crate::model::Model;

/// The device counts steps exactly up to here.
const MOST_STEPS: u64 = 1 << 24;

/// How long a [`Run`](super::Run) lasts, and where it keeps its place.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct RunOptions {
    /// The passes over the data. By default [`RunOptions::ENOUGH_EPOCHS`].
    pub epochs: usize,
    /// The batches whose gradients are added up for each step; 1 by default.
    pub batches_per_step: usize,
    /// With the epoch's number, decides the order of the rows.
    pub seed: u64,
    /// Whether the rate falls to 0 along a cosine over the whole run, which is the default. Otherwise
    /// [`Training::cosine_steps`](crate::Training::cosine_steps) holds.
    pub cosine: bool,
    /// The file that holds the run after each epoch, and when it is stopped.
    #[serde(skip)]
    pub checkpoint: Option<PathBuf>,
    /// A CSV file for the history, written along with the checkpoint.
    #[serde(skip)]
    pub log: Option<PathBuf>,
    /// Whether to go on from the checkpoint, if there is one. It must be from a run with the same settings.
    #[serde(skip)]
    pub resume: bool,
    /// Discards the checkpoint; with `resume`, accepts a new rate, clipping norm or weight decay instead.
    #[serde(skip)]
    pub force: bool,
    /// Stops after this many epochs with no lower loss on the task's validation rows.
    pub patience: Option<usize>,
    /// Mirrors a random half of the training images, left to right.
    pub flip: bool,
    /// Crops each training image at random from itself with a black border of this many pixels.
    pub crop: usize,
    /// Gives the layers that the options choose [adapters](crate::Model::add_adapters) of this rank, and trains only
    /// those and any new head.
    pub lora_rank: Option<usize>,
    /// Their alpha. By default it is the rank.
    pub lora_alpha: Option<f64>,
}

impl RunOptions {
    /// Stands for 10 epochs, or for as many more as a small data set needs: enough for 2,000 steps, or for 200 if the
    /// model is large. A resumed run takes the count that it began with.
    pub const ENOUGH_EPOCHS: usize = usize::MAX;
}

impl Default for RunOptions {
    fn default() -> Self {
        Self {
            epochs: Self::ENOUGH_EPOCHS,
            batches_per_step: 1,
            seed: 0,
            cosine: true,
            checkpoint: None,
            log: None,
            resume: false,
            force: false,
            patience: None,
            flip: false,
            crop: 0,
            lora_rank: None,
            lora_alpha: None,
        }
    }
}

/// The data of a run, and how it is cut into steps.
#[derive(Clone, Debug)]
pub(super) struct RunPlan<'a> {
    pub examples: &'a dyn Examples,
    pub test: Option<&'a dyn Examples>,
    pub validation: Option<&'a dyn Examples>,
    pub patience: Option<usize>,
    pub augmentation: Option<Augmentation>,
    pub epochs: usize,
    pub batches: BatchCut,
    pub batches_per_step: usize,
    pub seed: u64,
    pub checkpoint: Option<PathBuf>,
    pub log: Option<PathBuf>,
}

impl<'a> RunPlan<'a> {
    pub(super) fn new(
        subject: &'a dyn Subject,
        model: &Model,
        batch: usize,
        run: &RunOptions,
        notices: &Notices,
    ) -> Result<Self> {
        let Sets { training: examples, validation, test } = subject.sets();
        ensure!(run.epochs > 0, Error::Options("a run needs at least one epoch".to_owned()));
        ensure!(run.batches_per_step > 0, Error::Options("a step needs at least one batch".to_owned()));
        ensure!(
            !run.resume || run.checkpoint.is_some(),
            Error::Options("there is no checkpoint to resume from; name its file".to_owned())
        );
        ensure!(
            run.patience.is_none_or(|epochs| epochs > 0 && validation.is_some()),
            Error::Usage(
                "--patience counts one or more epochs, and needs rows to judge them by: give --validation"
                    .to_owned()
            )
        );
        let batches = subject.batches(model, batch, notices)?;
        let epochs = match run.epochs {
            RunOptions::ENOUGH_EPOCHS => {
                let steps = batches.count(examples.count()).div_ceil(run.batches_per_step);
                default_epochs(
                    &*model.graph(batches.size)?,
                    batches.size.saturating_mul(run.batches_per_step),
                    steps,
                )
            }
            given => given,
        };
        let plan = Self {
            validation,
            patience: run.patience,
            augmentation: subject.augmentation(model, run)?,
            examples,
            test,
            epochs,
            batches,
            batches_per_step: run.batches_per_step,
            seed: run.seed,
            checkpoint: run.checkpoint.clone(),
            log: run.log.clone(),
        };
        let steps = plan.steps();
        ensure!(
            steps <= MOST_STEPS,
            Error::Limit(format!("the run has {steps} steps; the limit is {MOST_STEPS}"))
        );
        Ok(plan)
    }

    /// Whether the trainer keeps the examples, so that a step needs only their numbers.
    pub(super) fn is_loaded(&self) -> bool {
        self.augmentation.is_none() && self.examples.whole().is_some()
    }

    pub(super) fn steps_per_epoch(&self) -> usize {
        self.batches.count(self.examples.count()).div_ceil(self.batches_per_step)
    }

    /// The rows of each step of an epoch that takes the examples in this order.
    pub(super) fn cut_into_steps<'o>(&self, order: &'o [usize]) -> Vec<&'o [usize]> {
        let used = order.len().min(self.batches.count(order.len()) * self.batches.size);
        order[..used].chunks(self.batches.size.saturating_mul(self.batches_per_step)).collect()
    }

    pub(super) fn steps(&self) -> u64 {
        (self.epochs as u64).saturating_mul(self.steps_per_epoch() as u64)
    }
}

/// The steps between two looks at the loss, which are also where a run can stop. A look waits
/// for the device. It goes by the work and not the clock, so that each run sums its losses alike.
pub(super) fn stretch(device: &DeviceInfo, step: &Statistics, batch: usize) -> usize {
    let on_processor = device.class.is_none_or(|class| class == AdapterClass::Software);
    let (flops, most) = if on_processor { (2e9, 16) } else { (2e11, 128) };
    let pieces = batch.div_ceil(step.rows_at_once) as f64;
    ((flops / (step.flops * pieces)) as usize).clamp(1, most)
}
