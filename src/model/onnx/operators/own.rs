//! nilgrad's own operators. The domain's opset version is the version of their format.

use super::definitions;
use crate::graph::Op;
use crate::graph::grid::{self, Interpolation, Lattice};
use crate::model::onnx::attribute::Attribute;
use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::proto::{AttributeProto, FunctionProto, NodeProto, OperatorSetId};
use crate::model::onnx::rows::across;
use crate::model::onnx::tensor::Type;
use crate::model::onnx::value::{Element, Lowered, OnnxValue, require};

pub(crate) const DOMAIN: &str = "nilgrad";
/// Version 2 adds `Detach`. Version 3 gives `HashGrid` points of 1 and 4 coordinates, `tile` and `interpolation`.
pub(crate) const VERSION: i64 = 3;
/// The metadata entry that lists, as JSON, the weights which training keeps orthogonal.
pub(crate) const ORTHOGONAL_KEY: &str = "nilgrad.orthogonal";

/// Passes its input on, and no gradient back.
pub(super) fn detach(lowering: &mut Lowering, call: &Call) -> Lowered {
    lowering.map("Detach", [call.input(0)?])
}

pub(super) fn max_min(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    lowering.along(Op::MaxMin, x, &[x.axis(-1)?])
}

/// HashGrid(points, table). Points outside the unit square or cube are moved onto it.
pub(super) fn hash_grid(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let table = call.input(1)?;
    let last = x.axis(-1)?;
    let count =
        |value: i64| usize::try_from(value).map_err(|_| format!("a hash grid's sizes cannot be {value}"));
    let resolutions = call.ints("resolutions")?.unwrap_or_default().iter().map(|&value| count(value));
    let resolutions: Vec<usize> = resolutions.collect::<Result<_, _>>()?;
    let table_size = count(call.required_int("table_size")?)?;
    let tile = Some(count(call.int("tile")?.unwrap_or(0))?).filter(|&side| side > 0);
    let number = call.int("interpolation")?.unwrap_or(0);
    let known = [Interpolation::Linear, Interpolation::Smoothstep, Interpolation::Nearest];
    let interpolation = known.into_iter().find(|&kind| kind as i64 == number);
    let interpolation =
        interpolation.ok_or(format!("its interpolation is {number}, but must be 0, 1 or 2"))?;
    let lattice = Lattice { table_size, tile, interpolation };
    let (levels, entries) = grid::layout(x.shape[last], &resolutions, lattice)?;
    require(matches!(table.shape[..], [rows, _] if rows == entries), || {
        format!("its table has shape {:?}, but its levels have {entries} entries", table.shape)
    })?;
    let elements = levels.values().iter().map(|&value| Element::plain(value.into())).collect();
    let levels = OnnxValue::constant(Type::F32, levels.shape().to_vec(), elements);
    let [low, high] = [0.0, 1.0].map(|bound| OnnxValue::scalar(x.element_type, bound));
    let x = across(&lowering.map("Clip", [x, &low, &high])?, &[last])?;
    let places = x.places.clone();
    lowering.apply(Op::HashGrid(lattice), &[x, table.clone(), levels], places)
}

/// Adds the attributes that have a default here, and none in the definition for other runtimes.
pub(crate) fn complete(operator: &str, attributes: &mut Vec<AttributeProto>) {
    for name in ["tile", "interpolation"] {
        if operator == "HashGrid" && attributes.iter().all(|given| given.name != name) {
            attributes.push(Attribute::Int(0).named(name));
        }
    }
}

/// Adds the domain to `opsets` if `nodes` use it. Returns definitions in standard operators, by
/// which other runtimes can run those nodes.
pub(crate) fn declare(nodes: &[NodeProto], opsets: &mut Vec<OperatorSetId>) -> Vec<FunctionProto> {
    let standard = opsets.clone();
    let nilgrad_nodes = || nodes.iter().filter(|node| node.domain == DOMAIN);
    if nilgrad_nodes().next().is_some() {
        opsets.push(OperatorSetId { domain: DOMAIN.to_owned(), version: VERSION });
    }
    let used = definitions::all(&standard).into_iter();
    used.filter(|function| nilgrad_nodes().any(|node| node.op_type == function.name)).collect()
}
