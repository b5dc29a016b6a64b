//! What a predictor, a solver and a trainer each let an app record.

use std::ops::Range;

use wgpu::CommandEncoder;

use super::{NO_GPU, Recorder, refusal};
use crate::backend::executable::Executable;
use crate::base::{Error, Result};
use crate::engine::predictor::{Inference, Predictor};
use crate::engine::solver::Solver;
use crate::engine::train::{Trainer, TrainingProgram};
use crate::engine::variants::{Key, Variant};
use crate::graph::{Graph, Op};
use crate::system::System;
use crate::system::labels::LabelCount;
use crate::system::ports::Port;
use crate::system::totals::Totals;
use crate::system::weights::Weights;

#[derive(Clone, Copy)]
pub(super) struct Script<'a> {
    pub graph: &'a Graph,
    pub weights: &'a Weights,
    /// Whether those belong to a trainer that it is not a part of.
    pub follows: bool,
    /// The most rows of a batch.
    pub batch: usize,
    pub inputs: &'a [Port],
    pub inference: Option<&'a Inference>,
    pub system: Option<&'a System>,
    pub totals: Option<&'a Totals>,
    pub label_count: Option<&'a LabelCount>,
    /// See [`Key::is_guess`](crate::engine::variants::Key::is_guess).
    pub guesses_class_axis: bool,
    /// Where the phases end that give a piece's gradients.
    pub piece_end: usize,
    pub trainer: Option<&'a TrainingProgram>,
}

impl Predictor {
    /// Records inference into `encoder`.
    pub fn record<'a>(&'a mut self, encoder: &'a mut CommandEncoder) -> Result<Recorder<'a>> {
        let (batch, follows) = (self.variants.options.batch, self.follows.is_some());
        let Variant { code, executable, .. } = self.variants.switch_to_first()?;
        let script = Script::new(&code.graph, &code.weights, &code.inputs, batch);
        Recorder::new(encoder, executable, Script { inference: Some(code), follows, ..script })
    }
}

impl Solver {
    /// Records gradients into `encoder`.
    pub fn record<'a>(&'a mut self, encoder: &'a mut CommandEncoder) -> Result<Recorder<'a>> {
        // The app's input replaces the one that `repeat` would find on the device.
        (self.last, self.live, self.has_recorded) = (None, None, true);
        let (batch, Variant { key, code, executable, .. }) =
            (self.variants.options.batch, self.variants.switch_to_first()?);
        if code.system.graph.nodes.iter().any(|node| matches!(node.op, Op::Dropout { .. })) {
            return Err(refusal(
                "a recorded Solver would repeat dropout's masks; record a Trainer, whose steps renew them",
            ));
        }
        let script = Script::of(key, &code.system, code.totals.as_ref(), batch);
        Recorder::new(encoder, executable, Script { label_count: code.label_count.as_ref(), ..script })
    }
}

impl Trainer {
    /// Records training steps, gradients or inference into `encoder`.
    pub fn record<'a>(&'a mut self, encoder: &'a mut CommandEncoder) -> Result<Recorder<'a>> {
        if self.membership.is_some() {
            return Err(refusal("a team sums its gradients on the host, so its steps cannot be recorded"));
        }
        let (batch, Variant { key, code, executable, .. }) =
            (self.variants.options.batch, self.variants.switch_to_first()?);
        let script = Script {
            inference: Some(&code.inference),
            label_count: code.label_count.as_ref(),
            piece_end: code.piece.end,
            trainer: Some(code),
            ..Script::of(key, &code.system, code.totals.as_ref(), batch)
        };
        Recorder::new(encoder, executable, script)
    }

    /// The buffer that training updates, for a function from [`Model::to_wgsl`](crate::Model::to_wgsl) to read.
    pub fn weight_buffer(&self) -> Result<&wgpu::Buffer> {
        let Variant { code, executable: Executable::Gpu(player), .. } = self.variants.current() else {
            return Err(refusal(NO_GPU));
        };
        match code.system.weights.banks[..] {
            [bank] => Ok(&player.buffers[bank]),
            _ => Err(refusal("the weights do not lie in one buffer; copy Part::Weights instead")),
        }
    }
}

