//! Training: the sweeps and an optimizer in one program, with the weights kept on the device.

mod checkpoint;
mod evaluation;
mod settings;
mod update;

use std::collections::{BTreeSet, HashMap, hash_map};
use std::ops::Range;

use crate::backend::device::Device;
use crate::backend::executable::Executable;
use crate::backend::store::Store;
use crate::base::{Array, Error, Result};
use crate::engine::options::Options;
use crate::engine::predictor::{Inference, Predictor};
use crate::engine::statistics::Statistics;
use crate::graph::NodeId;
use crate::model::Model;
use crate::program::{Location, Program, Rows, Writer};
use crate::system::System;
use crate::system::ports::{Batch, pieces};
use crate::system::weights::Trained;
pub use evaluation::Evaluation;
pub use settings::{Optimizer, Training};
use update::{COUNTERS, Counter, Update};

/// With no memory limit, a data set of up to this many bytes stays on the device.
const DATA_ROOM: usize = 1 << 30;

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
    options: Options,
    store: Store,
    pub(crate) layout: TrainingProgram,
    pub(crate) executable: Executable,
    /// The data set, and whether the device has a copy.
    data: Option<(Batch, bool)>,
}

/// A training program, and where its parts are.
pub(crate) struct TrainingProgram {
    program: Program,
    pub system: System,
    /// Where a batch needs several pieces: the flag for its first.
    pub first_piece: Option<Location>,
    /// The phases for each piece, and for the end of a batch.
    pub piece: Range<usize>,
    pub finish: Range<usize>,
    update: Update,
    pub inference: Inference,
    /// The phase after inference gives the loss of its output.
    evaluated: Location,
}

/// What training keeps for each trained parameter.
#[derive(Clone, Copy)]
enum State {
    Weights,
    /// The optimizer's running average of this number.
    Moment(usize),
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

impl TrainingProgram {
    fn new(model: &Model, options: &Options, training: &Training, in_pieces: bool) -> Result<Self> {
        let mut w = Writer::new();
        let system = options.system(&mut w, model.graph(options.batch)?)?;
        if system.gradients.is_empty() {
            return Err(Error::Options(
                "there is nothing to train: no chosen parameter gets a gradient".to_owned(),
            ));
        }
        system.step(&mut w);
        let piece = 0..w.next_phase() + 1;
        let mut results = [&[system.loss.slot], &system.gradients[..]].concat();
        let mut first_piece = None;
        if in_pieces {
            let (flag, sums) = update::write_accumulation(&mut w, &results);
            (first_piece, results) = (Some(flag), sums);
        }
        let constrained = BTreeSet::from_iter(model.orthogonal_weights()?);
        let trained =
            system.wanted.iter().filter(|wanted| wanted.gradient.is_some()).map(|wanted| wanted.node);
        let orthogonal: Vec<NodeId> =
            trained.filter(|&node| constrained.contains(&system.graph.nodes[node].name)).collect();
        let update = Update::write(&mut w, &system, training, results[0], &results[1..], &orthogonal);
        let finish = piece.end..w.program.phases.len();
        let inference = Inference::write(&mut w, &system.graph, &system.weights, system.ports.input.clone());
        let evaluated = evaluation::write_loss(&mut w, &system, &inference);
        Ok(Self {
            program: w.program.pruned(&[]),
            system,
            first_piece,
            piece,
            finish,
            update,
            inference,
            evaluated,
        })
    }

    fn location(&self, state: State, stretch: &Trained) -> Location {
        match state {
            State::Weights => stretch.weights,
            State::Moment(order) => stretch.within(&self.update.moments[order]),
        }
    }

    fn counter(&self, which: Counter) -> Location {
        Location { slot: self.update.counters, offset: which as usize }
    }
}

impl Trainer {
    /// Plans and compiles. `options.batch` is the most rows in a step.
    pub fn new(device: &Device, model: &Model, options: &Options, training: &Training) -> Result<Self> {
        options.validate()?;
        training.validate()?;
        let mut layout = TrainingProgram::new(model, options, training, false)?;
        let rows = layout.system.graph.rows_for(options.batch);
        if Executable::capacity_for(device, &layout.program, rows, options.constraints())? < rows {
            layout = TrainingProgram::new(model, options, training, true)?;
        }
        let store = Store::new(device);
        let executable = Executable::new(&store, &layout.program, rows, options.constraints())?;
        let mut trainer = Self {
            model: model.clone(),
            training: training.clone(),
            options: options.clone(),
            store,
            layout,
            executable,
            data: None,
        };
        trainer.set_learning_rate(training.learning_rate)?;
        Ok(trainer)
    }

    /// Sends a batch to the device and queues a step on it.
    pub fn step(&mut self, input: &Array, target: &Array) -> Result<()> {
        let system = &self.layout.system;
        let batch = system.ports.accept(&system.graph, input, target)?;
        self.step_in_pieces(batch.rows, |executable, layout, piece| {
            layout
                .system
                .ports
                .feed(&batch, piece)
                .into_iter()
                .try_for_each(|(location, values)| executable.write(location, values))
        })
    }

    /// Checks a data set, and keeps it for [`Trainer::step_on`]: on the device, if it fits.
    pub fn load_data(&mut self, inputs: &Array, targets: &Array) -> Result<()> {
        let System { graph, ports, .. } = &self.layout.system;
        self.data = None;
        if graph.fixed_batch.is_some() {
            // The graph's row is a whole batch, so batches are put together and checked one by one.
            if inputs.rows() != targets.rows() {
                return Err(Error::Data(format!(
                    "there are {} inputs, but {} targets",
                    inputs.rows(),
                    targets.rows()
                )));
            }
            self.data =
                Some((Batch { input: inputs.clone(), target: targets.clone(), rows: inputs.rows() }, false));
            return Ok(());
        }
        let batch = ports.accept(graph, inputs, targets)?;
        let tables = [(&ports.input, &batch.input), (&ports.target, &batch.target)];
        let tables = tables.map(|(port, array)| (port.slot, port.len(), array.values()));
        let resident = match &mut self.executable {
            Executable::Gpu(player) => {
                player.hold(&tables, self.options.memory_limit.unwrap_or(player.bytes() + DATA_ROOM))?
            }
            Executable::Cpu(_) => false,
        };
        self.data = Some((batch, resident));
        Ok(())
    }

