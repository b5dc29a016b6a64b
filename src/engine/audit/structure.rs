//! What the graph alone says: the blocks of B, and which parameters belong to a layer.

use std::collections::BTreeSet;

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
        let across = graph.crossing(layer).map(|number| graph.nodes[layer].operands[number]);
        let ends = reached(graph, across, |node, _| graph.crossing(node).is_none());
        ends.iter().filter_map(|end| layers.binary_search(end).ok()).for_each(|i| rows[i].push(j));
    }
    rows
}

/// What a layer's weight and bias are computed from.
pub(super) fn sources(graph: &Graph, layer: NodeId) -> BTreeSet<NodeId> {
    reached(graph, [layer], |_, operand| !graph.nodes[operand].batched)
}

/// The name of an element-wise node's function.
pub(super) fn function(graph: &Graph, node: NodeId) -> Option<&'static str> {
    match graph.nodes[node].op {
        Op::Elementwise(function, _) => Some(function.name),
        _ => None,
    }
}

/// If `node` is x · σ(x), as which SiLU is exported, the node σ(x).
pub(super) fn silu_gate(graph: &Graph, node: NodeId) -> Option<NodeId> {
    let (Some("Mul"), &[a, b]) = (function(graph, node), &graph.nodes[node].operands[..]) else {
        return None;
    };
    let gates = |&(x, gate): &(NodeId, NodeId)| {
        function(graph, gate) == Some("Sigmoid") && graph.nodes[gate].operands == [x]
    };
    [(a, b), (b, a)].into_iter().find(gates).map(|(_, gate)| gate)
}
