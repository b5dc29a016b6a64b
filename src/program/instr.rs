//! The one form of instruction: a formula on a loop, folded along some of its axes.

use std::fmt;
use std::ops::Range;

use super::attending::Attending;
use super::formula::{Formula, Primitive, Step};
use super::real::Real;
use super::{Contraction, Read, Size, TensorId};
use crate::base::shape::contiguous_strides;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Fold {
    Sum,
    Max,
    /// Joins each step's first read into one element of the result: that at the third read's address, and as
    /// many strides further as the second read says. All of the loop's axes count as folded.
    Scatter {
        stride: usize,
        join: Join,
    },
    Attention(Attending),
}

/// What a scatter makes of the values for one element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Join {
    /// They must lie within ±1: a GPU adds them in fixed point, where the order does not matter.
    Sum,
    /// The largest, or −∞.
    Max,
    /// Any one of them. The result lies in a slot, and an element that gets none stays as it is. A step with a
    /// negative index puts nothing.
    Put,
}

impl Fold {
    fn keeps_largest(self) -> bool {
        matches!(self, Self::Max | Self::Scatter { join: Join::Max, .. })
    }

    pub fn puts(self) -> bool {
        matches!(self, Self::Scatter { join: Join::Put, .. })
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

    /// The steps of the whole loop, for estimates. A convolution's can be too many for a size of 32 bits.
    pub fn steps(&self, rows: usize) -> f64 {
        self.dims_for(rows).into_iter().map(|len| len as f64).product()
    }

    /// Its multiplications and additions, if it is a matrix product or a part of attention.
    pub fn flops(&self, rows: usize) -> f64 {
        match self.attending() {
            Some(_) => 2.0 * self.steps(rows) * self.open_share(),
            None => Contraction::of(self).map_or(0.0, |_| 2.0 * self.steps(rows)),
        }
    }

    pub fn tensors_read(&self) -> impl Iterator<Item = TensorId> {
        self.reads.iter().filter_map(|read| read.tensor)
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
