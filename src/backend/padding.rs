//! Writes a convolution's padding out, so that its product reads the windows with no tests.

use super::cpu::LINE;
use crate::base::shape::contiguous_strides;
use crate::program::formula::Formula;
use crate::program::{Instr, Linear, Read, Size, Tensor};

/// One axis of a padded copy: `index` on the product's loop, which takes `len` values from `first` on.
struct Coordinate {
    index: Vec<isize>,
    first: isize,
    len: usize,
    /// What a step along it adds to each of the read's linears.
    steps: Vec<isize>,
}

/// Points a guarded read at a copy that has its zeros in it, and returns the instruction that makes that.
pub(super) fn write_out(
    instr: &mut Instr,
    number: usize,
    fits: impl Fn(Size) -> bool,
    tensors: &mut Vec<Tensor>,
) -> Option<Instr> {
    let read = &instr.reads[number];
    let dims = &instr.dims;
    let source = read.tensor.filter(|_| !read.guards.is_empty())?;
    let batched = tensors[source].size.batched;
    let coordinate = |index: &Vec<isize>| {
        let axes = Vec::from_iter((0..dims.len()).filter(|&axis| index[axis] != 0));
        let along = |linear: &Linear| {
            let step = linear.strides[*axes.first()?] / index[axes[0]];
            axes.iter().all(|&axis| linear.strides[axis] == step * index[axis]).then_some(step)
        };
        let (first, last) = Linear { offset: 0, strides: index.clone() }.bounds(dims);
        let steps = read.linears().map(along).collect::<Option<_>>()?;
        Some(Coordinate { index: index.clone(), first, len: (last - first) as usize + 1, steps })
    };
    // Windows and their taps meet in a guard, and become one axis. Any other axis stays as it is.
    let alone = |axis: usize| Linear::index(axis, dims.len()).strides;
    let indices = read.guards.iter().map(|(guard, _)| guard.strides.clone());
    let mut coordinates: Vec<Coordinate> = Vec::new();
    for index in indices.chain((0..dims.len()).filter(|&axis| read.varies_with(axis)).map(alone)) {
        let is_new = coordinates.iter().all(|known| known.index.iter().zip(&index).all(|(a, b)| a * b == 0));
        coordinates.extend(coordinate(&index).filter(|_| is_new));
    }
    let has_rows = |coordinate: &Coordinate| instr.rows_axis.is_some_and(|axis| coordinate.index[axis] != 0);
    coordinates
        .sort_by_key(|coordinate| std::cmp::Reverse((has_rows(coordinate), coordinate.steps[0].abs())));

    let mut from = read.clone();
    for (place, linear) in from.linears_mut().enumerate() {
        linear.offset +=
            coordinates.iter().map(|coordinate| coordinate.first * coordinate.steps[place]).sum::<isize>();
        linear.strides = coordinates.iter().map(|coordinate| coordinate.steps[place]).collect();
    }
    let mut lens = Vec::from_iter(coordinates.iter().map(|coordinate| coordinate.len));
    // Pixels that lie a power of two apart would share a few sets of the cache.
    if let [_, .., last] = &mut lens[..]
        && last.is_multiple_of(256)
    {
        from.guards.push((Linear::index(coordinates.len() - 1, coordinates.len()), *last));
        *last += LINE;
    }
    let size = Some(Size { len: lens.iter().product(), batched }).filter(|&size| fits(size))?;
    let out = tensors.len();
    tensors.push(Tensor { half: tensors[source].half, ..tensors[source].helper(size) });
    let laid = || coordinates.iter().zip(contiguous_strides(&lens));
    let at = Linear {
        offset: laid().map(|(coordinate, pitch)| -coordinate.first * pitch).sum(),
        strides: (0..dims.len())
            .map(|axis| laid().map(|(coordinate, pitch)| coordinate.index[axis] * pitch).sum())
            .collect(),
    };
    instr.reads[number] = Read { tensor: Some(out), at, guards: Vec::new() };
    Some(Instr::map(out, lens, batched, Formula::identity(), vec![from]))
}
