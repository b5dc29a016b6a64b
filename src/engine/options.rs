//! What to differentiate, and how.

use wildmatch::WildMatch;

use crate::backend::plan::AdapterClass;
use crate::backend::sizing::Constraints;
use crate::base::{Array, Error, Result};
use crate::engine::variants::Key;
use crate::graph::{Graph, Mode, NodeId};
use crate::program::Writer;
use crate::program::precision::Precision;
use crate::system::criterion::Criterion;
use crate::system::loss::Loss;
use crate::system::sweeps::Schedule;
use crate::system::{Request, System};

/// What to differentiate, and how. Start from [`Options::new`], and set fields as needed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The loss.
    pub loss: Loss,
    /// The most rows to make room for. A smaller batch needs no new compilation, and a larger one
    /// is run in pieces.
    pub batch: usize,
    /// By default `Neumann` where each layer is reached by one term, as in a chain, and
    /// `Substitution` otherwise.
    pub schedule: Option<Schedule>,
    /// Keeps only the paths that cross fewer weight layers than this. Implies `Neumann`.
    pub terms: Option<usize>,
    /// Patterns with `*` and `?` for the parameters that get gradients. With none, all of rank 1
    /// or more do, unless the file says which its module trains.
    pub parameters: Vec<String>,
    /// Limits the parameters to those of the last so many weight layers, in the model's order, and
    /// of whatever follows the first of them.
    pub last_layers: Option<usize>,
    /// Whether the inputs of floats get gradients too.
    pub input_gradient: bool,
    /// Shapes the kernels for this class of adapter, in place of the one that runs them.
    pub kernels_for: Option<AdapterClass>,
    /// Whether operations share kernels and dispatches. On by default.
    pub fusion: bool,
    /// `F32` by default. An audit always works in that.
    pub precision: Precision,
    /// The most bytes to hold on the device. By default, the weights and 2 GiB more.
    pub memory_limit: Option<usize>,
    /// `Eval` by default. Predictions and evaluations always use that.
    pub mode: Mode,
    /// Seeds dropout's masks.
    pub seed: u64,
    /// For cross-entropy and bce: the share of each label that is spread evenly over the classes.
    pub label_smoothing: f64,
    /// Likewise, a weight for each class, of which bce has two. With none, all count alike.
    pub class_weights: Vec<f64>,
    /// See [`Criterion::units`].
    pub(crate) units: Option<Array>,
}

impl Options {
    /// All parameters' gradients of `loss`, for batches of up to `batch` rows.
    pub fn new(loss: Loss, batch: usize) -> Self {
        Self {
            loss,
            batch,
            schedule: None,
            terms: None,
            parameters: Vec::new(),
            last_layers: None,
            input_gradient: false,
            kernels_for: None,
            fusion: true,
            precision: Precision::F32,
            memory_limit: None,
            mode: Mode::Eval,
            seed: 0,
            label_smoothing: 0.0,
            class_weights: Vec::new(),
            units: None,
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let objection = match self {
            Self { batch: 0, .. } => "the batch needs at least one row",
            Self { last_layers: Some(0), .. } => "at least one last layer is needed",
            Self { terms: Some(0), .. } => "the series needs at least one term",
            Self { terms: Some(_), schedule: Some(Schedule::Substitution), .. } => {
                "only the neumann schedule has terms to cut; substitution always gives the full gradient"
            }
            _ => return Ok(()),
        };
        Err(Error::Options(objection.to_owned()))
    }

    /// The part that concerns the device.
    pub(crate) fn constraints(&self) -> Constraints {
        let &Self { kernels_for, fusion, precision, memory_limit, .. } = self;
        Constraints { kernels_for, fusion, precision, memory_limit }
    }

    /// Sets up the system that these options ask for, on a device that binds up to `limit` elements at a time.
    pub(crate) fn system(&self, w: &mut Writer, Key { graph, goals }: &Key, limit: usize) -> Result<System> {
        self.validate()?;
        let (&Self { loss, schedule, terms, input_gradient, precision, seed, .. }, goals) =
            (self, goals.clone());
        let (weights, units) = (self.class_weights.clone(), self.units.clone());
        System::new(
            w,
            graph.cut_to(limit)?,
            &Request {
                criterion: Criterion { loss, smoothing: self.label_smoothing, weights, units },
                seed,
                goals,
                schedule,
                terms,
                parameters: self.wanted(graph)?,
                input_gradient,
                precision,
            },
        )
    }

    /// The numbers of the parameters that get gradients.
    pub(crate) fn wanted(&self, graph: &Graph) -> Result<Vec<usize>> {
        let patterns: Vec<WildMatch> =
            self.parameters.iter().map(|pattern| WildMatch::new(pattern)).collect();
        for (text, pattern) in self.parameters.iter().zip(&patterns) {
            if !graph.parameters.iter().any(|parameter| pattern.matches(&parameter.name)) {
                let mut names: Vec<&str> =
                    graph.parameters.iter().map(|parameter| &parameter.name[..]).take(21).collect();
                names.iter_mut().skip(20).for_each(|name| *name = "…");
                return Err(Error::Options(format!(
                    "no parameter matches \"{text}\"; the model has {}",
                    names.join(", ")
                )));
            }
        }
        let in_reach = self.last_layers.map(|count| used_by_last_layers(graph, count)).transpose()?;
        let mut wanted = Vec::new();
        for (number, (parameter, node)) in graph.parameters.iter().zip(graph.parameter_nodes()).enumerate() {
            let by_default = patterns.is_empty()
                && graph
                    .defaults
                    .get(&parameter.name)
                    .copied()
                    .unwrap_or(!parameter.values.shape().is_empty());
            let named = patterns.iter().any(|pattern| pattern.matches(&parameter.name));
            if (by_default || named) && in_reach.as_ref().is_none_or(|in_reach| in_reach[node]) {
                wanted.push(number);
            }
        }
        Ok(wanted)
    }
}

/// For each node, whether it is one of the last `count` layers, comes after the first of them, or
/// is a weight that these use.
fn used_by_last_layers(graph: &Graph, count: usize) -> Result<Vec<bool>> {
    let layers: Vec<NodeId> = (0..graph.nodes.len()).filter(|&node| graph.crossing(node).is_some()).collect();
    let too_many = || {
        Error::Options(format!(
            "the last {count} weight layers were asked for, but the model has {}",
            layers.len()
        ))
    };
    let first = layers[layers.len().checked_sub(count).ok_or_else(too_many)?];
    let mut used: Vec<bool> =
        graph.nodes.iter().enumerate().map(|(id, node)| node.varies && id >= first).collect();
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        if used[id] {
            node.operands
                .iter()
                .filter(|&&operand| !graph.nodes[operand].varies)
                .for_each(|&operand| used[operand] = true);
        }
    }
    Ok(used)
}
