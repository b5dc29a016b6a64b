//! The operators that pick parts of a tensor. All become slices.

use super::layers::without_axes;
use crate::base::limits::MAX_FOLDED;
use crate::base::shape::Range;
use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::rows::{USES_BATCH_SIZE, across, whole};
use crate::model::onnx::value::{Fault, Lowered, OnnxValue, Source, require, resolve};

/// Takes `range` of one axis.
fn take(lowering: &mut Lowering, x: &OnnxValue, axis: usize, range: Range) -> Lowered {
    let mut ranges = whole(&lowering.full_shape(x));
    ranges[axis] = range;
    lowering.slice(x, ranges)
}

/// Input 0, and the axis of it that the node cuts.
fn along_axis(call: &Call) -> Lowered<(OnnxValue, usize)> {
    let axis = call.input(0)?.axis(call.int("axis")?.unwrap_or(0))?;
    Ok((across(call.input(0)?, &[axis])?, axis))
}

/// Cuts `axis` into parts of the lengths `lens`.
fn cut(lowering: &mut Lowering, x: &OnnxValue, axis: usize, lens: &[i64]) -> Lowered<Vec<OnnxValue>> {
    let total = x.shape[axis];
    let sum = lens.iter().try_fold(0_usize, |sum, &len| sum.checked_add(usize::try_from(len).ok()?));
    require(sum == Some(total), || format!("its parts do not add up to the axis's length, {total}"))?;
    let mut end = 0;
    let part = |&len: &i64| {
        let range = Range { start: end, step: 1, len: len as usize };
        end += range.len;
        take(lowering, x, axis, range)
    };
    lens.iter().map(part).collect()
}

/// The lengths of `parts` parts of `each`, where the last takes what is left of `total`.
fn even_parts(total: usize, each: usize, parts: usize) -> Vec<i64> {
    (0..parts).map(|part| each.min(total.saturating_sub(part * each)) as i64).collect()
}

pub(super) fn split(lowering: &mut Lowering, call: &Call) -> Lowered<Vec<OnnxValue>> {
    let (x, axis) = along_axis(call)?;
    let (total, parts) = (x.shape[axis], call.node.output.len());
    let lens = call.integers(1)?.unwrap_or_else(|| even_parts(total, total.div_ceil(parts.max(1)), parts));
    let counted = call.int("num_outputs")?.is_none_or(|count| count == parts as i64);
    require(counted && lens.len() == parts, || format!("its parts are not as many as its {parts} outputs"))?;
    cut(lowering, &x, axis, &lens)
}

pub(super) fn split_to_sequence(lowering: &mut Lowering, call: &Call) -> Lowered {
    let (x, axis) = along_axis(call)?;
    let lens = if call.optional(1).is_some_and(|split| split.rank() > 0) {
        call.integers(1)?.unwrap_or_default()
    } else {
        let each = usize::try_from(call.integer(1)?.unwrap_or(1)).ok().filter(|&each| each > 0);
        let each = each.ok_or_else(|| "its parts must have a positive length".to_owned())?;
        even_parts(x.shape[axis], each, x.shape[axis].div_ceil(each).min(MAX_FOLDED + 1))
    };
    require(lens.len() <= MAX_FOLDED, || format!("it makes more than the limit of {MAX_FOLDED} parts"))?;
    // A part takes about as much memory as this many elements, even when it is empty.
    lowering.reserve(lens.len() * 16)?;
    let mut parts = cut(lowering, &x, axis, &lens)?;
    if call.optional(1).is_none() && !call.flag("keepdims", true)? {
        parts = parts.iter().map(|part| without_axes(lowering, part, &[axis])).collect::<Lowered<_>>()?;
    }
    Ok(OnnxValue { source: Source::Sequence(parts.into()), ..x })
}

