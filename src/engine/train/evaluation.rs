//! Looks at a model in training: its loss and accuracy on other data, and where a NaN begins.

use super::program::State;
use super::scores::{ClassScore, Comparison};
use super::scoring::Scoring;
use super::trainer::Trainer;
use crate::backend::budget;
use crate::base::wait::blocking;
use crate::base::{Array, Arrays, Error, Result};
use crate::engine::key::Key;
use crate::engine::overflow;
use crate::engine::runner::{self, Job, Readout};
use crate::engine::variants::Variant;
use crate::graph::Graph;
use crate::program::{Stage, Writer};
use crate::system::batch::accept_inputs;
use crate::system::forward::Forward;
use crate::system::loss::Loss;
use crate::system::ports::{Piece, Port};
use crate::system::weights::Weights;

/// How well a model does on some data.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean loss, as training takes it.
    pub loss: f64,
    /// The share of right answers: the largest logit for cross-entropy, and each logit's sign for
    /// bce. Other losses have none.
    pub accuracy: Option<f64>,
    /// A regression's coefficient of determination: the mean over the columns whose targets vary.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub r_squared: Option<f64>,
    /// What `loss` is the sum of: a mean for each output, and then any eikonal loss.
    #[serde(skip)]
    means: Vec<Mean>,
    #[serde(skip)]
    pub(crate) comparison: Comparison,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Mean {
    value: f64,
    /// What it has been divided by.
    mass: f64,
}

impl Evaluation {
    fn new(means: Vec<Mean>, classifies: bool, comparison: Comparison) -> Self {
        let loss = means.iter().map(|mean| mean.value).sum();
        let accuracy = classifies.then(|| comparison.accuracy());
        Self { loss, accuracy, r_squared: comparison.r_squared(), means, comparison }
    }

    /// The loss less its last term, which is the eikonal loss where there is one.
    #[cfg(feature = "fit")]
    pub(crate) fn loss_without_last_term(&self) -> f64 {
        self.means[..self.means.len() - 1].iter().map(|mean| mean.value).sum()
    }

    /// A classifier's precision and recall, for each class among the labels or the answers. bce has the classes
    /// 0 and 1, over all its logits.
    pub fn classes(&self) -> Vec<ClassScore> {
        self.comparison.classes()
    }

    /// Each process's parts, in the order of the ranks.
    #[cfg(feature = "fit")]
    pub(crate) fn gathered(team: &dyn crate::engine::team::Team, parts: &[Self]) -> Result<Vec<Self>> {
        let pack = |part: &Self| {
            let means =
                Vec::from_iter(part.means.iter().map(|mean| [mean.value, mean.mass].map(f64::to_bits)));
            (means, part.accuracy.is_some(), part.comparison.packed())
        };
        let all = crate::engine::team::gather_json(team, &Vec::from_iter(parts.iter().map(pack)))?;
        let mean =
            |[value, mass]: [u64; 2]| Mean { value: f64::from_bits(value), mass: f64::from_bits(mass) };
        Ok(Vec::from_iter(all.into_iter().flatten().map(|(means, classifies, comparison)| {
            Self::new(means.into_iter().map(mean).collect(), classifies, Comparison::unpacked(comparison))
        })))
    }

    /// That of all the parts together.
    pub(crate) fn joined(parts: &[Self]) -> Self {
        if let [only] = parts {
            return only.clone();
        }
        let mut comparison = Comparison::default();
        parts.iter().for_each(|part| comparison.join(&part.comparison));
        let mean = |term: usize| {
            let means = || parts.iter().map(|part| part.means[term]);
            let mass = means().map(|mean| mean.mass).sum();
            Mean { value: means().map(|mean| mean.value * mean.mass).sum::<f64>() / mass, mass }
        };
        let means = (0..parts.first().map_or(0, |part| part.means.len())).map(mean).collect();
        Self::new(means, parts.iter().all(|part| part.accuracy.is_some()), comparison)
    }
}

impl Trainer {
    /// The loss and the accuracy on data of any size, with the present weights. A model that mixes
    /// the rows of a batch needs at least one batch. It fills its last up with earlier rows, which don't count twice.
    pub fn evaluate(&mut self, input: &Array, target: &Array) -> Result<Evaluation> {
        self.evaluate_named(&input.into(), &target.into())
    }

    /// The same for several inputs or outputs.
    pub fn evaluate_named(&mut self, inputs: &Arrays, targets: &Arrays) -> Result<Evaluation> {
        blocking(self.evaluate_async(inputs, targets))
    }

    /// [`evaluate_named`](Self::evaluate_named) as a future, for [a browser](crate#in-a-browser).
    pub async fn evaluate_async(&mut self, inputs: &Arrays, targets: &Arrays) -> Result<Evaluation> {
        let rows = self.model.rows_in(inputs)?;
        let size = self.variants.options.batch;
        if !self.model.mixes_rows() || self.model.is_indivisible() || rows == size {
            return self.evaluate_batch(inputs, targets, 0).await;
        }
        let count = rows.div_ceil(size);
        let fits = |target: &Array| {
            rows > size
                && (target.rows() == rows || rows.is_multiple_of(size) && target.rows().is_multiple_of(count))
        };
        if let Some((_, target)) = targets.iter().find(|(_, target)| !fits(target)) {
            return Err(Error::Data(format!(
                "the model mixes the rows of a batch, and so takes whole batches of {size}, not {rows} inputs and {} targets",
                target.rows()
            )));
        }
        let mut parts = Vec::new();
        for start in (0..rows).step_by(size) {
            let first = start.min(rows - size);
            let some = |all: usize| Vec::from_iter(first * all / rows..(first + size) * all / rows);
            let targets = targets.iter().map(|(name, all)| Ok((name, all.select_rows(&some(all.rows()))?)));
            let targets = targets.collect::<Result<_>>()?;
            let inputs = self.model.select_rows(inputs, &some(rows))?;
            parts.push(self.evaluate_batch(&inputs, &targets, start - first).await?);
        }
        Ok(Evaluation::joined(&parts))
    }

