//! What an audit reports. Norms are Euclidean, over the whole batch.

use serde::Serialize;

/// Where a network's gradient goes on one batch, and what is wrong with it.
///
/// Lists by k have the entries k = 0…d, d being the weight depth. Where the network yields a NaN,
/// so do the figures that depend on it.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Audit {
    /// The loss.
    pub loss: f32,
    /// What is wrong. A healthy network has none.
    pub findings: Vec<Finding>,
    /// The weight depth d: the most weight layers on one path, and the least power with Bᵈ = 0.
    pub nilpotency_index: usize,
    /// Whether each layer is reached by one term of the series only, as in a chain.
    pub single_path: bool,
    /// ‖BᵏG‖, as measured.
    pub term_norms: Vec<f64>,
    /// The norm of the part of the input's gradient that crossed exactly k weight layers.
    pub path_norms: Vec<f64>,
    /// The relative error of all parameters' gradients together, with the series cut after k terms.
    pub truncation_errors: Vec<f64>,
    /// The fewest terms with an error under 10%.
    pub terms_for_10_percent: Option<usize>,
    /// The fewest terms with an error under 1%.
    pub terms_for_1_percent: Option<usize>,
    /// The weight layers, in the model's order.
    pub layers: Vec<LayerAudit>,
    /// Places in `layers`, by falling [`sensitivity`](LayerAudit::sensitivity).
    pub critical_layers: Vec<usize>,
    /// The parameters that get gradients, in the model's order.
    pub parameters: Vec<ParameterAudit>,
    /// How much a change of the input can grow.
    pub amplification: Option<Amplification>,
    /// Which inputs the output depends on. `None` where the loss or a gradient is not finite.
    pub attributions: Option<Attributions>,
    /// How sharply the loss bends. `None` where it or its second derivatives are not finite, or those don't fit the device.
    pub curvature: Option<Curvature>,
    /// The memory that the audit held on the device.
    pub device_bytes: usize,
}

/// One weight layer in an [`Audit`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LayerAudit {
    /// The node's name.
    pub name: String,
    /// This layer's row of B: the places of the later layers whose gradient comes here across no other.
    pub blocks: Vec<usize>,
    /// ‖X*‖, the norm of the loss's gradient at the layer's output Z.
    pub gradient_norm: f64,
    /// The norm of the part of X* that crossed exactly k layers.
    pub term_norms: Vec<f64>,
    /// ‖X*‖ · ‖Z‖. To first order, a change of Z by a share ε changes the loss by at most ε times this.
    pub sensitivity: f64,
    /// What its weight and bias are made of. A shared parameter's gradient is that of all its uses.
    pub parameters: Vec<ParameterAudit>,
    /// Of the weight matrix. Filters count as a matrix with a row for each; a hash grid has none.
    pub largest_singular_value: Option<f64>,
    /// The least of as many singular values as the matrix's shorter side is long.
    pub smallest_singular_value: Option<f64>,
    /// The largest |σ² − 1|, which is the spectral norm of WᵀW − I on the shorter side.
    pub distance_from_orthogonal: Option<f64>,
    /// ‖X* − Z‖ / ‖Z‖ with the output as its own seed; `None` where Z = 0.
    pub f_symmetry_defect: Option<f64>,
    /// The share of units whose rectifier is flat on the whole batch; `None` with no activation to be flat.
    pub dead_share: Option<f64>,
    /// The share of units whose tanh or sigmoid is flat on three quarters of the batch or more.
    pub saturated_share: Option<f64>,
}

/// One parameter in an [`Audit`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ParameterAudit {
    /// The parameter's name.
    pub name: String,
    /// The norm of its gradient.
    pub gradient_norm: f64,
}

/// How far ‖change of the output‖ / ‖change of the input‖ can go.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Amplification {
    /// An upper bound for all inputs and all changes, in exact arithmetic.
    pub bound: Option<f64>,
    /// Why no bound is known, with the operation that prevents one.
    pub obstacle: Option<String>,
    /// The largest gain found for a small change of a row of the batch.
    pub largest_found: Option<f64>,
}

/// The top of the spectrum of the loss's Hessian, over the parameters that get gradients.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Curvature {
    /// λ, approached from below. It is 0 where no eigenvalue is positive.
    pub largest_eigenvalue: f64,
    /// 2 / λ. At a higher rate, plain gradient descent overshoots more with each step. A momentum β raises the limit by
    /// the factor 1 + β, and Adam's rate has other units.
    pub stable_rate: Option<f64>,
    /// The Hessian-vector products that it took, up to 40.
    pub products: usize,
    /// Whether the last three raised λ by less than a thousandth.
    pub is_settled: bool,
}

/// What each input contributes to its row's largest output. Each list has a mean over the rows for each
/// element of a row, in row-major order. For a token, that is the sum over its embedding.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Attributions {
    /// The input times the output's gradient there.
    pub gradient_times_input: Vec<f64>,
    /// The mean of its magnitude.
    pub gradient_times_input_size: Vec<f64>,
    /// The gradient integrated along the line from the baseline: the batch's mean row, or zeros
    /// for a batch of one.
    pub integrated_gradients: Vec<f64>,
    /// The mean of its magnitude.
    pub integrated_gradients_size: Vec<f64>,
    /// The mean change of the output from the baseline, which `integrated_gradients` sum to.
    pub output_change: f64,
    /// By how much the rows' sums miss their changes, as a share of those changes.
    pub gap: f64,
    /// The steps of the integral, which are raised up to 729 until the gap is 1% or less.
    pub steps: usize,
    #[serde(skip)]
    pub(super) examples: Vec<Example>,
}

/// One of the first rows: its input, and the integrated gradient for each element of that.
#[derive(Clone, Debug)]
pub(super) struct Example {
    pub input: Vec<f32>,
    pub integrated: Vec<f64>,
}

/// Something that is wrong with a network's gradient.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What sort of fault it is.
    pub kind: FindingKind,
    /// The layer, node or parameter at which it shows.
    pub layer: String,
    /// The measurement behind it; see [`FindingKind`].
    pub figure: f64,
    /// The fault, in plain words.
    pub message: String,
    /// What to try.
    pub remedy: String,
}

/// The sorts of [`Finding`], each with its figure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FindingKind {
    /// A NaN or an infinity. The figure is the loss.
    NotFinite,
    /// The figure is the layer's ‖X*‖ / ‖G‖.
    VanishingGradient,
    /// The figure is the layer's ‖X*‖ / ‖G‖.
    ExplodingGradient,
    /// The figure is the share of the layer's units that are dead.
    DeadUnits,
    /// The figure is the number of parameters whose gradient is exactly 0.
    NoGradient,
}
