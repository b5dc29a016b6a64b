//! nilgrad's own operators. The domain's opset version is the version of their format.

use super::definitions;
use crate::base::bits::BitDepth;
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
/// Version 2 adds `Detach`. Version 3 gives `HashGrid` points of 1 and 4 coordinates, `tile` and `interpolation`,
/// and version 4 its other settings and `MipGrid`.
pub(crate) const VERSION: i64 = 4;
/// A grid's attributes. All but the first two are 0 by default.
pub(crate) const GRID: &[&str] =
    &["resolutions", "table_size", "tile", "interpolation", "per_axis", "wraps", "centred", "bits"];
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

/// HashGrid(points, table), and MipGrid with a mip level for each point. Points outside the unit square or cube are moved
/// onto it, unless the grid wraps.
pub(super) fn hash_grid(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let table = call.input(1)?;
    let last = x.axis(-1)?;
    let dims = x.shape[last];
    let count =
        |value: i64| usize::try_from(value).map_err(|_| format!("a hash grid's sizes cannot be {value}"));
    let resolutions = call.ints("resolutions")?.unwrap_or_default().iter().map(|&value| count(value));
    let resolutions: Vec<usize> = resolutions.collect::<Result<_, _>>()?;
    let cells: Vec<Vec<usize>> = match call.flag("per_axis", false)? {
        true => resolutions.chunks(dims.max(1)).map(<[_]>::to_vec).collect(),
        false => resolutions.iter().map(|&len| vec![len; dims.min(grid::MOST_COORDINATES)]).collect(),
    };
    let number = call.int("interpolation")?.unwrap_or(0);
    let known =
        [Interpolation::Linear, Interpolation::Smoothstep, Interpolation::Nearest, Interpolation::Corners];
    let interpolation = known.into_iter().find(|&kind| kind as i64 == number);
    let lattice = Lattice {
        table_size: count(call.required_int("table_size")?)?,
        tile: Some(count(call.int("tile")?.unwrap_or(0))?).filter(|&side| side > 0),
        interpolation: interpolation
            .ok_or(format!("its interpolation is {number}, but must be 0, 1, 2 or 3"))?,
        wraps: call.flag("wraps", false)?,
        centred: call.flag("centred", false)?,
        bits: call.int("bits")?.filter(|&bits| bits != 0).map(BitDepth::new).transpose()?,
    };
    let (levels, entries) = grid::layout(dims, &cells, lattice)?;
    require(matches!(table.shape[..], [rows, _] if rows == entries), || {
        format!("its table has shape {:?}, but its levels have {entries} entries", table.shape)
    })?;
    let elements = levels.values().iter().map(|&value| Element::plain(value.into())).collect();
    let levels = OnnxValue::constant(Type::F32, levels.shape().to_vec(), elements);
    let inside = match lattice.wraps {
        true => {
            let whole = lowering.map("Floor", [x])?;
            lowering.map("Sub", [x, &whole])?
        }
        false => clipped(lowering, x, 1.0)?,
    };
    let x = across(&inside, &[last])?;
    let places = x.places.clone();
    let mut operands = vec![x, table.clone(), levels];
    if call.node.op_type == "MipGrid" {
        // Mip level 0 is the finest, which is the table's last.
        let finest = cells.len() as f64 - 1.0;
        let raised = lowering.with("Add", call.input(2)?, 0.5)?;
        let nearest = lowering.map("Floor", [&raised])?;
        let mip = clipped(lowering, &nearest, finest)?;
        require(mip.places == places, || "its mip levels do not have the rows of its points".to_owned())?;
        operands.push(lowering.map("Sub", [&OnnxValue::scalar(mip.element_type, finest), &mip])?);
    }
    lowering.apply(Op::HashGrid(lattice), &operands, places)
}

/// `x`, held from 0 to `most`.
fn clipped(lowering: &mut Lowering, x: &OnnxValue, most: f64) -> Lowered {
    let [low, high] = [0.0, most].map(|bound| OnnxValue::scalar(x.element_type, bound));
    lowering.map("Clip", [x, &low, &high])
}

/// Adds the attributes that have a default here, and none in the definition for other runtimes.
pub(crate) fn complete(operator: &str, attributes: &mut Vec<AttributeProto>) {
    for name in &GRID[2..] {
        if ["HashGrid", "MipGrid"].contains(&operator) && attributes.iter().all(|given| given.name != *name) {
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
