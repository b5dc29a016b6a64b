//! Lowers a whole ONNX model: one row at a time where it can, else the batch as a whole.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};

use prost::Message;

use super::inline::inline;
use super::lowering::{ConstantUse, Lowering};
use super::operators::own;
use super::proto::{GraphProto, ModelProto, NodeProto, TensorProto, ValueInfo, is_standard};
use super::rows::BatchMode;
use super::tensor::Type;
use super::{operators, order, quoted};
use crate::base::limits::{MAX_BYTES, MAX_ELEMENTS, OPSETS};
use crate::base::{Error, Result};
use crate::graph::Graph;

/// The batch sizes tried at load on a model that mixes rows and names no size. Its shapes may suit only some.
const TRIAL_BATCHES: [usize; 3] = [2, 1, 240];

/// How a model takes its batch.
#[derive(Clone, Debug)]
pub(crate) struct Batching {
    /// Why one graph can't serve every batch size.
    pub obstacle: Option<String>,
    /// The only batch size, where the file fixes it and there is an obstacle.
    pub only: Option<usize>,
}

/// A model that has been checked and put in order.
pub(crate) struct Import<'a> {
    pub opset: i64,
    graph: &'a GraphProto,
    nodes: Vec<Cow<'a, NodeProto>>,
    order: Vec<usize>,
    input: Input<'a>,
    pub output: &'a str,
}

struct Input<'a> {
    name: &'a str,
    element_type: Type,
    batch: Option<usize>,
    row: Vec<usize>,
}

impl<'a> Import<'a> {
    pub fn new(model: &'a ModelProto) -> Result<Self> {
        let graph = model.graph.as_ref().ok_or_else(|| Error::Format("the model has no graph".to_owned()))?;
        let opset = opset(model)?;
        let mut given: HashSet<&str> = graph.initializer.iter().map(|tensor| &*tensor.name).collect();
        let input = the_one("input", graph.input.iter().filter(|input| !given.contains(&*input.name)))?;
        let output = &*the_one("output", graph.output.iter())?.name;
        given.insert(&input.name);
        let nodes = inline(&graph.node, &model.functions)?;
        let order = order::needed(&nodes, &given, output)?;
        require_supported(order.iter().map(|&number| &*nodes[number]))?;
        Ok(Self { opset, graph, nodes, order, input: Input::new(input)?, output })
    }

    /// The nodes that the output needs, in the order in which they run.
    pub fn needed_nodes(&self) -> impl Iterator<Item = &NodeProto> {
        self.order.iter().map(|&number| &*self.nodes[number])
    }

    /// The initializers that those nodes read, in the file's order.
    pub fn needed_initializers(&self) -> impl Iterator<Item = &'a TensorProto> {
        let mut read: HashSet<&str> = self.needed_nodes().flat_map(NodeProto::given_inputs).collect();
        read.insert(self.output);
        self.graph.initializer.iter().filter(move |tensor| read.contains(&*tensor.name))
    }

    pub fn lower(&self, batch: BatchMode) -> Result<(Graph, Vec<ConstantUse>)> {
        let mut lowering = Lowering::new(batch);
        lowering.input(self.input.name, self.input.element_type, &self.input.row)?;
        self.needed_initializers().try_for_each(|tensor| lowering.initializer(tensor))?;
        self.order.iter().try_for_each(|&number| lowering.node(number, &self.nodes[number]))?;
        lowering.finish(self.output)
    }

    /// The graph for one row if there is one, else that for some whole batch.
    pub fn lower_best(&self) -> Result<(Graph, Vec<ConstantUse>, Batching)> {
        let only = self.input.batch;
        let obstacle = match self.lower(only.map_or(BatchMode::Dynamic, BatchMode::Baked)) {
            Ok((graph, uses)) => return Ok((graph, uses, Batching { obstacle: None, only: None })),
            Err(Error::Model(why)) => why,
            Err(other) => return Err(other),
        };
        // A fault of the model fails again here, and is then told with true shapes.
        let [first, others @ ..] = TRIAL_BATCHES;
        let (graph, uses) = self.lower(BatchMode::Whole(only.unwrap_or(first))).or_else(|error| {
            let mut others = others.into_iter().filter(|_| only.is_none());
            others.find_map(|rows| self.lower(BatchMode::Whole(rows)).ok()).ok_or(error)
        })?;
        Ok((graph, uses, Batching { obstacle: Some(obstacle), only }))
    }
}

fn opset(model: &ModelProto) -> Result<i64> {
    if let Some(set) =
        model.opset_import.iter().find(|set| set.domain == own::DOMAIN && set.version != own::VERSION)
    {
        return Err(Error::Model(format!(
            "the model has version {} of nilgrad's own operators, and this nilgrad reads version {}",
            set.version,
            own::VERSION
        )));
    }
    match model.opset_import.iter().find(|set| is_standard(&set.domain)) {
        Some(set) if !OPSETS.contains(&set.version) => Err(Error::Model(format!(
            "the model has opset {}, but nilgrad reads {} to {}; export it again, or use onnx.version_converter",
            set.version,
            OPSETS.start(),
            OPSETS.end()
        ))),
        Some(set) => Ok(set.version),
        None => Err(Error::Model("the model does not use ONNX's standard operator set".to_owned())),
    }
}

