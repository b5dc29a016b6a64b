//! The check fails kernels made wrong on purpose, and passes what only rounding has moved.

use std::sync::Arc;

use super::case::Case;
use super::net::{Net, chain};
use super::{devices, target};
use crate::backend::plan::Plan;
use crate::graph::Op;
use crate::{AdapterClass, Array, Check, Loss, Solver};

fn mlp() -> Case {
    chain(&[12, 32, 5], "Relu", 7).with(|options| options.input_gradient = false)
}

fn check(case: &Case, mut solver: Solver) -> Check {
    solver.check(&case.input, &case.target).unwrap()
}

fn check_edited(case: &Case, edit: impl FnOnce(&mut Plan)) -> Check {
    let mut plan = case.plan(target(AdapterClass::Software));
    edit(&mut plan);
    check(case, case.solver_playing(plan))
}

/// Multiplies what the kernel that forms a parameter's gradient stores by `factor`, a WGSL expression.
fn check_scaled(case: &Case, parameter: &str, factor: &str) -> Check {
    let system = case.program().0;
    let wanted = system.wanted.iter().find(|wanted| case.graph.nodes[wanted.node].name == parameter);
    let location = wanted.unwrap().gradient.unwrap();
    check_edited(case, |plan| {
        // Each dispatch has one kernel here, whose tensors have their offsets in the order of their accessors.
        let writes = |dispatch: &crate::backend::plan::Dispatch| {
            let source = &plan.modules[dispatch.module].source;
            let binding =
                dispatch.bindings.iter().enumerate().filter(|(_, bound)| bound.buffer == location.slot);
            let bases = source
                .lines()
                .filter_map(|line| line.strip_prefix("var<private> k0_base")?.split(':').next());
            let mut at_offset =
                bases.zip(&dispatch.offsets).filter(|(_, offset)| **offset as usize == location.offset);
            let place = at_offset.find_map(|(t, _)| {
                let mut places = binding
                    .clone()
                    .map(|(number, _)| [format!(" buffer{number}["), format!("k0_base{t} + i")]);
                places.find(|place| source.lines().any(|line| place.iter().all(|part| line.contains(part))))
            });
            Some((dispatch.module, place?))
        };
        let (module, place) = plan.phases[0].iter().find_map(writes).unwrap();
        let source = &mut plan.modules[module].source;
        let scale = |line: &str| match place.iter().all(|part| line.contains(part)) {
            true => line.replace("] = value", &format!("] = {factor} * value")),
            false => line.to_owned(),
        };
        *source = source.split_inclusive('\n').map(scale).collect();
    })
}

/// A ReLU's derivative is 1 where its result is above 0. With ≥, it is 1 everywhere.
fn open_every_relu(plan: &mut Plan) {
    plan.modules.iter_mut().for_each(|module| module.source = module.source.replace(" > v", " >= v"));
}

#[test]
fn right_kernels_pass() {
    for device in devices() {
        let check = check(&mlp(), mlp().solver(&device));
        assert!(check.passed && check.relative_error < 1e-5 && check.kinks_followed == 0, "{check:?}");
    }
}

#[test]
fn a_weight_gradient_that_is_off_by_a_thousandth_is_caught_and_named() {
    for parameter in ["fc0.weight", "fc1.weight"] {
        let check = check_scaled(&mlp(), parameter, "1.001");
        assert!(!check.passed && (check.relative_error - 1e-3).abs() < 1e-5, "{check:?}");
        assert_eq!(check.worst_tensor, parameter);
    }
}

#[test]
fn a_nan_is_caught_and_named() {
    let check = check_scaled(&mlp(), "fc1.weight", "bitcast<f32>(0x7fc00000u | rows)");
    assert!(!check.passed && check.relative_error == f64::INFINITY, "{check:?}");
    assert_eq!(check.worst_tensor, "fc1.weight");
}

#[test]
fn a_wrong_relu_derivative_is_caught_and_not_taken_for_a_kink() {
    for case in [mlp(), near_kinks()] {
        let check = check_edited(&case, open_every_relu);
        assert!(!check.passed && check.worst_tensor.starts_with("fc0."), "{check:?}");
    }
}

