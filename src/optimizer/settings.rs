//! How gradients become updates.

use wildmatch::WildMatch;

use crate::base::{Error, Result};

/// The rule of an update. Each is PyTorch's of that name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Optimizer {
    /// Gradient descent with momentum.
    Sgd,
    /// Adam. Weight decay is added to the gradient.
    Adam,
    /// Adam, with weight decay applied apart from the gradient.
    AdamW,
}

/// The settings of a [`Trainer`](crate::Trainer). Start from [`Training::new`], and set fields as needed.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Training {
    /// The rule of an update.
    pub optimizer: Optimizer,
    /// The rate, or its start where it decays.
    #[serde(rename = "lr")]
    pub learning_rate: f64,
    /// Lets the rate fall to 0 along half a cosine over this many steps. By default it is constant.
    pub cosine_steps: Option<u64>,
    /// SGD's momentum; 0.9 by default.
    pub momentum: f64,
    /// Adam's decay rates of the gradient's mean and square; 0.9 and 0.999 by default.
    pub betas: [f64; 2],
    /// What Adam adds to its divisor; 1e-8 by default.
    pub epsilon: f64,
    /// 0 by default, and 0.01 for AdamW.
    pub weight_decay: f64,
    /// Scales the gradient down where its norm over all parameters is greater than this.
    pub clip_norm: Option<f64>,
    /// Makes a loss that is not finite freeze the weights, so that the step can be examined. By
    /// default that step alone is skipped.
    pub stop_on_bad_loss: bool,
    /// The rate rises evenly over this many steps first. They count among the `cosine_steps`.
    pub warmup_steps: u64,
    /// Parameters with a rate or a decay of their own. Where several groups match, the last one holds.
    pub groups: Vec<ParameterGroup>,
    /// Keeps an exponential average of the weights with this decay, such as 0.999. The trainer then evaluates,
    /// predicts and gives its model with that.
    pub average: Option<f64>,
    /// In the tables of hash grids and embeddings, updates only the values whose gradient is not 0. The others don't
    /// decay or follow their momentum, and a step on a large table costs no more than on a small one.
    pub sparse: bool,
    /// Lets [`Trainer::accumulate`](crate::Trainer::accumulate) and [`Recorder::gradients`](crate::Recorder::gradients) add
    /// gradients up over several batches, until a step applies them.
    pub accumulate: bool,
}

/// Settings for some of the parameters.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ParameterGroup {
    /// Matches their names, with `*` and `?`.
    pub pattern: String,
    /// Their rate, as a multiple of the present one; 1 by default.
    #[serde(default = "usual_factor")]
    pub rate_factor: f64,
    /// In place of [`Training::weight_decay`].
    pub weight_decay: Option<f64>,
}

fn usual_factor() -> f64 {
    1.0
}

impl ParameterGroup {
    /// A group that is trained like the rest, until its fields are set.
    pub fn new(pattern: impl Into<String>) -> Self {
        Self { pattern: pattern.into(), rate_factor: usual_factor(), weight_decay: None }
    }
}

/// The device counts steps in `f32`, which is exact up to here.
pub(crate) const MOST_COUNTED: u64 = 1 << 24;

impl Training {
    /// An optimizer with its usual settings, at a constant rate.
    pub fn new(optimizer: Optimizer, learning_rate: f64) -> Self {
        Self {
            optimizer,
            learning_rate,
            cosine_steps: None,
            momentum: 0.9,
            betas: [0.9, 0.999],
            epsilon: 1e-8,
            weight_decay: if optimizer == Optimizer::AdamW { 0.01 } else { 0.0 },
            clip_norm: None,
            stop_on_bad_loss: false,
            warmup_steps: 0,
            groups: Vec::new(),
            average: None,
            sparse: false,
            accumulate: false,
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let any = (0.0..1e30, "0 or more");
        let share = (0.0..1.0, "from 0 to below 1");
        let positive = (1e-30..1e30, "above 0");
        let counted = (1.0..MOST_COUNTED as f64 + 1.0, "from 1 to 16,777,216");
        let settings = [
            ("the learning rate", Some(self.learning_rate), &any),
            ("the momentum", Some(self.momentum), &share),
            ("the first beta", Some(self.betas[0]), &share),
            ("the second beta", Some(self.betas[1]), &share),
            ("epsilon", Some(self.epsilon), &positive),
            ("the weight decay", Some(self.weight_decay), &any),
            ("the clipping norm", self.clip_norm, &positive),
            ("the cosine's count of steps", self.cosine_steps.map(|steps| steps as f64), &counted),
            (
                "the warm-up's count of steps",
                (self.warmup_steps > 0).then_some(self.warmup_steps as f64),
                &counted,
            ),
            ("the average's decay", self.average, &share),
        ];
        if let Some(steps) = self.cosine_steps.filter(|&steps| steps <= self.warmup_steps && steps > 0) {
            return Err(Error::Options(format!(
                "a warm-up of {} steps leaves none of the {steps} for the cosine",
                self.warmup_steps
            )));
        }
        let of_groups = self.groups.iter().flat_map(|group| {
            [("a group's rate", Some(group.rate_factor), &any), ("a group's decay", group.weight_decay, &any)]
        });
        for (name, value, (range, rule)) in settings.into_iter().chain(of_groups) {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                return Err(Error::Options(format!("{name} is {value}, but must be {rule}")));
            }
        }
        Ok(())
    }

    /// The number of the group that a parameter belongs to.
    pub(crate) fn group_of(&self, name: &str) -> Option<usize> {
        self.groups.iter().rposition(|group| WildMatch::new(&group.pattern).matches(name))
    }

    /// The running averages kept for each weight.
    pub(crate) fn moments(&self) -> usize {
        match self.optimizer {
            Optimizer::Sgd => usize::from(self.momentum > 0.0),
            Optimizer::Adam | Optimizer::AdamW => 2,
        }
    }
}
