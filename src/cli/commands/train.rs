//! `nilgrad train`: from a data file to a trained ONNX model.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use nilgrad::{Model, Options, Trainer, Training};

use crate::dataset::{DataFlags, Dataset};
use crate::device::DeviceFlags;
use crate::lock::Lock;
use crate::report::{Report, Usage, notice, to_stderr};
use crate::series::SeriesFlags;
use crate::source::{ModelFlags, Source};
use crate::text::{self, counted};
use crate::training::{self, Batching, Course, Epoch, Fingerprint, OptimizerFlags, Run, Settings, loss_text};
use crate::{data, interrupt, output};

pub const EXAMPLES: &[&str] = &[
    "train mlp:32 --input pets.csv --target-column kind --loss cross-entropy --out pets.onnx",
    "train mlp:64,64 --input x.npy --target y.npy --loss mse --out m.onnx --epochs 50 --resume",
    "train resnet.onnx --input photos --loss cross-entropy --new-head --train-last 3 --out tuned.onnx",
];

const DEFAULT_EPOCHS: usize = 10;
/// With fewer steps than this, the default rate hardly moves the weights.
const FEW_STEPS: u64 = 200;
/// The device counts steps exactly up to here.
const MOST_STEPS: u64 = 1 << 24;

#[derive(Debug, Args)]
pub struct Flags {
    /// An ONNX file, or a recipe: mlp:256,128, or mlp:, residual: or orthogonal: with width=32,depth=64
    #[arg(value_parser = Source::parser())]
    model: Source,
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
    /// Inputs to test the model on after each epoch
    #[arg(long, value_name = "X", help_heading = "Data")]
    test_input: Option<PathBuf>,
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

pub fn run(flags: &Flags) -> Result<Report> {
    let started = Instant::now();
    flags.optimizer.validate()?;
    let has_targets = flags.test_target.is_some() || flags.data.target_column.is_some();
    ensure!(
        flags.test_input.as_ref().is_none_or(|input| has_targets || input.is_dir()),
        Usage("--test-input needs --test-target, unless it is a folder of classes".to_owned())
    );
    let checkpoint = flags.out.with_added_extension("checkpoint");
    let _lock = flags.claim_outputs(&checkpoint)?;
    let read = |known: &_| flags.data.load(known);
    let (model, data) = match flags.new_head {
        true => flags.weights.load_with_new_head(&flags.model, read)?,
        false => flags.weights.load_with_data(&flags.model, read, Dataset::standardised_ends)?,
    };
    let load_test = |input| flags.data.load_like(&data, input, flags.test_target.as_deref());
    let test = flags.test_input.as_deref().map(load_test).transpose()?;
    let course = Course {
        examples: &data,
        test: test.as_ref().map(|test| test as _),
        epochs: flags.epochs.map_or(DEFAULT_EPOCHS, NonZeroUsize::get),
        batching: flags.batching(&model, &data, test.as_ref())?,
        seed: flags.weights.seed,
        checkpoint: &checkpoint,
        log: flags.log.as_deref(),
    };
    ensure!(course.steps() <= MOST_STEPS, "the run has {} steps; the limit is {MOST_STEPS}", course.steps());
    let options = flags.series.options(data.loss, course.batching.size, &flags.device.plan)?;

    let training = flags.optimizer.training(course.steps());
    let settings = settings(&flags.model, &model, &course, &options, &training)?;

    let device = flags.device.open()?;
    let mut run = Run::new(&course, Trainer::new(&device, &model, &options, &training)?, settings)?;
    flags.pick_up(&mut run, &checkpoint)?;
    let (first_step, statistics) = (run.steps(), run.trainer.statistics());
    let stop = interrupt::watch();
    to_stderr(format_args!(
        "Training {} on {}: {}, {} of {}",
        flags.model,
        device.info(),
        counted(data.input.rows(), "row"),
        counted(course.epochs, "epoch"),
        counted(course.steps_per_epoch(), "step"),
    ));
    run.finish(training::stretch(device.info(), &statistics, course.batching.size), stop)?;

    let mut trained = run.trainer.model()?;
    data.schema.store_in(&mut trained)?;
    let unsaved =
        || format!("the model is not saved, but --resume can do that from {}", checkpoint.display());
    trained.save(&flags.out).with_context(unsaved)?;
    if let Err(error) = std::fs::remove_file(&checkpoint) {
        notice(format_args!("cannot remove {}: {error}", checkpoint.display()));
    }

    if flags.epochs.is_none() && course.steps() < FEW_STEPS {
        notice(format_args!(
            "{} steps are few to learn from; a small data set needs more --epochs, or a smaller --batch",
            course.steps()
        ));
    }

    let mut report = Report::default();
    report.set_device(device.info())?;
    report.set("batch", course.batching.size)?;
    report.set_all(&statistics)?;
    if let Some(classes) = &data.schema.classes {
        report.set("classes", classes)?;
    }
    report.set("first_step", first_step)?;
    summarise(&mut report, &run.record.history, started.elapsed().as_secs_f64())?;
    report.line(format_args!("Wrote {}", flags.out.display()));
    report.set("out", flags.out.display().to_string())?;
    Ok(report)
}

impl Flags {
    fn claim_outputs(&self, checkpoint: &Path) -> Result<Lock> {
        let tests = self.test_input.iter().chain(&self.test_target).map(|path| data::file_of(path));
        let inputs = Vec::from_iter(self.data.files().chain(tests).chain(self.weights.files(&self.model)));
        output::require_writable(&self.out, inputs.clone())?;
        ensure!(
            self.out.is_file() || !self.out.exists(),
            "--out must be an ordinary file, since the checkpoint is kept beside it"
        );
        output::require_writable(checkpoint, inputs.clone())?;
        if let Some(log) = &self.log {
            output::require_writable(log, inputs)?;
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

    fn batching(&self, model: &Model, data: &Dataset, test: Option<&Dataset>) -> Result<Batching> {
        let mut size = self.batch.map_or_else(|| self.model.default_batch(model), NonZeroUsize::get);
        if model.fixed_batch().is_none() {
            size = size.min(data.input.rows().max(1));
        }
        let exact = model.summary().batch_reason.is_some();
        for (name, data) in std::iter::once(("training", data)).chain(test.map(|test| ("test", test))) {
            let (rows, targets) = (data.input.rows(), data.target.rows());
            ensure!(rows > 0, "the {name} data has no rows");
            ensure!(rows == targets, "the {name} data has {rows} inputs, but {targets} targets");
            let rule = format!("the model mixes the rows of a batch, and so needs exactly {size} at a time");
            match rows % size {
                _ if exact && rows < size => bail!("{rule}, but the {name} data has {rows}"),
                rest @ 1.. if exact => {
                    notice(format_args!("{rule}: each epoch leaves out {rest} {name} rows"))
                }
                _ => {}
            }
        }
        Ok(Batching { size, exact })
    }

    /// Resumes from the checkpoint or discards it, as the flags say.
    fn pick_up(&self, run: &mut Run, checkpoint: &Path) -> Result<()> {
        let name = checkpoint.display();
        match (checkpoint.exists(), self.resume) {
            (true, true) => {
                run.resume(self.force)?;
                notice(format_args!("resuming from {name}, after step {}", run.steps()));
            }
            (true, false) if self.force => {
                std::fs::remove_file(checkpoint).with_context(|| format!("cannot remove {name}"))?;
                notice(format_args!("discarded {name}"));
            }
            (true, false) => bail!("another run has just written {name}; choose another --out"),
            (false, true) => notice(format_args!("there is no {name}, so the run starts from the beginning")),
            (false, false) => {}
        }
        Ok(())
    }
}

/// What a resumed run must share with the one that it continues. The device is free to change.
fn settings(
    source: &Source,
    model: &Model,
    course: &Course,
    options: &Options,
    training: &Training,
) -> Result<Settings> {
    let graph = match source {
        Source::File(_) => Fingerprint::default().bytes(&model.to_onnx()?).finish(),
        _ => source.to_string(),
    };
    let weights = model.parameters().fold(Fingerprint::default(), |print, (_, values)| print.array(values));
    let decay = if training.cosine_steps.is_some() { "cosine" } else { "constant" };
    let all = [
        ("the model", Some(graph)),
        ("the initial weights", Some(weights.finish())),
        ("the training data", Some(course.examples.fingerprint()?)),
        ("the test data", course.test.map(|test| test.fingerprint()).transpose()?),
        ("--loss", Some(options.loss.to_string())),
        ("--epochs", Some(course.epochs.to_string())),
        ("--batch", Some(course.batching.size.to_string())),
        ("--seed", Some(course.seed.to_string())),
        ("--lr", Some(training.learning_rate.to_string())),
        ("--lr-schedule", Some(decay.to_owned())),
        ("--momentum", Some(training.momentum.to_string())),
        ("--weight-decay", Some(training.weight_decay.to_string())),
        ("--clip", training.clip_norm.map(|norm| norm.to_string())),
        ("--schedule", options.schedule.map(|schedule| schedule.to_string())),
        ("--terms", options.terms.map(|terms| terms.to_string())),
        ("--params", Some(options.parameters.join(" ")).filter(|patterns| !patterns.is_empty())),
        ("--train-last", options.last_layers.map(|count| count.to_string())),
    ];
    Ok(all.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect())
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
