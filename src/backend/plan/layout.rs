//! Copies a product's operand into a layout that loads four elements at a time, where many results repay the
//! copy: a convolution's filters, matrices whose rows have an awkward length, and on a software adapter encoded weights.
//! On a GPU, an image whose windows must be gathered one value at a time gets its padding written out.

use super::chain;
use super::method::{product_shape, product_sizes};
use super::strides::loads_quads;
use super::target::{AdapterClass, Target};
use crate::backend::padding;
use crate::base::Encoding;
use crate::base::shape::contiguous_strides;
use crate::program::formula::Formula;
use crate::program::{Instr, Linear, Program, Read, Size, Tensor};

/// The results that each element of an operand must serve. A weight's copy rides along with other work.
const REUSE_OF_WEIGHTS: usize = 128;
const REUSE_OF_ROWS: usize = 384;
/// A software adapter shares no decoded tile between threads, so each would decode again for its own few rows.
const REUSE_OF_DECODED: usize = 48;

pub(super) fn add_copies(program: &mut Program, target: &Target) {
    let Target { capacity, binding_limit, .. } = *target;
    for phase in &mut program.phases {
        let mut instrs = Vec::new();
        for mut instr in std::mem::take(phase) {
            // A copy would break a chain, which fetches a weight only once for all its rows.
            let is_chained = target.chains() && chain::narrow_width(&instr, &program.tensors).is_some();
            if !is_chained
                && let (Some(shape), Some([_, m, n, _])) =
                    (product_shape(&instr), product_sizes(&instr, capacity))
            {
                for (read, side_axes, reuse) in [(shape.a, &shape.m, n), (shape.b, &shape.n, m)] {
                    let sides = [&shape.g[..], &shape.k, side_axes];
                    let fits = |size: Size| size.for_rows(capacity) <= binding_limit;
                    let pays = pays(&instr, read, sides, reuse, target, &program.tensors);
                    if pays {
                        instrs.extend(copy(&mut instr, read, sides, fits, &mut program.tensors));
                    }
                    if target.class != AdapterClass::Software && gathers_padded_windows(&instr, read, sides) {
                        instrs.extend(padding::write_out(&mut instr, read, fits, &mut program.tensors));
                    }
                }
            }
            instrs.push(instr);
        }
        *phase = instrs;
    }
}

/// Whether a read takes a load for each value.
fn gathers(instr: &Instr, read: &Read, [_, k, side_axes]: [&[usize]; 3]) -> bool {
    [side_axes, k].iter().all(|axes| !loads_quads(read, instr, axes))
}

/// Whether it also tests each for padding. A guard on a single axis is only the end of a line.
fn gathers_padded_windows(instr: &Instr, number: usize, sides: [&[usize]; 3]) -> bool {
    let read = &instr.reads[number];
    let slides = |guard: &Linear| guard.strides.iter().filter(|&&stride| stride != 0).count() > 1;
    gathers(instr, read, sides) && read.guards.iter().any(|(guard, _)| slides(guard))
}

fn pays(
    instr: &Instr,
    number: usize,
    sides: [&[usize]; 3],
    reuse: usize,
    target: &Target,
    tensors: &[Tensor],
) -> bool {
    let read = &instr.reads[number];
    let Some(source) = read.tensor.map(|tensor| &tensors[tensor]) else { return false };
    let is_slow = gathers(instr, read, sides);
    let decodes_often = source.encoding != Encoding::F32 && target.class == AdapterClass::Software;
    is_slow && reuse >= if source.size.batched { REUSE_OF_ROWS } else { REUSE_OF_WEIGHTS }
        || decodes_often && reuse >= REUSE_OF_DECODED
}

/// Points a read at a dense matrix with rows of whole quads, and returns the instruction that makes that.
fn copy(
    instr: &mut Instr,
    number: usize,
    [g, k, side_axes]: [&[usize]; 3],
    fits: impl Fn(Size) -> bool,
    tensors: &mut Vec<Tensor>,
) -> Option<Instr> {
    let read = &instr.reads[number];
    let source = &tensors[read.tensor?];
    let batched = source.size.batched;
    let runs_along_k = matches!(*k, [axis] if read.at.strides[axis] == 1 && instr.rows_axis != Some(axis));
    let inner = if runs_along_k || instr.extent(side_axes.iter().copied()).batched { k } else { side_axes };
    let outer = if inner == k { side_axes } else { k };
    let axes = Vec::from_iter([g, outer, inner].concat().into_iter().filter(|&axis| read.varies_with(axis)));
    let mut dims = Vec::from_iter(axes.iter().map(|&axis| instr.dims[axis]));
    let mut from = read.clone();
    from.linears_mut()
        .for_each(|linear| linear.strides = axes.iter().map(|&axis| linear.strides[axis]).collect());
    if !instr.extent(inner.iter().copied()).len.is_multiple_of(4) {
        let last = dims.last_mut().filter(|_| inner.len() == 1 && axes.last() == inner.last())?;
        from.guards.push((Linear::index(axes.len() - 1, axes.len()), *last));
        *last = last.next_multiple_of(4);
    }
    // Windows that overlap would be unfolded.
    let size = Size { len: dims.iter().product(), batched };
    if size.len > 2 * source.size.len || !fits(size) || batched && axes.first().copied() != instr.rows_axis {
        return None;
    }
    let mut strides = vec![0; instr.dims.len()];
    axes.iter().zip(contiguous_strides(&dims)).for_each(|(&axis, stride)| strides[axis] = stride);
    tensors.push(Tensor {
        half: instr.tensors_read().any(|tensor| tensors[tensor].half),
        ..source.helper(size)
    });
    instr.reads[number] = Read::plain(Some(tensors.len() - 1), strides);
    Some(Instr::map(tensors.len() - 1, dims, batched, Formula::identity(), vec![from]))
}
