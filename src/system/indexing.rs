//! Look-ups and scatters as instructions. Each is the other's derivative.

use crate::graph::Bounds;
use crate::program::{Over, Scattered, View, Writer};

/// See [`Scattered`].
pub(super) fn scatter_sum(
    w: &mut Writer,
    dims: &[usize],
    over: (usize, bool),
    values: &View,
    index: &View,
) -> View {
    Scattered::new(dims, over, values, index).sum(w)
}

/// The largest of `x` along some axes, and the elements that equal it. Those share its gradient and its tangent.
pub(super) fn largest(w: &mut Writer, x: &View, axes: &[usize]) -> (View, Vec<View>) {
    let peak = w.compute(Over::max(axes), &[x], |v| v[0]);
    let ties = ties(w, x, &peak);
    let x = x.clone();
    let axes = axes.to_vec();
    let saved = vec![ties.clone()];
    w.set_tangent(&peak, move |w, tangents| {
        let sum = w.fold(Over::sum(&axes), &[&ties, &tangents.of(&x)?], |v| v[0].select(v[1], 0.0));
        let count = w.fold(Over::sum(&axes), &[&ties], |v| v[0]);
        Some(w.map(&[&sum, &count], |v| v[0] / v[1]))
    });
    (peak, saved)
}

/// Likewise for the elements that `index` brings together along an axis of a result with `dims`.
pub(super) fn scatter_largest(
    w: &mut Writer,
    dims: &[usize],
    axis: usize,
    [x, index]: [&View; 2],
) -> (View, Vec<View>) {
    let peaks = w.scatter(dims, Over::max(&[axis]), x, index);
    let gathered_peaks = w.gather(&peaks, axis, index);
    let ties = ties(w, x, &gathered_peaks);
    let x = x.clone();
    let index = index.clone();
    let dims = dims.to_vec();
    let saved = vec![ties.clone()];
    w.set_tangent(&peaks, move |w, tangents| {
        let shares = w.map(&[&ties, &tangents.of(&x)?], |v| v[0].select(v[1], 0.0));
        let [sum, count] =
            [&shares, &ties].map(|values| scatter_sum(w, &dims, (axis, false), values, &index));
        Some(w.map(&[&sum, &count], |v| v[0] / v[1].max(1.0)))
    });
    (peaks, saved)
}

/// Marks the elements of `x` that equal `peak`.
fn ties(w: &mut Writer, x: &View, peak: &View) -> View {
    w.kink(&[x, peak], |v| v[0].equals(v[1]), |v| v[0] - v[1])
}

/// For each element along an axis, the sum of the elements of `x` that `taps` name, each times its weight.
pub(super) fn resample(w: &mut Writer, x: &View, axis: usize, taps: &[&View]) -> View {
    let last = x.dims.len();
    let mut space = vec![1; last + 1];
    space[axis] = taps[0].dims[0];
    space[last] = taps[0].dims[1];
    let [index, weight] = [0, 1].map(|part| taps[part].placed(&space, |tap_axis| [axis, last][tap_axis]));
    let (first, stride) = w.table(x, axis);
    let first = first.placed(&[&first.dims[..], &[1]].concat(), |same_axis| same_axis);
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
