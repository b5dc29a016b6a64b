//! The engine's tests. Those on the GPU need an adapter, and fail without one.

mod aliases;
pub(crate) mod allocations;
mod app;
mod audit;
mod batches;
mod case;
mod chains;
mod check;
mod cpu;
mod cut;
mod dense_operator;
mod depth;
mod encodings;
mod export;
mod faults;
mod floors;
mod frames;
mod function_values;
mod functions;
mod hazards;
mod indices;
mod kernels;
mod labels;
mod logits;
mod net;
mod operations;
mod ports;
mod precision;
mod random_graphs;
mod recorded_settings;
mod recording;
mod sparse;
mod speed;
mod store;
mod tangents;
mod translation;
mod truncation;
mod trust;
mod values;

use std::sync::LazyLock;

use crate::backend::plan::Target;
use crate::{AdapterClass, Device, Schedule};

const CLASSES: [AdapterClass; 3] = [AdapterClass::Software, AdapterClass::Integrated, AdapterClass::Discrete];
const SCHEDULES: [Schedule; 2] = [Schedule::Neumann, Schedule::Substitution];

pub(crate) fn gpu() -> &'static Device {
    static GPU: LazyLock<Device> = LazyLock::new(|| Device::gpu().expect("the tests need a wgpu adapter"));
    &GPU
}

/// A GPU whose compiler changes each kernel so.
fn gpu_rewriting(rewrite: fn(&str) -> String) -> Device {
    let mut device = gpu().clone();
    let own = device.gpu.as_mut().unwrap();
    own.injected.rewrite = Some(rewrite);
    own.verdicts = Default::default();
    device
}

/// The GPU's own limits and features, with kernels shaped for `class`.
fn target(class: AdapterClass) -> Target {
    Target { class, ..gpu().gpu.as_ref().unwrap().target() }
}

pub(crate) fn devices() -> [Device; 2] {
    [Device::cpu(), gpu().clone()]
}
