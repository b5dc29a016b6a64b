//! Runs a program: on the CPU, on a GPU as a plan of kernels, or plainly as a reference.

pub(crate) mod budget;
pub(crate) mod cpu;
pub(crate) mod device;
pub(crate) mod executable;
pub(crate) mod gpu;
pub(crate) mod held;
mod memory;
mod names;
mod padding;
mod pitch;
pub(crate) mod plan;
pub(crate) mod probes;
pub(crate) mod reference;
pub(crate) mod selection;
pub(crate) mod sizing;
mod spans;
pub(crate) mod store;
mod trust;
