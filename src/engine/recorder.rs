//! Embedding: a model's work, recorded into an app's own encoder.

use std::ops::Range;

use wgpu::{BufferSlice, CommandEncoder};

use crate::backend::executable::Executable;
use crate::backend::gpu::{Player, Reading, Recorded, Stretch};
use crate::base::{Error, Result};
use crate::engine::predictor::{Inference, Predictor};
use crate::engine::solver::Solver;
use crate::engine::train::Trainer;
use crate::engine::variants::Variant;
use crate::graph::{Graph, NodeId, Op};
use crate::system::System;
use crate::system::ports::Port;
use crate::system::weights::padded_len;

/// Records into an app's encoder. It never submits or waits, and after the first frame it makes no
/// GPU object. Commands take effect in the order of the calls, among the app's own.
///
/// Data are `f32`, row after row with no padding; for cross-entropy a target is the class number as
/// an `f32`. They are copied on the device, so a source needs `COPY_SRC` and a destination
/// `COPY_DST`, and a range starts at a multiple of 4 bytes. A call that fails records nothing.
///
/// It works at the lengths that the model was first compiled for. Integers are given as `f32` too, and an index
/// out of range makes its row's output NaN. No label is ignored.
///
/// What has been given and computed is remembered from one recorder to the next, until the next
/// input. So the app can put passes of its own in between, and must submit its encoders in order.
pub struct Recorder<'a> {
    encoder: &'a mut CommandEncoder,
    player: &'a mut Player,
    script: Script<'a>,
}

/// What a compiled model can do.
struct Script<'a> {
    graph: &'a Graph,
    inputs: &'a [Port],
    inference: Option<&'a Inference>,
    system: Option<&'a System>,
    update: Option<Range<usize>>,
}

