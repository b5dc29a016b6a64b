//! `nilgrad train`: from a data file to a trained ONNX model.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Args;
use nilgrad::Error::Usage;
use nilgrad::data::{Files, require_writable};
use nilgrad::fit::{Epoch, ModelSource, Run, RunOptions, Task};

use crate::data::DataFlags;
use crate::device::DeviceFlags;
use crate::lock::Lock;
use crate::model::{ModelFlags, source_parser};
use crate::optimizer::OptimizerFlags;
use crate::progress::{RunDisplay, loss_text};
use crate::report::{Report, notice, notices, to_stderr};
use crate::series::SeriesFlags;
use crate::text::{self, counted};
use crate::{interrupt, output};

pub const EXAMPLES: &[&str] = &[
    "train mlp:32 --input pets.csv --target-column kind --loss cross-entropy --out pets.onnx",
    "train mlp:64,64 --input x.npy --target y.npy --loss mse --out m.onnx --epochs 50 --resume",
    "train resnet.onnx --input photos --loss cross-entropy --new-head --train-last 3 --out tuned.onnx",
];

/// With fewer steps than this, the default rate hardly moves the weights.
const FEW_STEPS: u64 = 200;

#[derive(Debug, Args)]
pub struct TrainFlags {
    /// An ONNX file, or a recipe: mlp:256,128, or mlp:, residual: or orthogonal: with width=32,depth=64
    #[arg(value_parser = source_parser())]
    model: ModelSource,
    /// The ONNX file for the trained model. Until that is written, FILE.checkpoint holds the run
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// The passes over the data [default: 10]
    #[arg(long, value_name = "N")]
    epochs: Option<NonZeroUsize>,
    /// The rows in a step [default: 128, unless the model has a size of its own]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    /// Write each epoch's losses and accuracy to this CSV file
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Go on from the checkpoint of the same command, if there is one
    #[arg(long)]
    resume: bool,
    /// Discard an unfinished run's checkpoint; with --resume, accept a new --lr, --clip or --weight-decay
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    data: DataFlags,
    /// Inputs to test the model on after each epoch, given as with --input
    #[arg(long, value_name = "X", help_heading = "Data")]
    test_input: Vec<PathBuf>,
    /// Their targets [default: the test table's --target-column, or the test images' subfolders]
    #[arg(long, value_name = "Y", requires = "test_input", help_heading = "Data")]
    test_target: Option<PathBuf>,
    #[command(flatten)]
    optimizer: OptimizerFlags,
    #[command(flatten)]
    weights: ModelFlags,
    #[command(flatten)]
    series: SeriesFlags,

