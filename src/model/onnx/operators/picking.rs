//! The operators that pick parts of a tensor, at places that are known. All become slices.

use crate::base::shape::Range;
use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::rows::{USES_BATCH_SIZE, across, whole};
use crate::model::onnx::value::{Fault, Lowered, OnnxValue, require, resolve};

/// With more evenly spaced runs of indices than this, a look-up is cheaper than joining slices.
const MOST_RUNS: usize = 6;

/// Input 0, and the axis of it that the node cuts.
pub(super) fn along_axis(call: &Call) -> Lowered<(OnnxValue, usize)> {
    let axis = call.input(0)?.axis(call.int("axis")?.unwrap_or(0))?;
    Ok((across(call.input(0)?, &[axis])?, axis))
}

/// Cuts `axis` into parts of the lengths `lens`.
pub(super) fn cut(
    lowering: &mut Lowering,
    x: &OnnxValue,
    axis: usize,
    lens: &[i64],
) -> Lowered<Vec<OnnxValue>> {
    let total = x.shape[axis];
    let sum = lens.iter().try_fold(0_usize, |sum, &len| sum.checked_add(usize::try_from(len).ok()?));
    require(sum == Some(total), || format!("its parts do not add up to the axis's length, {total}"))?;
    let mut end = 0;
    let part = |&len: &i64| {
        let range = Range { start: end, step: 1, len: len as usize };
        end += range.len;
        lowering.take(x, axis, range)
    };
    lens.iter().map(part).collect()
}

/// The lengths of `parts` parts of `each`, where the last takes what is left of `total`.
pub(super) fn even_parts(total: usize, each: usize, parts: usize) -> Vec<i64> {
    (0..parts).map(|part| each.min(total.saturating_sub(part * each)) as i64).collect()
}

pub(super) fn split(lowering: &mut Lowering, call: &Call) -> Lowered<Vec<OnnxValue>> {
    let (x, axis) = along_axis(call)?;
    let total = x.shape[axis];
    let parts = call.node.output.len();
    let lens = call.integers(1)?.unwrap_or_else(|| even_parts(total, total.div_ceil(parts.max(1)), parts));
    let counted = call.int("num_outputs")?.is_none_or(|count| count == parts as i64);
    require(counted && lens.len() == parts, || format!("its parts are not as many as its {parts} outputs"))?;
    cut(lowering, &x, axis, &lens)
}

pub(super) fn slice(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let starts = call.per_axis(1)?;
    let ends = call.per_axis(2)?;
    let axes = call.integers(3)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = call.integers(4)?.unwrap_or_else(|| vec![1; starts.len()]);
    require([ends.len(), axes.len(), steps.len()] == [starts.len(); 3], || {
        "its starts, ends, axes and steps differ in number".to_owned()
    })?;
    require(!steps.contains(&0), || "it has a step of 0".to_owned())?;
    let shape = lowering.full_shape(x);
    let mut ranges = whole(&shape);
    for (((start, end), axis), step) in starts.iter().zip(ends).zip(axes).zip(steps) {
        let axis = x.axis(axis)?;
        // Only x[:batch] on the batch axis means the same for every batch size.
        let to_batch = x.places.iter().any(|place| place.axis == axis) && end.value == shape[axis] as f64;
        if start.follows_batch() || end.follows_batch() && !to_batch {
            return Err(USES_BATCH_SIZE);
        }
        ranges[axis] = clamped_range(start.value as i64, end.value as i64, step, shape[axis] as i64);
    }
    lowering.slice(x, ranges)
}

/// The indices that Slice takes from an axis of length `len`.
fn clamped_range(start: i64, end: i64, step: i64, len: i64) -> Range {
    let [start, end] = [start, end].map(|index| if index < 0 { index + len } else { index });
    let (start, distance) = if step > 0 || len == 0 {
        (start.clamp(0, len), end.clamp(0, len) - start.clamp(0, len))
    } else {
        (start.clamp(0, len - 1), start.clamp(0, len - 1) - end.clamp(-1, len - 1))
    };
    let count = (distance.max(0) as u64).div_ceil(step.unsigned_abs()) as usize;
    Range { start: start as usize, step: if count > 1 { step as isize } else { 1 }, len: count }
}

pub(super) fn index_below(index: i64, len: usize) -> Lowered<usize> {
    resolve(index, len).ok_or_else(|| Fault::Invalid(format!("index {index} is outside a length of {len}")))
}

/// A Gather as a slice for each evenly spaced run of its indices, if those are known and few.
pub(super) fn pick(lowering: &mut Lowering, call: &Call, axis: usize) -> Lowered<Option<OnnxValue>> {
    let indices = call.input(1)?;
    if indices.known().is_none() || !indices.places.is_empty() {
        return Ok(None);
    }
    let x = across(call.input(0)?, &[axis])?;
    lowering.reserve(indices.shape.iter().product())?;
    let mut runs: Vec<Range> = Vec::new();
    for index in call.integers(1)?.unwrap_or_default() {
        let start = index_below(index, x.shape[axis])?;
        let gap = runs.last().map_or(0, |run| start as isize - run.start as isize);
        match runs.last_mut() {
            Some(run) if run.len == 1 && gap != 0 => *run = Range { step: gap, len: 2, ..*run },
            Some(run) if gap == run.step * run.len as isize => run.len += 1,
            _ => runs.push(Range { start, step: 1, len: 1 }),
        }
        if runs.len() > MOST_RUNS {
            return Ok(None);
        }
    }
    if runs.is_empty() {
        runs.push(Range { start: 0, step: 1, len: 0 });
    }
    let parts: Vec<OnnxValue> =
        runs.into_iter().map(|run| lowering.take(&x, axis, run)).collect::<Lowered<_>>()?;
    let joined = lowering.concat(&parts, axis)?;
    lowering.regroup(&joined, axis..axis + 1, &indices.shape).map(Some)
}
