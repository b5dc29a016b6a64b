//! `nilgrad grad`: the loss and the gradients of a model for one batch.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use nilgrad::data::{has_extension, read_arrays, require_writable, write_npz, write_safetensors};
use nilgrad::fit::{ModelSource, Task};
use nilgrad::{Gradients, Solver};
use serde::Serialize;

use crate::data::{DataFlags, SeedFlags};
use crate::device::DeviceFlags;
use crate::model::{ModelFlags, source_parser};
use crate::objective::{EikonalFlags, ObjectiveFlags};
use crate::report::{Report, notice, notices};
use crate::series::SeriesFlags;
use crate::text::{self, Align, counted};

pub const EXAMPLES: &[&str] = &[
    "grad model.onnx --input x.npy --target y.npy --loss mse --out g.safetensors --check",
    "grad mlp:32,16 --input iris.csv --target-column species --loss cross-entropy",
    "grad model.onnx --input x.npy --output-grad seed.npy --input-grad --terms 2",
    "grad field.onnx --input x.npy --target y.npy --loss l1 --eikonal 0.1 --check",
    "grad bert.onnx --input batch.npz --target labels.npy --loss cross-entropy --output logits",
];

/// The most lines for the table of gradients.
const TABLE_LINES: usize = 48;

#[derive(Debug, Args)]
pub struct GradFlags {
    /// An ONNX file, or a recipe: mlp:256,128, cnn:32,64, or mlp:, residual: or orthogonal: with width=32,depth=64
    #[arg(value_parser = source_parser())]
    model: ModelSource,
    /// Write the gradients to this safetensors or .npz file, under the parameters' names
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Compute the inputs' gradients too
    #[arg(long)]
    input_grad: bool,
    /// Compute those alone, and no parameter's
    #[arg(long, conflicts_with = "input_grad")]
    input_grad_only: bool,
    /// Give the Hessian's product with this direction in place of the gradients. It is a safetensors or .npz file with
    /// arrays under the names of parameters or inputs, as --out writes
    #[arg(long, value_name = "FILE")]
    direction: Option<PathBuf>,
    /// Compare the results with the CPU's in f64; if they differ, write nothing and exit with 3
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    seeds: SeedFlags,
    #[command(flatten)]
    objective: ObjectiveFlags,
    #[command(flatten)]
    normals: EikonalFlags,
    #[command(flatten)]
    weights: ModelFlags,
    #[command(flatten)]
    series: SeriesFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

#[derive(Serialize)]
struct GradientRow<'a> {
    name: &'a str,
    shape: &'a [usize],
    norm: f64,
}

pub fn run(flags: &GradFlags) -> Result<Report> {
    let source = flags.weights.source(&flags.model);
    let (files, loss) = flags.seeds.or_targets(&flags.data)?;
    if let Some(out) = &flags.out {
        require_writable(
            out,
            &[files.paths(), source.paths(), Vec::from_iter(flags.direction.clone())].concat(),
        )?;
    }
    let task = Task::load(&source, &files, loss, &notices())?;
    let data = task.data();
    let rows = task.data().rows();
    let (input, target) = data.arrays(None)?;
    // For an empty input, the solver's message about its shape is the clearer one.
    let mut options = flags.series.options(loss, rows.max(1), &flags.device.plan)?;
    options.input_gradient = flags.input_grad || flags.input_grad_only;
    options.parameter_gradients = !flags.input_grad_only;
    options.normal_loss = flags.normals.loss();
    let direction = flags.direction.as_deref().map(|path| read_arrays(path, &notices())).transpose()?;
    flags.objective.apply(&mut options, &source, &task)?;
    let device = flags.device.open()?;
    let mut solver = Solver::for_batch(&device, task.model(), &options, &input, &target)?;
    let gradients = match &direction {
        Some(direction) => solver.hessian_product(&input, &target, direction)?,
        None => solver.gradients_named(&input, &target)?,
    };
    require_finite(&gradients)?;

    let statistics = solver.statistics();
    let mut report = Report::default();
    report.set_device(device.info())?;
    report.set("batch", rows)?;
    report.set("loss", gradients.loss())?;
    report.set_all(&statistics)?;
    if let Some(classes) = data.classes() {
        report.set("classes", classes)?;
    }
    report.lines([
        format!("Device: {}", device.info()),
        format!("Loss: {:?} ({}, {})", gradients.loss(), loss, counted(rows, "row")),
        format!(
            "Schedule: {}, {} (weight depth {})\n",
            statistics.schedule,
            counted(statistics.sweeps, "sweep"),
            statistics.weight_depth
        ),
    ]);
    list(&mut report, if direction.is_some() { "H·v" } else { "gradient" }, &gradients)?;

    let check = flags.check.then(|| match &direction {
        Some(direction) => solver.check_products(&input, &target, direction),
        None => solver.check_named(&input, &target),
    });
    let check = check.transpose()?;
    if check.is_some() || flags.out.is_some() {
        report.line("");
    }
    if let Some(check) = &check {
        report.check(check)?;
    }
    match &flags.out {
        Some(out) if check.is_none_or(|check| check.passed) => {
            match has_extension(out, "npz") {
                true => {
                    write_npz(out, &gradients.iter().map(|(name, array)| (name, array.clone())).collect())?
                }
                false => write_safetensors(out, gradients.iter())?,
            }
            report.line(format_args!("Wrote {}", out.display()));
            report.set("out", out.display().to_string())?;
        }
        Some(out) => notice(format_args!("{} is not written, because the check failed", out.display())),
        None => {}
    }
    Ok(report)
}

fn require_finite(gradients: &Gradients) -> Result<()> {
    const CAUSE: &str = "a value overflows float32, or an operation such as Log or Div is outside its domain";
    ensure!(gradients.loss().is_finite(), "the loss is not finite ({}): {CAUSE}", gradients.loss());
    let spoilt = gradients.iter().filter(|(_, array)| !array.values().iter().all(|value| value.is_finite()));
    let names: Vec<&str> = spoilt.map(|(name, _)| name).collect();
    ensure!(names.is_empty(), "the gradient is not finite for {}: {CAUSE}", text::names(&names));
    Ok(())
}

fn list(report: &mut Report, heading: &str, gradients: &Gradients) -> Result<()> {
    let entries: Vec<GradientRow> = gradients
        .iter()
        .map(|(name, array)| GradientRow { name, shape: array.shape(), norm: array.norm() })
        .collect();
    let columns = [(heading, Align::Left), ("shape", Align::Left), ("norm", Align::Right)];
    let row = |GradientRow { name, shape, norm }: &GradientRow| {
        vec![name.to_string(), format!("{shape:?}"), format!("{norm:.4e}")]
    };
    report.lines(text::abridged(text::table(&columns, entries.iter().map(row)), TABLE_LINES));
    report.set("gradients", entries)
}
