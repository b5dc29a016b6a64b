//! Looks at a model in training: its loss and accuracy on other data, and where a NaN begins.

use super::{State, Trainer};
use crate::base::numbers::argmax;
use crate::base::{Array, Error, Result};
use crate::engine::predictor::Inference;
use crate::program::{Location, Size, Writer};
use crate::system::System;
use crate::system::forward::Forward;
use crate::system::loss::Loss;
use crate::system::ports::{Port, pieces};
use crate::system::weights::Weights;

/// How well a model does on some data.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean loss.
    pub loss: f64,
    /// The share of right answers: the largest logit for cross-entropy, and each logit's sign for
    /// bce. Other losses have none.
    pub accuracy: Option<f64>,
}

/// Writes a phase that gives the loss of the inferred output.
pub(super) fn write_loss(w: &mut Writer, system: &System, inference: &Inference) -> Location {
    w.next_phase();
    let [output, target] =
        [&inference.output, &system.ports.target].map(|port| w.load(port.location(), &port.dims));
    let (loss, _) = system.ports.loss.write(w, &output, &target);
    let location = Location::start(w.program.add_slot(Size::fixed(1)));
    w.store(&loss, location);
    location
}

impl Trainer {
    /// The loss and the accuracy on data of any size, with the present weights. A model that mixes
    /// the rows of a batch takes any whole number of batches.
    pub fn evaluate(&mut self, input: &Array, target: &Array) -> Result<Evaluation> {
        let Some(size) = self.layout.system.graph.fixed_batch.filter(|&size| size != input.rows()) else {
            return self.evaluate_batch(input, target);
        };
        let count = input.rows() / size;
        if count == 0 || !input.rows().is_multiple_of(size) || !target.rows().is_multiple_of(count) {
            return Err(Error::Data(format!(
                "the model mixes the rows of a batch, and so takes whole batches of {size}, not {} inputs and {} targets",
                input.rows(),
                target.rows()
            )));
        }
        let (mut loss, mut right) = (0.0, None);
        for number in 0..count {
            let part = |all: &Array| {
                let len = all.rows() / count;
                all.select_rows(&Vec::from_iter(number * len..(number + 1) * len))
            };
            let evaluation = self.evaluate_batch(&part(input)?, &part(target)?)?;
            loss += evaluation.loss;
            right = evaluation.accuracy.map(|share| share + right.unwrap_or(0.0));
        }
        Ok(Evaluation { loss: loss / count as f64, accuracy: right.map(|right| right / count as f64) })
    }

    fn evaluate_batch(&mut self, input: &Array, target: &Array) -> Result<Evaluation> {
        let (System { graph, ports, .. }, inference) = (&self.layout.system, &self.layout.inference);
        let batch = ports.accept(graph, input, target)?;
        let (mut loss, mut right) = (0.0, 0);
        let classifies = matches!(ports.loss, Loss::CrossEntropy | Loss::Bce);
        for piece in pieces(batch.rows, self.executable.capacity()) {
            ports
                .feed(&batch, &piece)
                .into_iter()
                .try_for_each(|(location, values)| self.executable.write(location, values))?;
            self.executable.run(inference.phases.start..inference.phases.end + 1, piece.rows)?;
            loss += f64::from(self.executable.read(self.layout.evaluated, 1)?[0]);
            if classifies {
                let logits = self
                    .executable
                    .read(inference.output.location(), piece.rows.here * inference.output.len())?;
                right += count_right(
                    ports.loss,
                    &inference.output.dims,
                    &logits,
                    ports.target.rows(&batch.target, &piece),
                );
            }
        }
        Ok(Evaluation {
            loss,
            accuracy: classifies.then(|| right as f64 / batch.target.values().len() as f64),
        })
    }

    /// The first layer whose output for `input` is NaN or infinite with the present weights, as the
    /// CPU path finds it. If there is none, a bad loss arose in the loss itself.
    pub fn first_non_finite(&mut self, input: &Array) -> Result<Option<String>> {
        let mut graph = crate::graph::Graph::clone(&self.layout.system.graph);
        for (name, values) in self.read_state(State::Weights)? {
            if values.require_finite(&name).is_err() {
                return Ok(Some(name));
            }
            graph
                .parameters
                .iter_mut()
                .filter(|parameter| parameter.name == name)
                .for_each(|parameter| parameter.values = values.clone());
        }
        let mut w = Writer::new();
        let weights = Weights::new(&mut w.program, &graph);
        let port = Port::new(&mut w, &graph.nodes[graph.input].shape);
        let rows = port.accept(&graph, input)?;
        let values = w.load(port.location(), &port.dims);
        let forward = Forward::new(&mut w, &graph, &weights, &values);
        let watched: Vec<_> = forward.values.iter().filter_map(|view| view.read.tensor).collect();
        let program = w.program.pruned(&watched);
        let capacity = self.executable.capacity().min(rows);
        let feed = |piece: &_| [(port.location(), port.rows(input, piece))];
        let first = crate::engine::overflow::first_non_finite(&program, rows, capacity, feed)?;
        Ok(first.map(|tensor| program.tensors[tensor].label.to_string()))
    }
}

fn count_right(loss: Loss, dims: &[usize], logits: &[f32], targets: &[f32]) -> usize {
    let is_right = |&(at, &target): &(usize, &f32)| {
        if loss == Loss::Bce {
            return (logits[at] > 0.0) == (target > 0.5);
        }
        let (classes, inner) = (dims[1], dims[2..].iter().product::<usize>());
        let logit = |class: usize| logits[(at / inner * classes + class) * inner + at % inner];
        argmax((0..classes).map(logit)) == target as usize
    };
    targets.iter().enumerate().filter(is_right).count()
}
