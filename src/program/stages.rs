//! The named stages of a program. Each is a run of its phases, and whoever runs a program chooses among them.

use std::ops::Range;

/// In the order in which a program has them. It need not have all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    /// The forward pass. Unless a caller forms its own loss in between, the loss and the sweeps are fused into it.
    Forward,
    /// The loss and the sweeps. A team cuts them into numbered parts, and sums one's gradients while the next runs.
    Sweeps(usize),
    /// Keeps batch norm's statistics, and adds the loss and the gradients to those of earlier pieces and batches.
    Sum,
    /// Gives dropout new masks, between batches that are added up for one update.
    NextBatch,
    /// The optimizer.
    Update,
    /// The forward pass as in `eval()`.
    Inference,
    /// The loss of that.
    Score,
    /// Counts the labels in an app's buffer, which the host never sees.
    Labels,
    /// What an audit measures of the whole gradient.
    Measures,
    /// One term of an audit's series, on the stretch of the network that has this number.
    Series(usize),
}

/// The stages from one to another, with both.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stages {
    first: Stage,
    last: Stage,
}

impl Stage {
    pub const fn to(self, last: Self) -> Stages {
        Stages { first: self, last }
    }
}

impl Stages {
    /// All that gives a loss and its gradients.
    pub const STEP: Self = Stage::Forward.to(Stage::Sweeps(usize::MAX));
    /// The same, and their sums on the device.
    pub const SUMMED_STEP: Self = Stage::Forward.to(Stage::Sum);
    /// A step without its forward pass.
    pub const SWEEPS: Self = Stage::Sweeps(0).to(Stage::Sweeps(usize::MAX));
}

impl From<Stage> for Stages {
    fn from(stage: Stage) -> Self {
        stage.to(stage)
    }
}

/// The stage of each of a program's phases.
#[derive(Clone, Debug, Default)]
pub(crate) struct StageMap(Vec<Stage>);

impl StageMap {
    pub(super) fn push(&mut self, stage: Stage) {
        assert!(self.0.last().is_none_or(|&last| last <= stage), "{stage:?} is written too late");
        self.0.push(stage);
    }

    pub(super) fn last(&self) -> Stage {
        self.0.last().copied().unwrap_or(Stage::Forward)
    }

    pub fn phases(&self, stages: impl Into<Stages>) -> Range<usize> {
        let Stages { first, last } = stages.into();
        self.0.partition_point(|&stage| stage < first)..self.0.partition_point(|&stage| stage <= last)
    }
}
