//! A finished plan: modules, buffers, and the dispatches of each phase.

use std::collections::BTreeSet;
use std::ops::Range;

use super::family::KernelFamily;
use super::method::Grid;
use super::mirror::Mirrored;
use super::target::Target;
use crate::backend::memory::ALIGNMENT;
use crate::program::Cycles;

/// Workgroups along a dispatch's first axis, at most. Every device allows 65,535.
pub(crate) const GRID_WIDTH: usize = 1 << 15;

pub(crate) struct Module {
    pub name: String,
    pub source: String,
    /// For each storage binding, whether it is bound for writing.
    pub writable: Vec<bool>,
    pub reads_mirror: bool,
}

/// A range of a buffer, in elements.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Binding {
    pub buffer: usize,
    pub range: Range<usize>,
}

impl Binding {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.buffer == other.buffer
            && self.range.start < other.range.end
            && other.range.start < self.range.end
    }
}

/// One kernel's workgroups in a dispatch.
pub(super) struct Share {
    /// Those of one layer, and the layers that it serves.
    pub grid: Grid,
    pub layers: usize,
    /// Roughly, the operations of them all at full capacity.
    pub cost: f64,
}

impl Share {
    fn workgroups(&self, rows: usize) -> usize {
        self.grid.workgroups(rows) * self.layers
    }
}

pub(crate) struct Dispatch {
    pub module: usize,
    pub bindings: Vec<Binding>,
    /// What is copied to the mirror before it runs.
    pub mirrored: Vec<Mirrored>,
    /// Where each tensor of each layer starts within its binding, and then the numbers that the module does not
    /// have as literals.
    pub offsets: Vec<u32>,
    pub(super) shares: Vec<Share>,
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
        self.shares.iter().map(|share| share.workgroups(rows)).sum()
    }

    /// In operations. Even an empty one counts as ten million.
    pub fn cost(&self) -> f64 {
        self.shares.iter().map(|share| share.cost).sum::<f64>().max(1e7)
    }

    /// Its workgroups in ranges, each of which costs at most `limit` or is a single one.
    pub fn parts(&self, rows: usize, capacity: usize, limit: f64) -> Vec<Range<usize>> {
        if self.cost() <= limit {
            return Vec::from_iter(Some(0..self.workgroups(rows)));
        }
        let mut parts = Vec::new();
        let mut start = 0;
        for share in &self.shares {
            let end = start + share.workgroups(rows);
            // More than one axis holds would be rounded up, and run the next part's workgroups too.
            let len =
                ((share.workgroups(capacity) as f64 * limit / share.cost) as usize).clamp(1, GRID_WIDTH);
            parts.extend((start..end).step_by(len).map(|first| first..end.min(first + len)));
            start = end;
        }
        parts
    }

    /// Its workgroups as a sum of terms [factor, len, share], each factor · ⌈rows · len / share⌉, or with no share the factor.
    pub fn workgroup_terms(&self) -> impl Iterator<Item = [usize; 3]> {
        self.shares.iter().map(|Share { grid, layers, .. }| {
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
    pub families: BTreeSet<KernelFamily>,
    pub phases: Vec<Vec<Dispatch>>,
    pub cycles: Cycles,
}

impl Plan {
    pub(super) fn empty(target: Target, buffers: Vec<usize>, cycles: Cycles) -> Self {
        Self { target, buffers, modules: Vec::new(), families: BTreeSet::new(), phases: Vec::new(), cycles }
    }

    /// The dispatches of a run of these phases.
    pub fn dispatches(&self, phases: Range<usize>) -> usize {
        phases.map(|phase| self.phases[phase].len() * self.cycles.times_of(phase)).sum()
    }

    pub fn mirror_lines(&self) -> usize {
        let mirrored = self.phases.iter().flatten().flat_map(|dispatch| &dispatch.mirrored);
        mirrored.map(|tensor| tensor.end_line(self.target.capacity)).max().unwrap_or(0)
    }

    /// The memory that playing it takes besides a mirror: the buffers, each dispatch's offsets, and the run-time sizes.
    pub fn elements(&self) -> usize {
        let offsets = self.phases.iter().flatten().map(|dispatch| dispatch.offsets.len());
        let uniforms = offsets.map(|len| len.next_multiple_of(ALIGNMENT)).chain([8]);
        self.buffers.iter().copied().chain(uniforms).fold(0, usize::saturating_add)
    }
}
