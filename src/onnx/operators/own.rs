//! nilgrad's own operators. The domain's opset version is the version of their format.

use crate::builder::Attribute;
use crate::graph::Op;
use crate::onnx::call::Call;
use crate::onnx::lowering::Lowering;
use crate::onnx::proto::{FunctionProto, NodeProto, OperatorSetId};
use crate::onnx::value::Lowered;

pub(crate) const DOMAIN: &str = "nilgrad";
pub(crate) const VERSION: i64 = 1;
/// The metadata entry that lists, as JSON, the weights which training keeps orthogonal.
pub(crate) const ORTHOGONAL_KEY: &str = "nilgrad.orthogonal";

pub(super) fn max_min(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    lowering.along(Op::MaxMin, x, &[x.axis(-1)?])
}

/// Adds the domain to `opsets` if `nodes` use it. Returns definitions in standard operators, by
/// which other runtimes can run those nodes.
pub(crate) fn declare(nodes: &[NodeProto], opsets: &mut Vec<OperatorSetId>) -> Vec<FunctionProto> {
    let standard = opsets.clone();
    let own = || nodes.iter().filter(|node| node.domain == DOMAIN);
    if own().next().is_some() {
        opsets.push(OperatorSetId { domain: DOMAIN.to_owned(), version: VERSION });
    }
    let function = || FunctionProto {
        name: "MaxMin".to_owned(),
        domain: DOMAIN.to_owned(),
        input: vec!["x".to_owned()],
        output: vec!["y".to_owned()],
        node: max_min_body(),
        opset_import: standard,
        ..FunctionProto::default()
    };
    own().any(|node| node.op_type == "MaxMin").then(function).into_iter().collect()
}

fn max_min_body() -> Vec<NodeProto> {
    let node =
        |output: &str, op_type: &str, inputs: &[&str], attribute: Option<(&str, Attribute)>| NodeProto {
            input: inputs.iter().map(|&name| name.to_owned()).collect(),
            output: vec![output.to_owned()],
            op_type: op_type.to_owned(),
            attribute: attribute.map(|(name, value)| value.named(name)).into_iter().collect(),
            ..NodeProto::default()
        };
    vec![
        node("two", "Constant", &[], Some(("value_ints", [-1, 2].into()))),
        node("last", "Constant", &[], Some(("value_ints", [1].into()))),
        node("pairs", "Reshape", &["x", "two"], None),
        node("larger", "ReduceMax", &["pairs", "last"], None),
        node("smaller", "ReduceMin", &["pairs", "last"], None),
        node("sorted", "Concat", &["larger", "smaller"], Some(("axis", 1.into()))),
        node("shape", "Shape", &["x"], None),
        node("y", "Reshape", &["sorted", "shape"], None),
    ]
}
