//! The recorder's calls, and what each needs to have come before it.

use wgpu::{BufferSlice, CommandEncoder};

use super::parts::Part;
use super::script::{NO_INPUT, Script, refusal};
use crate::backend::device::NO_GPU;
use crate::backend::executable::Executable;
use crate::backend::gpu::{AppData, FrameWork, Player, PortShape, Reading, Recorded, Timestamps};
use crate::base::{Error, Result};
use crate::program::{Stage, Stages};
use crate::system::ports::Port;

/// Records into an app's encoder. It never submits or waits, and after the first frame it makes no
/// GPU object. Commands take effect in the order of the calls, among the app's own.
///
/// A plain range holds `f32`, row after row with no padding; for cross-entropy a target is the class number as
/// an `f32`. It is copied on the device, so a source needs `COPY_SRC` and a destination
/// `COPY_DST`, and it starts at a multiple of 4 bytes. A [`RowView`](crate::RowView) gives rows that lie in a texture,
/// apart, or in f16. A call that fails records nothing.
///
/// It works at the lengths that the model was first compiled for. Integers are given as `f32` too, and an index
/// out of range makes its row's output NaN. A label of −100 is ignored, and any other that is no class makes the loss NaN.
///
/// What has been given and computed is remembered from one recorder to the next, until the next
/// input. So the app can put passes of its own in between, and must submit its encoders in order.
pub struct Recorder<'a> {
    encoder: &'a mut CommandEncoder,
    executable: &'a mut Executable,
    script: Script<'a>,
    /// For the next call that computes.
    timestamps: Option<Timestamps<'a>>,
}

fn shape_of(port: &Port) -> PortShape {
    let (rows_each, row) = port.dims.split_first().unwrap_or((&1, &[]));
    PortShape { slot: port.slot, rows_each: *rows_each, width: row.iter().product(), batched: port.batched }
}

impl<'a> Recorder<'a> {
    pub(super) fn new(
        encoder: &'a mut CommandEncoder,
        executable: &'a mut Executable,
        script: Script<'a>,
    ) -> Result<Self> {
        executable.follow_weights()?;
        executable.player().ok_or_else(|| refusal(NO_GPU))?.begin_recording(encoder)?;
        Ok(Self { encoder, executable, script, timestamps: None })
    }

    fn player(&mut self) -> (&mut Player, &mut CommandEncoder) {
        (self.executable.player_mut().expect("a recorder has a GPU"), self.encoder)
    }

    fn recorded(&self) -> Recorded {
        self.executable.player().expect("a recorder has a GPU").recorded_for_app
    }

    fn recorded_mut(&mut self) -> &mut Recorded {
        &mut self.player().0.recorded_for_app
    }

