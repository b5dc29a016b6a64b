//! `nilgrad inspect`: what a model is made of, and what a solver would do with it. It opens no device.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use nilgrad::data::{make_folder, write_atomically};
use nilgrad::fit::ModelSource;
use nilgrad::language::LanguageModel;
use nilgrad::{Inspection, InspectionSetup, Loss, Summary};

use crate::device::{PlanFlags, parse_bytes};
use crate::model::{ModelFlags, source_parser};
use crate::optimizer::OptimizerName;
use crate::report::Report;
use crate::series::SeriesFlags;
use crate::text::{self, counted};

pub const EXAMPLES: &[&str] = &[
    "inspect model.onnx",
    "inspect residual:width=32,depth=8 --plan --terms 3",
    "inspect model.onnx --lora 8 --quantize q4_0 --loss cross-entropy --dim length=2048 --batch 1",
    "inspect Qwen/Qwen3-4B --quantize q4_0 --dim length=1024",
    "inspect mnist --kernels-for integrated --dump-wgsl kernels",
];

/// The most lines for a list of tensors or sweeps.
const LIST_LINES: usize = 24;
/// The most lines for the dispatches.
const PLAN_LINES: usize = 90;

#[derive(Debug, Args)]
pub struct InspectFlags {
    /// An ONNX file, a recipe such as mlp:256,128,inputs=784,outputs=10, or a workload: tiny, mnist,
    /// wide, deep, conv or attention; or a language model as finetune takes it, for which config.json will do
    #[arg(value_parser = source_parser())]
    model: ModelSource,
    /// The rows to plan for [default: the workload's or the model's own, 1 for a language model, else 128]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    /// The loss to plan for [default: mse; cross-entropy for a language model]
    #[arg(long, value_name = "NAME")]
    loss: Option<Loss>,
    /// Plan the input's gradient too
    #[arg(long)]
    input_grad: bool,
    /// Plan for training adapters of this rank [default: 8 for a language model]
    #[arg(long, value_name = "RANK")]
    lora: Option<NonZeroUsize>,
    /// Plan for training with this optimizer [default: adam with --lora, else gradients alone]
    #[arg(long, value_name = "NAME", ignore_case = true)]
    optimizer: Option<OptimizerName>,
    /// The most that the device binds at a time [default: 2GiB]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    binding_limit: Option<usize>,
    /// List the sweeps and the dispatches
    #[arg(long)]
    plan: bool,
    /// Write each kernel into this folder, as a complete .wgsl file
    #[arg(long, value_name = "DIR")]
    dump_wgsl: Option<PathBuf>,
    #[command(flatten)]
    kernels: PlanFlags,
    #[command(flatten)]
    weights: ModelFlags,
    #[command(flatten)]
    series: SeriesFlags,
}

pub fn run(flags: &InspectFlags) -> Result<Report> {
    let name = flags.model.to_string();
    let (mut model, batch, loss, rank) = if flags.model.is_file() && LanguageModel::is_named_by(&name) {
        (flags.weights.outline(&name)?, 1, Loss::CrossEntropy, Some(8))
    } else {
        let model = flags.weights.source(&flags.model).load()?;
        let batch = flags.model.default_batch(&model);
        (model, batch, Loss::Mse, None)
    };
    let batch = flags.batch.map_or(batch, NonZeroUsize::get);
    let rank = flags.lora.map(NonZeroUsize::get).or(rank);
    let mut options = flags.series.options(flags.loss.unwrap_or(loss), batch, &flags.kernels)?;
    options.input_gradient = flags.input_grad;
    if let Some(rank) = rank {
        options.train_adapters(&mut model, rank, rank as f64, flags.weights.seed)?;
    }
    let mut setup = InspectionSetup::default();
    setup.training = flags.optimizer.or(rank.map(|_| OptimizerName::Adam)).map(|name| name.at_rate(1e-3));
    setup.binding_limit = flags.binding_limit;
    let summary = model.summary();
    let inspection = Inspection::with_setup(&model, &options, &setup)?;

    let mut report = Report::default();
    report.set("model", name)?;
    report.set_all(&summary)?;
    report.set("batch", batch)?;
    report.set_all(&inspection)?;
    describe_model(&mut report, &summary);
    describe_work(&mut report, &inspection, batch);
    if flags.plan {
        list_plan(&mut report, &inspection);
    }
    if let Some(folder) = &flags.dump_wgsl {
        let files = dump(folder, &inspection.kernels)?;
        report.line(format_args!("\nWrote {} to {}", counted(files.len(), "kernel"), folder.display()));
        report.set("wgsl_files", files)?;
    }
    Ok(report)
}

