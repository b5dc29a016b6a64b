//! What to differentiate, and how.

use std::collections::BTreeSet;
use std::sync::Arc;

use wildmatch::WildMatch;

use crate::backend::plan::AdapterClass;
use crate::backend::sizing::Constraints;
use crate::base::{Array, Arrays, Encoding, Error, Result};
use crate::graph::{Graph, Mode, NodeId};
use crate::model::Model;
use crate::program::precision::Precision;
use crate::system::b::B;
use crate::system::batch::Batch;
use crate::system::classes::OutputReading;
use crate::system::criterion::Criterion;
use crate::system::loss::Loss;
use crate::system::normals::{self, NormalLoss};
use crate::system::sweeps::Schedule;

/// What to differentiate, and how. Start from [`Options::new`], and set fields as needed.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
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
    /// Whether a GPU's kernels have their sizes built in. On by default, for the first lengths alone: the kernels for
    /// any further ones read their sizes as they run, so that a new length finds most of them compiled. On DX12
    /// and in browsers it is always on.
    pub specialize: bool,
    /// `F32` by default.
    pub precision: Precision,
    /// `Q8_0` or `Q4_0`: the device holds the frozen matrices so, where their rows are whole blocks of 32 values. The
    /// model keeps its own values.
    pub quantize: Option<Encoding>,
    /// The most bytes to hold on the device. To keep within it, a batch runs in pieces, and then activations are formed
    /// again in the sweeps. By default it follows from the device's memory.
    pub memory_limit: Option<usize>,
    /// Whether to keep as few activations as possible, whatever the limit. It costs up to one more forward pass.
    pub checkpointing: bool,
    /// `Auto` by default. Predictions and evaluations always use `Eval`.
    pub mode: Mode,
    /// Seeds dropout's masks.
    pub seed: u64,
    /// For cross-entropy and bce: the share of each label that is spread evenly over the classes.
    pub label_smoothing: f64,
    /// Likewise, a weight for each class, of which bce has two. With none, all count alike.
    pub class_weights: Vec<f64>,
    /// For cross-entropy, the axis of the output that holds the classes: 1 as in PyTorch, or −1 for the last. By default
    /// it is the one along which the model's last layer or softmax works.
    pub class_axis: Option<isize>,
    /// Whether each row's loss is multiplied by a weight before the mean is taken. The targets then hold those under
    /// [`Options::ROW_WEIGHTS`]. A row with the weight 0 may have any target, even NaN.
    pub row_weights: bool,
    /// Adds a loss on the normals. The rows' weights do not apply to it.
    #[serde(rename = "eikonal")]
    pub normal_loss: Option<NormalLoss>,
    /// Whether a [`Predictor`](crate::Predictor) computes the normals too.
    pub normals: bool,
    /// On by default. Without them, a solver gives the inputs' gradients alone, for about half the work of the sweeps.
    pub parameter_gradients: bool,
    /// See [`Criterion::units`].
    #[serde(skip)]
    pub(crate) units: Option<Array>,
    #[serde(skip)]
    pub(crate) reading: OutputReading,
    /// The most rows to run at once, where more would be no faster.
    #[serde(skip)]
    pub(crate) piece: Option<usize>,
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
            specialize: true,
            precision: Precision::F32,
            quantize: None,
            memory_limit: None,
            checkpointing: false,
            mode: Mode::Auto,
            seed: 0,
            label_smoothing: 0.0,
            class_weights: Vec::new(),
            class_axis: None,
            row_weights: false,
            normal_loss: None,
            normals: false,
            parameter_gradients: true,
            units: None,
            reading: OutputReading::Model,
            piece: None,
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let objection = match self {
            Self { batch: 0, .. } => "the batch needs at least one row",
            Self { last_layers: Some(0), .. } => "at least one last layer is needed",
            Self { quantize: Some(encoding), .. } if !Encoding::WRITTEN.contains(encoding) => {
                "weights can be quantised to q8_0 or q4_0"
            }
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

    /// A model in this mode and at the lengths of some data, and that data as a batch.
    pub(crate) fn bind(&self, model: &Model, inputs: &Arrays, targets: &Arrays) -> Result<(Model, Batch)> {
        self.validate()?;
        let bound = model.in_mode(self.mode)?.bound_to(inputs)?;
        let inputs = model.arrange(inputs)?;
        let graph = bound.graph_for(&bound.shapes_of(&inputs)?)?;
        Ok((bound, self.accept(graph, inputs, targets)?))
    }

    /// Checks the targets, and whatever else these options expect among them.
    pub(crate) fn accept(&self, graph: Arc<Graph>, inputs: Vec<Array>, given: &Arrays) -> Result<Batch> {
        let has_gradient = self.normal_loss == Some(NormalLoss::Gradient);
        let is_other = |name: &str| {
            self.row_weights && name == Self::ROW_WEIGHTS || has_gradient && name == Self::NORMAL_GRADIENT
        };
        let weights = given.get(Self::ROW_WEIGHTS).filter(|_| self.row_weights);
        let targets = given.iter().filter(|(name, _)| !is_other(name));
        let targets = targets.map(|(name, target)| Ok((name, without_unweighted_gaps(target, weights)?)));
        let mut batch =
            Batch::new(graph.clone(), &self.criterion(), inputs, &targets.collect::<Result<_>>()?)?;
        if self.row_weights {
            let rows = graph.fixed_batch.unwrap_or(1);
            let ones = Array::from_fn([rows * batch.rows], |_| 1.0);
            batch.add("the rows' weights", weights.unwrap_or(&ones), (&[rows], true))?;
        }
        if has_gradient {
            let missing = || {
                Error::Data(format!(
                    "the targets lack \"{}\", which is ∂loss/∂normals",
                    Self::NORMAL_GRADIENT
                ))
            };
            let gradient = given.get(Self::NORMAL_GRADIENT).ok_or_else(missing)?;
            let input = normals::source(&graph)?;
            batch.add("the normals' gradient", gradient, (&graph.nodes[input].shape, true))?;
        }
        Ok(batch)
    }

    pub(crate) fn criterion(&self) -> Criterion {
        Criterion {
            loss: self.loss,
            smoothing: self.label_smoothing,
            weights: self.class_weights.clone(),
            units: self.units.clone(),
            class_axis: self.class_axis,
            reading: self.reading,
        }
    }

    /// The model in the mode that a trainer with these options runs it in.
    pub(crate) fn training_form(&self, model: &Model) -> Result<Model> {
        if self.mode != Mode::Auto {
            return model.in_mode(self.mode);
        }
        self.validate()?;
        model.in_training(|| self.trained_names(model).map(Some))
    }

    /// The parameters that are wanted, and that some kept path reaches.
    fn trained_names(&self, model: &Model) -> Result<BTreeSet<String>> {
        let graph = model.any_graph()?;
        let b = B::of(graph);
        let nodes = graph.parameter_nodes();
        let reached = self.wanted(graph)?.into_iter().filter(|&number| b.reaches(nodes[number], self.terms));
        Ok(reached.map(|number| graph.parameters[number].name.clone()).collect())
    }

    /// Those that compute the outputs as these do, and no gradient.
    pub(crate) fn for_outputs(&self) -> Self {
        let &Self { mode, seed, .. } = self;
        Self { mode, seed, parameter_gradients: false, ..Self::new(Loss::OutputGradient, self.batch) }
    }

    /// The part that concerns the device.
    pub(crate) fn constraints(&self) -> Constraints {
        let &Self { kernels_for, fusion, specialize, precision, memory_limit, checkpointing, .. } = self;
        let mirrors = memory_limit.is_none();
        Constraints {
            kernels_for,
            fusion,
            specialize,
            precision,
            memory_limit,
            is_frugal: checkpointing,
            piece: self.piece,
            mirrors,
            ..Constraints::default()
        }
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

/// The target with 0 for each value that is not finite, in the rows that have the weight 0.
fn without_unweighted_gaps(target: &Array, weights: Option<&Array>) -> Result<Array> {
    let values = target.values();
    let weights = weights.map(Array::values).filter(|weights| weights.len() == target.rows());
    let Some(weights) = weights.filter(|_| values.iter().any(|value| !value.is_finite())) else {
        return Ok(target.clone());
    };
    let width = values.len() / target.rows();
    let is_gap = |at: usize| weights[at / width] == 0.0 && !values[at].is_finite();
    Array::try_from_fn(target.shape().to_vec(), |at| if is_gap(at) { 0.0 } else { values[at] })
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
