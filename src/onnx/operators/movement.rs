//! The operators that move elements without computing.

use super::layers::without_axes;
use crate::array::element_count;
use crate::graph::Range;
use crate::onnx::call::Call;
use crate::onnx::lowering::Lowering;
use crate::onnx::rows::{USES_BATCH_SIZE, across, whole};
use crate::onnx::value::{Element, Fault, Lowered, Value, require, resolve};

pub(super) fn identity(_: &mut Lowering, call: &Call) -> Lowered {
    call.input(0).cloned()
}

pub(super) fn reshape(lowering: &mut Lowering, call: &Call) -> Lowered {
    let (x, target) = (call.input(0)?, call.per_axis(1)?);
    let from = lowering.full_shape(x);
    let lens: Vec<i64> = target.iter().map(|len| len.value as i64).collect();
    let misfit = || Fault::Invalid(format!("cannot reshape {from:?} to {lens:?}"));
    let zero_copies = !call.flag("allowzero", false)?;
    let (mut full, mut open) = (Vec::new(), None);
    for (axis, &len) in lens.iter().enumerate() {
        full.push(match len {
            0 if zero_copies => *from.get(axis).ok_or_else(misfit)?,
            -1 if open.replace(axis).is_none() => 1,
            _ => usize::try_from(len).map_err(|_| misfit())?,
        });
    }
    if let Some(axis) = open {
        let (all, rest) = (from.iter().product::<usize>(), element_count(&full));
        full[axis] = all / rest.filter(|&rest| rest > 0 && all.is_multiple_of(rest)).ok_or_else(misfit)?;
    }
    let result = lowering.reshape(x, full)?;
    let holds_batch = |axis: usize| result.places.iter().any(|place| place.axis == axis);
    if (0..target.len()).any(|axis| target[axis].from_batch && !holds_batch(axis)) {
        return Err(USES_BATCH_SIZE);
    }
    Ok(result)
}

pub(super) fn flatten(lowering: &mut Lowering, call: &Call) -> Lowered {
    let (x, axis) = (call.input(0)?, call.int("axis")?.unwrap_or(1));
    let axis = if axis == x.rank() as i64 { x.rank() } else { x.axis(axis)? };
    let shape = lowering.full_shape(x);
    lowering.reshape(x, vec![shape[..axis].iter().product(), shape[axis..].iter().product()])
}

pub(super) fn squeeze(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let shape = lowering.full_shape(x);
    let axes: Vec<usize> = match call.axes()? {
        Some(axes) => axes.iter().map(|&axis| x.axis(axis)).collect::<Lowered<_>>()?,
        None => (0..x.rank()).filter(|&axis| shape[axis] == 1).collect(),
    };
    require(axes.iter().all(|&axis| shape[axis] == 1), || {
        format!("cannot squeeze axes {axes:?} of {shape:?}")
    })?;
    without_axes(lowering, x, &axes)
}

pub(super) fn unsqueeze(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let listed = call.axes()?.ok_or_else(|| "its axes are missing".to_owned())?;
    let mut axes: Vec<usize> =
        listed.iter().filter_map(|&axis| resolve(axis, x.rank() + listed.len())).collect();
    axes.sort_unstable();
    axes.dedup();
    require(axes.len() == listed.len(), || format!("cannot add axes {listed:?} to shape {:?}", x.shape))?;
    let mut shape = lowering.full_shape(x);
    axes.iter().for_each(|&axis| shape.insert(axis, 1));
    lowering.reshape(x, shape)
}

pub(super) fn transpose(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let order: Vec<usize> = match call.ints("perm")? {
        Some(order) => order.iter().map(|&axis| x.axis(axis)).collect::<Lowered<_>>()?,
        None => (0..x.rank()).rev().collect(),
    };
    lowering.transpose(x, &order)
}

pub(super) fn concat(lowering: &mut Lowering, call: &Call) -> Lowered {
    let parts = call.operands()?;
    lowering.concat(&parts, parts[0].axis(call.required_int("axis")?)?)
}

