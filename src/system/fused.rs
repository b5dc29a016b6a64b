//! Attention as shortcuts that keep no scores in memory: one kernel forward, and backward a sum for each of the queries,
//! the keys and the values. They write the tensors that [the plain form](super::attention) has made.

use super::derivatives::broadcast_axes;
use super::noise::mask_factor;
use crate::graph::attention::{Attention, OWN_OPERANDS};
use crate::graph::function::Point;
use crate::program::attending::{MOST_EXTRAS, Roles, TILE, Yield};
use crate::program::formula::Expr;
use crate::program::{Over, View, Writer};

/// A length times the features, at most. That keeps below the 65,535 turns after which lavapipe 22 ends a loop.
const MOST_WORK: usize = 1 << 22;

/// The views have the axes [stacks…, queries, keys, features].
pub(super) struct Fused<'a> {
    attention: &'a Attention,
    queries: View,
    keys: View,
    values: View,
    /// The adjustments' operands, and then those of dropout's mask.
    extras: Vec<View>,
    has_mask: bool,
}

/// The last axes of the loop, from its end.
const QUERIES: usize = 3;
const KEYS: usize = 2;
const FEATURES: usize = 1;

/// Lays a view's last two axes on these of the loop. Its others are the last of the stacks.
fn laid(view: &View, space: &[usize], last_two: [usize; 2]) -> View {
    view.placed(space, |axis| match view.dims.len() - axis {
        from_end @ (1 | 2) => space.len() - last_two[2 - from_end],
        from_end => space.len() - from_end - 1,
    })
}

impl<'a> Fused<'a> {
    /// `None` where most of a tile would be empty, or where the operands differ in more than their lengths.
    pub fn new(w: &Writer, attention: &'a Attention, operands: &[&View], mask: &[View]) -> Option<Self> {
        let (stacks, &[queries, features]) = operands[0].dims.split_last_chunk()?;
        let keys = operands[1].dims[operands[1].dims.len() - 1];
        let extras = || operands[OWN_OPERANDS..].iter().copied().chain(mask);
        let is_batched = w.is_batched(operands[0]);
        let serves_stacks = |view: &View, matrix: [usize; 2]| {
            let mut lens = view.dims.iter().zip(stacks);
            view.dims.get(stacks.len()..) == Some(&matrix) && lens.all(|(&len, &all)| len == all || len == 1)
        };
        let are_alike = serves_stacks(operands[1], [features, keys])
            && serves_stacks(operands[2], [keys, features])
            && operands[..OWN_OPERANDS]
                .iter()
                .all(|view| view.read.tensor.is_some() && w.is_batched(view) == is_batched)
            && (is_batched || !extras().any(|view| w.is_batched(view)));
        let fits = queries.min(keys) >= TILE / 2
            && queries.max(keys).saturating_mul(features + TILE) <= MOST_WORK
            && extras().filter(|view| view.read.tensor.is_some()).count() <= MOST_EXTRAS;
        let space = [stacks, &[queries, keys, features]].concat();
        (are_alike && fits).then(|| Self {
            attention,
            queries: laid(operands[0], &space, [QUERIES, FEATURES]),
            keys: laid(operands[1], &space, [FEATURES, KEYS]),
            values: laid(operands[2], &space, [KEYS, FEATURES]),
            extras: extras().map(|view| laid(view, &space, [QUERIES, KEYS])).collect(),
            has_mask: !mask.is_empty(),
        })
    }

    fn space(&self) -> &[usize] {
        &self.queries.dims
    }

    /// One of a query's two statistics.
    fn statistic(&self, statistics: &View, number: isize) -> View {
        laid(&statistics.along(statistics.dims.len() - 1, number, 1, 1), self.space(), [QUERIES, FEATURES])
    }

