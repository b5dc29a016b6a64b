//! From gradients to new weights. The optimizers are instructions too, so they run on either device with nothing
//! read back.

pub(crate) mod buckets;
pub(crate) mod decision;
mod descent;
pub(crate) mod running;
pub(crate) mod settings;
pub(crate) mod sparse;
pub(crate) mod update;
