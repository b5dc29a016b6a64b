//! Padding, one axis after another.

use crate::base::shape::Range;
use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::rows::across;
use crate::model::onnx::value::{Fault, Lowered, OnnxValue, require};

/// The listed axes of `x`, or all.
pub(super) fn axes_of(x: &OnnxValue, listed: Option<&[i64]>) -> Lowered<Vec<usize>> {
    listed.map_or(Ok((0..x.rank()).collect()), |listed| listed.iter().map(|&axis| x.axis(axis)).collect())
}

pub(super) fn pad(lowering: &mut Lowering, call: &Call) -> Lowered {
    let mut x = call.input(0)?.clone();
    let axes = axes_of(&x, call.integers(3)?.as_deref())?;
    let pads = call.integers(1)?.unwrap_or_default();
    require(pads.len() == 2 * axes.len(), || format!("it has {} pads for {} axes", pads.len(), axes.len()))?;
    let mode = call.text("mode")?.unwrap_or("constant".to_owned());
    let filling = match call.optional(2).filter(|value| !value.shape.contains(&0)) {
        Some(_) => lowering.setting(call, 2)?,
        None => OnnxValue::scalar(x.element_type, 0.0),
    };
    for (number, &axis) in axes.iter().enumerate() {
        let pads = [pads[number], pads[number + axes.len()]]
            .map(|pad| pad.clamp((-i32::MAX).into(), i32::MAX.into()));
        if pads == [0, 0] {
            continue;
        }
        // A negative pad cuts.
        let [before, after] = pads.map(|pad| pad.max(0) as usize);
        let [start, end] = pads.map(|pad| (-pad).max(0) as usize);
        x = across(&x, &[axis])?;
        let len = x.shape[axis].saturating_sub(start + end);
        let most = match &mode[..] {
            "constant" | "edge" => usize::MAX,
            "reflect" => len.saturating_sub(1),
            "wrap" => len,
            _ => return Err(Fault::Invalid(format!("its mode, \"{mode}\", is unknown"))),
        };
        require(len > 0 && before.max(after) <= most, || {
            format!("axis {axis} of {:?} is too short for the {mode} pads {pads:?}", x.shape)
        })?;
        let middle = lowering.take(&x, axis, Range { start, step: 1, len })?;
        let mut parts = vec![middle.clone()];
        for (first, pad) in [(true, before), (false, after)].into_iter().filter(|side| side.1 > 0) {
            let mut from = |[early, late]: [usize; 2], step, len| {
                lowering.take(&middle, axis, Range { start: if first { early } else { late }, step, len })
            };
            let border = match &mode[..] {
                "reflect" => from([pad, len - 2], -1, pad)?,
                "wrap" => from([len - pad, 0], 1, pad)?,
                "edge" => from([0, len - 1], 1, 1)?,
                _ => filling.clone(),
            };
            parts
                .insert(if first { 0 } else { parts.len() }, lowering.repeated(&border, &middle, axis, pad)?);
        }
        x = lowering.concat(&parts, axis)?;
    }
    Ok(x)
}

/// CenterCropPad.
pub(super) fn centre(lowering: &mut Lowering, call: &Call) -> Lowered {
    let mut x = call.input(0)?.clone();
    let axes = axes_of(&x, call.ints("axes")?)?;
    let lens = call.integers(1)?.unwrap_or_default();
    require(lens.len() == axes.len() && lens.iter().all(|&len| len > 0), || {
        format!("it cannot give {} axes the lengths {lens:?}", axes.len())
    })?;
    for (axis, len) in axes.into_iter().zip(lens) {
        let old = lowering.full_shape(&x)[axis];
        let new = len as usize;
        x = match new.checked_sub(old) {
            Some(more) => lowering.padded(&x, axis, [more / 2, more - more / 2], 0.0)?,
            None => lowering.part(&x, axis, (old - new) / 2, new)?,
        };
    }
    Ok(x)
}
