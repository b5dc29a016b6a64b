//! Each operation's shape rule. What passes here, the later stages can run.

use super::attention::OWN_OPERANDS;
use super::{Graph, NodeId, Op, Window};
use crate::base::limits::{MAX_ELEMENTS, MAX_RANK, MAX_WHOLE};
use crate::base::shape::{broadcast, element_count};

fn require(holds: bool, why: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(why()) }
}

fn require_broadcasts_to(from: &[usize], to: &[usize]) -> Result<(), String> {
    require(broadcast(from, to)? == to, || format!("shape {from:?} does not broadcast to {to:?}"))
}

/// The most taps in a window. They are numbered in `f32`.
const MAX_TAPS: usize = 1 << 24;

/// The shape on the other side of the windows, with the channels unchanged.
fn windowed(x: &[usize], windows: &[Window], transposed: bool) -> Result<Vec<usize>, String> {
    let side = |window: &Window, small: bool| if small { window.count } else { window.len };
    let fits =
        x.len() > 2 && x[2..].iter().copied().eq(windows.iter().map(|window| side(window, transposed)));
    require(fits, || format!("its windows do not fit the shape {x:?}"))?;
    let taps: Vec<usize> = windows.iter().map(|window| window.taps).collect();
    require(element_count(&taps).is_some_and(|count| count <= MAX_TAPS), || {
        format!("its window, of shape {taps:?}, has more than the limit of {MAX_TAPS} elements")
    })?;
    Ok(x[..2].iter().copied().chain(windows.iter().map(|window| side(window, !transposed))).collect())
}

fn convolved(
    x: &[usize],
    filters: &[usize],
    windows: &[Window],
    groups: usize,
    transposed: bool,
) -> Result<Vec<usize>, String> {
    let mut shape = windowed(x, windows, transposed)?;
    let channels = match filters {
        [small, large, taps @ ..]
            if groups > 0 && small % groups == 0 && taps.iter().eq(windows.iter().map(|w| &w.taps)) =>
        {
            Some(if transposed { [*small, large * groups] } else { [large * groups, *small] })
        }
        _ => None,
    };
    let misfit = || format!("filters of shape {filters:?} in {groups} group(s) do not fit the shape {x:?}");
    shape[1] = channels.filter(|[from, _]| *from == x[1]).ok_or_else(misfit)?[1];
    Ok(shape)
}

/// The shape of a product of stacks of matrices.
pub(crate) fn product(a: &[usize], b: &[usize]) -> Result<Vec<usize>, String> {
    match (a, b) {
        ([a @ .., m, k], [b @ .., depth, n]) if k == depth => Ok([broadcast(a, b)?, vec![*m, *n]].concat()),
        _ => Err(format!("shapes {a:?} and {b:?} cannot be multiplied as matrices")),
    }
}

/// The shape of what `indices` pick from `x`, along an axis of `len` elements.
pub(crate) fn indexed(x: &[usize], indices: &[usize], axis: usize, len: usize) -> Result<Vec<usize>, String> {
    require(len <= MAX_WHOLE + 1, || format!("it indexes {len} elements; the limit is {}", MAX_WHOLE + 1))?;
    let misfit = || format!("indices of shape {indices:?} do not fit the shape {x:?}");
    require(x.len() == indices.len(), misfit)?;
    broadcast(&[&x[..axis], &[1], &x[axis + 1..]].concat(), indices).map_err(|_| misfit())
}

