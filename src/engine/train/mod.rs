//! Training: the sweeps and an optimizer in one program, with the weights kept on the device.

pub(crate) mod checkpoint;
pub(crate) mod evaluation;
pub(crate) mod program;
pub(crate) mod scores;
mod scoring;
mod steps;
mod together;
pub(crate) mod trainer;
