//! What follows the training without a gradient: batch norm's statistics, and the average of the weights.

use std::collections::BTreeMap;

use crate::graph::{NodeId, Op};
use crate::program::{Location, Over, Program, View, Writer};
use crate::system::System;
use crate::system::forward::Forward;
use crate::system::norms::Sample;
use crate::system::weights::runs;

/// What a batch has shown of the statistics: each one's node and momentum, and its value for that batch.
#[derive(Default)]
pub(crate) struct Observed(Vec<(NodeId, f64, View)>);

impl Observed {
    /// Keeps the values in slots, since an app may run other phases before the update.
    pub fn keep(w: &mut Writer, system: &System, forward: &Forward) -> Self {
        let mut all = Vec::new();
        for (node, saved) in system.graph.nodes.iter().zip(&forward.saved) {
            let (Op::BatchNorm { momentum, .. }, [_, mean, squares]) = (&node.op, &saved[..]) else {
                continue;
            };
            // As in PyTorch, the stored variance is the unbiased one.
            let sample = Sample::of(node);
            let variance = w.map(&[squares], |v| v[0] / (sample.count(v[0]) - 1.0).max(1.0));
            for (&statistic, value) in node.operands[1..].iter().zip([mean, &variance]) {
                let value = w.reshape(value, &[node.shape[1]]);
                // Where the graph's one row is the whole batch, this takes it.
                let value = w.fold(Over::sum(&[]).and_rows(true), &[&value], |v| v[0]);
                all.push((statistic, *momentum, w.keep(&value)));
            }
        }
        Self(all)
    }

    /// Where the values lie, and their lengths.
    pub fn places(&self, program: &Program) -> Vec<(Location, usize)> {
        let place = |value: &View| Some((program.tensors[value.read.tensor?].location?, value.len()));
        self.0.iter().map(|(_, _, value)| place(value).expect("it has been kept")).collect()
    }

    /// Moves the stored statistics towards them. A layer that is applied twice takes two turns.
    pub fn update(&self, w: &mut Writer, system: &System, apply: &View) {
        let mut turns = BTreeMap::<NodeId, Vec<_>>::new();
        self.0
            .iter()
            .for_each(|(node, momentum, value)| turns.entry(*node).or_default().push((*momentum, value)));
        for (node, turns) in turns {
            let location = system.weights.locations[node].expect("a statistic is stored");
            let old = w.load(location, &system.graph.nodes[node].shape);
            let views =
                Vec::from_iter([apply, &old].into_iter().chain(turns.iter().map(|(_, value)| *value)));
            let new = w.map(&views, |v| {
                let steps = turns.iter().zip(&v[2..]);
                v[0].select(
                    steps.fold(v[1], |old, (&(kept, _), &value)| kept * old + (1.0 - kept) * value),
                    v[1],
                )
            });
            w.store(&new, location);
        }
    }
}

/// Writes a phase that moves the averages a `share` of the way to the trained weights and the statistics. Returns
/// each one's node and place.
pub(crate) fn write_averages(
    w: &mut Writer,
    system: &System,
    share: &View,
    span: usize,
) -> Vec<(NodeId, Location)> {
    w.next_phase();
    w.label = "average".into();
    let graph = &system.graph;
    let mut slots = Vec::new();
    for (bank, &gradients) in system.gradients.iter().enumerate() {
        slots.push(
            w.program.add_shared_slot(format!("average of bank {bank}"), w.program.slots[gradients].len),
        );
    }
    let mut places =
        Vec::from_iter(system.trained.iter().map(|(node, stretch)| (*node, stretch.within(&slots))));
    let stretches = runs(system.trained.iter().map(|&(_, stretch)| stretch), span).into_iter();
    let mut stretches = Vec::from_iter(stretches.map(|run| (run.weights, run.within(&slots), run.len)));
    for node in graph.statistics() {
        let name = &graph.nodes[node].name;
        let len = graph.nodes[node].shape[0];
        let place = Location::start(w.program.add_shared_slot(format!("average of statistic {name}"), len));
        places.push((node, place));
        stretches.extend(system.weights.locations[node].map(|present| (present, place, len)));
    }
    for &(node, place) in &places {
        let first = w.program.contents.iter().find(|(at, _)| Some(*at) == system.weights.locations[node]);
        let first = first.map(|(_, values)| (place, values.clone()));
        w.program.contents.extend(first);
    }
    for (present, place, len) in stretches {
        let [present, old] = [present, place].map(|location| w.load(location, &[len]));
        let new = w.map(&[&old, &present, share], |v| v[0] + v[2] * (v[1] - v[0]));
        w.store(&new, place);
    }
    places
}
