//! The series, term by term. Some stages apply all of B to the last term and measure the result. They are
//! replayed d + 1 times, so the device holds one term, and the host only norms.
//!
//! Term k is zero wherever no path from the loss crosses k layers. So the stages are stretches of the network, from
//! the loss backwards, and each is left out once it has given only zeros.

use std::collections::HashMap;

use super::flow::{Rescaling, full_sweeps};
use super::scaled::{Deferred, Norms, Scaled};
use crate::backend::executable::Executable;
use crate::base::Result;
use crate::base::numbers::norm;
use crate::engine::runner::{self, Job};
use crate::graph::NodeId;
use crate::program::{Cycle, Location, Size, Stage, View, Writer};
use crate::system::System;
use crate::system::backward::Backward;
use crate::system::forward::Forward;
use crate::system::ports::Port;
use crate::system::sweeps::Sweep;

/// The most stretches, and the fewest levels of layers in one.
const STRETCHES: usize = 32;
const SHORTEST: usize = 16;

pub(super) struct Series {
    /// The levels in a stretch. A node's level is the most layers that a path to it crosses.
    levels: usize,
    /// 1 in the sweep that forms G, and 0 afterwards.
    first: Location,
    layers: Norms,
    input: Norms,
    parameters: Norms,
}

/// The norms of what crossed exactly k layers.
pub(super) struct Term {
    pub layers: Vec<f64>,
    pub input: f64,
    parameters: Vec<f64>,
    /// Of each parameter's gradient, less this term and those before it.
    rests: Vec<f64>,
}

impl Series {
    /// With `rests`, the norms of the full gradients in the system's slots, each sweep takes its
    /// term off those gradients.
    pub fn write(
        w: &mut Writer,
        system: &System,
        forward: &Forward,
        seeds: &[View],
        rests: Option<&Norms>,
    ) -> Self {
        let start = w.begin(Stage::Series(0));
        let graph = &*system.graph;
        let sweeps = full_sweeps(system);
        let numbers =
            |nodes: &mut dyn Iterator<Item = NodeId>| HashMap::<NodeId, usize>::from_iter(nodes.zip(0..));
        let layer_numbers = numbers(&mut system.b.layers.iter().copied());
        let input_numbers = numbers(&mut graph.float_inputs());
        let wanted_numbers = numbers(&mut system.wanted.iter().map(|wanted| wanted.node));
        let [layers, input, parameters] =
            [&layer_numbers, &input_numbers, &wanted_numbers].map(|numbers| Norms::new(w, numbers.len()));
        let terms = Vec::from_iter(system.b.layers.iter().map(|&layer| Port::of(w, &graph.nodes[layer])));

        let first = Location::start(w.program.add_slot(Size::fixed(1)));
        let is_first = w.load(first, &[]);
        let seed = |seed: &View| {
            let seed = w.map(&[&is_first, seed], |v| v[0].select(v[1], 0.0));
            Scaled::of(w, &seed)
        };
        let seeds = Vec::from_iter(seeds.iter().map(seed));
        let mut backward = Backward::new(graph, forward, Rescaling { after_sums: false });
        backward.seed(w, seeds);

        let levels = (system.b.depth + 1).div_ceil(STRETCHES).max(SHORTEST);
        let stretches = (system.b.depth + 1).div_ceil(levels);
        let level_of = |node: NodeId| system.b.crossings[node].map(|paths| paths.most);
        for stretch in 0..stretches {
            if stretch > 0 {
                w.begin(Stage::Series(stretch));
            }
            let mut later = Deferred::default();
            for (level, sweep) in sweeps.list.iter().enumerate().skip(stretch * levels).take(levels) {
                let arriving = Sweep { cross: Vec::new(), ..sweep.clone() };
                backward.sweep(w, &arriving, |node| sweeps.needs(node, 0));
                for &layer in &sweep.reach {
                    let number = layer_numbers[&layer];
                    let term = backward.term[layer].take().expect("it was reached");
                    backward.finish(w, &sweeps, layer, &term);
                    layers.measure(w, &mut later, number, &term);
                    later.store(&term.values, terms[number].location());
                }
                for &layer in sweeps.list.get(level + 1).map_or(&[][..], |next| &next.cross) {
                    let number = layer_numbers[&layer];
                    let last = layers.load(w, number, terms[number].location(), &graph.nodes[layer].shape);
                    backward.cross(w, layer, &last);
                }
            }

            // The leaves that nothing further on adds to.
            let ending = Vec::from_iter(
                (0..graph.nodes.len())
                    .rev()
                    .filter(|&node| level_of(node).is_some_and(|level| level / levels == stretch)),
            );
            backward.hand_to_parameters(w, &sweeps, ending.iter().copied());
            for node in ending.into_iter().filter(|&node| graph.nodes[node].operands.is_empty()) {
                let Some(term) = backward.take(w, node).map(|term| term.normalised(w)) else { continue };
                input_numbers
                    .get(&node)
                    .into_iter()
                    .for_each(|&number| input.measure(w, &mut later, number, &term));
                let (Some(rests), Some(&number)) = (rests, wanted_numbers.get(&node)) else { continue };
                let Some(location) = system.wanted[number].gradient else { continue };
                parameters.measure(w, &mut later, number, &term);
                let rest = rests.load(w, number, location, &graph.nodes[node].shape).plus(w, -1.0, &term);
                let rest = Scaled { values: w.store(&rest.values, location), ..rest };
                rests.measure(w, &mut later, number, &rest);
            }
            // What goes on to later stretches must stay zero while this one is left out.
            for pending in backward.pending.iter_mut().flatten() {
                *pending = Scaled { values: w.keep(&pending.values), exponent: w.keep(&pending.exponent) };
            }
            later.write(w);
        }
        w.program.cycles.0.push(Cycle { phases: start..w.program.phases.len(), times: 1, labels: None });
        Self { levels, first, layers, input, parameters }
    }

