//! Training: the sweeps and an optimizer in one program, with the weights kept on the device.

mod buckets;
pub(crate) mod checkpoint;
mod data;
mod descent;
mod evaluation;
mod program;
mod running;
mod scores;
mod scoring;
mod settings;
mod sparse;
mod together;
mod update;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::backend::device::Device;
use crate::backend::executable::Executable;
use crate::backend::store::Store;
use crate::base::wait::blocking;
use crate::base::{Array, Arrays, Error, Result};
use crate::engine::options::Options;
use crate::engine::predictor::{Predictor, Shelved};
use crate::engine::statistics::Statistics;
use crate::engine::team::Team;
use crate::engine::variants::{Key, Variant, Variants};
use crate::model::Model;
use crate::program::Location;
use crate::system::batch::{Batch, accept_inputs};
use crate::system::ports::Piece;
use data::Loaded;
pub use evaluation::Evaluation;
use program::State;
pub(crate) use program::TrainingProgram;
pub use scores::ClassScore;
pub use settings::{Optimizer, ParameterGroup, Training};
use together::Membership;
use update::{COUNTERS, Counter};

/// A model being trained on a device. A step reads nothing back.
///
/// ```
/// use nilgrad::{Array, Builder, Device, Loss, Optimizer, Options, Trainer, Training};
///
/// let mut b = Builder::new(0);
/// let x = b.input("x", &[1]);
/// let y = b.linear("line", x, 1);
/// let (options, training) = (Options::new(Loss::Mse, 3), Training::new(Optimizer::Sgd, 0.1));
/// let mut trainer = Trainer::new(&Device::auto()?, &b.finish(y)?, &options, &training)?;
///
/// let (x, y) = (Array::new([3, 1], [0.0, 1.0, 2.0])?, Array::new([3, 1], [1.0, 3.0, 5.0])?);
/// for _ in 0..200 {
///     trainer.step(&x, &y)?;
/// }
/// assert!(trainer.evaluate(&x, &y)?.loss < 1e-6);
/// # Ok::<(), nilgrad::Error>(())
/// ```
pub struct Trainer {
    model: Model,
    training: Training,
    pub(crate) variants: Variants<TrainingProgram>,
    data: Option<Loaded>,
    /// The results that [`Trainer::keep_as_best`] has set aside. A checkpoint has them too.
    best: Vec<(String, Array)>,
    pub(crate) membership: Option<Membership>,
    /// Whether it has made a predictor that reads its weights.
    has_followers: AtomicBool,
}

/// How far a [`Trainer`] has come.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Progress {
    /// The steps taken, skipped ones included. The counts stop at 2²⁴; training does not.
    pub steps: u64,
    /// The steps that changed nothing, because their loss or gradient was not finite.
    pub skipped_steps: u64,
    /// The mean loss of the rows seen since progress was last asked for, where it was finite.
    pub loss: Option<f64>,
    /// The number of those rows.
    pub rows: u64,
    /// The rate of the last step.
    pub learning_rate: f64,
    /// The first step whose loss was not finite, counting from 1.
    pub bad_step: Option<u64>,
}

impl Trainer {
    /// Plans and compiles. `options.batch` is the most rows in a step.
    pub fn new(device: &Device, model: &Model, options: &Options, training: &Training) -> Result<Self> {
        let model = &options.training_form(model)?;
        Self::for_key(device, model, options, training, Key::usual(model, options)?, None)
    }

    pub(crate) fn for_key(
        device: &Device,
        model: &Model,
        options: &Options,
        training: &Training,
        key: Key,
        team: Option<Arc<dyn Team>>,
    ) -> Result<Self> {
        training.validate()?;
        let compile = TrainingProgram::compiler(model, training, team.is_some());
        let variants = Variants::new(Some(model.clone()), Store::new(device), options, key, compile)?;
        let mut trainer = Self {
            model: model.clone(),
            training: training.clone(),
            variants,
            data: None,
            best: Vec::new(),
            membership: team.map(Membership::new),
            has_followers: AtomicBool::new(false),
        };
        trainer.set_learning_rate(training.learning_rate)?;
        Ok(trainer)
    }

