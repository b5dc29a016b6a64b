//! A long series as one sweep that is repeated. Its work grows with the square of the depth, but its
//! instructions and its memory only with the depth: they hold one term, and the sums of those so far.

use super::backward::{Backward, Plain};
use super::forward::Forward;
use super::sweeps::Sweeps;
use crate::graph::{Graph, NodeId};
use crate::program::{Cycle, Location, Size, View, Writer};

/// A slot for a node's gradient, which is laid out as the node's value is.
pub(super) struct Kept {
    node: NodeId,
    location: Location,
    dims: Vec<usize>,
    order: Vec<usize>,
}

impl Kept {
    pub fn new(w: &mut Writer, (graph, forward): (&Graph, &Forward), node: NodeId) -> Self {
        let value = &forward.values[node];
        let order = forward.values[node].order();
        let slot = w.program.add_slot(Size { len: value.len(), batched: graph.nodes[node].batched });
        Self { node, location: Location::start(slot), dims: value.transposed(&order).dims, order }
    }

    pub fn load(&self, w: &mut Writer) -> View {
        w.load(self.location, &self.dims).untransposed(&self.order)
    }

    pub fn store(&self, w: &mut Writer, view: &View) {
        w.store(&view.transposed(&self.order), self.location);
    }
}

/// Like [`Backward::solve`], from ∂loss/∂output, for sweeps that are one sweep run `times` times.
pub(super) fn repeat(
    w: &mut Writer,
    network @ (graph, _): (&Graph, &Forward),
    backward: &mut Backward<Plain>,
    sweeps: &Sweeps,
    seeds: Vec<View>,
    times: usize,
) -> Vec<Option<View>> {
    let sweep = &sweeps.list[0];
    let flag = w.program.add_slot(Size::fixed(1));
    let terms = Vec::from_iter(sweep.cross.iter().map(|&layer| Kept::new(w, network, layer)));
    terms.iter().for_each(|term| w.fill(term.location.slot, 0.0));
    w.fill(flag, 1.0);

    // The first turn forms G. Each later one applies B to the term before it.
    let start = w.next_phase();
    let is_first = w.load(Location::start(flag), &[]);
    let seeds =
        Vec::from_iter(seeds.iter().map(|seed| w.map(&[&is_first, seed], |v| v[0].select(v[1], 0.0))));
    backward.seed(w, seeds);
    terms.iter().for_each(|term| backward.term[term.node] = Some(term.load(w)));
    backward.sweep(w, sweep, |node| sweeps.needs(node, 0));
    let mut sums = Vec::new();
    for (id, node) in graph.nodes.iter().enumerate() {
        let is_leaf = !node.varies || node.operands.is_empty();
        let more = if is_leaf { backward.take(w, id) } else { backward.term[id].clone() };
        let Some(more) = more else { continue };
        let kept = Kept::new(w, network, id);
        let before = kept.load(w);
        let sum = w.map(&[&is_first, &before, &more], |v| v[0].select(v[2], v[1] + v[2]));
        kept.store(w, &sum);
        sums.push((kept, is_leaf));
    }

    w.next_phase();
    terms
        .iter()
        .for_each(|term| term.store(w, backward.term[term.node].as_ref().expect("the sweep reached it")));
    w.fill(flag, 0.0);

    let phases = start..w.next_phase();
    w.program.cycles.0.push(Cycle { phases, times, labels: None });
    let mut x_star = vec![None; graph.nodes.len()];
    for (kept, is_leaf) in sums {
        (if is_leaf { &mut backward.pending } else { &mut x_star })[kept.node] = Some(kept.load(w));
    }
    for &layer in &sweep.finish {
        backward.finish(w, sweeps, layer, x_star[layer].as_ref().expect("a finished layer was reached"));
    }
    backward.hand_to_parameters(w, sweeps, (0..graph.nodes.len()).rev());
    x_star
}
