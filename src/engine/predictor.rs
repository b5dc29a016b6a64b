//! The forward pass alone.

use std::ops::Range;
use std::sync::Arc;

use crate::backend::device::Device;
use crate::backend::executable::Executable;
use crate::backend::store::Store;
use crate::base::{Array, Result};
use crate::engine::options::Options;
use crate::graph::Graph;
use crate::model::Model;
use crate::program::Writer;
use crate::system::forward::Forward;
use crate::system::loss::Loss;
use crate::system::ports::{Port, pieces};
use crate::system::weights::Weights;

/// A model compiled for inference. It keeps no activations, and so takes little memory.
pub struct Predictor {
    pub(crate) graph: Arc<Graph>,
    pub(crate) inference: Inference,
    pub(crate) executable: Executable,
}

impl Predictor {
    /// Compiles for up to `batch` rows at once. Larger inputs are run in pieces.
    pub fn new(device: &Device, model: &Model, batch: usize) -> Result<Self> {
        Self::with_options(device, model, &Options::new(Loss::Mse, batch))
    }

    /// Like [`Predictor::new`], with the options' `batch`, `kernels_for`, `fusion` and `memory_limit`.
    pub fn with_options(device: &Device, model: &Model, options: &Options) -> Result<Self> {
        Self::bound_to(&Store::new(device), model, options)
    }

    /// Uses the weights that `store` holds, or fills it with the model's.
    pub(crate) fn bound_to(store: &Store, model: &Model, options: &Options) -> Result<Self> {
        options.validate()?;
        let graph = model.graph(options.batch)?;
        let mut w = Writer::new();
        let weights = Weights::new(&mut w.program, &graph);
        let input = Port::new(&mut w, &graph.nodes[graph.input].shape);
        let inference = Inference::write(&mut w, &graph, &weights, input);
        let executable = Executable::new(
            store,
            &w.program.pruned(&[]),
            graph.rows_for(options.batch),
            options.constraints(),
        )?;
        Ok(Self { graph, inference, executable })
    }

    /// The model's output for each row of `input`.
    pub fn predict(&mut self, input: &Array) -> Result<Array> {
        self.inference.predict(&mut self.executable, &self.graph, input)
    }
}

/// A phase that computes the output from the input.
pub(crate) struct Inference {
    pub input: Port,
    pub output: Port,
    pub phases: Range<usize>,
}

impl Inference {
    pub fn write(w: &mut Writer, graph: &Graph, weights: &Weights, input: Port) -> Self {
        let phase = w.next_phase();
        let values = w.load(input.location(), &input.dims);
        let forward = Forward::new(w, graph, weights, &values);
        let output = Port::new(w, &graph.nodes[graph.output].shape);
        w.store(&forward.values[graph.output], output.location());
        Self { input, output, phases: phase..phase + 1 }
    }

    pub fn predict(&self, executable: &mut Executable, graph: &Graph, input: &Array) -> Result<Array> {
        let rows = self.input.accept(graph, input)?;
        let mut values = Vec::new();
        for piece in pieces(rows, executable.capacity()) {
            executable.write(self.input.location(), self.input.rows(input, &piece))?;
            executable.run(self.phases.clone(), piece.rows)?;
            values.extend(executable.read(self.output.location(), piece.rows.here * self.output.len())?);
        }
        Array::new(self.output.shape(rows), values)
    }
}

impl std::fmt::Debug for Predictor {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Predictor").finish_non_exhaustive()
    }
}
