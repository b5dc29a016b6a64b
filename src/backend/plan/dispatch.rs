//! A finished plan: modules, buffers, and the dispatches of each phase.

use super::method::Grid;
use super::target::Target;
use crate::backend::memory::ALIGNMENT;
use crate::program::Cycle;

pub(crate) struct Module {
    pub name: String,
    pub source: String,
    /// For each storage binding, whether it is bound for writing.
    pub writable: Vec<bool>,
}

/// A range of a buffer, in elements.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Binding {
    pub buffer: usize,
    pub range: std::ops::Range<usize>,
}

impl Binding {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.buffer == other.buffer
            && self.range.start < other.range.end
            && other.range.start < self.range.end
    }
}

pub(crate) struct Dispatch {
    pub module: usize,
    pub bindings: Vec<Binding>,
    /// Where each tensor of each layer starts within its binding.
    pub offsets: Vec<u32>,
    /// For each kernel: the workgroups of one layer, and the layers that it serves.
    pub(super) grids: Vec<(Grid, usize)>,
    /// What it computes, for people.
    pub label: String,
    /// The key in [`Choices`](super::Choices) of the product that it runs or completes.
    pub product: Option<String>,
    /// At full capacity: the operations of its product, and the bytes of the tensors it touches.
    pub flops: f64,
    pub bytes: usize,
}

impl Dispatch {
    pub fn workgroups(&self, rows: usize) -> usize {
        self.grids.iter().map(|(grid, layers)| grid.workgroups(rows) * layers).sum()
    }

    /// The same as a sum of terms [factor, len, share], each factor · ⌈rows · len / share⌉, or with no share the factor.
    pub fn workgroup_terms(&self) -> impl Iterator<Item = [usize; 3]> {
        self.grids.iter().map(|(grid, layers)| {
            grid.0.iter().fold([*layers, 0, 0], |[factor, len, share], (size, part)| match size.batched {
                true => [factor, size.len, *part],
                false => [factor * size.len.div_ceil(*part), len, share],
            })
        })
    }
}

pub(crate) struct Plan {
    pub target: Target,
    /// The elements of each buffer: the program's slots, then the slabs.
    pub buffers: Vec<usize>,
    pub modules: Vec<Module>,
    pub phases: Vec<Vec<Dispatch>>,
    pub cycle: Cycle,
}

impl Plan {
    /// The dispatches of a run of these phases.
    pub fn dispatches(&self, phases: std::ops::Range<usize>) -> usize {
        phases.map(|phase| self.phases[phase].len() * self.cycle.times_of(phase)).sum()
    }

    /// The memory that playing it takes: the buffers, each dispatch's offsets, and the run-time sizes.
    pub fn elements(&self) -> usize {
        let offsets = self.phases.iter().flatten().map(|dispatch| dispatch.offsets.len());
        let uniforms = offsets.map(|len| len.next_multiple_of(ALIGNMENT)).chain([4]);
        self.buffers.iter().copied().chain(uniforms).fold(0, usize::saturating_add)
    }
}
