//! The forward-mode pass: products with a Jacobian or a Hessian, higher derivatives, and losses on normals.

use super::case::{Case, DOUBLE, SINGLE, assert_close, loaded, norm, step_of};
use super::net::{Net, chain, uniform};
use super::{CLASSES, devices, encodings, functions, gpu, operations, random_graphs};
use crate::engine::key::Key;
use crate::graph::Op;
use crate::program::Writer;
use crate::system::directions::movable;
use crate::{Array, Arrays, Device, Loss, NormalLoss, Options, Precision, Schedule};

type Named = Vec<(String, Vec<f64>)>;

/// A random one, in which all moves that gets a gradient.
fn direction(case: &Case, seed: u64) -> Arrays {
    let mut random = fastrand::Rng::with_seed(seed);
    let graph = &case.graph;
    let parameters = graph.parameters.iter().map(|parameter| (&parameter.name[..], parameter.values.shape()));
    let input = case.options.input_gradient.then(|| (graph.input_names()[0], case.input.shape()));
    parameters.chain(input).map(|(name, shape)| (name, uniform(&mut random, shape, 1.0))).collect()
}

/// In `f64`, the gradients' and then the outputs' derivatives along `directions`, after a `step` along `shift`.
fn exact(case: &Case, directions: &[Arrays], shift: &Arrays, step: f64) -> Named {
    let mut batch = case.batch().unwrap();
    let mut w = Writer::new();
    for direction in directions {
        batch.along.directions.push(direction.iter().map(|(name, _)| name.to_owned()).collect());
        batch.targets.extend(direction.iter().map(|(_, array)| array.clone()));
    }
    let system = Key::of(&batch).system(&mut w, &case.options, usize::MAX, &Default::default()).unwrap();
    let forward = system.step(&mut w);
    let mut cpu = loaded(&system, &w.program.pruned(&[]), &batch);
    for (name, rates) in shift.iter() {
        let tensor = forward.values[movable(&system.graph, name).unwrap()].read.tensor.unwrap();
        let values = cpu.tensor_mut(tensor, batch.rows).iter_mut();
        values.zip(rates.values()).for_each(|(value, &rate)| *value += step * f64::from(rate));
    }
    let results = step_of(&mut cpu, &system, batch.rows);
    results.gradients.into_iter().chain(results.tangents).map(|tensor| (tensor.name, tensor.values)).collect()
}

/// Compares the derivatives along so many directions with central differences of those along one fewer.
fn assert_matches_finite_differences(case: &Case, count: u64) {
    const STEP: f64 = 1e-6;
    let directions = Vec::from_iter((0..count).map(|seed| direction(case, seed)));
    let (last, fewer) = directions.split_last().unwrap();
    let [ahead, behind] = [STEP, -STEP].map(|step| exact(case, fewer, last, step));
    let got = exact(case, &directions, last, 0.0);
    let [size, before] =
        [&got, &ahead].map(|all| norm(all.iter().flat_map(|(_, values)| values.iter().copied())));
    for (((name, ahead), (_, behind)), (_, got)) in ahead.iter().zip(&behind).zip(&got) {
        let error = norm(ahead.iter().zip(behind).zip(got).map(|((a, b), got)| (a - b) / (2.0 * STEP) - got));
        // The last term is the rounding of what is differenced, which the short step magnifies.
        let allowed = 1e-6 * norm(got.iter().copied()) + 1e-9 * size + 32.0 * f64::EPSILON * before / STEP;
        assert!(
            allowed.is_finite() && error <= allowed,
            "{}: \"{name}\" is off by {error:e}, not {allowed:e}",
            case.name
        );
    }
}

fn assert_passes_check(case: &Case, device: &Device) {
    let check = case.solver(device).check_products(
        &(&case.input).into(),
        &(&case.target).into(),
        &direction(case, 0),
    );
    assert!(check.as_ref().is_ok_and(|check| check.passed), "{} on {}: {check:?}", case.name, device.info());
}

fn all_cases() -> impl Iterator<Item = Case> {
    functions::cases()
        .chain(operations::cases())
        .chain(encodings::cases())
        .chain((0..60).map(random_graphs::graph))
}

#[test]
fn every_operation_has_the_second_and_third_derivatives_of_finite_differences() {
    for case in all_cases().filter(|case| !case.options.loss.is_relative()) {
        (1..=2).for_each(|count| assert_matches_finite_differences(&case, count));
    }
    assert_matches_finite_differences(&chain(&[3, 8, 8, 2], "Tanh", 5), 3);
}

