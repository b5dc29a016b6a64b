//! Embedding: a model's work, recorded into an app's own encoder.

mod parts;
mod script;

use std::ops::Range;

use wgpu::{BufferSlice, CommandEncoder};

use crate::backend::executable::Executable;
use crate::backend::gpu::{FrameWork, Player, Reading, Recorded, Stretch, Timestamps};
use crate::base::{Error, Result};
use crate::system::ports::Port;
pub use parts::Part;
use script::Script;

/// Records into an app's encoder. It never submits or waits, and after the first frame it makes no
/// GPU object. Commands take effect in the order of the calls, among the app's own.
///
/// Data are `f32`, row after row with no padding; for cross-entropy a target is the class number as
/// an `f32`. They are copied on the device, so a source needs `COPY_SRC` and a destination
/// `COPY_DST`, and a range starts at a multiple of 4 bytes. A call that fails records nothing.
///
/// It works at the lengths that the model was first compiled for. Integers are given as `f32` too, and an index
/// out of range makes its row's output NaN. A label of −100 is ignored, and any other that is no class makes the loss NaN.
///
/// What has been given and computed is remembered from one recorder to the next, until the next
/// input. So the app can put passes of its own in between, and must submit its encoders in order.
pub struct Recorder<'a> {
    encoder: &'a mut CommandEncoder,
    player: &'a mut Player,
    script: Script<'a>,
    /// For the next call that computes.
    timestamps: Option<Timestamps<'a>>,
}

fn refusal(why: &str) -> Error {
    Error::Options(why.to_owned())
}

const NO_INPUT: &str = "there is no input yet; call Recorder::input first";
const NO_GPU: &str = "the CPU path has no encoder and no buffers; use Device::from_wgpu";

impl<'a> Recorder<'a> {
    fn new(
        encoder: &'a mut CommandEncoder,
        executable: &'a mut Executable,
        script: Script<'a>,
    ) -> Result<Self> {
        let Executable::Gpu(player) = executable else { return Err(refusal(NO_GPU)) };
        player.begin_recording(encoder)?;
        Ok(Self { encoder, player, script, timestamps: None })
    }

    /// Starts a batch of `rows` rows, from 1 up to the `batch` that the model was compiled for. Of several inputs,
    /// this is the one of [`Model::input_name`](crate::Model::input_name).
    pub fn input(&mut self, values: BufferSlice, rows: usize) -> Result<&mut Self> {
        let Script { graph, inputs, system, .. } = self.script;
        let [all, targets] = [inputs.len(), system.map_or(0, |system| system.ports.targets.len())]
            .map(|count| u64::MAX.checked_shl(count as u32));
        let (all, targets) =
            all.zip(targets).ok_or_else(|| refusal("a recorder takes fewer than 64 inputs"))?;
        let slots = Vec::from_iter(
            self.script.ports().into_iter().filter(|port| port.batched).map(|port| (port.slot, port.len())),
        );
        let most = self.player.prepare_frames(graph.rows_for(self.script.batch), &slots)?;
        let allowed = graph.fixed_batch.map_or(1..=most, |batch| batch..=batch);
        if !allowed.contains(&rows) {
            let (least, most) = allowed.into_inner();
            return Err(Error::Options(format!(
                "the input has {rows} rows, but there is room for {least} to {most}"
            )));
        }
        let (main, rows, capacity) =
            (graph.main_input(), graph.rows_for(rows), self.player.plan.target.capacity);
        system
            .filter(|_| rows > capacity)
            .map_or(Ok(()), |system| system.require_statistics(rows, capacity))?;
        self.copy_in(values, "the input", &inputs[main], rows)?;
        let (missing_inputs, missing_targets) = (!all - (1 << main), !targets);
        self.player.recorded_for_app =
            Recorded { rows: Some(rows), missing_inputs, missing_targets, ..Recorded::default() };
        Ok(self)
    }