impl<'a> Script<'a> {
    fn new(graph: &'a Graph, weights: &'a Weights, inputs: &'a [Port], batch: usize) -> Self {
        let (inference, system, totals, trainer) = Default::default();
        Self {
            graph,
            weights,
            follows: false,
            batch,
            inputs,
            inference,
            system,
            totals,
            label_count: None,
            guesses_class_axis: false,
            piece_end: 0,
            trainer,
        }
    }

    fn of(key: &Key, system: &'a System, totals: Option<&'a Totals>, batch: usize) -> Self {
        let piece_end = totals.map_or(system.phases().end, |totals| totals.end);
        Self {
            system: Some(system),
            totals,
            guesses_class_axis: key.is_guess,
            piece_end,
            ..Self::new(&system.graph, &system.weights, &system.ports.inputs, batch)
        }
    }

    pub fn system(&self) -> Result<&'a System> {
        self.system.ok_or_else(|| refusal("a Predictor only has the forward pass; use a Solver or a Trainer"))
    }

    pub fn trainer(&self) -> Result<&'a TrainingProgram> {
        self.trainer.ok_or_else(|| refusal("only a Trainer can update weights"))
    }

    pub fn accumulates(&self) -> bool {
        self.totals.is_some_and(|totals| totals.rows.is_some())
    }

    /// Whether the first phase of a step leaves its outputs for a loss of the app's own.
    pub fn hands_over(&self) -> bool {
        self.system.is_some_and(|system| !system.outputs.is_empty())
    }

    pub fn output(&self, name: &str) -> Result<&'a Port> {
        match (self.graph.output_names().iter().position(|&own| own == name), self.inference) {
            (Some(0), _) => Ok(self.forward()?.1),
            (Some(number), Some(inference)) => Ok(&inference.outputs[number]),
            _ => Err(Error::Options(format!("no output \"{name}\" is computed here"))),
        }
    }

    pub fn normals(&self) -> Option<&'a Port> {
        self.system.map_or_else(|| self.inference?.normals(), |system| Some(&system.normals.as_ref()?.port))
    }

    /// The phases that give the output, and its place.
    pub fn forward(&self) -> Result<(Range<usize>, &'a Port)> {
        match (self.system.and_then(|system| system.outputs.first()), self.inference) {
            (Some(output), _) => Ok((0..1, output)),
            (_, Some(inference)) => Ok((inference.phases.clone(), &inference.outputs[0])),
            _ => Err(refusal(
                "a Solver keeps the output only with Loss::OutputGradient; for inference use a Predictor",
            )),
        }
    }

    /// The ports that the app fills.
    pub fn given(&self) -> impl Iterator<Item = &'a Port> {
        self.inputs.iter().chain(self.system.into_iter().flat_map(|system| &system.ports.targets))
    }

    /// Those that the forward pass fills.
    pub fn forward_results(&self) -> Vec<&'a Port> {
        match self.system.filter(|_| self.hands_over()) {
            Some(system) => system.outputs.iter().chain(self.normals()).collect(),
            None => self.inference.into_iter().flat_map(|inference| &inference.outputs).collect(),
        }
    }

    /// Those that a step fills.
    pub fn step_results(&self) -> impl Iterator<Item = &'a Port> {
        let own = |system: &'a System| {
            system.outputs.iter().chain(system.input_gradients.iter().map(|(_, port)| port))
        };
        self.system.into_iter().flat_map(own).chain(self.normals())
    }

    /// All of them, each once.
    pub fn ports(&self) -> Vec<&'a Port> {
        let mut all = Vec::from_iter(self.given().chain(self.forward_results()).chain(self.step_results()));
        all.sort_by_key(|port| port.slot);
        all.dedup_by_key(|port| port.slot);
        all
    }
}
