//! The solver: a model compiled for a device, ready to give gradients.

use crate::backend::device::Device;
use crate::backend::executable::Executable;
use crate::backend::store::Store;
use crate::base::wait::blocking;
use crate::base::{Array, Arrays, Error, Result};
use crate::engine::options::Options;
use crate::engine::statistics::Statistics;
use crate::engine::sums::Sums;
use crate::engine::variants::{Key, Variant, Variants};
use crate::model::Model;
use crate::program::{Location, Program, Writer};
use crate::system::System;
use crate::system::batch::Batch;
use crate::system::labels::LabelCount;
use crate::system::noise::RANGE;
use crate::system::ports::pieces;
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
    /// The serial of the tape whose forward pass alone has just run, so that its activations are on the device.
    pub(super) live: Option<u64>,
    /// Whether an app has had a recorder, through which it can write weights that the host has not seen.
    pub(super) has_recorded: bool,
}

/// The program of one step.
pub(crate) struct StepProgram {
    pub system: System,
    /// Before pruning, since the check needs instructions that a step does not.
    pub program: Program,
    /// Where an app records a batch in pieces. The host adds its own pieces up in `f64`.
    pub totals: Option<Totals>,
    pub label_count: Option<LabelCount>,
}

impl StepProgram {
    pub fn new(options: &Options, key: &Key, binding_limit: usize) -> Result<Self> {
        let mut w = Writer::new();
        let system = options.system(&mut w, key, binding_limit)?;
        system.step(&mut w);
        Ok(Self { system, program: w.program, totals: None, label_count: None })
    }

    pub(super) fn compile(variants: &Variants<Self>, key: &Key) -> Result<(Self, Executable)> {
        let Variants { store, options, .. } = variants;
        let mut step = Self::new(options, key, store.device.binding_limit())?;
        // The parameters come first, and may have been replaced since the graph was made.
        let Program { contents, shared, .. } = &mut step.program;
        let present = variants.first().into_iter().flat_map(|first| &first.code.program.contents);
        for (own, present) in
            contents.iter_mut().zip(present).filter(|(own, _)| shared.contains_key(&own.0.slot))
        {
            own.clone_from(present);
        }
        let rows = key.graph.rows_for(options.batch);
        let (mut program, constraints) = (step.program.clone().pruned(&[]), options.constraints());
        if variants.will_record() {
            let is_in_pieces = Executable::capacity_for(&store.device, &program, rows, constraints)? < rows;
            let mut w = Writer::after(program);
            step.totals =
                is_in_pieces.then(|| Totals::write(&mut w, &step.system, store.device.span(), false));
            step.label_count = LabelCount::write(&mut w, &step.system);
            program = w.program;
        }
        let executable = Executable::new(store, &program, rows, constraints)?;
        Ok((step, executable))
    }
}

/// A loss and its gradients.
#[derive(Clone, Debug, PartialEq)]
pub struct Gradients {
    pub(super) loss: f32,
    pub(super) tensors: Vec<(String, Array)>,
}

impl Gradients {
    /// The loss.
    pub fn loss(&self) -> f32 {
        self.loss
    }

