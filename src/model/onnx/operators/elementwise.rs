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
    let x = call.input(0)?;
    let exponent = call.input(1)?;
    let squares = exponent.known() == Some(&[Element::plain(2.0)]) && exponent.places.is_empty();
    if squares && exponent.rank() <= x.rank() {
        return lowering.map("Mul", [x, x]);
    }
    let power = lowering.map("Pow", [x, exponent])?;
    if x.element_type.is_float() { Ok(power) } else { lowering.map("Trunc", [&power]) }
}

pub(super) fn div(lowering: &mut Lowering, call: &Call) -> Lowered {
    if call.input(0)?.element_type.is_float() {
        return lowering.map("Div", [call.input(0)?, call.input(1)?]);
    }
    lowering.whole_quotient(call.input(0)?, divisor(call)?)
}

pub(super) fn modulo(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let y = divisor(call)?;
    let times = if call.flag("fmod", false)? {
        lowering.whole_quotient(x, y)?
    } else {
        lowering.map("FloorDiv", [x, y])?
    };
    let multiple = lowering.map("Mul", [&times, y])?;
    lowering.map("Sub", [x, &multiple])
}

fn divisor<'a>(call: &'a Call) -> Lowered<&'a OnnxValue> {
    let divisor = call.input(1)?;
    let by_zero = divisor.known().is_some_and(|all| all.iter().any(|element| element.value == 0.0));
    require(!by_zero, || "it divides by zero".to_owned())?;
    Ok(divisor)
}

/// Min, Max, Sum and Mean, of any number of operands.
pub(super) fn variadic(lowering: &mut Lowering, call: &Call) -> Lowered {
    let operands = call.operands()?;
    let op_type = call.node.op_type.as_str();
    let name = if matches!(op_type, "Sum" | "Mean") { "Add" } else { op_type };
    let all = operands[1..].iter().try_fold(operands[0].clone(), |all, x| lowering.map(name, [&all, x]))?;
    if op_type != "Mean" {
        return Ok(all);
    }
    lowering.map("Div", [&all, &OnnxValue::scalar(all.element_type, operands.len() as f64)])
}

/// The graph holds every type as floats, and truth as 1 or 0, so most casts change nothing.
pub(super) fn cast(lowering: &mut Lowering, call: &Call) -> Lowered {
    let element_type = if call.node.op_type == "CastLike" {
        call.input(1)?.element_type
    } else {
        let to = call.required_int("to")?;
        Type::numbered(to).ok_or_else(|| format!("ONNX's element type {to} is not supported"))?
    };
    let mut x = call.input(0)?.clone();
    let from = call.input(0)?.element_type;
    // A framework's weights change from call to call, so no constant is made of them.
    if from.is_float() && !element_type.is_float() && !lowering.is_for_framework && lowering.is_fixed(&x) {
        x = lowering.setting(call, 0)?;
    }
    if x.known().is_some() || from == element_type || from == Type::Bool {
        return Ok(x.of_type(element_type));
    }
    let result = match element_type {
        Type::F32 | Type::F64 => x,
        Type::F16 | Type::Bf16 if lowering.stores_halves => x,
        Type::F16 | Type::Bf16 => halved(lowering, &x, element_type)?,
        Type::Bool => {
            let is_zero = lowering.map("Not", [&x])?;
            lowering.map("Not", [&is_zero])?
        }
        _ if from.bounds() == element_type.bounds() => x,
        _ => {
            let whole = if from.is_float() { lowering.map("Trunc", [&x])? } else { x };
            lowering.kept_exact(&whole.of_type(element_type))?
        }
    };
    Ok(result.of_type(element_type))
}

/// Rounds to 16 bits. As in PyTorch, the gradient passes as it is.
fn halved(lowering: &mut Lowering, x: &OnnxValue, kind: Type) -> Lowered {
    let (digits, least) = if kind == Type::F16 { (10, -24) } else { (7, -126) };
    let change =
        lowering.elementwise("Rounding", [2_f64.powi(-digits), 2_f64.powi(least)], vec![x.clone()])?;
    let rounded = lowering.map("Add", [x, &change])?;
    if kind == Type::Bf16 {
        return Ok(rounded);
    }
    [("Greater", 1.0), ("Less", -1.0)].into_iter().try_fold(rounded, |rounded, (comparison, sign)| {
        let overflows = lowering.with(comparison, &rounded, sign * f64::from(half::f16::MAX))?;
        lowering.filled(&overflows, sign * f64::INFINITY, &rounded)
    })
}
