//! Attention as plain instructions, for a block of queries at a time, with the keys that those may attend to.
//! [`fused`](super::fused) adds the shortcuts that a back end may take.
//!
//! With many keys, the forward pass keeps only each query's largest score and the sum of its exponentials, and the
//! backward pass forms the weights again. The two stay apart, since a mask of −10³⁸ would swallow the sum's logarithm.

use std::ops::Range;

use super::derivatives::{softmax_gradient, sum_to};
use super::forward::joined;
use super::fused::Fused;
use super::noise::{mask_factor, mask_operands};
use super::products::{product, product_gradient};
use crate::graph::attention::{Attention, OWN_OPERANDS};
use crate::graph::function::Point;
use crate::graph::shapes;
use crate::program::attending::has_few_keys;
use crate::program::formula::OVERFLOW;
use crate::program::{Over, View, Writer};

/// What the forward pass leaves for the backward pass.
#[derive(Clone, Default)]
pub(crate) struct Attended {
    /// The operands of dropout's mask, if that acts.
    mask: Vec<View>,
    blocks: Vec<KeptOfBlock>,
    /// The peaks and the masses' reciprocals as the shortcut has them, and its result.
    fused: Option<[View; 2]>,
}

#[derive(Clone)]
enum KeptOfBlock {
    Weights(View),
    Totals { peak: View, inverse_mass: View },
}

/// Some queries, and the keys that they may attend to.
struct QueryBlock {
    queries: Range<usize>,
    keys: Range<usize>,
}

/// An operand's axes that have an entry for each query, and for each key.
fn axes_of(number: usize, view: &View) -> [Option<usize>; 2] {
    let [before_last, last] = [2, 1].map(|from_end| view.dims.len().checked_sub(from_end));
    match number {
        0 => [before_last, None],
        1 => [None, last],
        2 => [None, before_last],
        _ => [before_last, last].map(|axis| axis.filter(|&axis| view.dims[axis] > 1)),
    }
}

impl QueryBlock {
    fn all(attention: &Attention, operands: &[&View]) -> Vec<Self> {
        let [queries, keys] = [0, 2].map(|number| operands[number].dims[operands[number].dims.len() - 2]);
        let block = |start: usize| {
            let queries = start..queries.min(start + attention.block);
            Self { keys: attention.band.keys_for(&queries, keys), queries }
        };
        (0..queries).step_by(attention.block).map(block).collect()
    }

    /// Its part of a view that lies as the operand of this number does.
    fn part(&self, number: usize, view: &View) -> View {
        let cuts = axes_of(number, view).into_iter().zip([&self.queries, &self.keys]);
        cuts.fold(view.clone(), |view, (axis, range)| match axis {
            Some(axis) => view.along(axis, range.start as isize, 1, range.len()),
            None => view,
        })
    }
}

/// The operands of one block, and its scores before each adjustment and after the last.
struct Scores<'a> {
    attention: &'a Attention,
    operands: Vec<View>,
    mask: Vec<View>,
    steps: Vec<View>,
}

impl<'a> Scores<'a> {
    fn new(
        w: &mut Writer,
        attention: &'a Attention,
        operands: &[&View],
        mask: &[View],
        block: &QueryBlock,
    ) -> Self {
        let operands =
            Vec::from_iter(operands.iter().enumerate().map(|(number, view)| block.part(number, view)));
        let mask = mask.iter().map(|view| block.part(OWN_OPERANDS, view)).collect();
        let mut scores =
            Self { attention, steps: vec![product(w, &operands[0], &operands[1], None)], operands, mask };
        for (step, adjustment) in attention.adjustments.iter().enumerate() {
            let value = adjustment.function.value;
            let adjusted =
                w.map(&scores.of_step(step), |v| value(Point::new(v, v.len(), adjustment.settings)));
            scores.steps.push(adjusted);
        }
        scores
    }

    fn of_step(&self, step: usize) -> Vec<&View> {
        self.attention.arguments(step, &self.steps[step], &self.operands[OWN_OPERANDS..])
    }

    fn adjusted(&self) -> &View {
        &self.steps[self.steps.len() - 1]
    }

    fn exponentials(&self, w: &mut Writer, peak: &View) -> View {
        w.map(&[self.adjusted(), peak], |v| v[0].minus_as_rounded(v[1]).exp())
    }

    /// With dropout's mask applied, which is its own transpose.
    fn dropped(&self, w: &mut Writer, x: &View) -> View {
        match self.attention.dropout.filter(|_| !self.mask.is_empty()) {
            Some(dropout) => w.map(&Vec::from_iter([x].into_iter().chain(&self.mask)), |v| {
                v[0] * mask_factor(&v[1..], dropout.ratio)
            }),
            None => x.clone(),
        }
    }

    /// The gradient of an adjustment's operand, summed to `dims`.
    fn pull(
        &self,
        w: &mut Writer,
        (step, argument): (usize, usize),
        g: &View,
        dims: &[usize],
        rows: bool,
    ) -> View {
        let adjustment = &self.attention.adjustments[step];
        let out = &self.steps[step + 1];
        let rule = adjustment.function.pulls[argument].expect("the operand is differentiable");
        let views = [self.of_step(step), vec![out, out, g]].concat();
        sum_to(w, dims, rows, &views, |v| {
            rule(Point::new(v, adjustment.function.arity(), adjustment.settings))
        })
    }
}