#[test]
fn every_operations_products_pass_the_check_on_the_cpu_path() {
    all_cases().for_each(|case| assert_passes_check(&case, &Device::cpu()));
}

#[test]
fn products_pass_the_check_on_the_gpu() {
    let some = functions::cases()
        .step_by(9)
        .chain(operations::cases().step_by(4))
        .chain(encodings::cases().skip(3).take(2));
    some.chain((0..2).map(random_graphs::graph)).for_each(|case| assert_passes_check(&case, gpu()));
}

/// f(x) under the seed that `loss` gives for `target`: its slope and the Hessian's product with 1.
fn slope_and_bend(name: &str, operands: &[f32], (loss, target): (Loss, f32)) -> [f64; 2] {
    let (mut net, x) = Net::new(0, &[1, 1]);
    let constants =
        operands[1..].iter().map(|&value| net.op(Op::Constant(Array::from_fn([1], |_| value)), &[]));
    let all = [vec![x], constants.collect()].concat();
    let y = net.apply(name, &all);
    let [input, target, one] = [operands[0], target, 1.0].map(|value| Array::from_fn([1, 1], |_| value));
    let case = Case { input, target, ..net.case(name, y, loss, 1) };
    let found = exact(&case, &[Arrays::new().with("input", one)], &Arrays::new(), 0.0);
    [found[1].1[0], found[0].1[0]]
}

#[test]
fn smooth_functions_keep_their_derivatives_at_zero_and_kinks_follow_pytorch() {
    let unit_seed = (Loss::OutputGradient, 1.0);
    for (name, want) in [
        ("Sigmoid", [0.5 * 0.5, 0.0]),
        ("Softplus", [0.5, 0.25]),
        ("Swish", [0.5, 0.5]),
        ("Mish", [0.6, 0.64]),
        ("Asinh", [1.0, 0.0]),
        ("Relu", [0.0, 0.0]),
        ("Abs", [0.0, 0.0]),
        ("Elu", [1.0, 1.0]),
        ("Detach", [0.0, 0.0]),
    ] {
        assert_close(&slope_and_bend(name, &[0.0], unit_seed), &want, DOUBLE, name);
    }
    assert_eq!(slope_and_bend("Pow", &[0.0, 2.0], unit_seed), [0.0, 2.0]);
}

#[test]
fn a_gradient_of_exactly_zero_still_has_its_tangent() {
    // At a perfect fit, the Hessian of (f − t)² is 2·f′².
    assert_eq!(slope_and_bend("Sqrt", &[4.0], (Loss::Mse, 2.0)), [0.25, 0.125]);
    assert_eq!(slope_and_bend("Pow", &[2.0, 3.0], (Loss::Mse, 8.0)), [12.0, 288.0]);
    // Equal logits fit equal shares exactly, so that the softmax and the table before it get no gradient.
    let (mut net, ids) = Net::new(0, &[1, 1]);
    let table = net.parameter("table", Array::from_fn([3, 2], |_| 0.0));
    let logits = net.op(Op::Gather(0), &[table, ids]);
    let y = net.op(Op::Softmax(1), &[logits]);
    let input = Array::from_fn([2, 1], |_| 1.0);
    let target = Array::from_fn([2, 2], |_| 0.5);
    let case =
        Case { input, target, ..net.case("a fit", y, Loss::Mse, 2) }.with(|o| o.input_gradient = false);
    let far = Arrays::new().with("table", Array::from_fn([3, 2], |at| if at == 2 { 800.0 } else { 0.0 }));
    for device in devices() {
        let product = case
            .solver(&device)
            .hessian_product(&(&case.input).into(), &(&case.target).into(), &far)
            .unwrap();
        assert_eq!(product.get("table").unwrap().values(), [0.0, 0.0, 100.0, -100.0, 0.0, 0.0]);
    }
}

fn eikonal_cases() -> impl Iterator<Item = Case> {
    let chains = [chain(&[3, 16, 16, 1], "Softplus", 37), chain(&[2, 8, 5], "Relu", 4)];
    let grids = encodings::cases().filter(|case| case.input.shape().len() == 2);
    let graphs =
        (0..20).map(random_graphs::graph).filter(|case| crate::system::normals::source(&case.graph).is_ok());
    chains
        .into_iter()
        .chain(grids)
        .chain(graphs)
        .map(|case| case.with(|o| o.normal_loss = Some(NormalLoss::Eikonal(0.3))))
}

