//! The commands. Each has a file with its flags, its examples and a `run` that returns a report.

mod audit;
mod bench;
mod demo;
mod devices;
mod export;
mod finetune;
mod fit_image;
mod generate;
mod grad;
mod inspect;
mod predict;
mod train;
mod tune;

use anyhow::Result;
use clap::Subcommand;

use crate::report::Report;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Solve for a small network's gradient on the GPU, sweep by sweep; needs no file
    #[command(after_help = examples(demo::EXAMPLES))]
    Demo(demo::DemoFlags),
    /// List the devices that can run a model
    #[command(after_help = examples(devices::EXAMPLES))]
    Devices(devices::DevicesFlags),
    /// Show a model's parameters, sweeps and kernels, without opening a device
    #[command(after_help = examples(inspect::EXAMPLES))]
    Inspect(inspect::InspectFlags),
    /// Compute a loss and its gradients for a batch
    #[command(after_help = examples(grad::EXAMPLES))]
    Grad(grad::GradFlags),
    /// Show where a model's gradient goes, which layers matter, and what is wrong
    #[command(after_help = examples(audit::EXAMPLES))]
    Audit(audit::AuditFlags),
    /// Train a model on a data file, and save it as ONNX
    #[command(after_help = examples(train::EXAMPLES))]
    Train(Box<train::TrainFlags>),
    /// Give a model's answer for each row of a data file
    #[command(after_help = examples(predict::EXAMPLES))]
    Predict(predict::PredictFlags),
    /// Train adapters for a language model on a file of chats
    #[command(after_help = examples(finetune::EXAMPLES))]
    Finetune(Box<finetune::FinetuneFlags>),
    /// Give a language model's answer to a prompt
    #[command(after_help = examples(generate::EXAMPLES))]
    Generate(generate::GenerateFlags),
    /// Time the gradient of a model, on the GPU beside the CPU
    #[command(after_help = examples(bench::EXAMPLES))]
    Bench(bench::BenchFlags),
    /// Find the fastest kernels for a model on this adapter, and cache them
    #[command(after_help = examples(tune::EXAMPLES))]
    Tune(tune::TuneFlags),
    /// Write a small model as WGSL, GLSL, HLSL or Metal, for an app's own shader
    #[command(after_help = examples(export::EXAMPLES))]
    Export(export::ExportFlags),
    /// Learn an image with a hash grid and a small network, and write what was learnt
    #[command(after_help = examples(fit_image::EXAMPLES))]
    FitImage(fit_image::FitImageFlags),
}

impl Command {
    pub fn run(&self, json: bool) -> Result<Report> {
        match self {
            Self::Demo(flags) => demo::run(flags),
            Self::Devices(flags) => devices::run(flags),
            Self::Inspect(flags) => inspect::run(flags),
            Self::Grad(flags) => grad::run(flags),
            Self::Audit(flags) => audit::run(flags),
            Self::Train(flags) => train::run(flags),
            Self::Predict(flags) => predict::run(flags),
            Self::Finetune(flags) => finetune::run(flags),
            Self::Generate(flags) => generate::run(flags, json),
            Self::Bench(flags) => bench::run(flags),
            Self::Tune(flags) => tune::run(flags),
            Self::Export(flags) => export::run(flags),
            Self::FitImage(flags) => fit_image::run(flags),
        }
    }
}

/// The end of the top-level help: each command's first example, and the exit statuses.
pub fn overview() -> String {
    let all = [
        demo::EXAMPLES,
        devices::EXAMPLES,
        inspect::EXAMPLES,
        grad::EXAMPLES,
        audit::EXAMPLES,
        train::EXAMPLES,
        predict::EXAMPLES,
        finetune::EXAMPLES,
        generate::EXAMPLES,
        bench::EXAMPLES,
        tune::EXAMPLES,
        export::EXAMPLES,
        fit_image::EXAMPLES,
    ];
    let statuses = "Exit status: 0 success, 1 failure, 2 wrong usage, 3 the run worked, and --check or --strict says no.";
    format!("{}\n\n{statuses}", examples(&all.map(|examples| examples[0])))
}

fn examples(lines: &[&str]) -> String {
    lines.iter().fold("Examples:".to_owned(), |text, line| text + "\n  nilgrad " + line)
}
