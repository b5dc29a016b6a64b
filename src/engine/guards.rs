//! Finds the index that is out of range, and the place in the input that it came from.
//!
//! On the device such an index only spoils its row with NaN. Those that follow from integer inputs alone are
//! checked on the host before each run. The others are looked for once a result is not finite.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::backend::device::Device;
use crate::backend::executable::Executable;
use crate::backend::sizing::Constraints;
use crate::backend::store::Store;
use crate::base::shape::place_of;
use crate::base::text::quoted;
use crate::base::{Array, Error, Result};
use crate::engine::inference::Inference;
use crate::graph::{Bounds, Graph, Node, NodeId, Op, Output};

/// A program whose outputs are what some of a graph's guards see.
pub(crate) struct Guards {
    graph: Arc<Graph>,
    guards: Vec<(NodeId, Bounds)>,
    inference: Inference,
    executable: Executable,
}

impl Guards {
    /// Those that depend on no weight and no input of floats, on the CPU path.
    pub fn on_host(graph: &Arc<Graph>, rows: usize) -> Result<Option<Self>> {
        let mut is_late = vec![false; graph.nodes.len()];
        graph.float_inputs().for_each(|node| is_late[node] = true);
        for (id, node) in graph.nodes.iter().enumerate() {
            is_late[id] |= node.learns || node.operands.iter().any(|&operand| is_late[operand]);
        }
        Self::new(graph, |node| !is_late[node], || Store::new(&Device::cpu()), rows, Constraints::default())
    }

    /// All of them, with the weights that `store` holds.
    pub fn all(
        graph: &Arc<Graph>,
        store: &Store,
        rows: usize,
        constraints: Constraints,
    ) -> Result<Option<Self>> {
        Self::new(graph, |_| true, || store.clone(), rows, constraints)
    }

    fn new(
        graph: &Arc<Graph>,
        is_chosen: impl Fn(NodeId) -> bool,
        store: impl FnOnce() -> Store,
        rows: usize,
        constraints: Constraints,
    ) -> Result<Option<Self>> {
        let guard = |(id, node): (NodeId, &Node)| {
            if let Op::Guard(bounds) = node.op { Some((id, bounds)) } else { None }
        };
        let guards =
            Vec::from_iter(graph.nodes.iter().enumerate().filter_map(guard).filter(|&(id, _)| is_chosen(id)));
        if guards.is_empty() {
            return Ok(None);
        }
        let mut cut = Graph::clone(graph);
        let nothing = Array::from_fn([], |_| 0.0);
        for (id, node) in cut.nodes.iter_mut().enumerate() {
            match node.op {
                Op::Input(_) => {}
                _ if !is_chosen(id) => {
                    (node.op, node.operands, node.shape) =
                        (Op::Constant(nothing.clone()), Vec::new(), Vec::new())
                }
                Op::Guard(_) => node.op = Op::Reshape(node.shape.clone()),
                _ => {}
            }
        }
        cut.outputs =
            guards.iter().map(|&(node, _)| Output { name: graph.nodes[node].name.clone(), node }).collect();
        let (inference, executable) =
            Inference::compile(&store(), &Arc::new(cut), rows, constraints, Default::default())?;
        Ok(Some(Self { graph: graph.clone(), guards, inference, executable }))
    }

    pub async fn check(&mut self, inputs: &[Array], rows: usize) -> Result<()> {
        let seen = self.inference.run(&mut self.executable, inputs, rows).await?;
        let fault = self.guards.iter().zip(&seen).enumerate().find_map(|(number, ((_, bounds), seen))| {
            // A NaN is no fault of the index.
            let is_outside = |&value: &f32| f64::from(value) < bounds.least || f64::from(value) > bounds.most;
            Some((number, seen.values().iter().position(is_outside)?))
        });
        let Some((number, at)) = fault else { return Ok(()) };
        let (guard, Bounds { least, most, of_axis }) = self.guards[number];
        let value = seen[number].values()[at];
        let graph = self.graph.clone();
        let node = &self.graph.nodes[guard].name;
        let rule = match of_axis {
            true => format!("node \"{node}\" indexes {} elements, from {least} to {most}", most + 1.0),
            false => format!("node \"{node}\" is exact only for whole numbers from {least} to {most}"),
        };
        let number_of = |node: NodeId| graph.inputs.iter().position(|input| input.node == node);
        let Some(input) = graph.moved_input(guard).and_then(number_of) else {
            let sources = BTreeSet::from_iter(graph.ancestors(guard).into_iter().filter_map(number_of));
            let names = graph.input_names();
            let place = place_of(at, seen[number].shape());
            let sources = quoted(sources.into_iter().map(|input| names[input]));
            return Err(Error::Data(format!(
                "{rule}, but gets {value} at index {place:?}, computed from the input {sources}"
            )));
        };
        // With each element's number in its place, the guard sees where its own came from.
        let mut counting = inputs.to_vec();
        counting[input] = Array::from_fn(inputs[input].shape(), |at| at as f32);
        let at =
            self.inference.run(&mut self.executable, &counting, rows).await?[number].values()[at] as usize;
        let name = graph.input_names()[input];
        let place = place_of(at, inputs[input].shape());
        Err(Error::Data(format!("the input \"{name}\" holds {value} at index {place:?}, but {rule}")))
    }
}