    /// Queues a step on the rows of the loaded data that have these numbers.
    pub fn step_on(&mut self, rows: &[usize]) -> Result<()> {
        let (data, resident) =
            self.data.clone().ok_or_else(|| Error::Options("no data has been loaded".to_owned()))?;
        if !resident || rows.is_empty() || rows.iter().any(|&row| row >= data.rows) {
            return self.step(&data.input.select_rows(rows)?, &data.target.select_rows(rows)?);
        }
        self.step_in_pieces(rows.len(), |executable, _, piece| match executable {
            Executable::Gpu(player) => player.gather(&rows[piece.first..][..piece.rows.here]),
            Executable::Cpu(_) => unreachable!("only a GPU holds data"),
        })
    }

    fn step_in_pieces(
        &mut self,
        rows: usize,
        feed: impl Fn(&mut Executable, &TrainingProgram, &crate::system::ports::Piece) -> Result<()>,
    ) -> Result<()> {
        let capacity = self.executable.capacity();
        if rows > capacity && self.layout.first_piece.is_none() {
            return Err(Error::Options(format!(
                "the step has {rows} rows, but the trainer was made for a batch of {capacity}"
            )));
        }
        let mut last = Rows::all(rows);
        for piece in pieces(rows, capacity) {
            feed(&mut self.executable, &self.layout, &piece)?;
            if let Some(flag) = self.layout.first_piece {
                self.executable.write(flag, &[f32::from(piece.first == 0)])?;
            }
            self.executable.run(self.layout.piece.clone(), piece.rows)?;
            last = piece.rows;
        }
        self.executable.run(self.layout.finish.clone(), last)?;
        self.executable.submit()
    }

    /// Waits for the queued steps, and reports on them.
    pub fn progress(&mut self) -> Result<Progress> {
        let counters = self.executable.read(Location::start(self.layout.update.counters), COUNTERS)?;
        self.executable.write(self.layout.counter(Counter::LossSum), &[0.0; 2])?;
        Ok(self.layout.progress(&counters))
    }

    /// Replaces the rate, or the start of its cosine, for the steps from now on.
    pub fn set_learning_rate(&mut self, learning_rate: f64) -> Result<()> {
        let training = Training { learning_rate, ..self.training.clone() };
        training.validate()?;
        self.training = training;
        self.executable.write(self.layout.counter(Counter::BaseRate), &[learning_rate as f32])
    }

    /// The output for each row of `input`, with the present weights.
    pub fn predict(&mut self, input: &Array) -> Result<Array> {
        self.layout.inference.predict(&mut self.executable, &self.layout.system.graph, input)
    }

    /// A predictor for batches of another size. It reads the weights that this trainer updates, with no copy.
    pub fn predictor(&self, batch: usize) -> Result<Predictor> {
        Predictor::bound_to(&self.store, &self.model, &Options { batch, ..self.options.clone() })
    }

    /// The model with the present weights.
    pub fn model(&mut self) -> Result<Model> {
        let mut model = self.model.clone();
        for (name, values) in self.read_state(State::Weights)? {
            model.set_parameter(&name, values)?;
        }
        Ok(model)
    }

    /// The size of a step's work, the optimizer's included.
    pub fn statistics(&self) -> Statistics {
        let dispatches = self.executable.dispatches(0..self.layout.finish.end);
        Statistics::new(
            &self.layout.system,
            &self.layout.program,
            self.executable.capacity(),
            dispatches,
            self.executable.bytes(),
        )
    }

    /// Reads one kind of state, by parameter. Each bank is read once.
    fn read_state(&mut self, state: State) -> Result<Vec<(String, Array)>> {
        let (layout, mut banks) = (&self.layout, HashMap::new());
        let read = |(node, stretch): &(NodeId, Trained)| {
            let (node, Location { slot, offset }) =
                (&layout.system.graph.nodes[*node], layout.location(state, stretch));
            let bank = match banks.entry(slot) {
                hash_map::Entry::Occupied(known) => known.into_mut(),
                hash_map::Entry::Vacant(new) => {
                    new.insert(self.executable.read(Location::start(slot), layout.program.slots[slot].len)?)
                }
            };
            Ok((node.name.clone(), Array::from_fn(&node.shape[..], |at| bank[offset + at])))
        };
        layout.system.trained.iter().map(read).collect()
    }
}

impl TrainingProgram {
    fn progress(&self, counters: &[f32]) -> Progress {
        let value = |which: Counter| f64::from(counters[which as usize]);
        Progress {
            steps: value(Counter::Steps) as u64,
            skipped_steps: value(Counter::Skipped) as u64,
            loss: (value(Counter::RowSum) > 0.0).then(|| value(Counter::LossSum) / value(Counter::RowSum)),
            rows: value(Counter::RowSum) as u64 * self.system.graph.fixed_batch.unwrap_or(1) as u64,
            learning_rate: value(Counter::Rate),
            bad_step: Some(value(Counter::BadStep) as u64).filter(|&step| step > 0),
        }
    }
}

impl std::fmt::Debug for Trainer {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Trainer").field("training", &self.training).finish_non_exhaustive()
    }
}
