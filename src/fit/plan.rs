//! What a run is to do: the caller's options, and the batches and steps that follow for the data.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use super::augment::Augmentation;
use super::examples::{BatchCut, Examples};
use super::length::default_epochs;
use super::task::Task;
use crate::backend::gpu::DeviceInfo;
use crate::backend::plan::AdapterClass;
use crate::base::Error;
use crate::data::messages::Notices;
use crate::engine::statistics::Statistics;
use crate::model::Model;

/// The device counts steps exactly up to here.
const MOST_STEPS: u64 = 1 << 24;

/// How long a [`Run`](super::Run) lasts, and where it keeps its place.
#[derive(Clone, Debug, serde::Serialize)]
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
        task: &'a Task,
        model: &Model,
        batch: usize,
        run: &RunOptions,
        notices: &Notices,
    ) -> Result<Self> {
        ensure!(run.epochs > 0, Error::Options("a run needs at least one epoch".to_owned()));
        ensure!(run.batches_per_step > 0, Error::Options("a step needs at least one batch".to_owned()));
        ensure!(
            !run.resume || run.checkpoint.is_some(),
            Error::Options("there is no checkpoint to resume from; name its file".to_owned())
        );
        ensure!(
            run.patience.is_none_or(|epochs| epochs > 0 && task.validation.is_some()),
            Error::Usage(
                "--patience counts one or more epochs, and needs rows to judge them by: give --validation"
                    .to_owned()
            )
        );
        let batches = batches(task, model, batch, notices)?;
        let epochs = match run.epochs {
            RunOptions::ENOUGH_EPOCHS => {
                let steps = batches.count(task.data.count()).div_ceil(run.batches_per_step);
                default_epochs(
                    &*model.graph(batches.size)?,
                    batches.size.saturating_mul(run.batches_per_step),
                    steps,
                )
            }
            given => given,
        };
        let plan = Self {
            validation: task.validation.as_ref().map(|rows| rows as _),
            patience: run.patience,
            augmentation: Augmentation::new(model, &task.data, run)?,
            examples: &task.data,
            test: task.test.as_ref().map(|test| test as _),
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

/// Batches of `size` rows, or of all the rows if those are fewer and the model is free to take them.
fn batches(task: &Task, model: &Model, mut size: usize, notices: &Notices) -> Result<BatchCut> {
    let Task { data, test, validation, .. } = task;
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
        let targets = data.target.rows();
        ensure!(rows > 0, "the {name} data has no rows");
        ensure!(rows == targets, "the {name} data has {rows} inputs, but {targets} targets");
        let rule = format!("the model mixes the rows of a batch, and so needs exactly {size} at a time");
        match rows % size {
            _ if exact && rows < size => bail!("{rule}, but the {name} data has {rows}"),
            rest @ 1.. if exact && name == "training" => {
                notices.tell(format_args!("{rule}: each epoch leaves out {rest} training rows, drawn anew"))
            }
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

/// The steps between two looks at the loss, which are also where a run can stop. A look waits
/// for the device. It goes by the work and not the clock, so that each run sums its losses alike.
pub(super) fn stretch(device: &DeviceInfo, step: &Statistics, batch: usize) -> usize {
    let on_processor = device.class.is_none_or(|class| class == AdapterClass::Software);
    let (flops, most) = if on_processor { (2e9, 16) } else { (2e11, 128) };
    let pieces = batch.div_ceil(step.rows_at_once) as f64;
    ((flops / (step.flops * pieces)) as usize).clamp(1, most)
}
