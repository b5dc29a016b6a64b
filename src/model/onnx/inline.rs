//! Replaces calls of a model's local functions by their bodies.

use std::borrow::Cow;
use std::collections::HashMap;

use prost::Message;

use super::proto::{AttributeProto, FunctionProto, NodeProto};
use crate::base::limits::{MAX_CALL_DEPTH, MAX_EXPANSION_BYTES, MAX_NODES};
use crate::base::{Error, Result};

/// A function's domain, name and overload.
type Name<'a> = (&'a str, &'a str, &'a str);

fn callee(node: &NodeProto) -> Name<'_> {
    (&node.domain, &node.op_type, &node.overload)
}

/// `nodes` in their order, with no call of one of `functions` left.
pub(crate) fn inline<'a>(
    nodes: &'a [NodeProto],
    functions: &[FunctionProto],
) -> Result<Vec<Cow<'a, NodeProto>>> {
    let functions: HashMap<Name, _> = functions
        .iter()
        // Our own functions are there for other runtimes. Here each is one operation.
        .filter(|function| function.domain != super::operators::own::DOMAIN)
        .map(|function| ((&*function.domain, &*function.name, &*function.overload), function))
        .collect();
    if measure(nodes, &functions, 0, &mut HashMap::new())?.0 > MAX_NODES {
        return Err(Error::Limit(format!("the model has more than the limit of {MAX_NODES} nodes")));
    }
    Inliner { functions, calls: 0, budget: Budget(MAX_EXPANSION_BYTES) }.expand(nodes, 0)
}

struct Inliner<'f> {
    functions: HashMap<Name<'f>, &'f FunctionProto>,
    calls: usize,
    budget: Budget,
}

impl Inliner<'_> {
    /// `depth` counts the subgraphs around the nodes.
    fn expand<'a>(&mut self, nodes: &'a [NodeProto], depth: usize) -> Result<Vec<Cow<'a, NodeProto>>> {
        if depth > MAX_CALL_DEPTH {
            return Err(Error::Limit(format!("the model's subgraphs lie more than {MAX_CALL_DEPTH} deep")));
        }
        let mut pending = Vec::from_iter(nodes.iter().rev().map(Cow::Borrowed));
        let mut inlined = Vec::new();
        while let Some(mut node) = pending.pop() {
            self.calls += 1;
            if let Some(&function) = self.functions.get(&callee(&node)) {
                let body = instantiate(function, &node, self.calls, &mut self.budget)?;
                pending.extend(body.into_iter().rev().map(Cow::Owned));
                continue;
            }
            if !self.functions.is_empty() && node.attribute.iter().any(|attribute| attribute.g.is_some()) {
                for graph in node.to_mut().attribute.iter_mut().filter_map(|attribute| attribute.g.as_mut()) {
                    graph.node =
                        self.expand(&graph.node, depth + 1)?.into_iter().map(Cow::into_owned).collect();
                }
            }
            inlined.push(node);
        }
        Ok(inlined)
    }
}

/// How many nodes inlining would meet, calls included, and how deep the calls go. It makes none of them.
fn measure<'a>(
    nodes: &'a [NodeProto],
    functions: &HashMap<Name<'a>, &'a FunctionProto>,
    depth: usize,
    known: &mut HashMap<Name<'a>, (usize, usize)>,
) -> Result<(usize, usize)> {
    let mut count = nodes.len();
    let mut deepest = 0;
    for name in nodes.iter().map(callee) {
        let Some(function) = functions.get(&name) else { continue };
        if depth + known.get(&name).map_or(0, |inner| inner.1) >= MAX_CALL_DEPTH {
            return Err(Error::Limit(format!(
                "function \"{}\" calls itself, or its calls go more than {MAX_CALL_DEPTH} deep",
                function.name
            )));
        }
        let inner = match known.get(&name) {
            Some(&inner) => inner,
            None => measure(&function.node, functions, depth + 1, known)?,
        };
        known.insert(name, inner);
        count = count.saturating_add(inner.0);
        deepest = deepest.max(inner.1 + 1);
    }
    Ok((count, deepest))
}

/// The bytes that inlining may still make. Nested calls multiply, so a small file can ask for any amount.
struct Budget(usize);

impl Budget {
    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.0 = self.0.checked_sub(bytes).ok_or_else(|| {
            Error::Limit(format!(
                "the model's functions expand beyond the limit of {MAX_EXPANSION_BYTES} bytes"
            ))
        })?;
        Ok(())
    }
}

/// The body of `function` for one `call`, whose `number` keeps its inner names apart from others.
fn instantiate(
    function: &FunctionProto,
    call: &NodeProto,
    number: usize,
    budget: &mut Budget,
) -> Result<Vec<NodeProto>> {
    budget.spend(function.encoded_len())?;
    let mut names: HashMap<&str, &str> = function.input.iter().map(|formal| (&**formal, "")).collect();
    let outputs = function.output.iter().zip(&call.output).filter(|(_, actual)| !actual.is_empty());
    names.extend(function.input.iter().zip(&call.input).chain(outputs).map(|(a, b)| (&**a, &**b)));
    names.insert("", "");
    // The call's attributes come last, so that they replace the defaults.
    let attributes: HashMap<&str, &AttributeProto> =
        function.attribute_proto.iter().chain(&call.attribute).map(|given| (&*given.name, given)).collect();

    let rename = |name: &mut String| {
        *name = names
            .get(&**name)
            .map_or_else(|| format!("call#{number}/{name}"), |&outer_name| outer_name.to_owned());
        name.len()
    };
    let mut body = function.node.clone();
    let mut open: Vec<&mut NodeProto> = body.iter_mut().collect();
    while let Some(node) = open.pop() {
        node.name = format!("{}/{}", call.label(), node.label());
        budget.spend(node.name.len())?;
        node.input.iter_mut().chain(&mut node.output).try_for_each(|name| budget.spend(rename(name)))?;
        for attribute in std::mem::take(&mut node.attribute) {
            if attribute.ref_attr_name.is_empty() {
                node.attribute.push(attribute);
            } else if let Some(&given) = attributes.get(&*attribute.ref_attr_name) {
                budget.spend(given.encoded_len())?;
                node.attribute.push(AttributeProto { name: attribute.name, ..given.clone() });
            }
        }
        for graph in node.attribute.iter_mut().filter_map(|attribute| attribute.g.as_deref_mut()) {
            let ends = graph.input.iter_mut().chain(&mut graph.output).map(|end| &mut end.name);
            let stored = graph.initializer.iter_mut().map(|tensor| &mut tensor.name);
            ends.chain(stored).try_for_each(|name| budget.spend(rename(name)))?;
            open.extend(&mut graph.node);
        }
    }
    Ok(body)
}
