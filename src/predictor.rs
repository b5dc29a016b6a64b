//! The forward pass alone.

use std::ops::Range;
use std::sync::Arc;

use crate::batch::{Port, pieces};
use crate::graph::Graph;
use crate::machine::Machine;
use crate::program::{Forward, Weights, Writer};
use crate::{Array, Device, Loss, Model, Options, Result};

/// A model compiled for inference. It keeps no activations, and so takes little memory.
pub struct Predictor {
    pub(crate) graph: Arc<Graph>,
    pub(crate) inference: Inference,
    pub(crate) machine: Machine,
}

impl Predictor {
    /// Compiles for up to `batch` rows at once. Larger inputs are run in pieces.
    pub fn new(device: &Device, model: &Model, batch: usize) -> Result<Self> {
        Self::with_options(device, model, &Options::new(Loss::Mse, batch))
    }

    /// Like [`Predictor::new`], with the options' `batch`, `kernels_for`, `fusion` and `memory_limit`.
    pub fn with_options(device: &Device, model: &Model, options: &Options) -> Result<Self> {
        options.validate()?;
        let graph = model.graph(options.batch)?;
        let mut w = Writer::new();
        let weights = Weights::new(&mut w, &graph, &[]);
        let input = Port::new(&mut w, &graph.nodes[graph.input].shape);
        let inference = Inference::write(&mut w, &graph, &weights, input);
        let machine = Machine::new(device, &w.program.pruned(&[]), graph.rows_for(options.batch), options)?;
        Ok(Self { graph, inference, machine })
    }

    /// The model's output for each row of `input`.
    pub fn predict(&mut self, input: &Array) -> Result<Array> {
        self.inference.predict(&mut self.machine, &self.graph, input)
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
        let values = w.load(input.home(), &input.dims);
        let forward = Forward::new(w, graph, weights, &values);
        let output = Port::new(w, &graph.nodes[graph.output].shape);
        w.store(&forward.values[graph.output], output.home());
        Self { input, output, phases: phase..phase + 1 }
    }

    pub fn predict(&self, machine: &mut Machine, graph: &Graph, input: &Array) -> Result<Array> {
        let rows = self.input.accept(graph, input)?;
        let mut values = Vec::new();
        for piece in pieces(rows, machine.capacity()) {
            machine.write(self.input.home(), self.input.rows(input, &piece))?;
            machine.run(self.phases.clone(), piece.rows)?;
            values.extend(machine.read(self.output.home(), piece.rows.here * self.output.len())?);
        }
        Array::new(self.output.shape(rows), values)
    }
}

impl std::fmt::Debug for Predictor {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Predictor").finish_non_exhaustive()
    }
}