    /// Sends a batch to the device and queues a step on it.
    pub fn step(&mut self, input: &Array, target: &Array) -> Result<()> {
        self.step_named(&input.into(), &target.into())
    }

    /// The same for several inputs or outputs. The loss is the sum over the outputs that have a target.
    pub fn step_named(&mut self, inputs: &Arrays, targets: &Arrays) -> Result<()> {
        let batch = self.variants.batch(inputs, targets)?;
        // In a team another share may ignore labels where this one ignores none, which changes what its mean divides by.
        let key = if self.membership.is_some() { Key::of(&batch).ignoring_labels() } else { Key::of(&batch) };
        self.select(key, &batch.inputs, batch.rows)?;
        self.step_in_pieces(batch.rows, Some(&batch), |executable, code, piece| {
            executable.write_all(code.system.ports.feed(&batch, piece))
        })
    }

    fn select(&mut self, key: Key, inputs: &[Array], rows: usize) -> Result<&mut Variant<TrainingProgram>> {
        self.variants.select(
            key,
            (inputs, rows),
            TrainingProgram::compiler(&self.model, &self.training, self.membership.is_some()),
        )
    }

    fn step_in_pieces(
        &mut self,
        rows: usize,
        batch: Option<&Batch>,
        feed: impl Fn(&mut Executable, &TrainingProgram, &Piece) -> Result<()>,
    ) -> Result<()> {
        if self.membership.is_some() {
            return self.step_together(rows, batch, feed);
        }
        let Variant { code, executable, .. } = self.variants.current_mut();
        let last = code.run_pieces(executable, rows, code.piece.end, feed)?;
        executable.run(code.finish.clone(), last)?;
        executable.submit()
    }

    /// Waits for the queued steps, and reports on them.
    pub fn progress(&mut self) -> Result<Progress> {
        blocking(self.progress_async())
    }

    /// [`progress`](Self::progress) as a future, for [a browser](crate#in-a-browser).
    pub async fn progress_async(&mut self) -> Result<Progress> {
        let Variant { code, executable, .. } = self.variants.current_mut();
        let counters = executable.read(Location::start(code.update.counters), COUNTERS).await?;
        executable.write(code.counter(Counter::LossSum), &[0.0; 2])?;
        let value = |which: Counter| f64::from(counters[which as usize]);
        Ok(Progress {
            steps: value(Counter::Steps) as u64,
            skipped_steps: value(Counter::Skipped) as u64,
            loss: (value(Counter::RowSum) > 0.0).then(|| value(Counter::LossSum) / value(Counter::RowSum)),
            rows: value(Counter::RowSum) as u64 * code.system.graph.fixed_batch.unwrap_or(1) as u64,
            learning_rate: value(Counter::Rate),
            bad_step: Some(value(Counter::BadStep) as u64).filter(|&step| step > 0),
        })
    }

    /// Replaces the rate, or the start of its cosine, for the steps that are queued or recorded from now on.
    pub fn set_learning_rate(&mut self, learning_rate: f64) -> Result<()> {
        let training = Training { learning_rate, ..self.training.clone() };
        training.validate()?;
        self.training = training;
        let Variant { code, executable, .. } = self.variants.current_mut();
        executable.set(code.counter(Counter::BaseRate), &[learning_rate as f32])
    }

    /// The output for each row of `input`, with the present weights. For several inputs or outputs, use a
    /// [`predictor`](Self::predictor).
    pub fn predict(&mut self, input: &Array) -> Result<Array> {
        let (graph, inputs) = self.variants.graph_for(&input.into())?;
        let (rows, goals) =
            (accept_inputs(&graph, &inputs)?, self.variants.options.criterion().usual_goals(&graph)?);
        let Variant { code, executable, .. } = self.select(Key::new(graph, goals), &inputs, rows)?;
        let output = blocking(code.inference.run(executable, &inputs, rows))?.swap_remove(0);
        if output.values().iter().any(|value| value.is_nan()) {
            blocking(self.variants.blame_indices(&inputs, rows))?;
        }
        Ok(output)
    }

    /// A predictor for batches of another size. It reads the weights that this trainer updates, with no copy.
    pub fn predictor(&self, batch: usize) -> Result<Predictor> {
        self.follower(batch, Vec::new())
    }