fn describe_model(report: &mut Report, summary: &Summary) {
    let whole = summary.to_string();
    let lines: Vec<&str> = whole.lines().collect();
    // The summary indents the entries of its lists.
    for run in lines.chunk_by(|a, b| a.starts_with(' ') && b.starts_with(' ')) {
        report.lines(text::abridged(run.iter().copied(), LIST_LINES));
    }
    // Abridging must not hide these.
    let shared: Vec<_> = summary.parameters.iter().filter(|p| p.uses > 1).map(|p| &p.name).collect();
    if !shared.is_empty() && summary.parameters.len() > LIST_LINES {
        report.line(format_args!("Used more than once: {}", text::names(&shared)));
    }
}

fn describe_work(report: &mut Report, inspection: &Inspection, batch: usize) {
    let Inspection { statistics, layers, single_path, kernels_for, kernels, .. } = inspection;
    let paths = match single_path {
        true => "yes, one term of the series reaches each layer",
        false => "no, several terms of the series reach some layers",
    };
    report.lines([
        format!("\nWeight layers: {}", layers.len()),
        format!("Weight depth: {}", statistics.weight_depth),
        format!("Single-path: {paths}"),
        format!("Schedule: {}, {}", statistics.schedule, counted(statistics.sweeps, "sweep")),
        format!("\nPlan for {kernels_for} adapters and a batch of {batch}"),
        format!("Rows at once: {}", statistics.rows_at_once),
        format!("Dispatches: {}, of {}", statistics.dispatches, counted(kernels.len(), "kernel")),
        format!("Matrix products: {} MFLOP", text::figure(statistics.flops / 1e6)),
        format!("Device memory: {}", text::bytes(statistics.device_bytes)),
    ]);
    let parts = [
        ("weights", inspection.weight_bytes),
        ("gradients", inspection.gradient_bytes),
        ("optimizer", inspection.optimizer_bytes),
        ("activations", inspection.activation_bytes),
    ];
    report.lines(parts.map(|(part, bytes)| format!("  {part:<12} {}", text::bytes(bytes))));
    if inspection.repeated_flops > 0.0 {
        let share = 100.0 * inspection.repeated_flops / statistics.flops;
        report.line(format_args!("To fit, activations are formed again, in {share:.0}% of those products"));
    }
}

fn list_plan(report: &mut Report, inspection: &Inspection) {
    let numbered = |(number, line): (usize, String)| format!("{number:>5}  {line}");
    let sweeps = inspection.layers_by_sweep.iter().map(|layers| text::names(layers));
    report.line("\nSweeps, with the layers that each reaches:");
    report.lines(text::abridged(sweeps.enumerate().map(numbered), LIST_LINES));
    report.line("\nDispatches, with their kernels:");
    report.lines(text::abridged(inspection.plan.iter().cloned().enumerate().map(numbered), PLAN_LINES));
}

/// Writes the kernels, and returns their files.
fn dump(folder: &Path, kernels: &BTreeMap<String, String>) -> Result<Vec<String>> {
    make_folder(folder)?;
    let write = |(name, source): (&String, &String)| {
        let path = folder.join(format!("{name}.wgsl"));
        write_atomically(&path, source.as_bytes())?;
        Ok(path.display().to_string())
    };
    kernels.iter().map(write).collect()
}
