//! `nilgrad train`: from a data file to a trained ONNX model.

use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::{Result, bail};
use clap::Args;
use nilgrad::Error::{Interrupted, TooManyRows};
use nilgrad::data::{Files, write_atomically};
use nilgrad::fit::{ModelSource, Run, RunOptions, Task};

use crate::data::{DataFlags, TestFlags};
use crate::device::DeviceFlags;
use crate::epochs::EpochFlags;
use crate::model::{ModelFlags, source_parser};
use crate::objective::{EikonalFlags, ObjectiveFlags};
use crate::optimizer::{OptimizerFlags, OptimizerName, positive};
use crate::progress::{self, RunDisplay};
use crate::report::{Report, notices};
use crate::results::ResultFlags;
use crate::series::SeriesFlags;
use crate::text::counted;
use crate::{interrupt, processes, scores};

pub const EXAMPLES: &[&str] = &[
    "train mlp:32 --input pets.csv --target-column kind --loss cross-entropy --out pets.onnx",
    "train mlp:64,64 --input x.npy --target y.npy --loss mse --out m.onnx --epochs 50 --resume",
    "train resnet.onnx --input photos --loss cross-entropy --new-head --train-last 3 --out tuned.onnx",
    "train cnn:32,64 --input photos --loss cross-entropy --validation 0.1 --patience 5 --flip --out cnn.onnx",
    "train bert.onnx --input x.npz --target y.npy --loss cross-entropy --lora 8 --params *query* --out tuned.onnx",
];

/// About how many epochs get a line, where the user has not counted them.
const EPOCH_LINES: usize = 10;

#[derive(Debug, Args)]
pub struct TrainFlags {
    /// An ONNX file, or a recipe: mlp:256,128, cnn:32,64, or mlp:, residual: or orthogonal: with width=32,depth=64
    #[arg(value_parser = source_parser())]
    model: ModelSource,
    #[command(flatten)]
    files: ResultFlags,
    /// The passes over the data [default: 10, and more for a small data set]
    #[arg(long, value_name = "N")]
    epochs: Option<NonZeroUsize>,
    /// The rows in a step [default: 128, or the model's own size, or as many as batch norm has room for]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    /// Add the gradients of N batches up for each step
    #[arg(long, value_name = "N")]
    accumulate: Option<NonZeroUsize>,
    #[command(flatten)]
    course: EpochFlags,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    test: TestFlags,
    #[command(flatten)]
    objective: ObjectiveFlags,
    #[command(flatten)]
    normals: EikonalFlags,
    /// Mirror a random half of the training images, left to right
    #[arg(long, help_heading = "Images")]
    flip: bool,
    /// Crop each training image at random from itself with a black border of N pixels
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Images")]
    crop: usize,
    #[command(flatten)]
    optimizer: OptimizerFlags,
    #[command(flatten)]
    weights: ModelFlags,
    #[command(flatten)]
    series: SeriesFlags,