    /// The gradient of the parameter, or of the input, with this name.
    pub fn get(&self, name: &str) -> Option<&Array> {
        self.iter().find(|(own, _)| *own == name).map(|(_, gradient)| gradient)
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
    /// Plans and compiles. The solver takes its own copy of the weights.
    pub fn new(device: &Device, model: &Model, options: &Options) -> Result<Self> {
        let model = model.in_mode(options.mode)?;
        Self::for_key(device, Some(model.clone()), options, Key::usual(&model, options)?)
    }

    /// Like [`Solver::new`], but compiles for data like this, and not for the model's own lengths and plain targets.
    pub fn for_batch(
        device: &Device,
        model: &Model,
        options: &Options,
        inputs: &Arrays,
        targets: &Arrays,
    ) -> Result<Self> {
        options.validate()?;
        let (model, batch) = model.batch(options, inputs, targets)?;
        Self::for_key(device, Some(model), options, Key::of(&batch))
    }

    pub(crate) fn for_key(
        device: &Device,
        model: Option<Model>,
        options: &Options,
        key: Key,
    ) -> Result<Self> {
        Ok(Self {
            variants: Variants::new(model, Store::new(device), options, key, StepProgram::compile)?,
            last: None,
            batches: 0,
            live: None,
            has_recorded: false,
        })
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
        Ok(self.solve_rounded(&batch).await?.1)
    }

    /// The outputs' tangents, if the batch has a direction, and the gradients.
    pub(crate) async fn solve_rounded(&mut self, batch: &Batch) -> Result<(Arrays, Gradients)> {
        let sums = self.solve(batch).await?;
        let round = |(name, shape, values): (&str, Vec<usize>, Option<&[f64]>)| {
            let rounded = Array::try_from_fn(shape, |at| values.map_or(0.0, |values| values[at] as f32))?;
            Ok((name.to_owned(), rounded))
        };
        let system = &self.variants.current().code.system;
        let tensors = sums.tensors(system, batch.rows).map(round).collect::<Result<_>>()?;
        Ok((
            sums.outputs(system, batch.rows).map(round).collect::<Result<_>>()?,
            Gradients { loss: sums.loss as f32, tensors },
        ))
    }

    /// Runs the last batch again, and reads back the loss alone. This is the step that
    /// benchmarks time. A batch that fits the device is still there, and is not sent again.
    pub fn repeat(&mut self) -> Result<f32> {
        blocking(self.repeat_async())
    }

    /// [`repeat`](Self::repeat) as a future, for [a browser](crate#in-a-browser).
    pub async fn repeat_async(&mut self) -> Result<f32> {
        let batch =
            self.last.clone().ok_or_else(|| Error::Options("there is no batch to repeat yet".to_owned()))?;
        let Variant { code: StepProgram { system, .. }, executable, .. } = self.variants.current_mut();
        let mut loss = 0.0;
        for piece in pieces(batch.rows, executable.capacity()) {
            if piece.rows.here < batch.rows {
                executable.write_all(system.ports.feed(&batch, &piece))?;
            }
            executable.run(system.phases(), piece.rows)?;
            loss += executable.read(system.loss, 1).await?[0];
        }
        Ok(loss)
    }

    /// Gives a parameter new values, with no new compilation.
    pub fn set_parameter(&mut self, name: &str, values: Array) -> Result<()> {
        let System { graph, weights, .. } = &self.variants.current().code.system;
        let (_, location) = weights.replaceable(graph, name, &values)?;
        self.live = None;
        self.remember(location, &values);
        self.variants.current_mut().executable.set_all([(location, values.values())])
    }

    /// Keeps a parameter's values on the host, for the check.
    fn remember(&mut self, location: Location, values: &Array) {
        let contents = self.variants.iter_mut().flat_map(|variant| &mut variant.code.program.contents);
        contents.filter(|(place, _)| *place == location).for_each(|(_, old)| *old = values.clone());
    }

    pub(super) async fn fetch_written_weights(&mut self) -> Result<()> {
        let Variant { code: StepProgram { program, .. }, executable, .. } = self.variants.current_mut();
        let stored = program
            .contents
            .iter()
            .filter(|(at, _)| self.has_recorded && program.shared.contains_key(&at.slot));
        let places = Vec::from_iter(stored.map(|(at, values)| (*at, values.shape().to_vec())));
        for ((location, _), values) in places.iter().zip(executable.read_arrays(&places).await?) {
            self.remember(*location, &values);
        }
        Ok(())
    }

    /// The size of the work, at the lengths of the last batch.
    pub fn statistics(&self) -> Statistics {
        let Variant { code: StepProgram { system, program, .. }, executable, .. } = self.variants.current();
        let (program, dispatches) = (program.clone().pruned(&[]), executable.dispatches(system.phases()));
        Statistics::new(system, &program, executable.capacity(), dispatches, executable.bytes())
    }

    /// The step of dropout for the last gradients, or else for the first.
    pub(crate) fn noise_step(&self) -> f32 {
        (self.batches.saturating_sub(1) % RANGE as u64) as f32
    }

    pub(crate) async fn solve(&mut self, batch: &Batch) -> Result<Sums> {
        batch.require_labels()?;
        (self.last, self.live) = (None, None);
        let step = self.noise_step();
        let Variant { code: StepProgram { system, program, .. }, executable, .. } =
            self.variants.select(Key::of(batch), (&batch.inputs, batch.rows), StepProgram::compile)?;
        system.require_statistics(batch.rows, executable.capacity())?;
        system.ports.noise.iter().try_for_each(|noise| executable.write(noise.step, &[step]))?;
        let mut halvings = 0.0;
        let sums = loop {
            system.scale.iter().try_for_each(|scale| executable.write(scale.halvings, &[halvings]))?;
            let mut sums = Sums::default();
            for piece in pieces(batch.rows, executable.capacity()) {
                executable.write_all(system.ports.feed(batch, &piece))?;
                executable.run(system.phases(), piece.rows)?;
                sums.add(system, program, &piece, executable).await?;
            }
            if system.scale.is_none() || halvings >= MOST_HALVINGS || !sums.overflows() {
                sums.halvings = halvings;
                break sums;
            }
            halvings += 4.0;
        };
        if sums.loss.is_nan() {
            self.variants.blame_indices(&batch.inputs, batch.rows).await?;
        }
        self.last = Some(batch.clone());
        Ok(sums)
    }
}

impl std::fmt::Debug for Solver {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Solver").field("options", &self.variants.options).finish_non_exhaustive()
    }
}
