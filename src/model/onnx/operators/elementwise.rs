//! The element-wise operators that are more than a row of the table of functions.

use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::tensor::Type;
use crate::model::onnx::value::{Element, Lowered, OnnxValue, require};

pub(super) fn gelu(lowering: &mut Lowering, call: &Call) -> Lowered {
    let name = match call.text("approximate")?.as_deref() {
        None | Some("none") => "Gelu",
        Some("tanh") => "GeluTanh",
        Some(other) => return Err(format!("Gelu has no approximation \"{other}\"").into()),
    };
    lowering.map(name, [call.input(0)?])
}

pub(super) fn clip(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let bound = |input: usize, default: f32| {
        call.optional(input).cloned().unwrap_or_else(|| OnnxValue::scalar(x.element_type, default.into()))
    };
    lowering.map("Clip", [x, &bound(1, f32::MIN), &bound(2, f32::MAX)])
}

pub(super) fn pow(lowering: &mut Lowering, call: &Call) -> Lowered {
    let (x, exponent) = (call.input(0)?, call.input(1)?);
    let squares = exponent.known() == Some(&[Element::plain(2.0)]) && exponent.places.is_empty();
    if squares && exponent.rank() <= x.rank() {
        lowering.map("Mul", [x, x])
    } else {
        lowering.map("Pow", [x, exponent])
    }
}

pub(super) fn div(lowering: &mut Lowering, call: &Call) -> Lowered {
    if call.input(0)?.element_type.is_float() {
        return lowering.map("Div", [call.input(0)?, call.input(1)?]);
    }
    divide_exactly(lowering, call, "integer Div")
}

pub(super) fn modulo(lowering: &mut Lowering, call: &Call) -> Lowered {
    divide_exactly(lowering, call, if call.flag("fmod", false)? { "Mod with fmod" } else { "Mod" })
}

fn divide_exactly(lowering: &mut Lowering, call: &Call, name: &str) -> Lowered {
    let divisor = call.input(1)?;
    let by_zero = divisor.known().is_some_and(|all| all.iter().any(|element| element.value == 0.0));
    require(!by_zero, || "it divides by zero".to_owned())?;
    lowering.map(name, [call.input(0)?, divisor])
}

pub(super) fn round(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    Ok(OnnxValue { element_type: x.element_type, ..lowering.map(&call.node.op_type, [x])? })
}

/// Min, Max, Sum and Mean, of any number of operands.
pub(super) fn variadic(lowering: &mut Lowering, call: &Call) -> Lowered {
    let (operands, op_type) = (call.operands()?, call.node.op_type.as_str());
    let name = if matches!(op_type, "Sum" | "Mean") { "Add" } else { op_type };
    let all = operands[1..].iter().try_fold(operands[0].clone(), |all, x| lowering.map(name, [&all, x]))?;
    if op_type != "Mean" {
        return Ok(all);
    }
    lowering.map("Div", [&all, &OnnxValue::scalar(all.element_type, operands.len() as f64)])
}

/// Only a NaN fails x ≥ −∞. The more usual x = x would put every element on a kink.
pub(super) fn is_nan(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let ordered =
        lowering.map("GreaterOrEqual", [x, &OnnxValue::scalar(x.element_type, f64::NEG_INFINITY)])?;
    lowering.map("Not", [&ordered])
}

/// The graph holds every type as floats, and truth as 1 or 0, so most casts change nothing.
pub(super) fn cast(lowering: &mut Lowering, call: &Call) -> Lowered {
    let element_type = if call.node.op_type == "CastLike" {
        call.input(1)?.element_type
    } else {
        let to = call.required_int("to")?;
        Type::numbered(to).ok_or_else(|| format!("ONNX's element type {to} is not supported"))?
    };
    let x = call.input(0)?;
    let result = if element_type == Type::Bool && x.element_type != Type::Bool {
        let x = lowering.setting(call, 0)?;
        let is_zero = lowering.map("Not", [&x])?;
        lowering.map("Not", [&is_zero])?
    } else if x.element_type.is_float() && !element_type.is_float() {
        let x = lowering.setting(call, 0)?;
        lowering.map("Cast to an integer type", [&x])?
    } else {
        x.clone()
    };
    Ok(OnnxValue { element_type, ..result })
}
