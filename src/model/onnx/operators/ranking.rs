//! The operators that find the largest elements. As in PyTorch, a NaN counts as the largest.

use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::rows::across;
use crate::model::onnx::tensor::Type;
use crate::model::onnx::value::{Lowered, OnnxValue};

/// The index of the first largest element that is not `taken`. The axis stays, with length 1.
pub(super) fn first_largest(
    lowering: &mut Lowering,
    x: &OnnxValue,
    axis: usize,
    taken: Option<&OnnxValue>,
) -> Lowered {
    let x = across(x, &[axis])?;
    let without = |lowering: &mut Lowering, x: &OnnxValue, number: f64| {
        taken.map_or(Ok(x.clone()), |taken| lowering.filled(taken, number, x))
    };
    let left = without(lowering, &x, f64::NEG_INFINITY)?;
    let peak = lowering.largest(&left, &[axis])?;
    let is_peak = lowering.map("Equal", [&x, &peak])?;
    let is_nan = lowering.map("IsNaN", [&x])?;
    let wins = lowering.map("Or", [&is_peak, &is_nan])?;
    let wins = without(lowering, &wins, 0.0)?;
    let indices = lowering.indices_along(&x, axis)?;
    let falling = lowering.map("Neg", [&indices])?;
    let none = OnnxValue::scalar(Type::I64, 1.0 - x.shape[axis] as f64);
    let marks = lowering.map("Where", [&wins, &falling, &none])?;
    let first = lowering.largest(&marks, &[axis])?;
    lowering.map("Sub", [&OnnxValue::scalar(Type::I64, 0.0), &first])
}

/// ArgMax and ArgMin.
pub(super) fn extreme(lowering: &mut Lowering, call: &Call) -> Lowered {
    let axis = call.axis(0)?;
    let last = call.flag("select_last_index", false)?;
    let mut x = lowering.scaled(call.input(0)?, if call.node.op_type == "ArgMax" { 1.0 } else { -1.0 })?;
    if last {
        x = lowering.reversed(&x, axis)?;
    }
    let mut index = first_largest(lowering, &x, axis, None)?;
    if last {
        index = lowering.map("Sub", [&OnnxValue::scalar(Type::I64, x.shape[axis] as f64 - 1.0), &index])?;
    }
    if call.flag("keepdims", true)? { Ok(index) } else { lowering.without_axes(&index, &[axis]) }
}

/// Takes the largest k times. Of equal elements the first comes first.
pub(super) fn top_k(lowering: &mut Lowering, call: &Call) -> Lowered<Vec<OnnxValue>> {
    let x = across(call.input(0)?, &[call.axis(-1)?])?;
    let axis = call.axis(-1)?;
    let count = call.integer(1)?.filter(|count| (1..=x.shape[axis] as i64).contains(count));
    let count = count.ok_or_else(|| format!("its k must be from 1 to {}", x.shape[axis]))?;
    let keys = lowering.scaled(&x, if call.flag("largest", true)? { 1.0 } else { -1.0 })?;
    let all = lowering.indices_along(&x, axis)?;
    let mut found = Vec::new();
    let mut taken = None;
    for _ in 0..count {
        let index = first_largest(lowering, &keys, axis, taken.as_ref())?;
        let here = lowering.map("Equal", [&index, &all])?;
        taken = Some(taken.map_or(Ok(here.clone()), |taken| lowering.map("Or", [&taken, &here]))?);
        found.push(index);
    }
    let indices = lowering.concat(&found, axis)?;
    Ok(vec![lowering.look_up(&x, axis, &indices)?, indices])
}
