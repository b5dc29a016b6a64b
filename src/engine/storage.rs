//! The encoding that each parameter has on a device.

use crate::base::{Encoding, Result};
use crate::engine::export::may_be_exported;
use crate::engine::options::Options;
use crate::graph::layer::LayerKind;
use crate::graph::{Graph, Op, Parameter};
use crate::program::Location;
use crate::program::banks::{Placement, SharedPlace, pack};

/// For each parameter. One that gets a gradient is in `f32`, and a frozen one stays as it is unless it is quantised.
pub(super) fn encodings(graph: &Graph, options: &Options, is_lent: bool) -> Result<Vec<Encoding>> {
    let wanted = options.wanted(graph)?;
    // An app reads and writes the weights of a small model in its own shaders.
    let is_apps = is_lent && may_be_exported(graph);
    let is_matrix = matrices(graph);
    let encoding = |(number, parameter): (usize, &Parameter)| {
        let stored = parameter.values.encoding();
        let can_take = |quantised: &Encoding| {
            is_matrix[number]
                && stored.blocks().is_none()
                && parameter.values.shape()[1].is_multiple_of(quantised.block_len())
        };
        match options.quantize.filter(can_take) {
            _ if wanted.binary_search(&number).is_ok() => Encoding::F32,
            Some(quantised) => quantised,
            None if is_apps || parameter.values.shape().len() < 2 => Encoding::F32,
            None => stored,
        }
    };
    Ok(graph.parameters.iter().enumerate().map(encoding).collect())
}

/// Where a device would hold the frozen parameters, and those with gradients too if it holds `all`.
pub(super) fn planned(graph: &Graph, options: &Options, all: bool) -> Result<Placement> {
    let encodings = encodings(graph, options, false)?;
    let wanted = options.wanted(graph)?;
    let frozen = (0..encodings.len()).filter(|number| wanted.binary_search(number).is_err()).collect();
    let mut placement = Placement::new();
    for (group, numbers) in [frozen, wanted].into_iter().enumerate().take(1 + usize::from(all)) {
        let tensors =
            numbers.iter().map(|&number| (graph.parameters[number].values.count(), encodings[number]));
        let (banks, places) = pack(tensors);
        for (number, Location { slot, offset }) in numbers.into_iter().zip(places) {
            let (len, encoding) = banks[slot];
            let place = SharedPlace { slot: format!("held weights {group}.{slot}"), len, offset, encoding };
            placement.insert(graph.parameters[number].name.clone(), place);
        }
    }
    Ok(placement)
}

/// For each parameter, whether it is the matrix of a product or an embedding's table, and no part of an adapter.
fn matrices(graph: &Graph) -> Vec<bool> {
    let mut is_matrix = vec![false; graph.parameters.len()];
    let layers = (0..graph.nodes.len()).filter_map(|node| graph.layer(node));
    for layer in layers.filter(|layer| matches!(layer.kind, LayerKind::Matrix | LayerKind::Embedding)) {
        let mut weight = &graph.nodes[layer.weight];
        while let Op::Transpose(_) | Op::Reshape(_) = weight.op {
            weight = &graph.nodes[weight.operands[0]];
        }
        if let Op::Parameter(number) = weight.op {
            is_matrix[number] = weight.shape.len() == 2 && !weight.name.contains(".lora_");
        }
    }
    is_matrix
}
