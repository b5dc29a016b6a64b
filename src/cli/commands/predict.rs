//! `nilgrad predict`: a model's answer for each row of a data file.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::Args;
use nilgrad::{Array, Device, Loss, Model, Options, Predictor};

use crate::answers::Answers;
use crate::data::{self, Cell};
use crate::device::DeviceFlags;
use crate::images::ImageFlags;
use crate::inputs::{Inputs, Opened};
use crate::output;
use crate::report::{Report, Usage};
use crate::schema::Schema;
use crate::source::{ModelFlags, Source};
use crate::text::{self, Align, counted};

pub const EXAMPLES: &[&str] = &[
    "predict pets.onnx --input strays.csv",
    "predict pets.onnx --input strays.csv --out kinds.csv",
    "predict model.onnx --input x.npy --out y.npy",
    "predict tuned.onnx --input photos",
];

/// The most rows, and the most images, to run at once.
const BATCH: usize = 256;
const IMAGE_BATCH: usize = 16;
/// The most lines and columns to show on a terminal.
const TABLE_LINES: usize = 32;
const TABLE_COLUMNS: usize = 11;

#[derive(Debug, Args)]
pub struct Flags {
    /// An ONNX file
    #[arg(value_parser = Source::parser())]
    model: Source,
    /// The inputs: .npy, .npz, safetensors, IDX or CSV, or a PNG or JPEG image or a folder of them. A table's
    /// columns are matched by name
    #[arg(long, value_name = "X")]
    input: PathBuf,
    /// Y.npy for the model's outputs as they are, or Y.csv for classes and probabilities where the
    /// model has them [default: standard output]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    images: ImageFlags,
    #[command(flatten)]
    weights: ModelFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(flags: &Flags) -> Result<Report> {
    ensure!(
        matches!(flags.model, Source::File(_)),
        Usage(format!("{} is untrained; predict takes an ONNX file, such as train writes", flags.model))
    );
    if let Some(out) = &flags.out {
        ensure!(
            has_extension(out, "npy") || has_extension(out, "csv"),
            Usage(format!("--out {} must end in .npy or .csv", out.display()))
        );
        let inputs = flags.weights.files(&flags.model).into_iter().chain([data::file_of(&flags.input)]);
        output::require_writable(out, inputs)?;
    }
    let mut model = flags.weights.load(&flags.model)?;
    let schema = Schema::of(&model)?;
    let (input, _) = Opened::at(&flags.input)?.inputs(&flags.images, &schema)?;
    input.fit(&mut model)?;
    let device = flags.device.open()?;
    let outputs = predict(flags, &device, &model, &input)?;
    let files = match &input {
        Inputs::Images(images) if outputs.rows() == input.rows() => images.files(),
        _ => &[],
    };
    let answers = Answers::new(&outputs, &schema, files);
    if let Some(row) = answers.outputs().position(|row| !row.iter().all(|value| value.is_finite())) {
        bail!("the output for row {} of the data (from 1, without a header) is not finite", row + 1);
    }

    let mut report = Report::default();
    report.set_device(device.info())?;
    report.set("shape", outputs.shape())?;
    if !files.is_empty() {
        report.set("files", Vec::from_iter(files.iter().map(|file| file.to_string_lossy())))?;
    }
    if let Some(classes) = &schema.classes {
        report.set("classes", classes)?;
    }
    if let Some(classes) = answers.outputs().map(|row| answers.class(row)).collect::<Option<Vec<_>>>() {
        report.set("predictions", classes)?;
    }
    let Some(out) = &flags.out else {
        report.set("outputs", Vec::from_iter(answers.outputs()))?;
        match std::io::stdout().is_terminal() {
            true => report.lines(table(&answers)),
            false => report.lines(data::csv_text(&answers.header(), answers.rows())?.lines()),
        }
        return Ok(report);
    };
    match has_extension(out, "csv") {
        true => data::write_csv(out, &answers.header(), answers.rows())?,
        false => data::write_npy(out, &outputs)?,
    }
    report.line(format_args!("Wrote {} to {}", counted(outputs.rows(), "row"), out.display()));
    report.set("out", out.display().to_string())?;
    Ok(report)
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

fn predict(flags: &Flags, device: &Device, model: &Model, input: &Inputs) -> Result<Array> {
    // For an empty input, the predictor's message about its shape is the clearer one.
    let rows = input.rows().max(1);
    let (mixes_rows, on_disk) = (model.summary().batch_reason.is_some(), matches!(input, Inputs::Images(_)));
    let most = if on_disk { IMAGE_BATCH } else { BATCH };
    let batch = model.fixed_batch().unwrap_or(if mixes_rows { rows } else { rows.min(most) });
    let mut options = Options::new(Loss::Mse, batch);
    flags.device.plan.apply(&mut options);
    let mut predictor = Predictor::with_options(device, model, &options)?;
    if rows <= batch || !mixes_rows && !on_disk {
        return Ok(predictor.predict(&input.all()?)?);
    }
    ensure!(
        !mixes_rows || rows.is_multiple_of(batch),
        "the model takes exactly {batch} rows at a time, but the data has {rows}"
    );
    let part = |rows| Ok(predictor.predict(&input.select(rows)?)?);
    let parts = Vec::from_iter(0..rows).chunks(batch).map(part).collect::<Result<Vec<_>>>()?;
    let shape =
        [&[parts.iter().map(Array::rows).sum()], parts[0].shape().get(1..).unwrap_or_default()].concat();
    Ok(Array::new(shape, Vec::from_iter(parts.iter().flat_map(Array::values).copied()))?)
}

/// The answers for a reader: rounded, and cut to fit a screen.
fn table(answers: &Answers) -> Vec<String> {
    let header = answers.header();
    let names = std::iter::once("row").chain(header.iter().take(TABLE_COLUMNS).map(String::as_str));
    let columns = Vec::from_iter(names.map(|name| (name, Align::Right)));
    let shown = |cell| match cell {
        Cell::Single(value) => format!("{value:.4}"),
        other => other.into_text(),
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
