//! Whether four neighbouring steps of a loop can share one load.

use crate::program::{Instr, Linear, Read};

/// How a read moves over four steps of a counter, from a multiple of four.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stride {
    /// All four read one element.
    Same,
    /// They read one aligned `vec4`.
    Vector,
    Scattered,
}

/// (length, stride) for each of `axes`, with those that run evenly into each other joined.
pub(super) fn runs(strides: &[isize], dims: &[usize], axes: &[usize]) -> Vec<(usize, isize)> {
    let mut runs: Vec<(usize, isize)> = Vec::new();
    for &axis in axes {
        let len = dims[axis];
        let stride = strides[axis];
        let outer = runs.pop_if(|outer| outer.1 == stride * len as isize);
        runs.push((outer.map_or(len, |outer| outer.0 * len), stride));
    }
    runs
}

/// Whether a product's operand loads a quad at a time along some axes. If they are one axis, its length may be
/// awkward: the rows of the operand then have room for their last quad, whose surplus is not used.
pub(super) fn loads_quads(read: &Read, instr: &Instr, axes: &[usize]) -> bool {
    let mut dims = instr.dims.clone();
    if let &[axis] = axes
        && instr.rows_axis != Some(axis)
    {
        dims[axis] = dims[axis].next_multiple_of(4);
    }
    stride(read, &dims, axes) == Stride::Vector
}

pub(super) fn stride(read: &Read, dims: &[usize], axes: &[usize]) -> Stride {
    let moves_by = |linear: &Linear, step: isize| {
        runs(&linear.strides, dims, axes).last().is_some_and(|&(len, stride)| len % 4 == 0 && stride == step)
    };
    let still = |linear: &Linear| moves_by(linear, 0) || axes.iter().all(|&axis| linear.strides[axis] == 0);
    if !read.guards.iter().all(|(guard, _)| still(guard)) {
        return Stride::Scattered;
    }
    if still(&read.at) {
        return Stride::Same;
    }
    let others: Vec<usize> = (0..dims.len()).filter(|axis| !axes.contains(axis)).collect();
    let mut outer = runs(&read.at.strides, dims, axes);
    outer.pop();
    let mut steps = others.iter().map(|&axis| read.at.strides[axis]).chain(outer.iter().map(|run| run.1));
    let aligned = read.at.offset % 4 == 0 && steps.all(|step| step % 4 == 0);
    if aligned && moves_by(&read.at, 1) { Stride::Vector } else { Stride::Scattered }
}
