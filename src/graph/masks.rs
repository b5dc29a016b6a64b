//! Finds the scores of an attention that its masks shut whatever the inputs are. It bounds each tile of scores, so
//! it sees a causal or sliding mask however an exporter has spelled that.

use std::ops::Range;

use super::intervals::{Interval, UNIT, elementwise, hull};
use super::{Graph, NodeId, Op};
use crate::program::attending::{Band, TILE};

const FINITE: Interval = [f32::MIN as f64, f32::MAX as f64];
/// Scores beyond this have no digits left for a softmax.
const SCORES: Interval = [-1e20, 1e20];
/// Beside any open score, one below this gets no weight.
pub(crate) const SHUT: f64 = -1e30;
/// The most nodes that are looked at for one bound.
const VISITS: usize = 128;

/// Some queries and some keys.
type Region = [Range<usize>; 2];

/// The open tiles of the scores in node `masked`, which follow from those in `raw`.
pub(crate) fn band(graph: &Graph, raw: NodeId, masked: NodeId) -> Band {
    let [queries, keys] = last_two(&graph.nodes[masked].shape);
    let bounds = |region: Region| Bounder { graph, raw, visits: 0 }.bounds(masked, &region);
    // A query with nothing but very low scores would spread its weight over them all.
    let sees_itself = |query: usize| {
        let key = (query + keys).saturating_sub(queries);
        bounds([query..query + 1, key..key + 1])[0] > 1e-3 * SHUT
    };
    let limit = if (0..queries).all(sees_itself) { SHUT } else { f64::NEG_INFINITY };

    let tile = |number: usize, len: usize| number * TILE..len.min((number + 1) * TILE);
    let columns = 0..keys.div_ceil(TILE);
    let mut band = Band(isize::MAX, isize::MIN);
    for row in 0..queries.div_ceil(TILE) {
        let is_open = |&column: &usize| bounds([tile(row, queries), tile(column, keys)])[1] > limit;
        for column in [columns.clone().find(is_open), columns.clone().rfind(is_open)] {
            let apart = column.unwrap_or(row.min(columns.end - 1)) as isize - row as isize;
            band = Band(band.0.min(apart), band.1.max(apart));
        }
    }
    band
}

fn last_two(shape: &[usize]) -> [usize; 2] {
    [2, 1].map(|from_end| shape.len().checked_sub(from_end).map_or(1, |axis| shape[axis]))
}

struct Bounder<'a> {
    graph: &'a Graph,
    raw: NodeId,
    visits: usize,
}

impl Bounder<'_> {
    /// Of the node's values in a region of its last two axes, to which it broadcasts.
    fn bounds(&mut self, id: NodeId, region: &Region) -> Interval {
        self.visits += 1;
        let nodes = &self.graph.nodes;
        let node = &nodes[id];
        let lens = last_two(&node.shape);
        let region = [0, 1].map(|axis| if lens[axis] == 1 { 0..1 } else { region[axis].clone() });
        let [least, most] = match &node.op {
            _ if id == self.raw => SCORES,
            Op::Constant(array) => {
                let matrices = array.values().chunks(lens[0] * lens[1]);
                let lines = matrices.flat_map(|matrix| region[0].clone().map(|row| &matrix[row * lens[1]..]));
                hull(lines.flat_map(|line| &line[region[1].clone()]).map(|&value| f64::from(value)))
            }
            _ if self.visits > VISITS => FINITE,
            Op::Elementwise(function, _) => {
                let operands =
                    Vec::from_iter(node.operands.iter().map(|&operand| self.bounds(operand, &region)));
                with_truths(function.name, &operands)
            }
            Op::Expand(_) => self.bounds(node.operands[0], &region),
            Op::Reshape(_) if last_two(&nodes[node.operands[0]].shape) == lens => {
                self.bounds(node.operands[0], &region)
            }
            Op::Slice(ranges) => match ranges.last_chunk::<2>() {
                Some(last) if last.iter().all(|range| range.step == 1) => {
                    let moved = |axis: usize| {
                        last[axis].start + region[axis].start..last[axis].start + region[axis].end
                    };
                    self.bounds(node.operands[0], &[0, 1].map(moved))
                }
                _ => FINITE,
            },
            _ => FINITE,
        };
        // +∞ would make the weights NaN with or without the shut scores.
        [least.min(FINITE[1]), most.min(FINITE[1])]
    }
}

/// [`elementwise`], which also follows comparisons and choices.
fn with_truths(function: &str, operands: &[Interval]) -> Interval {
    let truth = |is_sure: bool, is_possible: bool| [is_sure, is_possible].map(f64::from);
    let is_true = |x: Interval| truth(x[0] > 0.0 || x[1] < 0.0, x != [0.0; 2]);
    match (function, operands) {
        ("Greater", &[a, b]) | ("Less", &[b, a]) => truth(a[0] > b[1], a[1] > b[0]),
        ("GreaterOrEqual", &[a, b]) | ("LessOrEqual", &[b, a]) => truth(a[0] >= b[1], a[1] >= b[0]),
        ("Equal", &[a, b]) => truth(a[0] == a[1] && a == b, a[0] <= b[1] && b[0] <= a[1]),
        ("Not", &[x]) => elementwise("Sub", &[[1.0; 2], is_true(x)]),
        ("And", &[a, b]) => elementwise("Min", &[a, b].map(is_true)),
        ("Or", &[a, b]) => elementwise("Max", &[a, b].map(is_true)),
        ("Where", &[condition, yes, no]) if is_true(condition) != UNIT => {
            if is_true(condition)[0] == 1.0 {
                yes
            } else {
                no
            }
        }
        _ => elementwise(function, operands),
    }
}
