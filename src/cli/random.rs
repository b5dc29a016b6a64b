//! Made-up data, for timing any model.

use std::f32::consts::TAU;

use anyhow::{Context, Result};
use nilgrad::{Array, Model};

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
