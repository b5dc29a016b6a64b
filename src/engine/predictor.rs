//! The forward pass alone.

use std::ops::Range;
use std::sync::Arc;

use crate::backend::device::Device;
use crate::backend::executable::Executable;
use crate::backend::sizing::Constraints;
use crate::backend::store::Store;
use crate::base::{Array, Arrays, Result};
use crate::engine::options::Options;
use crate::engine::variants::{Key, Variant, Variants};
use crate::graph::Graph;
use crate::model::Model;
use crate::program::Writer;
use crate::program::precision::Precision;
use crate::system::batch::accept_inputs;
use crate::system::forward::Forward;
use crate::system::loss::Loss;
use crate::system::ports::{Port, feed, pieces};
use crate::system::weights::Weights;

/// A model compiled for inference. It keeps no activations, and so takes little memory.
pub struct Predictor {
    pub(crate) variants: Variants<Inference>,
}

impl Predictor {
    /// Compiles for up to `batch` rows at once. Larger inputs are run in pieces.
    pub fn new(device: &Device, model: &Model, batch: usize) -> Result<Self> {
        Self::with_options(device, model, &Options::new(Loss::Mse, batch))
    }

    /// Like [`Predictor::new`], with the options' `batch`, `kernels_for`, `fusion`, `precision` and `memory_limit`.
    pub fn with_options(device: &Device, model: &Model, options: &Options) -> Result<Self> {
        Self::bound_to(&Store::new(device), model, options)
    }

    /// Uses the weights that `store` holds, or fills it with the model's.
    pub(crate) fn bound_to(store: &Store, model: &Model, options: &Options) -> Result<Self> {
        options.validate()?;
        let key = Key { graph: model.graph(options.batch)?, goals: Vec::new() };
        Ok(Self { variants: Variants::new(Some(model.clone()), store.clone(), options, key, compile)? })
    }

    /// The model's output for each row of `input`; of several outputs, the first.
    pub fn predict(&mut self, input: &Array) -> Result<Array> {
        Ok(self.outputs(&input.into())?.swap_remove(0))
    }

    /// Every output under its name, for a model with any number of inputs.
    pub fn predict_named(&mut self, inputs: &Arrays) -> Result<Arrays> {
        let outputs = self.outputs(inputs)?;
        Ok(self.variants.current().key.graph.output_names().into_iter().zip(outputs).collect())
    }

    fn outputs(&mut self, inputs: &Arrays) -> Result<Vec<Array>> {
        let (graph, inputs) = self.variants.graph_for(inputs)?;
        let rows = accept_inputs(&graph, &inputs)?;
        let Variant { code, executable, .. } =
            self.variants.select(Key { graph, goals: Vec::new() }, (&inputs, rows), compile)?;
        let outputs = code.run(executable, &inputs, rows)?;
        if outputs.iter().flat_map(Array::values).any(|value| value.is_nan()) {
            self.variants.blame_indices(&inputs, rows)?;
        }
        Ok(outputs)
    }
}

fn compile(
    Variants { store, options, .. }: &Variants<Inference>,
    key: &Key,
) -> Result<(Inference, Executable)> {
    Inference::compile(store, &key.graph, key.graph.rows_for(options.batch), options.constraints())
}

/// A phase that computes the outputs from the inputs.
pub(crate) struct Inference {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub phases: Range<usize>,
}

impl Inference {
    pub fn write(w: &mut Writer, graph: &Graph, weights: &Weights, inputs: Vec<Port>) -> Self {
        let phase = w.next_phase();
        let forward = Forward::new(w, graph, weights, &inputs);
        let outputs =
            Vec::from_iter(graph.outputs.iter().map(|output| Port::of(w, &graph.nodes[output.node])));
        for (values, port) in forward.outputs.iter().zip(&outputs) {
            w.store(values, port.location());
        }
        Self { inputs, outputs, phases: phase..phase + 1 }
    }

    /// A program that does nothing else.
    pub fn compile(
        store: &Store,
        graph: &Arc<Graph>,
        rows: usize,
        constraints: Constraints,
    ) -> Result<(Self, Executable)> {
        let (mut w, graph) = (Writer::new(), &graph.cut_to(store.device.binding_limit())?);
        let (weights, inputs) = (Weights::new(&mut w.program, graph), Port::for_inputs(&mut w, graph));
        let inference = Self::write(&mut w, graph, &weights, inputs);
        if constraints.precision == Precision::Mixed {
            w.program.store_in_halves(inference.phases.clone());
        }
        Ok((inference, Executable::new(store, &w.program.pruned(&[]), rows, constraints)?))
    }

    /// The outputs for inputs that have been accepted.
    pub fn run(&self, executable: &mut Executable, inputs: &[Array], rows: usize) -> Result<Vec<Array>> {
        let mut all = vec![Vec::new(); self.outputs.len()];
        for piece in pieces(rows, executable.capacity()) {
            executable.write_all(feed(&self.inputs, inputs, &piece))?;
            executable.run(self.phases.clone(), piece.rows)?;
            for (values, port) in
                all.iter_mut().zip(&self.outputs).filter(|(_, port)| port.batched || piece.first == 0)
            {
                values.extend(executable.read(port.location(), port.len_for(piece.rows.here))?);
            }
        }
        self.outputs.iter().zip(all).map(|(port, values)| Array::new(port.shape(rows), values)).collect()
    }
}

impl std::fmt::Debug for Predictor {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Predictor").finish_non_exhaustive()
    }
}
