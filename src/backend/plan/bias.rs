//! Moves a bias's gradient into the product that forms its weight's, which loads the same X* anyway.

use super::fuse::Room;
use super::kernel::{Draft, SideSums};
use super::method::{product_shape, product_sizes};
use super::strides::runs;
use crate::program::formula::Step;
use crate::program::{Fold, Instr};

/// A bias's kernel comes right after its weight's.
pub(super) fn join(drafts: Vec<Draft>, room: Room, capacity: usize) -> Vec<Draft> {
    let mut joined: Vec<Draft> = Vec::new();
    for draft in drafts {
        if let (Some(last), [sum]) = (joined.last_mut(), &draft.instrs[..])
            && last.side_sums.is_none()
            && !room.tensors[sum.out].size.batched
            && product_sizes(&last.instrs[0], capacity).is_some()
            && let Some(of_a) = summed_operand(&last.instrs[0], sum)
            && room.allows(last.loads().chain(last.stored.iter().copied()).chain([sum.out]), 0)
        {
            last.side_sums = Some(SideSums { out: sum.out, of_a });
            last.stored.push(sum.out);
        } else {
            joined.push(draft);
        }
    }
    joined
}

/// If `sum` adds up one operand of `product` over k: whether that is A.
fn summed_operand(product: &Instr, sum: &Instr) -> Option<bool> {
    let shape = product_shape(product).filter(|shape| shape.g.is_empty())?;
    let [read] = &sum.reads[..] else { return None };
    let (kept, folded): (Vec<usize>, Vec<usize>) = (0..sum.dims.len()).partition(|&axis| axis < sum.kept);
    let same_walk = |operand: usize, side_axes: &[usize]| {
        let theirs = &product.reads[operand];
        let alike = |(ours, theirs_axes): (&[usize], &[usize])| {
            runs(&read.at.strides, &sum.dims, ours) == runs(&theirs.at.strides, &product.dims, theirs_axes)
                && sum.extent(ours.iter().copied()) == product.extent(theirs_axes.iter().copied())
        };
        (theirs.tensor, theirs.at.offset) == (read.tensor, read.at.offset)
            && theirs.guards.is_empty()
            && [(&kept[..], side_axes), (&folded, &shape.k)].into_iter().all(alike)
    };
    let plain = sum.fold == Fold::Sum && sum.formula.steps == [Step::Operand(0)] && read.guards.is_empty();
    [(true, shape.a, &shape.m), (false, shape.b, &shape.n)]
        .into_iter()
        .find_map(|(of_a, operand, side_axes)| (plain && same_walk(operand, side_axes)).then_some(of_a))
}
