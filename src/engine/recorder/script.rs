//! What a predictor, a solver and a trainer each let an app record.

use crate::base::{Error, Result};
use crate::engine::inference::Inference;
use crate::engine::key::Key;
use crate::engine::train::program::TrainingProgram;
use crate::graph::Graph;
use crate::program::Stage;
use crate::system::System;
use crate::system::labels::LabelCount;
use crate::system::ports::Port;
use crate::system::totals::Totals;
use crate::system::weights::Weights;

pub(super) const NO_INPUT: &str = "there is no input yet; call Recorder::input first";

pub(super) fn refusal(why: &str) -> Error {
    Error::Options(why.to_owned())
}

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
    /// See [`Key::is_guess`].
    pub guesses_class_axis: bool,
    pub trainer: Option<&'a TrainingProgram>,
}

impl<'a> Script<'a> {
    pub fn new(graph: &'a Graph, weights: &'a Weights, inputs: &'a [Port], batch: usize) -> Self {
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
            trainer,
        }
    }

    pub fn of(key: &Key, system: &'a System, totals: Option<&'a Totals>, batch: usize) -> Self {
        Self {
            system: Some(system),
            totals,
            guesses_class_axis: key.is_guess,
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

    /// Whether the forward pass of a step leaves its outputs for a loss of the app's own.
    pub fn hands_over(&self) -> bool {
        self.system.is_some_and(|system| !system.outputs.is_empty())
    }

    pub fn output(&self, name: &str) -> Result<&'a Port> {
        match (self.graph.output_names().iter().position(|&known| known == name), self.inference) {
            (Some(0), _) => Ok(self.forward()?.1),
            (Some(number), Some(inference)) => Ok(&inference.outputs[number]),
            _ => Err(Error::Options(format!("no output \"{name}\" is computed here"))),
        }
    }

    pub fn normals(&self) -> Option<&'a Port> {
        self.system.map_or_else(|| self.inference?.normals(), |system| Some(&system.normals.as_ref()?.port))
    }

    /// The stage that gives the output, and its place.
    pub fn forward(&self) -> Result<(Stage, &'a Port)> {
        match (self.system.and_then(|system| system.outputs.first()), self.inference) {
            (Some(output), _) => Ok((Stage::Forward, output)),
            (_, Some(inference)) => Ok((Stage::Inference, &inference.outputs[0])),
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
        let of_system = |system: &'a System| {
            system.outputs.iter().chain(system.input_gradients.iter().map(|(_, port)| port))
        };
        self.system.into_iter().flat_map(of_system).chain(self.normals())
    }

    /// All of them, each once.
    pub fn ports(&self) -> Vec<&'a Port> {
        let mut all = Vec::from_iter(self.given().chain(self.forward_results()).chain(self.step_results()));
        all.sort_by_key(|port| port.slot);
        all.dedup_by_key(|port| port.slot);
        all
    }
}