    /// The terms for k = 0…d. The last is 0 at every layer, and is measured like the others.
    pub async fn run(
        &self,
        executable: &mut Executable,
        rows: usize,
        depth: usize,
        rests: Option<&Norms>,
    ) -> Result<Vec<Term>> {
        let mut terms = Vec::new();
        for k in 0..=depth {
            // A stretch's last layers have their last term one turn before it is handed on, and zeros follow that.
            let spent = k.saturating_sub(2) / self.levels;
            let job = Job::new(Stage::Series(spent).to(Stage::Series(usize::MAX)), rows);
            runner::queue(executable, &job.setting(Some(self.first), [f32::from(k == 0)])).await?;
            terms.push(Term {
                layers: self.layers.read(executable).await?,
                input: norm(self.input.read(executable).await?),
                parameters: self.parameters.read(executable).await?,
                rests: if let Some(rests) = rests { rests.read(executable).await? } else { Vec::new() },
            });
        }
        Ok(terms)
    }
}

/// ‖∇ − ∇_K‖ / ‖∇‖ for K = 0…d, given the norm of each parameter's full gradient.
///
/// A measured rest never falls below the rounding of the subtractions. But the rest is also the
/// sum of the terms still to come, and so no larger than the sum of their norms.
pub(super) fn truncation_errors(terms: &[Term], full: &[f64]) -> Vec<f64> {
    let whole = norm(full.iter().copied());
    let mut tails = vec![0.0; full.len()];
    let mut errors = vec![0.0; terms.len()];
    if whole == 0.0 {
        return errors;
    }
    errors[0] = 1.0;
    for k in (1..terms.len()).rev() {
        tails.iter_mut().zip(&terms[k].parameters).for_each(|(tail, term)| *tail += term);
        errors[k] = norm(terms[k - 1].rests.iter().zip(&tails).map(|(rest, tail)| rest.min(*tail))) / whole;
    }
    errors
}
