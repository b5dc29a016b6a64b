//! [`Stage::Update`]: from a loss and its gradients to new weights.

use std::collections::BTreeMap;

use super::decision::{COUNTERS, decide, whole};
use super::descent::Descent;
use super::running::{Observed, write_averages};
use super::settings::Training;
use super::sparse::Touched;
use crate::graph::NodeId;
use crate::program::formula::OVERFLOW;
use crate::program::{Location, Over, SlotId, Stage, View, Writer};
use crate::system::System;
use crate::system::scaling::MOST_HALVINGS;
use crate::system::totals::Totals;
use crate::system::weights::{Trained, runs};

/// A step whose gradient overflows is skipped, and quarters the loss scale. Any other takes back this share of a halving.
const RECOVERY: f64 = 1.0 / 1024.0;

pub(crate) struct Update {
    pub counters: SlotId,
    /// For each running average, its slots, which are laid out as the banks of gradients are.
    pub moments: Vec<Vec<SlotId>>,
    /// Where the average of each trained parameter and each statistic lies, if those are kept.
    pub averages: Vec<(NodeId, Location)>,
}

/// What an update goes by.
pub(crate) struct Findings<'a> {
    /// The sums of a step's results, where it has any.
    pub totals: Option<&'a Totals>,
    pub observed: &'a Observed,
    /// The parameters that are updated sparsely, and those of them that have no gradient in a bank.
    pub tables: &'a [NodeId],
    pub touched: &'a [Touched],
}

/// The banks of gradients in parts of up to `span`, without the touched tables.
fn dense_parts(
    w: &mut Writer,
    system: &System,
    banks: &[SlotId],
    touched: &[Touched],
    span: usize,
) -> Vec<View> {
    let dense = system.trained.iter().filter(|(node, _)| touched.iter().all(|table| table.node != *node));
    let stretches = dense.map(|(_, stretch)| Trained { weights: stretch.within(banks), ..*stretch });
    runs(stretches, span).iter().map(|run| w.load(run.weights, &[run.len])).collect()
}

impl Update {
    /// Writes the stage, in loops over up to `span` weights.
    pub fn write(
        w: &mut Writer,
        system: &System,
        training: &Training,
        Findings { totals, observed, tables, touched }: Findings,
        orthogonal: &[NodeId],
        span: usize,
    ) -> Self {
        w.begin(Stage::Update);
        w.label = "optimizer".into();
        let counters = w.program.add_shared_slot("counters".to_owned(), COUNTERS);
        let summed = |slot: SlotId| totals.map_or(slot, |totals| totals.slot(slot));
        let loss = summed(system.loss.slot);
        let gradients = &Vec::from_iter(system.gradients.iter().copied().map(summed));
        let summed_rows = totals.and_then(|totals| totals.rows);
        let rows = match summed_rows {
            Some(slot) => whole(w, slot),
            None => w.map(&[&View::counting(&[], 0, 0)], |v| v[0].batch_rows()),
        };
        // Each gradient comes with the terms that it is the sum of. Their products add up to its square.
        let dense = dense_parts(w, system, gradients, touched, span);
        let sparse = touched.iter().map(|table| table.gradient.each_ref());
        let parts = Vec::from_iter(dense.iter().map(|part| [part, part]).chain(sparse));
        let (decision, next) = decide(w, training, counters, (loss, &rows), &parts);

        let halvings = system.scale.map(|scale| {
            let old = w.load(scale.halvings, &[1]);
            let loss = whole(w, loss);
            let next = w.map(&[&old, &loss, &decision.peak], |v| {
                let overflows = v[1].finite() * v[2].at_least(OVERFLOW);
                overflows.select((v[0] + 2.0).min(f64::from(MOST_HALVINGS)), (v[0] - RECOVERY).max(0.0))
            });
            (next, scale.halvings)
        });

        w.next_phase();
        w.store(&next, Location::start(counters));
        halvings.iter().for_each(|(next, location)| _ = w.store(next, *location));
        system.ports.noise.iter().for_each(|noise| noise.advance(w, &decision.active));
        summed_rows.iter().for_each(|&slot| w.fill(slot, 0.0));
        observed.update(w, system, &decision.apply);
        let moment = |order: usize| {
            let slot = |(bank, gradient): (usize, &SlotId)| {
                w.program
                    .add_shared_slot(format!("moment {order} of bank {bank}"), w.program.slots[*gradient].len)
            };
            gradients.iter().enumerate().map(slot).collect()
        };
        let moments: Vec<Vec<SlotId>> = (0..training.moments()).map(moment).collect();
        // As in PyTorch, a parameter that this loss does not reach neither decays nor follows its momentum.
        let reached = system.trained.iter().filter(|(node, _)| system.b.crossings[*node].is_some());
        let mut groups = BTreeMap::<(Option<usize>, bool, bool), Vec<Trained>>::new();
        let quantised = system.graph.quantised_tables();
        let descent = |(group, is_sparse, is_bounded): (Option<usize>, bool, bool)| Descent {
            training,
            group: group.map(|number| &training.groups[number]),
            decision: &decision,
            is_sparse,
            is_bounded,
        };
        let places = |run: Trained| {
            Vec::from_iter([run.weights].into_iter().chain(moments.iter().map(|slots| run.within(slots))))
        };
        for &(node, stretch) in reached {
            let group = training.group_of(&system.graph.nodes[node].name);
            let rule = (group, tables.contains(&node), quantised.contains_key(&node));
            let Some(table) = touched.iter().find(|table| table.node == node) else {
                groups.entry(rule).or_default().push(stretch);
                continue;
            };
            table.update(w, &descent(rule), &places(stretch));
        }
        for (rule, stretches) in groups {
            for run in runs(stretches.into_iter(), span) {
                let gradient = w.load(run.within(gradients), &[run.len]);
                let old =
                    Vec::from_iter(places(run).into_iter().map(|location| w.load(location, &[run.len])));
                let new = descent(rule).write(w, &gradient, &old);
                new.iter().zip(places(run)).for_each(|(values, location)| _ = w.store(values, location));
            }
        }
        restore_orthogonality(w, system, orthogonal, &decision.apply);
        let averages = decision.share.map_or(Vec::new(), |share| write_averages(w, system, &share, span));
        Self { counters, moments, averages }
    }
}

/// One Newton–Schulz step, W ← (3W − WWᵀW) / 2, which squares the distance from orthogonal.
fn restore_orthogonality(w: &mut Writer, system: &System, nodes: &[NodeId], apply: &View) {
    w.next_phase();
    let product = |w: &mut Writer, a: &View, b: &View| {
        let space = [a.dims[0]; 3];
        let factors = [a.placed(&space, |axis| 2 * axis), b.placed(&space, |axis| 2 - axis)];
        let product = w.fold(Over::sum(&[2]), &[&factors[0], &factors[1]], |v| v[0] * v[1]);
        w.reshape(&product, &a.dims)
    };
    let mut cubes = Vec::new();
    for (node, location) in
        nodes.iter().filter_map(|&node| Some((&system.graph.nodes[node], system.weights.locations[node]?)))
    {
        w.label = node.name.as_str().into();
        let weight = w.load(location, &node.shape);
        let gram = product(w, &weight, &weight.transposed(&[1, 0]));
        let cube = product(w, &gram, &weight);
        cubes.push((cube, weight, location));
    }
    w.next_phase();
    for (cube, weight, location) in cubes {
        let new = w.map(&[apply, &weight, &cube], |v| v[0].select(1.5 * v[1] - 0.5 * v[2], v[1]));
        w.store(&new, location);
    }
}
