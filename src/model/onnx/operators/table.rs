//! The table of ONNX operators. To add one, write its function and give it a row.
//!
//! An element-wise function needs neither: it is found in [`crate::graph::functions`].

use super::{
    attention, constants, control, einsum, elementwise, indexing, losses, movement, norms, own, pad, picking,
    products, ranking, recurrent, reductions, resize, sampling, sequences, windows,
};
use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::proto::{NodeProto, is_standard};
use crate::model::onnx::value::{Lowered, OnnxValue};

pub(crate) enum Lower {
    /// Gives the first output.
    One(fn(&mut Lowering, &Call) -> Lowered),
    Many(fn(&mut Lowering, &Call) -> Lowered<Vec<OnnxValue>>),
}
use Lower::{Many, One};

const ANY: usize = usize::MAX;
const REDUCE: &[&str] = &["axes", "keepdims", "noop_with_empty_axes"];
const EXTREME: &[&str] = &["axis", "keepdims", "select_last_index"];

/// An operator's name, the most inputs it takes, its attributes, and its function.
type Row = (&'static str, usize, &'static [&'static str], Lower);

/// The standard operators by kind, as `docs/models.md` lists them.
#[rustfmt::skip]
pub(crate) static OPERATORS: &[(&str, &[Row])] = &[
    ("Products", &[
        ("Gemm", 3, &["alpha", "beta", "transA", "transB"], One(products::gemm)),
        ("MatMul", 2, &[], One(products::matmul)),
        ("Einsum", ANY, &["equation"], One(einsum::einsum)),
        ("Conv", 3, windows::CONV, One(windows::conv)),
        ("ConvTranspose", 3, windows::CONV_TRANSPOSE, One(windows::conv)),
    ]),
    ("Attention and recurrence", &[
        ("Attention", 7, attention::ATTRIBUTES, Many(attention::attention)),
        ("RotaryEmbedding", 4, &["interleaved", "num_heads", "rotary_embedding_dim"], One(attention::rotary)),
        ("LSTM", 8, recurrent::ATTRIBUTES, Many(recurrent::recurrent)),
        ("GRU", 6, recurrent::ATTRIBUTES, Many(recurrent::recurrent)),
        ("RNN", 6, recurrent::ATTRIBUTES, Many(recurrent::recurrent)),
        ("CausalConvWithState", 4, &["activation"], Many(windows::causal_conv)),
    ]),
    ("Windows and images", &[
        ("MaxPool", 1, windows::MAX_POOL, One(windows::pool)),
        ("AveragePool", 1, windows::AVERAGE_POOL, One(windows::pool)),
        ("LpPool", 1, windows::LP_POOL, One(windows::pool)),
        ("GlobalMaxPool", 1, &[], One(windows::global_pool)),
        ("GlobalAveragePool", 1, &[], One(windows::global_pool)),
        ("GlobalLpPool", 1, &["p"], One(windows::global_pool)),
        ("Pad", 4, &["mode"], One(pad::pad)),
        ("CenterCropPad", 2, &["axes"], One(pad::centre)),
        ("Resize", 4, resize::ATTRIBUTES, One(resize::resize)),
        ("Upsample", 2, &["mode"], One(resize::resize)),
        ("GridSample", 2, &["align_corners", "mode", "padding_mode"], One(sampling::grid_sample)),
        ("AffineGrid", 2, &["align_corners"], One(sampling::affine_grid)),
        ("DepthToSpace", 1, &["blocksize", "mode"], One(movement::depth_to_space)),
        ("SpaceToDepth", 1, &["blocksize", "mode"], One(movement::space_to_depth)),
    ]),
    ("Normalisation", &[
        ("Softmax", 1, &["axis"], One(norms::softmax)),
        ("LogSoftmax", 1, &["axis"], One(norms::softmax)),
        ("Hardmax", 1, &["axis"], One(norms::softmax)),
        ("LayerNormalization", 3, &["axis", "epsilon", "stash_type"], Many(norms::layer_norm)),
        ("RMSNormalization", 2, &["axis", "epsilon", "stash_type"], One(norms::rms_norm)),
        ("BatchNormalization", 5, &["epsilon", "momentum", "training_mode"], One(norms::batch_norm)),
        ("InstanceNormalization", 3, &["epsilon"], One(norms::group_norm)),
        ("GroupNormalization", 3, &["epsilon", "num_groups", "stash_type"], One(norms::group_norm)),
        ("LpNormalization", 1, &["axis", "p"], One(norms::lp_normalization)),
        ("MeanVarianceNormalization", 1, &["axes"], One(norms::mean_variance)),
        ("LRN", 1, &["alpha", "beta", "bias", "size"], One(norms::local_response)),
    ]),
    ("Reductions", &[
        ("ReduceSum", 2, REDUCE, One(reductions::reduce)),
        ("ReduceMean", 2, REDUCE, One(reductions::reduce)),
        ("ReduceMax", 2, REDUCE, One(reductions::reduce)),
        ("ReduceMin", 2, REDUCE, One(reductions::reduce)),
        ("ReduceProd", 2, REDUCE, One(reductions::reduce)),
        ("ReduceL1", 2, REDUCE, One(reductions::reduce)),
        ("ReduceL2", 2, REDUCE, One(reductions::reduce)),
        ("ReduceSumSquare", 2, REDUCE, One(reductions::reduce)),
        ("ReduceLogSum", 2, REDUCE, One(reductions::reduce)),
        ("ReduceLogSumExp", 2, REDUCE, One(reductions::reduce)),
        ("CumSum", 2, &["exclusive", "reverse"], One(reductions::cumulative)),
        ("CumProd", 2, &["exclusive", "reverse"], One(reductions::cumulative)),
        ("ArgMax", 1, EXTREME, One(ranking::extreme)),
        ("ArgMin", 1, EXTREME, One(ranking::extreme)),
        ("TopK", 2, &["axis", "largest", "sorted"], Many(ranking::top_k)),
    ]),
    ("Losses", &[
        ("NegativeLogLikelihoodLoss", 3, &["ignore_index", "reduction"], Many(losses::loss)),
        ("SoftmaxCrossEntropyLoss", 3, &["ignore_index", "reduction"], Many(losses::loss)),
    ]),
    ("Indices", &[
        ("Gather", 2, &["axis"], One(indexing::gather)),
        ("GatherElements", 2, &["axis"], One(indexing::gather_elements)),
        ("GatherND", 2, &["batch_dims"], One(indexing::gather_nd)),
        ("Scatter", 3, &["axis"], One(indexing::scatter_elements)),
        ("ScatterElements", 3, &["axis", "reduction"], One(indexing::scatter_elements)),
        ("ScatterND", 3, &["reduction"], One(indexing::scatter_nd)),
        ("OneHot", 3, &["axis"], One(indexing::one_hot)),
        ("ReverseSequence", 2, &["batch_axis", "time_axis"], One(indexing::reverse_sequence)),
    ]),
    ("Layout", &[
        ("Identity", 1, &[], One(movement::identity)),
        ("Dropout", 3, &["seed"], Many(movement::dropout)),
        ("Reshape", 2, &["allowzero"], One(movement::reshape)),
        ("Flatten", 1, &["axis"], One(movement::flatten)),
        ("Squeeze", 2, &[], One(movement::squeeze)),
        ("Unsqueeze", 2, &[], One(movement::unsqueeze)),
        ("Transpose", 1, &["perm"], One(movement::transpose)),
        ("Concat", ANY, &["axis"], One(movement::concat)),
        ("Split", 2, &["axis", "num_outputs"], Many(picking::split)),
        ("Slice", 5, &[], One(picking::slice)),
        ("Expand", 2, &[], One(movement::expand)),
        ("Tile", 2, &[], One(movement::tile)),
        ("Trilu", 2, &["upper"], One(constants::trilu)),
    ]),
    ("Element-wise", &[
        ("Gelu", 1, &["approximate"], One(elementwise::gelu)),
        ("Clip", 3, &[], One(elementwise::clip)),
        ("Pow", 2, &[], One(elementwise::pow)),
        ("Div", 2, &[], One(elementwise::div)),
        ("Mod", 2, &["fmod"], One(elementwise::modulo)),
        ("Min", ANY, &[], One(elementwise::variadic)),
        ("Max", ANY, &[], One(elementwise::variadic)),
        ("Sum", ANY, &[], One(elementwise::variadic)),
        ("Mean", ANY, &[], One(elementwise::variadic)),
        ("Cast", 1, &["to", "saturate", "round_mode"], One(elementwise::cast)),
        ("CastLike", 2, &["saturate", "round_mode"], One(elementwise::cast)),
    ]),
    ("Constants and shapes", &[
        ("Constant", 0, constants::FORMS, One(constants::constant)),
        ("ConstantOfShape", 1, &["value"], One(constants::constant_of_shape)),
        ("EyeLike", 1, &["dtype", "k"], One(constants::eye_like)),
        ("Shape", 1, &["start", "end"], One(constants::shape)),
        ("Size", 1, &[], One(constants::size)),
        ("Range", 3, &["stash_type"], One(constants::range)),
    ]),
    ("Control flow and lists", &[
        ("If", 1, &["then_branch", "else_branch"], Many(control::branch)),
        ("Loop", ANY, &["body"], Many(control::repeat)),
        ("Scan", ANY, control::SCAN, Many(control::scan)),
        ("SplitToSequence", 2, &["axis", "keepdims"], One(sequences::split)),
        ("SequenceEmpty", 0, &["dtype"], One(sequences::construct)),
        ("SequenceConstruct", ANY, &[], One(sequences::construct)),
        ("SequenceInsert", 3, &[], One(sequences::insert)),
        ("SequenceAt", 2, &[], One(sequences::at)),
        ("SequenceLength", 1, &[], One(sequences::length)),
        ("ConcatFromSequence", 1, &["axis", "new_axis"], One(sequences::concat)),
    ]),
];

/// skl2onnx uses it.
pub(crate) const ML_DOMAIN: &str = "ai.onnx.ml";

/// The operators of other domains, each with its domain.
pub(crate) static OTHERS: &[(&str, Row)] = &[
    (ML_DOMAIN, ("Scaler", 1, &["offset", "scale"], One(norms::scaler))),
    (own::DOMAIN, ("Detach", 1, &[], One(own::detach))),
    (own::DOMAIN, ("MaxMin", 1, &[], One(own::max_min))),
    (own::DOMAIN, ("HashGrid", 2, own::GRID, One(own::hash_grid))),
    (own::DOMAIN, ("MipGrid", 3, own::GRID, One(own::hash_grid))),
];

/// The domain of the operator with this name. The standard one has the empty name.
pub(crate) fn domain_of(operator: &str) -> &'static str {
    OTHERS.iter().find(|(_, (name, ..))| *name == operator).map_or("", |(domain, _)| domain)
}

pub(super) fn row(node: &NodeProto) -> Option<&'static Row> {
    let standard = OPERATORS.iter().filter(|_| is_standard(&node.domain)).flat_map(|(_, rows)| *rows);
    let others = OTHERS.iter().filter(|(domain, _)| *domain == node.domain).map(|(_, row)| row);
    standard.chain(others).find(|(name, ..)| *name == node.op_type)
}