pub(super) fn sequence_at(_: &mut Lowering, call: &Call) -> Lowered {
    let (Source::Sequence(parts), Some(position)) = (&call.input(0)?.source, call.integer(1)?) else {
        return Err(Fault::Invalid("it needs a sequence and a position".to_owned()));
    };
    Ok(parts[index_below(position, parts.len())?].clone())
}

pub(super) fn slice(lowering: &mut Lowering, call: &Call) -> Lowered {
    let (x, starts, ends) = (call.input(0)?, call.per_axis(1)?, call.per_axis(2)?);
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
        if start.from_batch || end.from_batch && !to_batch {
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

fn index_below(index: i64, len: usize) -> Lowered<usize> {
    resolve(index, len).ok_or_else(|| Fault::Invalid(format!("index {index} is outside a length of {len}")))
}

/// Replaces `axis` by `indices` of it, laid out in `shape`: a slice for each evenly spaced run, joined.
fn pick(lowering: &mut Lowering, x: &OnnxValue, axis: usize, indices: &[usize], shape: &[usize]) -> Lowered {
    let mut runs: Vec<Range> = Vec::new();
    for &start in indices {
        let gap = runs.last().map_or(0, |run| start as isize - run.start as isize);
        match runs.last_mut() {
            Some(run) if run.len == 1 && gap != 0 => *run = Range { step: gap, len: 2, ..*run },
            Some(run) if gap == run.step * run.len as isize => run.len += 1,
            _ => runs.push(Range { start, step: 1, len: 1 }),
        }
    }
    require(runs.len() <= MAX_FOLDED, || {
        format!("its indices form more than the limit of {MAX_FOLDED} runs")
    })?;
    if runs.is_empty() {
        runs.push(Range { start: 0, step: 1, len: 0 });
    }
    let parts: Vec<OnnxValue> =
        runs.into_iter().map(|run| take(lowering, x, axis, run)).collect::<Lowered<_>>()?;
    let joined = lowering.concat(&parts, axis)?;
    let mut full = lowering.full_shape(x);
    full.splice(axis..=axis, shape.iter().copied());
    lowering.reshape(&joined, full)
}

/// Input 1. Reading it counts as work on constants.
fn indices(lowering: &mut Lowering, call: &Call) -> Lowered<Vec<i64>> {
    lowering.reserve(call.indices(1)?.len())?;
    Ok(call.integers(1)?.unwrap_or_default())
}

pub(super) fn gather(lowering: &mut Lowering, call: &Call) -> Lowered {
    let (x, axis) = along_axis(call)?;
    let indices = indices(lowering, call)?.into_iter().map(|index| index_below(index, x.shape[axis]));
    let indices: Vec<usize> = indices.collect::<Lowered<_>>()?;
    pick(lowering, &x, axis, &indices, &call.input(1)?.shape)
}

/// A Gather from the leading axes merged into one.
pub(super) fn gather_nd(lowering: &mut Lowering, call: &Call) -> Lowered {
    require(call.int("batch_dims")?.unwrap_or(0) == 0, || "batch_dims is not supported".to_owned())?;
    let (x, listed) = (call.input(0)?, &call.input(1)?.shape);
    let (&depth, shape) = (listed.split_last().filter(|(depth, _)| (1..=x.rank()).contains(depth)))
        .ok_or_else(|| format!("indices of shape {listed:?} do not fit shape {:?}", x.shape))?;
    let x = across(x, &Vec::from_iter(0..depth))?;
    let merge = |tuple: &[i64]| {
        tuple
            .iter()
            .zip(&x.shape)
            .try_fold(0, |merged, (&index, &len)| Ok(merged * len + index_below(index, len)?))
    };
    let indices: Vec<usize> = indices(lowering, call)?.chunks(depth).map(merge).collect::<Lowered<_>>()?;
    let full = lowering.full_shape(&x);
    let merged = lowering.reshape(&x, [&[full[..depth].iter().product()], &full[depth..]].concat())?;
    pick(lowering, &across(&merged, &[0])?, 0, &indices, shape)
}
