//! The sweeps as a list of loops over tensors. The CPU path runs this list as it is; the planner
//! fuses it into kernels for the GPU.
//!
//! Each tensor is written by at most one instruction. Phases run in order. Within one, stored
//! data that an instruction overwrites is read only on the way to that result, element for element.

pub(crate) mod attending;
pub(crate) mod banks;
mod contraction;
mod cycles;
pub(crate) mod formula;
mod instr;
pub(crate) mod lifetimes;
pub(crate) mod lines;
mod masks;
pub(crate) mod precision;
pub(crate) mod primitives;
mod read;
pub(crate) mod real;
pub(crate) mod recompute;
mod scattered;
mod shortcuts;
mod slopes;
mod stages;
mod tangents;
mod view;
mod writer;

use std::collections::{BTreeMap, BTreeSet};

use crate::base::{Array, Encoding};
pub(crate) use contraction::Contraction;
pub(crate) use cycles::{Cycle, Cycles};
pub(crate) use instr::{Fold, Instr, Join};
pub(crate) use read::{Linear, Read, steps_inside};
pub(crate) use scattered::Scattered;
pub(crate) use stages::{Stage, StageMap, Stages};
pub(crate) use view::View;
pub(crate) use writer::{Over, Writer, common_dims};

pub(crate) type TensorId = usize;
pub(crate) type SlotId = usize;

/// The size of a tensor or a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Size {
    /// The number of elements; of one row, if batched.
    pub len: usize,
    pub batched: bool,
}

impl Size {
    pub fn fixed(len: usize) -> Self {
        Self { len, batched: false }
    }

    pub fn per_row(len: usize) -> Self {
        Self { len, batched: true }
    }

    pub fn for_rows(self, rows: usize) -> usize {
        if self.batched { self.len.saturating_mul(rows) } else { self.len }
    }
}

/// The run-time sizes of a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rows {
    /// The rows that this run works on.
    pub here: usize,
    /// The rows of the whole batch, which a mean divides by.
    pub batch: usize,
    /// No row of this run has more labels that are not ignored.
    pub labels: usize,
}

impl Rows {
    pub fn all(rows: usize) -> Self {
        Self { here: rows, batch: rows, labels: usize::MAX }
    }
}

/// A place in a slot. Slots keep their contents between runs, and the host can read and write them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Location {
    pub slot: SlotId,
    pub offset: usize,
}

impl Location {
    pub fn start(slot: SlotId) -> Self {
        Self { slot, offset: 0 }
    }

    pub fn plus(self, more: usize) -> Self {
        Self { offset: self.offset + more, ..self }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub size: Size,
    /// `None` for a temporary, whose memory is reused.
    pub location: Option<Location>,
    /// The node or parameter that it comes from, for messages.
    pub label: std::sync::Arc<str>,
    /// Whether a GPU rounds it to f16, and stores it so.
    pub half: bool,
    /// That of its slot.
    pub encoding: Encoding,
}

impl Tensor {
    pub fn temporary(size: Size, label: std::sync::Arc<str>) -> Self {
        Self { size, location: None, label, half: false, encoding: Encoding::F32 }
    }

    /// A temporary in `f32` that serves to compute this one.
    pub fn helper(&self, size: Size) -> Self {
        Self::temporary(size, self.label.clone())
    }

