//! The optimizer as instructions, so that it runs on either device with nothing read back.

use std::collections::BTreeMap;
use std::f64::consts::FRAC_PI_2;

use super::running::{Observed, write_averages};
use super::{Optimizer, ParameterGroup, Training};
use crate::graph::NodeId;
use crate::program::formula::{Expr, OVERFLOW};
use crate::program::{Location, Over, Size, SlotId, View, Writer};
use crate::system::System;
use crate::system::noise::RANGE;
use crate::system::scaling::MOST_HALVINGS;
use crate::system::weights::{Trained, runs};

/// The numbers that advance on the device, by their place in a slot.
#[derive(Clone, Copy)]
pub(super) enum Counter {
    Steps,
    /// Steps that changed the weights, which is what Adam's correction counts.
    Updates,
    Skipped,
    /// The number, from 1, of the first step whose loss was not finite; or 0.
    BadStep,
    /// The finite losses times their rows, and those rows, since the host last took them.
    LossSum,
    RowSum,
    BaseRate,
    /// The rate of the last step.
    Rate,
}

pub(super) const COUNTERS: usize = Counter::Rate as usize + 1;
/// Adam takes a gradient as no larger than this, so that its square is finite and the step bounded.
const ADAM_LIMIT: f64 = 1e18;

/// A step whose gradient overflows is skipped, and quarters the loss scale. Any other takes back this share of a halving.
const RECOVERY: f64 = 1.0 / 1024.0;

pub(super) struct Update {
    pub counters: SlotId,
    /// For each running average, its slots, which are laid out as the banks of gradients are.
    pub moments: Vec<Vec<SlotId>>,
    /// Where the average of each trained parameter and each statistic lies, if those are kept.
    pub averages: Vec<(NodeId, Location)>,
}

/// What a step's scalars decide for every weight.
struct Decision {
    /// Whether the step counts, and whether it changes the weights.
    active: View,
    apply: View,
    /// The largest magnitude in the gradient.
    peak: View,
    /// The factor that clips the gradient.
    clip: View,
    rate: View,
    /// Adam's corrections, 1 − βᵗ.
    corrections: [View; 2],
    /// The new weights' share in their average.
    share: Option<View>,
}

fn whole(w: &mut Writer, slot: SlotId) -> View {
    let len = w.program.slots[slot].len;
    w.load(Location::start(slot), &[len])
}

/// Writes a phase that adds the loss and the gradients of a piece to those of the pieces before
/// it. Returns the flag that marks a batch's first piece, and the slots of the sums.
pub(super) fn write_accumulation(w: &mut Writer, pieces: &[SlotId], span: usize) -> (Location, Vec<SlotId>) {
    let flag = Location::start(w.program.add_slot(Size::fixed(1)));
    let first = w.load(flag, &[]);
    let sum = |&piece: &SlotId| {
        let slot = w.program.add_slot(w.program.slots[piece]);
        for ((location, sum), (_, more)) in w.load_parts(slot, span).iter().zip(w.load_parts(piece, span)) {
            let sum = w.map(&[&first, sum, &more], |v| v[0].select(v[2], v[1] + v[2]));
            w.store(&sum, *location);
        }
        slot
    };
    (flag, pieces.iter().map(sum).collect())
}

