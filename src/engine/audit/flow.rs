//! The system's own backward pass, on tensors that carry an exponent.

use super::scaled::Scaled;
use crate::program::{View, Writer};
use crate::system::System;
use crate::system::backward::{Backward, Carrier};
use crate::system::forward::Forward;
use crate::system::sweeps::{Schedule, Sweeps};

pub(super) struct Rescaling {
    /// X* can fade along a gated skip path, with no layer to rescale it. One term cannot.
    pub after_sums: bool,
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
}

/// The back-substitution that reaches every layer, wanted parameter and input of floats.
pub(super) fn full_sweeps(system: &System) -> Sweeps {
    let parameters = system.wanted.iter().map(|wanted| wanted.node);
    let measured =
        Vec::from_iter(parameters.chain(system.graph.float_inputs()).chain(system.b.layers.iter().copied()));
    Sweeps::new(&system.graph, &system.b, &measured, Schedule::Substitution, None)
}

impl Flow {
    /// Solves the system by back-substitution. Whatever is not stored afterwards gets pruned.
    pub fn write(w: &mut Writer, system: &System, forward: &Forward, seeds: &[View]) -> Self {
        let mut backward = Backward::new(&system.graph, forward, Rescaling { after_sums: true });
        let seeds = Vec::from_iter(seeds.iter().map(|seed| Scaled::of(w, seed)));
        backward.seed(w, seeds);
        let mut arrived = backward.solve(w, &full_sweeps(system));
        let layers =
            system.b.layers.iter().map(|&layer| arrived[layer].take().expect("B lists the layers reached"));
        let parameters =
            system.wanted.iter().map(|wanted| Some(backward.take(w, wanted.node)?.normalised(w)));
        Self { layers: layers.collect(), parameters: parameters.collect() }
    }
}
