//! `nilgrad finetune`: from a file of chats to adapters for a language model.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::Args;
use nilgrad::Error::Interrupted;
use nilgrad::Loss;
use nilgrad::data::write_atomically;
use nilgrad::fit::RunOptions;
use nilgrad::language::{ChatOptions, ChatSummary, ChatTask, LanguageModel};

use crate::device::DeviceFlags;
use crate::epochs::EpochFlags;
use crate::lock::Lock;
use crate::optimizer::{OptimizerFlags, positive};

use crate::progress::{self, RunDisplay, loss_text};
use crate::report::{Report, notice, notices};
use crate::series::SeriesFlags;
use crate::text::{counted, figure};
use crate::{downloads, interrupt, processes, scores};

pub const EXAMPLES: &[&str] = &[
    "finetune HuggingFaceTB/SmolLM2-135M-Instruct --input chats.jsonl --out tuned",
    "finetune model.gguf --input chats.jsonl --test-input test.jsonl --out tuned --epochs 3 --resume",
    "finetune Qwen/Qwen3-4B --input chats.jsonl --quantize q4_0 --validation 0.05 --out tuned --merge",
];

#[derive(Debug, Args)]
pub struct FinetuneFlags {
    /// A folder as transformers saves it, a name on Hugging Face, or a GGUF file
    model: OsString,
    /// JSON Lines with messages, with prompt and completion, or with text; or in the ShareGPT or Alpaca form
    #[arg(long, value_name = "CHATS")]
    input: PathBuf,
    /// The folder for the adapters, as peft and llama.cpp load them. Until they are written, it holds the run
    #[arg(long, value_name = "FOLDER")]
    out: PathBuf,
    /// Chats to test the model on after each epoch
    #[arg(long, value_name = "CHATS")]
    test_input: Option<PathBuf>,
    /// Write the whole model to FOLDER, in the form that it came in, and the adapters to FOLDER/adapters
    #[arg(long)]
    merge: bool,
    /// The passes over the chats [default: 1, and up to 10 for a small file]
    #[arg(long, value_name = "N")]
    epochs: Option<NonZeroUsize>,
    /// The conversations in a step [default: 8]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    /// Take N times as many in a step; no batch needs more memory than another
    #[arg(long, value_name = "N")]
    accumulate: Option<NonZeroUsize>,
    /// The most tokens of a conversation; a longer one is an error [default: as many as the model takes]
    #[arg(long, value_name = "N")]
    length: Option<NonZeroUsize>,
    /// Leave the longer ones out
    #[arg(long)]
    skip_longer: bool,
    #[command(flatten)]
    course: EpochFlags,
    /// First compare a step with f64 on the CPU, and train only if it agrees
    #[arg(long)]
    check: bool,
    /// Write a CSV row for each epoch, with its losses
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Write a report with the curves to this file, which needs no network
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// The rank of the adapters, which go on each matrix of each layer unless --params chooses [default: 8]
    #[arg(long, value_name = "RANK", help_heading = "Model")]
    lora: Option<NonZeroUsize>,
    /// An adapter counts for alpha / RANK of its product [default: RANK]
    #[arg(long, value_name = "F", value_parser = positive, help_heading = "Model")]
    lora_alpha: Option<f64>,
    /// Start from these adapters
    #[arg(long, value_name = "FOLDER", alias = "weights", help_heading = "Model")]
    adapters: Option<PathBuf>,
    /// Seeds the adapters, the order of training and the choice for validation
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Model")]
    seed: u64,
    #[command(flatten)]
    optimizer: OptimizerFlags,
    #[command(flatten)]
    series: SeriesFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(flags: &FinetuneFlags) -> Result<Report> {
    let started = Instant::now();
    flags.optimizer.validate()?;
    let options = flags.series.options(Loss::CrossEntropy, 1, &flags.device.plan)?;
    let device = flags.device.open()?;
    let model = LanguageModel::load(&flags.model, downloads::display())?;
    let model = flags.adapters.iter().fold(model, |model, path| model.with_adapters(path));
    let mut chats = flags.chat_options();
    chats.one_length = options.memory_limit.is_some();
    let notices = notices();
    let task = ChatTask::load(&model, &chats, &notices)?;
    let leads = processes::leads();
    task.require_writable(flags.log.iter().chain(&flags.html))?;
    let _lock = leads.then(|| Lock::take(&flags.out.join("run"))).transpose()?;

    let mut report = Report::default();
    report.set_device(device.info())?;
    let plan = flags.run_options();
    if flags.check {
        let check = task.check(&device, &options, &plan)?;
        report.check(&check)?;
        if !check.passed {
            return Ok(report);
        }
    }
    let team = processes::seat().map(|seat| seat.team.clone());
    let training = flags.optimizer.training(&task.training());
    let mut run = task.start(&device, &options, &training, &plan, &notices, team)?;
    let first_step = run.steps();
    let stop = interrupt::watch();
    if !leads {
        return Ok(run.finish(stop, |_| ()).map(|()| Report::default())?);
    }
    let [conversations, held] = task.conversations();
    let size = progress::announce(&model, &device, &run, &counted(conversations, "conversation"), held);
    let mut display = RunDisplay::new(run.planned_epochs(), 1, first_step, run.planned_steps())?;
    let outcome = run.finish(stop, move |progress| display.show(progress));
    if matches!(outcome, Err(Interrupted(_))) {
        match task.save_unfinished(&mut run) {
            Ok(folder) => notice(format_args!("{} has the adapters so far", folder.display())),
            Err(error) => notice(format_args!("the adapters so far are not saved: {error}")),
        }
    }
    outcome?;

    let summary = task.save(&mut run)?;
    report.set("batch", chats.batch.min(conversations))?;
    scores::summarise(&mut report, &run, first_step, started.elapsed().as_secs_f64())?;
    describe(&mut report, &summary)?;
    report.set("out", flags.out.display().to_string())?;
    if let Some(path) = &flags.html {
        write_atomically(
            path,
            run.html(&model.to_string(), &[device.info().to_string(), size], &[]).as_bytes(),
        )?;
        report.line(format_args!("Wrote {}", path.display()));
        report.set("html", path.display().to_string())?;
    }
    Ok(report)
}

fn describe(report: &mut Report, summary: &ChatSummary) -> Result<()> {
    let sets = [("Validation", summary.validation_loss), ("Test", summary.test_loss)];
    report.lines(sets.iter().filter_map(|(set, loss)| Some(format!("{set} loss: {}", loss_text((*loss)?)))));
    report.line(format_args!("Perplexity: {:.3}", summary.perplexity));
    let pace = summary.tokens_per_second.map(|pace| format!(", at {} a second", figure(pace)));
    report.line(format_args!(
        "Tokens: {} in an epoch, of which {} are trained{}",
        summary.tokens,
        summary.trained_tokens,
        pace.unwrap_or_default()
    ));
    report.lines(
        summary.merged.iter().chain([&summary.adapters]).map(|path| format!("Wrote {}", path.display())),
    );
    report.set_all(summary)
}

impl FinetuneFlags {
    fn chat_options(&self) -> ChatOptions {
        let mut chats = ChatOptions::new(&self.input, &self.out);
        chats.test_input.clone_from(&self.test_input);
        chats.validation = self.course.validation;
        let batch = self.batch.map_or(chats.batch, NonZeroUsize::get);
        chats.batch = batch.saturating_mul(self.accumulate.map_or(1, NonZeroUsize::get));
        chats.length = self.length.map(NonZeroUsize::get);
        chats.skip_longer = self.skip_longer;
        chats.merge = self.merge;
        chats.seed = self.seed;
        chats.resume = self.course.resume;
        chats
    }

    fn run_options(&self) -> RunOptions {
        let mut run = RunOptions::default();
        run.epochs = self.epochs.map_or(run.epochs, NonZeroUsize::get);
        run.patience = self.course.patience.map(NonZeroUsize::get);
        run.lora_rank = self.lora.map(NonZeroUsize::get);
        run.lora_alpha = self.lora_alpha;
        run.cosine = self.optimizer.has_cosine();
        run.log.clone_from(&self.log);
        run.force = self.course.force;
        run
    }
}
