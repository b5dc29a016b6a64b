//! The forward pass alone.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use crate::backend::device::Device;
use crate::backend::executable::Executable;
use crate::backend::sizing::Constraints;
use crate::backend::store::Store;
use crate::base::wait::blocking;
use crate::base::{Array, Arrays, Error, Result, room};
use crate::engine::options::Options;
use crate::engine::variants::{Key, Variant, Variants};
use crate::graph::Graph;
use crate::model::Model;
use crate::program::precision::Precision;
use crate::program::{Location, Writer};
use crate::system::batch::accept_inputs;
use crate::system::forward::Forward;
use crate::system::loss::Loss;
use crate::system::normals;
use crate::system::ports::{Port, feed, pieces};
use crate::system::weights::Weights;

/// A model compiled for inference. It keeps no activations, and so takes little memory.
pub struct Predictor {
    pub(crate) variants: Variants<Inference>,
    /// If it follows a trainer: those of the weights that it reads elsewhere than in their own places.
    pub(super) follows: Option<Vec<Shelved>>,
}

/// A parameter's or a statistic's name, and a place for it in a shared slot of some name and length.
pub(super) struct Shelved {
    pub name: String,
    pub slot: (String, usize),
    pub offset: usize,
}

impl Predictor {
    /// Compiles for up to `batch` rows at once. Larger inputs are run in pieces.
    pub fn new(device: &Device, model: &Model, batch: usize) -> Result<Self> {
        Self::with_options(device, model, &Options::new(Loss::Mse, batch))
    }

    /// Like [`Predictor::new`], with the options' `batch`, `kernels_for`, `fusion`, `precision`, `memory_limit` and `normals`.
    pub fn with_options(device: &Device, model: &Model, options: &Options) -> Result<Self> {
        Self::bound_to(&Store::new(device), model, options, None)
    }

    /// Uses the weights that `store` holds, or fills it with the model's.
    pub(super) fn bound_to(
        store: &Store,
        model: &Model,
        options: &Options,
        follows: Option<Vec<Shelved>>,
    ) -> Result<Self> {
        options.validate()?;
        let (key, compile) =
            (Key::new(model.graph(options.batch)?, Vec::new()), compiler(follows.as_deref()));
        Ok(Self {
            variants: Variants::new(Some(model.clone()), store.clone(), options, key, compile)?,
            follows,
        })
    }

    /// The model's output for each row of `input`; of several outputs, the first.
    pub fn predict(&mut self, input: &Array) -> Result<Array> {
        Ok(blocking(self.outputs(&input.into()))?.swap_remove(0))
    }

    /// Every output under its name, for a model with any number of inputs.
    pub fn predict_named(&mut self, inputs: &Arrays) -> Result<Arrays> {
        blocking(self.predict_async(inputs))
    }

    /// [`predict_named`](Self::predict_named) as a future, for [a browser](crate#in-a-browser).
    pub async fn predict_async(&mut self, inputs: &Arrays) -> Result<Arrays> {
        let outputs = self.outputs(inputs).await?;
        Ok(self.variants.current().key.graph.output_names().into_iter().zip(outputs).collect())
    }

    /// The normals: for each row, the gradient of its first output value with respect to that row of the input. They
    /// need [`Options::normals`].
    pub fn normals(&mut self, inputs: impl Into<Arrays>) -> Result<Array> {
        if !self.variants.options.normals {
            return Err(Error::Options("the normals need Options::normals".to_owned()));
        }
        Ok(blocking(self.outputs(&inputs.into()))?.pop().expect("they follow the outputs"))
    }

    async fn outputs(&mut self, inputs: &Arrays) -> Result<Vec<Array>> {
        let (graph, inputs) = self.variants.graph_for(inputs)?;
        let rows = accept_inputs(&graph, &inputs)?;
        let Variant { code, executable, .. } = self.variants.select(
            Key::new(graph, Vec::new()),
            (&inputs, rows),
            compiler(self.follows.as_deref()),
        )?;
        let outputs = code.run(executable, &inputs, rows).await?;
        if outputs.iter().flat_map(Array::values).any(|value| value.is_nan()) {
            self.variants.blame_indices(&inputs, rows).await?;
        }
        Ok(outputs)
    }
}

