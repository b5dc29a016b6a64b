//! The size of a compiled model's work.

use crate::backend::executable::Executable;
use crate::program::{Program, Stages};
use crate::system::System;
use crate::system::sweeps::Schedule;

/// The size of a solver's work.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Statistics {
    /// The schedule in use.
    pub schedule: Schedule,
    /// The sweeps that it runs.
    pub sweeps: usize,
    /// The most weight layers on one path: the least d with Bᵈ = 0.
    pub weight_depth: usize,
    /// The most rows that run at once.
    pub rows_at_once: usize,
    /// Kernel dispatches for those rows; 0 on the CPU path.
    pub dispatches: usize,
    /// Floating-point operations in the matrix products, for those rows. They include those that form activations again.
    pub flops: f64,
    /// The memory held for weights, data, gradients and temporaries.
    pub device_bytes: usize,
    /// For a trainer: each faster way to the same result that it cannot take, and why.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fallbacks: Vec<String>,
}

impl Statistics {
    /// For these stages of an executable and its pruned program.
    pub(super) fn of(system: &System, program: &Program, executable: &Executable, stages: Stages) -> Self {
        let size = (executable.capacity(), executable.repeated_flops);
        Self::new(system, program, size, executable.dispatches(stages), executable.bytes())
    }

    /// For a pruned program that starts with a step.
    pub(super) fn new(
        system: &System,
        program: &Program,
        (rows, repeated_flops): (usize, f64),
        dispatches: usize,
        device_bytes: usize,
    ) -> Self {
        Self {
            schedule: system.sweeps.schedule,
            sweeps: system.sweeps.count,
            weight_depth: system.b.depth,
            rows_at_once: system.graph.fixed_batch.unwrap_or(rows),
            dispatches,
            flops: program.stages.phases(Stages::STEP).map(|phase| program.flops(phase, rows)).sum::<f64>()
                + repeated_flops,
            device_bytes,
            fallbacks: Vec::new(),
        }
    }
}
