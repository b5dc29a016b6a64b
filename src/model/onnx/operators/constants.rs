//! The operators that make constants, and those that read shapes.

use crate::model::onnx::call::{Call, STATIC_SHAPES};
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::proto::{AttributeProto, TensorProto};
use crate::model::onnx::rows::{USES_BATCH_SIZE, across};
use crate::model::onnx::tensor::Type;
use crate::model::onnx::value::{Element, Fault, Lowered, OnnxValue, Origin, Place, require};

/// The attributes in which a Constant can have its value.
pub(super) const FORMS: &[&str] = &["value", "value_float", "value_floats", "value_int", "value_ints"];

pub(super) fn constant(lowering: &mut Lowering, call: &Call) -> Lowered {
    let [attribute] = &call.node.attribute[..] else {
        return Err(Fault::Invalid("a Constant needs exactly one value".to_owned()));
    };
    let list = |element_type: Type, len: usize| TensorProto {
        data_type: element_type as i32,
        dims: vec![len as i64],
        ..TensorProto::default()
    };
    let AttributeProto { floats, ints, .. } = attribute;
    let tensor = match (attribute.r#type, &attribute.t) {
        (AttributeProto::FLOAT, _) => return Ok(OnnxValue::scalar(Type::F32, attribute.f().into())),
        (AttributeProto::INT, _) => return Ok(OnnxValue::scalar(Type::I64, attribute.i() as f64)),
        (AttributeProto::FLOATS, _) => {
            TensorProto { float_data: floats.clone(), ..list(Type::F32, floats.len()) }
        }
        (AttributeProto::INTS, _) => TensorProto { int64_data: ints.clone(), ..list(Type::I64, ints.len()) },
        (_, Some(tensor)) => TensorProto { name: call.node.label().to_owned(), ..(**tensor).clone() },
        _ => return Err(Fault::Invalid("its value is not made of numbers".to_owned())),
    };
    lowering.stored_constant(&tensor)
}

pub(super) fn constant_of_shape(lowering: &mut Lowering, call: &Call) -> Lowered {
    let fill = match call.attribute("value", AttributeProto::TENSOR, "a tensor")?.and_then(|a| a.t.as_ref()) {
        Some(tensor) => match tensor.elements(|value| value)?[..] {
            [value] => OnnxValue::scalar(tensor.element_type()?, value),
            _ => return Err(Fault::Invalid("its value must have one element".to_owned())),
        },
        None => OnnxValue::scalar(Type::F32, 0.0),
    };
    lowering.expand(&fill, call.per_axis(0)?)
}

fn length(value: f64, has_batch: bool) -> Element {
    Element { value, origin: if has_batch { Origin::BatchMultiple } else { Origin::Fixed } }
}

fn lengths(lowering: &Lowering, x: &OnnxValue) -> Vec<Element> {
    let is_batch = |axis: usize| matches!(x.places[..], [place] if place.axis == axis);
    let shape = lowering.full_shape(x).into_iter().enumerate();
    shape.map(|(axis, len)| length(len as f64, is_batch(axis))).collect()
}

pub(super) fn shape(lowering: &mut Lowering, call: &Call) -> Lowered {
    let lengths = lengths(lowering, call.input(0)?);
    let rank = lengths.len() as i64;
    let clamp = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let start = clamp(call.int("start")?.unwrap_or(0));
    let end = clamp(call.int("end")?.unwrap_or(rank));
    let lengths = lengths.get(start..end).unwrap_or_default();
    Ok(OnnxValue::constant(Type::I64, vec![lengths.len()], lengths.to_vec()))
}

pub(super) fn size(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let value = lengths(lowering, x).iter().map(|len| len.value).product();
    Ok(OnnxValue::constant(Type::I64, Vec::new(), vec![length(value, !x.places.is_empty())]))
}

pub(super) fn range(lowering: &mut Lowering, call: &Call) -> Lowered {
    let mut number = |input: usize| match lowering.setting(call, input)?.known() {
        Some([element]) => Ok(*element),
        _ => Err(Fault::Invalid(format!(
            "its input {input} must be one number that is known at import; {STATIC_SHAPES}"
        ))),
    };
    let all = [number(0)?, number(1)?, number(2)?];
    let kind = call.input(0)?.element_type;
    if all == [Element::plain(0.0), length(lowering.batch.factor() as f64, true), Element::plain(1.0)] {
        let places = vec![Place { axis: 0, inner: 1 }];
        let [first, step] = [0.0, 1.0]
            .map(|value| OnnxValue { places: places.clone(), ..OnnxValue::plain(kind, vec![1], [value]) });
        return Ok(OnnxValue::counting(first, Some(step)));
    }
    if all.iter().any(Element::follows_batch) {
        return Err(USES_BATCH_SIZE);
    }
    let [start, limit, step] = all.map(|element| element.value);
    let round = |value: f64| if kind.is_float() { kind.round(value) } else { value };
    let count = round(round(limit - start) / step).ceil();
    require(count.is_finite(), || format!("the range from {start} to {limit} by {step} has no end"))?;
    let count = count as usize;
    lowering.reserve(count)?;
    Ok(OnnxValue::plain(kind, vec![count], (0..count).map(|index| start + index as f64 * step)))
}

/// `comparison` of each column's number in the last two axes of `x` with its row's number plus `diagonal`.
fn against_diagonal(lowering: &mut Lowering, comparison: &str, x: &OnnxValue, diagonal: i64) -> Lowered {
    let axes = [x.axis(-2)?, x.axis(-1)?];
    across(x, &axes)?;
    let rows = lowering.numbers(diagonal as f64, x.shape[axes[0]], 1)?;
    let columns = lowering.indices_along(x, axes[1])?;
    lowering.map(comparison, [&columns, &rows])
}

pub(super) fn trilu(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let comparison = if call.flag("upper", true)? { "GreaterOrEqual" } else { "LessOrEqual" };
    let kept = against_diagonal(lowering, comparison, x, call.integer(1)?.unwrap_or(0))?;
    let x = across(x, &[x.rank() - 2, x.rank() - 1])?;
    lowering.map("Where", [&kept, &x, &OnnxValue::scalar(x.element_type, 0.0)])
}

pub(super) fn eye_like(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let kind = call.int("dtype")?.map_or(Some(x.element_type), Type::numbered);
    let kind = kind.ok_or_else(|| "its dtype is not supported".to_owned())?;
    Ok(against_diagonal(lowering, "Equal", x, call.int("k")?.unwrap_or(0))?.of_type(kind))
}
