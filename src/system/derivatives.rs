//! Each operation's backward rule. A weight layer's rule for its input is its Wᵀ.

use super::forward::{Forward, swap_pairs};
use super::indexing::{resample, scatter_sum};
use super::noise::masked;
use super::norms::Sample;
use super::products::product_gradient;
use super::windows::Sliding;
use super::{attention, grid};
use crate::base::shape::Range;
use crate::graph::function::Point;
use crate::graph::{Graph, NodeId, Op};
use crate::program::formula::Expr;
use crate::program::{Over, View, Writer, common_dims};

/// The gradients that the operands with these numbers get from a node's `g`.
pub(super) fn derivatives(
    w: &mut Writer,
    graph: &Graph,
    forward: &Forward,
    id: NodeId,
    numbers: &[usize],
    g: &View,
) -> Vec<View> {
    let node = &graph.nodes[id];
    let Op::Attention(layout) = &node.op else {
        return numbers.iter().map(|&number| derivative(w, graph, forward, id, number, g)).collect();
    };
    let over_rows = |&number: &usize| (number, node.batched && !graph.nodes[node.operands[number]].batched);
    let wanted: Vec<(usize, bool)> = numbers.iter().map(over_rows).collect();
    attention::backward(w, layout, (&forward.operands(node), &forward.attended[&id]), &wanted, g)
}

fn derivative(w: &mut Writer, graph: &Graph, forward: &Forward, id: NodeId, number: usize, g: &View) -> View {
    let node = &graph.nodes[id];
    let target = &graph.nodes[node.operands[number]];
    let operands = forward.operands(node);
    let out = &forward.values[id];
    let saved = &forward.saved[id];
    let rows = node.batched && !target.batched;
    match &node.op {
        Op::Input(_) | Op::Parameter(_) | Op::Constant(_) | Op::Statistic(_) => {
            unreachable!("leaves have no operands")
        }
        Op::Guard(_) => unreachable!("whole numbers take no gradient"),
        Op::Attention(_) => unreachable!("its operands get their gradients together"),
        Op::Elementwise(function, settings) => {
            let rule = function.pulls[number].expect("the operand is differentiable");
            let views = [&operands[..], &[out, saved.first().unwrap_or(out), g]].concat();
            sum_to(w, &target.shape, rows, &views, |v| rule(Point::new(v, function.arity(), *settings)))
        }
        Op::MatMul if number < 2 => product_gradient(w, [operands[0], operands[1]], number, g, rows),
        Op::Resample(axis) => resample(w, g, *axis, &operands[3..]),
        // Each line gives one element, as for a label, so nothing has to be summed.
        Op::Gather(axis)
            if !rows && node.shape == [&target.shape[..*axis], &[1], &target.shape[axis + 1..]].concat() =>
        {
            let places = View::index(&target.shape, *axis);
            w.map(&[&places, operands[1], g], |v| v[0].equals(v[1]).select(v[2], 0.0))
        }
        Op::Gather(axis) => scatter_sum(w, &target.shape, (*axis, rows), g, operands[1]),
        Op::Scatter { axis, max: false, .. } => {
            let picked = w.gather(g, *axis, operands[1]);
            sum_to(w, &target.shape, rows, &[&picked], |v| v[0])
        }
        Op::Scatter { axis, max: true, .. } => {
            let ties = scatter_sum(w, &node.shape, (*axis, false), &saved[0], operands[1]);
            let [g, ties] = [g, &ties].map(|all| w.gather(all, *axis, operands[1]));
            sum_to(w, &target.shape, rows, &[&saved[0], &g, &ties], |v| v[0] * v[1] / v[2])
        }
        Op::Max(axes) => {
            let ties = w.fold(Over::sum(axes), &[&saved[0]], |v| v[0]);
            w.map(&[&saved[0], g, &ties], |v| v[0] * v[1] / v[2])
        }
        Op::Conv { windows, groups, transposed } if number < 2 => {
            let sliding = Sliding { windows, groups: *groups };
            match (number, transposed) {
                (0, _) => sliding.convolve(w, g, operands[1], !transposed, rows),
                (_, false) => sliding.filter_gradient(w, operands[0], g, rows),
                (_, true) => sliding.filter_gradient(w, g, operands[0], rows),
            }
        }
        Op::SumPool(windows) | Op::MaxPool(windows) => {
            Sliding::by_channel(windows, g).unpool(w, g, saved.first())
        }
        Op::MatMul | Op::Conv { .. } if forward.cancelled.get(id) == Some(&true) => {
            w.map(&[operands[2]], |v| 0.0 * v[0])
        }
        Op::MatMul | Op::Conv { .. } | Op::Expand(_) => sum_to(w, &target.shape, rows, &[g], |v| v[0]),
        Op::HashGrid(lattice) if number == 0 => grid::to_points(w, &operands, *lattice, saved, g),
        Op::HashGrid(lattice) => grid::to_table(w, &operands, *lattice, saved, g, rows),
        Op::Reshape(_) => w.reshape(g, &target.shape),
        Op::Transpose(order) => g.untransposed(order),
        Op::Slice(ranges) => ranges
            .iter()
            .enumerate()
            .fold(g.clone(), |g, (axis, range)| unslice(w, &g, axis, *range, target.shape[axis])),
        Op::Concat(axis) => {
            let start: usize = operands[..number].iter().map(|part| part.dims[*axis]).sum();
            let part = g.along(*axis, start as isize, 1, target.shape[*axis]);
            w.fold(Over::sum(&[]).and_rows(rows), &[&part], |v| v[0])
        }
        Op::Sum(_) => g.broadcast(&target.shape),
        Op::MaxMin => swap_pairs(w, g, &saved[0]),
        Op::Softmax(axis) => softmax_gradient(w, g, out, *axis),
        Op::LogSoftmax(axis) => {
            let sum = w.fold(Over::sum(&[*axis]), &[g], |v| v[0]);
            w.map(&[g, out, &sum], |v| v[0] - v[1].exp() * v[2])
        }
        Op::BatchNorm { .. } if let [scale] = &saved[..] => w.map(&[g, scale], |v| v[0] * v[1]),
        Op::Normalize { .. } | Op::BatchNorm { .. } => Sample::of(node).gradient(w, g, out, &saved[0]),
        Op::Dropout { ratio, .. } => {
            let kept = if saved.is_empty() { g.clone() } else { masked(w, g, saved, *ratio) };
            sum_to(w, &target.shape, rows, &[&kept], |v| v[0])
        }
    }
}

