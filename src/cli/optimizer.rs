//! The flags that choose the optimizer and its rate.

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use nilgrad::Error::Usage;
use nilgrad::{Optimizer, ParameterGroup, Training};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum OptimizerName {
    Sgd,
    Adam,
    Adamw,
}

impl OptimizerName {
    pub fn at_rate(self, learning_rate: f64) -> Training {
        let optimizer = match self {
            Self::Sgd => Optimizer::Sgd,
            Self::Adam => Optimizer::Adam,
            Self::Adamw => Optimizer::AdamW,
        };
        Training::new(optimizer, learning_rate)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Decay {
    Constant,
    Cosine,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Optimizer")]
pub struct OptimizerFlags {
    /// The rule of an update, as PyTorch defines it
    #[arg(long, value_name = "NAME", default_value = "adam", ignore_case = true)]
    optimizer: OptimizerName,
    /// The learning rate, or the start of its cosine [default: 0.001; less for a language model wider than 2,048]
    #[arg(long, value_name = "F", value_parser = positive, allow_negative_numbers = true)]
    lr: Option<f64>,
    /// A cosine falls to 0 at the end of the last epoch
    #[arg(long, value_name = "NAME", default_value = "cosine")]
    lr_schedule: Decay,
    /// The momentum of sgd [default: 0.9]
    #[arg(long, value_name = "F", value_parser = share, allow_negative_numbers = true)]
    momentum: Option<f64>,
    /// Added to the gradient, or for adamw applied apart from it [default: 0; 0.01 for adamw]
    #[arg(long, value_name = "F", value_parser = not_negative, allow_negative_numbers = true)]
    weight_decay: Option<f64>,
    /// Scale the gradient down where its norm over all parameters is greater than this [default: none; 1 for a language model]
    #[arg(long, value_name = "NORM", value_parser = positive, allow_negative_numbers = true)]
    clip: Option<f64>,
    /// Let the rate rise evenly over this many steps first
    #[arg(long, value_name = "STEPS", default_value_t = 0)]
    warmup: u64,
    /// A rate or a weight decay for the parameters that match, as in 'fc.*:lr=0.01' or '*.bias:decay=0,lr=0.1'; can be
    /// repeated, and the last that matches holds
    #[arg(long, value_name = "GLOB:KEY=F", value_parser = parse_group)]
    group: Vec<GroupFlag>,
    /// Measure and save an exponential average of the weights with this decay, such as 0.999; the first weights have no part in it
    #[arg(long, value_name = "DECAY", value_parser = share, allow_negative_numbers = true)]
    ema: Option<f64>,
    /// In embeddings and hash grids, update only the entries that a batch has reached
    #[arg(long)]
    sparse: bool,
}

#[derive(Clone, Debug)]
struct GroupFlag {
    pattern: String,
    lr: Option<f64>,
    decay: Option<f64>,
}

fn parse_group(text: &str) -> Result<GroupFlag, &'static str> {
    const FORM: &str = "write GLOB:lr=F, GLOB:decay=F or GLOB:lr=F,decay=F";
    let (pattern, settings) = text.rsplit_once(':').ok_or(FORM)?;
    let mut group = GroupFlag { pattern: pattern.to_owned(), lr: None, decay: None };
    for setting in settings.split(',') {
        match setting.trim().split_once('=') {
            Some(("lr", value)) if group.lr.is_none() => group.lr = Some(not_negative(value)?),
            Some(("decay", value)) if group.decay.is_none() => group.decay = Some(not_negative(value)?),
            _ => return Err(FORM),
        }
    }
    Ok(group)
}

impl OptimizerFlags {
    pub fn validate(&self) -> Result<()> {
        ensure!(
            self.momentum.is_none() || self.optimizer == OptimizerName::Sgd,
            Usage("--momentum goes with --optimizer sgd".to_owned())
        );
        Ok(())
    }

    pub fn has_cosine(&self) -> bool {
        self.lr_schedule == Decay::Cosine
    }

    /// The rate and the clipping are as `usual` unless they are given.
    pub fn training(&self, usual: &Training) -> Training {
        let mut training = self.optimizer.at_rate(self.lr.unwrap_or(usual.learning_rate));
        training.momentum = self.momentum.unwrap_or(training.momentum);
        training.weight_decay = self.weight_decay.unwrap_or(training.weight_decay);
        training.clip_norm = self.clip.or(usual.clip_norm);
        training.warmup_steps = self.warmup;
        training.average = self.ema;
        training.sparse = self.sparse;
        for GroupFlag { pattern, lr, decay } in &self.group {
            let mut group = ParameterGroup::new(pattern);
            group.rate_factor = lr.map_or(1.0, |lr| lr / training.learning_rate);
            group.weight_decay = *decay;
            training.groups.push(group);
        }
        training
    }
}

fn number(text: &str, range: std::ops::Range<f64>, rule: &'static str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value| range.contains(value)).ok_or(rule)
}

pub fn positive(text: &str) -> Result<f64, &'static str> {
    number(text, f64::MIN_POSITIVE..f64::INFINITY, "expected a number above 0")
}

pub fn not_negative(text: &str) -> Result<f64, &'static str> {
    number(text, 0.0..f64::INFINITY, "expected a number from 0 up")
}

pub fn share(text: &str) -> Result<f64, &'static str> {
    number(text, 0.0..1.0, "expected a number from 0 to below 1")
}

pub fn held_out(text: &str) -> Result<f64, &'static str> {
    number(text, f64::MIN_POSITIVE..1.0, "expected a share between 0 and 1, such as 0.2")
}
