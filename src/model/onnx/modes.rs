//! Changes to a file for dropout's and batch norm's two modes.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap, HashSet};

use super::export::import_function_domains;
use super::inline::inline;
use super::proto::{ModelProto, NodeProto, TensorProto};
use super::weights::stored_tensors;
use crate::base::{Error, Result};

/// The inputs of a batch norm that are statistics, with PyTorch's names for them.
const STATISTICS: [(usize, &str); 2] = [(3, "running_mean"), (4, "running_var")];

/// The forms in which dropout and batch norm are lowered.
#[derive(Clone, Debug, Default)]
pub(crate) enum Forms {
    #[default]
    Inference,
    /// Those that can run in either mode. The batch norms whose outputs have these names keep their statistics.
    Training { held_norms: BTreeSet<String> },
}

impl Forms {
    /// Whether a dropout or a batch norm takes its form for training.
    pub fn trains(&self, node: &NodeProto) -> bool {
        matches!(self, Self::Training { held_norms } if !is_among(node, held_norms))
    }
}

fn is_among(node: &NodeProto, outputs: &BTreeSet<String>) -> bool {
    node.output.first().is_some_and(|name| outputs.contains(name))
}

fn is_norm(node: &NodeProto) -> bool {
    node.is("BatchNormalization") && node.input.len() == 5
}

/// The name that each statistic has in the file, and the one that it has in a `state_dict`.
pub(crate) fn statistic_names(model: &ModelProto) -> Vec<(String, String)> {
    let nodes = model.graph.iter().flat_map(|graph| &graph.node).filter(|node| is_norm(node));
    let names = |node: &NodeProto| {
        STATISTICS.map(|(input, suffix)| {
            let name = &node.input[input];
            let layer = node.input[1].strip_suffix(".weight");
            (name.clone(), layer.map_or(name.clone(), |layer| format!("{layer}.{suffix}")))
        })
    };
    nodes.flat_map(names).collect()
}

/// Brings the batch norms out of the model's functions, so that each use is a node of the graph.
pub(crate) fn inline_norms(model: &mut ModelProto) -> Result<()> {
    if model.functions.iter().flat_map(|function| &function.node).any(is_norm) {
        let graph = model.graph.get_or_insert_default();
        graph.node = inline(&graph.node, &model.functions)?.into_iter().map(Cow::into_owned).collect();
        import_function_domains(model);
    }
    Ok(())
}

/// The outputs of the batch norms whose parameters are all frozen. One with no parameters follows the layer before it,
/// or else the first. `is_trained` answers for the names of parameters alone.
pub(crate) fn frozen_norms(
    model: &ModelProto,
    is_trained: impl Fn(&str) -> Option<bool>,
) -> BTreeSet<String> {
    let nodes = || model.graph.iter().flat_map(|graph| &graph.node);
    let learns = |node: &NodeProto| {
        let inputs = node.given_inputs().take(if is_norm(node) { 3 } else { usize::MAX });
        inputs.filter_map(&is_trained).reduce(|a, b| a || b)
    };
    let mut layer_learns = nodes().find_map(learns).unwrap_or(true);
    let mut frozen = BTreeSet::new();
    for node in nodes() {
        layer_learns = learns(node).unwrap_or(layer_learns);
        if is_norm(node) && !layer_learns {
            frozen.extend(node.output.first().cloned());
        }
    }
    frozen
}

/// Gives each batch norm but the `held` ones statistics that nothing else reads, since exporters store equal tensors
/// once. Nodes that have all four tensors in common are one layer.
pub(crate) fn separate_statistics(model: &mut ModelProto, held: &BTreeSet<String>) -> Result<()> {
    inline_norms(model)?;
    let is_norm = |node: &NodeProto| is_norm(node) && !is_among(node, held);
    let graph = model.graph.get_or_insert_default();
    let stored: HashMap<String, TensorProto> =
        stored_tensors(graph).into_iter().map(|(name, tensor)| (name, tensor.clone())).collect();
    let mut taken = HashSet::new();
    for node in &graph.node {
        taken.extend(node.given_inputs().take(if is_norm(node) { 3 } else { usize::MAX }).map(str::to_owned));
    }
    let mut layers: HashMap<Vec<String>, Vec<String>> = HashMap::new();
    for node in graph.node.iter_mut().filter(|node| is_norm(node)) {
        if let Some(inputs) = layers.get(&node.input[1..]) {
            node.input[1..].clone_from_slice(inputs);
            continue;
        }
        let before = node.input[1..].to_vec();
        for (input, suffix) in STATISTICS {
            let name = node.input[input].clone();
            let tensor = stored.get(&name).ok_or_else(|| {
                let node = node.label();
                Error::Model(format!(
                    "node \"{node}\": its statistic \"{name}\" is computed, so training cannot update it; use the mode eval"
                ))
            })?;
            if !taken.insert(name) {
                let mut name =
                    format!("{}.{suffix}", node.input[1].strip_suffix(".weight").unwrap_or(&node.input[1]));
                while stored.contains_key(&name) || !taken.insert(name.clone()) {
                    name.push('_');
                }
                graph.initializer.push(TensorProto { name: name.clone(), ..tensor.clone() });
                node.input[input] = name;
            }
        }
        layers.insert(before, node.input[1..].to_vec());
    }
    Ok(())
}

/// Whether another runtime may run the node as in training.
fn trains(node: &NodeProto) -> bool {
    let is_set = |name: &str| node.attribute.iter().any(|given| given.name == name && given.i() != 0);
    is_norm(node) && (is_set("training_mode") || node.output.len() > 1)
        || node.is("Dropout") && node.input.len() > 2
}

/// Makes every runtime run the file as in `eval()` mode. The ratios and the momenta stay.
pub(crate) fn mark_for_inference(model: &mut ModelProto) {
    let bodies = model.functions.iter_mut().flat_map(|function| &mut function.node);
    for node in
        model.graph.iter_mut().flat_map(|graph| &mut graph.node).chain(bodies).filter(|node| trains(node))
    {
        node.attribute.retain(|given| given.name != "training_mode");
        if is_norm(node) { node.output.truncate(1) } else { node.input.truncate(2) }
    }
}