/// Takes `range` of one axis.
fn take(lowering: &mut Lowering, x: &Value, axis: usize, range: Range) -> Lowered {
    let mut ranges = whole(&lowering.full_shape(x));
    ranges[axis] = range;
    lowering.slice(x, ranges)
}

pub(super) fn split(lowering: &mut Lowering, call: &Call) -> Lowered<Vec<Value>> {
    let axis = call.input(0)?.axis(call.int("axis")?.unwrap_or(0))?;
    let x = across(call.input(0)?, &[axis])?;
    let (total, parts) = (x.shape[axis], call.node.output.len());
    let lens: Vec<usize> = match call.integers(1)? {
        Some(lens) => lens.iter().map(|&len| usize::try_from(len).unwrap_or(usize::MAX)).collect(),
        // The last part takes what is left.
        None => {
            let each = total.div_ceil(parts.max(1));
            (0..parts).map(|part| each.min(total.saturating_sub(part * each))).collect()
        }
    };
    let sum = lens.iter().fold(0_usize, |sum, &len| sum.saturating_add(len));
    let counted = call.int("num_outputs")?.is_none_or(|count| count == parts as i64);
    require(counted && lens.len() == parts && sum == total, || {
        format!("its sizes do not split an axis of length {total} among its {parts} outputs")
    })?;
    let mut end = 0;
    let part = |len: usize| {
        end += len;
        take(lowering, &x, axis, Range { start: end - len, step: 1, len })
    };
    lens.into_iter().map(part).collect()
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

/// A slice for each run of evenly spaced indices, joined.
pub(super) fn gather(lowering: &mut Lowering, call: &Call) -> Lowered {
    let axis = call.input(0)?.axis(call.int("axis")?.unwrap_or(0))?;
    let x = across(call.input(0)?, &[axis])?;
    let (indices, len) = (call.input(1)?, x.shape[axis]);
    lowering.reserve(indices.shape.iter().product())?;
    let mut runs: Vec<Range> = Vec::new();
    for index in call.integers(1)?.unwrap_or_default() {
        let start =
            resolve(index, len).ok_or_else(|| format!("index {index} is outside an axis of length {len}"))?;
        let gap = runs.last().map_or(0, |run| start as isize - run.start as isize);
        match runs.last_mut() {
            Some(run) if run.len == 1 && gap != 0 => *run = Range { step: gap, len: 2, ..*run },
            Some(run) if gap == run.step * run.len as isize => run.len += 1,
            _ => runs.push(Range { start, step: 1, len: 1 }),
        }
    }
    if runs.is_empty() {
        runs.push(Range { start: 0, step: 1, len: 0 });
    }
    let parts: Vec<Value> =
        runs.into_iter().map(|run| take(lowering, &x, axis, run)).collect::<Lowered<_>>()?;
    let joined = lowering.concat(&parts, axis)?;
    let mut shape = lowering.full_shape(&x);
    shape.splice(axis..=axis, indices.shape.iter().copied());
    lowering.reshape(&joined, shape)
}

pub(super) fn expand(lowering: &mut Lowering, call: &Call) -> Lowered {
    lowering.expand(call.input(0)?, call.per_axis(1)?)
}

/// For each axis: adds one in front of it, expands that, and merges the two.
pub(super) fn tile(lowering: &mut Lowering, call: &Call) -> Lowered {
    let (mut x, repeats) = (call.input(0)?.clone(), call.per_axis(1)?);
    require(repeats.len() == x.rank(), || format!("it has {} repeats for {} axes", repeats.len(), x.rank()))?;
    for (axis, &count) in repeats.iter().enumerate().filter(|(_, count)| **count != Element::plain(1.0)) {
        let mut shape = lowering.full_shape(&x);
        let split = lowering.reshape(&x, [&shape[..axis], &[1], &shape[axis..]].concat())?;
        let mut target = vec![Element::plain(1.0); split.rank()];
        target[axis] = count;
        let repeated = lowering.expand(&split, &target)?;
        shape[axis] *= count.value as usize;
        x = lowering.reshape(&repeated, shape)?;
    }
    Ok(x)
}