impl Update {
    /// Writes the phases that turn a loss and its gradients into new weights, in loops over up to `span` of them.
    pub fn write(
        w: &mut Writer,
        system: &System,
        training: &Training,
        (loss, gradients): (SlotId, &[SlotId]),
        observed: &Observed,
        orthogonal: &[NodeId],
        span: usize,
    ) -> Self {
        w.next_phase();
        w.label = "optimizer".into();
        let counters = w.program.add_shared_slot("counters".to_owned(), COUNTERS);
        let banks: Vec<View> =
            gradients.iter().flat_map(|&slot| w.load_parts(slot, span)).map(|(_, part)| part).collect();
        let (decision, next) = decide(w, training, counters, loss, &banks);

        let halvings = system.scale.map(|scale| {
            let (old, loss) = (w.load(scale.halvings, &[1]), whole(w, loss));
            let next = w.map(&[&old, &loss, &decision.peak], |v| {
                let overflows = v[1].finite() * v[2].at_least(OVERFLOW);
                overflows.select((v[0] + 2.0).min(f64::from(MOST_HALVINGS)), (v[0] - RECOVERY).max(0.0))
            });
            (next, scale.halvings)
        });

        w.next_phase();
        w.store(&next, Location::start(counters));
        halvings.iter().for_each(|(next, location)| _ = w.store(next, *location));
        if let Some(noise) = system.ports.noise {
            let old = w.load(noise.step, &[1]);
            let next =
                w.map(&[&old, &decision.active], |v| (v[0] + v[1]).below(RANGE).select(v[0] + v[1], 0.0));
            w.store(&next, noise.step);
        }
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
        let mut groups = BTreeMap::<Option<usize>, Vec<Trained>>::new();
        for &(node, stretch) in reached {
            groups.entry(training.group_of(&system.graph.nodes[node].name)).or_default().push(stretch);
        }
        for (group, stretches) in groups {
            let group = group.map(|number| &training.groups[number]);
            for run in runs(stretches.into_iter(), span) {
                descend(w, (training, group), &decision, run, gradients, &moments);
            }
        }
        restore_orthogonality(w, system, orthogonal, &decision.apply);
        let averages = decision.share.map_or(Vec::new(), |share| write_averages(w, system, &share, span));
        Self { counters, moments, averages }
    }
}

/// Also returns the counters' next values.
fn decide(
    w: &mut Writer,
    training: &Training,
    counters: SlotId,
    loss: SlotId,
    gradients: &[View],
) -> (Decision, View) {
    let (old, loss) = (whole(w, counters), whole(w, loss));
    let counter = |which: Counter| old.along(0, which as isize, 1, 1);
    let peak = w.peak(gradients);
    let clip = match training.clip_norm {
        // Measured in units of the largest element, since the squares themselves can overflow.
        Some(limit) => {
            let square = |g| {
                w.fold(Over::sum(&[0]), &[g, &peak], |v| (v[0] / v[1].max(1e-30)) * (v[0] / v[1].max(1e-30)))
            };
            let squares = Vec::from_iter(gradients.iter().map(square));
            let squares = squares.into_iter().reduce(|a, b| w.map(&[&a, &b], |v| v[0] + v[1]));
            let squares = squares.expect("a trainer has a parameter");
            w.map(&[&squares, &peak], |v| {
                (limit / v[0].sqrt().max(1.0) / (v[1] + 1e-6 / v[0].sqrt().max(1.0))).min(1.0)
            })
        }
        None => w.map(&[&peak], |v| v[0].constant(1.0)),
    };

    let (steps, bad_step) = (counter(Counter::Steps), counter(Counter::BadStep));
    let frozen = w.map(&[&bad_step], |v| v[0] * f64::from(u8::from(training.stop_on_bad_loss)));
    // An app may hand over no rows at all. Momentum must not move the weights then.
    let active = w.map(&[&frozen], |v| v[0].select(0.0, v[0].batch_rows().above(0.0)));
    let apply = w.map(&[&active, &loss, &peak], |v| v[0] * v[1].finite() * v[2].below(OVERFLOW));
    let rate = w.map(&[&counter(Counter::BaseRate), &steps], |v| {
        let warmup = training.warmup_steps as f64;
        let later = training.cosine_steps.map_or(v[0], |total| {
            // ½(1 + cos πx) = sin²(π(1 − x)/2), which does not cancel near the end.
            let root = ((total as f64 - v[1]).max(0.0) * (FRAC_PI_2 / (total as f64 - warmup))).sin();
            v[0] * root * root
        });
        if warmup > 0.0 { v[1].below(warmup).select(v[0] * (v[1] + 1.0) / warmup, later) } else { later }
    });
    let correction = |w: &mut Writer, decay: f64| {
        w.map(&[&counter(Counter::Updates)], |v| -((v[0] + 1.0) * decay.ln().max(-100.0)).exp_m1())
    };
    let corrections = training.betas.map(|beta| correction(w, beta));
    // Corrected as Adam's means are, so that the weights before the first step have no part in it.
    let share = training.average.map(|decay| {
        let correction = correction(w, decay);
        w.map(&[&apply, &correction], |v| v[0] * (1.0 - decay) / v[1])
    });

    let place = View::index(&[COUNTERS], 0);
    let next = w.map(&[&old, &place, &active, &apply, &loss, &steps, &rate], |v| {
        let &[old, place, active, apply, loss, steps, rate] = v else {
            unreachable!("there are seven views")
        };
        let changes = [
            (Counter::Steps, old + 1.0),
            (Counter::Updates, old + apply),
            (Counter::Skipped, old + (1.0 - apply)),
            (Counter::BadStep, (old + loss.finite()).select(old, steps + 1.0)),
            (Counter::LossSum, loss.finite().select(old + loss * loss.batch_rows(), old)),
            (Counter::RowSum, old + loss.finite() * loss.batch_rows()),
            (Counter::Rate, rate),
        ];
        let next = changes
            .into_iter()
            .fold(old, |rest, (which, value)| place.equals(f64::from(which as u8)).select(value, rest));
        active.select(next, old)
    });
    (Decision { active, apply, peak, clip, rate, corrections, share }, next)
}

