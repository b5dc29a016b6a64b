//! How a classifier's output is read: along which axis its classes lie, and where its logits are.

use std::sync::Arc;

use super::criterion::Criterion;
use super::loss::{Form, Goal, Loss};
use crate::base::{Error, Result};
use crate::graph::probabilities::Squashing;
use crate::graph::{Graph, Output};

/// The rules by which cross-entropy and bce read an output. A run keeps those that it began with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum OutputReading {
    /// The logits are those before any last softmax or sigmoid, and the model tells the axis of the classes.
    #[default]
    Model,
    /// Up to version 2 of the checkpoint: the output itself is the logits, and a target's shape tells the axis.
    Literal,
}

/// The forms that an output's target can have, with no share for each class and no label ignored.
pub(crate) struct TargetForms {
    pub all: Vec<Form>,
    /// Whether the first holds where a target fits several.
    pub has_default: bool,
}

impl Criterion {
    pub(crate) fn forms(&self, graph: &Graph, output: &Output) -> Result<TargetForms> {
        let shape = &graph.nodes[output.node].shape;
        let row = shape.get(1..).unwrap_or_default();
        if self.loss == Loss::RelativeL2Luminance && row.last() != Some(&3) {
            return Err(Error::Options(format!(
                "{} needs red, green and blue on the last axis, but a row of the output has shape {row:?}",
                self.loss
            )));
        }
        if self.loss != Loss::CrossEntropy {
            return Ok(TargetForms { all: vec![Form::Values], has_default: true });
        }
        let (axes, has_default) = match self.class_axis {
            Some(axis) => (vec![chosen_axis(axis, shape)?], true),
            None => self.possible_axes(graph, output),
        };
        if axes.is_empty() {
            return Err(Error::Options(format!(
                "cross-entropy needs two or more classes on axis 1, but a row of the output has shape {row:?}; \
                 for one logit use bce"
            )));
        }
        let form = |axis| Form::Classes { axis, ignores: false };
        Ok(TargetForms { all: axes.into_iter().map(form).collect(), has_default })
    }

    /// The axes that the classes can lie along, and whether the first is the model's own.
    fn possible_axes(&self, graph: &Graph, output: &Output) -> (Vec<usize>, bool) {
        let shape = &graph.nodes[output.node].shape;
        let is_outer = |&axis: &usize| (axis == 1 || axis == shape.len() - 1) && shape[axis] > 1;
        let outer = Vec::from_iter((1..shape.len()).filter(is_outer));
        if self.reading == OutputReading::Literal || shape.len() <= 2 {
            return (outer, true);
        }
        let Some(features) = graph.feature_axis(output.node) else {
            let is_clear = outer.len() < 2;
            return (outer, is_clear);
        };
        // A target's shape may name another axis only where no batch could make the two equally long.
        let has_lengths = graph.inputs.iter().any(|input| input.has_lengths);
        let others = outer.into_iter().filter(|&axis| !has_lengths && shape[axis] != shape[features]);
        (std::iter::once(features).chain(others).collect(), true)
    }

    /// What is compiled for before any target has been seen: the first output that can have this loss.
    pub(crate) fn usual_goals(&self, graph: &Graph) -> Result<Vec<Goal>> {
        let goal = |output: usize| {
            let form = self.forms(graph, &graph.outputs[output])?.all[0];
            Ok(vec![Goal { output, form }])
        };
        (1..graph.outputs.len()).fold(goal(0), |found, next| found.or_else(|first| goal(next).or(Err(first))))
    }

    /// The graph that the loss is taken of: this one, which has an output for each goal, with the logits in place of any
    /// probabilities. All its nodes keep their numbers.
    pub(super) fn in_logits(&self, graph: &Arc<Graph>, goals: &[Goal]) -> Result<Arc<Graph>> {
        let mut scored = graph.clone();
        if !self.loss.classifies() || self.reading == OutputReading::Literal {
            return Ok(scored);
        }
        for (number, (output, goal)) in graph.outputs.iter().zip(goals).enumerate() {
            if graph.holds_probabilities(output.node) {
                let scored = Arc::make_mut(&mut scored);
                let logits = logits(scored, output, goal.form);
                scored.outputs[number].node = logits.ok_or_else(|| self.no_logits(graph, output))?;
            }
        }
        Ok(scored)
    }

    fn no_logits(&self, graph: &Graph, output: &Output) -> Error {
        let mut trial = graph.clone();
        let axis = graph.feature_axis(output.node);
        let softmax = axis.filter(|&axis| logits(&mut trial, output, Form::Shares { axis }).is_some());
        let cause = match (softmax, self.loss) {
            (Some(_), Loss::Bce) => {
                "ends in a softmax, which goes with cross-entropy and not with bce".to_owned()
            }
            (Some(axis), _) => {
                format!("ends in a softmax along axis {axis}, but the classes lie along another")
            }
            _ if logits(&mut trial, output, Form::Values).is_some() => {
                "ends in a sigmoid, which goes with bce and not with cross-entropy".to_owned()
            }
            (None, loss) => format!(
                "holds probabilities, but {loss} takes logits, and node \"{}\" is no softmax or sigmoid of any",
                graph.nodes[output.node].name
            ),
        };
        Error::Options(format!(
            "the output \"{}\" {cause}; choose another loss, or let the model end in its logits",
            output.name
        ))
    }
}

/// The node with the logits of an output that holds probabilities, for a target of this form.
fn logits(graph: &mut Graph, output: &Output, form: Form) -> Option<usize> {
    let Some(axis) = form.axis() else { return graph.logits_of(output.node, Squashing::Sigmoid) };
    let shape = &graph.nodes[output.node].shape;
    let classes = shape[axis];
    let is_only_axis = shape.iter().product::<usize>() == classes;
    let is_along_classes = is_only_axis || graph.feature_axis(output.node) == Some(axis);
    graph.logits_of(output.node, Squashing::Softmax(classes)).filter(|_| is_along_classes)
}

/// The axis that the caller has named, from either end.
fn chosen_axis(given: isize, shape: &[usize]) -> Result<usize> {
    let axis = if given < 0 { shape.len().checked_add_signed(given) } else { Some(given as usize) };
    axis.filter(|&axis| axis > 0 && shape.get(axis).is_some_and(|&len| len > 1)).ok_or_else(|| {
        Error::Options(format!(
            "the class axis {given} is none with two or more classes; the batch is axis 0, and a row of the output has \
             shape {:?}",
            shape.get(1..).unwrap_or_default()
        ))
    })
}
