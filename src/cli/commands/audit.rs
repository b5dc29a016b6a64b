//! `nilgrad audit`: where a model's gradient goes, and which layers matter.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use nilgrad::data::{is_same_path, make_folder, require_writable, write_atomically};
use nilgrad::fit::{ModelSource, Task};
use nilgrad::{Audit, AuditPage, Error};

use crate::data::{DataFlags, SeedFlags};
use crate::device::DeviceFlags;
use crate::model::{ModelFlags, source_parser};
use crate::objective::ObjectiveFlags;
use crate::report::{Report, notices, progress};
use crate::text::{self, Align, counted};

pub const EXAMPLES: &[&str] = &[
    "audit model.onnx --input x.npy --target y.npy --loss mse --html report.html",
    "audit mlp:width=32,depth=64 --input iris.csv --target-column species --loss cross-entropy --csv tables",
    "audit model.onnx --input x.npy --target y.npy --loss mse --batch 256 --strict",
];

/// The most lines for the table of layers.
const TABLE_LINES: usize = 14;

#[derive(Debug, Args)]
pub struct AuditFlags {
    /// An ONNX file, or a recipe: mlp:256,128, cnn:32,64, or mlp:, residual: or orthogonal: with width=32,depth=64
    #[arg(value_parser = source_parser())]
    model: ModelSource,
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
    seeds: SeedFlags,
    #[command(flatten)]
    objective: ObjectiveFlags,
    #[command(flatten)]
    weights: ModelFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(flags: &AuditFlags) -> Result<Report> {
    let source = flags.weights.source(&flags.model);
    let (files, loss) = flags.seeds.or_targets(&flags.data)?;
    flags.require_outputs(&[files.paths(), source.paths()].concat())?;
    let task = Task::load(&source, &files, loss, &notices())?;
    let model = task.model();
    let data = task.data();
    let (input, target) = data.arrays(flags.batch.map(NonZeroUsize::get))?;
    let rows = flags.batch.map_or(data.rows(), |most| data.rows().min(most.get()));
    let mut options = flags.device.plan.options(data.loss(), rows.max(1));
    flags.objective.apply(&mut options, &source, &task)?;
    let device = flags.device.open()?;
    progress(format_args!("Auditing {} on {} …", counted(rows, "row"), device.info()));
    let audit = Audit::new_named(&device, model, &options, &input, &target).map_err(|error| match error {
        Error::TooManyRows { .. } => anyhow!("{error}; --batch N takes N of them"),
        other => other.into(),
    })?;
    let page = AuditPage::new(&audit, model, data.columns());

    let mut report = Report::default();
    report.set_device(device.info())?;
    report.set("batch", rows)?;
    report.set_all(&audit)?;
    if let Some(columns) = data.columns() {
        report.set("columns", columns)?;
    }
    let run = [
        format!("Device: {}", device.info()),
        format!("Loss: {:?} ({}, {})", audit.loss, data.loss(), counted(rows, "row")),
    ];
    report.lines(&run);
    summarise(&mut report, &audit, &page);

    if flags.html.is_some() || flags.csv.is_some() {
        report.line("");
    }
    if let Some(folder) = &flags.csv {
        page.write_tables(folder)?;
        report.line(format_args!("Wrote {} tables to {}", AuditPage::TABLES.len(), folder.display()));
        report.set("csv", folder.display().to_string())?;
    }
    if let Some(path) = &flags.html {
        write_atomically(path, page.html(&source.to_string(), &run).as_bytes())?;
        report.line(format_args!("Wrote {}", path.display()));
        report.set("html", path.display().to_string())?;
    }
    if flags.strict && !audit.findings.is_empty() {
        report.object(format!("--strict, and the audit has {}", counted(audit.findings.len(), "finding")));
    }
    Ok(report)
}

impl AuditFlags {
    fn require_outputs(&self, inputs: &[PathBuf]) -> Result<()> {
        let mut paths = Vec::new();
        if let Some(folder) = &self.csv {
            make_folder(folder)?;
            paths.extend(AuditPage::TABLES.iter().map(|name| folder.join(name)));
        }
        if let Some(html) = &self.html {
            let is_table = paths.iter().any(|table| is_same_path(table, html));
            ensure!(!is_table, "cannot write {}: it is one of the tables of --csv", html.display());
            paths.push(html.clone());
        }
        Ok(paths.iter().try_for_each(|path| require_writable(path, inputs))?)
    }
}

fn summarise(report: &mut Report, audit: &Audit, page: &AuditPage) {
    report.line(if audit.findings.is_empty() { "\nFindings: none" } else { "\nFindings:" });
    for finding in &audit.findings {
        report.lines([format!("  ! {}", finding.message), format!("    {}", finding.remedy)]);
    }
    report.line("");
    report.lines(page.facts().iter().map(|(name, fact)| format!("{:<17}{fact}", format!("{name}:"))));
    let (headings, rows) = page.layers();
    if !rows.is_empty() {
        let aligns = std::iter::once(Align::Left).chain(std::iter::repeat(Align::Right));
        let columns = Vec::from_iter(headings.iter().copied().zip(aligns));
        report.line("");
        report.lines(text::abridged(text::table(&columns, rows), TABLE_LINES));
    }
}
