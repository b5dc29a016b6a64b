//! Narrow layers that run in one kernel.

use super::case::{Case, SINGLE, assert_close};
use super::net::{Net, chain};
use super::{gpu, target};
use crate::backend::plan::{Plan, Target};
use crate::{AdapterClass, Builder, Device, Loss, Options, Predictor};

pub fn residual(width: usize, depth: usize) -> Case {
    let (mut net, mut x) = Net::new(3, &[1, width]);
    for block in 0..depth {
        let z = net.linear(&format!("block{block}"), x, width);
        let change = net.apply("Tanh", &[z]);
        x = net.apply("Add", &[x, change]);
    }
    net.case("a residual network", x, Loss::Mse, 33)
}

pub fn cases() -> impl Iterator<Item = Case> {
    let chains = [
        chain(&[32, 64, 64, 3], "Relu", 77),
        chain(&[3, 37, 5, 63, 1], "Gelu", 1),
        chain(&[1, 8, 1, 8], "Tanh", 32),
        chain(&[100, 128, 65, 3], "Tanh", 19),
    ];
    chains
        .into_iter()
        .chain([residual(12, 6)])
        .map(|case| case.with(|o| o.kernels_for = Some(AdapterClass::Discrete)))
}

fn chains_in(plan: &Plan) -> Vec<&str> {
    plan.phases
        .iter()
        .flatten()
        .filter_map(|dispatch| Some(dispatch.label.split_once("a chain of ")?.1))
        .collect()
}

#[test]
fn chains_give_the_gradients_of_f64() {
    for case in cases() {
        let plan = case.plan(target(AdapterClass::Discrete));
        assert!(!chains_in(&plan).is_empty(), "{}", case.name);
        case.run(&mut case.solver_playing(plan)).assert_close(&case.exact(), SINGLE, &case.name);
    }
}

#[test]
fn every_tuning_candidate_is_right_on_tiny_and_odd_models() {
    let mut seen = std::collections::HashSet::new();
    for case in
        [chain(&[4, 4, 4], "Relu", 2), chain(&[1, 1, 1], "Tanh", 1), chain(&[3, 129, 5, 2], "Tanh", 67)]
    {
        let exact = case.exact();
        for class in super::CLASSES {
            let case = case.clone().with(|options| options.kernels_for = Some(class));
            for candidate in crate::engine::tuning::candidates(target(class)) {
                let plan = case.plan(candidate);
                // Most candidates come to the same kernels for so small a model.
                if seen.insert(Vec::from_iter(plan.modules.iter().map(|module| module.source.clone()))) {
                    case.run(&mut case.solver_playing(plan)).assert_close(&exact, SINGLE, &case.name);
                }
            }
        }
    }
}

#[test]
fn a_tall_batch_has_its_weights_gradients_in_the_chain_and_no_room_for_all_activations() {
    for widths in [&[6, 16, 50, 3][..], &[70, 128, 5]] {
        let case =
            chain(widths, "Tanh", 4200).with(|options| options.kernels_for = Some(AdapterClass::Integrated));
        let plan = case.plan(target(AdapterClass::Integrated));
        assert_eq!(chains_in(&plan), [format!("{} products", 3 * (widths.len() - 1))]);
        let mut solver = case.solver_playing(plan);
        case.run(&mut solver).assert_close(&case.exact(), SINGLE, &case.name);
        // Most workgroups have no rows of this batch, and must clear what they had.
        let few = chain(widths, "Tanh", 37);
        few.run(&mut solver).assert_close(&few.exact(), SINGLE, "a smaller batch");
    }
    let case = chain(&[32, 64, 64, 64, 3], "Relu", 1 << 18).with(|options| options.input_gradient = false);
    assert!(4 * case.plan(Target::plain(AdapterClass::Discrete)).elements() < 140 << 20);
}

#[test]
fn the_forward_pass_and_the_sweeps_take_one_kernel_each_at_most() {
    let plain = Target::plain(AdapterClass::Discrete);
    for (case, products) in [
        (chain(&[32, 64, 64, 64, 3], "Relu", 4096), 4),
        (chain(&[3, 64, 64, 1], "Relu", 256), 3),
        (residual(64, 128), 128),
        (residual(128, 128), 128),
    ] {
        assert_eq!(
            chains_in(&case.plan(plain)),
            [format!("{} products", 2 * products - usize::from(products == 3))]
        );
        let split = case.with(|options| options.loss = Loss::OutputGradient).plan(plain);
        assert_eq!(chains_in(&split).len(), 2, "{:?}", chains_in(&split));
    }
    assert_eq!(chains_in(&chain(&[32, 129, 129, 3], "Relu", 64).plan(plain)), [""; 0]);
}

#[test]
fn inference_keeps_its_activations_on_the_chip() {
    let mut b = Builder::new(0);
    let mut x = b.input("x", &[5]);
    for layer in 0..3 {
        let z = b.linear(&format!("fc{layer}"), x, 64);
        x = b.relu(z);
    }
    let y = b.linear("last", x, 1);
    let model = b.finish(y).unwrap();
    let rows = 1000;
    let options = Options { kernels_for: Some(AdapterClass::Integrated), ..Options::new(Loss::Mse, rows) };
    let mut predictor = Predictor::with_options(gpu(), &model, &options).unwrap();
    let compiled = predictor.variants.current();
    assert_eq!(compiled.executable.dispatches(crate::program::Stage::Inference.into()), 1);
    assert!(compiled.executable.bytes() < 4 * 64 * rows);

    let input = super::net::uniform(&mut fastrand::Rng::with_seed(0), &[rows, 5], 1.0);
    let [got, want] =
        [predictor.predict(&input), Predictor::new(&Device::cpu(), &model, rows).unwrap().predict(&input)]
            .map(|output| output.unwrap().values().iter().map(|&value| f64::from(value)).collect::<Vec<_>>());
    assert_close(&got, &want, 1e-5, "the output");
}
