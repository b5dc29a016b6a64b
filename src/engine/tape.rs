//! A solver's two passes apart, for a caller that forms its loss in between.

use crate::backend::device::Device;
use crate::backend::store::Store;
use crate::base::wait::blocking;
use crate::base::{Arrays, Error, Result};
use crate::engine::key::Key;
use crate::engine::options::Options;
use crate::engine::products::moved;
use crate::engine::runner::{self, Job};
use crate::engine::solver::{Gradients, LivePass, Solver};
use crate::engine::step::StepResults;
use crate::engine::variants::Variant;
use crate::graph::Parameter;
use crate::model::Model;
use crate::program::{Stage, Stages};
use crate::system::batch::{Batch, accept_inputs};
use crate::system::loss::Loss;

/// What [`Solver::backward`] needs of a forward pass. It holds the inputs, and nothing on the device.
#[derive(Clone, Debug)]
pub struct Tape {
    inputs: Arrays,
    /// The batch's number, from which dropout's masks follow.
    number: u64,
    pass: LivePass,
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
        Self::for_passes(Store::new(device), model, options, inputs)
    }

    /// The same on this solver's device, for another graph of the same network. The two hold the parameters that have
    /// one name just once, with this solver's values, and [`set_parameter`](Self::set_parameter) changes them for both.
    /// If such a parameter has another shape there, they share nothing.
    pub fn beside(&self, model: &Model, options: &Options, inputs: &Arrays) -> Result<Self> {
        let store = &self.variants.store;
        let model = &model.bound_to(inputs)?;
        let fits = |Parameter { name, values }: &Parameter| {
            store.weights.get(name).is_none_or(|held| held.shape() == values.shape())
        };
        let fits = model.any_graph()?.parameters.iter().all(fits);
        Self::for_passes(
            if fits { store.with_same_weights() } else { Store::new(&store.device) },
            model,
            options,
            inputs,
        )
    }

    fn for_passes(store: Store, model: &Model, options: &Options, inputs: &Arrays) -> Result<Self> {
        require_own_loss(options)?;
        let model = model.in_mode(options.mode)?.bound_to(inputs)?;
        let graph = model.graph_for(&model.shapes_of(&model.arrange(inputs)?)?)?;
        Self::for_key(store, Some(model), options, Key::for_every_output(graph))
    }

    /// Every output under its name, and the tape for their gradients. The loss must be [`Loss::OutputGradient`].
    pub fn forward(&mut self, inputs: &Arrays) -> Result<(Arrays, Tape)> {
        self.forward_at(inputs, self.batches)
    }

    /// The same, with the masks of dropout that a solver draws after `step` batches.
    pub fn forward_at(&mut self, inputs: &Arrays, step: u64) -> Result<(Arrays, Tape)> {
        require_own_loss(&self.variants.options)?;
        let (graph, arranged) = self.variants.graph_for(inputs)?;
        let rows = accept_inputs(&graph, &arranged)?;
        self.forget_batch();
        self.batches = step.saturating_add(1);
        let noise_step = self.noise_step();
        let Variant { code, executable, .. } =
            self.variants.select(Key::for_every_output(graph.clone()), &arranged, rows)?;
        let system = &code.system;
        system.require_statistics(rows, executable.capacity())?;
        let job = Job::new(Stage::Forward, rows)
            .with(&system.ports.inputs, &arranged)
            .numbering_rows(&system.ports);
        let job = job.setting(system.ports.noise.map(|noise| noise.step), [noise_step]);
        let outputs = blocking(runner::arrays(executable, &job, &system.outputs))?;

        let can_go_on = rows <= executable.capacity() && system.scale.is_none();
        blocking(self.variants.explain_nan(&outputs, &arranged, rows))?;
        let pass = LivePass::new(&self.variants.store);
        self.live = can_go_on.then_some(pass);
        let outputs = graph.output_names().into_iter().zip(outputs).collect();
        Ok((outputs, Tape { inputs: inputs.clone(), number: self.batches, pass }))
    }

    /// The gradients for one of this solver's tapes, from ∂loss/∂output for each output that the loss depends on.
    ///
    /// Right after its forward pass, it goes on from the activations on the device. Otherwise that pass runs again, with
    /// the same masks of dropout and the present weights.
    pub fn backward(&mut self, tape: &Tape, output_gradients: &Arrays) -> Result<Gradients> {
        let batch = self.variants.batch(&tape.inputs, output_gradients)?;
        let is_live = self.live.take() == Some(tape.pass) && tape.pass.has_weights_of(&self.variants.store);
        if !is_live || batch.goals.len() < batch.graph.outputs.len() {
            return Ok(self.replay(tape, &batch)?.1);
        }
        let Variant { code, executable, .. } = self.variants.current_mut();
        let job = Job::new(Stages::SWEEPS, batch.rows).with(&code.system.ports.targets, &batch.targets);
        Ok(Gradients::split(blocking(StepResults::of(executable, &job, &code.system))?)?.1)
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
        let batch =
            moved(&self.variants.options, self.variants.batch(&tape.inputs, output_gradients)?, directions)?;
        self.replay(tape, &batch)
    }

    fn replay(&mut self, tape: &Tape, batch: &Batch) -> Result<(Arrays, Gradients)> {
        let batches = std::mem::replace(&mut self.batches, tape.number);
        let results = blocking(self.solve(batch));
        self.batches = batches;
        Gradients::split(results?)
    }
}
