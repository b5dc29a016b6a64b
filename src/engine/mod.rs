//! The public types that run: each writes a program, and binds it to a device.

pub(crate) mod audit;
#[cfg(feature = "cache")]
mod cache;
pub(crate) mod check;
mod guards;
pub(crate) mod inspection;
pub(crate) mod options;
pub(crate) mod overflow;
pub(crate) mod predictor;
mod products;
pub(crate) mod profile;
pub(crate) mod recorder;
pub(crate) mod solver;
pub(crate) mod statistics;
pub(crate) mod sums;
pub(crate) mod tape;
pub(crate) mod team;
pub(crate) mod train;
pub(crate) mod tuning;
pub(crate) mod variants;
pub(crate) mod wgsl;