/// In the first row, every second unit's bias cancels its product, to within rounding.
fn near_kinks() -> Case {
    let mut case = mlp();
    let [weight, bias, ..] = &mut Arc::make_mut(&mut case.graph).parameters[..] else { unreachable!() };
    let units = bias.values.values().len();
    bias.values = Array::from_fn([units], |unit| {
        let column = weight.values.values()[unit..].iter().step_by(units);
        let product: f64 = column.zip(case.input.values()).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum();
        if unit % 2 == 0 { -product as f32 } else { 0.25 }
    });
    case
}

#[test]
fn values_within_rounding_of_a_kink_are_followed_and_counted() {
    let case = near_kinks();
    for device in devices() {
        let check = check(&case, case.solver(&device));
        assert!(check.passed && (1..=16).contains(&check.kinks_followed), "{check:?}");
    }
}

/// A softmax ignores a shift, so the shift's gradient is zero but for rounding. There are eight, since one
/// can round to exactly zero.
fn cancellation() -> Case {
    let (mut net, x) = Net::new(4, &[1, 12]);
    let logits = net.linear("fc", x, 72);
    let shift = net.weight(&[8, 1]);
    let logits = net.op(Op::Reshape(vec![1, 8, 9]), &[logits]);
    let shifted = net.apply("Add", &[logits, shift]);
    let output = net.op(Op::Softmax(2), &[shifted]);
    net.case("cancellation", output, Loss::Mse, 67)
}

#[test]
fn a_gradient_that_is_pure_cancellation_passes() {
    let case = cancellation();
    for device in devices() {
        let mut solver = case.solver(&device);
        let [got, exact] = [case.run(&mut solver), case.exact()]
            .map(|all| all.get("weight 2").iter().map(|value| value.abs()).sum::<f64>());
        assert!(got > 1e3 * exact, "rounding left no trace: {got:e}, {exact:e}");
        let check = check(&case, solver);
        assert!(check.passed, "{check:?}");
    }
}

#[test]
fn cancellation_in_one_gradient_excuses_no_other() {
    let check = check_scaled(&cancellation(), "fc.weight", "1.001");
    assert!(!check.passed && check.worst_tensor == "fc.weight", "{check:?}");
}

#[test]
fn only_the_gradient_that_is_about_zero_is_excused() {
    let check = check(&cancellation(), cancellation().solver(&devices()[0]));
    assert!(
        check.excused == ["weight 2"] && check.relative_error < 1e-4 && check.lost_at.is_none(),
        "{check:?}"
    );
}

/// The variance of h as E[h²] − E[h]², where h lies near `centre`.
fn naive_variance(centre: f32) -> Case {
    let (mut net, x) = Net::new(0, &[1, 6]);
    let [centre, eighth] =
        [centre, 0.125].map(|value| net.op(Op::Constant(Array::from_fn([], |_| value)), &[]));
    let z = net.linear("fc", x, 8);
    let h = net.apply("Add", &[z, centre]);
    let squares = net.apply("Mul", &[h, h]);
    let [mean, mean_square] = [h, squares].map(|terms| {
        let sum = net.op(Op::Sum(vec![1]), &[terms]);
        net.apply("Mul", &[sum, eighth])
    });
    let squared_mean = net.apply("Mul", &[mean, mean]);
    let variance = net.apply("Sub", &[mean_square, squared_mean]);
    net.graph.nodes[variance].name = "variance".to_owned();
    net.case("a naive variance", variance, Loss::Mse, 5)
}

#[test]
fn digits_that_f32_loses_fail_with_their_true_error_and_their_place() {
    for (case, device) in
        [700.0, 1e4, 1e7].map(naive_variance).iter().flat_map(|case| devices().map(|device| (case, device)))
    {
        let mut solver = case.solver(&device);
        let got = case.run(&mut solver);
        let exact = case.exact();
        let check = check(case, solver);
        let [got, exact] = [&got, &exact].map(|all| all.get(&check.worst_tensor));
        let error = super::case::norm(got.iter().zip(exact).map(|(a, b)| a - b))
            / super::case::norm(exact.iter().copied());
        assert!(
            !check.passed && (check.relative_error / error - 1.0).abs() < 1e-3,
            "{check:?}, and not {error}"
        );
        assert_eq!(check.lost_at.as_deref(), Some("variance"), "{check:?}");
    }
}
