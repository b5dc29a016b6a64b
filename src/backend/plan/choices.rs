//! What tuning has found, under keys that the planner can form again. Every choice gives a right
//! result, and one that does not exist is ignored.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};

use super::method::product_sizes;
use super::target::Target;
use crate::program::Instr;

/// For a product, its number in [`super::tiles::product_candidates`], and one in
/// [`super::tiles::SPLIT_FACTORS`]. For chaining, 0 or 1.
pub(crate) type Choices = BTreeMap<String, usize>;

/// Products of equal sizes whose operands lie alike share a key.
pub(super) fn product_key(head: &Instr, instances: usize, target: &Target) -> Option<String> {
    let [g, m, n, k] = product_sizes(head, target.capacity)?;
    let mut layout = fnv::FnvHasher::default();
    head.reads.iter().flat_map(|read| read.linears()).for_each(|linear| linear.strides.hash(&mut layout));
    (target.eight_lanes, &head.dims).hash(&mut layout);
    Some(format!("{} {}×{m}×{n}×{k} {:08x}", target.class, g * instances, layout.finish() as u32))
}

pub(crate) fn splitting_key(product_key: &str) -> String {
    format!("{product_key} chunks")
}

pub(crate) fn chaining_key(target: &Target) -> String {
    format!("{} chains up to {} rows", target.class, target.capacity.next_power_of_two())
}
