//! Computes operations on small constants at import. This is what resolves shape arithmetic.

use super::limits::MAX_FOLDED;
use super::tensor::checked_count;
use super::value::{Element, OnnxValue};
use crate::base::shape::broadcast;
use crate::graph::Op;

/// A shape and its elements; `None` where the work is left to the graph.
pub(crate) type Folded = Option<(Vec<usize>, Vec<Element>)>;

/// The element-wise functions that can be folded, with their numbers of operands.
type Scalar = (usize, fn([f64; 3]) -> f64);

fn scalar(name: &str) -> Option<Scalar> {
    Some(match name {
        "Add" => (2, |[x, y, _]| x + y),
        "Sub" => (2, |[x, y, _]| x - y),
        "Mul" => (2, |[x, y, _]| x * y),
        "Div" => (2, |[x, y, _]| x / y),
        "integer Div" => (2, |[x, y, _]| (x / y).trunc()),
        "Mod" => (2, |[x, y, _]| x - y * (x / y).floor()),
        "Mod with fmod" => (2, |[x, y, _]| x % y),
        "Pow" => (2, |[x, y, _]| x.powf(y)),
        "Min" => (2, |[x, y, _]| x.min(y)),
        "Max" => (2, |[x, y, _]| x.max(y)),
        "Clip" => (3, |[x, y, z]| x.max(y).min(z)),
        "Neg" => (1, |[x, ..]| -x),
        "Abs" => (1, |[x, ..]| x.abs()),
        "Sqrt" => (1, |[x, ..]| x.sqrt()),
        "Reciprocal" => (1, |[x, ..]| x.recip()),
        "Floor" => (1, |[x, ..]| x.floor()),
        "Ceil" => (1, |[x, ..]| x.ceil()),
        "Cast to an integer type" => (1, |[x, ..]| x.trunc()),
        "Equal" => (2, |[x, y, _]| (x == y).into()),
        "Greater" => (2, |[x, y, _]| (x > y).into()),
        "GreaterOrEqual" => (2, |[x, y, _]| (x >= y).into()),
        "Less" => (2, |[x, y, _]| (x < y).into()),
        "LessOrEqual" => (2, |[x, y, _]| (x <= y).into()),
        "Not" => (1, |[x, ..]| (x == 0.0).into()),
        "And" => (2, |[x, y, _]| (x != 0.0 && y != 0.0).into()),
        "Or" => (2, |[x, y, _]| (x != 0.0 || y != 0.0).into()),
        "Xor" => (2, |[x, y, _]| (x != y).into()),
        "Where" => (3, |[x, y, z]| if x != 0.0 { y } else { z }),
        _ => return None,
    })
}

/// The element-wise function `name`, if it is one of those above and its operands are known.
pub(crate) fn elementwise(name: &str, operands: &[OnnxValue]) -> Result<Folded, String> {
    let known: Option<Vec<_>> = operands.iter().map(OnnxValue::known).collect();
    let (Some(known), Some((arity, function))) = (known, scalar(name)) else { return Ok(None) };
    let shape = operands.iter().try_fold(Vec::new(), |shape, operand| broadcast(&shape, &operand.shape))?;
    let count = checked_count(&shape)?;
    if arity != operands.len() || count > MAX_FOLDED {
        return Ok(None);
    }
    let strides: Vec<_> = operands.iter().map(|operand| broadcast_strides(&operand.shape, &shape)).collect();
    let element = |index: usize| {
        let (mut values, mut from_batch) = ([0.0; 3], false);
        for ((value, elements), strides) in values.iter_mut().zip(&known).zip(&strides) {
            let element = elements[offset(index, &shape, strides) as usize];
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
    let own = strides(&x.shape);
    let (shape, start, strides): (Vec<usize>, isize, Vec<isize>) = match op {
        Op::Reshape(shape) => (shape.clone(), 0, strides(shape)),
        Op::Expand(shape) => (shape.clone(), 0, broadcast_strides(&x.shape, shape)),
        Op::Transpose(order) => {
            let (shape, strides) = order.iter().map(|&axis| (x.shape[axis], own[axis])).unzip();
            (shape, 0, strides)
        }
        Op::Slice(ranges) => (
            ranges.iter().map(|range| range.len).collect(),
            ranges.iter().zip(&own).map(|(range, stride)| range.start as isize * stride).sum(),
            ranges.iter().zip(&own).map(|(range, stride)| range.step * stride).collect(),
        ),
        Op::Concat(axis) => return concat(*axis, operands, &known),
        _ => return Ok(None),
    };
    let count = checked_count(&shape)?;
    if count > MAX_FOLDED {
        return Ok(None);
    }
    let elements = (0..count).map(|index| known[0][(start + offset(index, &shape, &strides)) as usize]);
    let elements = elements.collect();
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

/// Row-major strides. They saturate for a shape beyond the limits, which is refused before any is used.
fn strides(shape: &[usize]) -> Vec<isize> {
    let product = |lens: &[usize]| lens.iter().fold(1_isize, |all, &len| all.saturating_mul(len as isize));
    (1..=shape.len()).map(|next| product(&shape[next..])).collect()
}

fn broadcast_strides(from: &[usize], to: &[usize]) -> Vec<isize> {
    let own = strides(from).into_iter().zip(from).map(|(stride, &len)| if len == 1 { 0 } else { stride });
    std::iter::repeat_n(0, to.len() - from.len()).chain(own).collect()
}

/// Where `strides` put element number `index` of `shape`.
fn offset(mut index: usize, shape: &[usize], strides: &[isize]) -> isize {
    let mut offset = 0;
    for (len, stride) in shape.iter().zip(strides).rev() {
        offset += (index % len) as isize * stride;
        index /= len;
    }
    offset
}
