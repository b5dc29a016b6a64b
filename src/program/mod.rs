//! The sweeps as a list of loops over tensors. The CPU path runs this list as it is; the planner
//! fuses it into kernels for the GPU.
//!
//! Each tensor is written by at most one instruction. Phases run in order. Within one, stored
//! data that an instruction overwrites is read by that instruction alone, element for element.

mod contraction;
pub(crate) mod formula;
pub(crate) mod lifetimes;
pub(crate) mod lines;
pub(crate) mod precision;
pub(crate) mod primitives;
pub(crate) mod real;
mod view;
mod writer;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use crate::base::Array;
use crate::base::shape::contiguous_strides;
use crate::program::formula::{Formula, Primitive, Step};
use crate::program::real::Real;
pub(crate) use contraction::Contraction;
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
}

impl Rows {
    pub fn all(rows: usize) -> Self {
        Self { here: rows, batch: rows }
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
}

impl Tensor {
    /// A temporary in `f32` that serves to compute this one.
    pub fn helper(&self, size: Size) -> Self {
        Self { size, location: None, label: self.label.clone(), half: false }
    }

    /// The 32-bit words that it takes on a GPU.
    pub fn words(&self, rows: usize) -> usize {
        self.size.for_rows(rows).div_ceil(if self.half { 2 } else { 1 })
    }
}

/// offset + Σ strideₐ · indexₐ, over the axes of a loop.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Linear {
    pub offset: isize,
    pub strides: Vec<isize>,
}

impl Linear {
    /// The value at the loop's step of this number, in row-major order.
    #[inline(always)]
    pub fn at(&self, mut step: usize, dims: &[usize]) -> isize {
        let mut value = self.offset;
        for (&len, stride) in dims.iter().zip(&self.strides).rev() {
            if step < len {
                return value + step as isize * stride;
            }
            value += (step % len) as isize * stride;
            step /= len;
        }
        value
    }

    /// The least and the greatest value over a loop.
    pub fn bounds(&self, dims: &[usize]) -> (isize, isize) {
        let reach = dims.iter().zip(&self.strides).map(|(&len, &stride)| (len as isize - 1) * stride);
        reach.fold((self.offset, self.offset), |(low, high), far| (low + far.min(0), high + far.max(0)))
    }
}

/// The steps i ≥ 0 at which 0 ≤ first + i · stride < len.
#[inline(always)]
pub(crate) fn steps_inside(first: isize, stride: isize, len: usize) -> Range<usize> {
    let len = len as isize;
    let (first, stride) = if stride < 0 { (len - 1 - first, -stride) } else { (first, stride) };
    if stride == 0 {
        return if (0..len).contains(&first) { 0..usize::MAX } else { 0..0 };
    }
    let steps_to = |value: isize| ((value - first).max(0) as usize).div_ceil(stride as usize);
    steps_to(0)..steps_to(len)
}

/// How an instruction reads one operand.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Read {
    /// With no tensor, the address itself is the value.
    pub tensor: Option<TensorId>,
    pub at: Linear,
    /// The value is 0 unless each of these lies in `0..len`: this is padding.
    pub guards: Vec<(Linear, usize)>,
}

/// Some axes of a loop as one. It has the strides of the innermost.
#[derive(Clone, Copy)]
pub(crate) struct JoinedAxes {
    pub len: usize,
    pub axis: usize,
}

impl Read {
    pub fn plain(tensor: Option<TensorId>, strides: Vec<isize>) -> Self {
        Self { tensor, at: Linear { offset: 0, strides }, guards: Vec::new() }
    }

    /// The address and the guards.
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        std::iter::once(&self.at).chain(self.guards.iter().map(|(guard, _)| guard))
    }

    pub fn linears_mut(&mut self) -> impl Iterator<Item = &mut Linear> {
        std::iter::once(&mut self.at).chain(self.guards.iter_mut().map(|(guard, _)| guard))
    }

    pub fn varies_with(&self, axis: usize) -> bool {
        self.linears().any(|linear| linear.strides[axis] != 0)
    }

    /// Joins those neighbours among some axes of a loop across which it runs evenly. It drops axes of length 1.
    pub fn runs(&self, dims: &[usize], axes: impl IntoIterator<Item = usize>) -> Vec<JoinedAxes> {
        let mut runs: Vec<JoinedAxes> = Vec::new();
        for axis in axes.into_iter().filter(|&axis| dims[axis] != 1) {
            let len = dims[axis];
            let outer = runs.pop_if(|outer| {
                self.linears().all(|l| l.strides[outer.axis] == l.strides[axis] * len as isize)
            });
            runs.push(JoinedAxes { len: len * outer.map_or(1, |outer| outer.len), axis });
        }
        runs
    }

    /// Whether the address is the loop's own row-major counter.
    pub fn is_in_order(&self, dims: &[usize]) -> bool {
        self.guards.is_empty() && self.at.offset == 0 && self.at.strides == contiguous_strides(dims)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Fold {
    Sum,
    Max,
    /// Joins each step's first read into one element of the result: that at the third read's address, and as
    /// many strides further as the second read says. All of the loop's axes count as folded.
    Scatter {
        stride: usize,
        /// Whether it keeps the largest value, or −∞. Otherwise it adds values, which must lie within ±1:
        /// a GPU adds them in fixed point, where the order does not matter.
        max: bool,
    },
}

impl Fold {
    fn keeps_largest(self) -> bool {
        matches!(self, Self::Max | Self::Scatter { max: true, .. })
    }

    /// The result of no terms.
    pub fn identity(self) -> f64 {
        if self.keeps_largest() { f64::NEG_INFINITY } else { 0.0 }
    }

    /// One step. A NaN on either side stays.
    #[inline(always)]
    pub fn join<T: Real>(self, a: T, b: T) -> T {
        match self.keeps_largest() {
            true if (b > a) | b.is_nan() => b,
            true => a,
            false => a + b,
        }
    }
}

/// `out[kept axes] = fold over the other axes of formula(reads)`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Instr {
    pub out: TensorId,
    /// The loop's axes, for one row.
    pub dims: Vec<usize>,
    /// How many leading axes index the result, in row-major order.
    pub kept: usize,
    /// The axis that grows with the number of rows: the first kept one or the first folded one.
    pub rows_axis: Option<usize>,
    pub fold: Fold,
    pub formula: Formula,
    pub reads: Vec<Read>,
}

