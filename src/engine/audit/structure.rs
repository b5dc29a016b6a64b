//! What the graph alone says: the blocks of B, and which parameters belong to a layer.

use std::collections::BTreeSet;

use crate::graph::function::{Function, Gain};
use crate::graph::{Graph, NodeId, Op};

/// The nodes that a gradient at `starts` reaches, by the steps from a node to an operand that `pass`.
pub(super) fn reached(
    graph: &Graph,
    starts: impl IntoIterator<Item = NodeId>,
    pass: impl Fn(NodeId, NodeId) -> bool,
) -> BTreeSet<NodeId> {
    let mut open: Vec<NodeId> = starts.into_iter().collect();
    let mut seen: BTreeSet<NodeId> = open.iter().copied().collect();
    while let Some(node) = open.pop() {
        let operands = graph.differentiable_operands(node).map(|(_, operand)| operand);
        open.extend(operands.filter(|&operand| pass(node, operand) && seen.insert(operand)));
    }
    seen
}

/// For each layer i, the layers j for which the graph has a path that makes B_ij non-zero.
pub(super) fn blocks(graph: &Graph, layers: &[NodeId]) -> Vec<Vec<usize>> {
    let mut rows = vec![Vec::new(); layers.len()];
    for (j, &layer) in layers.iter().enumerate() {
        let ends = reached(graph, graph.behind(layer), |node, _| graph.crossing(node).is_none());
        ends.iter().filter_map(|end| layers.binary_search(end).ok()).for_each(|i| rows[i].push(j));
    }
    rows
}

/// What a layer's weight and bias are computed from.
pub(super) fn sources(graph: &Graph, layer: NodeId) -> BTreeSet<NodeId> {
    reached(graph, [layer], |_, operand| !graph.nodes[operand].varies)
}

/// An element-wise node's function.
pub(super) fn function(graph: &Graph, node: NodeId) -> Option<&'static Function> {
    match graph.nodes[node].op {
        Op::Elementwise(function, _) => Some(function),
        _ => None,
    }
}

pub(super) fn is_product(graph: &Graph, node: NodeId) -> bool {
    function(graph, node).is_some_and(|function| matches!(function.gain, Gain::Product))
}

/// If `node` is an activation that is exported as x · f(x), as SiLU is: the node f(x), and the
/// activation's steepest slope.
pub(super) fn gate(graph: &Graph, node: NodeId) -> Option<(NodeId, f64)> {
    let (true, &[a, b]) = (is_product(graph, node), &graph.nodes[node].operands[..]) else { return None };
    [(a, b), (b, a)].into_iter().find_map(|(x, gate)| {
        let slope = function(graph, gate)?.gated_slope?;
        (graph.nodes[gate].operands == [x]).then_some((gate, slope))
    })
}