    /// Gives another input of the batch that [`Recorder::input`] has started. Each batch needs them all.
    pub fn named_input(&mut self, name: &str, values: BufferSlice) -> Result<&mut Self> {
        let number = self.script.graph.input_names().iter().position(|&own| own == name);
        let number = number.ok_or_else(|| Error::Options(format!("the model has no input \"{name}\"")))?;
        let (port, rows, what) = (&self.script.inputs[number], self.rows()?, format!("the input \"{name}\""));
        self.copy_in(values, &what, port, rows)?;
        self.player.recorded_for_app.missing_inputs &= !(1 << number);
        self.player.recorded_for_app.renew();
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
        self.player.record_valid_rows(self.encoder, count)?;
        self.player.recorded_for_app.renew();
        Ok(self)
    }

    /// Gives the batch's target or, with [`Loss::OutputGradient`](crate::Loss), ∂loss/∂output.
    pub fn target(&mut self, values: BufferSlice) -> Result<&mut Self> {
        if self.script.guesses_class_axis {
            return Err(refusal(
                "the model does not show which axis has the classes; set Options::class_axis",
            ));
        }
        self.give(values, "the target", 0)
    }

    /// Gives each row's weight, with [`Options::row_weights`](crate::Options).
    pub fn row_weights(&mut self, values: BufferSlice) -> Result<&mut Self> {
        let number = self.script.system()?.ports.row_weights;
        self.give(
            values,
            "the rows' weights",
            number.ok_or_else(|| refusal("weights for the rows need Options::row_weights"))?,
        )
    }

