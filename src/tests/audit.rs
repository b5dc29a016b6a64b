//! The audit's figures, against the solver's in f64, on graphs of every kind.

use super::case::{Case, norm};
use super::net::{Net, chain, uniform};
use super::{CLASSES, encodings, functions, gpu, operations, random_graphs};
use crate::backend::reference::Interpreter;
use crate::engine::audit::AuditScope;
use crate::graph::Op;
use crate::program::Rows;
use crate::{Array, Audit, Device, Error, Loss, Result};

impl Case {
    fn try_audit(&self, device: &Device, scope: AuditScope) -> Result<Audit> {
        pollster::block_on(Audit::for_batch(device, &self.batch()?, &self.options, scope))
    }

    fn audit(&self, device: &Device) -> Audit {
        self.try_audit(device, AuditScope::Full).unwrap()
    }
}

fn distance(a: &[f64], b: &[f64]) -> f64 {
    norm(a.iter().zip(b).map(|(a, b)| a - b))
}

#[track_caller]
fn assert_near(got: f64, want: f64, slack: f64, what: &str) {
    assert!((got - want).abs() <= 1e-3 * want + slack, "{what} is {got:e}, not {want:e}");
}

/// Term k is the difference between the series cut after k + 1 terms and after k.
fn assert_matches_cut_series(case: &Case, device: &Device) {
    let case = case.with(|options| options.input_gradient = true);
    let audit = case.audit(device);
    let exact = case.exact();
    let name = &case.name;
    let gradients = |terms: usize| {
        let mut all = case.with(|options| options.terms = Some(terms)).exact().0;
        let input = all.pop().unwrap().1;
        (Vec::from_iter(all.drain(1..).flat_map(|(_, values)| values)), input)
    };
    let depth = audit.nilpotency_index;
    let (full, input) = gradients(depth + 1);
    let whole = norm(full.iter().copied());
    let slack = 1e-5 * norm(input.iter().copied());
    let mut last = (vec![0.0; full.len()], vec![0.0; input.len()]);
    for k in 0..=depth {
        let next = gradients(k + 1);
        assert_near(audit.path_norms[k], distance(&next.1, &last.1), slack, &format!("{name}: path {k}"));
        let error = if whole == 0.0 { 0.0 } else { distance(&full, &last.0) / whole };
        assert_near(audit.truncation_errors[k], error, 1e-5, &format!("{name}: error {k}"));
        last = next;
    }
    for parameter in &audit.parameters {
        let want = norm(exact.get(&parameter.name).iter().copied());
        assert_near(parameter.gradient_norm, want, 1e-6 * whole, &format!("{name}: {}", parameter.name));
    }
    assert_eq!(audit.term_norms[depth], 0.0, "{name}");
}

fn every_operation() -> impl Iterator<Item = Case> {
    operations::cases().chain(functions::cases()).chain(encodings::cases())
}

#[test]
fn paths_and_truncation_match_the_cut_series_for_every_operation_and_random_graphs() {
    let cases = every_operation().chain((0..20).map(random_graphs::graph));
    cases.for_each(|case| assert_matches_cut_series(&case, &Device::cpu()));
}

#[test]
fn the_gpu_matches_the_cut_series_too() {
    for (case, class) in
        [random_graphs::graph(3), encodings::cases().next().unwrap(), chain(&[8; 4], "Relu", 5)]
            .iter()
            .zip(CLASSES)
    {
        assert_matches_cut_series(&case.with(|options| options.kernels_for = Some(class)), gpu());
    }
}

/// The outputs of a case's graph in f64, for any input.
fn function(case: &Case) -> impl FnMut(&[f32]) -> Vec<f64> {
    let (system, program) = case.with(|options| options.loss = Loss::OutputGradient).program();
    let output = system.outputs[0].clone();
    let rows = case.input.values().len() / system.ports.inputs[0].len();
    let mut cpu = Interpreter::<f64>::new(program, rows).unwrap();
    move |input| {
        cpu.write(system.ports.inputs[0].location(), input);
        cpu.run(crate::program::Stage::Forward.into(), Rows::all(rows));
        cpu.read(output.location(), rows * output.len()).to_vec()
    }
}

