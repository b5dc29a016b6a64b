//! Follows the numbers of the rows from a Range to the indices that they end in.
//!
//! Exporters write `mask[arange(n), i]` with those numbers, though each row only reads itself. An operator
//! that is linear is applied twice: to the first row's values, and to the step from one row to the next.

use super::lower_plainly;
use crate::graph::function::Function;
use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::rows::USES_BATCH_SIZE;
use crate::model::onnx::value::{Lowered, OnnxValue, Source};

/// The first row's values, and the step, which is 0 for a value that does not count rows.
pub(super) fn split(lowering: &mut Lowering, x: &OnnxValue) -> Lowered<(OnnxValue, Option<OnnxValue>)> {
    match &x.source {
        Source::Counting(counting) => Ok((counting.first.clone(), counting.step.clone())),
        _ => Ok((x.clone(), Some(lowering.like(x, 0.0)?))),
    }
}

pub(super) fn counts(x: &OnnxValue) -> bool {
    matches!(x.source, Source::Counting(_))
}

/// `None` unless an input counts the rows, and the operator passes that on.
pub(super) fn lower(lowering: &mut Lowering, call: &Call) -> Lowered<Option<OnnxValue>> {
    let counting =
        Vec::from_iter((0..call.inputs.len()).filter(|&input| call.optional(input).is_some_and(counts)));
    let name = &call.node.op_type[..];
    // The inputs in which it is linear.
    let linear = match (name, &counting[..]) {
        (_, []) | ("Gather" | "GatherND" | "ScatterND" | "CastLike", [1]) | ("Shape" | "Size", _) => {
            return Ok(None);
        }
        ("Add" | "Sub" | "Concat", _) => Vec::from_iter(0..call.inputs.len()),
        ("Mul", [_]) => counting.clone(),
        ("Identity" | "Cast" | "CastLike" | "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze", [0])
        | ("Transpose" | "Slice" | "Expand" | "Tile", [0]) => counting.clone(),
        // Its shape can still be read.
        _ if Function::named(name).is_some() => Vec::new(),
        _ => return Err(USES_BATCH_SIZE),
    };
    let mut firsts = call.clone();
    let mut steps = call.clone();
    for &input in counting.iter().chain(&linear) {
        let (first, step) = split(lowering, call.input(input)?)?;
        firsts.inputs[input] = Some(first);
        steps.inputs[input] = step;
    }
    let first = lower_plainly(lowering, &firsts)?.remove(0);
    let has_step = !linear.is_empty() && linear.iter().all(|&input| steps.inputs[input].is_some());
    let step = has_step.then(|| lower_plainly(lowering, &steps)).transpose()?.map(|mut all| all.remove(0));
    Ok(Some(OnnxValue::counting(first, step.filter(|step| step.element_type.is_integer()))))
}
