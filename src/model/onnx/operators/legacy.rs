//! Brings a node of an older opset into the form that its operator has today.

use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::proto::AttributeProto;
use crate::model::onnx::tensor::Type;
use crate::model::onnx::value::{Lowered, OnnxValue, require};

const BROADCASTING: &[&str] =
    &["Add", "Sub", "Mul", "Div", "Pow", "Equal", "Greater", "Less", "And", "Or", "Xor"];

/// Operators, an attribute of theirs, the opset that dropped it, and the input that took its place.
const DROPPED: &[(&[&str], &str, i64, Option<usize>)] = &[
    (&["Squeeze", "Unsqueeze"], "axes", 13, Some(1)),
    (&["Split"], "split", 13, Some(1)),
    (&["Dropout"], "ratio", 12, Some(1)),
    (&["Pad"], "pads", 11, Some(1)),
    (&["Pad"], "value", 11, Some(2)),
    (&["Clip"], "min", 11, Some(1)),
    (&["Clip"], "max", 11, Some(2)),
    (&["Slice"], "starts", 10, Some(1)),
    (&["Slice"], "ends", 10, Some(2)),
    (&["Slice"], "axes", 10, Some(3)),
    (&["TopK"], "k", 10, Some(1)),
    (&["Upsample"], "scales", 9, Some(1)),
    (&["BatchNormalization"], "spatial", 9, None),
    (&["BatchNormalization", "Dropout"], "is_test", 7, None),
    (&["Gemm"], "broadcast", 7, None),
    (BROADCASTING, "broadcast", 7, None),
    (BROADCASTING, "axis", 7, None),
];

fn dropped<'a>(call: &'a Call) -> impl Iterator<Item = (&'static str, Option<usize>)> + 'a {
    let applicable = DROPPED
        .iter()
        .filter(|(operators, _, end, _)| call.opset < *end && operators.iter().any(|op| call.node.is(op)));
    applicable.map(|&(_, attribute, _, input)| (attribute, input))
}

/// Whether the node's operator had this attribute in the file's opset.
pub(super) fn has(call: &Call, attribute: &str) -> bool {
    dropped(call).any(|(name, _)| name == attribute)
}

pub(super) fn upgrade(lowering: &mut Lowering, call: &mut Call) -> Lowered<()> {
    for (name, input) in Vec::from_iter(dropped(call)) {
        let given = call.node.attribute.iter().find(|attribute| attribute.name == name);
        let (Some(given), Some(input)) = (given, input) else { continue };
        call.inputs.resize(call.inputs.len().max(input + 1), None);
        call.inputs[input] = Some(match given.r#type {
            AttributeProto::FLOAT => OnnxValue::scalar(Type::F32, given.f().into()),
            AttributeProto::INT => OnnxValue::scalar(Type::I64, given.i() as f64),
            AttributeProto::FLOATS => {
                OnnxValue::plain(Type::F32, vec![given.floats.len()], given.floats.iter().map(|&x| x.into()))
            }
            _ => OnnxValue::plain(Type::I64, vec![given.ints.len()], given.ints.iter().map(|&x| x as f64)),
        });
    }
    // Before opset 7, the second operand was laid along the first from some axis on.
    let axis = match has(call, "axis") {
        true => call.int("axis")?,
        false => (call.opset < 7 && call.node.is("PRelu") && call.input(0)?.rank() > 1).then_some(1),
    };
    if let Some(axis) = axis {
        let x = call.input(0)?;
        let y = call.input(1)?;
        let end = x.axis(axis)? + y.rank();
        require(end <= x.rank(), || {
            format!("shape {:?} does not fit {:?} from axis {axis}", y.shape, x.shape)
        })?;
        call.inputs[1] = Some(lowering.regroup(y, y.rank()..y.rank(), &vec![1; x.rank() - end])?);
    }
    Ok(())
}
