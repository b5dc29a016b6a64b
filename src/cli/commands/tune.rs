//! `nilgrad tune`: finds the fastest kernels for a model on this adapter, and caches them.

use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use clap::Args;
use nilgrad::Loss;
use nilgrad::fit::{ModelSource, random_batch};

use crate::device::DeviceFlags;
use crate::model::{ModelFlags, source_parser};
use crate::report::{Report, notice, progress};
use crate::series::SeriesFlags;
use crate::text::figure;

pub const EXAMPLES: &[&str] = &["tune model.onnx --batch 128", "tune wide"];

#[derive(Debug, Args)]
pub struct TuneFlags {
    /// An ONNX file, a recipe such as mlp:256,128,inputs=784,outputs=10, or a workload: tiny, mnist, wide, deep, conv or attention
    #[arg(value_parser = source_parser())]
    model: ModelSource,
    /// The batch size that the model will run with [default: the workload's or the model's own, else 128]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    #[command(flatten)]
    weights: ModelFlags,
    #[command(flatten)]
    series: SeriesFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(flags: &TuneFlags) -> Result<Report> {
    let model = flags.weights.source(&flags.model).load()?;
    let batch = flags.batch.map_or_else(|| flags.model.default_batch(&model), NonZeroUsize::get);
    let options = flags.series.options(Loss::Mse, batch, &flags.device.plan)?;
    let mut device = flags.device.open_or("gpu")?;
    let file = device.tuning_file().context("there is no cache folder; set NILGRAD_CACHE_DIR")?;
    if let Some(folder) = file.parent() {
        std::fs::create_dir_all(folder)
            .with_context(|| format!("the cache folder {} cannot be made", folder.display()))?;
    }
    let (input, target) = random_batch(&model, batch, flags.weights.seed)?;
    let show = |done: usize, all: usize| {
        progress(format_args!("Checking and timing candidate {} of {all}", done + 1))
    };
    let tuning = device.tune_named(&model, &options, &input, &target, show)?;
    device.save_tuning(&file)?;
    if tuning.rejected > 0 {
        notice(format_args!(
            "{} candidates gave wrong results and were left out; please report this",
            tuning.rejected
        ));
    }

    let mut report = Report::default();
    report.set_device(device.info())?;
    report.line(format_args!("{} with a batch of {batch} on {}", flags.model, device.info()));
    report.line(format_args!(
        "{} candidates, of which {} passed the check.",
        tuning.candidates,
        tuning.candidates - tuning.rejected
    ));
    let [default, tuned] = [tuning.default_ms, tuning.tuned_ms].map(figure);
    match tuning.changes.is_empty() {
        true => report.line(format_args!("None clearly beats the default kernels, at {default} ms a step.")),
        false => report.line(format_args!("A step's kernels take {tuned} ms in place of {default}, with:")),
    }
    report.lines(tuning.changes.iter().map(|change| format!("  {change}")));
    report.line(format_args!("Saved in {}", file.display()));
    report.set("tuning", &tuning)?;
    report.set("cache", file.to_string_lossy())?;
    Ok(report)
}