    /// Replace the last weight layer with one sized for the data's classes or targets
    #[arg(long, help_heading = "Model")]
    new_head: bool,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(flags: &TrainFlags) -> Result<Report> {
    let started = Instant::now();
    flags.optimizer.validate()?;
    let (mut source, files) = (flags.weights.source(&flags.model), flags.data.files());
    (source.standardise, source.new_head) = (true, flags.new_head);
    let test = flags.test_files(&files)?;
    let checkpoint = flags.out.with_added_extension("checkpoint");
    let inputs = [files.paths(), test.iter().flat_map(Files::paths).collect(), source.paths()].concat();
    let _lock = flags.claim_outputs(&checkpoint, &inputs)?;

    let mut task = Task::load(&source, &files, flags.data.loss()?, &notices())?;
    test.iter().try_for_each(|test| task.read_test(test, &notices()))?;
    let batch = flags.batch.map_or_else(|| source.default_batch(task.model()), NonZeroUsize::get);
    let options = flags.series.options(task.data().loss(), batch, &flags.device.plan)?;
    let (device, plan) = (flags.device.open()?, flags.run_options(&checkpoint));
    let mut run = Run::new(&device, &task, &options, &flags.optimizer.training(), &plan, &notices())?;
    let (first_step, steps, statistics) = (run.steps(), run.planned_steps(), run.statistics());
    let stop = interrupt::watch();
    to_stderr(format_args!(
        "Training {source} on {}: {}, {} of {}",
        device.info(),
        counted(task.data().rows(), "row"),
        counted(plan.epochs, "epoch"),
        counted(steps as usize / plan.epochs, "step"),
    ));
    let mut display = RunDisplay::new(plan.epochs, test.is_some(), first_step, steps)?;
    run.finish(stop, move |progress| display.show(progress))?;

    let unsaved =
        || format!("the model is not saved, but --resume can do that from {}", checkpoint.display());
    run.model()?.save(&flags.out).with_context(unsaved)?;
    if let Err(error) = std::fs::remove_file(&checkpoint) {
        notice(format_args!("cannot remove {}: {error}", checkpoint.display()));
    }

    if flags.epochs.is_none() && steps < FEW_STEPS {
        notice(format_args!(
            "{steps} steps are few to learn from; a small data set needs more --epochs, or a smaller --batch"
        ));
    }

    let mut report = Report::default();
    report.set_device(device.info())?;
    report.set("batch", run.batch())?;
    report.set_all(&statistics)?;
    if let Some(classes) = task.data().classes() {
        report.set("classes", classes)?;
    }
    report.set("first_step", first_step)?;
    summarise(&mut report, run.history(), started.elapsed().as_secs_f64())?;
    report.line(format_args!("Wrote {}", flags.out.display()));
    report.set("out", flags.out.display().to_string())?;
    Ok(report)
}

impl TrainFlags {
    fn claim_outputs(&self, checkpoint: &Path, inputs: &[PathBuf]) -> Result<Lock> {
        require_writable(&self.out, inputs)?;
        ensure!(
            self.out.is_file() || !self.out.exists(),
            "--out must be an ordinary file, since the checkpoint is kept beside it"
        );
        require_writable(checkpoint, inputs)?;
        if let Some(log) = &self.log {
            require_writable(log, inputs)?;
            ensure!(
                !output::is_same(log, &self.out) && !output::is_same(log, checkpoint),
                Usage(format!("--log {} is also the model's file or its checkpoint", log.display()))
            );
        }
        let lock = Lock::take(&self.out)?;
        ensure!(
            self.resume || self.force || !checkpoint.exists(),
            "{} holds an unfinished run: add --resume to go on with it, or --force to discard it",
            checkpoint.display()
        );
        Ok(lock)
    }

    /// The test data has the same target column as the training data, and its images are prepared alike.
    fn test_files(&self, training: &Files) -> Result<Option<Files>> {
        let Some((input, more)) = self.test_input.split_first() else { return Ok(None) };
        ensure!(
            self.test_target.is_some()
                || training.target_column.is_some()
                || input.is_dir()
                || !more.is_empty(),
            Usage("--test-input needs --test-target, unless it is a folder of classes".to_owned())
        );
        let mut test = training.clone();
        (test.input, test.target, test.ignore_columns) =
            (input.clone(), self.test_target.clone(), Vec::new());
        test.more_inputs = more.to_vec();
        Ok(Some(test))
    }

    fn run_options(&self, checkpoint: &Path) -> RunOptions {
        let mut run = RunOptions::default();
        run.epochs = self.epochs.map_or(run.epochs, NonZeroUsize::get);
        (run.seed, run.cosine) = (self.weights.seed, self.optimizer.has_cosine());
        (run.checkpoint, run.log) = (Some(checkpoint.to_owned()), self.log.clone());
        (run.resume, run.force) = (self.resume, self.force);
        run
    }
}

fn summarise(report: &mut Report, history: &[Epoch], seconds: f64) -> Result<()> {
    let last = history.last().context("no epoch was run")?;
    report.set("epochs", last.epoch)?;
    report.set("steps", last.steps)?;
    report.set("skipped_steps", last.skipped_steps)?;
    report.set("seconds", seconds)?;
    report.set("loss", last.loss)?;
    let (epochs, steps) = (counted(last.epoch, "epoch"), counted(last.steps as usize, "step"));
    report.line(format_args!("Trained for {epochs} ({steps}) in {} s", text::figure(seconds)));
    if last.skipped_steps > 0 {
        report.line(format_args!("Steps skipped for a gradient that was not finite: {}", last.skipped_steps));
    }
    report.line(format_args!("Loss: {}", loss_text(last.loss)));
    if let Some(loss) = last.test_loss {
        report.line(format_args!("Test loss: {}", loss_text(loss)));
        report.set("test_loss", loss)?;
    }
    if let Some(share) = last.test_accuracy {
        report.line(format_args!("Test accuracy: {:.2}%", 100.0 * share));
        report.set("test_accuracy", share)?;
    }
    report.set("history", history)
}
