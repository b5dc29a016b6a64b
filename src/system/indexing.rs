//! Look-ups and scatters as instructions. Each is the other's derivative.

use crate::graph::Bounds;
use crate::program::{Over, View, Writer};

/// A scatter's unit lies between these, so that its reciprocal is a normal number too.
const UNITS: [f64; 2] = [1e-37, 1e37];

/// Adds `values` into a result with `dims`, at `index` along an axis, and over the rows if `rows`.
///
/// A GPU adds in fixed point. So the values that one index brings together are summed in a unit of their
/// own, a power of two just above the largest.
pub(super) fn scatter_sum(
    w: &mut Writer,
    dims: &[usize],
    (axis, rows): (usize, bool),
    values: &View,
    index: &View,
) -> View {
    let shares_unit = |other: &usize| *other != axis && index.dims[*other] == 1;
    let together: Vec<usize> = (0..dims.len()).filter(shares_unit).collect();
    let units: Vec<usize> =
        (0..dims.len()).map(|own| if shares_unit(&own) { 1 } else { dims[own] }).collect();
    let sizes = w.fold(Over::max(&together), &[values], |v| v[0].magnitude());
    let peak = w.scatter(&units, Over::max(&[axis]).and_rows(rows), &sizes, index);
    // Fixed point has no infinity and no NaN, so a sum beyond its range is made a NaN by its unit.
    let unit = w.map(&[&peak], |v| v[0].below(UNITS[1]).select(2.0 * v[0].max(UNITS[0]).binade(), f64::NAN));
    let (first, stride) = w.table(&unit, axis);
    let scaled = w.map(&[values, &first, index], |v| v[0] / v[1].lookup(stride, v[2]));
    let sums = w.scatter(dims, Over::sum(&[axis]).and_rows(rows), &scaled, index);
    w.map(&[&sums, &unit], |v| v[0] * v[1])
}

/// Marks the elements of `x` that equal `peak`.
pub(super) fn ties(w: &mut Writer, x: &View, peak: &View) -> View {
    w.kink(&[x, peak], |v| v[0].equals(v[1]), |v| v[0] - v[1])
}

/// For each element along an axis, the sum of the elements of `x` that `taps` name, each times its weight.
pub(super) fn resample(w: &mut Writer, x: &View, axis: usize, taps: &[&View]) -> View {
    let last = x.dims.len();
    let mut space = vec![1; last + 1];
    (space[axis], space[last]) = (taps[0].dims[0], taps[0].dims[1]);
    let [index, weight] = [0, 1].map(|part| taps[part].placed(&space, |own| [axis, last][own]));
    let (first, stride) = w.table(x, axis);
    let first = first.placed(&[&first.dims[..], &[1]].concat(), |own| own);
    // A tap of weight 0 only fills the table, and must not bring a NaN.
    let sum = w.fold(Over::sum(&[last]), &[&first, &index, &weight], |v| {
        v[2].select(v[2] * v[0].lookup(stride, v[1]), 0.0)
    });
    w.reshape(&sum, &sum.dims[..last])
}

/// 1 for a row in which some element of `x` lies outside the bounds.
pub(super) fn fault(w: &mut Writer, x: &View, bounds: Bounds) -> View {
    let all: Vec<usize> = (0..x.dims.len()).collect();
    let found = w.fold(Over::max(&all), &[x], |v| {
        (v[0].nan() + v[0].below(bounds.least) + v[0].above(bounds.most)).above(0.0)
    });
    w.reshape(&found, &[])
}
