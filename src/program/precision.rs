//! Which tensors are stored in f16.

use std::fmt;
use std::str::FromStr;

use super::{Contraction, Fold, Program, Stages};
use crate::base::{Error, Result};

/// The numbers that a GPU stores. Sums, weights, gradients and the optimizer's state are always `f32`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// Everything in `f32`.
    #[default]
    F32,
    /// What matrix products read is stored in f16, and the loss is scaled to keep gradients within its range.
    /// It needs an adapter with f16, and a lent device needs [`wgpu::Features::SHADER_F16`].
    Mixed,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::Mixed => "mixed",
        })
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = [Self::F32, Self::Mixed].into_iter().find(|precision| precision.to_string() == text);
        known.ok_or_else(|| Error::Options(format!("unknown precision \"{text}\"; there are f32 and mixed")))
    }
}

impl Program {
    /// Marks the temporaries that products read in these stages. It leaves out all that an index is computed
    /// from, since f16 holds whole numbers only up to 2,048.
    pub fn store_in_halves(&mut self, stages: Stages) {
        let phases = self.stages.phases(stages);
        let mut is_exact = vec![false; self.tensors.len()];
        let mut is_choice = vec![false; self.tensors.len()];
        self.kinks.iter().for_each(|kink| is_choice[kink.choice] = true);
        let instrs = || self.phases[phases.clone()].iter().flatten();
        for instr in instrs().rev() {
            for (number, read) in instr.reads.iter().enumerate() {
                let is_index = instr.formula.indexes_with(number)
                    || matches!(instr.fold, Fold::Scatter { .. }) && number == 1;
                if let Some(tensor) = read.tensor {
                    is_exact[tensor] |= is_index || is_exact[instr.out] && !is_choice[instr.out];
                }
            }
        }
        let products = instrs().filter(|instr| Contraction::of(instr).is_some() && !is_exact[instr.out]);
        for tensor in products.flat_map(|instr| instr.tensors_read()) {
            self.tensors[tensor].half |= self.tensors[tensor].location.is_none() && !is_exact[tensor];
        }
    }
}