    /// Likewise, one that reads their [average](Training::average).
    pub fn averaged_predictor(&self, batch: usize) -> Result<Predictor> {
        if self.training.average.is_none() {
            return Err(Error::Options("the trainer keeps no average; see Training::average".to_owned()));
        }
        let TrainingProgram { program, system, update, .. } = &self.variants.current().code;
        let shelved = |&(node, Location { slot, offset }): &(usize, Location)| Shelved {
            name: system.graph.nodes[node].name.clone(),
            slot: (program.shared[&slot].clone(), program.slots[slot].len),
            offset,
        };
        self.follower(batch, update.averages.iter().map(shelved).collect())
    }

    fn follower(&self, batch: usize, moved: Vec<Shelved>) -> Result<Predictor> {
        self.has_followers.store(true, Ordering::Relaxed);
        let options = Options { batch, ..self.variants.options.clone() };
        Predictor::bound_to(&self.variants.store, &self.model, &options, Some(moved))
    }

    /// Gives a trained parameter, and its average, new values.
    pub fn set_parameter(&mut self, name: &str, values: Array) -> Result<()> {
        let Variant { code, executable, .. } = self.variants.current_mut();
        let (node, _) = code.system.weights.replaceable(&code.system.graph, name, &values)?;
        executable.set_all(code.writable(node)?.into_iter().map(|location| (location, values.values())))
    }

    /// Forgets the momentum, Adam's means and any gradients that have been added up. The weights' average starts
    /// afresh with the next step. The count of steps, and so the rate's schedule, goes on.
    pub fn reset_optimizer(&mut self) -> Result<()> {
        let Variant { code, executable, .. } = self.variants.current_mut();
        executable.set_all(code.memory().into_iter().map(|(location, len)| (location, vec![0.0; len])))
    }

    /// The model with the present weights and statistics, or with their [average](Training::average). Its file
    /// is for inference, even if the one that it came from was exported for training.
    pub fn model(&mut self) -> Result<Model> {
        blocking(self.model_async())
    }

    /// [`model`](Self::model) as a future, for [a browser](crate#in-a-browser).
    pub async fn model_async(&mut self) -> Result<Model> {
        let results = self.read_state(self.results()).await?;
        self.model.trained(results)
    }

    /// The state that inference reads.
    fn results(&self) -> State {
        if self.training.average.is_some() { State::Average } else { State::Weights }
    }

    /// The size of a step's work, the optimizer's included.
    pub fn statistics(&self) -> Statistics {
        let Variant { code, executable, .. } = self.variants.current();
        let dispatches = executable.dispatches(0..code.finish.end);
        Statistics::new(&code.system, &code.program, executable.capacity(), dispatches, executable.bytes())
    }

    /// Reads one kind of state, by parameter.
    async fn read_state(&mut self, state: State) -> Result<Vec<(String, Array)>> {
        let Variant { code, executable, .. } = self.variants.current_mut();
        let places =
            code.places(state).into_iter().map(|(node, location)| (&code.system.graph.nodes[node], location));
        let (names, places): (Vec<_>, Vec<_>) =
            places.map(|(node, at)| (node.name.clone(), (at, node.shape.clone()))).unzip();
        Ok(names.into_iter().zip(executable.read_arrays(&places).await?).collect())
    }
}

#[cfg_attr(not(feature = "fit"), allow(dead_code))]
impl Trainer {
    pub(crate) fn keep_as_best(&mut self) -> Result<()> {
        self.best = blocking(self.read_state(self.results()))?;
        Ok(())
    }

    /// The model that was kept as the best, or else the present one.
    pub(crate) fn best_model(&mut self) -> Result<Model> {
        if self.best.is_empty() { self.model() } else { self.model.trained(self.best.clone()) }
    }

    /// Lets inference go back to that model.
    pub(crate) fn return_to_best(&mut self) -> Result<()> {
        let (state, Variant { code, executable, .. }) = (self.results(), self.variants.current_mut());
        let mut kept = code.places(state).into_iter().zip(&self.best);
        kept.try_for_each(|((_, location), (_, values))| executable.write(location, values.values()))
    }
}

impl std::fmt::Debug for Trainer {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Trainer").field("training", &self.training).finish_non_exhaustive()
    }
}
