//! Frees products that could run side by side from waiting for each other.
//!
//! The gradient at a norm's output is often the sum of several layers' Wᵀ, such as those of queries, keys and values.
//! Fusion leaves that sum to the last product, which then needs the others' results. Here the norm's kernel takes it.

use super::fuse::Room;
use super::kernel::Draft;
use super::lines::led_by;
use super::target::Target;
use crate::program::{Contraction, TensorId};

/// `readers` counts the reads of each tensor from memory, and is kept up to date.
pub(super) fn free(drafts: &mut [Draft], room: Room, readers: &mut [usize], target: &Target) {
    for norm in 0..drafts.len() {
        let Some(last) = waiting_product(&drafts[..=norm], room) else { continue };
        let (head, rest) = drafts[last].instrs.split_at(1);
        let stored = drafts[last].stored.iter().copied().filter(|&out| out != head[0].out).collect();
        let sum = Draft { instrs: rest.to_vec(), stored, ..Draft::default() };
        let Some(both) = led_by(&sum, &drafts[norm], room, target) else { continue };
        let product = Draft { instrs: head.to_vec(), stored: vec![head[0].out], ..Draft::default() };
        for (place, new) in [(last, product), (norm, both)] {
            drafts[place].loads().for_each(|tensor| readers[tensor] -= 1);
            new.loads().for_each(|tensor| readers[tensor] += 1);
            drafts[place] = new;
        }
        // The parameters' gradients that lay between the two may read the sum.
        drafts[last + 1..=norm].rotate_right(1);
    }
}

/// The product that leads to the last of these kernels, if only its finishing touches wait for another product.
fn waiting_product(drafts: &[Draft], room: Room) -> Option<usize> {
    let (norm, before) = drafts.split_last().filter(|(norm, _)| !norm.passes.is_empty())?;
    let last =
        before.iter().rposition(|draft| draft.stored.iter().any(|&out| room.tensors[out].size.batched))?;
    let latest = |reads: Vec<TensorId>, among: usize| {
        before[..among].iter().rposition(|draft| draft.stored.iter().any(|out| reads.contains(out)))
    };
    let multiplies = |draft: &Draft| Contraction::of(&draft.instrs[0]).is_some() && draft.side_sums.is_none();
    let sibling = latest(before[last].loads().collect(), last)?;
    let operands_ready = latest(before[last].instrs[0].tensors_read().collect(), last);
    let is_next = latest(norm.loads().collect(), before.len()) == Some(last);
    (is_next && multiplies(&before[last]) && multiplies(&before[sibling]) && operands_ready < Some(sibling))
        .then_some(last)
}
