//! Lowers a whole ONNX model: one row at a time where it can, else the batch as a whole.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::inline::inline;
use super::lowering::{ConstantUse, Lowering};
use super::modes::Forms;
use super::operators::own;
use super::proto::{GraphProto, ModelProto, NodeProto, TensorProto, is_standard};
use super::rows::BatchMode;
use super::signature::{Lengths, Signature};
use super::tidy::tidy;
use super::{mask_numbers, operators, order};
use crate::base::limits::OPSETS;
use crate::base::text::quoted;
use crate::base::{Error, Result};
use crate::graph::adapters::Adapter;
use crate::graph::{Graph, Parameter};

/// The batch sizes tried at load on a model that mixes rows and names no size. Its shapes may suit only some.
const TRIAL_BATCHES: [usize; 3] = [2, 1, 240];
/// Likewise the open lengths: tokens, small images, images of the usual size, and sound.
const TRIAL_LENGTHS: [usize; 6] = [16, 8, 64, 224, 3, 4096];

/// The metadata entry that sets [`Graph::is_for_framework`].
pub(crate) const FOR_FRAMEWORK: &str = "nilgrad.for_framework";

/// A model as a graph, for one set of lengths.
#[derive(Default)]
pub(crate) struct Imported {
    pub graph: Graph,
    pub constant_uses: Vec<ConstantUse>,
    /// Why one graph can't serve every batch size.
    pub obstacle: Option<String>,
    pub lengths: Lengths,
}

/// A model that has been checked and put in order.
pub(crate) struct Import<'a> {
    pub opset: i64,
    graph: &'a GraphProto,
    nodes: Vec<Cow<'a, NodeProto>>,
    order: Vec<usize>,
    pub signature: Signature,
    pub outputs: Vec<&'a str>,
    /// Values to take in place of the file's.
    pub parameters: &'a [Parameter],
    pub forms: Forms,
    pub adapters: Vec<Adapter>,
    defaults: BTreeMap<String, bool>,
    is_for_framework: bool,
}

impl<'a> Import<'a> {
    pub fn new(model: &'a ModelProto) -> Result<Self> {
        Self::keeping(model, &[])
    }

