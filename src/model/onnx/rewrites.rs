//! Signs that an exporter has folded, renamed or merged a module's parameters.

use std::collections::HashSet;

use super::import::Import;
use super::proto::{Entry, NodeProto};
use super::summary::ParameterSummary;
use crate::base::Array;
use crate::base::text::quoted;
use crate::graph::Graph;

/// Whether a name is of the kind that PyTorch's exporters give to tensors they have computed.
pub(crate) fn is_made_up(name: &str) -> bool {
    let numbered = name.rsplit_once('_').filter(|(_, number)| number.parse::<u32>().is_ok());
    let stem = numbered.map_or(name, |(stem, _)| stem);
    name.starts_with("onnx::")
        || name.starts_with('/')
        || matches!(stem, "val" | "t" | "transpose" | "permute" | "expand" | "view" | "split" | "repeat")
}

/// The dynamo exporter may record the rewrite in the node. If it does not, the layer still has the name of batch
/// norm's result, which is an item of a tuple. The older exporter gives the Conv a made-up bias.
pub(crate) fn has_folded_batch_norm(node: &NodeProto) -> bool {
    let recorded = |entry: &Entry| entry.key.ends_with("rule_name") && entry.value.contains("FuseBatchNorm");
    let made_up = |bias: &String| bias.starts_with("onnx::Conv") || bias.ends_with("weight_bias");
    let is_layer = ["Conv", "ConvTranspose", "Gemm"].iter().any(|layer| node.is(layer));
    let is_norms = |name: &String| ["getitem", "batch_norm"].iter().any(|stem| name.starts_with(stem));
    node.metadata_props.iter().any(recorded)
        || node.input.get(2).is_some_and(made_up)
        || is_layer && node.output.iter().any(is_norms)
}

pub(super) fn notices(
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
    let uniform = |values: &Array| {
        values.find(|_| true).is_none_or(|(_, first)| values.find(|value| value != first).is_none())
    };
    let is_uniform = |name: &str| graph.parameters.iter().any(|p| p.name == name && uniform(&p.values));
    let shared =
        parameters.iter().filter(|p| (p.uses > 1 && is_uniform(&p.name)) || copied.contains(&*p.name));
    let shared = shared.map(|p| &*p.name).filter(|name| !name.contains(".lora_"));
    let merged = merged.into_iter().chain(shared).collect();
    [
        ("batch norm seems to have been folded into the weights of", folded),
        ("the exporter seems to have renamed, and perhaps transposed, the weights", renamed),
        ("the exporter seems to have merged equal weights, among them", merged),
    ]
    .into_iter()
    .filter(|(_, names)| !names.is_empty())
    .map(|(sign, names)| {
        format!("{sign} {}; nilgrad.torch.export keeps a module's parameters as they are", quoted(names))
    })
    .collect()
}
