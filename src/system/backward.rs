//! The one backward pass. It writes the sweeps as instructions: G, the two factors of B, and the
//! parameters' gradients from X*.

use super::derivatives::derivatives;
use super::forward::Forward;
use super::sweeps::{Sweep, Sweeps};
use crate::graph::{Graph, NodeId};
use crate::program::{View, Writer};

/// The form in which gradients travel.
pub(crate) trait Carrier {
    type Gradient: Clone;

    /// What a rule that is linear in the gradient is applied to.
    fn values(g: &Self::Gradient) -> &View;

    /// The gradient with the rule's result in place of those values.
    fn with_values(g: &Self::Gradient, values: View) -> Self::Gradient;

    fn add(&self, w: &mut Writer, a: &Self::Gradient, b: &Self::Gradient) -> Self::Gradient;

    /// What a layer keeps of the gradient that has arrived there.
    fn arrive(&self, _: &mut Writer, g: Self::Gradient) -> Self::Gradient {
        g
    }
}

/// Gradients as plain tensors.
pub(crate) struct Plain;

impl Carrier for Plain {
    type Gradient = View;

    fn values(g: &View) -> &View {
        g
    }

    fn with_values(_: &View, values: View) -> View {
        values
    }

    fn add(&self, w: &mut Writer, a: &View, b: &View) -> View {
        w.map(&[a, b], |v| v[0] + v[1])
    }
}

pub(crate) struct Backward<'a, C: Carrier> {
    graph: &'a Graph,
    forward: &'a Forward,
    carrier: C,
    /// For each node, the gradient that has arrived and has not been passed on yet. The caller finds
    /// the parameters' and the inputs' gradients here afterwards.
    pub pending: Vec<Option<C::Gradient>>,
    /// For each layer, what last arrived there: its block of the latest term.
    pub term: Vec<Option<C::Gradient>>,
}

impl<'a, C: Carrier> Backward<'a, C> {
    pub fn new(graph: &'a Graph, forward: &'a Forward, carrier: C) -> Self {
        let nothing = vec![None; graph.nodes.len()];
        Self { graph, forward, carrier, pending: nothing.clone(), term: nothing }
    }

    /// Starts from ∂loss/∂output, for each of the graph's outputs in turn.
    pub fn seed(&mut self, w: &mut Writer, seeds: impl IntoIterator<Item = C::Gradient>) {
        for (output, seed) in self.graph.outputs.iter().zip(seeds) {
            accumulate(w, &self.carrier, &mut self.pending[output.node], seed);
        }
    }

    /// Runs the sweeps, and returns each layer's X*.
    pub fn solve(&mut self, w: &mut Writer, sweeps: &Sweeps) -> Vec<Option<C::Gradient>> {
        let mut x_star = vec![None; self.graph.nodes.len()];
        for (k, sweep) in sweeps.list.iter().enumerate() {
            self.sweep(w, sweep, |node| sweeps.needs(node, k));
            for &layer in &sweep.reach {
                let term = self.term[layer].clone().expect("the sweep reached this layer");
                accumulate(w, &self.carrier, &mut x_star[layer], term);
            }
            for &layer in &sweep.finish {
                self.finish(w, sweeps, layer, x_star[layer].as_ref().expect("a finished layer was reached"));
            }
        }
        self.hand_to_parameters(w, sweeps, (0..self.graph.nodes.len()).rev());
        x_star
    }

    /// Applies B to the last term, for the nodes that `need` it.
    pub fn sweep(&mut self, w: &mut Writer, sweep: &Sweep, need: impl Fn(NodeId) -> bool) {
        for &layer in &sweep.cross {
            let term = self.term[layer].take().expect("the last sweep reached this layer");
            self.cross(w, layer, &term);
        }
        for &node in &sweep.pull {
            self.pull(w, node, &need);
        }
        for &layer in &sweep.reach {
            let arrived = self.take(w, layer).expect("the schedule leads here");
            self.term[layer] = Some(self.carrier.arrive(w, arrived));
        }
    }

    /// Forms the gradients of a layer's weight and bias.
    pub fn finish(&mut self, w: &mut Writer, sweeps: &Sweeps, layer: NodeId, x_star: &C::Gradient) {
        let graph = self.graph;
        for (number, operand) in graph.differentiable_operands(layer) {
            if graph.crossing(layer) != Some(number) && sweeps.needs(operand, 0) {
                self.send(w, layer, &[number], x_star);
            }
        }
    }

    /// What is computed from parameters alone, such as a transposed weight, hands its gradient to them. The
    /// `nodes` come last first.
    pub fn hand_to_parameters(
        &mut self,
        w: &mut Writer,
        sweeps: &Sweeps,
        nodes: impl Iterator<Item = NodeId>,
    ) {
        let graph = self.graph;
        for (id, node) in nodes.map(|id| (id, &graph.nodes[id])) {
            if !node.varies && !node.operands.is_empty() && !graph.parts.contains_key(&id) {
                self.pull(w, id, |operand| sweeps.needs(operand, 0));
            }
        }
    }

    /// Takes what is pending at `node`.
    pub fn take(&mut self, w: &mut Writer, node: NodeId) -> Option<C::Gradient> {
        w.label = self.graph.nodes[node].name.as_str().into();
        let g = self.pending[node].take()?;
        Some(C::with_values(&g, w.unguarded(C::values(&g))))
    }

    /// Applies one layer's Wᵀ.
    pub fn cross(&mut self, w: &mut Writer, layer: NodeId, g: &C::Gradient) {
        self.send(w, layer, &[self.graph.crossing(layer).expect("only layers are crossed")], g);
    }

    /// Passes what is pending at a weight-free node to those of its operands that `need` it.
    pub fn pull(&mut self, w: &mut Writer, node: NodeId, need: impl Fn(NodeId) -> bool) {
        let Some(g) = self.take(w, node) else { return };
        let needing = self.graph.differentiable_operands(node).filter(|&(_, operand)| need(operand));
        self.send(w, node, &Vec::from_iter(needing.map(|(number, _)| number)), &g);
    }

    /// Passes a node's `g` to its operands with these numbers.
    pub fn send(&mut self, w: &mut Writer, node: NodeId, numbers: &[usize], g: &C::Gradient) {
        w.label = self.graph.nodes[node].name.as_str().into();
        let gradients = derivatives(w, self.graph, self.forward, node, numbers, C::values(g));
        for (&number, values) in numbers.iter().zip(gradients) {
            let pending = &mut self.pending[self.graph.nodes[node].operands[number]];
            accumulate(w, &self.carrier, pending, C::with_values(g, values));
        }
    }
}

fn accumulate<C: Carrier>(w: &mut Writer, carrier: &C, sum: &mut Option<C::Gradient>, more: C::Gradient) {
    *sum = Some(match sum.take() {
        Some(sum) => carrier.add(w, &sum, &more),
        None => more,
    });
}