    /// The first `filling` rows only fill up the batch of a model that mixes its rows, and don't count.
    pub(crate) async fn evaluate_batch(
        &mut self,
        inputs: &Arrays,
        targets: &Arrays,
        filling: usize,
    ) -> Result<Evaluation> {
        let batch = self.variants.batch(inputs, targets)?;
        let Variant { code, executable, .. } =
            self.variants.select(Key::of(&batch), &batch.inputs, batch.rows)?;
        let ports = &code.system.ports;
        let Scoring { scored, has_answers, losses, has_eikonal, counted } = &code.scoring;
        let rows = batch.graph.fixed_batch.unwrap_or(batch.rows);
        if counted.is_none() && filling > 0 {
            return Err(Error::Data(format!(
                "the model mixes the rows of a batch and has no output for each, so it takes only whole batches of {rows}"
            )));
        }
        let mut job = Job::of_batch(Stage::Inference.to(Stage::Score), ports, &batch);
        job.settings.extend(
            counted
                .iter()
                .map(|port| (port.location(), (0..rows).map(|row| f32::from(row >= filling)).collect())),
        );

        let kind = ports.criterion.loss;
        let mut sums = vec![0.0; scored.len() + usize::from(*has_eikonal)];
        let mut readouts = vec![Readout::sum(*losses, sums.len())];
        readouts.extend(scored.iter().filter(|_| kind != Loss::OutputGradient).map(Readout::of));
        let mut comparison = Comparison::default();
        let compare = |piece: Piece, read: Vec<Vec<f32>>| {
            sums.iter_mut().zip(&read[0]).for_each(|(sum, &term)| *sum += f64::from(term));
            for (number, values) in read[1..].iter().enumerate() {
                let target = ports.targets[number].part(&batch.targets[number], &piece);
                let [values, target] = [&values[..], target].map(|all| &all[all.len() / rows * filling..]);
                match has_answers {
                    true => comparison.add_answers(values, target),
                    false => comparison.add(
                        (kind, ports.forms[number]),
                        (number, &scored[number].dims),
                        values,
                        target,
                    ),
                }
            }
            Ok(())
        };
        runner::run(executable, &job, &readouts, compare).await?;

        let mut means = Vec::new();
        for ((&form, target), &value) in ports.forms.iter().zip(&batch.targets).zip(&sums) {
            // The device has divided by the mass of all rows.
            let all = ports.criterion.mass(form, target);
            let mass = match filling {
                0 => all,
                _ => ports.criterion.mass(form, &target.select_rows(&Vec::from_iter(filling..rows))?),
            };
            means.push(Mean { value: if mass > 0.0 { value * (all / mass) } else { value }, mass });
        }
        means.extend(sums.get(means.len()).map(|&value| Mean { value, mass: (rows - filling) as f64 }));
        let evaluation = Evaluation::new(means, kind.classifies(), comparison);
        if evaluation.loss.is_nan() {
            self.variants.blame_indices(&batch.inputs, batch.rows).await?;
        }
        Ok(evaluation)
    }

    /// The first layer whose output for `input` is NaN or infinite with the present weights, as the
    /// CPU path finds it. If there is none, a bad loss arose in the loss itself.
    pub fn first_non_finite(&mut self, input: &Array) -> Result<Option<String>> {
        self.first_non_finite_named(&input.into())
    }

    pub(crate) fn first_non_finite_named(&mut self, inputs: &Arrays) -> Result<Option<String>> {
        let (graph, inputs) = self.variants.graph_for(inputs)?;
        let rows = accept_inputs(&graph, &inputs)?;
        let mut graph = Graph::clone(&graph);
        for (name, values) in blocking(self.read_state(State::Weights))? {
            if values.require_finite(&name).is_err() {
                return Ok(Some(name));
            }
            graph
                .parameters
                .iter_mut()
                .filter(|parameter| parameter.name == name)
                .for_each(|parameter| parameter.values = values.clone());
        }
        let bytes: usize = graph.parameters.iter().map(|parameter| 4 * parameter.values.count()).sum();
        if budget::of_host().is_some_and(|room| bytes > room / 2) {
            return Err(Error::Limit("the host has no room for all the weights in f32".to_owned()));
        }
        let mut w = Writer::new();
        let weights = Weights::new(&mut w.program, &graph, &Default::default());
        let ports = Port::for_inputs(&mut w, &graph);
        let forward = Forward::new(&mut w, &graph, &weights, &ports);
        let watched: Vec<_> = forward.values.iter().filter_map(|view| view.read.tensor).collect();
        let program = w.program.pruned(&watched);
        let capacity = self.variants.current().executable.capacity().min(rows);
        let first = overflow::first_non_finite(
            &program,
            capacity,
            &Job::new(Stage::Forward, rows).with(&ports, &inputs),
        )?;
        Ok(first.map(|tensor| program.tensors[tensor].label.to_string()))
    }
}
