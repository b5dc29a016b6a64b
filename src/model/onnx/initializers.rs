//! Rewrites a file's graph so that each weight is one of its own initializers.

use std::collections::{HashMap, HashSet};

use prost::Message;

use super::proto::{GraphProto, NodeProto, TensorProto};
use crate::base::limits::MAX_BYTES;
use crate::base::{Error, Result};

/// Moves the weights that subgraphs store to the model's own graph, where they are parameters.
pub(crate) fn hoist_weights(graph: &mut GraphProto) {
    let mut nodes: Vec<&mut NodeProto> = graph.node.iter_mut().collect();
    while let Some(node) = nodes.pop() {
        for body in node.attribute.iter_mut().filter_map(|attribute| attribute.g.as_deref_mut()) {
            let is_weight = |tensor: &mut TensorProto| tensor.is_float() && !tensor.dims.is_empty();
            graph.initializer.extend(body.initializer.extract_if(.., is_weight));
            nodes.extend(&mut body.node);
        }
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
    let mut bytes = 0_usize;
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
    let limit = graph.initializer.iter().map(Message::encoded_len).fold(MAX_BYTES, usize::saturating_add);
    if bytes > limit {
        return Err(Error::Limit(format!("the copies of weights take more than the limit of {limit} bytes")));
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
