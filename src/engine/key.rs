//! What a program is compiled for, beside its options.

use std::sync::Arc;

use crate::backend::store::Store;
use crate::base::Result;
use crate::engine::options::Options;
use crate::engine::storage;
use crate::graph::Graph;
use crate::model::Model;
use crate::program::Writer;
use crate::program::banks::Placement;
use crate::system::batch::Batch;
use crate::system::directions::Along;
use crate::system::loss::{Form, Goal};
use crate::system::{Request, System};

/// A graph at some lengths, the outputs that have a target, and any directions.
#[derive(Clone, Debug)]
pub(crate) struct Key {
    pub graph: Arc<Graph>,
    pub goals: Vec<Goal>,
    pub along: Along,
    /// Whether the goals' axis of the classes is one of two that no target has chosen between.
    pub is_guess: bool,
}

impl Key {
    pub fn new(graph: Arc<Graph>, goals: Vec<Goal>) -> Self {
        Self { graph, goals, along: Along::default(), is_guess: false }
    }

    /// For a model at its own lengths, before any data has been seen.
    pub fn usual(model: &Model, options: &Options) -> Result<Self> {
        options.validate()?;
        let graph = model.graph(options.batch)?;
        let criterion = options.criterion();
        let goals = criterion.usual_goals(&graph)?;
        let is_guess = !criterion.forms(&graph, &graph.outputs[goals[0].output])?.has_default;
        Ok(Self { is_guess, ..Self::new(graph, goals) })
    }

    /// For a caller who gives ∂loss/∂output for every output.
    pub fn for_every_output(graph: Arc<Graph>) -> Self {
        let goals = (0..graph.outputs.len()).map(|output| Goal { output, form: Form::Values }).collect();
        Self::new(graph, goals)
    }

    pub fn of(batch: &Batch) -> Self {
        Self { along: batch.along.clone(), ..Self::new(batch.graph.clone(), batch.goals.clone()) }
    }

    /// The same, ready for labels that are ignored. It serves a batch with none just as well.
    pub fn ignoring_labels(mut self) -> Self {
        for goal in &mut self.goals {
            if let Form::Classes { ignores, .. } = &mut goal.form {
                *ignores = true;
            }
        }
        self
    }

    pub fn matches(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.graph, &other.graph) && self.goals == other.goals && self.along == other.along
    }

    /// Has a store hold the parameters whose numbers are chosen.
    pub fn hold(&self, store: &Store, options: &Options, is_chosen: impl Fn(usize) -> bool) -> Result<()> {
        let encodings = storage::encodings(&self.graph, options, store.device.is_lent())?;
        let all = self.graph.parameters.iter().zip(encodings).enumerate();
        let chosen = all.filter(|&(number, _)| is_chosen(number));
        store
            .weights
            .add(chosen.map(|(_, (parameter, encoding))| (&*parameter.name, &parameter.values, encoding)))
    }

    /// Sets up the system, for a device that binds up to `limit` elements at a time and has the `held` weights.
    pub fn system(
        &self,
        w: &mut Writer,
        options: &Options,
        limit: usize,
        held: &Placement,
    ) -> Result<System> {
        options.validate()?;
        let options = if self.along.outputs_only { &options.for_outputs() } else { options };
        let request = Request {
            criterion: options.criterion(),
            goals: self.goals.clone(),
            schedule: options.schedule,
            terms: options.terms,
            parameters: options.wanted(&self.graph)?,
            input_gradient: options.input_gradient,
            precision: options.precision,
            seed: options.seed,
            row_weights: options.row_weights,
            normal_loss: options.normal_loss,
            directions: self.along.directions.clone(),
            rows: self.graph.rows_for(options.batch),
            binding_limit: limit,
        };
        System::new(w, self.graph.cut_to(limit)?, &request, held)
    }
}