/// Updates one run of weights, and its running averages.
fn descend(
    w: &mut Writer,
    (training, group): (&Training, Option<&ParameterGroup>),
    decision: &Decision,
    run: Trained,
    gradients: &[SlotId],
    moments: &[Vec<SlotId>],
) {
    let Decision { apply, clip, rate, corrections, .. } = decision;
    let &Training { optimizer, momentum, betas, epsilon, weight_decay, .. } = training;
    let weight_decay = group.and_then(|group| group.weight_decay).unwrap_or(weight_decay);
    let moments: Vec<Location> = moments.iter().map(|slots| run.within(slots)).collect();
    let [weights, gradient] =
        [run.weights, run.within(gradients)].map(|location| w.load(location, &[run.len]));
    let (coupled, decoupled) =
        if optimizer == Optimizer::AdamW { (0.0, weight_decay) } else { (weight_decay, 0.0) };
    // Each average forms this for itself, before the weights change, and so needs no memory for it.
    let g = |w: &mut Writer| {
        w.map(&[&gradient, clip, &weights], |v| {
            let g = if coupled > 0.0 { v[0] * v[1] + coupled * v[2] } else { v[0] * v[1] };
            if optimizer == Optimizer::Sgd { g } else { g.max(-ADAM_LIMIT).min(ADAM_LIMIT) }
        })
    };
    let average =
        |w: &mut Writer, location: Location, rule: &dyn for<'a> Fn(Expr<'a>, Expr<'a>) -> Expr<'a>| {
            let (old, g) = (w.load(location, &[run.len]), g(w));
            let new = w.map(&[apply, &old, &g], |v| v[0].select(rule(v[1], v[2]), v[1]));
            w.store(&new, location)
        };
    let direction = match moments[..] {
        [] => g(w),
        [velocity] => average(w, velocity, &|old, g| momentum * old + g),
        [mean, square, ..] => {
            let mean = average(w, mean, &|old, g| old + (1.0 - betas[0]) * (g - old));
            let square = average(w, square, &|old, g| betas[1] * old + (1.0 - betas[1]) * g * g);
            w.map(&[&mean, &square, &corrections[0], &corrections[1]], |v| {
                v[0] / v[2] / (v[1].sqrt() / v[3].sqrt() + epsilon)
            })
        }
    };
    let new = w.map(&[apply, &weights, rate, &direction], |v| {
        let rate = group.map_or(v[2], |group| v[2] * group.rate_factor);
        v[0].select(v[1] * (1.0 - rate * decoupled) - rate * v[3], v[1])
    });
    w.store(&new, run.weights);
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
