//! The trainer: how it is made, and its weights and settings between steps.

use std::hash::Hasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::program::{Outline, State, TrainerSetup, TrainingProgram};
use super::together::Membership;
use crate::backend::device::Device;
use crate::backend::store::Store;
use crate::base::wait::blocking;
use crate::base::{Array, Arrays, Error, Result};
use crate::engine::export::may_be_exported;
use crate::engine::key::Key;
use crate::engine::options::Options;
use crate::engine::predictor::Predictor;
use crate::engine::statistics::Statistics;
use crate::engine::team::{Team, gather_json};
use crate::engine::variants::{Variant, Variants};
use crate::graph::NodeId;
use crate::model::Model;
use crate::optimizer::decision::{COUNTERS, Counter};
use crate::optimizer::settings::Training;
use crate::program::banks::{Placement, SharedPlace};
use crate::program::{Location, Stage};
use crate::system::batch::accept_inputs;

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
    pub(super) model: Model,
    pub(crate) variants: Variants<TrainingProgram>,
    pub(super) data: Option<Loaded>,
    /// The results that [`Trainer::keep_as_best`] has set aside. A checkpoint has them too.
    pub(super) best: Vec<(String, Array)>,
    /// The [outline](TrainingProgram::outline) of the batches whose gradients wait for a step.
    pub(crate) waiting: Option<Outline>,
    pub(crate) membership: Option<Membership>,
    /// Whether it has made a predictor that reads its weights.
    pub(super) has_followers: AtomicBool,
}

/// A data set that a trainer keeps, so that a step needs only the numbers of its rows.
#[derive(Clone)]
pub(super) struct Loaded {
    pub inputs: Arrays,
    pub targets: Arrays,
    pub rows: usize,
    /// The variant that was given a copy on the device.
    pub holder: Option<Key>,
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

    /// One of a team's trainers, which all start from the same model with the same settings.
    ///
    /// Each step then takes this process's share of a batch, of up to `options.batch` rows, and the shares follow each
    /// other by rank. The result is that of one step on the whole batch, but that batch norm in training mode uses each
    /// share's own statistics. Everything else, such as an evaluation or a checkpoint, is each process's own affair.
    pub fn in_team(
        device: &Device,
        model: &Model,
        options: &Options,
        training: &Training,
        team: Arc<dyn Team>,
    ) -> Result<Self> {
        let model = &options.training_form(model)?;
        let mut print = fnv::FnvHasher::default();
        model
            .parameters()
            .for_each(|(_, values)| values.each_part(|part| print.write(bytemuck::cast_slice(part))));
        let trainer =
            Self::for_key(device, model, options, training, Key::usual(model, options)?, Some(team.clone()))?;
        let trained = Vec::from_iter(trainer.variants.current().code.trained_names());
        let all = gather_json(
            &*team,
            &[print.finish().to_string(), format!("{trained:?} {} {training:?}", options.loss)],
        )?;
        let differences = [0, 1].map(|part| all.iter().position(|theirs| theirs[part] != all[0][part]));
        match differences
            .into_iter()
            .zip(["other weights", "other settings"])
            .find_map(|(rank, what)| Some((rank?, what)))
        {
            Some((rank, what)) => Err(Error::Options(format!("process {rank} has {what} than process 0"))),
            None => Ok(trainer),
        }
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
        let store = Store::new(device);
        // An app's shader needs all the weights in one buffer, which is then the trainer's own.
        if !(device.is_lent() && may_be_exported(&key.graph)) || options.quantize.is_some() {
            let trained = options.wanted(&key.graph)?;
            key.hold(&store, options, |number| trained.binary_search(&number).is_err())?;
        }
        let setup = TrainerSetup { training: training.clone(), in_team: team.is_some() };
        let variants = Variants::new(Some(model.clone()), store, options, setup, key)?;
        let mut trainer = Self {
            model: model.clone(),
            variants,
            data: None,
            best: Vec::new(),
            waiting: None,
            membership: team.map(Membership::new),
            has_followers: AtomicBool::new(false),
        };
        trainer.set_learning_rate(training.learning_rate)?;
        Ok(trainer)
    }

