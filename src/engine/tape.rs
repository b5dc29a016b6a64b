//! A solver's two passes apart, for a caller that forms its loss in between.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::backend::device::Device;
use crate::base::wait::blocking;
use crate::base::{Array, Arrays, Error, Result, room};
use crate::engine::options::Options;
use crate::engine::solver::{Gradients, Solver, StepProgram};
use crate::engine::variants::{Key, Variant};
use crate::graph::Graph;
use crate::model::Model;
use crate::system::batch::{Batch, accept_inputs};
use crate::system::loss::{Form, Goal, Loss};
use crate::system::ports::{Piece, feed, pieces};

/// What [`Solver::backward`] needs of a forward pass. It holds the inputs, and nothing on the device.
#[derive(Clone, Debug)]
pub struct Tape {
    inputs: Arrays,
    /// The batch's number, from which dropout's masks follow.
    number: u64,
    /// No other forward pass has this one.
    serial: u64,
}

pub(super) fn every_output(graph: &Graph) -> Vec<Goal> {
    (0..graph.outputs.len()).map(|output| Goal { output, form: Form::Values }).collect()
}

fn require_own_loss(options: &Options) -> Result<()> {
    match options.loss {
        Loss::OutputGradient => Ok(()),
        other => Err(Error::Options(format!(
            "the two passes run apart only with Loss::OutputGradient, not {other}"
        ))),
    }
}

impl Solver {
    /// A solver for [`forward`](Self::forward) and [`backward`](Self::backward), compiled for inputs like these.
    pub fn for_inputs(device: &Device, model: &Model, options: &Options, inputs: &Arrays) -> Result<Self> {
        require_own_loss(options)?;
        let model = model.in_mode(options.mode)?.bound_to(inputs)?;
        let graph = model.graph_for(&model.shapes_of(&model.arrange(inputs)?)?)?;
        Self::for_key(device, Some(model), options, Key::new(graph.clone(), every_output(&graph)))
    }

    /// Every output under its name, and the tape for their gradients. The loss must be [`Loss::OutputGradient`].
    pub fn forward(&mut self, inputs: &Arrays) -> Result<(Arrays, Tape)> {
        self.forward_at(inputs, self.batches)
    }

    /// The same, with the masks of dropout that a solver draws after `step` batches.
    pub fn forward_at(&mut self, inputs: &Arrays, step: u64) -> Result<(Arrays, Tape)> {
        static PASSES: AtomicU64 = AtomicU64::new(0);
        require_own_loss(&self.variants.options)?;
        let (graph, arranged) = self.variants.graph_for(inputs)?;
        let rows = accept_inputs(&graph, &arranged)?;
        (self.last, self.live, self.batches) = (None, None, step.saturating_add(1));
        let (step, key) = (self.noise_step(), Key::new(graph.clone(), every_output(&graph)));
        let Variant { code: StepProgram { system, .. }, executable, .. } =
            self.variants.select(key, (&arranged, rows), StepProgram::compile)?;
        system.require_statistics(rows, executable.capacity())?;
        system.ports.noise.iter().try_for_each(|noise| executable.write(noise.step, &[step]))?;
        let mut all = vec![Vec::new(); system.outputs.len()];
        for piece in pieces(rows, executable.capacity()) {
            executable.write_all(
                [feed(&system.ports.inputs, &arranged, &piece), system.ports.place(&piece)].concat(),
            )?;
            executable.run(0..1, piece.rows)?;
            for (values, port) in
                all.iter_mut().zip(&system.outputs).filter(|(_, port)| port.batched || piece.first == 0)
            {
                let own = blocking(executable.read(port.location(), port.len_for(piece.rows.here)))?;
                if values.is_empty() {
                    *values = own;
                    room::reserve(values, port.len_for(rows))?;
                } else {
                    values.extend(own);
                }
            }
        }
        let has_nan =
            all.iter().any(|values| values.iter().fold(false, |found, value| found | value.is_nan()));
        let named = graph.output_names().into_iter().zip(&system.outputs).zip(all);
        let outputs = named
            .map(|((name, port), values)| Ok((name, Array::new(port.shape(rows), values)?)))
            .collect::<Result<_>>()?;
        let is_whole = rows <= executable.capacity() && system.scale.is_none();
        if has_nan {
            blocking(self.variants.blame_indices(&arranged, rows))?;
        }
        let serial = PASSES.fetch_add(1, Ordering::Relaxed);
        self.live = is_whole.then_some(serial);
        Ok((outputs, Tape { inputs: inputs.clone(), number: self.batches, serial }))
    }

    /// The gradients for one of this solver's tapes, from ∂loss/∂output for each output that the loss depends on.
    ///
    /// Right after its forward pass, it goes on from the activations on the device. Otherwise that pass runs again, with
    /// the same masks of dropout and the present weights.
    pub fn backward(&mut self, tape: &Tape, output_gradients: &Arrays) -> Result<Gradients> {
        let batch = self.variants.batch(&tape.inputs, output_gradients)?;
        if self.live.take() == Some(tape.serial) && batch.goals.len() == batch.graph.outputs.len() {
            return blocking(self.go_on(&batch));
        }
        Ok(self.replay(tape, &batch)?.1)
    }

    /// The derivatives of a tape's outputs, and of what [`backward`](Self::backward) gives, along each of up to
    /// three `directions` in turn. With one, those are the [Jacobian's](Self::jacobian_product) and the
    /// [Hessian's](Self::hessian_product) products. The outputs are those that have a gradient here.
    pub fn backward_along(
        &mut self,
        tape: &Tape,
        output_gradients: &Arrays,
        directions: &[Arrays],
    ) -> Result<(Arrays, Gradients)> {
        let batch = self.moved(self.variants.batch(&tape.inputs, output_gradients)?, directions)?;
        self.replay(tape, &batch)
    }

    fn replay(&mut self, tape: &Tape, batch: &Batch) -> Result<(Arrays, Gradients)> {
        let batches = std::mem::replace(&mut self.batches, tape.number);
        let results = blocking(self.solve_rounded(batch));
        self.batches = batches;
        results
    }

    /// Runs the phases after the forward pass.
    async fn go_on(&mut self, batch: &Batch) -> Result<Gradients> {
        let Variant { code: StepProgram { system, .. }, executable, .. } = self.variants.current_mut();
        let piece = Piece { first: 0, rows: crate::program::Rows::all(batch.rows) };
        executable.write_all(feed(&system.ports.targets, &batch.targets, &piece))?;
        executable.run(1..system.phases().end, piece.rows)?;
        let nodes = &system.graph.nodes;
        let parameters =
            system.wanted.iter().map(|own| (own.node, own.gradient, nodes[own.node].shape.clone()));
        let inputs = system
            .input_gradients
            .iter()
            .map(|(node, port)| (*node, Some(port.location()), port.shape(batch.rows)));
        let all = Vec::from_iter(parameters.chain(inputs));
        let places =
            Vec::from_iter(all.iter().filter_map(|(_, location, shape)| Some(((*location)?, shape.clone()))));
        let mut arrays = executable.read_arrays(&places).await?.into_iter();
        let tensors = all.into_iter().map(|(node, location, shape)| {
            let found = location.and_then(|_| arrays.next());
            (nodes[node].name.clone(), found.unwrap_or_else(|| Array::from_fn(shape, |_| 0.0)))
        });
        Ok(Gradients { tensors: tensors.collect(), loss: executable.read(system.loss, 1).await?[0] })
    }
}
