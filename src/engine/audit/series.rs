//! The series, term by term. One pair of phases applies all of B to the last term and measures the
//! result. It is replayed d + 1 times, so the device holds one term, and the host only norms.

use std::ops::Range;

use super::flow::Flow;
use super::scaled::{Deferred, Norms, Scaled};
use crate::backend::executable::Executable;
use crate::base::Result;
use crate::base::numbers::norm;
use crate::program::{Location, Rows, Size, View, Writer};
use crate::system::System;
use crate::system::forward::Forward;
use crate::system::ports::Port;

pub(super) struct Series {
    phases: Range<usize>,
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
        let start = w.next_phase();
        let shape = |node: usize| &system.graph.nodes[node].shape;
        let [layers, input, parameters] =
            [system.b.layers.len(), system.graph.float_inputs().count(), system.wanted.len()]
                .map(|count| Norms::new(w, count));
        let first = Location::start(w.program.add_slot(Size::fixed(1)));
        let is_first = w.load(first, &[]);
        let seeds =
            Vec::from_iter(seeds.iter().map(|seed| w.map(&[&is_first, seed], |v| v[0].select(v[1], 0.0))));
        let hold = |(number, &layer): (usize, &usize)| {
            let location = Port::of(w, &system.graph.nodes[layer]).location();
            (location, layers.load(w, number, location, shape(layer)))
        };
        let (locations, last): (Vec<Location>, Vec<Scaled>) =
            system.b.layers.iter().enumerate().map(hold).unzip();
        let flow = Flow::write(w, system, forward, &seeds, Some(&last));

        let mut later = Deferred::default();
        for (number, (term, location)) in flow.layers.iter().zip(locations).enumerate() {
            layers.measure(w, &mut later, number, term);
            later.store(&term.values, location);
        }
        for (number, term) in flow.inputs.iter().enumerate() {
            term.iter().for_each(|term| input.measure(w, &mut later, number, term));
        }
        for (number, (wanted, term)) in system.wanted.iter().zip(&flow.parameters).enumerate() {
            let (Some(rests), Some(location), Some(term)) = (rests, wanted.gradient, term) else { continue };
            parameters.measure(w, &mut later, number, term);
            let rest = rests.load(w, number, location, shape(wanted.node)).plus(w, -1.0, term);
            let rest = Scaled { values: w.store(&rest.values, location), ..rest };
            rests.measure(w, &mut later, number, &rest);
        }
        Self { phases: start..later.write(w) + 1, first, layers, input, parameters }
    }

    /// The terms for k = 0…d. The last is 0 at every layer, and is measured like the others.
    pub fn run(
        &self,
        executable: &mut Executable,
        rows: Rows,
        depth: usize,
        rests: Option<&Norms>,
    ) -> Result<Vec<Term>> {
        let sweep = |k: usize| {
            executable.write(self.first, &[f32::from(k == 0)])?;
            executable.run(self.phases.clone(), rows)?;
            Ok(Term {
                layers: self.layers.read(executable)?,
                input: norm(self.input.read(executable)?),
                parameters: self.parameters.read(executable)?,
                rests: rests.map_or(Ok(Vec::new()), |rests| rests.read(executable))?,
            })
        };
        (0..=depth).map(sweep).collect()
    }
}

/// ‖∇ − ∇_K‖ / ‖∇‖ for K = 0…d, given the norm of each parameter's full gradient.
///
/// A measured rest never falls below the rounding of the subtractions. But the rest is also the
/// sum of the terms still to come, and so no larger than the sum of their norms.
pub(super) fn truncation_errors(terms: &[Term], full: &[f64]) -> Vec<f64> {
    let whole = norm(full.iter().copied());
    let (mut tails, mut errors) = (vec![0.0; full.len()], vec![0.0; terms.len()]);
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