#[test]
fn the_eikonal_loss_has_the_gradient_and_the_hessian_of_finite_differences() {
    for case in eikonal_cases() {
        case.assert_matches_finite_differences();
        assert_matches_finite_differences(&case, 1);
    }
}

#[test]
fn the_eikonal_loss_passes_the_check_on_both_devices_and_in_pieces() {
    for (number, case) in eikonal_cases().take(4).enumerate() {
        let mut case = case.with(|options| options.kernels_for = Some(CLASSES[2 - number.min(2)]));
        case.options.batch = case.options.batch.div_ceil(1 + number % 2);
        for device in devices() {
            let check = case.solver(&device).check(&case.input, &case.target).unwrap();
            assert!(check.passed, "{}: {check:?}", case.name);
        }
    }
}

#[test]
fn a_linear_field_has_the_eikonal_loss_of_its_weights_length() {
    let (mut net, x) = Net::new(0, &[1, 2]);
    let weight = net.parameter("weight", Array::new([2, 1], [3.0, 4.0]).unwrap());
    let y = net.op(Op::MatMul, &[x, weight]);
    let mut case = net
        .case("a plane", y, Loss::OutputGradient, 3)
        .with(|o| o.normal_loss = Some(NormalLoss::Eikonal(0.5)));
    case.target = Array::from_fn([3, 1], |_| 0.0);
    for device in devices() {
        let got = case.on(&device);
        assert_close(&[got.get("loss"), got.get("weight")].concat(), &[8.0, 2.4, 3.2], 1e-6, "the plane");
    }
}

#[test]
fn products_in_pieces_along_a_few_arrays_and_of_a_repeated_series_are_the_same() {
    let (mut net, mut x) = Net::new(0, &[1, 4]);
    for layer in 0..60 {
        let z = net.linear(&format!("fc{layer}"), x, 4);
        let z = net.apply("Sigmoid", &[z]);
        x = net.apply("Max", &[x, z]);
    }
    let case = net.case("a deep network", x, Loss::Mse, 7);
    let few =
        Arrays::from_iter(direction(&case, 0).iter().skip(117).map(|(name, array)| (name, array.clone())));
    let want = exact(&case, std::slice::from_ref(&few), &Arrays::new(), 0.0);
    let input = (&case.input).into();
    let target = (&case.target).into();
    let mut solver =
        case.with(|o| (o.batch, o.schedule) = (3, Some(Schedule::Neumann))).solver(&Device::cpu());
    let product = solver.hessian_product(&input, &target, &few).unwrap();
    let tangent = solver.jacobian_product(&input, &few).unwrap();
    let got = Vec::from_iter(
        product.iter().chain(tangent.iter()).flat_map(|(_, array)| array.values()).map(|&value| value.into()),
    );
    assert_close(
        &got,
        &Vec::from_iter(want.into_iter().flat_map(|(_, values)| values)),
        SINGLE,
        "the products",
    );
}

#[test]
fn what_has_no_second_derivative_here_is_refused_with_the_cause() {
    let case = chain(&[3, 4, 1], "Tanh", 2);
    let input = (&case.input).into();
    let target = (&case.target).into();
    let one = Array::from_fn([3], |_| 1.0);
    let refusal = |case: &Case, direction: Arrays| {
        case.solver(&Device::cpu()).hessian_product(&input, &target, &direction).unwrap_err().to_string()
    };
    assert!(refusal(&case, Arrays::new()).contains("no array"));
    assert!(
        refusal(&case, Arrays::new().with("fc9", one.clone())).contains("\"fc9\", which is no parameter")
    );
    assert!(refusal(&case, Arrays::new().with("fc0.bias", one)).contains("\"fc0.bias\" has shape [3]"));
    assert!(refusal(&case.with(|o| o.terms = Some(1)), direction(&case, 0)).contains("whole series"));
    let eikonal = |weight| Options { normal_loss: Some(NormalLoss::Eikonal(weight)), ..case.options.clone() };
    assert!(eikonal(f64::NAN).validate().unwrap_err().to_string().contains("0 or more"));
    assert!(
        Options { precision: Precision::Mixed, ..eikonal(1.0) }
            .validate()
            .unwrap_err()
            .to_string()
            .contains("f32")
    );
}