    /// For the outputs of these names; with none, for all.
    pub fn keeping(model: &'a ModelProto, kept: &[String]) -> Result<Self> {
        let graph = model.graph.as_ref().ok_or_else(|| Error::Format("the model has no graph".to_owned()))?;
        let opset = opset(model)?;
        let mut given: HashSet<&str> = graph.initializer.iter().map(|tensor| &*tensor.name).collect();
        let signature = Signature::new(graph.input.iter().filter(|input| !given.contains(&*input.name)))?;
        let mut seen = HashSet::new();
        let is_wanted = |name: &&'a str| {
            (kept.is_empty() || kept.iter().any(|kept_name| kept_name == name)) && seen.insert(*name)
        };
        let outputs = Vec::from_iter(graph.output.iter().map(|output| &*output.name).filter(is_wanted));
        if outputs.is_empty() {
            return Err(Error::Model("the model has no output".to_owned()));
        }
        given.extend(graph.input.iter().map(|input| &*input.name));
        let nodes = inline(&graph.node, &model.functions)?;
        let order = order::needed(&nodes, &given, &outputs)?;
        require_supported(order.iter().map(|&number| &*nodes[number]))?;
        Ok(Self {
            opset,
            graph,
            nodes,
            order,
            signature,
            outputs,
            parameters: &[],
            forms: Forms::Inference,
            adapters: Vec::new(),
            defaults: defaults(model)?,
            is_for_framework: model.metadata_props.iter().any(|entry| entry.key == FOR_FRAMEWORK),
        })
    }

    /// The nodes that the outputs need, in the order in which they run.
    pub fn needed_nodes(&self) -> impl Iterator<Item = &NodeProto> {
        self.order.iter().map(|&number| &*self.nodes[number])
    }

    /// The initializers that those nodes read, in the file's order.
    pub fn needed_initializers(&self) -> impl Iterator<Item = &'a TensorProto> {
        let mut read: HashSet<&str> = self.needed_nodes().flat_map(NodeProto::given_inputs).collect();
        read.extend(&self.outputs);
        self.graph.initializer.iter().filter(move |tensor| read.contains(&*tensor.name))
    }

    fn lower(&self, batch: BatchMode, shapes: &[Vec<usize>], with_rows: &[bool]) -> Result<Imported> {
        let mut lowering = Lowering::new(batch, self.opset);
        lowering.forms = self.forms.clone();
        lowering.is_for_framework = self.is_for_framework;
        lowering.parameters = self.parameters.iter().map(|p| (p.name.clone(), p.values.clone())).collect();
        let stored = self.needed_initializers().filter_map(|tensor| tensor.element_type().ok());
        let mut types = self.signature.inputs.iter().map(|input| input.element_type).chain(stored);
        lowering.stores_halves = types.any(|kind| kind.is_float() && kind.bytes() == 2);
        for ((input, shape), &has_rows) in self.signature.inputs.iter().zip(shapes).zip(with_rows) {
            lowering.input(&input.name, input.element_type, shape, has_rows)?.has_lengths =
                input.has_lengths();
        }
        self.needed_initializers().try_for_each(|tensor| lowering.initializer(tensor))?;
        let nodes = Vec::from_iter(self.order.iter().map(|&number| (number, &*self.nodes[number])));
        // A framework's weights, and those that the file lists, are never plain numbers.
        let is_number =
            |tensor: &&TensorProto| !self.is_for_framework && !self.defaults.contains_key(&tensor.name);
        lowering.mask_numbers =
            mask_numbers::uses(&nodes, &self.outputs, self.graph.initializer.iter().filter(is_number));
        nodes.into_iter().try_for_each(|(number, node)| lowering.node(Some(number), node))?;
        let (mut graph, constant_uses) = lowering.finish(&self.outputs)?;
        if !self.adapters.is_empty() {
            let known = |name: &str| {
                Some(self.parameters.iter().find(|parameter| parameter.name == name)?.values.clone())
            };
            graph = tidy(&graph.adapted(&self.adapters, known)?, &[])?;
        }
        graph.defaults.clone_from(&self.defaults);
        graph.is_for_framework = self.is_for_framework;
        Ok(Imported { graph, constant_uses, obstacle: None, lengths: self.signature.lengths_in(shapes) })
    }

    /// The graph for one row of inputs with these shapes if there is one, else that for the whole batch.
    pub fn lower_for(&self, shapes: &[Vec<usize>]) -> Result<Imported> {
        let baked = self.signature.baked_batch();
        let rows = shapes[self.signature.leader][0];
        let by_row =
            |with_rows| self.lower(baked.map_or(BatchMode::Dynamic, BatchMode::Baked), shapes, with_rows);
        let [most, fewest] = [false, true].map(|strictly| self.signature.with_rows(shapes, strictly));
        let obstacle = match by_row(&most) {
            Err(Error::Model(why)) => why,
            other => return other,
        };
        if let Some(Ok(lowered)) = (fewest != most).then(|| by_row(&fewest)) {
            return Ok(lowered);
        }
        if let Some(only) = baked.filter(|&only| only != rows) {
            return Err(Error::Options(format!(
                "the model takes batches of exactly {only} rows, not {rows}: its file fixes that size, and {obstacle}"
            )));
        }
        // A fault of the model fails again here, and is then told with true shapes.
        Ok(Imported { obstacle: Some(obstacle), ..self.lower(BatchMode::Whole(rows), shapes, &most)? })
    }

    /// The graph for some batch, with the `given` lengths and with others that suit the model.
    pub fn lower_trial(&self, given: &Lengths) -> Result<Imported> {
        let open = Vec::from_iter(self.signature.symbols().filter(|name| !given.contains_key(*name)));
        let batches = self.signature.baked_batch().map_or(TRIAL_BATCHES.to_vec(), |rows| vec![rows]);
        // Exporters give one length a name for each input that has it, so the given ones are tried first.
        let mut lens =
            Vec::from_iter(BTreeSet::from_iter(given.values().copied()).into_iter().chain(TRIAL_LENGTHS));
        lens.truncate(if open.is_empty() { 1 } else { lens.len() });
        let mut trials =
            batches.iter().flat_map(|&rows| lens.iter().map(move |&len| (rows, len))).map(|(rows, len)| {
                let lengths = given.clone().into_iter().chain(open.iter().map(|&name| (name.clone(), len)));
                self.lower_for(&self.signature.shapes(rows, &lengths.collect()))
            });
        match trials.next().expect("there is a trial") {
            Err(first @ Error::Model(_)) => trials.find_map(Result::ok).ok_or(first),
            other => other,
        }
    }
}

/// Reads the metadata entry that says which parameters an exported module trains.
fn defaults(model: &ModelProto) -> Result<BTreeMap<String, bool>> {
    const KEY: &str = "nilgrad.parameters";
    #[derive(serde::Deserialize)]
    struct Listed {
        version: u64,
        requires_grad: BTreeMap<String, bool>,
    }
    let Some(entry) = model.metadata_props.iter().find(|entry| entry.key == KEY) else {
        return Ok(BTreeMap::new());
    };
    match serde_json::from_str(&entry.value) {
        Ok(Listed { version: 1, requires_grad }) => Ok(requires_grad),
        Ok(Listed { version, .. }) => Err(Error::Model(format!(
            "the model's entry {KEY} is version {version}, and this nilgrad reads version 1"
        ))),
        Err(cause) => Err(Error::Model(format!("the model's entry {KEY} is damaged: {cause}"))),
    }
}

fn opset(model: &ModelProto) -> Result<i64> {
    if let Some(set) = model
        .opset_import
        .iter()
        .find(|set| set.domain == own::DOMAIN && !(1..=own::VERSION).contains(&set.version))
    {
        return Err(Error::Model(format!(
            "the model has version {} of nilgrad's own operators, and this nilgrad reads versions 1 to {}",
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

fn require_supported<'a>(nodes: impl Iterator<Item = &'a NodeProto>) -> Result<()> {
    let mut missing: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for node in nodes.filter(|node| !operators::is_supported(node)) {
        let domain = if is_standard(&node.domain) { String::new() } else { format!("{}.", node.domain) };
        missing.entry(domain + &node.op_type).or_default().push(node.label());
    }
    let describe = |(name, nodes): (String, Vec<&str>)| {
        let noun = if nodes.len() == 1 { "node" } else { "nodes" };
        let advice = operators::advice(&name);
        format!("{name} ({noun} {}): {advice}", quoted(nodes))
    };
    if missing.is_empty() {
        Ok(())
    } else {
        Err(Error::Unsupported(missing.into_iter().map(describe).collect()))
    }
}