#[test]
fn no_perturbation_and_no_gain_found_exceeds_the_bound() {
    let mut random = fastrand::Rng::with_seed(5);
    let mut bounded = 0;
    for case in every_operation().chain((0..40).map(random_graphs::graph)) {
        let amplification = case.audit(&Device::cpu()).amplification.unwrap();
        let Some(bound) = amplification.bound else { continue };
        let mut f = function(&case);
        let x = case.input.values();
        let y = f(x);
        let mut gains = vec![amplification.largest_found.unwrap()];
        for size in [1e-3, 0.1, 1.0, 30.0] {
            let moved: Vec<f32> = x.iter().map(|x| x + size * (random.f32() - 0.5)).collect();
            gains.push(
                distance(&f(&moved), &y)
                    / norm(moved.iter().zip(x).map(|(&a, &b)| f64::from(a) - f64::from(b))),
            );
        }
        assert!(
            gains.iter().all(|&gain| gain <= bound * (1.0 + 1e-6)),
            "{}: {gains:?} over {bound}",
            case.name
        );
        bounded += 1;
    }
    assert!(bounded > 60, "only {bounded} graphs have a bound");
}

#[test]
fn each_activations_bound_is_its_steepest_slope() {
    let names = "Relu LeakyRelu Elu Gelu GeluTanh HardSwish HardSigmoid Sigmoid Tanh Softplus Erf Abs Sin Cos Neg SiLU";
    for name in names.split(' ') {
        let (mut net, x) = Net::new(0, &[1, 1]);
        let gate = net.apply(if name == "SiLU" { "Sigmoid" } else { name }, &[x]);
        let y = if name == "SiLU" { net.apply("Mul", &[x, gate]) } else { gate };
        let mut case = net.case(name, y, Loss::Mse, 4000);
        case.input = Array::from_fn([4000, 1], |at| at as f32 / 200.0 - 10.0);
        let amplification = case.audit(&Device::cpu()).amplification.unwrap();
        let share = amplification.largest_found.unwrap() / amplification.bound.unwrap();
        assert!((0.995..=1.0 + 1e-6).contains(&share), "{name} reaches {share} of its bound");
    }
}

#[test]
fn selu_mish_and_prelu_have_bounds_and_the_first_two_can_die() {
    for (name, bound) in [("Selu", 1.7580993408473766), ("Mish", 1.09), ("PRelu", 3.0)] {
        let (mut net, x) = Net::new(0, &[1, 1]);
        let weight = net.parameter("w", Array::new([1, 1], [1.0]).unwrap());
        let bias = net.parameter("b", Array::new([1], [-30.0]).unwrap());
        let mut operands = vec![net.op(Op::MatMul, &[x, weight, bias])];
        if name == "PRelu" {
            operands.push(net.parameter("slope", Array::new([1], [-3.0]).unwrap()));
        }
        let y = net.apply(name, &operands);
        let audit = net.case(name, y, Loss::Mse, 32).audit(&Device::cpu());
        assert_near(audit.amplification.unwrap().bound.unwrap(), bound, 0.0, name);
        assert_eq!(audit.layers[0].dead_share, (name != "PRelu").then_some(1.0), "{name}");
    }
}

#[test]
fn a_matrix_of_known_singular_values_has_them_and_amplifies_by_the_largest() {
    let (mut net, x) = Net::new(0, &[1, 2]);
    let weight = net.parameter("w", Array::new([2, 3], [3.0, 2.0, 2.0, 2.0, 3.0, -2.0]).unwrap());
    let y = net.op(Op::MatMul, &[x, weight]);
    let audit = net.case("one layer", y, Loss::Mse, 3).audit(&Device::cpu());
    let layer = &audit.layers[0];
    let gain = audit.amplification.as_ref().unwrap();
    let figures = [
        layer.largest_singular_value,
        layer.smallest_singular_value,
        layer.distance_from_orthogonal,
        gain.bound,
        gain.largest_found,
    ];
    for (got, want) in figures.into_iter().zip([5.0, 3.0, 24.0, 5.0, 5.0]) {
        assert!((got.unwrap() - want).abs() < 1e-4, "{figures:?}");
    }
}

