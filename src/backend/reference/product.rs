//! Runs an instruction that is a matrix product.

use std::ops::Range;

use rayon::prelude::*;

use super::Real;
use super::dense::{MatrixStrides, PARALLEL_WORK, multiply};
use super::walk::PlainWalk;
use crate::base::shape::contiguous_strides;
use crate::program::{Contraction, Instr, Read};

/// Each band of a product rearranges all of B for itself, which fewer rows than this don't repay.
const LOWEST_BAND: usize = 48;
/// The sides of the blocks in which a product that is no plain matrix is copied out.
const BLOCK: usize = 256;
const BLOCK_DEPTH: usize = 1024;

/// C = A·B on all threads. Where C has enough rows, each thread takes some, and none waits for another.
fn multiply_in_bands<T: Real>(
    [m, n, k]: [usize; 3],
    c: (&mut [T], MatrixStrides),
    a: (&[T], MatrixStrides),
    b: (&[T], MatrixStrides),
) {
    let rows = m.div_ceil(rayon::current_num_threads()).next_multiple_of(16);
    if m * n * k < PARALLEL_WORK || !(LOWEST_BAND..m).contains(&rows) || c.1.strides != [n as isize, 1] {
        return multiply([m, n, k], c, a, b, false, true);
    }
    c.0[c.1.offset as usize..][..m * n].par_chunks_mut(rows * n).enumerate().for_each(|(number, band)| {
        let from = MatrixStrides { offset: a.1.offset + (number * rows) as isize * a.1.strides[0], ..a.1 };
        multiply([band.len() / n, n, k], (band, MatrixStrides::dense(n)), (a.0, from), b, false, false);
    });
}

pub(super) fn run<T: Real>(instr: &Instr, shape: &Contraction, rows: usize, sources: &[&[T]], out: &mut [T]) {
    let dims = instr.dims_for(rows);
    let extent = |axes: &[usize]| axes.iter().map(|&axis| dims[axis]).product::<usize>();
    let [g, m, n, k] = [&shape.g, &shape.m, &shape.n, &shape.k].map(|axes| extent(axes));
    if out.is_empty() || k == 0 {
        return out.fill(T::ZERO);
    }
    let result = contiguous_strides(&dims[..instr.kept]);
    // How far step number `step` along `axes` moves an address with these strides.
    let moved = |strides: &[isize], axes: &[usize], mut step: usize| {
        axes.iter().rev().fold(0, |sum, &axis| {
            let index = step % dims[axis];
            step /= dims[axis];
            sum + index as isize * strides[axis]
        })
    };
    let a = &instr.reads[shape.a];
    let b = &instr.reads[shape.b];

    if [&shape.m, &shape.n, &shape.k].iter().all(|axes| axes.len() <= 1)
        && a.guards.is_empty()
        && b.guards.is_empty()
    {
        for stack in 0..g {
            let layout = |offset: isize, strides: &[isize], axes: [&[usize]; 2]| MatrixStrides {
                offset: offset + moved(strides, &shape.g, stack),
                strides: axes.map(|axes| axes.first().map_or(1, |&axis| strides[axis])),
            };
            let c = layout(0, &result, [&shape.m, &shape.n]);
            let a = (sources[shape.a], layout(a.at.offset, &a.at.strides, [&shape.m, &shape.k]));
            let b = (sources[shape.b], layout(b.at.offset, &b.at.strides, [&shape.k, &shape.n]));
            multiply_in_bands([m, n, k], (out, c), a, b);
        }
        return;
    }

    // Otherwise, as in a convolution, blocks of both operands are copied into plain matrices.
    let panel = |read: &Read, source, side_axes: &[usize]| {
        CopiedOperand::new(source, read, &dims, [&shape.g, side_axes, &shape.k])
    };
    let a = panel(a, sources[shape.a], &shape.m);
    let b = panel(b, sources[shape.b], &shape.n);
    let blocks =
        |len: usize, side: usize| (0..len).step_by(side).map(move |start| start..len.min(start + side));
    let tiles: Vec<_> = (0..g)
        .flat_map(|stack| {
            blocks(m, BLOCK).flat_map(move |ms| blocks(n, BLOCK).map(move |ns| (stack, ms.clone(), ns)))
        })
        .collect();
    let out = std::sync::Mutex::new(out);
    tiles.par_iter().for_each_init(<[Vec<T>; 3]>::default, |[c, a_block, b_block], (stack, ms, ns)| {
        c.resize(ms.len() * ns.len(), T::ZERO);
        for ks in blocks(k, BLOCK_DEPTH) {
            let a_layout = a.copy(*stack, ms, &ks, a_block);
            let mut b_layout = b.copy(*stack, ns, &ks, b_block);
            b_layout.strides.reverse();
            let sizes = [ms.len(), ns.len(), ks.len()];
            multiply(
                sizes,
                (c, MatrixStrides::dense(ns.len())),
                (a_block, a_layout),
                (b_block, b_layout),
                ks.start > 0,
                false,
            );
        }
        let columns: Vec<isize> = ns.clone().map(|column| moved(&result, &shape.n, column)).collect();
        let mut out = out.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        for (row, values) in ms.clone().zip(c.chunks(ns.len())) {
            let start = moved(&result, &shape.g, *stack) + moved(&result, &shape.m, row);
            columns.iter().zip(values).for_each(|(column, &value)| out[(start + column) as usize] = value);
        }
    });
}

/// One operand, walked along whichever of its two sides gives the longer runs.
struct CopiedOperand<'a, T> {
    walk: PlainWalk<'a, T>,
    along_depth: bool,
    sides: [usize; 2],
}

impl<'a, T: Real> CopiedOperand<'a, T> {
    fn new(source: &'a [T], read: &Read, dims: &[usize], [g, side_axes, k]: [&[usize]; 3]) -> Self {
        let run = |axes: &[usize]| {
            let joins = |pair: &[usize]| {
                read.linears().all(|l| l.strides[pair[0]] == l.strides[pair[1]] * dims[pair[1]] as isize)
            };
            let joined = axes.windows(2).rev().take_while(|pair| joins(pair)).count();
            let len: usize = axes.iter().rev().take(joined + 1).map(|&axis| dims[axis]).product();
            (len.min(16), axes.last().is_some_and(|&axis| read.at.strides[axis] == 1))
        };
        let along_depth = run(k) > run(side_axes);
        let [major, minor] = if along_depth { [side_axes, k] } else { [k, side_axes] };
        let sides = [major, minor].map(|axes| axes.iter().map(|&axis| dims[axis]).product());
        Self { walk: PlainWalk::new(source, read, dims, &[g, major, minor].concat()), along_depth, sides }
    }

    /// Copies a block into `to`, and returns its layout as a `side` × `depth` matrix.
    fn copy(
        &self,
        stack: usize,
        side: &Range<usize>,
        depth: &Range<usize>,
        to: &mut Vec<T>,
    ) -> MatrixStrides {
        let (major, minor) = if self.along_depth { (side, depth) } else { (depth, side) };
        to.resize(major.len() * minor.len(), T::ZERO);
        for (line, values) in major.clone().zip(to.chunks_mut(minor.len())) {
            self.walk.fetch((stack * self.sides[0] + line) * self.sides[1] + minor.start, values);
        }
        let mut layout = MatrixStrides::dense(minor.len());
        if !self.along_depth {
            layout.strides.reverse();
        }
        layout
    }
}