/// A row of scores that are all −∞ has NaN for its weights. Exporters replace those, so they get no gradient,
/// and must then pass none on.
pub(super) fn softmax_gradient(w: &mut Writer, g: &View, out: &View, axis: usize) -> View {
    let mean = w.fold(Over::sum(&[axis]), &[g, out], |v| v[0].select(v[0] * v[1], 0.0));
    w.map(&[g, out, &mean], |v| (v[0] - v[2]).select(v[1] * (v[0] - v[2]), 0.0))
}

/// Undoes broadcasting: sums `rule` to the shape `dims`, and over the rows if `rows`.
pub(super) fn sum_to(
    w: &mut Writer,
    dims: &[usize],
    rows: bool,
    views: &[&View],
    rule: impl for<'a> FnOnce(&[Expr<'a>]) -> Expr<'a>,
) -> View {
    let whole = common_dims(views);
    let sum = w.fold(Over::sum(&broadcast_axes(dims, &whole)).and_rows(rows), views, rule);
    sum.placed(dims, |axis| axis - (whole.len() - dims.len()))
}

/// The axes of `to` along which a tensor of shape `from` is repeated.
pub(super) fn broadcast_axes(from: &[usize], to: &[usize]) -> Vec<usize> {
    let extra = to.len() - from.len();
    (0..to.len()).filter(|&axis| axis < extra || from[axis - extra] != to[axis]).collect()
}

/// Puts `g` back where a slice took it from an axis of length `len`, with zeros elsewhere.
fn unslice(w: &mut Writer, g: &View, axis: usize, range: Range, len: usize) -> View {
    let mut g = g.clone();
    let mut start = range.start as isize;
    if range.step < 0 {
        g = g.along(axis, range.len as isize - 1, -1, range.len);
        start += range.step * (range.len as isize - 1);
    }
    spread(w, &g, axis, range.step.unsigned_abs()).along(axis, -start, 1, len)
}

/// Puts `step − 1` zeros after each element along an axis.
pub(super) fn spread(w: &mut Writer, g: &View, axis: usize, step: usize) -> View {
    if step == 1 || g.dims[axis] == 1 {
        return g.clone();
    }
    let mut dims = g.dims.clone();
    dims.insert(axis + 1, 1);
    let padded = g.placed(&dims, |old| old + usize::from(old > axis)).along(axis + 1, 0, 1, step);
    dims.remove(axis + 1);
    dims[axis] *= step;
    w.reshape(&padded, &dims)
}
