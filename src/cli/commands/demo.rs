//! `nilgrad demo`: one gradient on the built-in digits, shown sweep by sweep, checked and timed.

use anyhow::Result;
use clap::Args;
use nilgrad::fit::ModelSource;
use nilgrad::{AdapterClass, Array, Audit, Device, Inspection, Loss, Model, Options, Solver};
use serde::Serialize;

use crate::device::DeviceFlags;
use crate::digits;
use crate::report::{Report, progress};
use crate::text::{self, Align, figure};
use crate::timing::TimeBudget;

pub const EXAMPLES: &[&str] = &["demo", "demo --device cpu"];

const ROWS: usize = 512;
const HIDDEN: [usize; 3] = [128, 64, 32];
const CLASSES: usize = 10;
const WARM_UP: TimeBudget = TimeBudget::millis(100, 1);
const STEPS: TimeBudget = TimeBudget::millis(400, 5);

const EXPLANATION: &str = "\
Backpropagation solves one linear system, (I − B) X* = G.
  X*  is what we want: the gradient of the loss at the output of every layer.
  G   is the part of it that comes straight from the loss.
  B   carries a gradient back across one layer's weights.
Gradient only flows backwards, so B is nilpotent: applied once for each layer, it leaves nothing.
The series X* = G + BG + B²G + … therefore ends, and is exact. Each sweep adds one term.";

#[derive(Debug, Args)]
pub struct DemoFlags {
    #[command(flatten)]
    device: DeviceFlags,
}

/// The network and its batch.
struct Problem {
    model: Model,
    options: Options,
    input: Array,
    target: Array,
}

/// One term of the series, BᵏG.
#[derive(Serialize)]
struct ShownTerm {
    layers: Vec<String>,
    norm: f64,
}

#[derive(Serialize)]
struct Time {
    device: String,
    backend: String,
    step_ms: f64,
}

pub fn run(flags: &DemoFlags) -> Result<Report> {
    let problem = Problem::new(flags)?;
    let device = flags.device.open_or("gpu")?;
    progress(format_args!("Compiling for {} …", device.info()));
    let (mut solver, loss) = problem.solve(&device)?;
    let statistics = solver.statistics();

    let mut report = Report::default();
    report.set_device(device.info())?;
    report.set("credit", digits::CREDIT)?;
    report.set("batch", ROWS)?;
    report.set("loss", loss)?;
    report.set_all(&statistics)?;
    let widths = [problem.model.input_shape(), &HIDDEN, &[CLASSES]].concat();
    let widths: Vec<String> = widths.iter().map(usize::to_string).collect();
    report.lines([
        format!("Data:    {ROWS} handwritten digits of 8 × 8 pixels"),
        format!("         {}", digits::CREDIT),
        format!("Network: {}, with ReLU and random weights", widths.join(" → ")),
        format!("Device:  {}", device.info()),
        format!("Loss:    {loss:.4} (cross-entropy)"),
        format!("\n{EXPLANATION}\n"),
    ]);
    show_series(&mut report, &problem.terms(&device)?)?;
    report.line("\nThe weights' gradients follow from X*. The CPU computes them again in double precision:");
    report.check(&solver.check(&problem.input, &problem.target)?)?;

    let mut times = vec![time(&device, &mut solver)?];
    if device.info().class.is_some() {
        let cpu = Device::cpu();
        times.push(time(&cpu, &mut problem.solve(&cpu)?.0)?);
    }
    report.line("\nOne step, which is the forward pass and every gradient, takes");
    report.lines(times.iter().map(|time| format!("{:>8} ms on {}", figure(time.step_ms), time.device)));
    if device.info().class == Some(AdapterClass::Software) {
        report.line("This adapter is software: the processor runs its kernels, so its time is not a GPU's.");
    }
    report.set("times", times)?;
    report.line(
        "\nNext: `nilgrad grad --help` for a model of your own, or `nilgrad bench` for larger networks.",
    );
    Ok(report)
}

impl Problem {
    fn new(flags: &DemoFlags) -> Result<Self> {
        let sample =
            |all: Array| Array::from_fn([&[ROWS], &all.shape()[1..]].concat(), |at| all.values()[at]);
        let (images, labels) = digits::load()?;
        let input = sample(images);
        let target = sample(labels);
        let hidden = HIDDEN.map(|width| width.to_string()).join(",");
        let recipe =
            ModelSource::parse(format!("mlp:{hidden},inputs={},outputs={CLASSES}", input.shape()[1]))?;
        let options = flags.device.plan.options(Loss::CrossEntropy, ROWS);
        Ok(Self { model: recipe.load()?, options, input, target })
    }

    /// A solver that has run the batch once, and the loss.
    fn solve(&self, device: &Device) -> Result<(Solver, f32)> {
        let mut solver = Solver::new(device, &self.model, &self.options)?;
        let loss = solver.gradients(&self.input, &self.target)?.loss();
        Ok((solver, loss))
    }

    /// The terms for k = 0…d as the device measures them. The last is past the end of the schedule.
    fn terms(&self, device: &Device) -> Result<Vec<ShownTerm>> {
        let Self { model, options, input, target } = self;
        let norms = Audit::measure_terms(device, model, options, input, target)?;
        let mut reached = Inspection::new(model, options)?.layers_by_sweep.into_iter();
        Ok(norms
            .into_iter()
            .map(|norm| ShownTerm { layers: reached.next().unwrap_or_default(), norm })
            .collect())
    }
}

fn show_series(report: &mut Report, terms: &[ShownTerm]) -> Result<()> {
    let columns =
        [("sweep", Align::Right), ("term", Align::Left), ("reaches", Align::Left), ("norm", Align::Right)];
    let row = |(k, ShownTerm { layers, norm }): (usize, &ShownTerm)| {
        let sweep = if layers.is_empty() { String::new() } else { k.to_string() };
        let norm = if *norm == 0.0 { "exactly 0".to_owned() } else { format!("{norm:.3e}") };
        vec![sweep, term_name(k), text::names(layers), norm]
    };
    report.lines(
        text::table(&columns, terms.iter().enumerate().map(row)).iter().map(|line| format!("  {line}")),
    );
    report.set("terms", terms)
}

fn term_name(power: usize) -> String {
    let raised = |digit: char| "⁰¹²³⁴⁵⁶⁷⁸⁹".chars().nth(digit.to_digit(10)? as usize);
    match power {
        0 => "G".to_owned(),
        1 => "BG".to_owned(),
        _ => format!("B{}G", power.to_string().chars().filter_map(raised).collect::<String>()),
    }
}

fn time(device: &Device, solver: &mut Solver) -> Result<Time> {
    WARM_UP.measure(|| solver.repeat())?;
    let step_ms = STEPS.measure(|| solver.repeat())?.median_ms;
    Ok(Time { device: device.info().name.clone(), backend: device.info().backend.clone(), step_ms })
}
