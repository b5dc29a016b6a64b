//! `nilgrad bench`: times the first gradient, the steady step and the round trip, on made-up data.

use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Args;
use nilgrad::fit::{ModelSource, random_batch};
use nilgrad::{AdapterClass, Arrays, Check, DeviceInfo, Loss, Model, Profile, Schedule, Solver};
use serde::Serialize;

use crate::device::{self, DeviceFlags};
use crate::model::{ModelFlags, source_parser};
use crate::objective::EikonalFlags;
use crate::report::{Report, notice, progress};
use crate::series::SeriesFlags;
use crate::text::Align::{Left, Right};
use crate::text::{self, figure};
use crate::timing::{TimeBudget, milliseconds_since};

pub const EXAMPLES: &[&str] = &[
    "bench mnist --batch 16,128,1024",
    "bench",
    "bench wide --profile",
    "bench model.onnx --device gpu --steps 100 --check",
];

const WARM_UP: TimeBudget = TimeBudget::millis(1000, 1);
const STEPS: TimeBudget = TimeBudget::millis(3000, 5);
const ROUND_TRIPS: TimeBudget = TimeBudget::millis(1000, 1);

#[derive(Debug, Args)]
pub struct BenchFlags {
    /// An ONNX file, a recipe such as mlp:256,128,inputs=784,outputs=10, or a workload: tiny, mnist,
    /// wide, deep, conv or attention [default: the four dense workloads]
    #[arg(value_parser = source_parser())]
    model: Option<ModelSource>,
    /// The batch sizes to time [default: the workload's or the model's own, else 128]
    #[arg(long, value_name = "N,N,…", value_delimiter = ',')]
    batch: Vec<NonZeroUsize>,
    /// Time this many steps [default: as many as take 3 seconds]
    #[arg(long, value_name = "N")]
    steps: Option<NonZeroUsize>,
    /// Compare each timed solver's results with the CPU's in f64; if they differ, exit with 3
    #[arg(long)]
    check: bool,
    /// List each GPU kernel's time and rates, beside the device's peaks
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    normals: EikonalFlags,
    #[command(flatten)]
    weights: ModelFlags,
    #[command(flatten)]
    series: SeriesFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

/// The figures for one model, batch size and device.
#[derive(Serialize)]
struct Measurement {
    model: String,
    batch: usize,
    device: String,
    backend: String,
    step_ms: f64,
    round_trip_ms: f64,
    first_gradient_ms: f64,
    gflops: f64,
    steps: usize,
    dispatches: usize,
    device_bytes: usize,
    schedule: Schedule,
    sweeps: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    check: Option<Check>,
    #[serde(skip_serializing_if = "Option::is_none")]
    profile: Option<Profile>,
    #[serde(skip)]
    info: DeviceInfo,
}

/// For one model, the least batch size from which the GPU is ahead of the CPU path at every size timed.
#[derive(Serialize)]
struct Crossover<'a> {
    model: &'a str,
    step: Option<usize>,
    round_trip: Option<usize>,
}

pub fn run(flags: &BenchFlags) -> Result<Report> {
    let sources = flags.model.clone().map_or_else(ModelSource::workloads, |source| vec![source]);
    let choices = flags.device.choice.as_deref().map_or(vec!["gpu", "cpu"], |choice| vec![choice]);
    let mut results = Vec::new();
    for source in &sources {
        let model = flags.weights.source(source).load()?;
        let mut batches: Vec<usize> = flags.batch.iter().map(|batch| batch.get()).collect();
        if batches.is_empty() {
            batches.push(source.default_batch(&model));
        }
        batches.sort_unstable();
        batches.dedup();
        for batch in batches {
            let data = random_batch(&model, batch, flags.weights.seed)?;
            for choice in &choices {
                match measure(flags, source, &model, batch, &data, choice) {
                    Err(error) if flags.device.choice.is_none() && is_missing_device(&error) => {
                        notice(format_args!("only the CPU path is timed: {error}"));
                    }
                    measured => results.push(measured?),
                }
            }
        }
    }
    summarise(&results)
}

