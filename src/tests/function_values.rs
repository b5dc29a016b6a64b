//! Each row of the table of functions against a value from outside, and its facts against its values.

use super::net::Net;
use super::values::{assert_elements, probe};
use crate::graph::NodeId;
use crate::graph::function::{Gain, Peak};
use crate::graph::functions::FUNCTIONS;

/// A function's name, its operands, and its value with the default settings, from PyTorch in float64.
const VALUES: &[(&str, &[f32], f64)] = &[
    ("Add", &[0.75, -2.0], -1.25),
    ("Sub", &[0.75, -2.0], 2.75),
    ("Mul", &[0.75, -2.0], -1.5),
    ("Div", &[0.75, -2.0], -0.375),
    ("Pow", &[0.75, -2.5], 2.052800957118669),
    ("Neg", &[0.75], -0.75),
    ("Reciprocal", &[0.75], 1.3333333333333333),
    ("Sqrt", &[0.75], 0.8660254037844386),
    ("Exp", &[0.75], 2.117000016612675),
    ("Log", &[0.75], -0.2876820724517809),
    ("Sin", &[0.75], 0.6816387600233341),
    ("Cos", &[0.75], 0.7316888688738209),
    ("Erf", &[0.75], 0.7111556336535151),
    ("Tanh", &[0.75], 0.6351489523872873),
    ("Sigmoid", &[0.75], 0.679178699175393),
    ("Softplus", &[-0.75], 0.38687100611489994),
    ("Gelu", &[-0.75], -0.16997051428265111),
    ("GeluTanh", &[-0.75], -0.17003944483437966),
    ("Relu", &[0.75], 0.75),
    ("LeakyRelu", &[-0.75], -0.0075),
    ("Elu", &[-0.75], -0.5276334472589853),
    ("Selu", &[-0.75], -0.9276320158350512),
    ("PRelu", &[-0.75, 0.25], -0.1875),
    ("Mish", &[-0.75], -0.27649471450546514),
    ("HardSigmoid", &[0.75], 0.65),
    ("HardSwish", &[-0.75], -0.28125),
    ("Abs", &[-0.75], 0.75),
    ("Max", &[0.75, -2.0], 0.75),
    ("Min", &[0.75, -2.0], -2.0),
    ("Clip", &[0.75, -2.0, 0.5], 0.5),
    ("Where", &[0.0, 2.0, 3.0], 3.0),
    ("Greater", &[0.75, -2.0], 1.0),
    ("GreaterOrEqual", &[2.0, 2.0], 1.0),
    ("Less", &[-2.0, 0.75], 1.0),
    ("LessOrEqual", &[2.0, 2.0], 1.0),
    ("Equal", &[2.0, 2.0], 1.0),
    ("Not", &[0.0], 1.0),
    ("And", &[1.0, 0.0], 0.0),
    ("Or", &[0.0, 1.0], 1.0),
    ("Xor", &[1.0, 1.0], 0.0),
    ("NormRoot", &[0.75, 3.0], 0.9085602964160698),
    ("NormSqrt", &[0.75], 0.8660254037844386),
    ("Tan", &[0.75], 0.9315964599440725),
    ("Asin", &[0.75], 0.848062078981481),
    ("Acos", &[-0.75], 2.4188584057763776),
    ("Atan", &[2.5], 1.1902899496825317),
    ("Sinh", &[-0.75], -0.82231673193583),
    ("Cosh", &[-0.75], 1.2946832846768448),
    ("Asinh", &[-1.25], -1.0475930126492587),
    ("Acosh", &[1.75], 1.158810360429947),
    ("Atanh", &[-0.75], -0.9729550745276566),
    ("Sign", &[-0.75], -1.0),
    ("Floor", &[-0.75], -1.0),
    ("Ceil", &[1.25], 2.0),
    ("Round", &[2.5], 2.0),
    ("Trunc", &[-1.75], -1.0),
    ("Softsign", &[-0.75], -0.42857142857142855),
    ("Swish", &[-0.75], -0.24061597561845527),
    ("Celu", &[-0.75], -0.5276334472589853),
    ("ThresholdedRelu", &[1.25], 1.25),
    ("Shrink", &[-0.75], -0.75),
    ("IsNaN", &[0.75], 0.0),
    ("IsInf", &[0.75], 0.0),
    ("FloorDiv", &[-7.0, 2.0], -4.0),
    ("Rounding", &[2049.5], 0.5),
    ("Wrap", &[-1.0, 5.0], 4.0),
    ("Detach", &[0.75], 0.75),
    ("Copy", &[0.75], 0.75),
];

#[test]
fn every_function_has_a_value_from_outside() {
    for function in FUNCTIONS {
        let name = function.name;
        let found = VALUES.iter().find(|(listed, ..)| *listed == name);
        let &(_, operands, want) = found.unwrap_or_else(|| panic!("{name} needs a line in VALUES"));
        let (mut net, input) = Net::new(0, &[1, operands.len()]);
        let parts: Vec<NodeId> =
            (0..operands.len()).map(|number| net.slice(input, 1, number, 1, 1)).collect();
        let output = net.apply(name, &parts);
        assert_elements(&probe(net, name, output, operands.to_vec(), |_| 1.0), &[("value", vec![want])]);

        let operands = [0, 1, 2].map(|number| operands.get(number).map_or(0.0, |&x| x.into()));
        let folded = function.evaluator(function.default_settings())(operands);
        assert!((folded - want).abs() <= 1e-9 * want.abs(), "{name} is folded to {folded}");
    }
}

#[test]
fn each_rows_facts_hold_for_its_values() {
    const STEP: f64 = 1e-3;
    let points = || (-20_000..=20_000).map(|at| f64::from(at) * STEP);
    let slope = |f: &dyn Fn(f64) -> f64, x: f64| ((f(x + STEP) - f(x)) / STEP).abs();
    let steepest = |f: &dyn Fn(f64) -> f64| points().map(|x| slope(f, x)).fold(0.0, f64::max);
    let is_tight = |found: f64, bound: f64| (0.99..=1.0 + 1e-9).contains(&(found / bound));
    for function in FUNCTIONS.iter().filter(|function| function.arity() == 1) {
        let name = function.name;
        let settings = function.default_settings();
        let evaluate = function.evaluator(settings);
        let f = |x: f64| evaluate([x, 0.0, 0.0]);
        if let Gain::Slope(bound) = function.gain {
            assert!(is_tight(steepest(&f), bound(settings)), "{name}'s steepest slope is {}", steepest(&f));
        }
        if let Some(bound) = function.gated_slope {
            assert!(is_tight(steepest(&|x| x * f(x)), bound), "{name} as a gate");
        }
        match function.peak {
            Peak::One => assert!(points().all(|x| f(x).abs() <= 1.0), "{name} exceeds 1"),
            Peak::Operand => assert!(points().all(|x| f(x).abs() <= x.abs()), "{name} exceeds its operand"),
            Peak::Unknown | Peak::Sum | Peak::Product => {}
        }
        if let Some(flat) = function.flat {
            let ends = [-1e3, 1e3].map(|x| slope(&f, x) < 0.01 * (flat.usual_slope)(settings));
            assert_eq!(ends, [true, flat.both_sides], "where {name} is flat");
        }
    }
}
