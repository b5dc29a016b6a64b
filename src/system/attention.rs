//! Attention as instructions, for a block of queries at a time.
//!
//! The forward pass keeps each query's largest score and the sum of its exponentials. The backward pass forms
//! the scores again from those. They stay apart, since a mask of −10³⁸ would swallow the logarithm of the sum.

use super::derivatives::{softmax_gradient, sum_to};
use super::forward::joined;
use super::products::{product, product_gradient};
use crate::graph::attention::{Attention, OWN_OPERANDS};
use crate::graph::function::Point;
use crate::program::formula::OVERFLOW;
use crate::program::{Over, View, Writer};

/// The operands of one block, and its scores before each adjustment and after the last.
struct QueryBlock<'a> {
    attention: &'a Attention,
    operands: Vec<View>,
    scores: Vec<View>,
}

/// Whether an operand has an entry for each query, on its last axis but one.
fn has_queries(number: usize, view: &View) -> bool {
    number == 0 || number >= OWN_OPERANDS && view.dims.len() > 1 && view.dims[view.dims.len() - 2] > 1
}

/// A block's part of a view that has an entry for each query.
fn part(attention: &Attention, view: &View, block: usize) -> View {
    let axis = view.dims.len() - 2;
    let start = block * attention.block;
    view.along(axis, start as isize, 1, attention.block.min(view.dims[axis] - start))
}

fn count(attention: &Attention, queries: &View) -> usize {
    queries.dims[queries.dims.len() - 2].div_ceil(attention.block)
}

impl<'a> QueryBlock<'a> {
    fn new(w: &mut Writer, attention: &'a Attention, operands: &[&View], block: usize) -> Self {
        let block_part = |(number, &view): (usize, &&View)| match has_queries(number, view) {
            true => part(attention, view, block),
            false => view.clone(),
        };
        let operands: Vec<View> = operands.iter().enumerate().map(block_part).collect();
        let mut block =
            Self { attention, scores: vec![product(w, &operands[0], &operands[1], None)], operands };
        for (step, adjustment) in attention.adjustments.iter().enumerate() {
            let function = adjustment.function;
            let settings = adjustment.settings;
            let adjusted =
                w.map(&block.of_step(step), |v| (function.value)(Point::new(v, v.len(), settings)));
            block.scores.push(adjusted);
        }
        block
    }

    /// The operands of an adjustment.
    fn of_step(&self, step: usize) -> Vec<&View> {
        let extras = self.attention.extras().zip(&self.operands[OWN_OPERANDS..]);
        let mut views: Vec<&View> =
            extras.filter(|(extra, _)| extra.0 == step).map(|(_, view)| view).collect();
        views.insert(self.attention.adjustments[step].scores, &self.scores[step]);
        views
    }

    fn adjusted(&self) -> &View {
        &self.scores[self.scores.len() - 1]
    }

    /// A query that may attend to nothing gets no weights, as in PyTorch.
    fn weights(&self, w: &mut Writer, [peak, mass]: &[View; 2]) -> View {
        w.map(&[self.adjusted(), peak, mass], |v| v[0].minus_as_rounded(v[1]).exp() / v[2].select(v[2], 1.0))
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
        let out = &self.scores[step + 1];
        let rule = adjustment.function.pulls[argument].expect("the operand is differentiable");
        let views = [self.of_step(step), vec![out, out, g]].concat();
        sum_to(w, dims, rows, &views, |v| {
            rule(Point::new(v, adjustment.function.arity(), adjustment.settings))
        })
    }
}

/// The result, and for each block the peaks and the masses.
pub(super) fn forward(w: &mut Writer, attention: &Attention, operands: &[&View]) -> (View, Vec<View>) {
    let mut parts = Vec::new();
    let mut saved = Vec::new();
    for number in 0..count(attention, operands[0]) {
        let block = QueryBlock::new(w, attention, operands, number);
        let scores = block.adjusted();
        let keys = [block.adjusted().dims.len() - 1];
        let peak = w.fold(Over::max(&keys), &[scores], |v| v[0].max(-OVERFLOW));
        let mass = w.fold(Over::sum(&keys), &[scores, &peak], |v| v[0].minus_as_rounded(v[1]).exp());
        let kept = [peak, mass];
        let weights = block.weights(w, &kept);
        // With the heads side by side as the queries have them, joining the heads moves no data.
        parts.push(product(w, &weights, operands[2], Some(&block.operands[0])));
        saved.extend(kept);
    }
    (joined(w, parts[0].dims.len() - 2, &parts), saved)
}

/// The gradients of the `wanted` operands: each one's number, and whether it is summed over the rows.
pub(super) fn backward(
    w: &mut Writer,
    attention: &Attention,
    (operands, saved): (&[&View], &[View]),
    wanted: &[(usize, bool)],
    g: &View,
) -> Vec<View> {
    let mut parts: Vec<Vec<View>> = vec![Vec::new(); wanted.len()];
    for (number, kept) in saved.as_chunks().0.iter().enumerate() {
        let block = QueryBlock::new(w, attention, operands, number);
        let g = part(attention, g, number);
        let weights = block.weights(w, kept);
        let mixing = [&weights, operands[2]];
        let to_weights = product_gradient(w, mixing, 0, &g, false);
        // For each of the block's scores, from the last to the first.
        let mut to_scores = vec![softmax_gradient(w, &to_weights, &weights, weights.dims.len() - 1)];
        for (step, adjustment) in attention.adjustments.iter().enumerate().rev() {
            to_scores
                .insert(0, block.pull(w, (step, adjustment.scores), &to_scores[0], &weights.dims, false));
        }
        for (parts, &(operand, rows)) in parts.iter_mut().zip(wanted) {
            let block_operands = &block.operands;
            let gradient = match operand.checked_sub(OWN_OPERANDS).and_then(|at| attention.extras().nth(at)) {
                Some(extra) => {
                    block.pull(w, extra, &to_scores[extra.0 + 1], &block_operands[operand].dims, rows)
                }
                None if operand == 2 => product_gradient(w, mixing, 1, &g, rows),
                None => product_gradient(
                    w,
                    [&block_operands[0], &block_operands[1]],
                    operand,
                    &to_scores[0],
                    rows,
                ),
            };
            let sum = parts.pop_if(|_| !has_queries(operand, operands[operand]));
            parts.push(sum.map_or(gradient.clone(), |sum| w.map(&[&sum, &gradient], |v| v[0] + v[1])));
        }
    }
    parts.iter().map(|parts| joined(w, parts[0].dims.len().saturating_sub(2), parts)).collect()
}
