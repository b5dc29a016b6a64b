//! Runs a program: on the CPU as it is, or on a GPU as a plan of kernels. Nothing here knows a graph.

pub(crate) mod cpu;
pub(crate) mod device;
pub(crate) mod executable;
pub(crate) mod gpu;
mod names;
pub(crate) mod plan;
pub(crate) mod sizing;
pub(crate) mod store;
