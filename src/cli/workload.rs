//! The benchmark workloads, and made-up data for timing any model.

use std::f32::consts::TAU;

use anyhow::{Context, Result};
use nilgrad::{Array, Builder, Model, Value};

use crate::recipe::{mlp, residual_blocks};

/// A model with the batch size that it is timed at.
#[derive(Debug)]
pub struct Workload {
    pub name: &'static str,
    pub batch: usize,
    inputs: usize,
    layers: fn(&mut Builder, Value) -> Value,
}

pub static WORKLOADS: [Workload; 4] = [
    Workload { name: "tiny", batch: 16_384, inputs: 32, layers: |b, x| mlp(b, x, &[64; 3], 3) },
    Workload { name: "mnist", batch: 128, inputs: 784, layers: |b, x| mlp(b, x, &[256, 128], 10) },
    Workload { name: "wide", batch: 512, inputs: 1024, layers: |b, x| mlp(b, x, &[1024; 3], 1024) },
    Workload { name: "deep", batch: 64, inputs: 64, layers: |b, x| residual_blocks(b, x, 128) },
];

impl Workload {
    pub fn build(&self, seed: u64) -> Result<Model> {
        let mut b = Builder::new(seed);
        let x = b.input("input", &[self.inputs]);
        let y = (self.layers)(&mut b, x);
        Ok(b.finish(y)?)
    }
}

/// An input and a target of `rows` rows for the model, from the standard normal distribution.
pub fn random_batch(model: &Model, rows: usize, seed: u64) -> Result<(Array, Array)> {
    // A stream apart from the one that drew the weights.
    let mut random = fastrand::Rng::with_seed(seed).fork();
    let mut normal = |row: &[usize]| -> Result<Array> {
        let shape = [&[rows], row].concat();
        let mut values = Vec::new();
        let count = shape.iter().try_fold(1_usize, |count, &len| count.checked_mul(len));
        let count = count
            .filter(|&count| values.try_reserve_exact(count).is_ok())
            .with_context(|| format!("not enough memory for a batch of shape {shape:?}"))?;
        // Box and Muller's transform; 1 − u keeps the logarithm finite.
        values.resize_with(count, || (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (TAU * random.f32()).cos());
        Ok(Array::new(shape, values)?)
    };
    Ok((normal(model.input_shape())?, normal(model.output_shape())?))
}