    /// The 32-bit words that it takes on a GPU.
    pub fn words(&self, rows: usize) -> usize {
        if self.half { Encoding::F16 } else { self.encoding }.words(self.size.for_rows(rows))
    }
}

/// A place where rounding can decide a branch, as at a ReLU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kink {
    /// The branch taken at each element.
    pub choice: TensorId,
    /// How far each element is from the other branch. It is formed right after the choice.
    pub distance: TensorId,
    /// Values of the size that `distance` is compared with: itself, or a tensor that it reads.
    pub scale: TensorId,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Program {
    pub slots: Vec<Size>,
    /// The slots that outlive the program, with their names in a store. Programs that are bound to one
    /// store see the same values under the same name.
    pub shared: BTreeMap<SlotId, String>,
    /// The slots that don't hold `f32`. They are only read, and their places still count values.
    pub encodings: BTreeMap<SlotId, Encoding>,
    /// What the slots hold at first. The rest of them is zero.
    pub contents: Vec<(Location, Array)>,
    pub tensors: Vec<Tensor>,
    pub phases: Vec<Vec<Instr>>,
    pub stages: StageMap,
    pub cycles: Cycles,
    /// The results of instructions across which a back end moves no work. It would undo what saves memory.
    pub fences: BTreeSet<TensorId>,
    /// The tensors below this are those of a step's forward pass.
    pub forward_end: TensorId,
    /// Whether its results are wrong, or of no use, for a piece of a batch.
    pub needs_whole_batch: bool,
    pub kinks: Vec<Kink>,
    pub shortcuts: Vec<shortcuts::Shortcut>,
    pub has_tangents: bool,
}

impl Program {
    pub fn add_phase(&mut self, stage: Stage, instrs: Vec<Instr>) {
        self.stages.push(stage);
        self.phases.push(instrs);
    }

    /// A copy with no contents and no shortcuts, for a back end to rewrite.
    pub fn code(&self) -> Self {
        Self {
            slots: self.slots.clone(),
            encodings: self.encodings.clone(),
            tensors: self.tensors.clone(),
            phases: self.phases.clone(),
            stages: self.stages.clone(),
            cycles: self.cycles.clone(),
            fences: self.fences.clone(),
            kinks: self.kinks.clone(),
            ..Self::default()
        }
    }

    pub fn add_slot(&mut self, size: Size) -> SlotId {
        self.slots.push(size);
        self.slots.len() - 1
    }

    pub fn add_shared_slot(&mut self, name: String, len: usize) -> SlotId {
        let slot = self.add_slot(Size::fixed(len));
        self.shared.insert(slot, name);
        slot
    }

    pub fn encoding_of(&self, slot: SlotId) -> Encoding {
        self.encodings.get(&slot).copied().unwrap_or_default()
    }

    /// The 32-bit words that a slot takes.
    pub fn words_of(&self, slot: SlotId, rows: usize) -> usize {
        self.encoding_of(slot).words(self.slots[slot].for_rows(rows))
    }

    pub fn add_constant(&mut self, values: &Array) -> Location {
        let location = Location::start(self.add_slot(Size::fixed(values.values().len())));
        self.contents.push((location, values.clone()));
        location
    }

    /// What a slot that is not batched holds at first.
    pub fn first_contents(&self, slot: SlotId) -> Vec<f32> {
        let mut values = vec![0.0; self.slots[slot].len];
        for (location, array) in self.contents.iter().filter(|(location, _)| location.slot == slot) {
            values[location.offset..][..array.values().len()].copy_from_slice(array.values());
        }
        values
    }

    /// Drops each instruction that neither a slot nor a tensor in `also` needs.
    pub fn pruned(mut self, also: &[TensorId]) -> Self {
        let mut needed: Vec<bool> = self.tensors.iter().map(|tensor| tensor.location.is_some()).collect();
        also.iter().for_each(|&tensor| needed[tensor] = true);
        let shortcuts = self.shortcuts_by_result();
        let mut backwards = self.phases.iter().flatten().rev().peekable();
        while let Some(instr) = backwards.next() {
            // Attention's statistics are formed only together with its result.
            needed[instr.out] |=
                backwards.peek().is_some_and(|before| before.is_statistics() && needed[before.out]);
            if needed[instr.out] {
                let other_way =
                    shortcuts.get(&instr.out).into_iter().flat_map(|&at| &self.shortcuts[at].instrs);
                other_way
                    .chain([instr])
                    .flat_map(Instr::tensors_read)
                    .for_each(|tensor| needed[tensor] = true);
            }
        }
        self.phases.iter_mut().for_each(|phase| phase.retain(|instr| needed[instr.out]));
        self.kinks.retain(|kink| needed[kink.choice]);
        self
    }

    /// The multiplications and additions of one phase's matrix products.
    pub fn flops(&self, phase: usize, rows: usize) -> f64 {
        self.cycles.times_of(phase) as f64
            * self.phases[phase].iter().map(|instr| instr.flops(rows)).sum::<f64>()
    }
}