#[test]
fn norms_far_below_the_range_of_f32_keep_their_digits() {
    let case = chain(&[4; 81], "Sigmoid", 3);
    let exact = case.exact();
    let [weight, input] = ["fc0.weight", "input"].map(|name| norm(exact.get(name).iter().copied()));
    assert!(input < 1e-50, "{input:e}");
    for device in super::devices() {
        let audit = case.audit(&device);
        assert_near(audit.path_norms[80], input, 0.0, "the longest path");
        assert_near(audit.parameters[0].gradient_norm, weight, 0.0, "the first weight");
        assert_near(audit.layers[0].term_norms[79], audit.layers[0].gradient_norm, 0.0, "the last term");
        assert!(audit.truncation_errors[79] > 0.0 && audit.truncation_errors[79] < 1e-45);
    }
}

#[test]
fn a_layer_far_below_the_others_in_the_same_term_is_measured() {
    // Two branches, of which one is scaled by 1e-30 in each of two sweeps.
    let (mut net, x) = Net::new(0, &[1, 1]);
    let mut branch = |factor: f32| {
        (0..3).fold(x, |x, number| {
            let weight = net.parameter(&format!("{factor} {number}"), Array::new([1, 1], [factor]).unwrap());
            net.op(Op::MatMul, &[x, weight])
        })
    };
    let faint = branch(1e-30);
    let strong = branch(1.0);
    let y = net.apply("Add", &[faint, strong]);
    let audit = net.case("two branches", y, Loss::Mse, 4).audit(&Device::cpu());
    assert_near(audit.layers[0].term_norms[2], 1e-60 * audit.layers[3].term_norms[2], 0.0, "the faint term");
}

#[test]
fn integrated_gradients_sum_to_the_change_in_the_output() {
    let mut case = chain(&[6, 16, 16, 1], "Tanh", 5);
    case.input = uniform(&mut fastrand::Rng::with_seed(1), &[5, 6], 20.0);
    let x = case.input.values();
    let mut f = function(&case);
    let mean: Vec<f32> = (0..30).map(|at| x[at % 6..].iter().step_by(6).sum::<f32>() / 5.0).collect();
    let changes: Vec<f64> = f(x).iter().zip(f(&mean)).map(|(y, base)| (y - base) / 5.0).collect();
    let (change, size) =
        (changes.iter().sum::<f64>(), changes.iter().map(|change| change.abs()).sum::<f64>());
    let got = case.audit(&Device::cpu()).attributions.unwrap();
    assert!(got.steps > 9 && got.gap <= 0.01, "{got:?}");
    assert!((got.output_change - change).abs() < 1e-5 * size);
    assert!((got.integrated_gradients.iter().sum::<f64>() - change).abs() <= 0.01 * size);
}

#[test]
fn a_linear_models_attributions_are_its_weights_times_its_inputs() {
    let (mut net, x) = Net::new(0, &[1, 2]);
    let weight = net.parameter("w", Array::new([2, 1], [2.0, -3.0]).unwrap());
    let y = net.op(Op::MatMul, &[x, weight]);
    let mut case = net.case("linear", y, Loss::Mse, 2);
    case.input = Array::new([2, 2], [1.0, 4.0, 3.0, -2.0]).unwrap();
    let got = case.audit(&Device::cpu()).attributions.unwrap();
    assert_eq!([got.gradient_times_input, got.gradient_times_input_size], [[4.0, -3.0], [4.0, 9.0]]);
    assert_eq!([got.integrated_gradients, got.integrated_gradients_size], [[0.0, 0.0], [2.0, 9.0]]);
}

#[test]
fn the_terms_alone_are_those_of_the_full_audit_in_less_memory() {
    let case = random_graphs::graph(1);
    let [terms, full] =
        [AuditScope::Terms, AuditScope::Full].map(|scope| case.try_audit(&Device::cpu(), scope).unwrap());
    assert_eq!((&terms.term_norms, &terms.path_norms), (&full.term_norms, &full.path_norms));
    assert!(terms.layers.is_empty() && terms.device_bytes < full.device_bytes);
}

#[test]
fn a_batch_that_does_not_fit_is_refused_with_a_number_of_rows_that_does() {
    let limited = |rows| chain(&[8; 4], "Relu", rows).with(|options| options.memory_limit = Some(100_000));
    let Err(Error::TooManyRows { most, .. }) = limited(1000).try_audit(&Device::cpu(), AuditScope::Full)
    else {
        panic!()
    };

    assert!(limited(most).audit(&Device::cpu()).device_bytes <= 100_000, "{most}");
}
