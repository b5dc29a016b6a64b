//! The element-wise functions. A row gives a function's ONNX name, its value, its derivatives and what
//! the audit knows of it. Derivatives at kinks are PyTorch's.
//!
//! To add a function, write its row here and one value in `tests/function_values.rs`.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2};

use super::function::{Function, Gain, Peak, comparison, row, steps};
use crate::program::formula::Expr;

#[rustfmt::skip]
pub(crate) static FUNCTIONS: &[Function] = &[
    row("Add", |p| p.x + p.y, &[Some(|p| p.g), Some(|p| p.g)]).gain(Gain::Sum).peak(Peak::Sum),
    row("Sub", |p| p.x - p.y, &[Some(|p| p.g), Some(|p| -p.g)]).gain(Gain::Sum).peak(Peak::Sum),
    row("Mul", |p| p.x * p.y, &[Some(|p| p.g * p.y), Some(|p| p.g * p.x)])
        .gain(Gain::Product).peak(Peak::Product),
    row("Div", |p| p.x.quotient(p.y), &[Some(|p| p.g / p.y), Some(|p| -p.g * (p.x.quotient(p.y) / p.y))])
        .gain(Gain::Quotient),
    row("Pow", |p| p.x.pow(p.y), &[
        Some(|p| p.y.select(p.g.select(p.g * p.y * p.x.pow(p.y - 1.0), 0.0), 0.0)),
        Some(|p| (p.x.equals(0.0) * p.y.at_least(0.0)).select(0.0, p.g * p.out * p.x.log())),
    ]),
    row("Neg", |p| -p.x, &[Some(|p| -p.g)]).slope(|_| 1.0).peak(Peak::Operand),
    row("Reciprocal", |p| 1.0 / p.x, &[Some(|p| -p.g * p.out * p.out)]),
    // No gradient stays none, also where the slope is infinite.
    row("Sqrt", |p| p.x.sqrt(), &[Some(|p| p.g.select(p.g / (2.0 * p.out), 0.0))]),
    // The root that ends a norm, whose slope at 0 counts as 0.
    row("NormRoot", |p| p.x.pow(1.0 / p.y), &[Some(|p| p.x.equals(0.0).select(0.0, p.g * p.out / (p.y * p.x))),
        Some(|p| p.x.equals(0.0).select(0.0, -p.g * p.out * p.x.log() / (p.y * p.y)))]).internal(),
    row("NormSqrt", |p| p.x.sqrt(), &[Some(|p| p.x.equals(0.0).select(0.0, p.g / (2.0 * p.out)))]).internal(),
    row("Exp", |p| p.x.exp(), &[Some(|p| p.g * p.out)]),
    row("Log", |p| p.x.log(), &[Some(|p| p.g / p.x)]),
    row("Sin", |p| p.x.sin(), &[Some(|p| p.g * p.x.cos())]).slope(|_| 1.0).peak(Peak::One),
    row("Cos", |p| p.x.cos(), &[Some(|p| -p.g * p.x.sin())]).slope(|_| 1.0).peak(Peak::One),
    row("Tan", |p| p.x.sin() / p.x.cos(), &[Some(|p| p.g * (1.0 + p.out * p.out))]),
    row("Asin", |p| 2.0 * (p.x / (1.0 + cosine_of(p.x))).atan(), &[Some(|p| p.g / cosine_of(p.x))]),
    row("Acos", |p| 2.0 * ((1.0 - p.x) / (1.0 + p.x)).sqrt().atan(), &[Some(|p| -p.g / cosine_of(p.x))]),
    row("Atan", |p| p.x.atan(), &[Some(|p| p.g / (1.0 + p.x * p.x))]).slope(|_| 1.0).saturates(|_| 1.0),
    row("Sinh", |p| 0.5 * (p.x.exp_m1() - (-p.x).exp_m1()), &[Some(|p| p.g * 0.5 * (p.x.exp() + (-p.x).exp()))]),
    row("Cosh", |p| 0.5 * (p.x.exp() + (-p.x).exp()), &[Some(|p| p.g * 0.5 * (p.x.exp_m1() - (-p.x).exp_m1()))]),
    row("Asinh", |p| p.x.sign() * area(p.x.abs(), p.x.abs() + p.x * p.x / (1.0 + (1.0 + p.x * p.x).sqrt())),
        &[Some(|p| p.g / p.x.abs().above(FAR).select(p.x.abs(), (1.0 + p.x * p.x).sqrt()))]).slope(|_| 1.0),
    row("Acosh", |p| area(p.x, p.x - 1.0 + (p.x - 1.0).sqrt() * (p.x + 1.0).sqrt()),
        &[Some(|p| p.g / ((p.x - 1.0).sqrt() * (p.x + 1.0).sqrt()))]),
    row("Atanh", |p| 0.5 * (p.x.log_1p() - (-p.x).log_1p()), &[Some(|p| p.g / ((1.0 - p.x) * (1.0 + p.x)))]),
    row("Erf", |p| p.x.erf(), &[Some(|p| p.g * FRAC_2_SQRT_PI * (-p.x * p.x).exp())])
        .slope(|_| FRAC_2_SQRT_PI).peak(Peak::One).saturates(|_| FRAC_2_SQRT_PI),
    row("Tanh", |p| p.x.tanh(), &[Some(|p| p.g * (4.0 * (2.0 * p.x).sigmoid_slope()))])
        .slope(|_| 1.0).peak(Peak::One).saturates(|_| 1.0),
    row("Sigmoid", |p| p.x.sigmoid(), &[Some(|p| p.g * p.x.sigmoid_slope())])
        .slope(|_| 0.25).peak(Peak::One).saturates(|_| 0.25).gates(1.1),
    row("Softplus", |p| p.x.softplus(), &[Some(|p| p.g * p.x.sigmoid())]).slope(|_| 1.0).dies(|_| 1.0),
    row("Softsign", |p| p.x / (1.0 + p.x.abs()), &[Some(|p| p.g / (1.0 + p.x.abs()) / (1.0 + p.x.abs()))])
        .slope(|_| 1.0).peak(Peak::One).saturates(|_| 1.0),
    row("Swish", |p| p.x * (p.x * p.settings[0]).sigmoid(), &[Some(|p| {
        let logit = p.x * p.settings[0];
        p.g * (logit.sigmoid() + logit * logit.sigmoid_slope())
    })]).settings(&[("alpha", 1.0)]).slope(|_| 1.1).peak(Peak::Operand).dies(|_| 1.0),
    row("Gelu", |p| p.x * normal_cdf(p.x), &[Some(|p| p.g * (normal_cdf(p.x) + p.x * normal_density(p.x)))])
        .slope(|_| 1.13).dies(|_| 1.0),
    // ONNX's Gelu with approximate = "tanh".
    row("GeluTanh", |p| p.x * gelu_logit(p.x).0.sigmoid(), &[Some(|p| {
        let (logit, slope) = gelu_logit(p.x);
        p.g * (logit.sigmoid() + p.x * (slope * logit.sigmoid_slope()))
    })]).slope(|_| 1.13).dies(|_| 1.0).internal(),
    // The piece comes from the result, so that the operand need not be kept.
    row("Relu", |p| p.x.max(0.0), &[Some(|p| p.piece.select(p.g, 0.0))]).kink(|p| p.out.above(0.0), |p| p.x)
        .slope(|_| 1.0).peak(Peak::Operand).dies(|_| 1.0),
    row("LeakyRelu", |p| p.x.above(0.0).select(p.x, p.x * p.settings[0]),
        &[Some(|p| p.piece.select(p.g, p.g * p.settings[0]))])
        .settings(&[("alpha", 0.01)]).kink(|p| p.x.above(0.0), |p| p.x)
        .slope(|[alpha, _]| alpha.abs().max(1.0)),
    row("Elu", |p| p.x.above(0.0).select(p.x, p.x.min(0.0).exp_m1() * p.settings[0]),
        &[Some(|p| p.piece.select(p.g, p.g * p.settings[0] * p.x.min(0.0).exp()))])
        .settings(&[("alpha", 1.0)]).kink(|p| p.x.above(0.0), |p| p.x)
        .slope(|[alpha, _]| alpha.abs().max(1.0)).dies(|_| 1.0),
    row("Selu", |p| p.x.above(0.0).select(p.x, p.x.min(0.0).exp_m1() * p.settings[0]) * p.settings[1],
        &[Some(|p| p.piece.select(p.g, p.g * p.settings[0] * p.x.min(0.0).exp()) * p.settings[1])])
        .settings(&[("alpha", 1.6732632423543772), ("gamma", 1.0507009873554805)]).kink(|p| p.x.above(0.0), |p| p.x)
        .slope(|[alpha, gamma]| gamma.abs() * alpha.abs().max(1.0)).dies(|[_, gamma]| gamma.abs()),
    row("Celu", |p| p.x.above(0.0).select(p.x, (p.x.min(0.0) / p.settings[0]).exp_m1() * p.settings[0]),
        &[Some(|p| p.g * (p.x.min(0.0) / p.settings[0]).exp())])
        .settings(&[("alpha", 1.0)]).slope(|[alpha, _]| if alpha > 0.0 { 1.0 } else { f64::INFINITY }).dies(|_| 1.0),
    row("ThresholdedRelu", |p| p.x.constant(p.settings[0]).at_least(p.x).select(0.0, p.x), &[Some(|p| p.piece.select(p.g, 0.0))])
        .settings(&[("alpha", 1.0)]).kink(|p| p.x.above(p.settings[0]), |p| p.x - p.settings[0])
        .peak(Peak::Operand).dies(|_| 1.0),
    row("Shrink", |p| p.x.constant(p.settings[1]).at_least(p.x.abs()).select(0.0, p.x - p.x.sign() * p.settings[0]),
        &[Some(|p| p.piece.select(p.g, 0.0))]).settings(&[("bias", 0.0), ("lambd", 0.5)])
        .kink(|p| p.x.abs().above(p.settings[1]), |p| p.x.abs() - p.settings[1]),
    row("PRelu", |p| p.x.above(0.0).select(p.x, p.x * p.y),
        &[Some(|p| p.piece.select(p.g, p.g * p.y)), Some(|p| p.piece.select(0.0, p.g * p.x))])
        .kink(|p| p.x.above(0.0), |p| p.x).gain(Gain::SlopeInOperand),
    row("Mish", |p| p.x * p.x.softplus().tanh(), &[Some(|p| {
        let soft = p.x.softplus();
        p.g * (soft.tanh() + p.x * (p.x.sigmoid() * 4.0 * (2.0 * soft).sigmoid_slope()))
    })]).slope(|_| 1.09).dies(|_| 1.0),
    row("HardSigmoid", |p| ramp(p.x, p.settings).max(0.0).min(1.0), &[Some(|p| p.piece.equals(1.0).select(p.g * p.settings[0], 0.0))])
        .settings(&[("alpha", 0.2), ("beta", 0.5)])
        .kink(|p| ramp_piece(ramp(p.x, p.settings)), |p| (ramp(p.x, p.settings) - 0.5).abs() - 0.5)
        .slope(|[alpha, _]| alpha.abs()).peak(Peak::One).saturates(|[alpha, _]| alpha.abs()),
    row("HardSwish", |p| p.x * ramp(p.x, [1.0 / 6.0, 0.5]).max(0.0).min(1.0),
        &[Some(|p| p.piece.equals(1.0).select(p.g * (p.x / 3.0 + 0.5), p.piece.select(p.g, 0.0)))])
        .kink(|p| p.x.above(-3.0) + p.x.at_least(3.0), |p| p.x.abs() - 3.0).slope(|_| 1.5).dies(|_| 1.0),
    row("Abs", |p| p.x.abs(), &[Some(|p| p.g * p.piece)]).kink(|p| p.x.sign(), |p| p.x)
        .slope(|_| 1.0).peak(Peak::Operand),
    // A tie shares the gradient equally.
    row("Max", |p| p.x.at_least(p.y).select(p.x, p.y.max(p.x) + not_a_number(p.x)),
        &[Some(|p| share(p.g, p.piece)), Some(|p| share(p.g, -p.piece))])
        .kink(|p| p.x.above(p.y) - p.x.below(p.y), |p| p.x - p.y).gain(Gain::Choice),
    row("Min", |p| p.y.at_least(p.x).select(p.x, p.y.min(p.x) + not_a_number(p.x)),
        &[Some(|p| share(p.g, -p.piece)), Some(|p| share(p.g, p.piece))])
        .kink(|p| p.x.above(p.y) - p.x.below(p.y), |p| p.x - p.y).gain(Gain::Choice),
    // Operands: value, lower bound, upper bound. The piece is the number of the one chosen.
    row("Clip", |p| p.x.max(p.y).min(p.z) + not_a_number(p.y) + not_a_number(p.z), &[
        Some(|p| p.piece.select(0.0, p.g)),
        Some(|p| p.piece.equals(1.0).select(p.g, 0.0)),
        Some(|p| p.piece.equals(2.0).select(p.g, 0.0)),
    ]).kink(|p| p.x.max(p.y).above(p.z).select(2.0, p.x.below(p.y)), |p| (p.x - p.y).abs().min((p.x - p.z).abs()))
        .gain(Gain::Choice).dies(|_| 1.0),
    row("Where", |p| p.x.select(p.y, p.z), &[None, Some(|p| p.x.select(p.g, 0.0)), Some(|p| p.x.select(0.0, p.g))])
        .gain(Gain::Choice),
    comparison("Greater", |p| p.x.above(p.y)),
    comparison("GreaterOrEqual", |p| p.x.at_least(p.y)),
    comparison("Less", |p| p.x.below(p.y)),
    comparison("LessOrEqual", |p| p.y.at_least(p.x)),
    comparison("Equal", |p| p.x.equals(p.y)),
    row("Not", |p| p.x.equals(0.0), &[None]).truth(),
    row("And", |p| p.x.select(p.y, 0.0), &[None, None]).truth(),
    row("Or", |p| p.x.select(1.0, p.y), &[None, None]).truth(),
    row("Xor", |p| 1.0 - p.x.equals(p.y), &[None, None]).truth(),
    row("IsNaN", |p| p.x.nan(), &[None]).truth(),
    row("IsInf", |p| (1.0 - p.x.finite() - p.x.nan()) * p.x.below(0.0).select(p.settings[0], p.settings[1]), &[None])
        .settings(&[("detect_negative", 1.0), ("detect_positive", 1.0)]).truth(),
    steps("Sign", |p| p.x.sign() + not_a_number(p.x), |p| p.x).peak(Peak::One),
    steps("Floor", |p| p.x.floor(), |p| p.x - p.x.round()),
    steps("Ceil", |p| -(-p.x).floor(), |p| p.x - p.x.round()),
    steps("Round", |p| p.x.round(), |p| p.x - p.x.floor() - 0.5),
    steps("Trunc", |p| p.x.trunc(), |p| p.x - p.x.round()).internal(),
    // ⌊x / y⌋. A GPU's division is not exact, so the remainder corrects it.
    row("FloorDiv", |p| p.piece, &[None, None]).kink(|p| {
        let guess = (p.x / p.y).floor();
        let rest = (p.x - guess * p.y) * p.y.sign();
        guess + rest.at_least(p.y.abs()) - rest.below(0.0)
    }, |p| p.x / p.y - (p.x / p.y).round()).internal(),
    // What rounding adds to x, in a type with this precision and this least step.
    row("Rounding", |p| {
        let step = (p.x.binade() * p.settings[0]).max(p.settings[1]);
        p.x.finite().select((p.x / step).round() * step - p.x, 0.0)
    }, &[None]).settings(&[("precision", 1.0 / 1024.0), ("least", 1.0 / 16_777_216.0)]).internal(),
    // An index below the second operand, from one that may count from the end.
    row("Wrap", |p| p.x.below(0.0).select(p.x + p.y, p.x).max(0.0).min(p.y - 1.0), &[None, None]).internal(),
    row("Detach", |p| p.x, &[None]).internal(),
    // Unlike a view, a copy starts a tensor of its own, so that the kernels that read it are all alike.
    row("Copy", |p| p.x + 0.0, &[Some(|p| p.g + 0.0)]).slope(|_| 1.0).peak(Peak::Operand).internal(),
];

