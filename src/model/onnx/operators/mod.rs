//! What each ONNX operator means. [`table`] lists them.

mod attention;
mod constants;
mod control;
mod counting;
mod definitions;
mod einsum;
mod elementwise;
mod indexing;
mod legacy;
mod losses;
mod movement;
mod norms;
pub(crate) mod own;
mod pad;
mod picking;
mod products;
mod ranking;
mod recurrent;
mod reductions;
mod resize;
mod sampling;
mod sequences;
pub(crate) mod table;
mod windows;

use super::call::{Call, STATIC_SHAPES};
use super::lowering::Lowering;
use super::proto::{AttributeProto, NodeProto, is_standard};
use super::value::{Element, Lowered, OnnxValue, Source, require};
use crate::base::Error;
use crate::base::limits::MAX_WHOLE;
use crate::graph::function::{Function, Gain};
use table::{Lower, row};

/// The operators, beside element-wise functions, whose result can be a larger integer than any of their operands.
#[rustfmt::skip]
const ARITHMETIC: &[&str] = &[
    "Mod", "Sum", "MatMul", "Gemm", "Einsum", "CumSum", "CumProd", "ReduceSum", "ReduceProd", "ReduceL1",
    "ReduceSumSquare",
];

/// Whether a node can compute an integer that is none of its operands' elements.
fn computes(node: &NodeProto) -> bool {
    match function(node) {
        Some(function) => !matches!(function.gain, Gain::Choice),
        None => {
            let adds =
                |given: &AttributeProto| given.name == "reduction" && given.s.as_deref() == Some(b"add");
            ARITHMETIC.contains(&&*node.op_type) || node.attribute.iter().any(adds)
        }
    }
}

/// The element-wise function that a node is, and no more.
fn function(node: &NodeProto) -> Option<&'static Function> {
    Function::named(&node.op_type).filter(|function| !function.internal && is_standard(&node.domain))
}

pub(crate) fn is_supported(node: &NodeProto) -> bool {
    row(node).is_some() || function(node).is_some()
}

/// Why an operator is not supported, and what to do.
pub(crate) fn advice(name: &str) -> &'static str {
    let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    match name {
        "NonZero" | "Unique" | "Compress" | "NonMaxSuppression" => STATIC_SHAPES,
        _ if has(&["Quantize", "QLinear", "Integer", "NBits"]) => {
            "quantised models have no gradient; use the float one"
        }
        _ if has(&["Random", "Bernoulli", "Multinomial"]) => {
            "it draws random numbers; make them an input of the model"
        }
        _ if has(&["."]) => "it is not standard ONNX; export the model with no runtime's own optimisations",
        _ => "write that step with the operators of docs/models.md, or move it out of the model",
    }
}

/// The values of a node's outputs, or of the first few.
pub(crate) fn lower(lowering: &mut Lowering, mut call: Call) -> Lowered<Vec<OnnxValue>> {
    legacy::upgrade(lowering, &mut call)?;
    if let Some(result) = counting::lower(lowering, &call)? {
        return Ok(vec![result]);
    }
    lower_plainly(lowering, &call)?.into_iter().map(|result| settle(lowering, &call, result)).collect()
}

fn lower_plainly(lowering: &mut Lowering, call: &Call) -> Lowered<Vec<OnnxValue>> {
    let name = &call.node.op_type;
    let has_sequence = call.inputs.iter().flatten().any(|x| matches!(x.source, Source::Sequence(_)));
    let takes_sequence =
        name.contains("Sequence") && !name.ends_with("eSequence") && name != "SplitToSequence";
    require(!has_sequence || takes_sequence || matches!(&name[..], "Loop" | "Identity"), || {
        format!("{name} cannot take a sequence")
    })?;
    let check = |inputs: usize, attributes: &[&str]| {
        require(call.inputs.len() <= inputs, || format!("{name} cannot take {} inputs", call.inputs.len()))?;
        call.node.attribute.iter().try_for_each(|given| {
            require(attributes.contains(&&*given.name) || legacy::has(call, &given.name), || {
                format!("{name} has no attribute \"{}\"", given.name)
            })
        })
    };
    if let Some((_, inputs, attributes, lower)) = row(call.node) {
        check(*inputs, attributes)?;
        return match lower {
            Lower::One(lower) => Ok(vec![lower(lowering, call)?]),
            Lower::Many(lower) => lower(lowering, call),
        };
    }
    let unsupported = || format!("{name} (node \"{}\"): {}", call.node.label(), advice(name));
    let function = function(call.node).ok_or_else(|| Error::Unsupported(vec![unsupported()]))?;
    let attributes: Vec<&str> = function.settings.iter().map(|(name, _)| *name).collect();
    check(function.arity(), &attributes)?;
    let mut settings = [0.0; 2];
    for (setting, (name, default)) in settings.iter_mut().zip(function.settings) {
        // The settings of a test are flags.
        *setting = match function.gives_truth {
            true => call.flag(name, *default != 0.0)?.into(),
            false => call.float(name, *default)?,
        };
    }
    let operands = call.operands()?;
    if let [a, b] = &operands[..] {
        let types = [a.element_type, b.element_type];
        let alike = types[0] == types[1] || types.iter().all(|kind| kind.is_float());
        require(alike, || format!("its operands have the types {types:?}; one needs a Cast"))?;
    }
    Ok(vec![lowering.elementwise(name, settings, operands)?])
}

/// Holds a result to its type: a constant is rounded to it, and integers are guarded against rounding.
fn settle(lowering: &mut Lowering, call: &Call, result: OnnxValue) -> Lowered {
    let kind = result.element_type;
    if let Some(elements) = result.known() {
        let rounded = |element: &Element| Element { value: kind.round(element.value), ..*element };
        if elements.iter().all(|element| rounded(element) == *element) {
            return Ok(result);
        }
        let constant =
            OnnxValue::constant(kind, result.shape.clone(), elements.iter().map(rounded).collect());
        return Ok(OnnxValue { places: result.places, ..constant });
    }
    if !kind.is_integer() || !computes(call.node) {
        return Ok(result);
    }
    let constants = call.inputs.iter().flatten().filter_map(OnnxValue::known).flatten();
    if let Some(large) = constants.map(|element| element.value).find(|value| value.abs() > MAX_WHOLE as f64) {
        return Err(format!("it computes with {large}, but integers are exact only up to {MAX_WHOLE}").into());
    }
    lowering.kept_exact(&result)
}
