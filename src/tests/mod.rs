//! The engine's tests. Those on the GPU need an adapter, and fail without one.

mod aliases;
pub(crate) mod allocations;
mod app;
mod attention;
mod audit;
mod batches;
mod budget;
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
mod grids;
mod hazards;
mod indices;
mod kernels;
mod labels;
mod lengths;
mod logits;
mod mapped;
mod mirror;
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
mod stored;
mod tangents;
mod translation;
mod truncation;
mod trust;
mod values;
mod views;

use std::sync::Mutex;

use crate::backend::plan::Target;
use crate::{AdapterClass, Device, Schedule};

const CLASSES: [AdapterClass; 3] = [AdapterClass::Software, AdapterClass::Integrated, AdapterClass::Discrete];
const SCHEDULES: [Schedule; 2] = [Schedule::Neumann, Schedule::Substitution];

/// Devices that no test is using.
static IDLE: Mutex<Vec<&'static Device>> = Mutex::new(Vec::new());

struct Lease(&'static Device);

impl Drop for Lease {
    fn drop(&mut self) {
        IDLE.lock().unwrap().push(self.0);
    }
}

/// Tests that run side by side get different ones, since a device of lavapipe compiles on one core.
pub(crate) fn gpu() -> &'static Device {
    thread_local! {
        static LEASE: Lease = {
            let idle = IDLE.lock().unwrap().pop();
            Lease(idle.unwrap_or_else(|| Box::leak(Box::new(Device::gpu().expect("the tests need a wgpu adapter")))))
        };
    }
    LEASE.with(|lease| lease.0)
}

/// A GPU whose compiler changes each kernel so.
fn gpu_rewriting(rewrite: fn(&str) -> String) -> Device {
    let mut device = gpu().clone();
    let own = device.gpu.as_mut().unwrap();
    own.injected.rewrite = Some(rewrite);
    own.pipelines = Default::default();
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
