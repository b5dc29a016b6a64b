//! What to differentiate, and how.

use std::sync::Arc;

use wildmatch::WildMatch;

use crate::backend::plan::AdapterClass;
use crate::backend::sizing::Constraints;
use crate::base::{Array, Arrays, Error, Result};
use crate::engine::variants::Key;
use crate::graph::{Graph, Mode, NodeId};
use crate::program::Writer;
use crate::program::precision::Precision;
use crate::system::batch::Batch;
use crate::system::criterion::Criterion;
use crate::system::loss::Loss;
use crate::system::normals::{self, NormalLoss};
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
    /// Whether each row's loss is multiplied by a weight before the mean is taken. The targets then hold those under
    /// [`Options::ROW_WEIGHTS`].
    pub row_weights: bool,
    /// Adds a loss on the normals. The rows' weights do not apply to it, and an evaluation leaves it out.
    pub normal_loss: Option<NormalLoss>,
    /// Whether a [`Predictor`](crate::Predictor) computes the normals too.
    pub normals: bool,
    /// On by default. Without them, a solver gives the inputs' gradients alone, for about half the work of the sweeps.
    pub parameter_gradients: bool,
    /// See [`Criterion::units`].
    pub(crate) units: Option<Array>,
}

impl Options {
    /// Among the targets, the name of the [rows' weights](Self::row_weights). Without them, each is 1.
    pub const ROW_WEIGHTS: &str = "row weights";
    /// Likewise that of ∂loss/∂normals, for [`NormalLoss::Gradient`].
    pub const NORMAL_GRADIENT: &str = "normal gradient";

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
            row_weights: false,
            normal_loss: None,
            normals: false,
            parameter_gradients: true,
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
            Self { normal_loss: Some(NormalLoss::Eikonal(weight)), .. } if !(0.0..1e30).contains(weight) => {
                "the weight of the eikonal loss must be 0 or more"
            }
            Self { normal_loss: Some(_), .. } | Self { normals: true, .. } => return self.allow_tangents(),
            _ => return Ok(()),
        };
        Err(Error::Options(objection.to_owned()))
    }

    pub(crate) fn allow_tangents(&self) -> Result<()> {
        let objection = match self {
            Self { terms: Some(_), .. } => "need the whole series, so its terms cannot be cut",
            Self { precision: Precision::Mixed, .. } => "need the precision f32",
            _ => return Ok(()),
        };
        Err(Error::Options(format!("normals and second derivatives {objection}")))
    }

    /// Checks the targets, and whatever else these options expect among them.
    pub(crate) fn accept(&self, graph: Arc<Graph>, inputs: Vec<Array>, given: &Arrays) -> Result<Batch> {
        let has_gradient = self.normal_loss == Some(NormalLoss::Gradient);
        let is_other = |name: &str| {
            self.row_weights && name == Self::ROW_WEIGHTS || has_gradient && name == Self::NORMAL_GRADIENT
        };
        let targets =
            given.iter().filter(|(name, _)| !is_other(name)).map(|(name, array)| (name, array.clone()));
        let mut batch = Batch::new(graph.clone(), self.loss, inputs, &targets.collect())?;
        if self.row_weights {
            let rows = graph.fixed_batch.unwrap_or(1);
            let ones = Array::from_fn([rows * batch.rows], |_| 1.0);
            batch.add("the rows' weights", given.get(Self::ROW_WEIGHTS).unwrap_or(&ones), (&[rows], true))?;
        }
        if has_gradient {
            let missing = || {
                Error::Data(format!(
                    "the targets lack \"{}\", which is ∂loss/∂normals",
                    Self::NORMAL_GRADIENT
                ))
            };
            let (gradient, input) =
                (given.get(Self::NORMAL_GRADIENT).ok_or_else(missing)?, normals::source(&graph)?);
            batch.add("the normals' gradient", gradient, (&graph.nodes[input].shape, true))?;
        }
        Ok(batch)
    }

    /// Those that compute the outputs as these do, and no gradient.
    pub(crate) fn for_outputs(&self) -> Self {
        let &Self { mode, seed, .. } = self;
        Self { mode, seed, parameter_gradients: false, ..Self::new(Loss::OutputGradient, self.batch) }
    }

    /// The part that concerns the device.
    pub(crate) fn constraints(&self) -> Constraints {
        let &Self { kernels_for, fusion, precision, memory_limit, .. } = self;
        Constraints { kernels_for, fusion, precision, memory_limit }
    }

    /// Sets up the system that these options ask for, on a device that binds up to `limit` elements at a time.
    pub(crate) fn system(
        &self,
        w: &mut Writer,
        Key { graph, goals, along }: &Key,
        limit: usize,
    ) -> Result<System> {
        self.validate()?;
        let own = &if along.outputs_only { self.for_outputs() } else { self.clone() };
        let &Self {
            loss, schedule, terms, input_gradient, precision, seed, row_weights, normal_loss, ..
        } = own;
        let (weights, units) = (own.class_weights.clone(), own.units.clone());
        System::new(
            w,
            graph.cut_to(limit)?,
            &Request {
                criterion: Criterion { loss, smoothing: own.label_smoothing, weights, units },
                seed,
                goals: goals.clone(),
                schedule,
                terms,
                parameters: own.wanted(graph)?,
                input_gradient,
                precision,
                row_weights,
                normal_loss,
                directions: along.directions.clone(),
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
            if self.parameter_gradients
                && (by_default || named)
                && in_reach.as_ref().is_none_or(|in_reach| in_reach[node])
            {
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
