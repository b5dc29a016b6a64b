//! What makes a step fast, by counts and never by the clock: strips, dispatches, memory and tuning.

use super::case::SINGLE;
use super::net::chain;
use super::{CLASSES, gpu};
use crate::backend::plan::Target;
use crate::backend::reference::Interpreter;
use crate::{Builder, Device, Inspection, Loss, Model, Options};

fn residual(width: usize, depth: usize) -> Model {
    let mut b = Builder::new(0);
    let x = b.input("x", &[width]);
    let y = (0..depth).fold(x, |x, block| b.residual(&format!("block{block}"), x));
    b.finish(y).unwrap()
}

#[test]
fn a_tall_batch_runs_in_strips_with_the_same_gradients_on_any_number_of_threads() {
    let tall = [chain(&[3, 40, 40, 2], "Tanh", 3001), super::encodings::tall_case(3001)];
    for case in tall {
        let mut solver = case.solver(&Device::cpu());
        let plain = 4 * Interpreter::<f32>::elements_needed(&case.program().1, 3001);
        assert_ne!(solver.statistics().device_bytes, plain, "{} is not in strips", case.name);
        let results = case.run(&mut solver);
        results.assert_close(&case.exact(), SINGLE, &case.name);
        let pool = rayon::ThreadPoolBuilder::new().num_threads(5).build().unwrap();
        assert_eq!(pool.install(|| case.run(&mut solver)).0, results.0);
    }
}

#[test]
fn a_deep_network_takes_two_dispatches_a_layer_and_memory_in_proportion() {
    let (shallow, deep) = (residual(64, 20), residual(64, 200));
    for class in CLASSES {
        let size = |model: &Model, batch: usize| {
            let options = Options { kernels_for: Some(class), ..Options::new(Loss::Mse, batch) };
            Inspection::new(model, &options).unwrap().statistics
        };
        let (base, deeper, taller) = (size(&shallow, 64), size(&deep, 64), size(&shallow, 640));
        assert!(deeper.dispatches <= 2 * 200 + 16, "{class}: {}", deeper.dispatches);
        assert!(deeper.device_bytes.max(taller.device_bytes) <= 11 * base.device_bytes, "{class}");
    }
}

#[test]
fn a_bias_gets_its_gradient_from_its_weights_product() {
    let case = chain(&[80, 96, 72], "Relu", 50).with(|options| options.input_gradient = false);
    for class in CLASSES {
        // Two layers forward, one Wᵀ, two weights, and the loss's sum with its chunks.
        let plan = case.plan(Target::plain(class));
        let others = plan.phases[0].iter().filter(|dispatch| !dispatch.label.starts_with("loss"));
        assert_eq!(others.count(), 5, "{class}");
    }
}

#[test]
fn a_tuned_choice_changes_the_plan_and_one_that_does_not_exist_is_ignored() {
    let case = chain(&[80, 96], "Relu", 50);
    let plain = case.plan(super::target(gpu().info().class.unwrap()));
    let key = plain.phases[0][0].product.clone().unwrap();
    let label_with = |choice: usize| {
        let mut device: Device = gpu().clone();
        device.gpu.as_mut().unwrap().choices = std::sync::Arc::new([(key.clone(), choice)].into());
        let mut solver = case.solver(&device);
        case.run(&mut solver).assert_close(&case.exact(), SINGLE, "the tuned plan");
        solver.loaded_player().unwrap().0.plan.phases[0][0].label.clone()
    };
    assert_ne!(label_with(0), label_with(5));
    assert_eq!(label_with(usize::MAX), plain.phases[0][0].label);
}
