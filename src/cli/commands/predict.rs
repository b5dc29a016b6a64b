//! `nilgrad predict`: a model's answer for each row of a data file.

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use nilgrad::Error::Usage;
use nilgrad::Loss;
use nilgrad::data::{Cell, Inputs, has_extension, require_writable, write_atomically, write_npy, write_npz};
use nilgrad::fit::{ModelSource, Prediction};

use crate::data::ReadingFlags;
use crate::device::DeviceFlags;
use crate::model::{ModelFlags, source_parser};
use crate::report::{Report, notices};
use crate::text::{self, Align, counted};

pub const EXAMPLES: &[&str] = &[
    "predict pets.onnx --input strays.csv",
    "predict pets.onnx --input strays.csv --out kinds.csv",
    "predict model.onnx --input x.npy --out y.npy",
    "predict tuned.onnx --input photos",
];

/// The most lines and columns to show on a terminal.
const TABLE_LINES: usize = 32;
const TABLE_COLUMNS: usize = 11;

#[derive(Debug, Args)]
pub struct PredictFlags {
    /// An ONNX file
    #[arg(value_parser = source_parser())]
    model: ModelSource,
    /// The inputs: .npy, .npz, safetensors, IDX or CSV, or a PNG or JPEG image or a folder of them. A table's
    /// columns are matched by name. For several inputs, an .npz or safetensors file with their names, or
    /// NAME=FILE for each
    #[arg(long, value_name = "X", required = true)]
    input: Vec<PathBuf>,
    /// Y.npy for the output as it is, Y.npz for every output under its name, or Y.csv for classes and
    /// probabilities where the model has them [default: standard output]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    reading: ReadingFlags,
    #[command(flatten)]
    weights: ModelFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(flags: &PredictFlags) -> Result<Report> {
    let source = flags.weights.source(&flags.model);
    let files = flags.reading.files(&flags.input);
    ensure!(
        source.is_file(),
        Usage(format!("{} is untrained; predict takes an ONNX file, such as train writes", flags.model))
    );
    if let Some(out) = &flags.out {
        ensure!(
            ["npy", "csv", "npz"].iter().any(|ending| has_extension(out, ending)),
            Usage(format!("--out {} must end in .npy or .csv, or in .npz", out.display()))
        );
        require_writable(out, &[source.paths(), files.paths()].concat())?;
    }
    let model = source.load()?;
    let names = Vec::from_iter(model.summary().outputs.into_iter().map(|output| output.name));
    ensure!(
        names.len() == 1 || flags.out.as_ref().is_some_and(|out| has_extension(out, "npz")),
        Usage(format!(
            "the model has the outputs {}; choose one with --output, or write all with --out Y.npz",
            text::names(&names)
        ))
    );
    let inputs = Inputs::read(&files, &model, &notices())?;
    let device = flags.device.open()?;
    let answers = Prediction::new(&device, &model, &inputs, &flags.device.plan.options(Loss::Mse, 1))?;
    let outputs = answers.outputs();
    let files = answers.files();

    let mut report = Report::default();
    report.set_device(device.info())?;
    report.set("shape", outputs.shape())?;
    if !files.is_empty() {
        report.set("files", Vec::from_iter(files.iter().map(|file| file.to_string_lossy())))?;
    }
    if let Some(classes) = answers.classes() {
        report.set("classes", classes)?;
    }
    if let Some(classes) = answers.labels() {
        report.set("predictions", classes)?;
    }
    let Some(out) = &flags.out else {
        report.set(
            "outputs",
            Vec::from_iter(outputs.values().chunks(outputs.values().len() / outputs.rows())),
        )?;
        match std::io::stdout().is_terminal() {
            true => report.lines(table(&answers)),
            false => report.lines(answers.to_csv()?.lines()),
        }
        return Ok(report);
    };
    match has_extension(out, "csv") {
        true => write_atomically(out, answers.to_csv()?.as_bytes())?,
        false if has_extension(out, "npz") => write_npz(out, answers.named_outputs())?,
        false => write_npy(out, outputs)?,
    }
    report.line(format_args!("Wrote {} to {}", counted(outputs.rows(), "row"), out.display()));
    report.set("out", out.display().to_string())?;
    Ok(report)
}

/// The answers for a reader: rounded, and cut to fit a screen.
fn table(answers: &Prediction) -> Vec<String> {
    let header = answers.header();
    let names = std::iter::once("row").chain(header.iter().take(TABLE_COLUMNS).map(String::as_str));
    let columns = Vec::from_iter(names.map(|name| (name, Align::Right)));
    let shown = |cell| match cell {
        Cell::Single(value) => format!("{value:.4}"),
        other => other.to_string(),
    };
    let row = |(cells, number): (Vec<Cell>, usize)| {
        std::iter::once(number.to_string()).chain(cells.into_iter().take(TABLE_COLUMNS).map(shown)).collect()
    };
    let mut lines = text::abridged(text::table(&columns, answers.rows().zip(1..).map(row)), TABLE_LINES);
    if header.len() > TABLE_COLUMNS {
        lines.push(format!(
            "Not shown: {} (--out has them all)",
            counted(header.len() - TABLE_COLUMNS, "column")
        ));
    }
    lines
}
