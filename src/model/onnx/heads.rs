//! Lets attention read key and value heads that several query heads share where they lie. Exporters repeat them first.

use crate::base::Result;
use crate::base::limits::MAX_WHOLE;
use crate::graph::attention::OWN_OPERANDS;
use crate::graph::{Graph, NodeId, Op};

/// The same function, in which such an attention has an axis for the shared heads and one for those that share each.
/// `None` if there is no such attention. The repeats are left as nodes that nothing reads.
pub(super) fn share(graph: &Graph) -> Result<Option<Graph>> {
    if !(0..graph.nodes.len()).any(|id| shared_operands(graph, id).is_some()) {
        return Ok(None);
    }
    graph
        .rebuilt(|new, id, operands, images| match shared_operands(graph, id) {
            Some(shared) => grouped(new, graph, id, operands, shared.map(|old| images[old])),
            None => new.add(&graph.nodes[id].name, graph.nodes[id].op.clone(), operands),
        })
        .map(Some)
}

/// The order of axes that exchanges the last two.
fn turning(rank: usize) -> Vec<usize> {
    (0..rank - 2).chain([rank - 1, rank - 2]).collect()
}

/// The keys and the values before they are repeated, each as […, shared heads, 1, length, features].
fn shared_operands(graph: &Graph, id: NodeId) -> Option<[NodeId; 2]> {
    let node = &graph.nodes[id];
    let Op::Attention(attention) = &node.op else { return None };
    let [queries, turned_keys, values] = [0, 1, 2].map(|number| &graph.nodes[node.operands[number]]);
    let rank = queries.shape.len();
    if rank < 3 || turned_keys.op != Op::Transpose(turning(rank)) || values.shape.len() != rank {
        return None;
    }
    // Beyond that, dropout's mask follows from each axis of the scores, and must stay what it is.
    let scores = queries.shape[..rank - 1].iter().product::<usize>().saturating_mul(values.shape[rank - 2]);
    if attention.dropout.is_some() && scores > MAX_WHOLE {
        return None;
    }
    let heads = &queries.shape[..rank - 2];
    let keys = before_repeat(graph, turned_keys.operands[0], heads)?;
    let values = before_repeat(graph, node.operands[2], heads)?;
    (graph.nodes[keys].shape[rank - 3] == graph.nodes[values].shape[rank - 3]).then_some([keys, values])
}

/// The x of Reshape(Expand(x)), if that repeats each head in turn until there are these `heads`.
fn before_repeat(graph: &Graph, id: NodeId, heads: &[usize]) -> Option<NodeId> {
    let mut expanded = &graph.nodes[id];
    while let Op::Reshape(_) = expanded.op {
        expanded = &graph.nodes[expanded.operands[0]];
    }
    let Op::Expand(shape) = &expanded.op else { return None };
    let (outer, &[shared, group, len, features]) = shape.split_last_chunk()?;
    let source = expanded.operands[0];
    let is_repeat = graph.nodes[source].shape == [outer, &[shared, 1, len, features]].concat()
        && heads == [outer, &[shared * group]].concat()
        && graph.nodes[id].shape == [heads, &[len, features]].concat();
    is_repeat.then_some(source)
}

/// Adds attention `id` of `old` to `graph`, on the keys and the values as they were before they were repeated.
fn grouped(
    graph: &mut Graph,
    old: &Graph,
    id: NodeId,
    operands: &[NodeId],
    [keys, values]: [NodeId; 2],
) -> Result<NodeId> {
    let node = &old.nodes[id];
    let rank = graph.nodes[keys].shape.len();
    let shared = graph.nodes[keys].shape[rank - 4];
    let mut by_group = |operand: NodeId| {
        let mut shape = graph.nodes[operand].shape.clone();
        let Some(axis) = shape.len().checked_sub(3) else { return Ok(operand) };
        let outer = shared.min(shape[axis]);
        shape[axis] /= outer;
        shape.insert(axis, outer);
        graph.add(&node.name, Op::Reshape(shape), &[operand])
    };
    let others = operands[..1].iter().chain(&operands[OWN_OPERANDS..]);
    let mut new_operands = others.map(|&operand| by_group(operand)).collect::<Result<Vec<_>>>()?;
    let turned_keys = graph.add(&node.name, Op::Transpose(turning(rank)), &[keys])?;
    new_operands.splice(1..1, [turned_keys, values]);
    let mixed = graph.add(&node.name, node.op.clone(), &new_operands)?;
    graph.add(&node.name, Op::Reshape(node.shape.clone()), &[mixed])
}
