//! Products, reductions and normalisations.

use crate::base::shape::broadcast;
use crate::graph::Op;
use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::proto::AttributeProto;
use crate::model::onnx::value::{Element, Lowered, OnnxValue, require};

pub(super) fn gemm(lowering: &mut Lowering, call: &Call) -> Lowered {
    let mut matrix = |input: usize, transposed: &str| {
        let x = call.input(input)?;
        require(x.rank() == 2, || format!("Gemm needs matrices, not the shape {:?}", x.shape))?;
        if call.flag(transposed, false)? { lowering.transpose(x, &[1, 0]) } else { Ok(x.clone()) }
    };
    let (a, b) = (matrix(0, "transA")?, matrix(1, "transB")?);
    let product = lowering.matmul(&a, &b)?;
    let product = scaled(lowering, &product, call.float("alpha", 1.0)?)?;
    let Some(bias) = call.optional(2) else { return Ok(product) };
    let bias = scaled(lowering, bias, call.float("beta", 1.0)?)?;
    combine(lowering, "Add", &product, &bias)
}

pub(super) fn scaled(lowering: &mut Lowering, x: &OnnxValue, factor: f64) -> Lowered {
    if factor == 1.0 {
        Ok(x.clone())
    } else {
        lowering.map("Mul", [x, &OnnxValue::scalar(x.element_type, factor)])
    }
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

/// The function `name` of `x` and an operand that is broadcast to it.
fn combine(lowering: &mut Lowering, name: &str, x: &OnnxValue, operand: &OnnxValue) -> Lowered {
    let (to, from) = (lowering.full_shape(x), lowering.full_shape(operand));
    let result = lowering.map(name, [x, operand])?;
    require(broadcast(&from, &to)? == to, || format!("shape {from:?} does not broadcast to {to:?}"))?;
    Ok(result)
}

pub(super) fn matmul(lowering: &mut Lowering, call: &Call) -> Lowered {
    let (a, b) = (call.input(0)?, call.input(1)?);
    require(a.rank() > 0 && b.rank() > 0, || "MatMul cannot take a scalar".to_owned())?;
    // A vector is a row on the left and a column on the right, and the result lacks that axis.
    let mut matrix = |x: &OnnxValue, new_axis: usize| {
        let mut shape = lowering.full_shape(x);
        shape.insert(new_axis, 1);
        if x.rank() == 1 { lowering.reshape(x, shape) } else { Ok(x.clone()) }
    };
    let (left, right) = (matrix(a, 0)?, matrix(b, 1)?);
    let product = lowering.matmul(&left, &right)?;
    let added = [(a, product.rank() - 2), (b, product.rank() - 1)];
    let added: Vec<usize> = added.iter().filter(|(x, _)| x.rank() == 1).map(|&(_, axis)| axis).collect();
    without_axes(lowering, &product, &added)
}

/// `x` without `axes`, whose lengths are 1.
pub(super) fn without_axes(lowering: &mut Lowering, x: &OnnxValue, axes: &[usize]) -> Lowered {
    if axes.is_empty() {
        return Ok(x.clone());
    }
    let shape = lowering.full_shape(x).into_iter().enumerate();
    lowering.reshape(x, shape.filter(|(axis, _)| !axes.contains(axis)).map(|(_, len)| len).collect())
}

pub(super) fn reduce(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let listed = call.axes()?.unwrap_or_default();
    let mut axes: Vec<usize> = listed.iter().map(|&axis| x.axis(axis)).collect::<Lowered<_>>()?;
    if axes.is_empty() && !call.flag("noop_with_empty_axes", false)? {
        axes.extend(0..x.rank());
    }
    axes.sort_unstable();
    axes.dedup();
    if axes.is_empty() {
        return Ok(x.clone());
    }
    let result = match &*call.node.op_type {
        "ReduceMean" => mean(lowering, x, &axes)?,
        _ => lowering.along(Op::Sum(axes.clone()), x, &axes)?,
    };
    if call.flag("keepdims", true)? { Ok(result) } else { without_axes(lowering, &result, &axes) }
}

fn mean(lowering: &mut Lowering, x: &OnnxValue, axes: &[usize]) -> Lowered {
    require(x.element_type.is_float(), || "the mean of integers is not supported".to_owned())?;
    let sum = lowering.along(Op::Sum(axes.to_vec()), x, axes)?;
    let count: usize = axes.iter().map(|&axis| x.shape[axis]).product();
    scaled(lowering, &sum, 1.0 / count as f64)
}

pub(super) fn softmax(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let axis = x.axis(call.int("axis")?.unwrap_or(-1))?;
    let op = if call.node.op_type == "Softmax" { Op::Softmax(axis) } else { Op::LogSoftmax(axis) };
    lowering.along(op, x, &[axis])
}

fn epsilon(call: &Call) -> Lowered<f64> {
    let epsilon = call.float("epsilon", 1e-5)?;
    require(epsilon >= 0.0, || format!("its epsilon, {epsilon}, is negative"))?;
    Ok(epsilon)
}

pub(super) fn layer_norm(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let first_axis = x.axis(call.int("axis")?.unwrap_or(-1))?;
    let axes: Vec<usize> = (first_axis..x.rank()).collect();
    let normal = lowering.along(Op::Normalize { first_axis, epsilon: epsilon(call)? }, x, &axes)?;
    let scaled = combine(lowering, "Mul", &normal, call.input(1)?)?;
    match call.optional(2) {
        Some(shift) => combine(lowering, "Add", &scaled, shift),
        None => Ok(scaled),
    }
}

pub(super) fn rms_norm(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let axes: Vec<usize> = (x.axis(call.int("axis")?.unwrap_or(-1))?..x.rank()).collect();
    let squares = lowering.map("Mul", [x, x])?;
    let mean_square = mean(lowering, &squares, &axes)?;
    let padded = lowering.map("Add", [&mean_square, &OnnxValue::scalar(x.element_type, epsilon(call)?)])?;
    let root = lowering.map("Sqrt", [&padded])?;
    let normal = lowering.map("Div", [x, &root])?;
    combine(lowering, "Mul", &normal, call.input(1)?)
}

/// (x − mean) · scale / √(variance + ε) + shift. Folding the mean into the shift would cancel digits.
pub(super) fn batch_norm(lowering: &mut Lowering, call: &Call) -> Lowered {
    // Before opset 14, only the further outputs tell of training.
    let has_statistics = call.node.output.iter().skip(1).any(|name| !name.is_empty());
    require(!call.flag("training_mode", false)? && !has_statistics, || {
        "batch norm in training mode is not supported; export the model in eval() mode".to_owned()
    })?;
    let (x, epsilon) = (call.input(0)?, epsilon(call)?);

    let (mean, variance) = (lowering.setting(call, 3)?, lowering.setting(call, 4)?);
    for (statistic, input, floor) in [(&mean, 3, f64::NEG_INFINITY), (&variance, 4, -epsilon)] {
        let name = &call.node.input[input];
        let elements = statistic.known().ok_or_else(|| format!("its statistic \"{name}\" is not stored"))?;
        if let Some(index) = elements.iter().position(|e| !(e.value.is_finite() && e.value > floor)) {
            return Err(format!("\"{name}\" holds {} at index [{index}]", elements[index].value).into());
        }
    }

    let mut per_channel = |value: &OnnxValue| per_channel(lowering, x, value);
    let (scale, shift) = (per_channel(call.input(1)?)?, per_channel(call.input(2)?)?);
    let (mean, variance) = (per_channel(&mean)?, per_channel(&variance)?);
    let padded = lowering.map("Add", [&variance, &OnnxValue::scalar(x.element_type, epsilon)])?;
    let deviation = lowering.map("Sqrt", [&padded])?;
    let inverse = lowering.map("Reciprocal", [&deviation])?;
    let centred = lowering.map("Sub", [x, &mean])?;
    let normal = lowering.map("Mul", [&centred, &inverse])?;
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
    let grouped =
        lowering.reshape(x, vec![shape[0], groups, shape[1..].iter().product::<usize>() / groups])?;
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

pub(super) fn global_mean(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    mean(lowering, x, &Vec::from_iter(x.axis(2)?..x.rank()))
}
