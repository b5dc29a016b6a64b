//! The layout of attention, whose scores pass through some element-wise functions before their softmax.
//!
//! The operands are the queries […, queries, depth], the transposed keys […, depth, keys], the values
//! […, keys, width], and then the other operands of each adjustment in turn.

use super::function::Function;
use crate::program::attending::Band;

/// The queries, the keys and the values.
pub(crate) const OWN_OPERANDS: usize = 3;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Attention {
    pub adjustments: Vec<Adjustment>,
    pub dropout: Option<Dropout>,
    /// All scores outside it are masked.
    pub band: Band,
    /// The most queries whose scores are formed at a time.
    pub block: usize,
}

/// That of the weights, as in [`Op::Dropout`](super::Op::Dropout).
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Dropout {
    pub ratio: f64,
    pub stream: usize,
}

/// A scale, a bias, a mask or a cap. Its function has no kink.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Adjustment {
    pub function: &'static Function,
    pub settings: [f64; 2],
    /// Which of the function's operands the scores are.
    pub scores: usize,
}

impl Attention {
    /// For each operand after the values: the number of its adjustment, and its number there.
    pub fn extras(&self) -> impl Iterator<Item = (usize, usize)> {
        self.adjustments.iter().enumerate().flat_map(|(step, adjustment)| {
            let others = (0..adjustment.function.arity()).filter(|&argument| argument != adjustment.scores);
            others.map(move |argument| (step, argument))
        })
    }

    /// The operands of one adjustment, from the scores before it and the operands after the values.
    pub fn arguments<'a, T>(&self, step: usize, scores: &'a T, extras: &'a [T]) -> Vec<&'a T> {
        let own = self.extras().zip(extras).filter(|(extra, _)| extra.0 == step);
        let mut arguments = Vec::from_iter(own.map(|(_, argument)| argument));
        arguments.insert(self.adjustments[step].scores, scores);
        arguments
    }

    pub fn is_differentiable(&self, operand: usize) -> bool {
        let extra = operand.checked_sub(OWN_OPERANDS).and_then(|extra| self.extras().nth(extra));
        extra.is_none_or(|(step, argument)| self.adjustments[step].function.pulls[argument].is_some())
    }
}
