//! The losses: their value, and ∂loss/∂output, from which G is formed.

use std::fmt;
use std::str::FromStr;

use crate::base::{Error, Result};
use crate::program::formula::Expr;
use crate::program::{Over, View, Writer};

/// What is differentiated. The definitions are PyTorch's, with its mean over all elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loss {
    /// The squared difference.
    Mse,
    /// The absolute difference.
    L1,
    /// Half the squared difference up to 1, linear beyond.
    Huber,
    /// Cross-entropy of logits, with the classes on axis 1. Targets are class numbers.
    CrossEntropy,
    /// Binary cross-entropy of logits. Targets lie between 0 and 1.
    Bce,
    /// A loss of the caller's own, who gives ∂loss/∂output in place of the target. The value
    /// reported is the sum of that times the output, which has the same gradient.
    OutputGradient,
}

const NAMES: [(Loss, &str); 5] = [
    (Loss::Mse, "mse"),
    (Loss::L1, "l1"),
    (Loss::Huber, "huber"),
    (Loss::CrossEntropy, "cross-entropy"),
    (Loss::Bce, "bce"),
];

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES.iter().find(|(loss, _)| loss == self).map_or("output-gradient", |(_, name)| name))
    }
}

impl FromStr for Loss {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        NAMES.iter().find(|(_, name)| *name == text).map(|(loss, _)| *loss).ok_or_else(|| {
            Error::Options(format!(
                "unknown loss \"{text}\"; the losses are {}",
                NAMES.map(|(_, name)| name).join(", ")
            ))
        })
    }
}

/// `sum`'s share of the mean over a batch with `count` terms a row.
fn mean(sum: Expr<'_>, count: usize) -> Expr<'_> {
    sum * (1.0 / (sum.batch_rows() * count as f64))
}

impl Loss {
    /// The target's axes for an output with these. Cross-entropy's class axis has length 1.
    pub(crate) fn target_dims(self, output: &[usize]) -> Result<Vec<usize>> {
        match (self, output) {
            (Self::CrossEntropy, [rows, 2..=usize::MAX, rest @ ..]) => Ok([&[*rows, 1], rest].concat()),
            (Self::CrossEntropy, _) => Err(Error::Options(format!(
                "cross-entropy needs two or more classes on axis 1, but a row of the output has shape {:?}; \
                 for one logit use bce",
                output.get(1..).unwrap_or_default()
            ))),
            _ => Ok(output.to_vec()),
        }
    }

    /// Writes the loss and ∂loss/∂output.
    pub(crate) fn write(self, w: &mut Writer, output: &View, target: &View) -> (View, View) {
        w.label = "loss".into();
        let (pair, count) = ([output, target], target.len());
        let mut plain = |value: for<'a> fn(Expr<'a>, Expr<'a>) -> Expr<'a>,
                         slope: for<'a> fn(Expr<'a>, Expr<'a>) -> Expr<'a>| {
            (
                w.total(&pair, |v| mean(value(v[0], v[1]), count)),
                w.map(&pair, |v| mean(slope(v[0], v[1]), count)),
            )
        };
        match self {
            Self::Mse => plain(|y, t| (y - t) * (y - t), |y, t| 2.0 * (y - t)),
            Self::Huber => plain(
                |y, t| {
                    let gap = (y - t).abs();
                    gap.below(1.0).select(0.5 * gap * gap, gap - 0.5)
                },
                |y, t| (y - t).max(-1.0).min(1.0),
            ),
            // Written by the two outcomes, so that nothing cancels when the model is sure and right.
            Self::Bce => plain(
                |y, t| t * (-y).softplus() + (1.0 - t) * y.softplus(),
                |y, t| (1.0 - t) * y.sigmoid() - t * (-y).sigmoid(),
            ),
            Self::L1 => {
                let sign = w.kink(&pair, |v| (v[0] - v[1]).sign(), |v| v[0] - v[1]);
                (w.total(&pair, |v| mean((v[0] - v[1]).abs(), count)), w.map(&[&sign], |v| mean(v[0], count)))
            }
            Self::CrossEntropy => cross_entropy(w, output, target),
            Self::OutputGradient => (w.total(&pair, |v| v[0] * v[1]), target.clone()),
        }
    }
}

/// The other classes' mass is summed apart from the right class's. So a loss or a gradient near
/// zero keeps its digits, where log Σ exp and p − 1 would round to 0.
fn cross_entropy(w: &mut Writer, logits: &View, class: &View) -> (View, View) {
    let count = class.len();
    let index = View::index(&logits.dims, 1);
    let peak = w.fold(Over::max(&[1]), &[logits], |v| v[0]);
    let views = [logits, &peak, &index, class];
    let own = w.fold(Over::sum(&[1]), &views, |v| v[2].equals(v[3]).select(v[0] - v[1], 0.0));
    let others = w.fold(Over::sum(&[1]), &views, |v| v[2].equals(v[3]).select(0.0, (v[0] - v[1]).exp()));
    let loss = w.total(&[&own, &others], |v| {
        mean(v[0].equals(0.0).select(v[1].log_1p(), (v[0].exp() + v[1]).log() - v[0]), count)
    });
    let seed = w.map(&[logits, &peak, &index, class, &own, &others], |v| {
        mean(v[2].equals(v[3]).select(-v[5], (v[0] - v[1]).exp()) / (v[4].exp() + v[5]), count)
    });
    (loss, seed)
}