/// With the `keys` of its mask, dropout acts.
pub(crate) fn forward(
    w: &mut Writer,
    attention: &Attention,
    operands: &[&View],
    keys: &[View],
) -> (View, Attended) {
    let mut kept = Attended::default();
    if !keys.is_empty() {
        let dims =
            shapes::product(&operands[0].dims, &operands[1].dims).expect("the graph checked the shapes");
        kept.mask = mask_operands(&dims, keys);
    }
    let &[.., features, key_count] = &operands[1].dims[..] else { unreachable!("the keys are matrices") };
    let mut parts = Vec::new();
    for block in QueryBlock::all(attention, operands) {
        let scores = Scores::new(w, attention, operands, &kept.mask, &block);
        let along_keys = [scores.adjusted().dims.len() - 1];
        let peak = w.fold(Over::max(&along_keys), &[scores.adjusted()], |v| v[0].max(-OVERFLOW));
        let exponentials = scores.exponentials(w, &peak);
        let mass = w.fold(Over::sum(&along_keys), &[&exponentials], |v| v[0]);
        // A query that may attend to nothing gets no weights, as in PyTorch.
        let inverse_mass = w.map(&[&mass], |v| 1.0 / v[0].select(v[0], 1.0));
        let weights = w.map(&[&exponentials, &inverse_mass], |v| v[0] * v[1]);
        let dropped = scores.dropped(w, &weights);
        // With the heads side by side as the queries have them, joining the heads moves no data.
        parts.push(product(w, &dropped, &scores.operands[2], Some(&scores.operands[0])));
        kept.blocks.push(match has_few_keys(key_count, features) {
            true => KeptOfBlock::Weights(weights),
            false => KeptOfBlock::Totals { peak, inverse_mass },
        });
    }
    let result = joined(w, parts[0].dims.len() - 2, &parts);
    kept.fused = Fused::new(w, attention, operands, &kept.mask)
        .map(|fused| [fused.forward(w, &result), result.clone()]);
    (result, kept)
}

/// The gradients of the `wanted` operands: each one's number, and whether it is summed over the rows.
pub(crate) fn backward(
    w: &mut Writer,
    attention: &Attention,
    (operands, kept): (&[&View], &Attended),
    wanted: &[(usize, bool)],
    g: &View,
) -> Vec<View> {
    let mut parts: Vec<Vec<View>> = vec![Vec::new(); wanted.len()];
    for (block, of_block) in QueryBlock::all(attention, operands).iter().zip(&kept.blocks) {
        let scores = Scores::new(w, attention, operands, &kept.mask, block);
        let own = &scores.operands;
        let g = block.part(0, g);
        let weights = match of_block {
            KeptOfBlock::Weights(weights) => weights.clone(),
            KeptOfBlock::Totals { peak, inverse_mass } => {
                let exponentials = scores.exponentials(w, peak);
                w.map(&[&exponentials, inverse_mass], |v| v[0] * v[1])
            }
        };
        let mixing = [&scores.dropped(w, &weights), &own[2]];
        let to_dropped = product_gradient(w, mixing, 0, &g, false);
        let to_weights = scores.dropped(w, &to_dropped);
        // For each of the block's scores, from the last to the first.
        let mut to_scores = vec![softmax_gradient(w, &to_weights, &weights, weights.dims.len() - 1)];
        for (step, adjustment) in attention.adjustments.iter().enumerate().rev() {
            to_scores
                .insert(0, scores.pull(w, (step, adjustment.scores), &to_scores[0], &weights.dims, false));
        }
        for (parts, &(operand, rows)) in parts.iter_mut().zip(wanted) {
            let mut gradient =
                match operand.checked_sub(OWN_OPERANDS).and_then(|at| attention.extras().nth(at)) {
                    Some(extra) => scores.pull(w, extra, &to_scores[extra.0 + 1], &own[operand].dims, rows),
                    None if operand == 2 => product_gradient(w, mixing, 1, &g, rows),
                    None => product_gradient(w, [&own[0], &own[1]], operand, &to_scores[0], rows),
                };
            let [of_queries, of_keys] = axes_of(operand, operands[operand]);
            if let Some(axis) = of_keys {
                gradient =
                    gradient.along(axis, -(block.keys.start as isize), 1, operands[operand].dims[axis]);
            }
            let sum = parts.pop_if(|_| of_queries.is_none());
            parts.push(sum.map_or(gradient.clone(), |sum| w.map(&[&sum, &gradient], |v| v[0] + v[1])));
        }
    }
    let whole = |parts: &Vec<View>| {
        let gradient = joined(w, parts[0].dims.len().saturating_sub(2), parts);
        w.unguarded(&gradient)
    };
    let gradients = Vec::from_iter(parts.iter().map(whole));

    // The gradient of a bias or a scale needs the plain scores anyway.
    if let Some(saved) =
        kept.fused.as_ref().filter(|_| wanted.iter().all(|&(operand, _)| operand < OWN_OPERANDS))
        && let Some(fused) = Fused::new(w, attention, operands, &kept.mask)
    {
        fused.backward(w, saved, g, wanted.iter().map(|&(operand, _)| operand).zip(&gradients));
    }
    gradients
}
