//! `nilgrad audit`: where a model's gradient goes, and which layers matter.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use nilgrad::data::{Files, is_same_path, make_folder, require_writable, write_atomically};
use nilgrad::fit::{ModelSource, Task};
use nilgrad::language::LanguageModel;
use nilgrad::{Audit, AuditPage, Error, Loss};

use crate::data::{DataFlags, SeedFlags, TestFlags};
use crate::device::DeviceFlags;
use crate::model::{ModelFlags, source_parser};
use crate::objective::ObjectiveFlags;
use crate::report::{Report, notices, progress};
use crate::suspects;
use crate::text::{self, Align, counted};

pub const EXAMPLES: &[&str] = &[
    "audit model.onnx --input x.npy --target y.npy --loss mse --html report.html",
    "audit mlp:width=32,depth=64 --input iris.csv --target-column species --loss cross-entropy --csv tables",
    "audit model.onnx --input x.npy --target y.npy --loss mse --batch 256 --strict",
    "audit model.onnx --input photos --test-input checked --loss cross-entropy --rows rows.csv --html report.html",
    "audit Qwen/Qwen3-0.6B --input chats.jsonl --rows rows.csv",
];

/// The most lines for the table of layers.
const TABLE_LINES: usize = 14;
/// With `--rows` the data may be large, and the figures of the layers come from so many rows.
const SAMPLE: usize = 256;

#[derive(Debug, Args)]
#[command(mut_arg("loss", |loss| loss.required(false).required_unless_present_any(["rows", "output_grad"])))]
#[command(mut_arg("test_input", |input| input.requires("rows")))]
pub struct AuditFlags {
    /// An ONNX file, or a recipe: mlp:256,128, cnn:32,64, or mlp:, residual: or orthogonal: with width=32,depth=64.
    /// With --rows also a language model, whose --input is a file of chats
    #[arg(value_parser = source_parser())]
    model: ModelSource,
    /// Write a report with charts to this file, which needs no network
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the figures as CSV tables to this folder
    #[arg(long, value_name = "DIR")]
    csv: Option<PathBuf>,
    /// Write each row's loss and gradient norm, and with --test-input its influence, to this CSV file
    #[arg(long, value_name = "FILE")]
    rows: Option<PathBuf>,
    /// Exit with 3 if there is a finding
    #[arg(long)]
    strict: bool,
    /// Measure the layers on only N rows, spread evenly over the data [default: all, or 256 with --rows]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    seeds: SeedFlags,
    #[command(flatten)]
    test: TestFlags,
    #[command(flatten)]
    objective: ObjectiveFlags,
    #[command(flatten)]
    weights: ModelFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(flags: &AuditFlags) -> Result<Report> {
    if flags.model.is_file() && LanguageModel::is_named_by(flags.model.to_string()) {
        return run_on_chats(flags);
    }
    let source = flags.weights.source(&flags.model);
    let (files, loss) = flags.seeds.or_targets(&flags.data)?;
    let test = flags.test.files(&files)?;
    flags.require_outputs(
        &[files.paths(), source.paths(), test.iter().flat_map(Files::paths).collect()].concat(),
    )?;
    let mut task = Task::load(&source, &files, loss, &notices())?;
    test.iter().try_for_each(|test| task.read_test(test, &notices()))?;
    let model = task.model();
    let data = task.data();
    let most = flags.batch.map(NonZeroUsize::get).or(flags.rows.as_ref().map(|_| SAMPLE));
    let rows = most.map_or(data.rows(), |most| data.rows().min(most));
    let mut options = flags.device.plan.options(data.loss(), rows.max(1));
    flags.objective.apply(&mut options, &source, &task)?;
    let device = flags.device.open()?;
    let of_rows = flags.rows.as_ref().map(|_| task.audit_rows(&device, &options, suspects::progress()));
    let of_rows = of_rows.transpose()?;
    of_rows.iter().zip(&flags.rows).try_for_each(|(rows, path)| rows.write_csv(path))?;
    let (input, target) = data.arrays(most)?;
    progress(format_args!("Auditing {} on {} …", counted(rows, "row"), device.info()));
    let audit = Audit::new_named(&device, model, &options, &input, &target).map_err(|error| match error {
        Error::TooManyRows { .. } => anyhow!("{error}; --batch N takes N of them"),
        other => other.into(),
    })?;
    let page = of_rows.iter().fold(AuditPage::new(&audit, model, data.columns()), AuditPage::with_rows);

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

    if let Some((rows, path)) = of_rows.as_ref().zip(flags.rows.as_ref()) {
        suspects::summarise(&mut report, rows, path)?;
    } else if flags.html.is_some() || flags.csv.is_some() {
        report.line("");
    }
    if let Some(folder) = &flags.csv {
        page.write_tables(folder)?;
        report.line(format_args!("Wrote {} tables to {}", AuditPage::TABLES.len(), folder.display()));
        report.set("csv", folder.display().to_string())?;
    }
    flags.write_html(&mut report, || page.html(&source.to_string(), &run))?;
    if flags.strict && !audit.findings.is_empty() {
        report.object(format!("--strict, and the audit has {}", counted(audit.findings.len(), "finding")));
    }
    Ok(report)
}

/// A language model gets the audit of its rows alone.
fn run_on_chats(flags: &AuditFlags) -> Result<Report> {
    let files = flags.data.files();
    let has_others = flags.csv.is_some() || flags.strict || flags.batch.is_some() || files.paths().len() > 1;
    let is_usual =
        flags.data.loss().ok().is_none_or(|loss| loss == Loss::CrossEntropy) && flags.objective.is_default();
    let (Some(path), [] | [_], false, true) = (&flags.rows, flags.test.inputs(), has_others, is_usual) else {
        let why = "a language model is audited with --rows, and takes only --input, --test-input, --weights and --html";
        return Err(Error::Usage(why.to_owned()).into());
    };
    let model = flags.weights.language_model(&flags.model.to_string())?;
    flags.require_outputs(&[&files.paths(), flags.test.inputs(), &model.paths()].concat())?;
    let device = flags.device.open()?;
    let options = flags.device.plan.options(Loss::CrossEntropy, 1);
    let chats = (&*files.input, flags.test.inputs().first().map(PathBuf::as_path));
    let rows = model.audit_rows(&device, &options, chats, &notices(), suspects::progress())?;
    rows.write_csv(path)?;

    let mut report = Report::default();
    report.set_device(device.info())?;
    let run = [format!("Device: {}", device.info())];
    report.lines(&run);
    suspects::summarise(&mut report, &rows, path)?;
    flags.write_html(&mut report, || rows.html(&model.to_string(), &run))?;
    Ok(report)
}

impl AuditFlags {
    fn write_html(&self, report: &mut Report, page: impl FnOnce() -> String) -> Result<()> {
        let Some(path) = &self.html else { return Ok(()) };
        write_atomically(path, page().as_bytes())?;
        report.line(format_args!("Wrote {}", path.display()));
        report.set("html", path.display().to_string())
    }

    fn require_outputs(&self, inputs: &[PathBuf]) -> Result<()> {
        let mut paths = Vec::new();
        if let Some(folder) = &self.csv {
            make_folder(folder)?;
            paths.extend(AuditPage::TABLES.iter().map(|name| folder.join(name)));
        }
        for path in self.html.iter().chain(&self.rows) {
            let is_taken = paths.iter().any(|other| is_same_path(other, path));
            ensure!(
                !is_taken,
                "cannot write {}: it is one of the tables of --csv, or the --html",
                path.display()
            );
            paths.push(path.clone());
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