    /// A score before each adjustment, and after the last.
    fn scores<'e>(&self, raw: Expr<'e>, extras: &[Expr<'e>]) -> Vec<Expr<'e>> {
        let mut scores = vec![raw];
        for (step, adjustment) in self.attention.adjustments.iter().enumerate() {
            let arguments =
                Vec::from_iter(self.attention.arguments(step, &scores[step], extras).into_iter().copied());
            scores.push((adjustment.function.value)(Point::new(
                &arguments,
                arguments.len(),
                adjustment.settings,
            )));
        }
        scores
    }

    fn dropped<'e>(&self, x: Expr<'e>, extras: &[Expr<'e>]) -> Expr<'e> {
        match self.attention.dropout.filter(|_| self.has_mask) {
            Some(dropout) => x * mask_factor(&extras[self.attention.extras().count()..], dropout.ratio),
            None => x,
        }
    }

    /// Returns the statistics.
    pub fn forward(&self, w: &mut Writer, result: &View) -> View {
        let dims = [&result.dims[..result.dims.len() - 1], &[2]].concat();
        let statistics = w.unwritten(&dims, w.is_batched(result));
        let peaks = self.statistic(&statistics, 0);
        let result = laid(result, self.space(), [QUERIES, FEATURES]);
        let scores = [&self.queries, &self.keys];
        let band = self.attention.band;
        w.shortcut(|w| {
            let roles = Roles { pairings: [scores; 2], summed: &self.values, result: &peaks };
            w.attend((Yield::Statistics, band), roles, &self.extras, |v| {
                self.scores(v[0], &v[2..])[self.attention.adjustments.len()]
            });
            // It needs no second pairing, but must be seen to depend on the statistics.
            let roles = Roles { pairings: [scores, [&peaks; 2]], summed: &self.values, result: &result };
            w.attend((Yield::Mixed, band), roles, &self.extras, |v| {
                self.dropped(v[0].constant(1.0), &v[2..])
            });
        });
        statistics
    }

    /// `gradients` are the plain form's, each with its operand's number.
    pub fn backward<'v>(
        &self,
        w: &mut Writer,
        [statistics, result]: &[View; 2],
        g: &View,
        gradients: impl Iterator<Item = (usize, &'v View)>,
    ) {
        let space = self.space();
        w.shortcut(|w| {
            // Σ weight · its gradient, over the keys.
            let along = [g.dims.len() - 1];
            let mean = w.compute(Over::sum(&along), &[g, result], |v| v[0].select(v[0] * v[1], 0.0));
            let g = laid(g, space, [QUERIES, FEATURES]);
            let by_query =
                [self.statistic(statistics, 0), self.statistic(statistics, 1), self.statistic(&mean, 0)];
            let operands = [&by_query[..], &self.extras].concat();
            let mut gradients = Vec::from_iter(gradients);
            gradients.sort_by_key(|&(operand, _)| operand);
            let mut shares = Vec::new();
            for (operand, gradient) in gradients {
                let (outcome, summed, axes) = match operand {
                    0 => (Yield::ForQueries, &self.keys, [QUERIES, FEATURES]),
                    1 => (Yield::ForKeys, &self.queries, [FEATURES, KEYS]),
                    _ => (Yield::ForKeys, &g, [KEYS, FEATURES]),
                };
                let pairings = [[&self.queries, &self.keys], [&g, &self.values]];
                // A head that several share first gets a gradient from each of those.
                let stacks = &space[..space.len() - QUERIES];
                let mut result = gradient.clone();
                if gradient.dims[..stacks.len()] != *stacks {
                    let dims = [stacks, &gradient.dims[stacks.len()..]].concat();
                    result = w.unwritten_like(&dims, gradient);
                    shares.push((result.clone(), gradient));
                }
                let roles = Roles { pairings, summed, result: &laid(&result, space, axes) };
                w.attend((outcome, self.attention.band), roles, &operands, |v| {
                    self.coefficient(v, operand == 2)
                });
            }
            for (terms, gradient) in shares {
                w.sum_into(gradient, &broadcast_axes(&gradient.dims, &terms.dims), &terms);
            }
        });
    }

    /// For the values a weight, and otherwise the gradient of a raw score.
    fn coefficient<'e>(&self, v: &[Expr<'e>], for_values: bool) -> Expr<'e> {
        let (&[raw, to_dropped, peak, inverse_mass, mean], extras) =
            v.split_first_chunk().expect("there are five");
        let scores = self.scores(raw, extras);
        let weight = scores[scores.len() - 1].minus_as_rounded(peak).exp() * inverse_mass;
        if for_values {
            return self.dropped(weight, extras);
        }
        let excess = self.dropped(to_dropped, extras) - mean;
        let steps = self.attention.adjustments.iter().enumerate().rev();
        steps.fold(excess.select(weight * excess, 0.0), |g, (step, adjustment)| {
            let arguments = self.attention.arguments(step, &scores[step], extras).into_iter().copied();
            let point = Vec::from_iter(arguments.chain([scores[step + 1], scores[step + 1], g]));
            let pull = adjustment.function.pulls[adjustment.scores].expect("the scores are differentiable");
            pull(Point::new(&point, adjustment.function.arity(), adjustment.settings))
        })
    }
}
