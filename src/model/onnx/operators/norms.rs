//! Softmax and the normalisations.

use super::products::combine;
use super::ranking::first_largest;
use super::reductions::norm;
use crate::graph::Op;
use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::proto::AttributeProto;
use crate::model::onnx::rows::{across, joined};
use crate::model::onnx::value::{Element, Lowered, OnnxValue, require};

/// LogSoftmax and Hardmax too. Before opset 13, they work on all axes from theirs on.
pub(super) fn softmax(lowering: &mut Lowering, call: &Call) -> Lowered {
    let given = call.input(0)?;
    let axis = call.axis(if call.opset < 13 { 1 } else { -1 })?;
    let x = if call.opset < 13 { lowering.merge(given, axis..given.rank())? } else { given.clone() };
    let result = match &*call.node.op_type {
        "Softmax" => lowering.along(Op::Softmax(axis), &x, &[axis])?,
        "LogSoftmax" => lowering.along(Op::LogSoftmax(axis), &x, &[axis])?,
        _ => {
            let chosen = first_largest(lowering, &x, axis, None)?;
            let all = lowering.indices_along(&x, axis)?;
            lowering.map("Equal", [&chosen, &all])?.of_type(x.element_type)
        }
    };
    if call.opset < 13 { lowering.reshape(&result, lowering.full_shape(given)) } else { Ok(result) }
}

/// The mean, x less that, and the variance.
fn moments(lowering: &mut Lowering, x: &OnnxValue, axes: &[usize]) -> Lowered<[OnnxValue; 3]> {
    let mean = lowering.mean(x, axes)?;
    let centred = lowering.map("Sub", [x, &mean])?;
    let squares = lowering.map("Mul", [&centred, &centred])?;
    Ok([mean, centred, lowering.mean(&squares, axes)?])
}

fn epsilon(call: &Call) -> Lowered<f64> {
    let epsilon = call.float("epsilon", 1e-5)?;
    require(epsilon >= 0.0, || format!("its epsilon, {epsilon}, is negative"))?;
    Ok(epsilon)
}

pub(super) fn layer_norm(lowering: &mut Lowering, call: &Call) -> Lowered<Vec<OnnxValue>> {
    let x = call.input(0)?;
    let first_axis = x.axis(call.int("axis")?.unwrap_or(-1))?;
    let axes: Vec<usize> = (first_axis..x.rank()).collect();
    let normal = lowering.along(Op::Normalize { first_axis, epsilon: epsilon(call)? }, x, &axes)?;
    let scaled = combine(lowering, "Mul", &normal, call.input(1)?)?;
    let result = match call.optional(2) {
        Some(shift) => combine(lowering, "Add", &scaled, shift)?,
        None => scaled,
    };
    if !call.gives(1) && !call.gives(2) {
        return Ok(vec![result]);
    }
    let [mean, _, variance] = moments(lowering, x, &axes)?;
    let padded = lowering.with("Add", &variance, epsilon(call)?)?;
    Ok(vec![result, mean, lowering.with("Pow", &padded, -0.5)?])
}

pub(super) fn rms_norm(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let axes: Vec<usize> = (x.axis(call.int("axis")?.unwrap_or(-1))?..x.rank()).collect();
    let squares = lowering.map("Mul", [x, x])?;
    let mean_square = lowering.mean(&squares, &axes)?;
    let padded = lowering.map("Add", [&mean_square, &OnnxValue::scalar(x.element_type, epsilon(call)?)])?;
    let root = lowering.map("Sqrt", [&padded])?;
    let normal = lowering.map("Div", [x, &root])?;
    combine(lowering, "Mul", &normal, call.input(1)?)
}

/// (x − mean) · scale / √(variance + ε) + shift. Folding the mean into the shift would cancel digits.
/// The mode is the user's choice, whichever the file was exported in.
pub(super) fn batch_norm(lowering: &mut Lowering, call: &Call) -> Lowered {
    require(call.flag("spatial", true)?, || "its statistics must be those of whole channels".to_owned())?;
    let x = call.input(0)?;
    let epsilon = epsilon(call)?;

    let mean = lowering.setting(call, 3)?;
    let variance = lowering.setting(call, 4)?;
    for (statistic, input, floor) in [(&mean, 3, f64::NEG_INFINITY), (&variance, 4, -epsilon)] {
        let name = &call.node.input[input];
        let elements = statistic.known().ok_or_else(|| format!("its statistic \"{name}\" is not stored"))?;
        if let Some(index) = elements.iter().position(|e| !(e.value.is_finite() && e.value > floor)) {
            return Err(format!("\"{name}\" holds {} at index [{index}]", elements[index].value).into());
        }
    }

    let scale = per_channel(lowering, x, call.input(1)?)?;
    let shift = per_channel(lowering, x, call.input(2)?)?;
    let normal = if lowering.forms.trains(call.node) {
        require(call.number.is_some(), || {
            "batch norm inside a branch or a loop has no training mode; use the mode eval".to_owned()
        })?;
        let momentum = call.float("momentum", 0.9)?;
        require((0.0..=1.0).contains(&momentum), || format!("its momentum, {momentum}, is not from 0 to 1"))?;
        let x = across(x, &[x.axis(1)?])?;
        let names = &call.node.input;
        let operands =
            [x.clone(), lowering.statistic(&names[3], &mean)?, lowering.statistic(&names[4], &variance)?];
        lowering.apply(Op::BatchNorm { epsilon, momentum }, &operands, x.places)?
    } else {
        let mean = per_channel(lowering, x, &mean)?;
        let variance = per_channel(lowering, x, &variance)?;
        let padded = lowering.map("Add", [&variance, &OnnxValue::scalar(x.element_type, epsilon)])?;
        let deviation = lowering.map("Sqrt", [&padded])?;
        let inverse = lowering.map("Reciprocal", [&deviation])?;
        let centred = lowering.map("Sub", [x, &mean])?;
        lowering.map("Mul", [&centred, &inverse])?
    };
    let scaled = lowering.map("Mul", [&normal, &scale])?;
    lowering.map("Add", [&scaled, &shift])
}