    /// Replace the last weight layer with one sized for the data's classes or targets
    #[arg(long, help_heading = "Model")]
    new_head: bool,
    /// Add low-rank adapters to the layers that --params selects, train only those, and merge them into --out
    #[arg(long, value_name = "RANK", help_heading = "Model")]
    lora: Option<NonZeroUsize>,
    /// An adapter counts for alpha / RANK of its product [default: RANK]
    #[arg(long, value_name = "F", requires = "lora", value_parser = positive, help_heading = "Model")]
    lora_alpha: Option<f64>,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(flags: &TrainFlags) -> Result<Report> {
    let started = Instant::now();
    flags.optimizer.validate()?;
    let mut source = flags.weights.source(&flags.model);
    let mut files = flags.data.files();
    source.standardise = true;
    source.new_head = flags.new_head;
    let test = flags.test.files(&files)?;
    let inputs = [files.paths(), test.iter().flat_map(Files::paths).collect(), source.paths()].concat();
    let leads = processes::leads();
    let team = processes::seat().map(|seat| seat.team.clone());
    let _lock = leads.then(|| flags.files.claim(&inputs)).transpose()?;
    if leads {
        flags.files.require_fitting_start(flags.course.resume, flags.course.force)?;
    }

    if flags.course.resume {
        files.read_as_in(&flags.files.checkpoint());
    }
    let loss = flags.data.loss()?;
    let notices = notices();
    let mut task = match flags.course.validation {
        Some(share) => Task::load_holding_out(&source, &files, loss, share, &notices)?,
        None => Task::load(&source, &files, loss, &notices)?,
    };
    flags.files.require_whole_result(&task, flags.course.resume)?;
    test.iter().try_for_each(|test| task.read_test(test, &notices))?;
    let batch = flags.batch.map_or_else(|| source.default_batch(task.model()), NonZeroUsize::get);
    let mut options = flags.series.options(loss, batch, &flags.device.plan)?;
    flags.objective.apply(&mut options, &source, &task)?;
    options.mode = flags.objective.mode.unwrap_or_default();
    options.normal_loss = flags.normals.loss();
    let device = flags.device.open()?;
    let training = flags.optimizer.training(&OptimizerName::Adam.at_rate(1e-3));
    let plan = flags.run_options();
    let mut run = loop {
        match Run::in_team(&device, &task, &options, &training, &plan, &notices, team.clone()) {
            // Batch norm cannot run in pieces, so the default batch gives way.
            Err(TooManyRows { most, .. })
                if flags.batch.is_none() && team.is_none() && (2..options.batch).contains(&most) =>
            {
                options.batch = 1 << most.ilog2();
            }
            Err(error @ TooManyRows { .. }) => {
                bail!("{error}; lower --batch, or keep the statistics with --mode eval")
            }
            started => break started?,
        }
    };
    flags.files.require_savable(&mut run)?;
    let epochs = run.planned_epochs();
    let first_step = run.steps();
    let steps = run.planned_steps();
    let stop = interrupt::watch();
    if !leads {
        run.finish(stop, |_| ())?;
        return Ok(run.evaluations().map(|_| Report::default())?);
    }
    let held = task.validation().map_or(0, |held| held.rows());
    let size = progress::announce(&source, &device, &run, &counted(task.data().rows(), "row"), held);
    let spacing = if flags.epochs.is_some() { 1 } else { epochs.div_ceil(EPOCH_LINES) };
    let mut display = RunDisplay::new(epochs, spacing, first_step, steps)?;
    let outcome = run.finish(stop, move |progress| display.show(progress));
    if matches!(outcome, Err(Interrupted(_))) {
        flags.files.save_unfinished(&mut run);
    }
    outcome?;

    let mut report = Report::default();
    let written = flags.files.save(&run.model()?, first_step > 0)?;
    report.set_device(device.info())?;
    report.set("batch", run.batch())?;
    if let Some(classes) = run.classes() {
        report.set("classes", classes)?;
    }
    scores::summarise(&mut report, &run, first_step, started.elapsed().as_secs_f64())?;
    let evaluations = run.evaluations()?;
    for (number, evaluation) in (1..).zip(&evaluations) {
        scores::add(&mut report, &run, evaluation, number == evaluations.len())?;
    }
    if let Some(path) = &flags.files.html {
        let page = run.html(&source.to_string(), &[device.info().to_string(), size], &evaluations);
        write_atomically(path, page.as_bytes())?;
    }
    for (key, path) in written.into_iter().chain(flags.files.html.as_deref().map(|path| ("html", path))) {
        report.line(format_args!("Wrote {}", path.display()));
        report.set(key, path.display().to_string())?;
    }
    Ok(report)
}

impl TrainFlags {
    fn run_options(&self) -> RunOptions {
        let mut run = RunOptions::default();
        run.patience = self.course.patience.map(NonZeroUsize::get);
        run.flip = self.flip;
        run.crop = self.crop;
        run.lora_rank = self.lora.map(NonZeroUsize::get);
        run.lora_alpha = self.lora_alpha;
        run.batches_per_step = self.accumulate.map_or(1, NonZeroUsize::get);
        run.epochs = self.epochs.map_or(run.epochs, NonZeroUsize::get);
        run.seed = self.weights.seed;
        run.cosine = self.optimizer.has_cosine();
        run.checkpoint = Some(self.files.checkpoint());
        run.log = self.files.log.clone();
        run.resume = self.course.resume;
        run.force = self.course.force;
        run
    }
}
