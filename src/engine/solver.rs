//! The solver: a model compiled for a device, ready to give gradients.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::backend::device::{Device, span_within};
use crate::backend::executable::Executable;
use crate::backend::store::Store;
use crate::base::wait::blocking;
use crate::base::{Array, Arrays, Encoding, Error, Result};
use crate::engine::key::Key;
use crate::engine::options::Options;
use crate::engine::runner::{self, Job, Readout};
use crate::engine::statistics::Statistics;
use crate::engine::step::{NamedValues, StepProgram, StepResults};
use crate::engine::variants::{Compile, Variant, Variants};
use crate::model::Model;
use crate::program::{Stages, Writer};
use crate::system::batch::Batch;
use crate::system::labels::LabelCount;
use crate::system::noise::RANGE;
use crate::system::scaling::MOST_HALVINGS;
use crate::system::totals::Totals;

/// A model compiled for a device: it solves (I − B) X* = G for any batch, and gives the gradients.
///
/// Inputs of new lengths are compiled for when they first come, and use the weights that are on the device.
pub struct Solver {
    pub(crate) variants: Variants<StepProgram>,
    pub(crate) last: Option<Batch>,
    /// The batches whose gradients have been asked for. Each has had masks of its own from dropout.
    pub(super) batches: u64,
    /// In mixed precision, how often the last batch's loss scale had to be halved.
    pub(crate) halvings: f32,
    /// The forward pass that has just run alone, so that its activations are on the device.
    pub(super) live: Option<LivePass>,
}

/// Tells a forward pass from all others.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct LivePass {
    serial: u64,
    weight_changes: u64,
}

impl LivePass {
    pub fn new(store: &Store) -> Self {
        static PASSES: AtomicU64 = AtomicU64::new(0);
        Self { serial: PASSES.fetch_add(1, Ordering::Relaxed), weight_changes: store.weights.changes() }
    }

    pub fn has_weights_of(self, store: &Store) -> bool {
        self.weight_changes == store.weights.changes()
    }
}

impl Compile for StepProgram {
    type Setup = ();

    fn compile(variants: &Variants<Self>, options: &Options, key: &Key) -> Result<(Self, Executable)> {
        let store = &variants.store;
        let mut step = Self::new(key, options, store.device.binding_limit(), &store.weights.placement())?;
        let rows = key.graph.rows_for(options.batch);
        let mut program = step.program.clone().pruned(&[]);
        if variants.will_record() {
            let is_in_pieces =
                Executable::prepare(store, &program, rows, options.constraints())?.footprint.rows < rows;
            let mut w = Writer::after(program);
            step.totals = is_in_pieces.then(|| {
                Totals::write(&mut w, &step.system, span_within(store.device.binding_limit()), false)
            });
            step.label_count = LabelCount::write(&mut w, &step.system);
            program = w.program;
        }
        Ok((step, Executable::new(store, &program, rows, options.constraints())?))
    }
}

/// A loss and its gradients.
#[derive(Clone, Debug, PartialEq)]
pub struct Gradients {
    loss: f32,
    tensors: Vec<(String, Array)>,
}

impl Gradients {
    /// A step's tangents of the outputs, and its gradients.
    pub(crate) fn split(results: StepResults<f32>) -> Result<(Arrays, Self)> {
        let tangents = results.tangents.into_iter().map(NamedValues::into_array).collect::<Result<_>>()?;
        let tensors = results.gradients.into_iter().map(NamedValues::into_array).collect::<Result<_>>()?;
        Ok((tangents, Self { loss: results.loss, tensors }))
    }

    /// The loss.
    pub fn loss(&self) -> f32 {
        self.loss
    }

    /// The gradient of the parameter, or of the input, with this name.
    pub fn get(&self, name: &str) -> Option<&Array> {
        self.iter().find(|(known, _)| *known == name).map(|(_, gradient)| gradient)
    }

    /// Each gradient with its name, in the model's order; the inputs' come last.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Array)> {
        self.tensors.iter().map(|(name, gradient)| (&name[..], gradient))
    }
}

impl IntoIterator for Gradients {
    type Item = (String, Array);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.tensors.into_iter()
    }
}

impl Solver {
    /// Plans and compiles. The weights are shared with whatever else uses this model on this device.
    pub fn new(device: &Device, model: &Model, options: &Options) -> Result<Self> {
        let model = model.in_mode(options.mode)?;
        Self::for_key(Store::new(device), Some(model.clone()), options, Key::usual(&model, options)?)
    }

    /// Like [`Solver::new`], but compiles for data like this, and not for the model's own lengths and plain targets.
    pub fn for_batch(
        device: &Device,
        model: &Model,
        options: &Options,
        inputs: &Arrays,
        targets: &Arrays,
    ) -> Result<Self> {
        let (model, batch) = options.bind(model, inputs, targets)?;
        Self::for_key(Store::new(device), Some(model), options, Key::of(&batch))
    }

    pub(crate) fn for_key(store: Store, model: Option<Model>, options: &Options, key: Key) -> Result<Self> {
        // Those with gradients are the ones that a caller replaces, which then takes no copy of the others.
        let wanted = options.wanted(&key.graph)?;
        key.hold(&store, options, |number| wanted.binary_search(&number).is_ok())?;
        key.hold(&store, options, |_| true)?;
        let variants = Variants::new(model, store, options, (), key)?;
        Ok(Self { variants, last: None, batches: 0, halvings: 0.0, live: None })
    }