fn is_missing_device(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(nilgrad::Error::NoDevice(_)))
}

fn measure(
    flags: &BenchFlags,
    source: &ModelSource,
    model: &Model,
    batch: usize,
    (input, target): &(Arrays, Arrays),
    choice: &str,
) -> Result<Measurement> {
    let mut options = flags.series.options(Loss::Mse, batch, &flags.device.plan)?;
    options.normal_loss = flags.normals.loss();
    // Beside a GPU in mixed precision, the CPU path is timed in the only one that it has.
    if choice == "cpu" && flags.device.choice.is_none() {
        options.precision = nilgrad::Precision::F32;
    }
    // The device is opened anew each time, since the first gradient includes that.
    let start = Instant::now();
    let device = device::open(choice)?;
    let mut solver = Solver::for_batch(&device, model, &options, input, target)?;
    let loss = solver.gradients_named(input, target)?.loss();
    let first_gradient_ms = milliseconds_since(start);
    if !loss.is_finite() {
        notice(format_args!("the loss of {source} is {loss} on random data, which can distort its times"));
    }

    let info = device.info().clone();
    progress(format_args!("Timing {source} with a batch of {batch} on {info}"));
    let count = flags.steps.map(NonZeroUsize::get);
    let most = count.unwrap_or(usize::MAX);
    WARM_UP.at_most(most).measure(|| solver.repeat())?;
    let step = count.map_or(STEPS, TimeBudget::runs).measure(|| solver.repeat())?;
    let round_trip = ROUND_TRIPS.at_most(most).measure(|| solver.gradients_named(input, target))?;
    let has_kernels = info.class.is_some() || flags.device.choice.is_some();
    let profile = (flags.profile && has_kernels).then(|| solver.profile()).transpose()?;
    let check = flags.check.then(|| solver.check_named(input, target)).transpose()?;

    // The statistics are for one piece of the batch.
    let statistics = solver.statistics();
    let pieces = batch as f64 / statistics.rows_at_once as f64;
    Ok(Measurement {
        model: source.to_string(),
        batch,
        device: info.name.clone(),
        backend: info.backend.clone(),
        step_ms: step.median_ms,
        round_trip_ms: round_trip.median_ms,
        first_gradient_ms,
        gflops: statistics.flops * pieces / (step.median_ms * 1e6),
        steps: step.runs,
        dispatches: statistics.dispatches * pieces.ceil() as usize,
        device_bytes: statistics.device_bytes,
        schedule: statistics.schedule,
        sweeps: statistics.sweeps,
        check,
        profile,
        info,
    })
}

fn summarise(results: &[Measurement]) -> Result<Report> {
    let first = &results.first().context("nothing was timed")?.info;
    let mut report = Report::default();
    report.set_device(first)?;
    report.set("results", results)?;
    // Every model and batch size ran on the same devices.
    for result in results.iter().take_while(|r| r.model == results[0].model && r.batch == results[0].batch) {
        report.line(format_args!("{}: {}", kind(&result.info), result.info));
    }
    if first.class == Some(AdapterClass::Software) {
        report.line(
            "This adapter is software: it runs the kernels on the processor, so these are not a GPU's times.",
        );
    }
    report.set("software_adapter", first.class == Some(AdapterClass::Software))?;
    report.line("");
    report.lines(table(results));
    for (result, profile) in results.iter().filter_map(|result| Some((result, result.profile.as_ref()?))) {
        let [flops, bytes] = [profile.peak_gflops, profile.peak_gbps].map(figure);
        report.line("");
        report.line(format_args!(
            "{} with a batch of {}. The device's peaks are {flops} GFLOP/s and {bytes} GB/s.",
            result.model, result.batch
        ));
        report.lines(kernel_table(profile));
    }

    let crossovers: Vec<Crossover> =
        results.chunk_by(|a, b| a.model == b.model).filter_map(crossover).collect();
    if !crossovers.is_empty() {
        report.line("");
        report.lines(crossovers.iter().map(verdict));
        report.set("gpu_wins_from", crossovers)?;
    }
    let checks = results.iter().filter_map(|result| result.check.as_ref());
    if let Some(worst) = checks.max_by(|a, b| a.relative_error.total_cmp(&b.relative_error)) {
        report.line("");
        report.check(worst)?;
    }
    Ok(report)
}

