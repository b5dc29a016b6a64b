//! The operators that rearrange, join or repeat tensors.

use crate::graph::Op;
use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::rows::{TOO_LONG, USES_BATCH_SIZE, full_count, joined};
use crate::model::onnx::tensor::Type;
use crate::model::onnx::value::{Element, Fault, Lowered, OnnxValue, require, resolve};

pub(super) fn identity(_: &mut Lowering, call: &Call) -> Lowered {
    call.input(0).cloned()
}

/// The mode is the user's choice, whichever the file was exported in.
pub(super) fn dropout(lowering: &mut Lowering, call: &Call) -> Lowered<Vec<OnnxValue>> {
    let x = call.input(0)?;
    let ratio = match call.optional(1) {
        _ if !lowering.forms.trains(call.node) => Some(0.0),
        None => Some(0.5),
        Some(_) => lowering.setting(call, 1)?.known().and_then(|all| Some(all.first()?.value)),
    };
    let ratio = ratio.filter(|ratio| (0.0..=1.0).contains(ratio));
    let ratio = ratio.ok_or_else(|| "its ratio must be a constant from 0 to 1".to_owned())?;
    let mut results = vec![x.clone()];
    results.extend(call.gives(1).then(|| lowering.like(x, 1.0)).transpose()?);
    if ratio > 0.0 {
        let op = Op::Dropout {
            ratio,
            stream: lowering.dropouts,
            per_row: !x.places.is_empty() || lowering.is_batched(x),
        };
        lowering.dropouts += 1;
        for result in &mut results {
            *result = lowering.apply(op.clone(), std::slice::from_ref(result), x.places.clone())?;
        }
    }
    if let Some(mask) = results.get_mut(1) {
        let kind = if call.opset < 10 { x.element_type } else { Type::Bool };
        *mask = lowering.with("Greater", mask, 0.0)?.of_type(kind);
    }
    Ok(results)
}

pub(super) fn reshape(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let target = call.per_axis(1)?;
    let from = lowering.full_shape(x);
    let lens: Vec<i64> = target.iter().map(|len| len.value as i64).collect();
    let misfit = || Fault::Invalid(format!("cannot reshape {from:?} to {lens:?}"));
    let zero_copies = !call.flag("allowzero", false)?;
    let mut full = Vec::new();
    let mut open = None;
    for (axis, &len) in lens.iter().enumerate() {
        full.push(match len {
            0 if zero_copies => *from.get(axis).ok_or_else(misfit)?,
            -1 if open.replace(axis).is_none() => 1,
            ..0 => return Err(misfit()),
            _ => usize::try_from(len).map_err(|_| TOO_LONG)?,
        });
    }
    if let Some(axis) = open {
        let (all, rest) = full_count(&from).zip(full_count(&full)).ok_or_else(misfit)?;
        let len = all.checked_div(rest).filter(|len| len * rest == all).ok_or_else(misfit)?;
        full[axis] = usize::try_from(len).map_err(|_| TOO_LONG)?;
    }
    let result = lowering.reshape(x, full)?;
    let holds_batch = |axis: usize| result.places.iter().any(|place| place.axis == axis);
    if (0..target.len()).any(|axis| target[axis].follows_batch() && !holds_batch(axis)) {
        return Err(USES_BATCH_SIZE);
    }
    Ok(result)
}

pub(super) fn flatten(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let axis = call.int("axis")?.unwrap_or(1);
    let axis = if axis == x.rank() as i64 { x.rank() } else { x.axis(axis)? };
    let shape = lowering.full_shape(x);
    lowering.reshape(x, vec![joined(&shape[..axis])?, joined(&shape[axis..])?])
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
    lowering.without_axes(x, &axes)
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

pub(super) fn expand(lowering: &mut Lowering, call: &Call) -> Lowered {
    lowering.expand(call.input(0)?, call.per_axis(1)?)
}

/// For each axis: adds one in front of it, expands that, and merges the two.
pub(super) fn tile(lowering: &mut Lowering, call: &Call) -> Lowered {
    let mut x = call.input(0)?.clone();
    let repeats = call.per_axis(1)?;
    require(repeats.len() == x.rank(), || format!("it has {} repeats for {} axes", repeats.len(), x.rank()))?;
    for (axis, &count) in repeats.iter().enumerate().filter(|(_, count)| **count != Element::plain(1.0)) {
        let mut shape = lowering.full_shape(&x);
        let split = lowering.reshape(&x, [&shape[..axis], &[1], &shape[axis..]].concat())?;
        let mut target = vec![Element::plain(1.0); split.rank()];
        target[axis] = count;
        let repeated = lowering.expand(&split, &target)?;
        shape[axis] = joined(&[shape[axis], count.value as usize])?;
        x = lowering.reshape(&repeated, shape)?;
    }
    Ok(x)
}

/// The input's four lengths, the side of a block, and whether a block's channels are neighbours.
fn blocks(lowering: &Lowering, call: &Call) -> Lowered<([usize; 4], usize, bool)> {
    let shape = lowering.full_shape(call.input(0)?);
    let shape =
        shape[..].try_into().map_err(|_| format!("it needs images of 4 axes, not the shape {shape:?}"))?;
    Ok((shape, call.required_count("blocksize")?, call.choice("mode", &["DCR", "CRD"])? == "CRD"))
}

pub(super) fn depth_to_space(lowering: &mut Lowering, call: &Call) -> Lowered {
    let ([images, depth, height, width], side, by_channel) = blocks(lowering, call)?;
    let channels = depth / side / side;
    let (split, order) = match by_channel {
        true => ([channels, side, side], [0, 1, 4, 2, 5, 3]),
        false => ([side, side, channels], [0, 3, 4, 1, 5, 2]),
    };
    let split = lowering.regroup(call.input(0)?, 1..2, &split)?;
    let turned = lowering.transpose(&split, &order)?;
    lowering.reshape(&turned, vec![images, channels, height * side, width * side])
}

pub(super) fn space_to_depth(lowering: &mut Lowering, call: &Call) -> Lowered {
    let ([_, _, height, width], side, by_channel) = blocks(lowering, call)?;
    let split = lowering.regroup(call.input(0)?, 2..4, &[height / side, side, width / side, side])?;
    let turned =
        lowering.transpose(&split, if by_channel { &[0, 1, 3, 5, 2, 4] } else { &[0, 3, 5, 1, 2, 4] })?;
    lowering.merge(&turned, 1..4)
}
