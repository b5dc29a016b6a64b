//! A description of a model, for people and as JSON.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use serde::Serialize;

use super::import::{Import, Imported};
use super::proto::ModelProto;
use super::rewrites::notices;
use super::tensor::Type;
use crate::graph::{Graph, NodeId, Op};

/// What a model is made of. It prints as a short report, and serialises with `serde`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The version of ONNX's standard operator set.
    pub opset: i64,
    /// The program that wrote the file, with its version.
    pub producer: String,
    /// The input, with the shape of one row. Of several, it is the first of floats that has rows.
    pub input: TensorSummary,
    /// The first output, with the shape of one row.
    pub output: TensorSummary,
    /// All inputs, in the file's order.
    pub inputs: Vec<InputSummary>,
    /// All outputs, each with the shape of one row.
    pub outputs: Vec<TensorSummary>,
    /// The lengths that the file leaves open, with the values that the shapes here have. Until they are set or
    /// come from data, those are the first of a few trials that the model accepts.
    pub lengths: BTreeMap<String, usize>,
    /// Whether the first output lies from 0 to 1, as after a softmax or a sigmoid. Cross-entropy and `bce` then take
    /// the logits before that.
    pub gives_probabilities: bool,
    /// The only batch size that the model takes, if it takes only one.
    pub fixed_batch: Option<usize>,
    /// Why the rows of a batch can't be treated one by one, naming the node.
    pub batch_reason: Option<String>,
    /// How many nodes of each ONNX operator the output needs.
    pub operations: BTreeMap<String, usize>,
    /// The parameters, in the file's order.
    pub parameters: Vec<ParameterSummary>,
    /// The float initializers that are scalars, masks, batch-norm statistics or settings, and the
    /// Constant nodes with more than one float.
    pub constants: Vec<TensorSummary>,
    /// Signs that an exporter has changed the parameters.
    pub notices: Vec<String>,
}

/// A tensor in a [`Summary`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorSummary {
    /// Its name in the file.
    pub name: String,
    /// The length of each axis.
    pub shape: Vec<usize>,
}

/// An input in a [`Summary`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct InputSummary {
    /// Its name in the file.
    pub name: String,
    /// `float`, `integer` or `bool`.
    pub element_type: &'static str,
    /// Its shape as the file declares it, such as `[batch, length, 64]`.
    pub declared_shape: String,
    /// Its shape at the model's present lengths, without an axis of rows. Empty while those are still to come.
    pub shape: Vec<usize>,
    /// Whether its first axis counts the examples. A graph's edges have no such axis.
    pub has_rows: bool,
}

/// A parameter in a [`Summary`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ParameterSummary {
    /// Its name in the file.
    pub name: String,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// How often it meets a value that depends on the input. More than once, it is shared.
    pub uses: usize,
}

impl Summary {
    /// `copies` are the initializers that the file held as Identity nodes.
    pub(crate) fn new(model: &ModelProto, import: &Import, lowered: &Imported, copies: &[String]) -> Self {
        let Imported { graph, constant_uses, obstacle, lengths } = lowered;
        let signature = &import.signature;
        // A model whose lengths are still to come has names, and no graph.
        let row = |name: &str, node: Option<NodeId>| TensorSummary {
            name: name.to_owned(),
            shape: node.iter().flat_map(|&node| graph.nodes[node].shape.iter().skip(1)).copied().collect(),
        };
        let mut outputs =
            Vec::from_iter(graph.outputs.iter().map(|output| row(&output.name, Some(output.node))));
        if outputs.is_empty() {
            outputs.extend(import.outputs.iter().map(|name| row(name, None)));
        }
        let inputs = signature.inputs.iter().enumerate().map(|(number, input)| InputSummary {
            name: input.name.clone(),
            element_type: match input.element_type {
                Type::Bool => "bool",
                other if other.is_float() => "float",
                _ => "integer",
            },
            declared_shape: input.describe(),
            shape: graph
                .inputs
                .get(number)
                .map_or(Vec::new(), |input| graph.nodes[input.node].shape[input.has_rows.into()..].to_vec()),
            has_rows: graph.inputs.get(number).map_or(number == signature.leader, |input| input.has_rows),
        });
        let main = graph.main_input();
        let mut operations = BTreeMap::new();
        for node in import.needed_nodes() {
            *operations.entry(node.op_type.clone()).or_default() += 1;
        }
        let parameters = parameters(graph);
        let names: HashSet<&str> = parameters.iter().map(|parameter| &*parameter.name).collect();
        let copied: HashSet<&str> = constant_uses.iter().map(|used| &*used.initializer).collect();
        let initializers = import
            .needed_initializers()
            .filter(|tensor| !names.contains(&*tensor.name) || copied.contains(&*tensor.name))
            .map(|tensor| (&tensor.name, tensor));
        let nodes = (import.needed_nodes().filter(|node| node.is("Constant")))
            .filter_map(|node| Some((node.output.first()?, node.attribute.first()?.t.as_deref()?)))
            .filter(|(_, tensor)| tensor.dims.iter().any(|&len| len > 1));
        let constants = (initializers.chain(nodes).filter(|(_, tensor)| tensor.is_float()))
            .filter_map(|(name, tensor)| {
                Some(TensorSummary { name: name.clone(), shape: tensor.shape().ok()? })
            })
            .collect();
        let merged = copies.iter().map(String::as_str).filter(|name| names.contains(name)).collect();
        Self {
            opset: import.opset,
            producer: format!("{} {}", model.producer_name, model.producer_version).trim().to_owned(),
            input: row(&signature.inputs[main].name, graph.inputs.get(main).map(|input| input.node)),
            output: outputs[0].clone(),
            inputs: inputs.collect(),
            outputs,
            lengths: lengths.clone(),
            fixed_batch: signature.baked_batch().filter(|_| obstacle.is_some()),
            batch_reason: obstacle.clone(),
            operations,
            gives_probabilities: graph
                .outputs
                .first()
                .is_some_and(|output| graph.holds_probabilities(output.node)),
            notices: notices(import, graph, &parameters, merged, &copied),
            parameters,
            constants,
        }
    }
}

