//! A description of a model, for people and as JSON.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use serde::Serialize;

use super::import::{Batching, Import};
use super::lowering::ConstantUse;
use super::proto::{Entry, ModelProto, NodeProto};
use super::quoted;
use crate::graph::{Graph, Op};

/// What a model is made of. It prints as a short report, and serialises with `serde`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The version of ONNX's standard operator set.
    pub opset: i64,
    /// The program that wrote the file, with its version.
    pub producer: String,
    /// The input, with the shape of one row.
    pub input: TensorSummary,
    /// The output, with the shape of one row.
    pub output: TensorSummary,
    /// Whether the output comes from a softmax or a sigmoid. Cross-entropy and `bce` take logits instead.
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
    pub(crate) fn new(
        model: &ModelProto,
        import: &Import,
        graph: &Graph,
        constant_uses: &[ConstantUse],
        batching: &Batching,
        copies: &[String],
    ) -> Self {
        let row = |name: &str, node: usize| TensorSummary {
            name: name.to_owned(),
            shape: graph.nodes[node].shape.iter().skip(1).copied().collect(),
        };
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
            input: row(&graph.nodes[graph.input].name, graph.input),
            output: row(import.output, graph.output),
            fixed_batch: batching.only,
            batch_reason: batching.obstacle.clone(),
            operations,
            gives_probabilities: gives_probabilities(graph),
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
        let count = if node.batched { 1 } else { uses[id] };
        node.operands.iter().for_each(|&operand| uses[operand] = uses[operand].saturating_add(count));
    }
    (graph.nodes.iter().zip(uses))
        .filter(|(node, _)| matches!(node.op, Op::Parameter(_)) && !node.shape.is_empty())
        .map(|(node, uses)| ParameterSummary { name: node.name.clone(), shape: node.shape.clone(), uses })
        .collect()
}

/// Whether a name is of the kind that PyTorch's exporters give to tensors they have computed.
fn is_made_up(name: &str) -> bool {
    let numbered = name.rsplit_once('_').filter(|(_, number)| number.parse::<u32>().is_ok());
    let stem = numbered.map_or(name, |(stem, _)| stem);
    name.starts_with("onnx::")
        || name.starts_with('/')
        || matches!(stem, "val" | "t" | "transpose" | "permute" | "expand" | "view" | "split" | "repeat")
}

/// The dynamo exporter records the rewrite in the node. The older one gives the Conv a made-up bias.
fn has_folded_batch_norm(node: &NodeProto) -> bool {
    let recorded = |entry: &Entry| entry.key.ends_with("rule_name") && entry.value.contains("FuseBatchNorm");
    let made_up = |bias: &String| bias.starts_with("onnx::Conv") || bias.ends_with("weight_bias");
    node.metadata_props.iter().any(recorded) || node.input.get(2).is_some_and(made_up)
}

fn notices(
    import: &Import,
    graph: &Graph,
    parameters: &[ParameterSummary],
    merged: Vec<&str>,
    copied: &HashSet<&str>,
) -> Vec<String> {
    let folded: Vec<&str> =
        import.needed_nodes().filter(|node| has_folded_batch_norm(node)).map(NodeProto::label).collect();
    let renamed: Vec<&str> = parameters.iter().map(|p| &*p.name).filter(|name| is_made_up(name)).collect();
    // Fresh norms are all ones and all zeros, so one of those with several uses was hardly tied on purpose.
    let uniform = |values: &[f32]| values.iter().all(|&value| value == values[0]);
    let arrays = graph.parameters.iter().map(|p| &p.values).filter(|array| !array.shape().is_empty());
    let shared = (parameters.iter().zip(arrays))
        .filter(|(p, array)| (p.uses > 1 && uniform(array.values())) || copied.contains(&*p.name))
        .map(|(p, _)| &*p.name);
    let merged = merged.into_iter().chain(shared).collect();
    [
        ("batch norm seems to have been folded into the weights of", folded),
        ("the exporter seems to have renamed, and perhaps transposed, the weights", renamed),
        ("the exporter seems to have merged equal weights, among them", merged),
    ]
    .into_iter()
    .filter(|(_, names)| !names.is_empty())
    .map(|(sign, names)| {
        format!("{sign} {}; scripts/export_torch.py keeps a module's parameters as they are", quoted(names))
    })
    .collect()
}

fn gives_probabilities(graph: &Graph) -> bool {
    let mut node = &graph.nodes[graph.output];
    while matches!(node.op, Op::Reshape(_) | Op::Transpose(_)) {
        node = &graph.nodes[node.operands[0]];
    }
    matches!(node.op, Op::Softmax(_))
        || matches!(node.op, Op::Elementwise(function, _) if function.name == "Sigmoid")
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let from = if self.producer.is_empty() { "" } else { ", from " };
        writeln!(f, "ONNX opset {}{from}{}", self.opset, self.producer)?;
        for (what, TensorSummary { name, shape }) in [("Input", &self.input), ("Output", &self.output)] {
            writeln!(f, "{what}: {name}, rows of shape {shape:?}")?;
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