/// A result on the device, for [`Recorder::copy`] and [`Recorder::read`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part<'a> {
    /// The output, after [`Recorder::forward`]; of several, the first.
    Output,
    /// The loss, after [`Recorder::gradients`] or [`Recorder::step`]. With
    /// [`Loss::OutputGradient`](crate::Loss) it is not the app's own: see [`Recorder::read_buffer`].
    Loss,
    /// The gradient of the parameter or the input of this name, likewise.
    Gradient(&'a str),
    /// The input's gradient, likewise, if [`Options::input_gradient`](crate::Options) is set.
    InputGradient,
    /// The present values of the parameter of this name.
    Parameter(&'a str),
    /// All parameters, as [`Wgsl::weights`](crate::Wgsl::weights) has them.
    Weights,
    /// A [`Predictor`]'s output of this name.
    NamedOutput(&'a str),
}

fn refusal(why: &str) -> Error {
    Error::Options(why.to_owned())
}

const NO_GPU: &str = "the CPU path has no encoder and no buffers; use Device::from_wgpu";

impl Predictor {
    /// Records inference into `encoder`.
    pub fn record<'a>(&'a mut self, encoder: &'a mut CommandEncoder) -> Result<Recorder<'a>> {
        let Variant { key, code, executable, .. } = self.variants.switch_to_first()?;
        let script = Script {
            graph: &key.graph,
            inputs: &code.inputs,
            inference: Some(code),
            system: None,
            update: None,
        };
        Recorder::new(encoder, executable, script)
    }
}

impl Solver {
    /// Records gradients into `encoder`.
    pub fn record<'a>(&'a mut self, encoder: &'a mut CommandEncoder) -> Result<Recorder<'a>> {
        // The app's input replaces the one that `repeat` would find on the device.
        (self.last, self.live) = (None, None);
        let Variant { code, executable, .. } = self.variants.switch_to_first()?;
        if code.system.graph.nodes.iter().any(|node| matches!(node.op, Op::Dropout { .. })) {
            return Err(refusal(
                "a recorded Solver would repeat dropout's masks; record a Trainer, whose steps renew them",
            ));
        }
        Recorder::new(encoder, executable, Script::of(&code.system))
    }
}

impl Trainer {
    /// Records training steps, gradients or inference into `encoder`.
    pub fn record<'a>(&'a mut self, encoder: &'a mut CommandEncoder) -> Result<Recorder<'a>> {
        let Variant { code: layout, executable, .. } = self.variants.switch_to_first()?;
        if layout.first_piece.is_some() {
            return Err(Error::TooManyRows { what: "a recorded step", most: executable.capacity() });
        }
        let (inference, update) = (Some(&layout.inference), Some(layout.finish.clone()));
        Recorder::new(encoder, executable, Script { inference, update, ..Script::of(&layout.system) })
    }

    /// The buffer that training updates, for a function from [`Model::to_wgsl`](crate::Model::to_wgsl) to
    /// read. Every parameter must be trained; otherwise copy [`Part::Weights`] to a buffer of the app's.
    pub fn weight_buffer(&self) -> Result<&wgpu::Buffer> {
        let variant = self.variants.current();
        let (Executable::Gpu(player), system) = (&variant.executable, &variant.code.system) else {
            return Err(refusal(NO_GPU));
        };
        let trained = |node: NodeId| system.trained.iter().any(|(own, _)| *own == node);
        match system.weights.banks[..] {
            [bank]
                if crate::engine::wgsl::layout(&system.graph)?.0.iter().all(|&(node, _)| trained(node)) =>
            {
                Ok(&player.buffers[bank])
            }
            _ => Err(refusal(
                "only some weights are trained, or they lie in several buffers; copy Part::Weights instead",
            )),
        }
    }
}

impl<'a> Script<'a> {
    fn of(system: &'a System) -> Self {
        Self {
            graph: &system.graph,
            inputs: &system.ports.inputs,
            inference: None,
            system: Some(system),
            update: None,
        }
    }

    fn system(&self) -> Result<&'a System> {
        self.system.ok_or_else(|| refusal("a Predictor only has the forward pass; use a Solver or a Trainer"))
    }

    fn output(&self, name: &str) -> Result<&'a Port> {
        match (self.graph.output_names().iter().position(|&own| own == name), self.inference) {
            (Some(0), _) => Ok(self.forward()?.1),
            (Some(number), Some(inference)) => Ok(&inference.outputs[number]),
            _ => Err(Error::Options(format!("no output \"{name}\" is computed here"))),
        }
    }

    /// The phases that give the output, and its place.
    fn forward(&self) -> Result<(Range<usize>, &'a Port)> {
        match (self.system.and_then(|system| system.outputs.first()), self.inference) {
            (Some(output), _) => Ok((0..1, output)),
            (_, Some(inference)) => Ok((inference.phases.clone(), &inference.outputs[0])),
            _ => Err(refusal(
                "a Solver keeps the output only with Loss::OutputGradient; for inference use a Predictor",
            )),
        }
    }
}

impl<'a> Recorder<'a> {
    fn new(
        encoder: &'a mut CommandEncoder,
        executable: &'a mut Executable,
        script: Script<'a>,
    ) -> Result<Self> {
        if script
            .system
            .is_some_and(|system| system.ports.scales.is_some() && !system.ports.criterion.weights.is_empty())
        {
            return Err(refusal("class weights need the labels on the host, and so cannot be recorded"));
        }
        match executable {
            Executable::Gpu(player) => Ok(Self { encoder, player, script }),
            Executable::Cpu(_) => Err(refusal(NO_GPU)),
        }
    }

    /// Starts a batch of `rows` rows, from 1 up to the `batch` that the model was compiled for. Of several inputs,
    /// this is the one of [`Model::input_name`](crate::Model::input_name).
    pub fn input(&mut self, values: BufferSlice, rows: usize) -> Result<&mut Self> {
        let (graph, capacity) = (self.script.graph, self.player.plan.target.capacity);
        let (main, count) = (graph.main_input(), graph.inputs.len());
        let all = u64::MAX.checked_shl(count as u32).map(|others| !others);
        let all = all.ok_or_else(|| refusal("a recorder takes fewer than 64 inputs"))?;
        let port = &self.script.inputs[main];
        let allowed = graph.fixed_batch.map_or(1..=capacity, |batch| batch..=batch);
        if !allowed.contains(&rows) {
            let (least, most) = allowed.into_inner();
            return Err(Error::Options(format!(
                "the input has {rows} rows, but there is room for {least} to {most}"
            )));
        }
        let rows = graph.rows_for(rows);
        self.player.record_copy_in(self.encoder, values, "the input", port.location(), rows * port.len())?;
        self.player.record_rows(self.encoder, rows)?;
        self.player.recorded_for_app =
            Recorded { rows: Some(rows), missing_inputs: all - (1 << main), ..Recorded::default() };
        Ok(self)
    }

