//! Values and derivatives element by element, against formulas written here: at ordinary points, at
//! extreme ones, and exactly at kinks.

use std::f64::consts::{LN_2, PI, SQRT_2};

use super::case::{Case, Results, SINGLE};
use super::devices;
use super::net::Net;
use crate::graph::function::Function;
use crate::graph::{NodeId, Op};
use crate::{Array, Loss};

/// Results this small may come from numbers below `f32`'s normal range, which GPUs flush to zero.
const UNDERFLOW: f64 = 1e-35;

/// Compares the named results with those of `f64` and of both devices.
pub(super) fn assert_elements(case: &Case, want: &[(&str, Vec<f64>)]) {
    let on_devices = devices().map(|device| (device.info().to_string(), case.on(&device), SINGLE));
    let mut wrong = Vec::new();
    for (device, results, tolerance) in [("f64".to_owned(), case.exact(), 1e-9)].iter().chain(&on_devices) {
        for (name, want) in want {
            let got = Results::get(results, name);
            assert_eq!(got.len(), want.len());
            for (at, (&got, &want)) in got.iter().zip(want).enumerate() {
                let close = want.is_finite() && (got - want).abs() <= tolerance * want.abs() + UNDERFLOW;
                if !close {
                    let x = case.input.values()[at];
                    wrong.push(format!("on {device}, {name}[{at}] at {x:e} is {got:e}, not {want:e}"));
                }
            }
        }
    }
    assert!(wrong.is_empty(), "{}:\n{}", case.name, wrong.join("\n"));
}

/// One row whose `output` is multiplied by a parameter of ones, `value`. That one's gradient is then
/// the output times `seed`.
pub(super) fn probe(
    mut net: Net,
    name: &str,
    output: NodeId,
    input: Vec<f32>,
    seed: impl Fn(usize) -> f32,
) -> Case {
    let shape = net.shape(output);
    let ones = net.parameter("value", Array::from_fn(&shape[..], |_| 1.0));
    let output = net.apply("Mul", &[output, ones]);
    let input = Array::new(net.shape(net.graph.inputs[0].node), input).unwrap();
    Case { input, target: Array::from_fn(shape, seed), ..net.case(name, output, Loss::OutputGradient, 1) }
}

