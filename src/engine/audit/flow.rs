//! One pass backwards through the whole graph, on scaled tensors. It is back-substitution if each
//! layer passes on what has just arrived, and one application of B if it passes on the last term.

use super::scaled::Scaled;
use crate::graph::NodeId;
use crate::program::{View, Writer};
use crate::system::System;
use crate::system::backward::Backward;
use crate::system::forward::Forward;

/// What a pass leaves, all normalised.
pub(super) struct Flow {
    /// For each of [`B::layers`](crate::system::b::B::layers).
    pub layers: Vec<Scaled>,
    /// For each of [`System::wanted`]; `None` where no path leads.
    pub parameters: Vec<Option<Scaled>>,
    pub input: Option<Scaled>,
}

impl Flow {
    /// `last_term` has a tensor for each layer. Whatever is not stored afterwards gets pruned.
    pub fn write(
        w: &mut Writer,
        system: &System,
        forward: &Forward,
        seed: &View,
        last_term: Option<&[Scaled]>,
    ) -> Self {
        let graph = &system.graph;
        let need = |node: NodeId| graph.nodes[node].batched || system.sweeps.needs(node, 0);
        let mut backward = Backward::new(graph, forward);
        let mut pending: Vec<Option<Scaled>> = vec![None; graph.nodes.len()];
        pending[graph.output] = Some(Scaled::of(w, seed));
        let mut layers = Vec::new();
        for (id, node) in graph.nodes.iter().enumerate().rev().filter(|(_, node)| !node.operands.is_empty()) {
            let Some(arrived) = pending[id].take() else { continue };
            // The rules are linear in the gradient, so what they send has the exponent of what they got.
            let mut collect = |w: &mut Writer, backward: &mut Backward, exponent: &View| {
                for &operand in &node.operands {
                    let Some(values) = backward.take(w, operand) else { continue };
                    let sent = Scaled { values, exponent: exponent.clone() };
                    pending[operand] = Some(match &pending[operand] {
                        // X* itself can fade along a gated skip path, with no layer to rescale it.
                        Some(sum) if last_term.is_none() => sum.plus(w, 1.0, &sent).normalised(w),
                        Some(sum) => sum.plus(w, 1.0, &sent),
                        None => sent,
                    });
                }
            };
            let Ok(number) = system.b.layers.binary_search(&id) else {
                backward.pending[id] = Some(arrived.values);
                backward.pull(w, id, need);
                collect(w, &mut backward, &arrived.exponent);
                continue;
            };
            let arrived = arrived.normalised(w);
            backward.finish(w, id, &arrived.values, need);
            collect(w, &mut backward, &arrived.exponent);
            let crossing = last_term.map_or(&arrived, |term| &term[number]);
            backward.cross(w, id, &crossing.values);
            collect(w, &mut backward, &crossing.exponent);
            layers.push(arrived);
        }
        layers.reverse();
        let mut leaf = |node: NodeId| pending[node].as_ref().map(|gradient| gradient.normalised(w));
        let parameters = system.wanted.iter().map(|wanted| leaf(wanted.node)).collect();
        Self { layers, parameters, input: leaf(graph.input) }
    }
}
