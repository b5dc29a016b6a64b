//! The public types that run. Each writes a program, binds it to a store of weights, and gives the [`runner`] jobs.

mod adapting;
pub(crate) mod audit;
#[cfg(feature = "cache")]
mod cache;
pub(crate) mod check;
pub(crate) mod export;
mod guards;
mod inference;
pub(crate) mod inspection;
pub(crate) mod key;
pub(crate) mod keywords;
pub(crate) mod options;
mod overflow;
pub(crate) mod predictor;
mod products;
pub(crate) mod profile;
pub(crate) mod recorder;
pub(crate) mod runner;
pub(crate) mod solver;
pub(crate) mod statistics;
pub(crate) mod step;
mod storage;
pub(crate) mod tape;
pub(crate) mod team;
pub(crate) mod train;
pub(crate) mod tuning;
pub(crate) mod variants;
