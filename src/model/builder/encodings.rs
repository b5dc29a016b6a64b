//! Encodings, which let a small network learn fine detail from a point's coordinates.

use std::f32::consts::PI;
use std::ops::Range;

use super::{Builder, Value};
use crate::base::{Array, Error};

/// A higher octave would need more digits than `f32` has.
const MOST_OCTAVES: usize = 24;
const MOST_BINS: usize = 1024;

impl Builder {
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
    pub(crate) fn with(&mut self, op_type: &str, x: Value, values: Array) -> Value {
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

pub(crate) fn scalar(value: f32) -> Array {
    Array::from_fn([], |_| value)
}