    /// Gives another input of the batch that [`Recorder::input`] has started. Each batch needs them all.
    pub fn named_input(&mut self, name: &str, values: BufferSlice) -> Result<&mut Self> {
        let number = self.script.graph.input_names().iter().position(|&own| own == name);
        let number = number.ok_or_else(|| Error::Options(format!("the model has no input \"{name}\"")))?;
        let (port, rows, what) = (&self.script.inputs[number], self.rows()?, format!("the input \"{name}\""));
        self.player.record_copy_in(self.encoder, values, &what, port.location(), port.len_for(rows))?;
        self.player.recorded_for_app.missing_inputs &= !(1 << number);
        self.player.recorded_for_app.outdate();
        Ok(self)
    }

    /// Uses only the input's first rows, as many as the `u32` in `count` says, which a shader may have
    /// written. The loss is their mean. Results for the other rows are arbitrary, and with no
    /// rows a step changes nothing. A count above the input's rows means all of them.
    pub fn valid_rows(&mut self, count: BufferSlice) -> Result<&mut Self> {
        self.rows()?;
        if self.script.graph.fixed_batch.is_some() {
            return Err(refusal("the model mixes its rows, so it cannot leave some out"));
        }
        self.player.record_valid_rows(self.encoder, count)?;
        self.player.recorded_for_app.outdate();
        Ok(self)
    }

    /// Gives the batch's target or, with [`Loss::OutputGradient`](crate::Loss), ∂loss/∂output.
    pub fn target(&mut self, values: BufferSlice) -> Result<&mut Self> {
        let (port, rows) = (&self.script.system()?.ports.targets[0], self.rows()?);
        self.player.record_copy_in(
            self.encoder,
            values,
            "the target",
            port.location(),
            port.len_for(rows),
        )?;
        let recorded = &mut self.player.recorded_for_app;
        (recorded.target, recorded.fresh_gradients) = (true, false);
        Ok(self)
    }

    /// Computes the output. With [`Loss::OutputGradient`](crate::Loss), the gradients go on from here.
    pub fn forward(&mut self) -> Result<&mut Self> {
        let ((phases, _), rows) = (self.script.forward()?, self.complete_rows()?);
        let keeps_activations = self.script.system.is_some_and(|system| !system.outputs.is_empty());
        self.player.record(self.encoder, phases, rows);
        let recorded = &mut self.player.recorded_for_app;
        (recorded.output, recorded.fresh_activations) = (true, keeps_activations);
        Ok(self)
    }

    /// Computes the loss and the gradients.
    pub fn gradients(&mut self) -> Result<&mut Self> {
        self.solve(None)
    }

    /// Updates the weights, by the gradients just computed or else by new ones. Only a [`Trainer`] can.
    pub fn step(&mut self) -> Result<&mut Self> {
        let update =
            self.script.update.clone().ok_or_else(|| refusal("only a Trainer can update weights"))?;
        self.solve(Some(update))
    }

    /// Copies a result to the start of a range of the app's.
    pub fn copy(&mut self, part: Part, into: BufferSlice) -> Result<&mut Self> {
        let (stretches, _) = self.locate(part)?;
        self.player.record_copy_out(self.encoder, &stretches, &format!("{part:?}"), into)?;
        Ok(self)
    }

    /// Sends a result to the host, where `reading` has it after the encoder has been submitted and has run.
    pub fn read(&mut self, part: Part, reading: &mut Reading) -> Result<&mut Self> {
        let (stretches, shape) = self.locate(part)?;
        self.player.record_reading(self.encoder, &stretches, shape, reading)?;
        Ok(self)
    }