/// Each point is the operands, the value, and the derivative by each operand.
fn assert_points<const N: usize>(name: &str, points: &[([f32; N], f64, [f64; N])]) {
    let (mut net, input) = Net::new(0, &[1, points.len(), N]);
    let operands: Vec<NodeId> = (0..N).map(|number| net.slice(input, 2, number, 1, 1)).collect();
    let output = net.apply(name, &operands);
    let case = probe(net, name, output, points.iter().flat_map(|point| point.0).collect(), |_| 1.0);
    let values = points.iter().map(|point| point.1).collect();
    assert_elements(
        &case,
        &[("value", values), ("input", points.iter().flat_map(|point| point.2).collect())],
    );
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn gelu(x: f64) -> (f64, f64) {
    let cdf = libm::erfc(-x / SQRT_2) / 2.0;
    (x * cdf, cdf + x * (-x * x / 2.0).exp() / (2.0 * PI).sqrt())
}

fn gelu_tanh(x: f64) -> (f64, f64) {
    let scale = (2.0 / PI).sqrt();
    let u = scale * (x + 0.044715 * x.powi(3));
    // (1 + tanh u) / 2, in a form that keeps the left tail's digits.
    let gate = sigmoid(2.0 * u);
    (x * gate, gate + x * scale * (1.0 + 3.0 * 0.044715 * x * x) / (2.0 * u.cosh().powi(2)))
}

/// A value and its derivative. At 0, the kinked ones have PyTorch's.
type Unary = fn(f64) -> (f64, f64);

const UNARY: &[(&str, Unary)] = &[
    ("Neg", |x| (-x, -1.0)),
    ("Reciprocal", |x| (x.recip(), -x.powi(-2))),
    ("Sqrt", |x| (x.sqrt(), 0.5 / x.sqrt())),
    ("Exp", |x| (x.exp(), x.exp())),
    ("Log", |x| (x.ln(), x.recip())),
    ("Sin", |x| (x.sin(), x.cos())),
    ("Cos", |x| (x.cos(), -x.sin())),
    ("Erf", |x| (libm::erf(x), 2.0 / PI.sqrt() * (-x * x).exp())),
    ("Tanh", |x| (x.tanh(), x.cosh().powi(-2))),
    ("Sigmoid", |x| (sigmoid(x), sigmoid(x) * sigmoid(-x))),
    ("Softplus", |x| (if x > 40.0 { x } else { x.exp().ln_1p() }, sigmoid(x))),
    ("Gelu", gelu),
    ("GeluTanh", gelu_tanh),
    ("Relu", |x| if x > 0.0 { (x, 1.0) } else { (0.0, 0.0) }),
    ("LeakyRelu", |x| if x > 0.0 { (x, 1.0) } else { (0.01 * x, 0.01) }),
    ("Elu", |x| if x > 0.0 { (x, 1.0) } else { (x.exp_m1(), x.exp()) }),
    ("Abs", |x| (x.abs(), if x == 0.0 { 0.0 } else { x.signum() })),
];

#[rustfmt::skip]
const SIZES: &[f32] = &[
    0.0, 1e-30, 1e-10, 1e-4, 0.01, 0.2, 0.34, 0.36, 0.49, 0.51, 0.61, 0.9, 0.9999, 1.0, 1.0001, 1.39, 1.41, 2.0,
    3.0, 4.0, 5.5, 8.0, 9.0, 10.0, 13.24, 17.0, 20.0, 30.0, 45.0, 80.0, 88.0, 90.0, 104.0, 1e3, 12345.678, 1e6,
    1e10, 1e20, 3e38,
];

#[test]
fn functions_of_one_operand_are_right_from_zero_to_the_end_of_the_range() {
    for (name, function) in UNARY {
        let points = SIZES.iter().flat_map(|&size| [size, -size]).filter_map(|x| {
            let (value, slope) = function(x.into());
            ((value as f32).is_finite() && (slope as f32).is_finite()).then_some(([x], value, [slope]))
        });
        assert_points(name, &points.collect::<Vec<_>>());
    }
}

#[test]
fn arithmetic_is_right_and_ties_share_the_gradient() {
    type Binary = fn(f64, f64) -> (f64, [f64; 2]);
    fn shares(first: f64, second: f64) -> [f64; 2] {
        if first == second { [0.5; 2] } else { [f64::from(first > second), f64::from(second > first)] }
    }
    let table: [(&str, Binary); 11] = [
        ("Add", |x, y| (x + y, [1.0, 1.0])),
        ("Sub", |x, y| (x - y, [1.0, -1.0])),
        ("Mul", |x, y| (x * y, [y, x])),
        ("Div", |x, y| (x / y, [1.0 / y, -x / (y * y)])),
        ("Max", |x, y| (x.max(y), shares(x, y))),
        ("Min", |x, y| (x.min(y), shares(y, x))),
        ("Greater", |x, y| (f64::from(x > y), [0.0; 2])),
        ("GreaterOrEqual", |x, y| (f64::from(x >= y), [0.0; 2])),
        ("Less", |x, y| (f64::from(x < y), [0.0; 2])),
        ("LessOrEqual", |x, y| (f64::from(x <= y), [0.0; 2])),
        ("Equal", |x, y| (f64::from(x == y), [0.0; 2])),
    ];
    let pairs: [[f32; 2]; 6] =
        [[1.5, -2.0], [-3.0, 0.25], [2.0, 2.0], [-0.5, -0.5], [0.0, 7.0], [1e10, 1e25]];
    for (name, function) in table {
        let points = pairs.map(|[x, y]| {
            let (value, slopes) = function(x.into(), y.into());
            ([x, y], value, slopes)
        });
        assert_points(name, &points);
    }
}

#[test]
fn logic_follows_its_truth_tables() {
    for (name, truth) in [("And", [0., 0., 0., 1.]), ("Or", [0., 1., 1., 1.]), ("Xor", [0., 1., 1., 0.])] {
        assert_points(name, &[0, 1, 2, 3].map(|i| ([(i / 2) as f32, (i % 2) as f32], truth[i], [0.0; 2])));
    }
    assert_points("Not", &[([0.0], 1.0, [0.0]), ([1.0], 0.0, [0.0])]);
    assert_points("Where", &[([1., 2., 3.], 2., [0., 1., 0.]), ([0., 2., 3.], 3., [0., 0., 1.])]);
}

#[test]
fn a_clip_passes_the_gradient_to_its_operand_at_either_bound() {
    let at = |x: f32, value: f64, slopes: [f64; 3]| ([x, -1.0, 2.0], value, slopes);
    let ordinary = [at(-3.0, -1.0, [0., 1., 0.]), at(0.5, 0.5, [1., 0., 0.]), at(5.0, 2.0, [0., 0., 1.])];
    let at_bounds = [at(-1.0, -1.0, [1., 0., 0.]), at(2.0, 2.0, [1., 0., 0.])];
    let crossed_bounds = ([0.0, 3.0, 2.0], 2.0, [0., 0., 1.]);
    assert_points("Clip", &[&ordinary[..], &at_bounds, &[crossed_bounds]].concat());
}

#[test]
fn powers_of_negative_bases_and_of_zero_are_right() {
    let pairs = [
        (-2., 2.),
        (-2., 3.),
        (-0.5, -1.),
        (-3., -2.),
        (-1., 101.),
        (-7., 1.),
        (-7., 0.),
        (0., 2.),
        (0., 1.),
    ];
    let (bases, exponents): (Vec<f32>, Vec<f32>) = pairs.into_iter().unzip();
    let (mut net, x) = Net::new(0, &[1, pairs.len()]);
    let exponents = net.op(Op::Constant(Array::new([pairs.len()], exponents).unwrap()), &[]);
    let output = net.apply("Pow", &[x, exponents]);
    let whole = pairs.map(|(x, y)| (f64::from(x), y as i32));
    let values = whole.map(|(x, y)| x.powi(y)).to_vec();
    let slopes = whole.map(|(x, y)| f64::from(y) * x.powi(y - 1)).to_vec();
    assert_elements(&probe(net, "Pow", output, bases, |_| 1.0), &[("value", values), ("input", slopes)]);

    let at_zero = [([0.0, 0.0], 1.0, [0.0, 0.0]), ([0.0, 2.0], 0.0, [0.0, 0.0])];
    assert_points("Pow", &[at_zero[0], at_zero[1], ([4.0, 0.5], 2.0, [0.25, 4.0 * LN_2])]);
}

fn assert_loss(loss: Loss, output: &[f32], target: &[f32], value: f64, slopes: &[f64]) {
    let (net, x) = Net::new(0, &[1, output.len()]);
    let [input, target] = [output, target].map(|values| Array::new([1, values.len()], values).unwrap());
    let case = Case { input, target, ..net.case(&format!("{loss} of {output:?}"), x, loss, 1) };
    assert_elements(&case, &[("loss", vec![value]), ("input", slopes.to_vec())]);
}

#[test]
fn losses_have_pytorchs_values_and_its_slopes_at_kinks() {
    let output = [1.0, 1.5, 2.0, -2.0];
    let target = [1.0; 4];
    assert_loss(Loss::Mse, &output, &target, 10.25 / 4.0, &[0.0, 0.25, 0.5, -1.5]);
    assert_loss(Loss::L1, &output, &target, 4.5 / 4.0, &[0.0, 0.25, 0.25, -0.25]);
    assert_loss(Loss::Huber, &output, &target, 3.125 / 4.0, &[0.0, 0.125, 0.25, -0.25]);
    assert_loss(Loss::OutputGradient, &output, &[1.0, 2.0, 3.0, 4.0], 2.0, &[1.0, 2.0, 3.0, 4.0]);
    assert_loss(Loss::Bce, &[0.0, 0.0], &[1.0, 0.25], LN_2, &[-0.25, 0.125]);
}

#[test]
fn a_relative_loss_divides_by_a_size_that_gets_no_gradient() {
    let output = [1.0, -2.0, 0.5];
    let target = [3.0, -2.5, 0.0];
    let gaps = [-2.0_f64, 0.5, 0.5];
    let luminance = 0.299 - 2.0 * 0.587 + 0.5 * 0.114;
    for (loss, power, sizes) in [
        (Loss::RelativeL1, 1, [1.0, 2.0, 0.5]),
        (Loss::Mape, 1, [3.0, 2.5, 0.0]),
        (Loss::Smape, 1, [2.0, 2.25, 0.25]),
        (Loss::RelativeL2, 2, [1.0, 4.0, 0.25]),
        (Loss::RelativeL2Luminance, 2, [luminance * luminance; 3]),
    ] {
        let terms = [0, 1, 2].map(|at| gaps[at].abs().powi(power) / (sizes[at] + 0.01) / 3.0);
        let slopes = [0, 1, 2].map(|at| f64::from(power) * terms[at] / gaps[at]);
        assert_loss(loss, &output, &target, terms.iter().sum(), &slopes);
    }
}

#[test]
fn losses_on_logits_are_right_at_extremes() {
    assert_loss(Loss::CrossEntropy, &[1e8, 1e8], &[0.0], LN_2, &[-0.5, 0.5]);
    assert_loss(Loss::CrossEntropy, &[-431.0, 279.0, 427.0], &[0.0], 858.0, &[-1.0, 0.0, 1.0]);
    let small = sigmoid(-30.0);
    assert_loss(Loss::CrossEntropy, &[0.0, 30.0], &[1.0], small, &[small, -small]);
    assert_loss(Loss::Bce, &[200.0, -1e4], &[0.0, 1.0], 5100.0, &[0.5, -0.5]);
    assert_loss(Loss::Bce, &[30.0, -30.0], &[1.0, 0.0], small, &[-small / 2.0, small / 2.0]);
}

/// The values of `op` on one row, and the gradient of the first of them.
fn assert_row(op: Op, row: &[f32], values: &[f64], slopes: &[f64]) {
    let (mut net, x) = Net::new(0, &[1, row.len()]);
    let name = format!("{op:?} of {row:?}");
    let output = net.op(op, &[x]);
    let case = probe(net, &name, output, row.to_vec(), |_| 1.0);
    assert_elements(&case, &[("value", values.to_vec())]);
    let target = Array::from_fn([1, row.len()], |at| f32::from(at == 0));
    assert_elements(&Case { target, ..case }, &[("input", slopes.to_vec())]);
}

#[test]
fn softmaxes_of_huge_logits_are_right() {
    assert_row(Op::Softmax(1), &[1e8, 1e8, -3e38], &[0.5, 0.5, 0.0], &[0.25, -0.25, 0.0]);
    assert_row(Op::LogSoftmax(1), &[1e8, 1e8], &[-LN_2; 2], &[0.5, -0.5]);
    assert_row(Op::LogSoftmax(1), &[-431.0, 279.0, 427.0], &[-858.0, -148.0, 0.0], &[1.0, 0.0, -1.0]);
}

#[test]
fn a_mask_of_minus_infinity_takes_a_logit_out_of_a_softmax() {
    let (mut net, x) = Net::new(0, &[1, 3]);
    let mask = net.op(Op::Constant(Array::new([3], [0.0, f32::NEG_INFINITY, 0.0]).unwrap()), &[]);
    let masked = net.apply("Add", &[x, mask]);
    let output = net.op(Op::Softmax(1), &[masked]);
    let case = probe(net, "a masked softmax", output, vec![2.0, 9.0, 2.0], |at| at as f32 + 1.0);
    assert_elements(&case, &[("value", vec![0.5, 0.0, 1.5]), ("input", vec![-0.5, 0.0, 0.5])]);
}

#[test]
fn an_elu_has_its_left_slope_at_zero() {
    let (mut net, x) = Net::new(0, &[1, 3]);
    let output = net.op(Op::Elementwise(Function::named("Elu").unwrap(), [0.25, 0.0]), &[x]);
    let case = probe(net, "Elu", output, vec![-200.0, 0.0, 2.0], |_| 1.0);
    assert_elements(&case, &[("value", vec![-0.25, 0.0, 2.0]), ("input", vec![0.0, 0.25, 1.0])]);
}

#[test]
fn a_normalisation_far_from_zero_keeps_its_digits() {
    let centred = [-3.0, -1.0, 1.0, 3.0];
    let deviation = (5.0_f64 + 1e-5).sqrt();
    let values = centred.map(|x| x / deviation);
    let slopes = [0, 1, 2, 3].map(|i| (f64::from(i == 0) - (1.0 + values[0] * values[i]) / 4.0) / deviation);
    let row = centred.map(|x| 1e7 + x as f32);
    assert_row(Op::Normalize { first_axis: 1, epsilon: 1e-5 }, &row, &values, &slopes);
}
