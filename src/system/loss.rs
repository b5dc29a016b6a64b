//! The losses: their value, and ∂loss/∂output, from which G is formed.

use std::fmt;
use std::str::FromStr;

use crate::base::{Array, Error, Result};
use crate::program::formula::Expr;
use crate::program::{Over, View, Writer};

/// What is differentiated. The definitions are PyTorch's, with its mean over all elements. The relative ones are
/// tiny-cuda-nn's: their divisor counts as a constant, so that noisy targets bias no gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Loss {
    /// The squared difference.
    Mse,
    /// The absolute difference.
    L1,
    /// Half the squared difference up to 1, linear beyond.
    Huber,
    /// Cross-entropy of the logits: the output, or what a last softmax takes. Targets are class numbers, of which −100
    /// is ignored, or a share for each class. See also [`Options::class_axis`](crate::Options::class_axis).
    CrossEntropy,
    /// Binary cross-entropy of the logits: the output, or what a last sigmoid takes. Targets lie between 0 and 1.
    Bce,
    /// A loss of the caller's own, who gives ∂loss/∂output in place of the target. The value
    /// reported is the sum of that times the output, which has the same gradient.
    OutputGradient,
    /// |y − t| / (|y| + 0.01), for the output y and the target t.
    RelativeL1,
    /// (y − t)² / (y² + 0.01).
    RelativeL2,
    /// The same with the luminance of y in the divisor. The last axis holds red, green and blue.
    RelativeL2Luminance,
    /// |y − t| / (|t| + 0.01).
    Mape,
    /// |y − t| / ((|y| + |t|) / 2 + 0.01).
    Smape,
}

/// Keeps the divisor of a relative loss from 0.
const FLOOR: f64 = 0.01;
/// The parts of red, green and blue in the luminance, by ITU-R BT.601.
const LUMA: [f64; 3] = [0.299, 0.587, 0.114];

const NAMES: [(Loss, &str); 10] = [
    (Loss::Mse, "mse"),
    (Loss::L1, "l1"),
    (Loss::Huber, "huber"),
    (Loss::CrossEntropy, "cross-entropy"),
    (Loss::Bce, "bce"),
    (Loss::RelativeL1, "relative-l1"),
    (Loss::RelativeL2, "relative-l2"),
    (Loss::RelativeL2Luminance, "relative-l2-luminance"),
    (Loss::Mape, "mape"),
    (Loss::Smape, "smape"),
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
pub(super) fn mean(sum: Expr<'_>, count: usize) -> Expr<'_> {
    sum * (1.0 / (sum.batch_rows() * count as f64))
}

/// The label that cross-entropy leaves out, as in PyTorch.
pub(crate) const IGNORED: f32 = -100.0;

/// An output that the loss is taken of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Goal {
    pub output: usize,
    pub form: Form,
}

/// What a target holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Form {
    /// A number for each of the output's.
    Values,
    /// Class numbers for the logits along an axis, some of which may be [`IGNORED`].
    Classes { axis: usize, ignores: bool },
    /// A share for each class.
    Shares { axis: usize },
}

impl Form {
    /// The axis of the classes.
    pub fn axis(&self) -> Option<usize> {
        match *self {
            Self::Values => None,
            Self::Classes { axis, .. } | Self::Shares { axis } => Some(axis),
        }
    }

    pub fn ignores(&self) -> bool {
        matches!(self, Self::Classes { ignores: true, .. })
    }

    /// The target's axes for an output with these.
    pub fn target_dims(self, output: &[usize]) -> Vec<usize> {
        let mut dims = output.to_vec();
        if let Self::Classes { axis, .. } = self {
            dims[axis] = 1;
        }
        dims
    }

    /// The terms of the mean, for a target of this shape.
    pub fn terms(self, target: &[usize]) -> usize {
        let all: usize = target.iter().product();
        if let Self::Shares { axis } = self { all / target[axis] } else { all }
    }

    /// Those of them that are not ignored.
    pub fn counted(self, target: &Array) -> usize {
        match self.ignores() {
            true => target.values().iter().filter(|&&label| label != IGNORED).count(),
            false => self.terms(target.shape()),
        }
    }
}

impl Loss {
    /// Whether it tells classes apart.
    pub(crate) fn classifies(self) -> bool {
        matches!(self, Self::CrossEntropy | Self::Bce)
    }

