//! What to differentiate, and how.

use wildmatch::WildMatch;

use crate::graph::{Graph, NodeId, Op};
use crate::{AdapterClass, Error, Loss, Result, Schedule};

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
    /// or more do.
    pub parameters: Vec<String>,
    /// Whether the input gets a gradient too.
    pub input_gradient: bool,
    /// Shapes the kernels for this class of adapter, in place of the one that runs them.
    pub kernels_for: Option<AdapterClass>,
    /// Whether operations share kernels and dispatches. On by default.
    pub fusion: bool,
    /// The most bytes to hold on the device. By default, the weights and 2 GiB more.
    pub memory_limit: Option<usize>,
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
            input_gradient: false,
            kernels_for: None,
            fusion: true,
            memory_limit: None,
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let objection = match self {
            Self { batch: 0, .. } => "the batch needs at least one row",
            Self { terms: Some(0), .. } => "the series needs at least one term",
            Self { terms: Some(_), schedule: Some(Schedule::Substitution), .. } => {
                "only the neumann schedule has terms to cut; substitution always gives the full gradient"
            }
            _ => return Ok(()),
        };
        Err(Error::Options(objection.to_owned()))
    }

    /// The nodes of the parameters that get gradients, in the model's order.
    pub(crate) fn wanted(&self, graph: &Graph) -> Result<Vec<NodeId>> {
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
        let mut wanted = Vec::new();
        for (node, op) in graph.nodes.iter().map(|node| &node.op).enumerate() {
            let &Op::Parameter(index) = op else { continue };
            let parameter = &graph.parameters[index];
            let by_default = patterns.is_empty() && !parameter.values.shape().is_empty();
            if by_default || patterns.iter().any(|pattern| pattern.matches(&parameter.name)) {
                wanted.push((index, node));
            }
        }
        wanted.sort_unstable();
        Ok(wanted.into_iter().map(|(_, node)| node).collect())
    }
}
