//! Encodings, which let a small network learn fine detail from a point's coordinates.

use std::f32::consts::PI;
use std::ops::Range;

use super::{Attribute, Builder, Value};
use crate::base::{Array, Error};
use crate::graph::grid::{self, Interpolation, Lattice};
use crate::model::initial::uniform;

/// A higher octave would need more digits than `f32` has.
const MOST_OCTAVES: usize = 24;
const MOST_BINS: usize = 1024;

/// The settings of a multiresolution hash grid (Müller et al. 2022). Start from [`HashGrid::new`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HashGrid {
    /// The number of grids; 16 by default. Their resolutions grow by a constant factor.
    pub levels: usize,
    /// Cells along each axis of the first grid; 16 by default.
    pub coarsest: usize,
    /// Cells along each axis of the last grid, or of the only one.
    pub finest: usize,
    /// Values in an entry; 2 by default.
    pub features: usize,
    /// The most entries of a level, a power of two; 2¹⁵ by default. A finer level is as `kind` says.
    pub table_size: usize,
    /// `Hashed` by default.
    pub kind: GridKind,
    /// `Linear` by default.
    pub interpolation: Interpolation,
}

/// What a level of a [`HashGrid`] does when it has more vertices than its table has entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GridKind {
    /// It hashes them.
    #[default]
    Hashed,
    /// It has an entry for each all the same. `table_size` plays no part.
    Dense,
    /// It repeats the largest square or cube of vertices that fits the table.
    Tiled,
}

impl HashGrid {
    /// The default grid, up to this resolution.
    pub fn new(finest: usize) -> Self {
        let (kind, interpolation) = Default::default();
        Self {
            levels: 16,
            coarsest: finest.min(16),
            finest,
            features: 2,
            table_size: 1 << 15,
            kind,
            interpolation,
        }
    }

    fn lattice(&self, dims: usize) -> Lattice {
        let table_size = if self.kind == GridKind::Dense { grid::MOST_ENTRIES } else { self.table_size };
        // The half keeps an exact root from being rounded down.
        let side = (table_size as f64 + 0.5).powf(1.0 / dims as f64) as usize;
        Lattice {
            table_size,
            tile: (self.kind == GridKind::Tiled).then_some(side),
            interpolation: self.interpolation,
        }
    }

    fn resolutions(&self) -> Vec<usize> {
        if self.levels < 2 {
            return vec![self.finest; self.levels];
        }
        let growth = (self.finest as f64 / self.coarsest as f64).ln() / (self.levels - 1) as f64;
        let resolution =
            |level: usize| (self.coarsest as f64 * (growth * level as f64).exp()).round() as usize;
        (0..self.levels).map(resolution).collect()
    }
}

impl Builder {
    /// Looks up points of 1 to 4 coordinates from 0 to 1; others are moved onto that range. Each level
    /// interpolates its entries, and the result has `levels × features` values. The entries
    /// are the parameter `name.table`, and start uniform within ±10⁻⁴.
    pub fn hash_grid(&mut self, name: &str, x: Value, settings: &HashGrid) -> Value {
        let dims = self.width(x);
        let lattice = settings.lattice(self.width(x));
        let laid_out = match settings.levels {
            _ if settings.kind == GridKind::Dense
                && settings.finest.saturating_add(1).saturating_pow(dims as u32) > lattice.table_size =>
            {
                Err(format!(
                    "a dense grid of resolution {} has more than {} entries",
                    settings.finest, lattice.table_size
                ))
            }
            0..=grid::MOST_LEVELS => grid::layout(dims, &settings.resolutions(), lattice),
            levels => Err(format!("a hash grid has 1 to {} levels, not {levels}", grid::MOST_LEVELS)),
        };
        let entries = match laid_out {
            Ok((_, entries)) => entries,
            Err(why) => return self.refuse(format!("\"{name}\": {why}")),
        };
        let draw = |random: &mut fastrand::Rng, count| uniform(random, count, 1e-4);
        let table = self.layer_parameter(&format!("{name}.table"), &[entries, settings.features], draw);
        let resolutions = settings.resolutions().into_iter().map(|cells| cells as i64).collect();
        let attributes = vec![
            Attribute::Ints(resolutions).named("resolutions"),
            Attribute::Int(lattice.table_size as i64).named("table_size"),
            Attribute::Int(lattice.tile.unwrap_or(0) as i64).named("tile"),
            Attribute::Int(lattice.interpolation as i64).named("interpolation"),
        ];
        self.node(name, "HashGrid", &[x, table], attributes)
    }

    /// For each value x on the last axis, sin(2ᵏπx) for k from 0 to `octaves` − 1, and then the
    /// cosines. That axis becomes 2 × `octaves` times as long. At most 24 octaves fit `f32`.
    pub fn frequencies(&mut self, x: Value, octaves: usize) -> Value {
        self.each_value(x, ("a frequency encoding", "octaves"), (octaves, MOST_OCTAVES), |b, column| {
            let angles = b.with("Mul", column, Array::from_fn([octaves], |octave| PI * (1 << octave) as f32));
            let waves = ["Sin", "Cos"].map(|wave| b.op(wave, &[angles], &[]));
            b.concat(&waves, -1)
        })
    }

