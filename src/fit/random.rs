//! Made-up data, for timing any model.

use std::f32::consts::TAU;

use crate::base::shape::element_count;
use crate::base::{Array, Arrays, Error, Result};
use crate::graph::{Graph, Node, NodeId, Op};
use crate::model::Model;

/// Inputs, and a target for each output, with `rows` rows at the model's own lengths. Floats come from the
/// standard normal distribution, and indices evenly from their range. Other whole numbers, such as masks, are 1.
pub fn random_batch(model: &Model, rows: usize, seed: u64) -> Result<(Arrays, Arrays)> {
    let graph = model.graph(rows)?;
    // A stream apart from the one that drew the weights.
    let mut random = fastrand::Rng::with_seed(seed).fork();
    // Box and Muller's transform; 1 − u keeps the logarithm finite.
    let normal =
        |random: &mut fastrand::Rng| (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (TAU * random.f32()).cos();
    let mut inputs = Arrays::new();
    let mut targets = Arrays::new();
    let rows = graph.rows_for(rows);
    for input in &graph.inputs {
        let node = &graph.nodes[input.node];
        let most = greatest_index(&graph, input.node);
        let value = || match input.whole {
            Some(bounds) => most.map_or(1.0, |most| random.u32(..=most.min(bounds.most as u32)) as f32),
            None => normal(&mut random),
        };
        inputs = inputs.with(&node.name, filled(node, rows, value)?);
    }
    for output in &graph.outputs {
        targets =
            targets.with(&output.name, filled(&graph.nodes[output.node], rows, || normal(&mut random))?);
    }
    Ok((inputs, targets))
}

/// If the model looks an input's elements up as they are, the greatest that it can take.
fn greatest_index(graph: &Graph, input: NodeId) -> Option<u32> {
    let most = |(id, node): (NodeId, &Node)| match node.op {
        Op::Guard(bounds) if bounds.of_axis && graph.moved_input(id) == Some(input) => {
            Some(bounds.most as u32)
        }
        _ => None,
    };
    graph.nodes.iter().enumerate().filter_map(most).min()
}

fn filled(node: &Node, rows: usize, value: impl FnMut() -> f32) -> Result<Array> {
    let mut shape = node.shape.clone();
    let mut values = Vec::new();
    shape.iter_mut().take(node.batched.into()).for_each(|len| *len = len.saturating_mul(rows));
    let count = element_count(&shape).filter(|&count| values.try_reserve_exact(count).is_ok());
    let count =
        count.ok_or_else(|| Error::Limit(format!("not enough memory for a batch of shape {shape:?}")))?;
    values.resize_with(count, value);
    Array::new(shape, values)
}
