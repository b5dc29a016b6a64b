//! How a loop addresses a tensor.

use std::ops::Range;

use super::TensorId;
use crate::base::shape::contiguous_strides;

/// offset + Σ strideₐ · indexₐ, over the axes of a loop.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Linear {
    pub offset: isize,
    pub strides: Vec<isize>,
}

impl Linear {
    /// The index along one of a loop's axes.
    pub fn index(axis: usize, axes: usize) -> Self {
        Self { offset: 0, strides: (0..axes).map(|other| isize::from(other == axis)).collect() }
    }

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
