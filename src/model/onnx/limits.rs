//! What a file may ask of the importer. `docs/limits.md` lists these.

use std::ops::RangeInclusive;

pub(crate) use crate::base::shape::{MAX_ELEMENTS, MAX_RANK};

/// The versions of the standard operator set.
pub(crate) const OPSETS: RangeInclusive<i64> = 13..=23;
/// The most bytes of one file, and of all of a model's weights. It is protobuf's own limit.
pub(crate) const MAX_BYTES: usize = i32::MAX as usize;
/// The most nodes of a model with its functions inlined, and of the graph made from it.
pub(crate) const MAX_NODES: usize = 1_000_000;
/// The most bytes of the nodes that inlining makes, and of the names of the graph's nodes.
pub(crate) const MAX_EXPANSION_BYTES: usize = 1 << 28;
/// How deeply local functions can call each other.
pub(crate) const MAX_CALL_DEPTH: usize = 64;
/// The most elements of a constant computed at import. Larger ones are left to the device.
pub(crate) const MAX_FOLDED: usize = 1 << 16;
/// The most elements of all the constants computed at import.
pub(crate) const MAX_FOLDED_IN_ALL: usize = 1 << 24;