impl Instr {
    /// A formula at each step of a loop, whose first axis has the rows if `batched`.
    pub fn map(out: TensorId, dims: Vec<usize>, batched: bool, formula: Formula, reads: Vec<Read>) -> Self {
        Self { out, kept: dims.len(), dims, rows_axis: batched.then_some(0), fold: Fold::Sum, formula, reads }
    }

    pub fn copy(out: TensorId, size: Size, from: TensorId) -> Self {
        Self::map(
            out,
            vec![size.len],
            size.batched,
            Formula::identity(),
            vec![Read::plain(Some(from), vec![1])],
        )
    }

    /// Where each step's result goes.
    pub fn result(&self) -> Read {
        let mut strides = contiguous_strides(&self.dims[..self.kept]);
        strides.resize(self.dims.len(), 0);
        Read::plain(None, strides)
    }

    /// Whether `read` is the table of a look-up.
    pub fn looks_up(&self, read: &Read) -> bool {
        let steps = &self.formula.steps;
        let is_it =
            |table: usize| matches!(steps[table], Step::Operand(number) if self.reads[number] == *read);
        steps
            .iter()
            .any(|step| matches!(*step, Step::Apply(Primitive::Lookup(_), [table, ..]) if is_it(table)))
    }

    pub fn dims_for(&self, rows: usize) -> Vec<usize> {
        let mut dims = self.dims.clone();
        if let Some(axis) = self.rows_axis {
            dims[axis] *= rows;
        }
        dims
    }

    pub fn folds(&self) -> bool {
        self.kept < self.dims.len()
    }

    /// The number of steps along some axes together.
    pub fn extent(&self, axes: impl IntoIterator<Item = usize>) -> Size {
        axes.into_iter().fold(Size::fixed(1), |size, axis| Size {
            len: size.len * self.dims[axis],
            batched: size.batched || self.rows_axis == Some(axis),
        })
    }

    pub fn tensors_read(&self) -> impl Iterator<Item = TensorId> {
        self.reads.iter().filter_map(|read| read.tensor)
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

/// Phases that run several times over, by themselves or at the caller's word.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cycle {
    pub phases: Range<usize>,
    pub times: usize,
}

impl Cycle {
    /// The order in which some phases run. They include all of the cycle, or none.
    pub fn order(&self, phases: Range<usize>) -> impl Iterator<Item = usize> + use<> {
        let Self { phases: own, times } = self.clone();
        phases.flat_map(move |phase| {
            let again = if phase + 1 == own.end { times - 1 } else { 0 };
            std::iter::once(phase).chain(std::iter::repeat_n(own.clone(), again).flatten())
        })
    }

    pub fn times_of(&self, phase: usize) -> usize {
        if self.phases.contains(&phase) { self.times } else { 1 }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Program {
    pub slots: Vec<Size>,
    /// The slots that outlive the program, with their names in a store. Programs that are bound to one
    /// store see the same values under the same name.
    pub shared: BTreeMap<SlotId, String>,
    /// What the slots hold at first. The rest of them is zero.
    pub contents: Vec<(Location, Array)>,
    pub tensors: Vec<Tensor>,
    pub phases: Vec<Vec<Instr>>,
    pub cycle: Cycle,
    pub kinks: Vec<Kink>,
}

impl Program {
    pub fn add_slot(&mut self, size: Size) -> SlotId {
        self.slots.push(size);
        self.slots.len() - 1
    }

    pub fn add_shared_slot(&mut self, name: String, len: usize) -> SlotId {
        let slot = self.add_slot(Size::fixed(len));
        self.shared.insert(slot, name);
        slot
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
        for instr in self.phases.iter().flatten().rev() {
            if needed[instr.out] {
                instr.tensors_read().for_each(|tensor| needed[tensor] = true);
            }
        }
        self.phases.iter_mut().for_each(|phase| phase.retain(|instr| needed[instr.out]));
        self.kinks.retain(|kink| needed[kink.choice]);
        self
    }

    /// The multiplications and additions of one phase's matrix products.
    pub fn flops(&self, phase: usize, rows: usize) -> f64 {
        let products = self.phases[phase].iter().filter(|instr| Contraction::of(instr).is_some());
        self.cycle.times_of(phase) as f64
            * products
                .map(|instr| 2.0 * instr.dims_for(rows).iter().map(|&len| len as f64).product::<f64>())
                .sum::<f64>()
    }
}

impl fmt::Display for Instr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axis = |axis: usize| match (self.rows_axis == Some(axis), self.dims[axis]) {
            (true, 1) => "rows".to_owned(),
            (true, len) => format!("{len}·rows"),
            (false, len) => len.to_string(),
        };
        let axes = |range: Range<usize>| range.map(axis).collect::<Vec<_>>().join(" × ");
        write!(f, "[{}]", axes(0..self.kept))?;
        if self.folds() {
            write!(f, " over {}", axes(self.kept..self.dims.len()))?;
        }
        Ok(())
    }
}
