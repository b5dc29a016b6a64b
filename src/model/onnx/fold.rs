//! Computes operations on small constants at import. This is what resolves shape arithmetic.

use super::tensor::checked_count;
use super::value::{Element, OnnxValue};
use crate::base::limits::MAX_FOLDED;
use crate::base::shape::broadcast;
use crate::graph::Op;
use crate::graph::function::Function;
use crate::program::View;

/// A shape and its elements; `None` where the work is left to the graph.
pub(crate) type Folded = Option<(Vec<usize>, Vec<Element>)>;

/// The functions that exist only for constants.
fn constant_only(name: &str) -> Option<fn([f64; 3]) -> f64> {
    Some(match name {
        "integer Div" => |[x, y, _]| (x / y).trunc(),
        "Mod" => |[x, y, _]| x - y * (x / y).floor(),
        "Mod with fmod" => |[x, y, _]| x % y,
        "Floor" => |[x, ..]| x.floor(),
        "Ceil" => |[x, ..]| x.ceil(),
        "Cast to an integer type" => |[x, ..]| x.trunc(),
        _ => return None,
    })
}

/// The element-wise function `name`, if its operands are known.
pub(crate) fn elementwise(name: &str, settings: [f64; 2], operands: &[OnnxValue]) -> Result<Folded, String> {
    let known: Option<Vec<_>> = operands.iter().map(OnnxValue::known).collect();
    let Some(known) = known else { return Ok(None) };
    let function: Box<dyn Fn([f64; 3]) -> f64> = match (Function::named(name), constant_only(name)) {
        (Some(row), _) if row.arity() == operands.len() => Box::new(row.evaluator(settings)),
        (_, Some(function)) => Box::new(function),
        _ => return Ok(None),
    };
    let shape = operands.iter().try_fold(Vec::new(), |shape, operand| broadcast(&shape, &operand.shape))?;
    let count = checked_count(&shape)?;
    if count > MAX_FOLDED {
        return Ok(None);
    }
    if count == 0 {
        return Ok(Some((shape, Vec::new())));
    }
    let views: Vec<View> =
        operands.iter().map(|x| View::counting(&x.shape, 0, 1).broadcast(&shape)).collect();
    let element = |index: usize| {
        let (mut values, mut from_batch) = ([0.0; 3], false);
        for ((value, elements), view) in values.iter_mut().zip(&known).zip(&views) {
            let element = elements[view.read.at.at(index, &shape) as usize];
            *value = element.value;
            from_batch |= element.from_batch;
        }
        Element { value: function(values), from_batch }
    };
    let elements = (0..count).map(element).collect();
    Ok(Some((shape, elements)))
}

/// An operation that only moves elements, if its operands are known. The caller has checked that
/// it fits them.
pub(crate) fn movement(op: &Op, operands: &[OnnxValue]) -> Result<Folded, String> {
    let known: Option<Vec<_>> = operands.iter().map(OnnxValue::known).collect();
    let (Some(known), Some(x)) = (known, operands.first()) else { return Ok(None) };
    let shape: Vec<usize> = match op {
        Op::Reshape(shape) | Op::Expand(shape) => shape.clone(),
        Op::Transpose(order) => order.iter().map(|&axis| x.shape[axis]).collect(),
        Op::Slice(ranges) => ranges.iter().map(|range| range.len).collect(),
        Op::Concat(axis) => return concat(*axis, operands, &known),
        _ => return Ok(None),
    };
    let count = checked_count(&shape)?;
    if count > MAX_FOLDED {
        return Ok(None);
    }
    if count == 0 {
        return Ok(Some((shape, Vec::new())));
    }
    // Each element's number in the operand, as its value.
    let numbers = View::counting(&x.shape, 0, 1);
    let numbers = match op {
        Op::Expand(_) => numbers.broadcast(&shape),
        Op::Transpose(order) => numbers.transposed(order),
        Op::Slice(ranges) => numbers.sliced(ranges),
        _ => View::counting(&shape, 0, 1),
    };
    let elements = (0..count).map(|index| known[0][numbers.read.at.at(index, &shape) as usize]).collect();
    Ok(Some((shape, elements)))
}

fn concat(axis: usize, operands: &[OnnxValue], known: &[&[Element]]) -> Result<Folded, String> {
    let mut shape = operands[0].shape.clone();
    shape[axis] = operands.iter().map(|operand| operand.shape[axis]).sum();
    let count = checked_count(&shape)?;
    if count > MAX_FOLDED {
        return Ok(None);
    }
    let blocks = if count == 0 { 0 } else { shape[..axis].iter().product() };
    let mut elements = Vec::with_capacity(count);
    for block in 0..blocks {
        for part in known {
            let len = part.len() / blocks;
            elements.extend_from_slice(&part[block * len..][..len]);
        }
    }
    Ok(Some((shape, elements)))
}
