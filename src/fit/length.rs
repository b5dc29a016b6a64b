//! How long a run lasts where the caller does not say.

use crate::graph::{Graph, Node, Op};

const USUAL_EPOCHS: usize = 10;
/// At the default rate, a small table takes about this many steps to learn.
const AMPLE_STEPS: f64 = 2000.0;
/// With fewer, the default rate hardly moves the weights.
const FEWEST_STEPS: f64 = 200.0;
/// The operations that may go to more steps than those: a few seconds of a processor.
const SPARE_FLOPS: f64 = 2e11;

/// The usual count, or for a small data set as many as make enough steps. It depends on no device.
pub(super) fn default_epochs(graph: &Graph, batch: usize, steps_per_epoch: usize) -> usize {
    // Each multiply-add is two operations, and comes once forwards and twice backwards.
    let for_row: f64 = graph.nodes.iter().map(|node| 6.0 * multiply_adds(graph, node)).sum();
    let steps = (SPARE_FLOPS / (for_row * graph.rows_for(batch) as f64)).clamp(FEWEST_STEPS, AMPLE_STEPS);
    (steps as usize).div_ceil(steps_per_epoch.max(1)).max(USUAL_EPOCHS)
}

/// Roughly, for one row.
fn multiply_adds(graph: &Graph, node: &Node) -> f64 {
    let len = |shape: &[usize]| shape.iter().map(|&len| len as f64).product::<f64>();
    let operand = |number: usize| &graph.nodes[node.operands[number]].shape[..];
    let terms = match node.op {
        _ if !node.varies => 0.0,
        Op::MatMul => len(&operand(0)[operand(0).len() - 1..]),
        Op::Conv { .. } => len(&operand(1)[1..]),
        _ => 1.0,
    };
    terms * len(&node.shape)
}