pub(super) fn infer(graph: &Graph, op: &Op, operands: &[NodeId]) -> Result<Vec<usize>, String> {
    let shapes: Vec<&[usize]> = operands.iter().map(|&operand| &graph.nodes[operand].shape[..]).collect();
    let arity = match op {
        Op::Input(_) | Op::Parameter(_) | Op::Constant(_) | Op::Statistic(_) => 0..=0,
        Op::Elementwise(function, _) => function.arity()..=function.arity(),
        Op::MatMul | Op::Conv { .. } => 2..=3,
        Op::Gather(_) | Op::Scatter { .. } => 2..=2,
        Op::Resample(_) => 5..=5,
        Op::Attention(attention) => {
            let count = OWN_OPERANDS + attention.extras().count();
            count..=count
        }
        Op::BatchNorm { .. } => 3..=3,
        Op::HashGrid(_) => 3..=4,
        Op::Concat(_) => 1..=usize::MAX,
        _ => 1..=1,
    };
    require(arity.contains(&shapes.len()), || format!("it cannot take {} operands", shapes.len()))?;
    let x = shapes.first().copied().unwrap_or_default();
    let require_axis = |axis: usize| require(axis < x.len(), || format!("shape {x:?} has no axis {axis}"));

    let shape = match op {
        Op::Input(shape) => shape.clone(),
        Op::Parameter(index) => graph.parameters[*index].values.shape().to_vec(),
        Op::Constant(values) | Op::Statistic(values) => values.shape().to_vec(),
        Op::Elementwise(..) => shapes.iter().try_fold(Vec::new(), |shape, other| broadcast(&shape, other))?,
        Op::MatMul | Op::Conv { .. } => {
            let shape = match op {
                Op::Conv { windows, groups, transposed } => {
                    convolved(x, shapes[1], windows, *groups, *transposed)?
                }
                _ => product(x, shapes[1])?,
            };
            if let Some(&bias) = operands.get(2) {
                require_broadcasts_to(shapes[2], &shape)?;
                require(!graph.nodes[bias].varies, || "its bias depends on the input".to_owned())?;
            }
            shape
        }
        Op::Attention(_) => {
            let scores = product(x, shapes[1])?;
            shapes[OWN_OPERANDS..].iter().try_for_each(|extra| require_broadcasts_to(extra, &scores))?;
            product(&scores, shapes[2])?
        }
        Op::Resample(axis) => {
            require_axis(*axis)?;
            [&x[..*axis], &shapes[1][..1], &x[axis + 1..]].concat()
        }
        Op::Gather(axis) => {
            require_axis(*axis)?;
            indexed(x, shapes[1], *axis, x[*axis])?
        }
        Op::Scatter { axis, len, .. } => {
            require_axis(*axis)?;
            let mut shape = indexed(x, shapes[1], *axis, *len)?;
            require_broadcasts_to(x, &shape)?;
            shape[*axis] = *len;
            shape
        }
        Op::Guard(_) | Op::Dropout { .. } => x.to_vec(),
        Op::BatchNorm { .. } => {
            require_axis(1)?;
            require(shapes[1..].iter().all(|&statistic| statistic == [x[1]]), || {
                format!("it has {} channels, but statistics of shapes {:?}", x[1], &shapes[1..])
            })?;
            x.to_vec()
        }
        Op::SumPool(windows) | Op::MaxPool(windows) => windowed(x, windows, false)?,
        Op::HashGrid(lattice) => {
            require(!graph.nodes[operands[1]].varies, || "its table depends on the input".to_owned())?;
            match shapes[..3] {
                [[points @ .., dims], [_, features], [levels, columns]] if *columns == dims + 1 => {
                    let mip = shapes.get(3);
                    require(mip.is_none_or(|&mip| *mip == [points, &[1]].concat()), || {
                        format!("its points of shape {x:?} need one mip level each, not {:?}", shapes[3])
                    })?;
                    [points, &[mip.map_or(*levels, |_| 1) * lattice.width(*dims, *features)]].concat()
                }
                _ => {
                    return Err(format!(
                        "a hash grid cannot look up {x:?} in a table of shape {:?}",
                        shapes[1]
                    ));
                }
            }
        }
        Op::Reshape(shape) => {
            require(element_count(shape) == element_count(x), || {
                format!("cannot reshape {x:?} to {shape:?}")
            })?;
            shape.clone()
        }
        Op::Transpose(order) => {
            let permutes = order.len() == x.len() && (0..x.len()).all(|axis| order.contains(&axis));
            require(permutes, || format!("{order:?} is no order of the axes of {x:?}"))?;
            order.iter().map(|&axis| x[axis]).collect()
        }
        Op::Slice(ranges) => {
            let inside = ranges.len() == x.len()
                && ranges.iter().zip(x).all(|(range, &len)| {
                    let last = range.start as i128 + range.step as i128 * (range.len as i128 - 1);
                    range.step != 0
                        && range.step.unsigned_abs() <= MAX_ELEMENTS
                        && (range.len == 0 || range.start < len && (0..len as i128).contains(&last))
                });
            require(inside, || format!("the slice lies outside shape {x:?}"))?;
            ranges.iter().map(|range| range.len).collect()
        }
        Op::Expand(shape) => {
            require_broadcasts_to(x, shape)?;
            shape.clone()
        }
        Op::Concat(axis) => {
            require_axis(*axis)?;
            let mut shape = x.to_vec();
            for other in &shapes[1..] {
                let fits = other.len() == x.len() && (0..x.len()).all(|a| a == *axis || other[a] == x[a]);
                require(fits, || format!("shapes {x:?} and {other:?} cannot be joined on axis {axis}"))?;
                shape[*axis] += other[*axis];
            }
            shape
        }
        Op::Sum(axes) | Op::Max(axes) => {
            axes.iter().try_for_each(|&axis| require_axis(axis))?;
            x.iter().enumerate().map(|(axis, &len)| if axes.contains(&axis) { 1 } else { len }).collect()
        }
        Op::MaxMin => {
            require(x.last().is_some_and(|len| len % 2 == 0), || {
                format!("MaxMin sorts pairs, but the last axis of {x:?} is not even")
            })?;
            x.to_vec()
        }
        Op::Softmax(axis) | Op::LogSoftmax(axis) | Op::Normalize { first_axis: axis, .. } => {
            require_axis(*axis)?;
            x.to_vec()
        }
    };
    require(shape.len() <= MAX_RANK, || {
        format!("its result has {} axes; the limit is {MAX_RANK}", shape.len())
    })?;
    require(!shape.contains(&0), || format!("its result, of shape {shape:?}, is empty"))?;
    require(element_count(&shape).is_some_and(|count| count <= MAX_ELEMENTS), || {
        format!("its result, of shape {shape:?}, has more than the limit of {MAX_ELEMENTS} elements")
    })?;
    Ok(shape)
}