fn compiler(
    moved: Option<&[Shelved]>,
) -> impl FnOnce(&Variants<Inference>, &Key) -> Result<(Inference, Executable)> {
    move |Variants { store, options, .. }, Key { graph, .. }| {
        let (rows, mut w) = (graph.rows_for(options.batch), Writer::new());
        let graph = graph.cut_to(store.device.binding_limit())?;
        let (weights, mut slots) = (Weights::new(&mut w.program, &graph), HashMap::new());
        let stored = graph.parameter_nodes().into_iter().chain(graph.statistics());
        let nodes = HashMap::<_, _>::from_iter(stored.map(|node| (&graph.nodes[node].name, node)));
        let places =
            moved.unwrap_or_default().iter().filter_map(|Shelved { name, slot: (shelf, len), offset }| {
                let slot =
                    *slots.entry(shelf).or_insert_with(|| w.program.add_shared_slot(shelf.clone(), *len));
                Some((*nodes.get(name)?, Location { slot, offset: *offset }))
            });
        let (weights, inputs) = (weights.moved(&graph, places), Port::for_inputs(&mut w, &graph));
        Inference::write(&mut w, &graph, weights, inputs, options.normals)?.bind(
            w,
            store,
            rows,
            options.constraints(),
        )
    }
}

/// A phase that computes the outputs from the inputs.
pub(crate) struct Inference {
    pub graph: Arc<Graph>,
    pub weights: Weights,
    pub inputs: Vec<Port>,
    /// The graph's, and then the normals if they are wanted.
    pub outputs: Vec<Port>,
    pub phases: Range<usize>,
}

impl Inference {
    pub fn write(
        w: &mut Writer,
        graph: &Arc<Graph>,
        weights: Weights,
        inputs: Vec<Port>,
        has_normals: bool,
    ) -> Result<Self> {
        let phase = w.next_phase();
        let forward = Forward::new(w, graph, &weights, &inputs);
        let mut results =
            Vec::from_iter(graph.outputs.iter().map(|output| output.node).zip(forward.outputs.clone()));
        if has_normals {
            results.push((normals::source(graph)?, normals::alone(w, graph, &forward)?));
        }
        let store = |(node, values): &(usize, _)| {
            let port = Port::of(w, &graph.nodes[*node]);
            w.store(values, port.location());
            port
        };
        let outputs = results.iter().map(store).collect();
        Ok(Self { graph: graph.clone(), weights, inputs, outputs, phases: phase..phase + 1 })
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
        Self::write(&mut w, graph, weights, inputs, false)?.bind(w, store, rows, constraints)
    }

    fn bind(
        self,
        mut w: Writer,
        store: &Store,
        rows: usize,
        constraints: Constraints,
    ) -> Result<(Self, Executable)> {
        if constraints.precision == Precision::Mixed {
            w.program.store_in_halves(self.phases.clone());
        }
        Ok((self, Executable::new(store, &w.program.pruned(&[]), rows, constraints)?))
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
        let all = self.outputs.iter().map(|port| room::with_room(port.len_for(rows)));
        let mut all = all.collect::<Result<Vec<Vec<f32>>>>()?;
        for piece in pieces(rows, executable.capacity()) {
            executable.write_all(feed(&self.inputs, inputs, &piece))?;
            executable.run(self.phases.clone(), piece.rows)?;
            for (values, port) in
                all.iter_mut().zip(&self.outputs).filter(|(_, port)| port.batched || piece.first == 0)
            {
                let len = port.len_for(piece.rows.here);
                executable.read_with(port.location(), len, |part| values.extend_from_slice(&part)).await?;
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
