//! Addresses as WGSL, and whether four neighbouring steps of a loop can share one load.

use crate::program::{Instr, Linear, Read};

/// Some axes of a loop, and the WGSL expression that counts along them in row-major order.
#[derive(Clone, Copy)]
pub(super) struct LoopCounter<'a> {
    pub axes: &'a [usize],
    pub value: &'a str,
}

/// How a read moves over four steps of a counter, from a multiple of four.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::backend::plan) enum Stride {
    /// All four read one element.
    Same,
    /// They read one aligned `vec4`.
    Vector,
    Scattered,
}

/// (length, stride) for each of `axes`, with those that run evenly into each other joined.
pub(in crate::backend::plan) fn runs(
    strides: &[isize],
    dims: &[usize],
    axes: &[usize],
) -> Vec<(usize, isize)> {
    let mut runs: Vec<(usize, isize)> = Vec::new();
    for &axis in axes {
        let (len, stride) = (dims[axis], strides[axis]);
        let outer = runs.pop_if(|outer| outer.1 == stride * len as isize);
        runs.push((outer.map_or(len, |outer| outer.0 * len), stride));
    }
    runs
}

/// Whether a product's operand loads a quad at a time along some axes. If they are one axis, its length may be
/// awkward: the rows of the operand then have room for their last quad, whose surplus is not used.
pub(in crate::backend::plan) fn loads_quads(read: &Read, instr: &Instr, axes: &[usize]) -> bool {
    let mut dims = instr.dims.clone();
    if let &[axis] = axes
        && instr.rows_axis != Some(axis)
    {
        dims[axis] = dims[axis].next_multiple_of(4);
    }
    stride(read, &dims, axes) == Stride::Vector
}

pub(in crate::backend::plan) fn stride(read: &Read, dims: &[usize], axes: &[usize]) -> Stride {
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

/// `linear` as a `u32`. Negative values wrap, so that one comparison tests both of a guard's ends.
pub(super) fn expression(linear: &Linear, dims: &[usize], counters: &[LoopCounter]) -> String {
    let mut terms = Vec::new();
    for counter in counters {
        let runs = runs(&linear.strides, dims, counter.axes);
        for (place, &(len, stride)) in runs.iter().enumerate().filter(|(_, run)| run.1 != 0) {
            let mut term = counter.value.to_owned();
            let inner: usize = runs[place + 1..].iter().map(|run| run.0).product();
            if inner > 1 {
                term += &format!(" / {inner}u");
            }
            // The outermost axis needs no remainder, and it is the one that the rows lengthen.
            if place > 0 {
                term = remainder(&term, len);
            }
            if stride != 1 {
                term += &format!(" * {}u", stride as u32);
            }
            terms.push(term);
        }
    }
    if linear.offset != 0 || terms.is_empty() {
        terms.push(format!("{}u", linear.offset as u32));
    }
    terms.join(" + ")
}

/// FXC loses the top bit of `x % 8u * 16u` where it knows that the lower bits are set, as in the last lane of a quad.
/// It does so for each power of two from 4, and gets the same number right as a difference.
fn remainder(value: &str, len: usize) -> String {
    match len > 2 && len.is_power_of_two() {
        true => format!("({value} - {value} / {len}u * {len}u)"),
        false => format!("{value} % {len}u"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transposed_address_avoids_the_remainder_that_fxc_gets_wrong() {
        let linear = Linear { strides: vec![48, 1, 6], offset: 0 };
        let address = expression(&linear, &[2, 6, 8], &[LoopCounter { axes: &[0, 1, 2], value: "i" }]);
        assert_eq!(address, "i / 48u * 48u + i / 8u % 6u + (i - i / 8u * 8u) * 6u");
    }
}