/// All of `g` where `side` is 1, half where it is 0, none where it is −1.
fn share<'a>(g: Expr<'a>, side: Expr<'a>) -> Expr<'a> {
    side.below(0.0).select(0.0, g * (0.5 + 0.5 * side))
}

fn ramp(x: Expr<'_>, [slope, intercept]: [f64; 2]) -> Expr<'_> {
    x * slope + intercept
}

/// 0 up to 0, 2 from 1 on, and 1 between.
fn ramp_piece(ramp: Expr<'_>) -> Expr<'_> {
    ramp.above(0.0) + ramp.at_least(1.0)
}

/// `x` where it is NaN, else 0.
fn not_a_number(x: Expr<'_>) -> Expr<'_> {
    x.nan().select(x, 0.0)
}

/// √(1 − x²), without the cancellation near ±1.
fn cosine_of(sine: Expr<'_>) -> Expr<'_> {
    ((1.0 - sine) * (1.0 + sine)).sqrt()
}

/// Beyond this, x² + 1 is x² even in `f64`, and the square may overflow.
const FAR: f64 = 1e9;

/// An inverse hyperbolic function: log(1 + `excess`), which tends to log 2x.
fn area<'a>(x: Expr<'a>, excess: Expr<'a>) -> Expr<'a> {
    x.above(FAR).select(x.log() + LN_2, excess.log_1p())
}

/// Φ(x), by erfc so that the left tail keeps its digits.
fn normal_cdf(x: Expr<'_>) -> Expr<'_> {
    0.5 * (x * -FRAC_1_SQRT_2).erfc()
}

fn normal_density(x: Expr<'_>) -> Expr<'_> {
    (-0.5 * x * x).exp() * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2)
}

/// 2u and its derivative, where tanh-GELU is x · ½(1 + tanh u) = x · σ(2u). Beyond ±30, σ is
/// 0 or 1 even in f64, and the clamp keeps the cube finite.
fn gelu_logit(x: Expr<'_>) -> (Expr<'_>, Expr<'_>) {
    const SCALE: f64 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    const CUBIC: f64 = 0.044715;
    let x = x.max(-30.0).min(30.0);
    (SCALE * x * (1.0 + CUBIC * x * x), SCALE * (1.0 + 3.0 * CUBIC * x * x))
}