    pub(super) fn training(&self) -> &Training {
        &self.variants.setup.training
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
        let training = Training { learning_rate, ..self.training().clone() };
        training.validate()?;
        self.variants.setup.training = training;
        let Variant { code, executable, .. } = self.variants.current_mut();
        executable.set(code.counter(Counter::BaseRate), &[learning_rate as f32])
    }

    /// The output for each row of `input`, with the present weights. For several inputs or outputs, use a
    /// [`predictor`](Self::predictor).
    pub fn predict(&mut self, input: &Array) -> Result<Array> {
        let (graph, inputs) = self.variants.graph_for(&input.into())?;
        let rows = accept_inputs(&graph, &inputs)?;
        let goals = self.variants.options.criterion().usual_goals(&graph)?;
        let Variant { code, executable, .. } = self.variants.select(Key::new(graph, goals), &inputs, rows)?;
        let Some(inference) = &code.inference else {
            executable.submit()?;
            let averages = self.averages();
            let options = Options { batch: 1, ..self.variants.options.clone() };
            return Predictor::bound_to(&self.variants.store, &self.model, &options, Some(averages))?
                .predict(input);
        };
        let mut outputs = blocking(inference.run(executable, &inputs, rows))?;
        blocking(self.variants.explain_nan(&outputs[..1], &inputs, rows))?;
        Ok(outputs.swap_remove(0))
    }

    /// A predictor for batches of another size. It reads the weights that this trainer updates, with no copy.
    pub fn predictor(&self, batch: usize) -> Result<Predictor> {
        self.follower(batch, Placement::new())
    }

    /// Likewise, one that reads their [average](Training::average).
    pub fn averaged_predictor(&self, batch: usize) -> Result<Predictor> {
        if self.training().average.is_none() {
            return Err(Error::Options("the trainer keeps no average; see Training::average".to_owned()));
        }
        self.follower(batch, self.averages())
    }

    /// Where the weights' averages lie, if it keeps any.
    fn averages(&self) -> Placement {
        let TrainingProgram { program, system, update, .. } = &self.variants.current().code;
        let place = |&(node, Location { slot, offset }): &(NodeId, Location)| {
            let place = SharedPlace {
                slot: program.shared[&slot].clone(),
                len: program.slots[slot].len,
                offset,
                encoding: program.encoding_of(slot),
            };
            (system.graph.nodes[node].name.clone(), place)
        };
        update.averages.iter().map(place).collect()
    }

    fn follower(&self, batch: usize, replaced: Placement) -> Result<Predictor> {
        self.has_followers.store(true, Ordering::Relaxed);
        let options = Options { batch, ..self.variants.options.clone() };
        Predictor::bound_to(&self.variants.store, &self.model, &options, Some(replaced))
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
        self.waiting = None;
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
        if self.training().average.is_some() { State::Average } else { State::Weights }
    }

    /// The size of a step's work, the optimizer's included.
    pub fn statistics(&self) -> Statistics {
        let Variant { code, executable, .. } = self.variants.current();
        let statistics =
            Statistics::of(&code.system, &code.program, executable, Stage::Forward.to(Stage::Update));
        Statistics { fallbacks: code.arrangement.fallbacks.clone(), ..statistics }
    }

    /// Reads one kind of state, by parameter.
    pub(super) async fn read_state(&mut self, state: State) -> Result<Vec<(String, Array)>> {
        let Variant { code, executable, .. } = self.variants.current_mut();
        let places =
            code.places(state).into_iter().map(|(node, location)| (&code.system.graph.nodes[node], location));
        let (names, places): (Vec<_>, Vec<_>) =
            places.map(|(node, at)| (node.name.clone(), (at, &node.shape[..]))).unzip();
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
        let state = self.results();
        let Variant { code, executable, .. } = self.variants.current_mut();
        let mut kept = code.places(state).into_iter().zip(&self.best);
        kept.try_for_each(|((_, location), (_, values))| executable.write(location, values.values()))
    }
}

impl std::fmt::Debug for Trainer {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Trainer").field("training", self.training()).finish_non_exhaustive()
    }
}
