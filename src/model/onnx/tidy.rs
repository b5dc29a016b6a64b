//! The last step of an import: drops what the output doesn't need, and joins products with their biases.

use crate::base::Result;
use crate::graph::{Graph, NodeId, Op};

/// A copy of `graph` that starts with the input and those of the nodes `first` that are needed. They
/// have no operands, and give the parameters their order.
pub(crate) fn tidy(graph: &Graph, first: &[NodeId]) -> Result<Graph> {
    let nodes = &graph.nodes;
    let mut uses = vec![0_usize; nodes.len()];
    uses[graph.output] = 1;
    for (id, node) in nodes.iter().enumerate().rev() {
        if uses[id] > 0 {
            node.operands.iter().for_each(|&operand| uses[operand] += 1);
        }
    }

    // For an Add that becomes part of a product: that product, and the bias.
    let biased: Vec<Option<(NodeId, NodeId)>> = (nodes.iter().zip(&uses))
        .map(|(node, &count)| match (&node.op, &node.operands[..]) {
            (Op::Elementwise(function, _), &[a, b]) if count > 0 && function.name == "Add" => {
                [(a, b), (b, a)].into_iter().find(|&(product, bias)| {
                    let fits = nodes[product].shape == node.shape && !nodes[bias].batched;
                    matches!(nodes[product].op, Op::MatMul | Op::Conv { .. }) && uses[product] == 1 && fits
                })
            }
            _ => None,
        })
        .collect();
    biased.iter().flatten().for_each(|&(product, _)| uses[product] = 0);

    let mut tidied = Graph { fixed_batch: graph.fixed_batch, ..Graph::default() };
    let mut renumbered = vec![0; nodes.len()];
    for id in [graph.input].into_iter().chain(first.iter().copied()).chain(0..nodes.len()) {
        if std::mem::take(&mut uses[id]) == 0 {
            continue;
        }
        let (node, bias) =
            biased[id].map_or((&nodes[id], None), |(product, bias)| (&nodes[product], Some(bias)));
        let operands: Vec<NodeId> = node.operands.iter().chain(&bias).map(|&old| renumbered[old]).collect();
        renumbered[id] = match node.op {
            Op::Parameter(index) => {
                tidied.add_parameter(&node.name, graph.parameters[index].values.clone())?
            }
            _ => tidied.add(&node.name, node.op.clone(), &operands)?,
        };
    }
    tidied.output = renumbered[graph.output];
    Ok(tidied)
}