    /// Starts a batch of `rows` rows, from 1 up to the `batch` that the model was compiled for. Of several inputs,
    /// this is the one of [`Model::input_name`](crate::Model::input_name).
    pub fn input<'d>(&mut self, values: impl Into<AppData<'d>>, rows: usize) -> Result<&mut Self> {
        let Script { graph, inputs, system, .. } = self.script;
        let [all, targets] = [inputs.len(), system.map_or(0, |system| system.ports.targets.len())]
            .map(|count| u64::MAX.checked_shl(count as u32));
        let (all, targets) =
            all.zip(targets).ok_or_else(|| refusal("a recorder takes fewer than 64 inputs"))?;
        let ports = Vec::from_iter(self.script.ports().into_iter().map(shape_of));
        let batch = graph.rows_for(self.script.batch);
        let most = self.player().0.prepare_frames(batch, &ports)?;
        let allowed = graph.fixed_batch.map_or(1..=most, |batch| batch..=batch);
        if !allowed.contains(&rows) {
            let (least, most) = allowed.into_inner();
            return Err(Error::Options(format!(
                "the input has {rows} rows, but there is room for {least} to {most}"
            )));
        }
        let main = graph.main_input();
        let rows = graph.rows_for(rows);
        let capacity = self.executable.capacity();
        system
            .filter(|_| rows > capacity)
            .map_or(Ok(()), |system| system.require_statistics(rows, capacity))?;
        self.copy_in(values.into(), "the input", &inputs[main], rows)?;
        let missing_inputs = !all - (1 << main);
        let missing_targets = !targets;
        *self.recorded_mut() =
            Recorded { rows: Some(rows), missing_inputs, missing_targets, ..Recorded::default() };
        Ok(self)
    }

    /// Gives another input of the batch that [`Recorder::input`] has started. Each batch needs them all.
    pub fn named_input<'d>(&mut self, name: &str, values: impl Into<AppData<'d>>) -> Result<&mut Self> {
        let number = self.script.graph.input_names().iter().position(|&known| known == name);
        let number = number.ok_or_else(|| Error::Options(format!("the model has no input \"{name}\"")))?;
        let port = &self.script.inputs[number];
        let rows = self.rows()?;
        let what = format!("the input \"{name}\"");
        self.copy_in(values.into(), &what, port, rows)?;
        self.recorded_mut().missing_inputs &= !(1 << number);
        self.recorded_mut().renew();
        Ok(self)
    }

    /// Uses only the input's first rows, as many as the `u32` in `count` says, which a shader may have
    /// written. The work follows that count, and the loss is their mean. Results for the other rows are arbitrary, and with no
    /// rows a step changes nothing. A count above the input's rows means all of them.
    pub fn valid_rows(&mut self, count: BufferSlice) -> Result<&mut Self> {
        self.rows()?;
        if self.script.graph.fixed_batch.is_some() {
            return Err(refusal("the model mixes its rows, so it cannot leave some out"));
        }
        let (player, encoder) = self.player();
        player.record_valid_rows(encoder, count)?;
        self.recorded_mut().renew();
        Ok(self)
    }

    /// Gives the batch's target or, with [`Loss::OutputGradient`](crate::Loss), ∂loss/∂output.
    pub fn target<'d>(&mut self, values: impl Into<AppData<'d>>) -> Result<&mut Self> {
        if self.script.guesses_class_axis {
            return Err(refusal(
                "the model does not show which axis has the classes; set Options::class_axis",
            ));
        }
        self.give(values.into(), "the target", 0)
    }

    /// Gives each row's weight, with [`Options::row_weights`](crate::Options).
    pub fn row_weights<'d>(&mut self, values: impl Into<AppData<'d>>) -> Result<&mut Self> {
        let number = self.script.system()?.ports.row_weights;
        self.give(
            values.into(),
            "the rows' weights",
            number.ok_or_else(|| refusal("weights for the rows need Options::row_weights"))?,
        )
    }

    /// Gives ∂loss/∂normals, with [`NormalLoss::Gradient`](crate::NormalLoss).
    pub fn normal_gradient<'d>(&mut self, values: impl Into<AppData<'d>>) -> Result<&mut Self> {
        let number = self.script.system()?.normals.as_ref().and_then(|normals| normals.given);
        self.give(
            values.into(),
            "the normals' gradient",
            number.ok_or_else(|| refusal("a gradient for the normals needs NormalLoss::Gradient"))?,
        )
    }

    /// Has the next [`forward`](Self::forward), [`gradients`](Self::gradients) or [`step`](Self::step) of this recorder
    /// write two timestamps, at its start and at its end. The app resolves them.
    pub fn timestamps(&mut self, set: &'a wgpu::QuerySet, queries: [u32; 2]) -> Result<&mut Self> {
        self.timestamps = Some(Timestamps::new(set, queries)?);
        Ok(self)
    }

    /// Computes the output, and any normals. With a loss of the app's own, the gradients go on from here.
    pub fn forward(&mut self) -> Result<&mut Self> {
        let (stage, _) = self.script.forward()?;
        let rows = self.complete_rows()?;
        self.record(Some(stage.into()), None, self.script.forward_results(), rows);
        let can_go_on = self.script.hands_over() && rows <= self.executable.capacity();
        let recorded = self.recorded_mut();
        recorded.output = true;
        recorded.fresh_activations = can_go_on;
        Ok(self)
    }

    /// Computes the loss and the gradients.
    pub fn gradients(&mut self) -> Result<&mut Self> {
        self.solve(false)
    }

    /// Updates the weights, by the gradients just computed or else by new ones. Only a [`Trainer`](crate::Trainer) can.
    pub fn step(&mut self) -> Result<&mut Self> {
        self.script.trainer()?;
        // A call on the host may have replaced the last batch, and has left the sums alone.
        if self.script.accumulates() && self.rows().is_err() && self.player().0.has_frames() {
            self.record(None, Some(Stage::Update.into()), Vec::new(), 1);
            return Ok(self);
        }
        self.solve(true)
    }

    /// Like [`Trainer::reset_optimizer`](crate::Trainer::reset_optimizer).
    pub fn reset_optimizer(&mut self) -> Result<&mut Self> {
        for (location, len) in self.script.trainer()?.memory() {
            let (player, encoder) = self.player();
            player.record_zeros(encoder, location, len);
        }
        self.recorded_mut().renew();
        Ok(self)
    }

    /// Replaces a [`Part::Parameter`], or all of [`Part::Weights`], from a range of the app's. In a trainer it sets their
    /// average too, and parameters that are not trained keep their values.
    pub fn write(&mut self, part: Part, values: BufferSlice) -> Result<&mut Self> {
        let stretches = self.script.writable(part)?;
        stretches.iter().try_for_each(|stretch| self.executable.make_private(stretch.from.slot))?;
        let (player, encoder) = self.player();
        player.record_copy_in(encoder, values, &format!("{part:?}"), &stretches)?;
        self.recorded_mut().outdate();
        Ok(self)
    }

    /// Copies a result to the start of a range of the app's. One that has rows can also go to a [`RowView`](crate::RowView).
    pub fn copy<'d>(&mut self, part: Part, into: impl Into<AppData<'d>>) -> Result<&mut Self> {
        let (stretches, _) = self.script.locate(part, self.recorded())?;
        let port = self
            .script
            .ports()
            .into_iter()
            .find(|port| stretches.iter().any(|at| at.from == port.location()));
        let rows = self.recorded().rows;
        let what = format!("{part:?}");
        let (player, encoder) = self.player();
        match (port.zip(rows), into.into()) {
            (Some((port, rows)), into) => {
                player.record_port(encoder, (into, &what), shape_of(port), rows, true)?
            }
            (None, AppData::Packed(range)) => player.record_copy_out(encoder, &stretches, &what, range)?,
            (None, _) => {
                return Err(Error::Options(format!("{what} has no rows, so it needs a plain range")));
            }
        }
        Ok(self)
    }

    /// Sends a result to the host, where `reading` has it after the encoder has been submitted and has run.
    pub fn read(&mut self, part: Part, reading: &mut Reading) -> Result<&mut Self> {
        let (stretches, shape) = self.script.locate(part, self.recorded())?;
        let (player, encoder) = self.player();
        player.record_reading(encoder, &stretches, shape, reading)?;
        Ok(self)
    }

    /// Like [`Recorder::read`], for the `f32` in a range of the app's, such as a loss of its own.
    pub fn read_buffer(&mut self, values: BufferSlice, reading: &mut Reading) -> Result<&mut Self> {
        let (player, encoder) = self.player();
        player.record_buffer_reading(encoder, values, reading)?;
        Ok(self)
    }

    fn rows(&self) -> Result<usize> {
        self.recorded().rows.ok_or_else(|| refusal(NO_INPUT))
    }

    fn copy_in(&mut self, values: AppData, what: &str, port: &Port, rows: usize) -> Result<()> {
        let (player, encoder) = self.player();
        player.record_port(encoder, (values, what), shape_of(port), rows, false)
    }

    /// Gives the target of this number.
    fn give(&mut self, values: AppData, what: &str, number: usize) -> Result<&mut Self> {
        self.copy_in(values, what, &self.script.system()?.ports.targets[number], self.rows()?)?;
        let recorded = self.recorded_mut();
        recorded.missing_targets &= !(1 << number);
        recorded.fresh_gradients = false;
        recorded.is_summed = false;
        Ok(self)
    }

    /// The rows, once every input has been given.
    fn complete_rows(&self) -> Result<usize> {
        let missing = self.recorded().missing_inputs.trailing_zeros() as usize;
        match self.script.graph.inputs.get(missing).map(|input| &self.script.graph.nodes[input.node].name) {
            Some(name) => {
                Err(Error::Options(format!("this batch lacks \"{name}\"; call Recorder::named_input first")))
            }
            None => self.rows(),
        }
    }

    fn solve(&mut self, updates: bool) -> Result<&mut Self> {
        let system = self.script.system()?;
        let rows = self.complete_rows()?;
        let recorded = self.recorded();
        let missing = match recorded.missing_targets.trailing_zeros() as usize {
            0 => Some("no target yet; call Recorder::target"),
            number if Some(number) == system.ports.row_weights => {
                Some("no weights yet; call Recorder::row_weights")
            }
            _ if recorded.missing_targets != 0 => {
                Some("no gradient for its normals yet; call Recorder::normal_gradient")
            }
            _ => None,
        };
        if let Some(missing) = missing {
            return Err(Error::Options(format!("this input has {missing} first")));
        }
        let results = self.script.step_results().collect();
        if recorded.fresh_gradients || recorded.is_summed {
            self.record(None, updates.then_some(Stage::Update.into()), results, rows);
        } else {
            self.count_labels(rows);
            let first = if recorded.fresh_activations { Stage::Sweeps(0) } else { Stage::Forward };
            let last = if updates { Stage::Update } else { Stage::NextBatch };
            self.record(Some(first.to(Stage::Sum)), Some(Stage::NextBatch.to(last)), results, rows);
        }
        let script = self.script;
        let recorded = self.recorded_mut();
        recorded.gradients = true;
        recorded.fresh_gradients = true;
        recorded.is_summed = script.accumulates();
        recorded.output |= script.hands_over();
        if updates {
            recorded.renew();
        }
        Ok(self)
    }

    fn count_labels(&mut self, rows: usize) {
        let Some((count, system)) = self.script.label_count.zip(self.script.system) else { return };
        let work = FrameWork {
            each: self.executable.stages.phases(Stage::Labels),
            last: 0..0,
            given: vec![system.ports.targets[0].slot],
            results: Vec::new(),
            first_rows: vec![count.first_row],
            timestamps: None,
        };
        let (player, encoder) = self.player();
        player.record(encoder, &work, rows);
    }

    /// Records some stages for each piece of the batch, and others after the last.
    fn record(&mut self, each: Option<Stages>, last: Option<Stages>, results: Vec<&Port>, rows: usize) {
        let Script { system, totals, .. } = self.script;
        let noise = system.and_then(|system| system.ports.noise).map(|noise| noise.first_row);
        let [each, last] =
            [each, last].map(|stages| stages.map_or(0..0, |stages| self.executable.stages.phases(stages)));
        let work = FrameWork {
            each,
            last,
            given: self.script.given().map(|port| port.slot).collect(),
            results: results.into_iter().map(|port| port.slot).collect(),
            first_rows: noise.into_iter().chain(totals.map(|totals| totals.first_row)).collect(),
            timestamps: self.timestamps.take(),
        };
        let (player, encoder) = self.player();
        player.record(encoder, &work, rows);
    }
}

impl std::fmt::Debug for Recorder<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Recorder").finish_non_exhaustive()
    }
}
