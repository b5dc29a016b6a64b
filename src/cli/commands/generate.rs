//! `nilgrad generate`: a language model's answer to one prompt.

use std::ffi::OsString;
use std::io::Write;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use nilgrad::Loss;
use nilgrad::language::{Generation, LanguageModel};

use crate::device::DeviceFlags;
use crate::downloads;
use crate::optimizer::not_negative;
use crate::report::{Report, escaped, notice};
use crate::text::counted;

pub const EXAMPLES: &[&str] = &[
    "generate HuggingFaceTB/SmolLM2-135M-Instruct --adapters tuned --prompt Hello",
    "generate model.gguf --prompt Hello --temperature 0.7 --seed 3",
];

#[derive(Debug, Args)]
pub struct GenerateFlags {
    /// A folder as transformers saves it, a name on Hugging Face, or a GGUF file
    model: OsString,
    /// The user's turn
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// A system message to come before it
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// A folder of adapters, from finetune or from peft
    #[arg(long, value_name = "FOLDER")]
    adapters: Option<PathBuf>,
    /// The most tokens of the answer [default: 256]
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroUsize>,
    /// At 0 each token is the likeliest; above that it is drawn at random
    #[arg(long, value_name = "F", default_value_t = 0.0, value_parser = not_negative, allow_negative_numbers = true)]
    temperature: f64,
    /// Seeds those draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    device: DeviceFlags,
}

/// Unless the report is to be `json`, the text is printed as it comes.
pub fn run(flags: &GenerateFlags, json: bool) -> Result<Report> {
    let model = LanguageModel::load(&flags.model, downloads::display())?;
    let model = flags.adapters.iter().fold(model, |model, path| model.with_adapters(path));
    let mut generation = Generation::new(&flags.prompt);
    generation.system.clone_from(&flags.system);
    generation.max_tokens = flags.max_tokens.map_or(generation.max_tokens, NonZeroUsize::get);
    generation.temperature = flags.temperature;
    generation.seed = flags.seed;
    let device = flags.device.open()?;
    let show = |piece: &str| {
        let mut stdout = std::io::stdout();
        let is_read =
            json || stdout.write_all(escaped(piece).as_bytes()).and_then(|()| stdout.flush()).is_ok();
        if is_read { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    };
    let answer =
        model.generate(&device, &flags.device.plan.options(Loss::CrossEntropy, 1), &generation, show)?;

    let mut report = Report::default();
    report.line("");
    report.set_device(device.info())?;
    report.set_all(&answer)?;
    if !answer.finished && flags.max_tokens.is_none() {
        notice(format_args!(
            "the answer is cut off after {}; see --max-tokens",
            counted(answer.tokens, "token")
        ));
    }
    Ok(report)
}
