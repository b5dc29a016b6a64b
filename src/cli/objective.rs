//! The flags that say how the loss is taken: the model's mode, and adjustments of the labels.

use anyhow::Result;
use clap::Args;
use nilgrad::fit::{ModelSource, Task};
use nilgrad::{Mode, NormalLoss, Options};

use crate::optimizer::{not_negative, share};

#[derive(Clone, Debug)]
enum ClassWeights {
    Balanced,
    Listed(Vec<f64>),
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Loss")]
pub struct ObjectiveFlags {
    /// train or eval: dropout and batch norm as in PyTorch's train() or eval() [default: when training, train, in which
    /// a frozen batch norm keeps its statistics; otherwise eval, and train for the cnn recipe]
    #[arg(long)]
    pub mode: Option<Mode>,
    /// For cross-entropy, the output's axis that holds the classes, such as 1 or -1 [default: that of the last layer]
    #[arg(long, value_name = "AXIS", allow_negative_numbers = true)]
    class_axis: Option<isize>,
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
    pub fn is_default(&self) -> bool {
        matches!(self, Self { mode: None, class_axis: None, label_smoothing: None, class_weights: None })
    }

    pub fn apply(&self, options: &mut Options, source: &ModelSource, task: &Task) -> Result<()> {
        options.mode = self.mode.unwrap_or(source.default_mode());
        options.class_axis = self.class_axis;
        options.seed = source.seed;
        options.label_smoothing = self.label_smoothing.unwrap_or(0.0);
        options.class_weights = match &self.class_weights {
            Some(ClassWeights::Balanced) => task.data().balanced_weights(task.model())?,
            Some(ClassWeights::Listed(weights)) => weights.clone(),
            None => Vec::new(),
        };
        Ok(())
    }
}
