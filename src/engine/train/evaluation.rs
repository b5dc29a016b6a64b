//! Looks at a model in training: its loss and accuracy on other data, and where a NaN begins.

use super::Trainer;
use super::program::State;
use super::scores::{ClassScore, Comparison};
use crate::base::wait::blocking;
use crate::base::{Array, Arrays, Error, Result};
use crate::engine::overflow;
use crate::engine::variants::{Key, Variant};
use crate::graph::Graph;
use crate::program::Writer;
use crate::system::batch::accept_inputs;
use crate::system::forward::Forward;
use crate::system::loss::Loss;
use crate::system::ports::{Port, feed, pieces};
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
    /// A regression's coefficient of determination: the mean over the columns whose targets vary.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub r_squared: Option<f64>,
    /// What the mean has been divided by.
    #[serde(skip)]
    mass: f64,
    #[serde(skip)]
    pub(crate) comparison: Comparison,
}

impl Evaluation {
    fn new(loss: f64, mass: f64, classifies: bool, comparison: Comparison) -> Self {
        let accuracy = classifies.then(|| comparison.accuracy());
        Self { loss, accuracy, r_squared: comparison.r_squared(), mass, comparison }
    }

    /// A classifier's precision and recall, for each class among the labels or the answers. bce has the classes
    /// 0 and 1, over all its logits.
    pub fn classes(&self) -> Vec<ClassScore> {
        self.comparison.classes()
    }

    /// Each process's parts, in the order of the ranks.
    #[cfg(feature = "fit")]
    pub(crate) fn gathered(team: &dyn crate::engine::team::Team, parts: &[Self]) -> Result<Vec<Self>> {
        let pack = |own: &Self| {
            ([own.loss, own.mass].map(f64::to_bits), own.accuracy.is_some(), own.comparison.packed())
        };
        let all = crate::engine::team::gather_json(team, &Vec::from_iter(parts.iter().map(pack)))?
            .into_iter()
            .flatten();
        Ok(Vec::from_iter(all.map(|([loss, mass], classifies, comparison)| {
            Self::new(
                f64::from_bits(loss),
                f64::from_bits(mass),
                classifies,
                Comparison::unpacked(comparison),
            )
        })))
    }

    /// That of all the parts together.
    pub(crate) fn joined(parts: &[Self]) -> Self {
        if let [only] = parts {
            return only.clone();
        }
        let (mass, mut comparison) = (parts.iter().map(|part| part.mass).sum(), Comparison::default());
        parts.iter().for_each(|part| comparison.join(&part.comparison));
        let loss = parts.iter().map(|part| part.loss * part.mass).sum::<f64>() / mass;
        Self::new(loss, mass, parts.iter().all(|part| part.accuracy.is_some()), comparison)
    }
}

impl Trainer {
    /// The loss and the accuracy on data of any size, with the present weights. A model that mixes
    /// the rows of a batch takes any whole number of batches.
    pub fn evaluate(&mut self, input: &Array, target: &Array) -> Result<Evaluation> {
        self.evaluate_named(&input.into(), &target.into())
    }

    /// The same for several inputs or outputs.
    pub fn evaluate_named(&mut self, inputs: &Arrays, targets: &Arrays) -> Result<Evaluation> {
        blocking(self.evaluate_async(inputs, targets))
    }

    /// [`evaluate_named`](Self::evaluate_named) as a future, for [a browser](crate#in-a-browser).
    pub async fn evaluate_async(&mut self, inputs: &Arrays, targets: &Arrays) -> Result<Evaluation> {
        let (rows, size) = (self.model.rows_in(inputs)?, self.variants.options.batch);
        if !self.model.mixes_rows() || self.model.is_indivisible() || rows == size {
            return self.evaluate_batch(inputs, targets).await;
        }
        let count = rows / size;
        let is_misfit =
            |(_, target): &(&str, &Array)| !rows.is_multiple_of(size) || !target.rows().is_multiple_of(count);
        if let Some((_, target)) = targets.iter().find(is_misfit) {
            return Err(Error::Data(format!(
                "the model mixes the rows of a batch, and so takes whole batches of {size}, not {rows} inputs and {} targets",
                target.rows()
            )));
        }
        let mut parts = Vec::new();
        for number in 0..count {
            let some = |all: usize| Vec::from_iter(number * all / count..(number + 1) * all / count);
            let targets = targets.iter().map(|(name, all)| Ok((name, all.select_rows(&some(all.rows()))?)));
            let (inputs, targets) =
                (self.model.select_rows(inputs, &some(rows))?, targets.collect::<Result<_>>()?);
            parts.push(self.evaluate_batch(&inputs, &targets).await?);
        }
        Ok(Evaluation::joined(&parts))
    }

    async fn evaluate_batch(&mut self, inputs: &Arrays, targets: &Arrays) -> Result<Evaluation> {
        let batch = self.variants.batch(inputs, targets)?;
        let Variant { code, executable, .. } = self.select(Key::of(&batch), &batch.inputs, batch.rows)?;
        let (ports, inference) = (&code.system.ports, &code.inference);
        let (kind, mut loss, mut comparison) = (ports.criterion.loss, 0.0, Comparison::default());
        for piece in pieces(batch.rows, executable.capacity()) {
            executable.write_all(ports.feed(&batch, &piece))?;
            executable.run(inference.phases.start..inference.phases.end + 1, piece.rows)?;
            loss += f64::from(executable.read(code.evaluated, 1).await?[0]);
            for (number, output) in
                inference.outputs.iter().enumerate().filter(|_| kind != Loss::OutputGradient)
            {
                let values = executable.read(output.location(), output.len_for(piece.rows.here)).await?;
                let (_, target) = ports.targets[number].part(&batch.targets[number], &piece);
                comparison.add((kind, ports.forms[number]), (number, &output.dims), &values, target);
            }
        }
        let mass =
            ports.forms.iter().zip(&batch.targets).map(|(&form, target)| ports.criterion.mass(form, target));
        let mass = mass.sum();
        if loss.is_nan() {
            self.variants.blame_indices(&batch.inputs, batch.rows).await?;
        }
        Ok(Evaluation::new(loss, mass, matches!(kind, Loss::CrossEntropy | Loss::Bce), comparison))
    }

    /// The first layer whose output for `input` is NaN or infinite with the present weights, as the
    /// CPU path finds it. If there is none, a bad loss arose in the loss itself.
    pub fn first_non_finite(&mut self, input: &Array) -> Result<Option<String>> {
        self.first_non_finite_named(&input.into())
    }

    pub(crate) fn first_non_finite_named(&mut self, inputs: &Arrays) -> Result<Option<String>> {
        let (graph, inputs) = self.variants.graph_for(inputs)?;
        let (rows, mut graph) = (accept_inputs(&graph, &inputs)?, Graph::clone(&graph));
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
        let mut w = Writer::new();
        let (weights, ports) = (Weights::new(&mut w.program, &graph), Port::for_inputs(&mut w, &graph));
        let forward = Forward::new(&mut w, &graph, &weights, &ports);
        let watched: Vec<_> = forward.values.iter().filter_map(|view| view.read.tensor).collect();
        let program = w.program.pruned(&watched);
        let capacity = self.variants.current().executable.capacity().min(rows);
        let first =
            overflow::first_non_finite(&program, rows, capacity, |piece| feed(&ports, &inputs, piece))?;
        Ok(first.map(|tensor| program.tensors[tensor].label.to_string()))
    }
}
