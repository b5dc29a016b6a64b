//! Each row's own loss, the norm of its gradient, and its rate of change along a direction.
//!
//! X* has a row for each example. Rows are only summed where a gradient leaves the batch for the parameters, at an
//! *outlet*. So the backward pass stops there, and each parameter's norm is found the cheaper way: from the
//! [factors](super::factors) of its gradient, or from that gradient itself, formed for each row.

use std::collections::BTreeMap;

use super::System;
use super::backward::{Backward, Plain};
use super::factors;
use super::forward::Forward;
use super::ports::Port;
use crate::graph::{Graph, NodeId};
use crate::program::formula::Expr;
use crate::program::{Over, View, Writer, common_dims};

/// To be run with a batch of one row as the divisor of every mean.
pub(crate) struct RowPorts {
    /// For each output: what turns a row's mean over all its labels into the right one.
    pub scales: Vec<Port>,
    /// The loss, the gradient's norm, and with a direction the rate.
    pub results: Vec<Port>,
}

/// The gradient `g` of a node with rows, on its way to the operand of this number, which has none.
pub(super) struct Outlet {
    pub node: NodeId,
    pub number: usize,
    pub g: View,
}

/// The sum of `rule` over one row.
pub(super) fn row_sum(
    w: &mut Writer,
    views: &[&View],
    rule: impl for<'a> FnOnce(&[Expr<'a>]) -> Expr<'a>,
) -> View {
    let axes = Vec::from_iter(0..common_dims(views).len());
    let sum = w.fold(Over::sum(&axes), views, rule);
    w.reshape(&sum, &[])
}

impl RowPorts {
    pub fn write(w: &mut Writer, system: &System) -> Self {
        let System { graph, ports, .. } = system;
        let forward = system.forward(w);
        let tangents = system.directions.first().map(|direction| {
            let moving = direction.load(w, graph, ports, &forward);
            w.tangents(&moving)
        });
        let scales = Vec::from_iter(ports.forms.iter().map(|_| Port::new(w, &[1], true)));
        let (mut losses, mut seeds, mut rates) = (Vec::new(), Vec::new(), Vec::new());
        for (number, (output, &form)) in forward.outputs.iter().zip(&ports.forms).enumerate() {
            let target = ports.load(w, number);
            let scale = ports.criterion.counts_labels(form).then(|| w.load(scales[number].location(), &[]));
            let (terms, seed) = ports.criterion.write(w, form, [output, &target], scale.as_ref());
            losses.push(row_sum(w, &[&terms], |v| v[0]));
            let rate = tangents.as_ref().and_then(|tangents| tangents.of(output));
            rates.extend(rate.map(|rate| row_sum(w, &[&seed, &rate], |v| v[0].select(v[0] * v[1], 0.0))));
            seeds.push(seed);
        }
        let squares = squared_norms(w, system, &forward, seeds);
        let [loss, square, rate] = [losses, squares, rates].map(|terms| {
            let row = w.row_numbers();
            let zero = w.map(&[&row], |v| 0.0 * v[0]);
            terms.iter().fold(zero, |sum, term| w.map(&[&sum, term], |v| v[0] + v[1]))
        });
        // Where the terms of a Gram matrix cancel, rounding can leave a little less than 0.
        let norm = w.map(&[&square], |v| v[0].max(0.0).sqrt());
        let store = |values: View| {
            let port = Port::new(w, &[1], true);
            w.store(&values, port.location());
            port
        };
        Self { scales, results: [loss, norm].into_iter().chain(tangents.map(|_| rate)).map(store).collect() }
    }
}

/// Terms that add up to the square of each row's norm.
fn squared_norms(w: &mut Writer, system: &System, forward: &Forward, seeds: Vec<View>) -> Vec<View> {
    let graph = &*system.graph;
    let all = 0..graph.nodes.len();
    let mut needs = vec![false; all.len()];
    system.wanted.iter().for_each(|wanted| needs[wanted.node] = true);
    for id in all.clone() {
        needs[id] |= graph.differentiable_operands(id).any(|(_, operand)| needs[operand]);
    }
    // Where every node has rows, no rule sums over them.
    let mut apart = graph.clone();
    apart.nodes.iter_mut().for_each(|node| node.batched = true);
    let mut backward = Backward::new(&apart, forward, Plain);
    backward.seed(w, seeds);

    let family = families(graph, &needs);
    let mut outlets = BTreeMap::<NodeId, Vec<Outlet>>::new();
    for node in all.clone().rev().filter(|&id| needs[id] && graph.nodes[id].batched) {
        let Some(g) = backward.take(w, node) else { continue };
        let mut onward = Vec::new();
        for (number, operand) in graph.differentiable_operands(node).filter(|&(_, operand)| needs[operand]) {
            match graph.nodes[operand].batched {
                true => onward.push(number),
                false => {
                    outlets.entry(family[operand]).or_default().push(Outlet { node, number, g: g.clone() })
                }
            }
        }
        backward.send(w, node, &onward, &g);
    }

    let mut members = BTreeMap::<NodeId, Vec<NodeId>>::new();
    all.rev().filter(|&id| needs[id]).for_each(|id| members.entry(family[id]).or_default().push(id));
    let mut squares = Vec::new();
    for (family, outlets) in outlets {
        w.label = graph.nodes[outlets[0].node].name.as_str().into();
        if let Some(terms) = factors::squared_norm(w, graph, forward, &outlets) {
            squares.extend(terms);
            continue;
        }
        outlets.iter().for_each(|Outlet { node, number, g }| backward.send(w, *node, &[*number], g));
        for &id in &members[&family] {
            if !graph.nodes[id].operands.is_empty() {
                backward.pull(w, id, |operand| needs[operand]);
            } else if let Some(gradient) = backward.take(w, id) {
                squares.push(row_sum(w, &[&gradient], |v| v[0] * v[0]));
            }
        }
    }
    squares
}

/// For each node without rows, the first of those that it shares some wanted parameter with, however indirectly.
fn families(graph: &Graph, needs: &[bool]) -> Vec<NodeId> {
    let mut earlier = Vec::from_iter(0..graph.nodes.len());
    let first = |earlier: &[NodeId], mut id: NodeId| {
        while earlier[id] != id {
            id = earlier[id];
        }
        id
    };
    for id in (0..earlier.len()).filter(|&id| !graph.nodes[id].batched) {
        for (_, operand) in graph.differentiable_operands(id).filter(|&(_, operand)| needs[operand]) {
            let [a, b] = [id, operand].map(|id| first(&earlier, id));
            earlier[a.max(b)] = a.min(b);
        }
    }
    (0..earlier.len()).map(|id| first(&earlier, id)).collect()
}
