//! The table of ONNX operators. To add one, write its function and give it a row.
//!
//! An element-wise function needs neither: it is found in [`crate::graph::functions`].

mod constants;
mod definitions;
mod elementwise;
mod layers;
mod movement;
pub(crate) mod own;
mod picking;
mod resize;
mod windows;

use super::call::Call;
use super::lowering::Lowering;
use super::proto::{NodeProto, is_standard};
use super::value::{Lowered, OnnxValue, Source, require};
use crate::base::Error;
use crate::graph::function::Function;

enum Lower {
    /// Gives the first output.
    One(fn(&mut Lowering, &Call) -> Lowered),
    Many(fn(&mut Lowering, &Call) -> Lowered<Vec<OnnxValue>>),
}
use Lower::{Many, One};

const ANY: usize = usize::MAX;
const REDUCE: &[&str] = &["axes", "keepdims", "noop_with_empty_axes"];

/// An operator's name, the most inputs it takes, its attributes, and its function.
type Row = (&'static str, usize, &'static [&'static str], Lower);

static OPERATORS: &[Row] = &[
    ("Gemm", 3, &["alpha", "beta", "transA", "transB"], One(layers::gemm)),
    ("MatMul", 2, &[], One(layers::matmul)),
    ("ReduceSum", 2, REDUCE, One(layers::reduce)),
    ("ReduceMean", 2, REDUCE, One(layers::reduce)),
    ("Softmax", 1, &["axis"], One(layers::softmax)),
    ("LogSoftmax", 1, &["axis"], One(layers::softmax)),
    ("LayerNormalization", 3, &["axis", "epsilon", "stash_type"], One(layers::layer_norm)),
    ("RMSNormalization", 2, &["axis", "epsilon", "stash_type"], One(layers::rms_norm)),
    ("BatchNormalization", 5, &["epsilon", "momentum", "training_mode"], One(layers::batch_norm)),
    ("InstanceNormalization", 3, &["epsilon"], One(layers::group_norm)),
    ("GroupNormalization", 3, &["epsilon", "num_groups", "stash_type"], One(layers::group_norm)),
    ("GlobalAveragePool", 1, &[], One(layers::global_mean)),
    ("Conv", 3, windows::CONV, One(windows::conv)),
    ("ConvTranspose", 3, windows::CONV_TRANSPOSE, One(windows::conv)),
    ("MaxPool", 1, windows::MAX_POOL, One(windows::pool)),
    ("AveragePool", 1, windows::AVERAGE_POOL, One(windows::pool)),
    ("Pad", 4, &["mode"], One(resize::pad)),
    ("Resize", 4, resize::ATTRIBUTES, One(resize::resize)),
    ("Identity", 1, &[], One(movement::identity)),
    ("Dropout", 3, &["seed"], One(movement::identity)),
    ("Reshape", 2, &["allowzero"], One(movement::reshape)),
    ("Flatten", 1, &["axis"], One(movement::flatten)),
    ("Squeeze", 2, &[], One(movement::squeeze)),
    ("Unsqueeze", 2, &[], One(movement::unsqueeze)),
    ("Transpose", 1, &["perm"], One(movement::transpose)),
    ("Concat", ANY, &["axis"], One(movement::concat)),
    ("Split", 2, &["axis", "num_outputs"], Many(picking::split)),
    ("SplitToSequence", 2, &["axis", "keepdims"], One(picking::split_to_sequence)),
    ("SequenceAt", 2, &[], One(picking::sequence_at)),
    ("Slice", 5, &[], One(picking::slice)),
    ("Gather", 2, &["axis"], One(picking::gather)),
    ("GatherND", 2, &["batch_dims"], One(picking::gather_nd)),
    ("Expand", 2, &[], One(movement::expand)),
    ("Tile", 2, &[], One(movement::tile)),
    ("Gelu", 1, &["approximate"], One(elementwise::gelu)),
    ("Clip", 3, &[], One(elementwise::clip)),
    ("Pow", 2, &[], One(elementwise::pow)),
    ("Div", 2, &[], One(elementwise::div)),
    ("Min", ANY, &[], One(elementwise::variadic)),
    ("Max", ANY, &[], One(elementwise::variadic)),
    ("Sum", ANY, &[], One(elementwise::variadic)),
    ("Mean", ANY, &[], One(elementwise::variadic)),
    ("IsNaN", 1, &[], One(elementwise::is_nan)),
    ("Cast", 1, &["to", "saturate"], One(elementwise::cast)),
    ("CastLike", 2, &["saturate"], One(elementwise::cast)),
    ("Mod", 2, &["fmod"], One(elementwise::modulo)),
    ("Floor", 1, &[], One(elementwise::round)),
    ("Ceil", 1, &[], One(elementwise::round)),
    ("Constant", 0, constants::FORMS, One(constants::constant)),
    ("ConstantOfShape", 1, &["value"], One(constants::constant_of_shape)),
    ("Shape", 1, &["start", "end"], One(constants::shape)),
    ("Size", 1, &[], One(constants::size)),
    ("Range", 3, &[], One(constants::range)),
    ("Trilu", 2, &["upper"], One(constants::trilu)),
];

/// The operators of [`own::DOMAIN`].
static OWN_OPERATORS: &[Row] = &[
    ("MaxMin", 1, &[], One(own::max_min)),
    ("HashGrid", 2, &["resolutions", "table_size"], One(own::hash_grid)),
];

/// The operators of `ai.onnx.ml`, which skl2onnx uses.
static ML_OPERATORS: &[Row] = &[("Scaler", 1, &["offset", "scale"], One(layers::scaler))];

fn row(node: &NodeProto) -> Option<&'static Row> {
    let table = match &*node.domain {
        own::DOMAIN => OWN_OPERATORS,
        "ai.onnx.ml" => ML_OPERATORS,
        domain if is_standard(domain) => OPERATORS,
        _ => &[],
    };
    table.iter().find(|(name, ..)| *name == node.op_type)
}

pub(crate) fn is_supported(node: &NodeProto) -> bool {
    // That row of the table stands for an attribute of Gelu.
    let function = node.op_type != "GeluTanh" && Function::named(&node.op_type).is_some();
    row(node).is_some() || is_standard(&node.domain) && function
}

/// The values of a node's outputs, or of the first few.
pub(crate) fn lower(lowering: &mut Lowering, call: &Call) -> Lowered<Vec<OnnxValue>> {
    let name = &call.node.op_type;
    let has_sequence = call.inputs.iter().flatten().any(|x| matches!(x.source, Source::Sequence(_)));
    require(!has_sequence || name == "SequenceAt", || format!("{name} cannot take a sequence"))?;
    let check = |inputs: usize, attributes: &[&str]| {
        require(call.inputs.len() <= inputs, || format!("{name} cannot take {} inputs", call.inputs.len()))?;
        call.node.attribute.iter().try_for_each(|given| {
            require(attributes.contains(&&*given.name), || {
                format!("{name} has no attribute \"{}\"", given.name)
            })
        })
    };
    if let Some((_, inputs, attributes, lower)) = row(call.node) {
        check(*inputs, attributes)?;
        return match lower {
            One(lower) => Ok(vec![lower(lowering, call)?]),
            Many(lower) => lower(lowering, call),
        };
    }
    let function = Function::named(name).filter(|_| is_supported(call.node));
    let function = function
        .ok_or_else(|| Error::Unsupported(vec![format!("{name} (node \"{}\")", call.node.label())]))?;
    let attributes: Vec<&str> = function.settings.iter().map(|(name, _)| *name).collect();
    check(function.arity(), &attributes)?;
    let mut settings = [0.0; 2];
    for (setting, (name, default)) in settings.iter_mut().zip(function.settings) {
        *setting = call.float(name, *default)?;
    }
    let operands = call.operands()?;
    if let [a, b] = &operands[..] {
        let types = [a.element_type, b.element_type];
        let alike = types[0] == types[1] || types.iter().all(|kind| kind.is_float());
        require(alike, || format!("its operands have the types {types:?}; one needs a Cast"))?;
    }
    Ok(vec![lowering.elementwise(name, settings, operands)?])
}
