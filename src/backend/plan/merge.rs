//! Lets small kernels of one shape share a dispatch. Deep, narrow networks are bound by the count
//! of dispatches, and one layer's weight gradient alone would leave most of a GPU idle.

use std::collections::{HashMap, HashSet};

use super::bundle::MOST_WORDS;
use super::chain;
use super::fuse::MOST_TENSORS;
use super::kernel::{Draft, Kernel};
use super::target::Target;
use crate::program::{Tensor, TensorId};

/// A kernel counts as small if none of its tensors has more elements than this.
const SMALL: usize = 1 << 17;
/// Their offsets must fit in a uniform buffer.
const MOST_INSTANCES: usize = MOST_WORDS / MOST_TENSORS;

/// Groups one phase's kernels. The members of a group are equal and don't depend on each other.
pub(super) fn merge(drafts: Vec<Draft>, tensors: &[Tensor], target: &Target) -> Vec<Vec<Draft>> {
    let mut numbers: HashMap<Kernel, usize> = HashMap::new();
    let mut items = Vec::new();
    // Work that only parameters' gradients wait for moves to the end, where its like is.
    let mut urgent: HashSet<TensorId> = HashSet::new();
    for draft in drafts.into_iter().rev() {
        let (kernel, bound) = draft.kernel(tensors);
        let small = bound.iter().all(|&tensor| tensors[tensor].size.for_rows(target.capacity) <= SMALL);
        // Between the sweeps of a narrow network, it would break their chain.
        let mut sizes = bound.iter().map(|&tensor| tensors[tensor].size);
        let in_the_way = target.chains() && sizes.all(|size| !size.batched || size.len <= chain::WIDTH);
        let can_wait = (small || in_the_way)
            && draft.stored.iter().all(|out| !tensors[*out].size.batched && !urgent.contains(out));
        if !can_wait {
            urgent.extend(&bound);
        }
        let count = numbers.len();
        let shape = small.then(|| *numbers.entry(kernel).or_insert(count));
        items.push((can_wait, shape, bound, draft));
    }
    items.reverse();
    items.sort_by_key(|item| item.0);

    let mut groups: Vec<Vec<Draft>> = Vec::new();
    let mut latest: HashMap<usize, usize> = HashMap::new();
    let mut written_by: HashMap<TensorId, usize> = HashMap::new();
    for (_, shape, bound, draft) in items {
        let ready_after = bound.iter().filter_map(|tensor| written_by.get(tensor).copied()).max();
        let open = shape.and_then(|shape| latest.get(&shape).copied());
        let open = open.filter(|&group| ready_after < Some(group) && groups[group].len() < MOST_INSTANCES);
        let group = open.unwrap_or_else(|| {
            groups.push(Vec::new());
            groups.len() - 1
        });
        latest.extend(shape.map(|shape| (shape, group)));
        written_by.extend(draft.stored.iter().map(|&tensor| (tensor, group)));
        groups[group].push(draft);
    }
    groups
}