    /// Gives ∂loss/∂normals, with [`NormalLoss::Gradient`](crate::NormalLoss).
    pub fn normal_gradient(&mut self, values: BufferSlice) -> Result<&mut Self> {
        let number = self.script.system()?.normals.as_ref().and_then(|normals| normals.given);
        self.give(
            values,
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
        let ((phases, _), rows) = (self.script.forward()?, self.complete_rows()?);
        let hands_over = self.script.hands_over();
        self.record(phases, 0..0, self.script.forward_results(), rows);
        let (fits, recorded) = (rows <= self.player.plan.target.capacity, &mut self.player.recorded_for_app);
        (recorded.output, recorded.fresh_activations) = (true, hands_over && fits);
        Ok(self)
    }

    /// Computes the loss and the gradients.
    pub fn gradients(&mut self) -> Result<&mut Self> {
        self.solve(0..0)
    }

    /// Updates the weights, by the gradients just computed or else by new ones. Only a [`Trainer`](crate::Trainer) can.
    pub fn step(&mut self) -> Result<&mut Self> {
        let update = self.script.trainer()?.finish.clone();
        // A call on the host may have replaced the last batch, and has left the sums alone.
        if self.script.accumulates() && self.rows().is_err() && self.player.has_frames() {
            self.record(0..0, update, Vec::new(), 1);
            return Ok(self);
        }
        self.solve(update)
    }

    /// Like [`Trainer::reset_optimizer`](crate::Trainer::reset_optimizer).
    pub fn reset_optimizer(&mut self) -> Result<&mut Self> {
        for (location, len) in self.script.trainer()?.memory() {
            self.player.record_zeros(self.encoder, location, len);
        }
        self.player.recorded_for_app.renew();
        Ok(self)
    }

    /// Replaces a [`Part::Parameter`], or all of [`Part::Weights`], from a range of the app's. In a trainer it sets their
    /// average too, and parameters that are not trained keep their values.
    pub fn write(&mut self, part: Part, values: BufferSlice) -> Result<&mut Self> {
        self.player.record_copy_in(
            self.encoder,
            values,
            &format!("{part:?}"),
            &self.script.writable(part)?,
        )?;
        self.player.recorded_for_app.outdate();
        Ok(self)
    }

    /// Copies a result to the start of a range of the app's.
    pub fn copy(&mut self, part: Part, into: BufferSlice) -> Result<&mut Self> {
        let (stretches, _) = self.script.locate(part, self.player.recorded_for_app)?;
        self.player.record_copy_out(self.encoder, &stretches, &format!("{part:?}"), into)?;
        Ok(self)
    }

    /// Sends a result to the host, where `reading` has it after the encoder has been submitted and has run.
    pub fn read(&mut self, part: Part, reading: &mut Reading) -> Result<&mut Self> {
        let (stretches, shape) = self.script.locate(part, self.player.recorded_for_app)?;
        self.player.record_reading(self.encoder, &stretches, shape, reading)?;
        Ok(self)
    }

    /// Like [`Recorder::read`], for the `f32` in a range of the app's, such as a loss of its own.
    pub fn read_buffer(&mut self, values: BufferSlice, reading: &mut Reading) -> Result<&mut Self> {
        self.player.record_buffer_reading(self.encoder, values, reading)?;
        Ok(self)
    }

    fn rows(&self) -> Result<usize> {
        self.player.recorded_for_app.rows.ok_or_else(|| refusal(NO_INPUT))
    }

    fn copy_in(&mut self, values: BufferSlice, what: &str, port: &Port, rows: usize) -> Result<()> {
        self.player.record_copy_in(
            self.encoder,
            values,
            what,
            &[Stretch::first(port.location(), port.len_for(rows))],
        )
    }

    /// Gives the target of this number.
    fn give(&mut self, values: BufferSlice, what: &str, number: usize) -> Result<&mut Self> {
        self.copy_in(values, what, &self.script.system()?.ports.targets[number], self.rows()?)?;
        let recorded = &mut self.player.recorded_for_app;
        recorded.missing_targets &= !(1 << number);
        (recorded.fresh_gradients, recorded.is_summed) = (false, false);
        Ok(self)
    }

    /// The rows, once every input has been given.
    fn complete_rows(&self) -> Result<usize> {
        let missing = self.player.recorded_for_app.missing_inputs.trailing_zeros() as usize;
        match self.script.graph.inputs.get(missing).map(|input| &self.script.graph.nodes[input.node].name) {
            Some(name) => {
                Err(Error::Options(format!("this batch lacks \"{name}\"; call Recorder::named_input first")))
            }
            None => self.rows(),
        }
    }

    fn solve(&mut self, update: Range<usize>) -> Result<&mut Self> {
        let (system, rows, recorded) =
            (self.script.system()?, self.complete_rows()?, self.player.recorded_for_app);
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
        let (end, is_solved) = (self.script.piece_end, recorded.fresh_gradients || recorded.is_summed);
        let batch_end = self.script.trainer.map_or(end, |trainer| trainer.finish.start);
        let (each, last) = match is_solved {
            true => (0..0, update.clone()),
            false => (recorded.fresh_activations.into()..end, end..batch_end.max(update.end)),
        };
        if !is_solved {
            self.count_labels(rows);
        }
        self.record(each, last, self.script.step_results().collect(), rows);
        let recorded = &mut self.player.recorded_for_app;
        (recorded.gradients, recorded.fresh_gradients, recorded.is_summed) =
            (true, true, self.script.accumulates());
        recorded.output |= self.script.hands_over();
        if !update.is_empty() {
            recorded.renew();
        }
        Ok(self)
    }

    fn count_labels(&mut self, rows: usize) {
        let Some((count, system)) = self.script.label_count.zip(self.script.system) else { return };
        let work = FrameWork {
            each: count.phases.clone(),
            last: 0..0,
            given: vec![system.ports.targets[0].slot],
            results: Vec::new(),
            first_rows: vec![count.first_row],
            timestamps: None,
        };
        self.player.record(self.encoder, &work, rows);
    }

    fn record(&mut self, each: Range<usize>, last: Range<usize>, results: Vec<&Port>, rows: usize) {
        let Script { system, totals, .. } = self.script;
        let noise = system.and_then(|system| system.ports.noise).map(|noise| noise.first_row);
        let work = FrameWork {
            each,
            last,
            given: self.script.given().map(|port| port.slot).collect(),
            results: results.into_iter().map(|port| port.slot).collect(),
            first_rows: noise.into_iter().chain(totals.map(|totals| totals.first_row)).collect(),
            timestamps: self.timestamps.take(),
        };
        self.player.record(self.encoder, &work, rows);
    }
}

impl std::fmt::Debug for Recorder<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Recorder").finish_non_exhaustive()
    }
}
