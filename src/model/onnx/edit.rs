//! Changes to a file's two ends, for transfer learning: the input's shape and the last weight layer.

use std::collections::HashSet;

use super::import::Import;
use super::proto::{Dimension, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfo};
use crate::base::{Array, Error, Result};
use crate::graph::layer::{Layer, LayerKind};
use crate::graph::{Graph, Node, NodeId, Op};

/// The operators through which a file can bring a weight to its layer.
const CARRIERS: [&str; 6] = ["Transpose", "Reshape", "Unsqueeze", "Identity", "Cast", "CastLike"];
const ENDINGS: [&str; 4] = ["Softmax", "LogSoftmax", "Sigmoid", "Identity"];

/// The last weight layer.
pub(crate) struct Head {
    pub name: String,
    /// The weight and any bias: each one's name, its shape, and the axis that counts the outputs.
    pub parameters: Vec<(String, Vec<usize>, usize)>,
    /// Whether its result has the shape of the model's.
    has_output_shape: bool,
    /// Whether a row of the model's output is a plain list.
    output_is_flat: bool,
}

impl Head {
    pub fn of(graph: &Graph) -> Result<Self> {
        let last = (0..graph.nodes.len()).rev().find_map(|id| Some((&graph.nodes[id], graph.layer(id)?)));
        let (node, Layer { kind, input, weight }) =
            last.ok_or_else(|| Error::Model("the model has no weight layer".to_owned()))?;
        let refuse = |why: &str| Error::Model(format!("the last layer, \"{}\", {why}", node.name));
        let weight_axis = match kind {
            LayerKind::Matrix if input == 0 && graph.nodes[weight].shape.len() == 2 => 1,
            LayerKind::Filters { groups: 1, transposed } if input == 0 => usize::from(transposed),
            LayerKind::Matrix | LayerKind::Filters { .. } | LayerKind::Grid | LayerKind::Embedding => {
                return Err(refuse("is neither a linear layer nor a convolution without groups"));
            }
        };
        let unshared_parameter =
            |id| own_parameter(graph, id).ok_or_else(|| refuse("shares or computes its weights"));
        let (weight, order) = unshared_parameter(weight)?;
        let axis = order.ok_or_else(|| refuse("reshapes its weight"))?[weight_axis];
        let mut parameters = vec![(weight.name.clone(), weight.shape.clone(), axis)];
        if let Some(&bias) = node.operands.get(2) {
            let (bias, _) = unshared_parameter(bias)?;
            let axis = bias.shape.iter().rposition(|&len| len == weight.shape[axis]);
            let axis = axis.ok_or_else(|| refuse("has no bias for each output"))?;
            parameters.push((bias.name.clone(), bias.shape.clone(), axis));
        }
        let output = &graph.nodes[graph.output()].shape;
        Ok(Self {
            name: node.name.clone(),
            parameters,
            has_output_shape: node.shape == *output,
            output_is_flat: output.len() == 2,
        })
    }
}

/// The parameter that `id` is a view of, if nothing else uses it. With it comes the parameter's axis
/// for each of the view's, unless a reshape lies between them.
fn own_parameter(graph: &Graph, id: NodeId) -> Option<(&Node, Option<Vec<usize>>)> {
    let node = &graph.nodes[id];
    if graph.nodes.iter().flat_map(|user| &user.operands).filter(|&&operand| operand == id).count() > 1 {
        return None;
    }
    match &node.op {
        Op::Parameter(_) => Some((node, Some((0..node.shape.len()).collect()))),
        Op::Reshape(_) => Some((own_parameter(graph, node.operands[0])?.0, None)),
        Op::Transpose(order) => {
            let (parameter, inner) = own_parameter(graph, node.operands[0])?;
            Some((parameter, inner.map(|inner| order.iter().map(|&axis| inner[axis]).collect())))
        }
        _ => None,
    }
}

/// Gives an initializer new values of any shape, and keeps its element type.
pub(crate) fn replace_initializer(graph: &mut GraphProto, name: &str, values: &Array) -> Result<()> {
    graph.input.retain(|input| input.name != name);
    for tensor in graph.initializer.iter_mut().filter(|tensor| tensor.name == name) {
        tensor.dims = values.shape().iter().map(|&len| len as i64).collect();
        tensor.store(values.values().iter().map(|&value| value.into()))?;
    }
    Ok(())
}

