//! The benchmark workloads.

use super::recipe::{mlp, residual_blocks};
use crate::base::Result;
use crate::model::Model;
use crate::model::builder::{Builder, Value};

/// A model with the batch size that it is timed at.
#[derive(Debug)]
pub(crate) struct Workload {
    pub name: &'static str,
    pub batch: usize,
    inputs: usize,
    layers: fn(&mut Builder, Value) -> Value,
}

pub(crate) static WORKLOADS: [Workload; 4] = [
    Workload { name: "tiny", batch: 16_384, inputs: 32, layers: |b, x| mlp(b, x, &[64; 3], 3) },
    Workload { name: "mnist", batch: 128, inputs: 784, layers: |b, x| mlp(b, x, &[256, 128], 10) },
    Workload { name: "wide", batch: 512, inputs: 1024, layers: |b, x| mlp(b, x, &[1024; 3], 1024) },
    Workload { name: "deep", batch: 64, inputs: 64, layers: |b, x| residual_blocks(b, x, 128) },
];

impl Workload {
    pub(crate) fn build(&self, seed: u64) -> Result<Model> {
        let mut b = Builder::new(seed);
        let x = b.input("input", &[self.inputs]);
        let y = (self.layers)(&mut b, x);
        b.finish(y)
    }
}