fn the_one<'a>(what: &str, all: impl Iterator<Item = &'a ValueInfo>) -> Result<&'a ValueInfo> {
    match all.collect::<Vec<_>>()[..] {
        [one] => Ok(one),
        [] => Err(Error::Model(format!("the model has no {what}"))),
        ref many => Err(Error::Model(format!(
            "the model has {} {what}s ({}), but nilgrad takes exactly one",
            many.len(),
            quoted(many.iter().map(|info| &*info.name))
        ))),
    }
}

fn require_supported<'a>(nodes: impl Iterator<Item = &'a NodeProto>) -> Result<()> {
    let mut missing: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for node in nodes.filter(|node| !operators::is_supported(node)) {
        let domain = if is_standard(&node.domain) { String::new() } else { format!("{}.", node.domain) };
        missing.entry(domain + &node.op_type).or_default().push(node.label());
    }
    let describe = |(name, nodes): (String, Vec<&str>)| {
        format!("{name} ({} {})", if nodes.len() == 1 { "node" } else { "nodes" }, quoted(nodes))
    };
    if missing.is_empty() {
        Ok(())
    } else {
        Err(Error::Unsupported(missing.into_iter().map(describe).collect()))
    }
}

impl<'a> Input<'a> {
    fn new(info: &'a ValueInfo) -> Result<Self> {
        let refuse = |why: &str| Error::Model(format!("the input \"{}\" {why}", info.name));
        let tensor = info.r#type.as_ref().and_then(|r#type| r#type.tensor_type.as_ref());
        let element_type = tensor.and_then(|tensor| Type::numbered(tensor.elem_type.into()));
        let element_type =
            element_type.filter(|kind| kind.is_float()).ok_or_else(|| refuse("is not a tensor of floats"))?;
        let shape = tensor.and_then(|tensor| tensor.shape.as_ref()).ok_or_else(|| refuse("has no shape"))?;
        let mut lens =
            shape.dim.iter().map(|dim| usize::try_from(dim.dim_value?).ok().filter(|&len| len > 0));
        let batch = lens.next().ok_or_else(|| refuse("is a scalar, so it has no batch axis"))?;
        if batch.is_some_and(|rows| rows > MAX_ELEMENTS) {
            return Err(refuse(&format!("has more than the limit of {MAX_ELEMENTS} rows")));
        }
        let fixed = |(len, axis): (Option<usize>, usize)| {
            len.ok_or_else(|| {
                refuse(&format!("has no fixed length on axis {axis}; only the batch, axis 0, can vary"))
            })
        };
        let row = lens.zip(1..).map(fixed).collect::<Result<_>>()?;
        Ok(Self { name: &info.name, element_type, batch, row })
    }
}

/// Makes each Identity of a float initializer an initializer of its own, since exporters store equal
/// weights once. Returns the new initializers' names.
pub(crate) fn separate_copies(graph: &mut GraphProto) -> Result<Vec<String>> {
    let mut copies: HashMap<&str, Vec<&str>> = HashMap::new();
    for node in graph.node.iter().filter(|node| node.is("Identity")) {
        if let ([from], [to]) = (&node.input[..], &node.output[..]) {
            copies.entry(from).or_default().push(to);
        }
    }
    let originals = graph.initializer.len();
    let mut bytes: usize = graph.initializer.iter().map(Message::encoded_len).sum();
    // Copies join the list while it is walked, since they can have copies too.
    let mut sources: Vec<(String, usize)> =
        graph.initializer.iter().enumerate().map(|(number, tensor)| (tensor.name.clone(), number)).collect();
    let mut next = 0;
    while let Some((name, number)) = sources.get(next).cloned() {
        next += 1;
        let tensor = &graph.initializer[number];
        if let Some(names) = copies.remove(&*name).filter(|_| tensor.is_float()) {
            bytes = bytes.saturating_add(tensor.encoded_len().saturating_mul(names.len()));
            sources.extend(names.into_iter().map(|copy| (copy.to_owned(), number)));
        }
    }
    if bytes > MAX_BYTES {
        return Err(Error::Limit(format!("the weights take more than the limit of {MAX_BYTES} bytes")));
    }

    let made = sources.split_off(originals);
    for (name, number) in &made {
        graph.initializer.push(TensorProto { name: name.clone(), ..graph.initializer[*number].clone() });
    }
    let names: HashSet<&String> = made.iter().map(|(name, _)| name).collect();
    graph
        .node
        .retain(|node| !(node.is("Identity") && matches!(&node.output[..], [to] if names.contains(to))));
    Ok(made.into_iter().map(|(name, _)| name).collect())
}