    /// Likewise triangle waves from −1 to 1 (Müller et al. 2021): 4·|fract(2ᵏ⁻¹x + k/4) − ½| − 1. The last axis becomes
    /// `octaves` times as long.
    pub fn triangle_waves(&mut self, x: Value, octaves: usize) -> Value {
        self.each_value(x, ("a triangle-wave encoding", "octaves"), (octaves, MOST_OCTAVES), |b, column| {
            let turns = b.with("Mul", column, Array::from_fn([octaves], |octave| 0.5 * (1 << octave) as f32));
            let turns = b.with("Add", turns, Array::from_fn([octaves], |octave| 0.25 * (octave % 4) as f32));
            let whole = b.op("Floor", &[turns], &[]);
            let phase = b.sub(turns, whole);
            let ramp = b.polynomial(phase, &[-2.0, 4.0]);
            let height = b.op("Abs", &[ramp], &[]);
            b.with("Sub", height, scalar(1.0))
        })
    }

    /// The one-blob encoding (Müller et al. 2019) of values from 0 to 1: the share of a quartic bump around each that
    /// falls into each of `bins` equal bins. The bump is two bins wide, and wraps from 1 to 0.
    pub fn one_blob(&mut self, x: Value, bins: usize) -> Value {
        self.each_value(x, ("a one-blob encoding", "bins"), (bins, MOST_BINS), |b, column| {
            // The bump's mass up to each edge, for itself and for its copies on either side.
            let centre = b.with("Mul", column, scalar(bins as f32));
            let [low, high] = [-1.0, 1.0].map(|bound| b.constant(scalar(bound)));
            let masses = [-1.0, 0.0, 1.0].map(|copy| {
                let edges = b.constant(Array::from_fn([bins + 1], |edge| edge as f32 + copy * bins as f32));
                let distance = b.sub(edges, centre);
                let u = b.op("Clip", &[distance, low, high], &[]);
                let square = b.mul(u, u);
                let even = b.polynomial(square, &[15.0 / 16.0, -5.0 / 8.0, 3.0 / 16.0]);
                b.mul(u, even)
            });
            let mass = b.op("Sum", &masses, &[]);
            let [before, after] = [0..bins, 1..bins + 1].map(|edges| b.columns(mass, edges));
            b.sub(after, before)
        })
    }

    /// Some of the values on the last axis. With [`concat`](Self::concat), it gives each part of an input an encoding
    /// of its own.
    ///
    /// ```
    /// let mut b = nilgrad::Builder::new(0);
    /// let x = b.input("sample", &[8]);
    /// let [place, direction, rest] = [0..3, 3..6, 6..8].map(|part| b.columns(x, part));
    /// let parts = [b.triangle_waves(place, 12), b.spherical_harmonics(direction, 4), b.one_blob(rest, 4)];
    /// let features = b.concat(&parts, -1);
    /// assert_eq!(b.shape(features), [1, 36 + 16 + 8]);
    /// ```
    pub fn columns(&mut self, x: Value, range: Range<usize>) -> Value {
        if range.is_empty() || range.end > self.width(x) {
            return self.refuse(format!("there are no columns {range:?} among {}", self.width(x)));
        }
        let [start, end, axis] =
            [range.start as i64, range.end as i64, -1].map(|value| self.integers(&[value]));
        self.op("Slice", &[x, start, end, axis], &[])
    }

    /// Turns each value on the last axis into several, which `encode` forms along a further axis.
    fn each_value(
        &mut self,
        x: Value,
        (encoding, noun): (&str, &str),
        (count, most): (usize, usize),
        encode: impl FnOnce(&mut Self, Value) -> Value,
    ) -> Value {
        if !(1..=most).contains(&count) {
            return self.refuse(format!("{encoding} has 1 to {most} {noun}, not {count}"));
        }
        let last = self.integers(&[-1]);
        let column = self.op("Unsqueeze", &[x, last], &[]);
        let encoded = encode(self, column);
        let mut shape = vec![0; self.shape(x).len().max(1) - 1];
        shape.push((self.width(encoded) * self.width(x)) as i64);
        self.reshape(encoded, &shape)
    }

    /// An operator of `x` and a constant.
    pub(super) fn with(&mut self, op_type: &str, x: Value, values: Array) -> Value {
        let constant = self.constant(values);
        self.op(op_type, &[x, constant], &[])
    }

    /// The coefficients are those of 1, x, x² and so on.
    fn polynomial(&mut self, x: Value, coefficients: &[f32]) -> Value {
        let highest = self.constant(scalar(coefficients[coefficients.len() - 1]));
        coefficients.iter().rev().skip(1).fold(highest, |sum, &next| {
            let raised = self.mul(sum, x);
            self.with("Add", raised, scalar(next))
        })
    }

    pub(super) fn refuse(&mut self, why: String) -> Value {
        self.define("encoding", |_| Err(Error::Model(why)))
    }
}

fn scalar(value: f32) -> Array {
    Array::from_fn([], |_| value)
}