fn parameters(graph: &Graph) -> Vec<ParameterSummary> {
    // A weight that is transposed once and then used three times has three uses.
    let mut uses = vec![0_usize; graph.nodes.len()];
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        let count = if node.varies { 1 } else { uses[id] };
        node.operands.iter().for_each(|&operand| uses[operand] = uses[operand].saturating_add(count));
    }
    (graph.nodes.iter().zip(uses))
        .filter(|(node, _)| matches!(node.op, Op::Parameter(_)) && !node.shape.is_empty())
        .map(|(node, uses)| ParameterSummary { name: node.name.clone(), shape: node.shape.clone(), uses })
        .collect()
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let from = if self.producer.is_empty() { "" } else { ", from " };
        writeln!(f, "ONNX opset {}{from}{}", self.opset, self.producer)?;
        if self.inputs.len() == 1 && self.inputs[0].element_type == "float" && self.lengths.is_empty() {
            writeln!(f, "Input: {}, rows of shape {:?}", self.input.name, self.input.shape)?;
        } else {
            for InputSummary { name, element_type, declared_shape, has_rows, .. } in &self.inputs {
                let shared = if *has_rows { "" } else { ", with no row for each example" };
                writeln!(f, "Input: {name}, {element_type} {declared_shape}{shared}")?;
            }
        }
        for TensorSummary { name, shape } in &self.outputs {
            writeln!(f, "Output: {name}, rows of shape {shape:?}")?;
        }
        if !self.lengths.is_empty() {
            let lengths = Vec::from_iter(self.lengths.iter().map(|(name, len)| format!("{name} = {len}")));
            writeln!(f, "Lengths: any that the data has; here {}", lengths.join(", "))?;
        }
        match (self.fixed_batch, &self.batch_reason) {
            (_, None) => writeln!(f, "Batch: any size")?,
            (None, Some(why)) => writeln!(f, "Batch: planned as a whole for each size, because {why}")?,
            (Some(rows), Some(why)) => writeln!(f, "Batch: fixed at {rows}, because {why}")?,
        }
        let counts: Vec<String> =
            self.operations.iter().map(|(name, count)| format!("{count} {name}")).collect();
        writeln!(f, "Operations: {}", counts.join(", "))?;

        let total: usize = self.parameters.iter().map(|p| p.shape.iter().product::<usize>()).sum();
        write!(f, "Parameters: {}, with {total} values", self.parameters.len())?;
        let names = self.parameters.iter().map(|p| &p.name).chain(self.constants.iter().map(|c| &c.name));
        let width = names.map(|name| name.chars().count()).max().unwrap_or(0).min(60);
        for ParameterSummary { name, shape, uses } in &self.parameters {
            write!(f, "\n  {name:width$}  {shape:?}")?;
            if *uses > 1 {
                write!(f, ", used {uses} times")?;
            }
        }
        if !self.constants.is_empty() {
            write!(f, "\nConstants: {}", self.constants.len())?;
        }
        for TensorSummary { name, shape } in &self.constants {
            write!(f, "\n  {name:width$}  {shape:?}")?;
        }
        self.notices.iter().try_for_each(|notice| write!(f, "\nNote: {notice}"))
    }
}