fn kind(device: &DeviceInfo) -> &'static str {
    if device.class.is_some() { "GPU" } else { "CPU" }
}

fn table(results: &[Measurement]) -> Vec<String> {
    let mut columns = vec![
        ("model", Left),
        ("batch", Right),
        ("on", Left),
        ("step ms", Right),
        ("GFLOP/s", Right),
        ("round trip ms", Right),
        ("first gradient ms", Right),
        ("dispatches", Right),
        ("memory", Right),
    ];
    columns.extend(results.iter().any(|result| result.check.is_some()).then_some(("check", Left)));
    let row = |result: &Measurement| {
        let mut cells = vec![result.model.clone(), result.batch.to_string(), kind(&result.info).to_owned()];
        cells.extend(
            [result.step_ms, result.gflops, result.round_trip_ms, result.first_gradient_ms].map(figure),
        );
        cells.push(result.info.class.map_or("-".to_owned(), |_| result.dispatches.to_string()));
        cells.push(text::bytes(result.device_bytes));
        cells.extend(result.check.iter().map(|check| {
            format!("{} {:.0e}", if check.passed { "passed" } else { "FAILED" }, check.relative_error)
        }));
        cells
    };
    text::table(&columns, results.iter().map(row))
}

fn kernel_table(profile: &Profile) -> Vec<String> {
    let columns = [
        ("kernel", Left),
        ("runs", Right),
        ("ms", Right),
        ("GFLOP/s", Right),
        ("GB/s", Right),
        ("computes", Left),
    ];
    let rows = profile.kernels.iter().map(|kernel| {
        let gflops = if kernel.gflops > 0.0 { figure(kernel.gflops) } else { "-".to_owned() };
        vec![
            kernel.name.clone(),
            kernel.dispatches.to_string(),
            figure(kernel.ms),
            gflops,
            figure(kernel.gbps),
            kernel.description.clone(),
        ]
    });
    text::table(&columns, rows)
}

/// Compares one model's results, if they cover both devices at several batch sizes.
fn crossover(results: &[Measurement]) -> Option<Crossover<'_>> {
    let pairs: Vec<&[Measurement; 2]> =
        results.chunk_by(|a, b| a.batch == b.batch).filter_map(|pair| pair.try_into().ok()).collect();
    let from = |time: fn(&Measurement) -> f64| {
        wins_from(pairs.iter().map(|[gpu, cpu]| (gpu.batch, time(gpu) < time(cpu))))
    };
    (pairs.len() > 1).then(|| Crossover {
        model: &results[0].model,
        step: from(|result| result.step_ms),
        round_trip: from(|result| result.round_trip_ms),
    })
}

/// Where the last unbroken run of wins begins, given rising batch sizes and whether each was won.
fn wins_from(outcomes: impl DoubleEndedIterator<Item = (usize, bool)>) -> Option<usize> {
    outcomes.rev().take_while(|&(_, won)| won).last().map(|(batch, _)| batch)
}

fn verdict(Crossover { model, step, round_trip }: &Crossover) -> String {
    let phrase = |from: &Option<usize>| match from {
        Some(batch) => format!("wins from a batch of {batch}"),
        None => "never gets ahead for good at these batch sizes".to_owned(),
    };
    match step == round_trip {
        true => format!("{model}: the GPU {}.", phrase(step)),
        false => {
            format!("{model}: the GPU {}; with the round trip, it {}.", phrase(step), phrase(round_trip))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::wins_from;

    #[test]
    fn a_win_counts_only_if_it_holds_at_every_larger_batch() {
        let from = |wins: [bool; 4]| wins_from([1, 8, 64, 512].into_iter().zip(wins));
        assert_eq!(from([true; 4]), Some(1));
        assert_eq!(from([true, false, true, true]), Some(64));
        assert_eq!(from([false, true, true, false]), None);
    }
}
