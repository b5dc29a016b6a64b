//! Losses inside the graph.

use crate::graph::{Bounds, Op};
use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::value::{Lowered, OnnxValue, require};

/// NegativeLogLikelihoodLoss, and SoftmaxCrossEntropyLoss, which also gives its log-probabilities.
pub(super) fn loss(lowering: &mut Lowering, call: &Call) -> Lowered<Vec<OnnxValue>> {
    let mut x = call.input(0)?.clone();
    let labels = call.input(1)?;
    let mut shape = lowering.full_shape(&x);
    let classes = shape.remove(x.axis(1)?);
    require(lowering.full_shape(labels) == shape, || format!("its labels must have the shape {shape:?}"))?;
    if call.node.op_type == "SoftmaxCrossEntropyLoss" {
        x = lowering.along(Op::LogSoftmax(1), &x, &[1])?;
    }
    let labels = lowering.new_axis(labels, 1)?;
    let ignored = match call.int("ignore_index")? {
        Some(label) => lowering.with("Equal", &labels, label as f64)?,
        None => lowering.like(&labels, 0.0)?,
    };
    let labels = lowering.filled(&ignored, 0.0, &labels)?;
    let labels = lowering.checked(&labels, Bounds { least: 0.0, ..Bounds::of_axis(classes) })?;
    let weights = match call.optional(2) {
        Some(given) => {
            require(given.shape == [classes], || format!("it needs a weight for each of {classes} classes"))?;
            let given = lowering.setting(call, 2)?;
            let table = lowering.reshape(&given, [vec![1, classes], vec![1; x.rank() - 2]].concat())?;
            lowering.look_up(&table, 1, &labels)?
        }
        None => OnnxValue::scalar(x.element_type, 1.0),
    };
    let at_label = lowering.look_up(&x, 1, &labels)?;
    let negated = lowering.map("Neg", [&at_label])?;
    let weighted = lowering.map("Mul", [&negated, &weights])?;
    let losses = lowering.filled(&ignored, 0.0, &weighted)?;
    let all = Vec::from_iter(0..x.rank());
    let reduction = call.choice("reduction", &["mean", "sum", "none"])?;
    if reduction == "none" {
        return Ok(vec![lowering.without_axes(&losses, &[1])?, x]);
    }
    let mut total = lowering.sum(&losses, &all)?;
    if reduction == "mean" {
        let weights = lowering.filled(&ignored, 0.0, &weights)?;
        let count = lowering.sum(&weights, &all)?;
        total = lowering.map("Div", [&total, &count])?;
    }
    Ok(vec![lowering.reshape(&total, Vec::new())?, x])
}
