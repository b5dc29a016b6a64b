//! The system's own backward pass, on tensors that carry an exponent.

use super::scaled::Scaled;
use crate::graph::NodeId;
use crate::program::{View, Writer};
use crate::system::System;
use crate::system::backward::{Backward, Carrier};
use crate::system::forward::Forward;
use crate::system::sweeps::{Schedule, Sweeps};

struct Rescaling {
    /// X* can fade along a gated skip path, with no layer to rescale it. One term cannot.
    after_sums: bool,
}

impl Carrier for Rescaling {
    type Gradient = Scaled;

    fn values(g: &Scaled) -> &View {
        &g.values
    }

    fn with_values(g: &Scaled, values: View) -> Scaled {
        Scaled { values, exponent: g.exponent.clone() }
    }

    fn add(&self, w: &mut Writer, a: &Scaled, b: &Scaled) -> Scaled {
        let sum = a.plus(w, 1.0, b);
        if self.after_sums { sum.normalised(w) } else { sum }
    }

    fn arrive(&self, w: &mut Writer, g: Scaled) -> Scaled {
        g.normalised(w)
    }
}

/// What a pass leaves, all normalised.
pub(super) struct Flow {
    /// For each of [`B::layers`](crate::system::b::B::layers).
    pub layers: Vec<Scaled>,
    /// For each of [`System::wanted`]; `None` where no path leads.
    pub parameters: Vec<Option<Scaled>>,
    /// For each input of floats.
    pub inputs: Vec<Option<Scaled>>,
}

impl Flow {
    /// Solves the system by back-substitution or, given `last_term` with a tensor for each layer,
    /// applies B to that once. Whatever is not stored afterwards gets pruned.
    pub fn write(
        w: &mut Writer,
        system: &System,
        forward: &Forward,
        seeds: &[View],
        last_term: Option<&[Scaled]>,
    ) -> Self {
        let (graph, layers) = (&system.graph, &system.b.layers);
        let parameters = system.wanted.iter().map(|wanted| wanted.node);
        let measured: Vec<NodeId> =
            parameters.chain(graph.float_inputs()).chain(layers.iter().copied()).collect();
        let mut sweeps = Sweeps::new(graph, &system.b, &measured, Schedule::Substitution, None);
        let mut backward = Backward::new(graph, forward, Rescaling { after_sums: last_term.is_none() });
        let seeds = Vec::from_iter(seeds.iter().map(|seed| Scaled::of(w, seed)));
        backward.seed(w, seeds);
        if let Some(term) = last_term {
            sweeps = sweeps.at_once();
            layers.iter().zip(term).for_each(|(&layer, block)| backward.term[layer] = Some(block.clone()));
        }
        let mut arrived = backward.solve(w, &sweeps);
        let layers =
            layers.iter().map(|&layer| arrived[layer].take().expect("B lists the layers reached")).collect();
        let mut leaf = |node: NodeId| Some(backward.take(w, node)?.normalised(w));
        let parameters = system.wanted.iter().map(|wanted| leaf(wanted.node)).collect();
        Self { layers, parameters, inputs: graph.float_inputs().map(leaf).collect() }
    }
}
