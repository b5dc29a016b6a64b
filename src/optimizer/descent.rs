//! The optimizers' rules, for some weights and their running averages.

use super::decision::Decision;
use super::settings::{Optimizer, ParameterGroup, Training};
use crate::program::formula::Expr;
use crate::program::{View, Writer};

/// Adam takes a gradient as no larger than this, so that its square is finite and the step bounded.
const ADAM_LIMIT: f64 = 1e18;

pub(crate) struct Descent<'a> {
    pub training: &'a Training,
    pub group: Option<&'a ParameterGroup>,
    pub decision: &'a Decision,
    /// Whether all stays as it is where the gradient is 0.
    pub is_sparse: bool,
    /// Whether the weights are quantised from −1 to 1. Beyond that a gradient would push them on with no effect.
    pub is_bounded: bool,
}

impl Descent<'_> {
    /// `old` has the weights, and then their running averages. Returns their new values.
    pub fn write(&self, w: &mut Writer, gradient: &View, old: &[View]) -> Vec<View> {
        let Decision { apply, clip, rate, corrections, .. } = self.decision;
        let &Training { optimizer, momentum, betas, epsilon, weight_decay, .. } = self.training;
        let weights = &old[0];
        let weight_decay = self.group.and_then(|group| group.weight_decay).unwrap_or(weight_decay);
        let (coupled, decoupled) =
            if optimizer == Optimizer::AdamW { (0.0, weight_decay) } else { (weight_decay, 0.0) };
        // Each result forms these two for itself, before the weights change, and so needs no memory for them.
        let applies = |w: &mut Writer| {
            w.map(&[apply, gradient], |v| if self.is_sparse { v[1].select(v[0], 0.0) } else { v[0] })
        };
        let g = |w: &mut Writer| {
            w.map(&[gradient, clip, weights], |v| {
                let g = if coupled > 0.0 { v[0] * v[1] + coupled * v[2] } else { v[0] * v[1] };
                if optimizer == Optimizer::Sgd { g } else { g.max(-ADAM_LIMIT).min(ADAM_LIMIT) }
            })
        };
        let average = |w: &mut Writer, old: &View, rule: &dyn for<'a> Fn(Expr<'a>, Expr<'a>) -> Expr<'a>| {
            let applies = applies(w);
            let g = g(w);
            w.map(&[&applies, old, &g], |v| v[0].select(rule(v[1], v[2]), v[1]))
        };
        let (direction, averages) = match &old[1..] {
            [] => (g(w), Vec::new()),
            [velocity] => {
                let velocity = average(w, velocity, &|old, g| momentum * old + g);
                (velocity.clone(), vec![velocity])
            }
            [mean, square, ..] => {
                let mean = average(w, mean, &|old, g| old + (1.0 - betas[0]) * (g - old));
                let square = average(w, square, &|old, g| betas[1] * old + (1.0 - betas[1]) * g * g);
                let views = [&mean, &square, &corrections[0], &corrections[1]];
                (w.map(&views, |v| v[0] / v[2] / (v[1].sqrt() / v[3].sqrt() + epsilon)), vec![mean, square])
            }
        };
        let applies = applies(w);
        let new = w.map(&[&applies, weights, rate, &direction], |v| {
            let rate = self.group.map_or(v[2], |group| v[2] * group.rate_factor);
            let moved = v[1] * (1.0 - rate * decoupled) - rate * v[3];
            v[0].select(if self.is_bounded { moved.max(-1.0).min(1.0) } else { moved }, v[1])
        });
        [vec![new], averages].concat()
    }
}
