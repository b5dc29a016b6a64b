//! Tensors with a binary exponent of their own, and their norms.
//!
//! A term of the series can be 1e-64 at one layer and 1e-20 at the next, which no single scale
//! brings into `f32`. So each tensor is `values · 2^exponent`. The exponents are whole numbers,
//! which `f32` holds exactly, and the host joins the two parts in `f64`.

use std::f64::consts::LOG2_E;

use crate::backend::executable::Executable;
use crate::base::{Array, Result};
use crate::program::formula::Expr;
use crate::program::{Location, Size, SlotId, View, Writer};

/// The exponent of a tensor of zeros: below that of any other, so that it never decides a sum's.
const NOTHING: f64 = -1e7;
/// 2 to this power, and to its negative, are normal numbers in `f32`.
const WIDEST: f64 = 125.0;

#[derive(Clone)]
pub(super) struct Scaled {
    pub values: View,
    pub exponent: View,
}

fn power_of_two(exponent: Expr<'_>) -> Expr<'_> {
    exponent.below(-WIDEST).select(0.0, exponent.power_of_two())
}

impl Scaled {
    pub fn of(w: &mut Writer, values: &View) -> Self {
        Self::normal(w, values, None)
    }

    /// The same tensor, with its largest value near 1, so that squares stay in range.
    pub fn normalised(&self, w: &mut Writer) -> Self {
        Self::normal(w, &self.values, Some(&self.exponent))
    }

    fn normal(w: &mut Writer, values: &View, exponent: Option<&View>) -> Self {
        let peak = w.peak(std::slice::from_ref(values));
        let shift = w.map(&[&peak], |v| (v[0].max(1e-37).log() * LOG2_E).floor().min(WIDEST));
        let factor = w.map(&[&shift], |v| power_of_two(-v[0]));
        let parts: Vec<&View> = [&peak, &shift].into_iter().chain(exponent).collect();
        Self {
            exponent: w.map(&parts, |v| v[0].select(v.get(2).map_or(v[1], |&old| old + v[1]), NOTHING)),
            values: w.map(&[values, &factor], |v| v[0] * v[1]),
        }
    }

    /// `self + sign · other`, at the larger exponent.
    pub fn plus(&self, w: &mut Writer, sign: f64, other: &Self) -> Self {
        let exponent = w.map(&[&self.exponent, &other.exponent], |v| v[0].max(v[1]));
        let [ours, theirs] = [(self, 1.0), (other, sign)]
            .map(|(part, sign)| w.map(&[&part.exponent, &exponent], |v| sign * power_of_two(v[0] - v[1])));
        let values = w.map(&[&self.values, &ours, &other.values, &theirs], |v| v[0] * v[1] + v[2] * v[3]);
        Self { values, exponent }
    }
}

/// Stores that wait for the next phase, since the present one still reads what they replace.
#[derive(Default)]
pub(super) struct Deferred(Vec<(View, Location)>);

impl Deferred {
    pub fn store(&mut self, view: &View, location: Location) {
        self.0.push((view.clone(), location));
    }

    /// Writes them as a phase.
    pub fn write(self, w: &mut Writer) {
        w.next_phase();
        for (view, location) in &self.0 {
            w.store(view, *location);
        }
    }
}

/// A slot with the sum of squares and the exponent of each of some tensors. All start as zero tensors.
pub(super) struct Norms {
    slot: SlotId,
    count: usize,
}

impl Norms {
    pub fn new(w: &mut Writer, count: usize) -> Self {
        let len = 2 * count.max(1);
        let slot = w.program.add_slot(Size::fixed(len));
        let zeros = Array::from_fn([len], |at| [0.0, NOTHING as f32][at % 2]);
        w.program.contents.push((Location::start(slot), zeros));
        Self { slot, count }
    }

    fn location(&self, number: usize, part: usize) -> Location {
        Location { slot: self.slot, offset: 2 * number + part }
    }

    /// Measures a tensor whose values are not far from 1 at their largest.
    pub fn measure(&self, w: &mut Writer, later: &mut Deferred, number: usize, tensor: &Scaled) {
        let squares = w.total(&[&tensor.values], |v| v[0] * v[0]);
        w.store(&squares, self.location(number, 0));
        later.store(&tensor.exponent, self.location(number, 1));
    }

    /// The tensor that was last measured under this number, if its values were stored at `location`.
    pub fn load(&self, w: &mut Writer, number: usize, location: Location, dims: &[usize]) -> Scaled {
        Scaled { values: w.load(location, dims), exponent: w.load(self.location(number, 1), &[]) }
    }

    /// The norms. One beyond even the range of `f64` is given as that range's end, never as 0 or ∞.
    pub async fn read(&self, executable: &mut Executable) -> Result<Vec<f64>> {
        let pairs = executable.read(Location::start(self.slot), 2 * self.count.max(1)).await?;
        let norm = |&[squares, exponent]: &[f32; 2]| match f64::from(squares).sqrt() {
            root if root.is_normal() => libm::ldexp(root, exponent as i32).clamp(f64::MIN_POSITIVE, f64::MAX),
            root => root,
        };
        Ok(pairs.as_chunks().0.iter().take(self.count).map(norm).collect())
    }
}
