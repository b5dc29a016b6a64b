//! `nilgrad audit`: where a model's gradient goes, and which layers matter.

mod html;
mod summary;
mod tables;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use nilgrad::{Array, Audit, Error, Options};

use crate::dataset::{DataFlags, Dataset};
use crate::device::DeviceFlags;
use crate::output;
use crate::report::{Report, progress};
use crate::source::{ModelFlags, Source};
use crate::text::counted;

pub const EXAMPLES: &[&str] = &[
    "audit model.onnx --input x.npy --target y.npy --loss mse --html report.html",
    "audit mlp:width=32,depth=64 --input iris.csv --target-column species --loss cross-entropy --csv tables",
    "audit model.onnx --input x.npy --target y.npy --loss mse --batch 256 --strict",
];

#[derive(Debug, Args)]
pub struct Flags {
    /// An ONNX file, or a recipe: mlp:256,128, or mlp:, residual: or orthogonal: with width=32,depth=64
    #[arg(value_parser = Source::parser())]
    model: Source,
    /// Write a report with charts to this file, which needs no network
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the figures as CSV tables to this folder
    #[arg(long, value_name = "DIR")]
    csv: Option<PathBuf>,
    /// Exit with 3 if there is a finding
    #[arg(long)]
    strict: bool,
    /// Use only N rows, spread evenly over the data [default: all]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    weights: ModelFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

/// The names of a row's elements: a table's columns, or else their indices.
struct Inputs {
    columns: Option<Vec<String>>,
    name: String,
    shape: Vec<usize>,
}

impl Inputs {
    fn name(&self, at: usize) -> String {
        self.columns.as_ref().and_then(|columns| columns.get(at).cloned()).unwrap_or_else(|| {
            let index =
                |axis: usize| at / self.shape[axis + 1..].iter().product::<usize>() % self.shape[axis];
            format!("{}{:?}", self.name, Vec::from_iter((0..self.shape.len()).map(index)))
        })
    }

    /// The places of the `count` inputs with the largest integrated gradients, the largest first.
    fn leading(audit: &Audit, count: usize) -> Vec<usize> {
        let sizes = audit.attributions.as_ref().map_or(&[][..], |all| &all.integrated_gradients_size);
        let mut places: Vec<usize> = (0..sizes.len()).collect();
        places.sort_by(|&a, &b| sizes[b].total_cmp(&sizes[a]));
        places.truncate(count);
        places
    }
}

pub fn run(flags: &Flags) -> Result<Report> {
    flags.require_writable()?;
    let (model, data) =
        flags.weights.load_with_data(&flags.model, |known| flags.data.load(known), Dataset::ends)?;
    let (input, target) = thinned(&data, flags.batch.map_or(usize::MAX, NonZeroUsize::get))?;
    let rows = input.rows();
    let mut options = Options::new(data.loss, rows.max(1));
    flags.device.plan.apply(&mut options);
    let device = flags.device.open()?;
    progress(format_args!("Auditing {} on {} …", counted(rows, "row"), device.info()));
    let audit = Audit::new(&device, &model, &options, &input, &target).map_err(|error| match error {
        Error::TooManyRows { .. } => anyhow!("{error}; --batch N takes N of them"),
        other => other.into(),
    })?;
    let inputs = Inputs {
        columns: data.schema.columns,
        name: model.input_name().to_owned(),
        shape: model.input_shape().to_vec(),
    };

    let mut report = Report::default();
    report.set_device(device.info())?;
    report.set("batch", rows)?;
    report.set_all(&audit)?;
    if let Some(columns) = &inputs.columns {
        report.set("columns", columns)?;
    }
    let run = [
        format!("Device: {}", device.info()),
        format!("Loss: {:?} ({}, {})", audit.loss, data.loss, counted(rows, "row")),
    ];
    report.lines(&run);
    summary::write(&mut report, &audit, &inputs);

    if flags.html.is_some() || flags.csv.is_some() {
        report.line("");
    }
    if let Some(folder) = &flags.csv {
        tables::write(folder, &audit, &inputs)?;
        report.line(format_args!("Wrote {} tables to {}", tables::NAMES.len(), folder.display()));
        report.set("csv", folder.display().to_string())?;
    }
    if let Some(path) = &flags.html {
        html::write(path, &flags.model.to_string(), &run, &audit, &inputs)?;
        report.line(format_args!("Wrote {}", path.display()));
        report.set("html", path.display().to_string())?;
    }
    if flags.strict && !audit.findings.is_empty() {
        report.object(format!("--strict, and the audit has {}", counted(audit.findings.len(), "finding")));
    }
    Ok(report)
}

impl Flags {
    fn require_writable(&self) -> Result<()> {
        let mut paths = Vec::new();
        if let Some(folder) = &self.csv {
            std::fs::create_dir_all(folder)
                .with_context(|| format!("cannot make the folder {}", folder.display()))?;
            paths.extend(tables::NAMES.map(|name| folder.join(name)));
        }
        if let Some(html) = &self.html {
            let is_table = paths.iter().any(|table| output::is_same(table, html));
            ensure!(!is_table, "cannot write {}: it is one of the tables of --csv", html.display());
            paths.push(html.clone());
        }
        let inputs = || self.data.files().chain(self.weights.files(&self.model));
        paths.iter().try_for_each(|path| output::require_writable(path, inputs()))
    }
}

/// At most `count` inputs and their targets. They are spread out, since files are often sorted by class.
fn thinned(data: &Dataset, count: usize) -> Result<(Array, Array)> {
    let (rows, targets) = (data.input.rows(), data.target.rows());
    if count >= rows {
        return Ok((data.input.all()?, data.target.clone()));
    }
    ensure!(rows == targets, "--batch needs a target for each of the {rows} rows, but there are {targets}");
    let chosen: Vec<usize> = (0..count).map(|number| number * rows / count).collect();
    Ok((data.input.select(&chosen)?, data.target.select_rows(&chosen)?))
}