/// Shapes a list with one value for each channel of `x`, so that it broadcasts to `x`.
pub(super) fn per_channel(lowering: &mut Lowering, x: &OnnxValue, list: &OnnxValue) -> Lowered {
    let channels = lowering.full_shape(x)[x.axis(1)?];
    require(list.shape == [channels], || {
        format!("it has {channels} channels, but an operand of shape {:?}", list.shape)
    })?;
    lowering.reshape(list, [vec![channels], vec![1; x.rank() - 2]].concat())
}

/// Instance normalisation too, whose groups are the channels.
pub(super) fn group_norm(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let shape = lowering.full_shape(x);
    let channels = shape[x.axis(1)?];
    let groups = match &*call.node.op_type {
        "GroupNormalization" => usize::try_from(call.required_int("num_groups")?).unwrap_or(0),
        _ => channels,
    };
    require(groups > 0 && channels.is_multiple_of(groups), || {
        format!("its {channels} channels do not make {groups} groups")
    })?;
    let grouped = lowering.reshape(x, vec![shape[0], groups, joined(&shape[1..])? / groups])?;
    let mut result =
        lowering.along(Op::Normalize { first_axis: 2, epsilon: epsilon(call)? }, &grouped, &[2])?;
    // Before opset 21, the scale and the shift have one value for each group.
    if call.input(1)?.shape == [channels] {
        result = lowering.reshape(&result, shape.clone())?;
    }
    for (input, name) in [(1, "Mul"), (2, "Add")] {
        let operand = per_channel(lowering, &result, call.input(input)?)?;
        result = lowering.map(name, [&result, &operand])?;
    }
    lowering.reshape(&result, shape)
}

/// (x − offset) · scale, with one value or one for each column.
pub(super) fn scaler(lowering: &mut Lowering, call: &Call) -> Lowered {
    let mut x = call.input(0)?.clone();
    for (name, function) in [("offset", "Sub"), ("scale", "Mul")] {
        let given = call.attribute(name, AttributeProto::FLOATS, "a list of floats")?;
        let values = given.map_or(&[][..], |given| &given.floats);
        require(!values.is_empty() && values.iter().all(|value| value.is_finite()), || {
            format!("its attribute \"{name}\" must list finite numbers")
        })?;
        lowering.reserve(values.len())?;
        let elements = values.iter().map(|&value| Element::plain(value.into())).collect();
        x = combine(
            lowering,
            function,
            &x,
            &OnnxValue::constant(x.element_type, vec![values.len()], elements),
        )?;
    }
    Ok(x)
}

/// A vector of zeros stays one.
pub(super) fn lp_normalization(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let axis = call.axis(-1)?;
    let length = norm(lowering, x, call.count("p")?.unwrap_or(2), |lowering, x| lowering.sum(x, &[axis]))?;
    let is_zero = lowering.map("Not", [&length])?;
    let divisor = lowering.filled(&is_zero, 1.0, &length)?;
    lowering.map("Div", [x, &divisor])
}

pub(super) fn mean_variance(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let axes = call.ints("axes")?.unwrap_or(&[0, 2, 3]).iter().map(|&axis| x.axis(axis));
    let [_, centred, variance] = moments(lowering, x, &axes.collect::<Lowered<Vec<_>>>()?)?;
    let deviation = lowering.map("NormSqrt", [&variance])?;
    let padded = lowering.with("Add", &deviation, 1e-9)?;
    lowering.map("Div", [&centred, &padded])
}

/// x / (bias + α · the mean square of the neighbouring channels)^β.
pub(super) fn local_response(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let size = call.required_count("size")?;
    let channels = x.shape[x.axis(1)?];
    let [before, after] = [(size - 1) / 2, size / 2].map(|reach| reach.min(channels));
    let squares = lowering.map("Mul", [x, x])?;
    let padded = lowering.padded(&squares, 1, [before, after], 0.0)?;
    let mut sum = lowering.part(&padded, 1, 0, channels)?;
    for start in 1..=before + after {
        let shifted = lowering.part(&padded, 1, start, channels)?;
        sum = lowering.map("Add", [&sum, &shifted])?;
    }
    let mean = lowering.scaled(&sum, call.float("alpha", 1e-4)? / size as f64)?;
    let base = lowering.with("Add", &mean, call.float("bias", 1.0)?)?;
    let factor = lowering.with("Pow", &base, -call.float("beta", 0.75)?)?;
    lowering.map("Mul", [x, &factor])
}