    /// Writes the loss's terms and ∂loss/∂output. `scale` multiplies both, where labels are ignored.
    pub(crate) fn write(
        self,
        w: &mut Writer,
        form: Form,
        output: &View,
        target: &View,
        scale: Option<&View>,
    ) -> (View, View) {
        let pair = [output, target];
        let count = target.len();
        let mut plain = |value: for<'a> fn(Expr<'a>, Expr<'a>) -> Expr<'a>,
                         slope: for<'a> fn(Expr<'a>, Expr<'a>) -> Expr<'a>| {
            (
                w.map(&pair, |v| mean(value(v[0], v[1]), count)),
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
                (w.map(&pair, |v| mean((v[0] - v[1]).abs(), count)), w.map(&[&sign], |v| mean(v[0], count)))
            }
            Self::CrossEntropy => match form {
                Form::Shares { axis } => soft_cross_entropy(w, output, target, axis),
                _ => cross_entropy(w, output, target, form.axis().unwrap_or(1), scale),
            },
            Self::OutputGradient => (w.map(&pair, |v| v[0] * v[1]), target.clone()),
            Self::RelativeL1 => Self::L1.relative(w, pair, &pair, |v| v[0].abs()),
            Self::Mape => Self::L1.relative(w, pair, &pair, |v| v[1].abs()),
            Self::Smape => Self::L1.relative(w, pair, &pair, |v| 0.5 * (v[0].abs() + v[1].abs())),
            Self::RelativeL2 => Self::Mse.relative(w, pair, &pair, |v| v[0] * v[0]),
            Self::RelativeL2Luminance => {
                let colours = [0, 1, 2].map(|colour| output.along(output.dims.len() - 1, colour, 1, 1));
                Self::Mse.relative(w, pair, &colours.each_ref(), |v| {
                    let luminance = LUMA[0] * v[0] + LUMA[1] * v[1] + LUMA[2] * v[2];
                    luminance * luminance
                })
            }
        }
    }

    /// This loss over a `size` of some views.
    fn relative(
        self,
        w: &mut Writer,
        [output, target]: [&View; 2],
        views: &[&View],
        size: for<'a> fn(&[Expr<'a>]) -> Expr<'a>,
    ) -> (View, View) {
        let (terms, seed) = self.write(w, Form::Values, output, target, None);
        let divisor = w.map(views, |v| size(v) + FLOOR);
        let divisor = w.detached(&divisor);
        [terms, seed].map(|view| w.map(&[&view, &divisor], |v| v[0] / v[1])).into()
    }

    /// Whether it is the same in any unit of the targets, but for the floor of its divisor.
    pub(crate) fn is_relative(self) -> bool {
        matches!(
            self,
            Self::RelativeL1 | Self::RelativeL2 | Self::RelativeL2Luminance | Self::Mape | Self::Smape
        )
    }
}

/// The other classes' mass is summed apart from the right class's. So a loss or a gradient near
/// zero keeps its digits, where log Σ exp and p − 1 would round to 0.
fn cross_entropy(
    w: &mut Writer,
    logits: &View,
    class: &View,
    axis: usize,
    scale: Option<&View>,
) -> (View, View) {
    /// A term's part in the mean. With a scale, `rest` has the label and that scale.
    fn weighted<'a>(term: Expr<'a>, count: usize, rest: &[Expr<'a>]) -> Expr<'a> {
        match *rest {
            // A NaN from an ignored place still shows, since the weights' gradients would have it.
            [class, scale] => class
                .equals(f64::from(IGNORED))
                .select(term.nan().select(term, 0.0), mean(term, count) * scale),
            _ => mean(term, count),
        }
    }
    let count = class.len();
    let along = [axis];
    let rest = scale.map_or(Vec::new(), |scale| vec![class, scale]);
    let index = View::index(&logits.dims, axis);
    let peak = w.fold(Over::max(&along), &[logits], |v| v[0]);
    let views = [logits, &peak, &index, class];
    let class_logit =
        w.fold(Over::sum(&along), &views, |v| v[2].equals(v[3]).select(v[0].minus_as_rounded(v[1]), 0.0));
    let others = w.fold(Over::sum(&along), &views, |v| {
        v[2].equals(v[3]).select(0.0, v[0].minus_as_rounded(v[1]).exp())
    });
    let loss = w.map(&[&[&class_logit, &others], &rest[..]].concat(), |v| {
        weighted(v[0].equals(0.0).select(v[1].log_1p(), (v[0].exp() + v[1]).log() - v[0]), count, &v[2..])
    });
    let seed = w.map(&[&views[..], &[&class_logit, &others], &rest[..]].concat(), |v| {
        weighted(
            v[2].equals(v[3]).select(-v[5], v[0].minus_as_rounded(v[1]).exp()) / (v[4].exp() + v[5]),
            count,
            &v[6..],
        )
    });
    (loss, seed)
}

/// −Σ t · log p, whose gradient is p · Σ t − t.
pub(super) fn soft_cross_entropy(w: &mut Writer, logits: &View, shares: &View, axis: usize) -> (View, View) {
    let count = Form::Shares { axis }.terms(&shares.dims);
    let along = [axis];
    let peak = w.fold(Over::max(&along), &[logits], |v| v[0]);
    let mass = w.fold(Over::sum(&along), &[logits, &peak], |v| v[0].minus_as_rounded(v[1]).exp());
    let whole = w.fold(Over::sum(&along), &[shares], |v| v[0]);
    let views = [logits, &peak, &mass, shares, &whole];
    // A class with no share may be masked by −∞.
    let loss = w.map(&views, |v| {
        mean(v[3] * v[2].log() - v[3].select(v[3] * v[0].minus_as_rounded(v[1]), 0.0), count)
    });
    (loss, w.map(&views, |v| mean(v[0].minus_as_rounded(v[1]).exp() / v[2] * v[4] - v[3], count)))
}
