//! Lists of tensors, which exist only at import.

use super::picking::{along_axis, cut, even_parts, index_below};
use crate::base::limits::MAX_FOLDED;
use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::tensor::Type;
use crate::model::onnx::value::{Fault, Lowered, OnnxValue, Source, require};

fn sequence(lowering: &mut Lowering, parts: Vec<OnnxValue>) -> Lowered {
    lowering.reserve(parts.len())?;
    Ok(OnnxValue { source: Source::Sequence(parts.into()), ..OnnxValue::scalar(Type::F32, 0.0) })
}

fn parts<'a>(call: &'a Call) -> Lowered<&'a [OnnxValue]> {
    match &call.input(0)?.source {
        Source::Sequence(parts) => Ok(parts),
        _ => Err(Fault::Invalid("its first input must be a sequence".to_owned())),
    }
}

pub(super) fn split(lowering: &mut Lowering, call: &Call) -> Lowered {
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
        parts = parts.iter().map(|part| lowering.without_axes(part, &[axis])).collect::<Lowered<_>>()?;
    }
    sequence(lowering, parts)
}

pub(super) fn construct(lowering: &mut Lowering, call: &Call) -> Lowered {
    sequence(lowering, call.inputs.iter().flatten().cloned().collect())
}

pub(super) fn insert(lowering: &mut Lowering, call: &Call) -> Lowered {
    let mut parts = parts(call)?.to_vec();
    let position = call.integer(2)?.filter(|&position| position != parts.len() as i64);
    let position = position.map_or(Ok(parts.len()), |position| index_below(position, parts.len()))?;
    parts.insert(position, call.input(1)?.clone());
    sequence(lowering, parts)
}

pub(super) fn at(_: &mut Lowering, call: &Call) -> Lowered {
    let parts = parts(call)?;
    let position = call.integer(1)?.ok_or_else(|| "its position is missing".to_owned())?;
    Ok(parts[index_below(position, parts.len())?].clone())
}

pub(super) fn length(_: &mut Lowering, call: &Call) -> Lowered {
    Ok(OnnxValue::scalar(Type::I64, parts(call)?.len() as f64))
}

pub(super) fn concat(lowering: &mut Lowering, call: &Call) -> Lowered {
    let parts = parts(call)?;
    let axis = call.required_int("axis")?;
    let first = parts.first().ok_or_else(|| "its sequence is empty".to_owned())?;
    if !call.flag("new_axis", false)? {
        return lowering.concat(parts, first.axis(axis)?);
    }
    lowering.stack(parts, index_below(axis, first.rank() + 1)?)
}
