//! Encodings, which let a small network learn fine detail from a point's coordinates.

use std::f32::consts::PI;

use super::{Attribute, Builder, Value};
use crate::base::{Array, Error};
use crate::graph::grid;
use crate::model::initial::uniform;
use crate::model::onnx::operators::own;

/// The settings of a multiresolution hash grid (Müller et al. 2022). Start from [`HashGrid::new`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HashGrid {
    /// The number of grids; 16 by default. Their resolutions grow by a constant factor.
    pub levels: usize,
    /// Cells along each axis of the first grid; 16 by default.
    pub coarsest: usize,
    /// Cells along each axis of the last grid.
    pub finest: usize,
    /// Values in an entry; 2 by default.
    pub features: usize,
    /// The most entries of a level, a power of two; 2¹⁵ by default. A finer level hashes its vertices.
    pub table_size: usize,
}

impl HashGrid {
    /// The default grid, up to this resolution.
    pub fn new(finest: usize) -> Self {
        Self { levels: 16, coarsest: finest.min(16), finest, features: 2, table_size: 1 << 15 }
    }

    fn resolutions(&self) -> Vec<usize> {
        let growth = (self.finest as f64 / self.coarsest as f64).ln() / (self.levels.max(2) - 1) as f64;
        let resolution =
            |level: usize| (self.coarsest as f64 * (growth * level as f64).exp()).round() as usize;
        (0..self.levels).map(resolution).collect()
    }
}

impl Builder {
    /// Looks up points of 2 or 3 coordinates from 0 to 1; others are moved onto that range. Each level
    /// interpolates its entries linearly, and the result has `levels × features` values. The entries
    /// are the parameter `name.table`, and start uniform within ±10⁻⁴.
    pub fn hash_grid(&mut self, name: &str, x: Value, settings: &HashGrid) -> Value {
        let laid_out = match settings.levels {
            0..=grid::MOST_LEVELS => {
                grid::layout(self.width(x), &settings.resolutions(), settings.table_size)
            }
            levels => Err(format!("a hash grid has 1 to {} levels, not {levels}", grid::MOST_LEVELS)),
        };
        let entries = match laid_out {
            Ok((_, entries)) => entries,
            Err(why) => return self.define(name, |_| Err(Error::Model(format!("\"{name}\": {why}")))),
        };
        let draw = |random: &mut fastrand::Rng, count| uniform(random, count, 1e-4);
        let table = self.layer_parameter(&format!("{name}.table"), &[entries, settings.features], draw);
        let resolutions = settings.resolutions().into_iter().map(|cells| cells as i64).collect();
        let attributes = vec![
            Attribute::Ints(resolutions).named("resolutions"),
            Attribute::Int(settings.table_size as i64).named("table_size"),
        ];
        self.node_in(own::DOMAIN, name, "HashGrid", &[x, table], attributes)
    }

    /// For each value x on the last axis, sin(2ᵏπx) for k from 0 to `octaves` − 1, and then the
    /// cosines. That axis becomes 2 × `octaves` times as long. At most 24 octaves fit `f32`.
    pub fn frequencies(&mut self, x: Value, octaves: usize) -> Value {
        if !(1..=24).contains(&octaves) {
            let why = format!("a frequency encoding has 1 to 24 octaves, not {octaves}");
            return self.define("frequencies", |_| Err(Error::Model(why)));
        }
        let mut shape = vec![0; self.shape(x).len().max(1) - 1];
        shape.push((2 * octaves * self.width(x)) as i64);
        let last = self.integers(&[-1]);
        let column = self.op("Unsqueeze", &[x, last], &[]);
        let rates = self.constant(Array::from_fn([octaves], |octave| PI * (1 << octave) as f32));
        let angles = self.mul(column, rates);
        let waves = ["Sin", "Cos"].map(|wave| self.op(wave, &[angles], &[]));
        let waves = self.concat(&waves, -1);
        self.reshape(waves, &shape)
    }
}
