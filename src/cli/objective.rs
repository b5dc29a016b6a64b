//! The flags that say how the loss is taken: the model's mode, and adjustments of the labels.

use anyhow::Result;
use clap::{Args, ValueEnum};
use nilgrad::fit::{ModelSource, Task};
use nilgrad::{Mode, NormalLoss, Options};

use crate::optimizer::{not_negative, share};
use crate::report::notice;

#[derive(Clone, Copy, Debug, ValueEnum)]
enum ModeName {
    Train,
    Eval,
}

#[derive(Clone, Debug)]
enum ClassWeights {
    Balanced,
    Listed(Vec<f64>),
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Loss")]
pub struct ObjectiveFlags {
    /// Dropout and batch norm as in PyTorch's train() or eval() [default: eval; train for the cnn recipe]
    #[arg(long)]
    mode: Option<ModeName>,
    /// Spread this share of each label evenly over the classes
    #[arg(long, value_name = "F", value_parser = share, allow_negative_numbers = true)]
    label_smoothing: Option<f64>,
    /// A weight for each class in their order, or balanced, which makes rare classes count as much as common ones
    #[arg(long, value_name = "F,F,…", value_parser = parse_weights)]
    class_weights: Option<ClassWeights>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Loss")]
pub struct EikonalFlags {
    /// Add this weight times the mean of (‖∂y/∂x‖ − 1)², for each row's input x and first output value y
    #[arg(long, value_name = "WEIGHT", value_parser = not_negative, allow_negative_numbers = true)]
    eikonal: Option<f64>,
}

impl EikonalFlags {
    pub fn loss(&self) -> Option<NormalLoss> {
        self.eikonal.map(NormalLoss::Eikonal)
    }
}

fn parse_weights(text: &str) -> Result<ClassWeights, &'static str> {
    if text == "balanced" {
        return Ok(ClassWeights::Balanced);
    }
    let listed = text.split(',').map(|weight| not_negative(weight.trim())).collect::<Result<_, _>>();
    listed
        .map(ClassWeights::Listed)
        .map_err(|_| "expected balanced, or numbers from 0 up with commas between them")
}

impl ObjectiveFlags {
    pub fn apply(&self, options: &mut Options, source: &ModelSource, task: &Task) -> Result<()> {
        options.mode = match self.mode {
            Some(ModeName::Train) => Mode::Train,
            Some(ModeName::Eval) => Mode::Eval,
            None => source.default_mode(),
        };
        if options.mode == Mode::Train {
            task.model().mode_notices(options.mode).iter().for_each(notice);
        }
        (options.seed, options.label_smoothing) = (source.seed, self.label_smoothing.unwrap_or(0.0));
        options.class_weights = match &self.class_weights {
            Some(ClassWeights::Balanced) => task.data().balanced_weights(task.model())?,
            Some(ClassWeights::Listed(weights)) => weights.clone(),
            None => Vec::new(),
        };
        Ok(())
    }
}