/// Removes what follows the head, so that the output is its logits. Where that changes the shape, as
/// pooling does, only a softmax or a sigmoid at the very end goes.
pub(crate) fn end_in_logits(model: &mut ModelProto, head: &Head) -> Result<()> {
    let import = Import::new(model)?;
    let mut nodes = Vec::from_iter(import.needed_nodes().cloned());
    let output = import.outputs[0].to_owned();
    let count = nodes.len();
    let layer = last_reader(&nodes, head).unwrap_or(nodes.len() - 1);
    if head.has_output_shape {
        nodes.truncate(layer + 1);
    }
    while nodes.len() > layer + 1
        && nodes.pop_if(|node| ENDINGS.iter().any(|ending| node.is(ending))).is_some()
    {}
    let unchanged = nodes.len() == count;
    let Some(last) = nodes.last_mut() else { return Ok(()) };
    // A stored shape would hold the old number of outputs.
    if last.is("Reshape") && head.output_is_flat {
        last.op_type = "Flatten".to_owned();
        last.attribute = Vec::new();
        last.input.truncate(1);
    } else if unchanged {
        return Ok(());
    }
    last.output = vec![output];
    model.graph.get_or_insert_default().node = nodes;
    // The nodes are those with the local functions inlined.
    super::export::import_function_domains(model);
    remove_unneeded(model)
}

/// The number of the last node that reads the head's weight or bias.
fn last_reader(nodes: &[NodeProto], head: &Head) -> Option<usize> {
    let mut carried: HashSet<&str> = head.parameters.iter().map(|(name, ..)| &**name).collect();
    let mut last = None;
    for (number, node) in nodes.iter().enumerate() {
        let carries = CARRIERS.iter().any(|carrier| node.is(carrier));
        if carries && node.given_inputs().take(1).any(|name| carried.contains(name)) {
            carried.extend(node.output.iter().map(String::as_str));
        } else if !carries && node.given_inputs().any(|name| carried.contains(name)) {
            last = Some(number);
        }
    }
    last
}

fn remove_unneeded(model: &mut ModelProto) -> Result<()> {
    let import = Import::new(model)?;
    let nodes: Vec<NodeProto> = import.needed_nodes().cloned().collect();
    let initializers: Vec<TensorProto> = import.needed_initializers().cloned().collect();
    let graph = model.graph.get_or_insert_default();
    let stored: HashSet<&String> = graph.initializer.iter().map(|tensor| &tensor.name).collect();
    graph.input.retain(|input| !stored.contains(&input.name));
    graph.node = nodes;
    graph.initializer = initializers;
    Ok(())
}

/// The names of the pools whose one window covers their whole input.
pub(crate) fn global_pools(graph: &Graph) -> HashSet<&str> {
    let is_global = |node: &&Node| match &node.op {
        Op::MaxPool(windows) | Op::SumPool(windows) => {
            windows.iter().all(|w| w.count == 1 && w.taps == w.len)
        }
        _ => false,
    };
    graph.nodes.iter().filter(is_global).map(|node| &*node.name).collect()
}

/// Declares the shape of a row of an input or an output. The batch axis stays, and with `keep_open` so do
/// the other open lengths.
pub(crate) fn declare_row(info: &mut ValueInfo, row: &[usize], keep_open: bool) {
    let shape = info.r#type.as_mut().and_then(|r#type| r#type.tensor_type.as_mut()?.shape.as_mut());
    if let Some(shape) = shape {
        let old = shape.dim.split_off(shape.dim.len().min(1));
        let open = |axis: usize| old.get(axis).filter(|dim| keep_open && dim.dim_value.is_none()).cloned();
        shape
            .dim
            .extend(row.iter().enumerate().map(|(axis, &len)| open(axis).unwrap_or(Dimension::fixed(len))));
    }
}

/// Applies operators to the graph's first output, each with a constant.
#[cfg(feature = "fit")]
pub(crate) fn append(graph: &mut GraphProto, steps: [(&str, &Array); 2]) -> Result<()> {
    use super::proto::AttributeProto;

    let output = graph.output[0].name.clone();
    let declared = graph.output[0].r#type.as_ref().and_then(|r#type| r#type.tensor_type.as_ref());
    for (op_type, values) in steps {
        let [before, constant] = ["input", "constant"].map(|part| format!("{output}.{op_type}.{part}"));
        let names = graph.node.iter_mut().flat_map(|node| node.input.iter_mut().chain(&mut node.output));
        names.filter(|name| **name == output).for_each(|name| name.clone_from(&before));
        let mut tensor = TensorProto::from_array("", values);
        tensor.data_type = declared.map_or(tensor.data_type, |declared| declared.elem_type);
        tensor.store(values.values().iter().map(|&value| value.into()))?;
        let name = "value".to_owned();
        let t = Some(Box::new(tensor));
        let value = AttributeProto { name, r#type: AttributeProto::TENSOR, t, ..Default::default() };
        let node = |op_type: &str, input, output: &String, attribute| NodeProto {
            op_type: op_type.to_owned(),
            input,
            output: vec![output.clone()],
            attribute,
            ..NodeProto::default()
        };
        graph.node.push(node("Constant", Vec::new(), &constant, vec![value]));
        graph.node.push(node(op_type, vec![before, constant], &output, Vec::new()));
    }
    Ok(())
}
