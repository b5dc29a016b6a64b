//! Computes operations on constants at import. This is what resolves shape arithmetic.

use super::tensor::checked_count;
use super::value::{Element, OnnxValue, Origin};
use crate::base::shape::broadcast;
use crate::graph::{Op, shapes};
use crate::program::View;

/// A shape and its elements; `None` where the work is left to the graph.
pub(crate) type Folded = Option<(Vec<usize>, Vec<Element>)>;

/// `op`, if its operands are known and its result has at most `limit` elements. The caller has checked that
/// an operation which moves elements fits them.
pub(crate) fn fold(op: &Op, operands: &[OnnxValue], limit: usize) -> Result<Folded, String> {
    let known: Option<Vec<_>> = operands.iter().map(OnnxValue::known).collect();
    let (Some(known), Some(x)) = (known, operands.first()) else { return Ok(None) };
    let with_len = |axes: &[usize], len: usize| {
        Vec::from_iter((0..x.rank()).map(|axis| if axes.contains(&axis) { len } else { x.shape[axis] }))
    };
    let shape: Vec<usize> = match op {
        Op::Elementwise(function, _) if function.arity() == operands.len() => {
            operands.iter().try_fold(Vec::new(), |shape, operand| broadcast(&shape, &operand.shape))?
        }
        Op::Reshape(shape) | Op::Expand(shape) => shape.clone(),
        Op::Transpose(order) => order.iter().map(|&axis| x.shape[axis]).collect(),
        Op::Slice(ranges) => ranges.iter().map(|range| range.len).collect(),
        Op::Concat(axis) => with_len(&[*axis], operands.iter().map(|part| part.shape[*axis]).sum()),
        Op::Sum(axes) | Op::Max(axes) => with_len(axes, 1),
        Op::Gather(axis) => shapes::indexed(&x.shape, &operands[1].shape, *axis, x.shape[*axis])?,
        Op::Guard(bounds) if known[0].iter().all(|element| bounds.holds(element.value)) => x.shape.clone(),
        _ => return Ok(None),
    };
    let count = checked_count(&shape)?;
    if count > limit {
        return Ok(None);
    }
    if count == 0 {
        return Ok(Some((shape, Vec::new())));
    }
    // Each element's number in an operand, as its value.
    let numbers = |x: &OnnxValue| View::counting(&x.shape, 0, 1);
    let at = |view: &View, index: usize| view.read.at.at(index, &view.dims) as usize;
    let moved = |view: View| (0..count).map(|index| known[0][at(&view, index)]).collect();
    let elements = match op {
        Op::Elementwise(function, settings) => {
            let evaluate = function.evaluator(*settings);
            let views = Vec::from_iter(operands.iter().map(|x| numbers(x).broadcast(&shape)));
            let element = |index: usize| {
                let arguments =
                    [0, 1, 2].map(|n| views.get(n).map_or(Element::plain(0.0), |v| known[n][at(v, index)]));
                Element {
                    value: evaluate(arguments.map(|e| e.value)),
                    origin: origin(function.name, arguments.map(|e| e.origin)),
                }
            };
            (0..count).map(element).collect()
        }
        Op::Expand(_) => moved(numbers(x).broadcast(&shape)),
        Op::Transpose(order) => moved(numbers(x).transposed(order)),
        Op::Slice(ranges) => moved(numbers(x).sliced(ranges)),
        Op::Concat(axis) => {
            let blocks: usize = shape[..*axis].iter().product();
            let parts = |block| {
                known.iter().flat_map(move |all| &all[block * (all.len() / blocks)..][..all.len() / blocks])
            };
            (0..blocks).flat_map(parts).copied().collect()
        }
        Op::Sum(_) | Op::Max(_) => {
            let sums = matches!(op, Op::Sum(_));
            let mut results = vec![Element::plain(if sums { 0.0 } else { f64::NEG_INFINITY }); count];
            let places = View::counting(&shape, 0, 1).broadcast(&x.shape);
            for (index, next) in known[0].iter().enumerate() {
                let result = &mut results[at(&places, index)];
                if sums {
                    result.value += next.value;
                } else if next.value > result.value || next.value.is_nan() {
                    result.value = next.value;
                }
                result.origin = origin("", [result.origin, next.origin, Origin::Fixed]);
            }
            results
        }
        Op::Gather(axis) => {
            let first = numbers(x).along(*axis, 0, 1, 1).broadcast(&shape);
            let indices = numbers(&operands[1]).broadcast(&shape);
            let stride = numbers(x).read.at.strides[*axis];
            let index =
                |element: usize| (known[1][at(&indices, element)].value as usize).min(x.shape[*axis] - 1);
            (0..count)
                .map(|element| known[0][at(&first, element) + index(element) * stride as usize])
                .collect()
        }
        _ => known[0].to_vec(),
    };
    Ok(Some((shape, elements)))
}

/// Exporters write a length as (batch × length) / batch, which does not depend on the batch.
fn origin(function: &str, operands: [Origin; 3]) -> Origin {
    use Origin::{Batch, BatchMultiple, Fixed};
    match (function, operands) {
        (_, [Fixed, Fixed, Fixed]) | ("Div" | "FloorDiv", [BatchMultiple, BatchMultiple, _]) => Fixed,
        ("Mul", [BatchMultiple, Fixed, _] | [Fixed, BatchMultiple, _]) => BatchMultiple,
        _ => Batch,
    }
}