    /// Like [`Recorder::read`], for the `f32` in a range of the app's, such as a loss of its own.
    pub fn read_buffer(&mut self, values: BufferSlice, reading: &mut Reading) -> Result<&mut Self> {
        self.player.record_buffer_reading(self.encoder, values, reading)?;
        Ok(self)
    }

    fn rows(&self) -> Result<usize> {
        self.player
            .recorded_for_app
            .rows
            .ok_or_else(|| refusal("there is no input yet; call Recorder::input first"))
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

    fn solve(&mut self, update: Option<Range<usize>>) -> Result<&mut Self> {
        let (system, rows, mut recorded) =
            (self.script.system()?, self.complete_rows()?, self.player.recorded_for_app);
        if !recorded.target {
            return Err(refusal("this input has no target yet; call Recorder::target first"));
        }
        if !recorded.fresh_gradients {
            self.player.record(
                self.encoder,
                usize::from(recorded.fresh_activations)..system.phases().end,
                rows,
            );
            (recorded.gradients, recorded.fresh_gradients) = (true, true);
            recorded.output |= !system.outputs.is_empty();
        }
        if let Some(update) = update {
            self.player.record(self.encoder, update, rows);
            recorded.outdate();
        }
        self.player.recorded_for_app = recorded;
        Ok(self)
    }

    /// Where a result lies, and its shape.
    fn locate(&self, part: Part) -> Result<(Vec<Stretch>, Vec<usize>)> {
        let recorded = self.player.recorded_for_app;
        let (from, shape) = match part {
            Part::Output | Part::NamedOutput(_) => {
                let port = match part {
                    Part::NamedOutput(name) => self.script.output(name)?,
                    _ => self.script.forward()?.1,
                };
                if !recorded.output {
                    return Err(refusal("this input has no output yet; call Recorder::forward first"));
                }
                (port.location(), port.shape(self.rows()?))
            }
            Part::Weights => return weights(self.script.system()?),
            Part::Parameter(name) => {
                let (node, location) = self.script.system()?.parameter(name)?;
                (location, self.script.graph.nodes[node].shape.clone())
            }
            _ if self.script.system().map(|_| !recorded.gradients)? => {
                return Err(refusal(
                    "this input has no loss or gradients yet; call Recorder::gradients or step first",
                ));
            }
            Part::Loss => (self.script.system()?.loss, Vec::new()),
            Part::InputGradient => {
                let first = self.script.system()?.input_gradients.first();
                let (_, port) =
                    first.ok_or_else(|| refusal("the input's gradient needs Options::input_gradient"))?;
                (port.location(), port.shape(self.rows()?))
            }
            Part::Gradient(name) if let Some(port) = self.script.system()?.input_gradient(name) => {
                (port.location(), port.shape(self.rows()?))
            }
            Part::Gradient(name) => {
                let system = self.script.system()?;
                let (node, _) = system.parameter(name)?;
                let location = system
                    .wanted
                    .iter()
                    .find(|wanted| wanted.node == node)
                    .and_then(|wanted| wanted.gradient);
                let none = || Error::Options(format!("with these options, \"{name}\" gets no gradient"));
                (location.ok_or_else(none)?, system.graph.nodes[node].shape.clone())
            }
        };
        Ok((vec![Stretch { from, to: 0, len: shape.iter().product() }], shape))
    }
}

/// The parameters, laid out for an exported function.
fn weights(system: &System) -> Result<(Vec<Stretch>, Vec<usize>)> {
    let (places, len) = crate::engine::wgsl::layout(&system.graph)?;
    let stretch = |(node, to): (usize, usize)| {
        let len = padded_len(&system.graph.nodes[node].shape);
        Some(Stretch { from: system.weights.locations[node]?, to, len })
    };
    Ok((places.into_iter().filter_map(stretch).collect(), vec![len]))
}

impl std::fmt::Debug for Recorder<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Recorder").finish_non_exhaustive()
    }
}