    /// The loss and the gradients for a batch. With [`Loss::OutputGradient`](crate::Loss), `target`
    /// is ∂loss/∂output. The same batch gives the same bits, but that dropout in
    /// [`Mode::Train`](crate::Mode) draws new masks for each call. The stored statistics of batch norm stay as they are.
    pub fn gradients(&mut self, input: &Array, target: &Array) -> Result<Gradients> {
        self.gradients_named(&input.into(), &target.into())
    }

    /// The same for several inputs or outputs. The loss is the sum over the outputs that have a target.
    pub fn gradients_named(&mut self, inputs: &Arrays, targets: &Arrays) -> Result<Gradients> {
        blocking(self.gradients_async(inputs, targets))
    }

    /// [`gradients_named`](Self::gradients_named) as a future, for [a browser](crate#in-a-browser).
    pub async fn gradients_async(&mut self, inputs: &Arrays, targets: &Arrays) -> Result<Gradients> {
        let batch = self.variants.batch(inputs, targets)?;
        self.batches += 1;
        Ok(Gradients::split(self.solve(&batch).await?)?.1)
    }

    /// Runs the last batch again, and reads back the loss alone. This is the step that
    /// benchmarks time. A batch that fits the device is still there, and is not sent again.
    pub fn repeat(&mut self) -> Result<f32> {
        blocking(self.repeat_async())
    }

    /// [`repeat`](Self::repeat) as a future, for [a browser](crate#in-a-browser).
    pub async fn repeat_async(&mut self) -> Result<f32> {
        let batch =
            self.last.as_ref().ok_or_else(|| Error::Options("there is no batch to repeat yet".to_owned()))?;
        let Variant { code, executable, .. } = self.variants.current_mut();
        let job = match batch.rows <= executable.capacity() {
            true => Job::new(Stages::STEP, batch.rows),
            false => Job::of_batch(Stages::STEP, &code.system.ports, batch),
        };
        Ok(runner::results(executable, &job, &[Readout::sum(code.system.loss, 1)]).await?[0][0])
    }

    /// Each parameter, scalars too, with the model's values or those that it was last [given](Self::set_parameter).
    pub fn parameters(&self) -> impl Iterator<Item = (&str, Array)> {
        let names = self.variants.current().key.graph.parameters.iter().map(|parameter| &*parameter.name);
        names.filter_map(|name| Some((name, self.parameter(name)?)))
    }

    /// One of those, or a parameter of a solver that is [beside](Self::beside) this one.
    pub fn parameter(&self, name: &str) -> Option<Array> {
        self.variants.store.weights.get(name)
    }

    /// Gives a parameter new values, with no new compilation. The model and its other users keep the old ones.
    /// Only a frozen weight that the device holds in another [`Encoding`] than the new values have is compiled for again.
    pub fn set_parameter(&mut self, name: &str, values: Array) -> Result<()> {
        let held = self.variants.store.weights.clone();
        let quantize = self.variants.options.quantize;
        if !held.is_lent() && held.get(name).is_some_and(|held| held.is(&values)) {
            return Ok(());
        }
        let Variant { code, executable, .. } = self.variants.current_mut();
        let (_, location) = code.system.weights.replaceable(&code.system.graph, name, &values)?;
        let stored = held.encoding_of(name);
        if [Some(Encoding::F32), Some(values.encoding()), quantize].contains(&Some(stored))
            && !executable.is_stale()
        {
            return executable.set_weight(name, location, values);
        }
        held.relocate(name, &values, if quantize == Some(stored) { stored } else { Encoding::F32 })?;
        self.forget_batch();
        self.variants.renew()
    }

    /// On the CPU path, gives back the memory of the last batch and its activations until the solver is next used.
    pub fn release_memory(&mut self) {
        self.forget_batch();
        self.variants.current_mut().executable.release();
    }

    /// The size of the work, at the lengths of the last batch.
    pub fn statistics(&self) -> Statistics {
        let Variant { code, executable, .. } = self.variants.current();
        Statistics::of(&code.system, &code.program.clone().pruned(&[]), executable, Stages::STEP)
    }

    /// The step of dropout for the last gradients, or else for the first.
    pub(crate) fn noise_step(&self) -> f32 {
        (self.batches.saturating_sub(1) % RANGE as u64) as f32
    }

    /// For when the batch on the device is about to be replaced.
    pub(super) fn forget_batch(&mut self) {
        self.last = None;
        self.live = None;
    }

    pub(crate) async fn solve(&mut self, batch: &Batch) -> Result<StepResults<f32>> {
        batch.require_labels()?;
        self.forget_batch();
        let noise_step = self.noise_step();
        let Variant { code, executable, .. } =
            self.variants.select(Key::of(batch), &batch.inputs, batch.rows)?;
        code.system.require_statistics(batch.rows, executable.capacity())?;
        self.halvings = 0.0;
        let results = loop {
            let results =
                StepResults::of(executable, &code.job(batch, noise_step, self.halvings), &code.system)
                    .await?;
            if code.system.scale.is_none() || self.halvings >= MOST_HALVINGS || !results.overflows() {
                break results;
            }
            self.halvings += 4.0;
        };
        if results.loss.is_nan() {
            self.variants.blame_indices(&batch.inputs, batch.rows).await?;
        }
        self.last = Some(batch.clone());
        Ok(results)
    }
}

impl std::fmt::Debug for Solver {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Solver").field("options", &self.variants.options).finish_non_exhaustive()
    }
}
