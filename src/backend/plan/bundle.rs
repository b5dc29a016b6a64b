//! Lets kernels that don't depend on each other share a dispatch, whatever their code. A weight's gradient then
//! fills the chip beside the next Wᵀ, and the chunks of a split sum are added with no dispatch of their own.

use std::collections::HashMap;

use super::method::Method;
use super::tiles::Sharing;
use super::work::{KernelGroup, Work};
use crate::program::TensorId;

/// How many dispatches back a kernel may go. Its result then lives that much longer.
const REACH: usize = 3;
/// The code of a dispatch, which bounds the time to compile it. A plain loop counts as 1.
const MOST_CODE: usize = 32;
/// The offsets of a dispatch fit in any device's uniform buffer, and leave room for its kernels' sizes.
pub(super) const MOST_WORDS: usize = 4096 - 512;

impl KernelGroup {
    fn code(&self) -> usize {
        let own = match self.method {
            Method::Attention => 14,
            Method::Product(_) => 8,
            _ => 1,
        };
        own + self.kernel.instrs.len() / 4
    }

    fn is_like(&self, other: &Self) -> bool {
        self.method == other.method && self.kernel == other.kernel
    }

    fn fits_beside(&self, others: &[Self]) -> bool {
        let all = || others.iter().chain([self]);
        let has_room = others.iter().any(|other| other.is_like(self))
            || all().map(Self::code).sum::<usize>() <= MOST_CODE;
        // The workgroup memory of both kinds of product would be more than some devices have.
        let mut cooperative = all().filter_map(|step| match step.method {
            Method::Product(product) => Some(matches!(product.sharing, Sharing::Matrices(_))),
            Method::Attention => Some(false),
            _ => None,
        });
        let is_one_kind = cooperative.next().is_none_or(|first| cooperative.all(|other| other == first));
        has_room
            && is_one_kind
            && all().flat_map(|step| &step.instances).map(Vec::len).sum::<usize>() <= MOST_WORDS
    }
}

pub(super) fn bundle(works: Vec<Work>) -> Vec<Work> {
    let mut bundles: Vec<Work> = Vec::new();
    let mut written_by: HashMap<TensorId, usize> = HashMap::new();
    for work in works {
        let uses = work.uses();
        let ready = uses.iter().filter_map(|(tensor, _)| Some(written_by.get(tensor)? + 1)).max();
        let mut within_reach = ready.unwrap_or(0).max(bundles.len().saturating_sub(REACH))..bundles.len();
        let place = within_reach.find(|&place| match (&work, &bundles[place]) {
            (Work::Kernels(new_steps), Work::Kernels(others)) => new_steps[0].fits_beside(others),
            _ => false,
        });
        let writes = uses.into_iter().filter(|&(_, stored)| stored);
        written_by.extend(writes.map(|(tensor, _)| (tensor, place.unwrap_or(bundles.len()))));
        match (work, place.map(|place| &mut bundles[place])) {
            (Work::Kernels(new_steps), Some(Work::Kernels(others))) => {
                for step in new_steps {
                    match others.iter_mut().find(|other| other.is_like(&step)) {
                        Some(like) => like.instances.extend(step.instances),
                        None => others.push(step),
                    }
                }
            }
            (work, _) => bundles.push(work),
        }
    }
    bundles
}
