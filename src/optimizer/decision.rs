//! The counters that advance on the device, and what a step decides from them: whether it applies, its rate, and its clipping.

use std::f64::consts::FRAC_PI_2;

use super::settings::Training;
use crate::program::formula::OVERFLOW;
use crate::program::{Location, Over, SlotId, View, Writer};

/// The numbers that advance on the device, by their place in a slot.
#[derive(Clone, Copy)]
pub(crate) enum Counter {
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

pub(crate) const COUNTERS: usize = Counter::Rate as usize + 1;

/// What a step's scalars decide for every weight.
pub(crate) struct Decision {
    /// Whether the step counts, and whether it changes the weights.
    pub active: View,
    pub apply: View,
    /// The largest magnitude in the gradient.
    pub peak: View,
    /// The factor that clips the gradient.
    pub clip: View,
    pub rate: View,
    /// Adam's corrections, 1 − βᵗ.
    pub corrections: [View; 2],
    /// The new weights' share in their average.
    pub share: Option<View>,
}

pub(crate) fn whole(w: &mut Writer, slot: SlotId) -> View {
    let len = w.program.slots[slot].len;
    w.load(Location::start(slot), &[len])
}

/// Also returns the counters' next values.
pub(crate) fn decide(
    w: &mut Writer,
    training: &Training,
    counters: SlotId,
    (loss, rows): (SlotId, &View),
    gradients: &[[&View; 2]],
) -> (Decision, View) {
    let old = whole(w, counters);
    let loss = whole(w, loss);
    let counter = |which: Counter| old.along(0, which as isize, 1, 1);
    let peak = w.peak(&Vec::from_iter(gradients.iter().map(|&[gradient, _]| gradient.clone())));
    let clip = match training.clip_norm {
        // Measured in units of the largest element, since the squares themselves can overflow.
        Some(limit) => {
            let square = |&[gradient, terms]: &[&View; 2]| {
                w.total(&[gradient, terms, &peak], |v| {
                    v[0].quotient(v[2].max(1e-30)) * v[1].quotient(v[2].max(1e-30))
                })
            };
            let squares = Vec::from_iter(gradients.iter().map(square));
            let squares = squares.into_iter().reduce(|a, b| w.map(&[&a, &b], |v| v[0] + v[1]));
            let squares = squares.expect("a trainer has a parameter");
            w.map(&[&squares, &peak], |v| {
                let length = v[0].max(1.0).sqrt();
                (limit / length / (v[1] + 1e-6 / length)).min(1.0)
            })
        }
        None => w.map(&[&peak], |v| v[0].constant(1.0)),
    };

    let steps = counter(Counter::Steps);
    let bad_step = counter(Counter::BadStep);
    let frozen = w.map(&[&bad_step], |v| v[0] * f64::from(u8::from(training.stop_on_bad_loss)));
    // An app may hand over no rows at all. Momentum must not move the weights then.
    let active = w.map(&[&frozen, rows], |v| v[0].select(0.0, v[1].above(0.0)));
    let apply = w.map(&[&active, &loss, &peak], |v| v[0] * v[1].finite() * v[2].below(OVERFLOW));
    let rate = w.compute(Over::sum(&[]), &[&counter(Counter::BaseRate), &steps], |v| {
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
    let next = w.map(&[&old, &place, &active, &apply, &loss, &steps, &rate, rows], |v| {
        let &[old, place, active, apply, loss, steps, rate, rows] = v else {
            unreachable!("there are eight views")
        };
        let changes = [
            (Counter::Steps, old + 1.0),
            (Counter::Updates, old + apply),
            (Counter::Skipped, old + (1.0 - apply)),
            (Counter::BadStep, (old + loss.finite()).select(old, steps + 1.0)),
            (Counter::LossSum, loss.finite().select(old + loss * rows, old)),
            (Counter::RowSum, old + loss.finite() * rows),
            (Counter::Rate, rate),
        ];
        let next = changes
            .into_iter()
            .fold(old, |rest, (which, value)| place.equals(f64::from(which as u8)).select(value, rest));
        active.select(next, old)
    });
    (Decision { active, apply, peak, clip, rate, corrections, share }, next)
}
