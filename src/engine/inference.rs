//! The stage that computes a model's outputs as in `eval()`, and keeps no activations.

use std::sync::Arc;

use crate::backend::executable::Executable;
use crate::backend::sizing::Constraints;
use crate::backend::store::Store;
use crate::base::{Array, Result};
use crate::engine::runner::{self, Job};
use crate::graph::{Graph, NodeId};
use crate::program::banks::Placement;
use crate::program::precision::Precision;
use crate::program::{Stage, View, Writer};
use crate::system::forward::Forward;
use crate::system::normals;
use crate::system::ports::Port;
use crate::system::weights::Weights;

pub(crate) struct Inference {
    pub graph: Arc<Graph>,
    pub weights: Weights,
    pub inputs: Vec<Port>,
    /// The graph's, and then the normals if they are wanted.
    pub outputs: Vec<Port>,
}

/// What a program that only infers does besides giving the outputs.
#[derive(Default)]
pub(crate) struct InferenceExtras<'a> {
    pub normals: bool,
    /// Weights to read in place of the store's usual ones.
    pub replaced: Option<&'a Placement>,
}

impl Inference {
    pub fn write(
        w: &mut Writer,
        graph: &Arc<Graph>,
        weights: Weights,
        inputs: Vec<Port>,
        has_normals: bool,
    ) -> Result<Self> {
        w.begin(Stage::Inference);
        let forward = Forward::new(w, graph, &weights, &inputs);
        let mut results =
            Vec::from_iter(graph.outputs.iter().map(|output| output.node).zip(forward.outputs.clone()));
        if has_normals {
            results.push((normals::source(graph)?, normals::alone(w, graph, &forward)?));
        }
        let store = |(node, values): &(NodeId, View)| {
            let port = Port::of(w, &graph.nodes[*node]);
            w.store(values, port.location());
            port
        };
        let outputs = results.iter().map(store).collect();
        Ok(Self { graph: graph.clone(), weights, inputs, outputs })
    }

    /// A program that does nothing else.
    pub fn compile(
        store: &Store,
        graph: &Arc<Graph>,
        rows: usize,
        constraints: Constraints,
        extras: InferenceExtras,
    ) -> Result<(Self, Executable)> {
        let mut w = Writer::new();
        let graph = graph.cut_to(store.device.binding_limit())?;
        let mut weights = Weights::new(&mut w.program, &graph, &store.weights.placement());
        if let Some(replaced) = extras.replaced {
            weights = weights.moved_to(&mut w.program, &graph, replaced);
        }
        let inputs = Port::for_inputs(&mut w, &graph);
        let inference = Self::write(&mut w, &graph, weights, inputs, extras.normals)?;
        if constraints.precision == Precision::Mixed {
            w.program.store_in_halves(Stage::Inference.into());
        }
        Ok((inference, Executable::new(store, &w.program.pruned(&[]), rows, constraints)?))
    }

    pub fn normals(&self) -> Option<&Port> {
        self.outputs.get(self.graph.outputs.len())
    }

    /// The outputs for inputs that have been accepted.
    pub async fn run(
        &self,
        executable: &mut Executable,
        inputs: &[Array],
        rows: usize,
    ) -> Result<Vec<Array>> {
        let job = Job::new(Stage::Inference, rows).with(&self.inputs, inputs);
        runner::arrays(executable, &job, &self.outputs).await
    }
}
