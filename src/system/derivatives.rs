//! Each operation's backward rule. A weight layer's rule for its input is its Wᵀ.

use super::forward::{Forward, product_space, swap_pairs, trailing_axes};
use super::grid;
use super::windows::Sliding;
use crate::base::shape::Range;
use crate::graph::function::Point;
use crate::graph::{Graph, NodeId, Op};
use crate::program::formula::Expr;
use crate::program::{Over, View, Writer};

/// The gradient that operand `number` of a node gets from `g`.
pub(super) fn derivative(
    w: &mut Writer,
    graph: &Graph,
    forward: &Forward,
    id: NodeId,
    number: usize,
    g: &View,
) -> View {
    let node = &graph.nodes[id];
    let target = &graph.nodes[node.operands[number]];
    let operands = forward.operands(node);
    let (out, saved) = (&forward.values[id], &forward.saved[id]);
    let rows = node.batched && !target.batched;
    // Broadcasting is undone by summing.
    let summed = |w: &mut Writer, views: &[&View], rule: &dyn for<'e> Fn(&[Expr<'e>]) -> Expr<'e>| {
        let axes = broadcast_axes(&target.shape, &node.shape);
        let sum = w.fold(Over::sum(&axes).and_rows(rows), views, rule);
        let extra = node.shape.len() - target.shape.len();
        sum.placed(&target.shape, |axis| axis - extra)
    };
    match &node.op {
        Op::Input(_) | Op::Parameter(_) | Op::Constant(_) => unreachable!("leaves have no operands"),
        Op::Elementwise(function, settings) => {
            let rule = function.pulls[number].expect("the operand is differentiable");
            let views = [&operands[..], &[out, saved.first().unwrap_or(out), g]].concat();
            summed(w, &views, &|v| rule(Point::new(v, function.arity(), *settings)))
        }
        Op::MatMul | Op::Resample if number < 2 => {
            let (a, b) = product_space(operands[0], operands[1], &node.shape);
            let g = g.placed(&a.dims, |axis| axis);
            let (m, n, k) = (node.shape.len() - 2, node.shape.len() - 1, node.shape.len());
            let (other, own, inner) = if number == 0 { (&b, [m, k], n) } else { (&a, [k, n], m) };
            let stacks = target.shape.len() - 2;
            let axes: Vec<usize> = (m - stacks..m).chain(own).collect();
            let mut folded = broadcast_axes(&target.shape[..stacks], &node.shape[..m]);
            folded.push(inner);
            contract(w, [&g, other], Over::sum(&folded).and_rows(rows), &axes, operands[number])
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
        Op::MatMul | Op::Resample | Op::Conv { .. } | Op::Expand(_) => summed(w, &[g], &|v| v[0]),
        Op::HashGrid(_) if number == 0 => grid::to_points(w, &operands, saved, g),
        Op::HashGrid(_) => grid::to_table(w, &operands, saved, g),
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
        Op::Softmax(axis) => {
            let mean = w.fold(Over::sum(&[*axis]), &[g, out], |v| v[0] * v[1]);
            w.map(&[g, out, &mean], |v| v[1] * (v[0] - v[2]))
        }
        Op::LogSoftmax(axis) => {
            let sum = w.fold(Over::sum(&[*axis]), &[g], |v| v[0]);
            w.map(&[g, out, &sum], |v| v[0] - v[1].exp() * v[2])
        }
        Op::Normalize { first_axis, .. } => {
            // The gradient loses its parts along 1 and along the result, which cannot change.
            let (axes, count) = trailing_axes(node, *first_axis);
            let scale = &saved[0];
            let sum = w.fold(Over::sum(&axes), &[g], |v| v[0]);
            let dot = w.fold(Over::sum(&axes), &[g, out], |v| v[0] * v[1]);
            w.map(&[g, out, &sum, &dot, scale], |v| v[4] * (v[0] - (v[2] + v[1] * v[3]) / count))
        }
    }
}

/// The axes of `to` along which a tensor of shape `from` is repeated.
fn broadcast_axes(from: &[usize], to: &[usize]) -> Vec<usize> {
    let extra = to.len() - from.len();
    (0..to.len()).filter(|&axis| axis < extra || from[axis - extra] != to[axis]).collect()
}

/// Folds the product of two views into a result whose axes are the loop's `axes`. It is laid out
/// in memory as `like` is, so that the gradient of a transposed weight needs no transposing back.
fn contract(w: &mut Writer, factors: [&View; 2], over: Over, axes: &[usize], like: &View) -> View {
    let mut order: Vec<usize> = (0..axes.len()).collect();
    order.sort_by_key(|&axis| std::cmp::Reverse(like.read.at.strides[axis].abs()));
    let mut loops: Vec<usize> = order.iter().map(|&axis| axes[axis]).collect();
    loops.extend((0..factors[0].dims.len()).filter(|axis| !axes.contains(axis)));
    let folded: Vec<usize> = (0..loops.len()).filter(|&place| over.axes.contains(&loops[place])).collect();
    let [a, b] = factors.map(|factor| factor.transposed(&loops));
    let product = w.fold(Over { axes: &folded, ..over }, &[&a, &b], |v| v[0] * v[1]);
    let dims: Vec<usize> = order.iter().map(|&axis| like.dims[axis]).collect();
    w.reshape(&product, &dims).untransposed(&order)
}

/// Puts `g` back where a slice took it from an axis of length `len`, with zeros elsewhere.
fn unslice(w: &mut Writer, g: &View, axis: usize, range: Range, len: usize) -> View {
    let (mut g, mut start) = (g.clone(), range.start as isize);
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
