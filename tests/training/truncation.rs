//! Training with part of the gradient: what changes, and what is saved.

use nilgrad::{Builder, Device, Options, Statistics, Trainer};

use crate::harness::{Task, assert_refused, assert_same_change, changed, devices, mlp};

fn assert_less_work(part: &Statistics, whole: &Statistics) {
    assert!(
        part.flops < whole.flops
            && part.device_bytes < whole.device_bytes
            && (part.dispatches < whole.dispatches || whole.dispatches == 0),
        "{part:?} against {whole:?}"
    );
}

/// Weight decay would show in any weight that the optimizer touches.
fn chain() -> Task {
    Task::new(mlp(0, &[5, 12, 20, 8, 3]), 43).with(|task| task.training.weight_decay = 0.1)
}

#[test]
fn in_a_chain_terms_patterns_and_last_layers_train_the_same_layers_with_less_work() {
    let task = chain();
    let choices: [fn(&mut Options); 3] = [
        |options| options.terms = Some(2),
        |options| options.last_layers = Some(2),
        |options| options.parameters = vec!["fc3.*".to_owned(), "fc4.*".to_owned()],
    ];
    for device in devices() {
        let whole = task.trainer(&device).statistics();
        let models = choices.map(|choose| {
            let mut trainer = task.with(|task| choose(&mut task.options)).trained(&device, 1);
            let model = trainer.model().unwrap();
            let part = trainer.statistics();
            assert_eq!(changed(&task.model, &model), ["fc3.weight", "fc3.bias", "fc4.weight", "fc4.bias"]);
            assert_less_work(&part, &whole);
            // The forward pass, two weight gradients and one Wᵀ.
            let products = (5 * 12 + 12 * 20 + 20 * 8 + 8 * 3) + (20 * 8 + 8 * 3) + 8 * 3;
            assert_eq!(part.flops, f64::from(2 * 16 * products));
            model
        });
        for model in &models[1..] {
            assert_same_change(&task.model, model, &models[0], &device.info().name);
        }
    }
}

#[test]
fn a_pattern_reaches_an_early_layer_through_frozen_ones() {
    let task = chain();
    for device in devices() {
        let mut whole = task.trainer(&device);
        let mut part =
            task.with(|task| task.options.parameters = vec!["fc1.b?as".to_owned()]).trainer(&device);
        assert_less_work(&part.statistics(), &whole.statistics());
        let [got, whole] = [&mut part, &mut whole].map(|trainer| {
            trainer.step_on(&[0, 1, 2]).unwrap();
            trainer.model().unwrap()
        });
        let mut want = task.model.clone();
        want.set_parameter("fc1.bias", whole.parameter("fc1.bias").unwrap().clone()).unwrap();
        assert_same_change(&task.model, &got, &want, &device.info().name);
        assert_eq!(changed(&task.model, &got), ["fc1.bias"]);
    }
}

#[test]
fn two_terms_reach_every_block_of_a_residual_network_by_its_skips() {
    let mut b = Builder::new(0);
    let x = b.input("input", &[8]);
    let x = (0..4).fold(x, |x, block| b.residual(&format!("block{block}"), x));
    let y = b.linear("head", x, 3);
    let task = Task::new(b.finish(y).unwrap(), 43);
    for device in devices() {
        let mut whole = task.trained(&device, 1);
        let mut part = task.with(|task| task.options.terms = Some(2)).trained(&device, 1);
        let model = part.model().unwrap();
        assert_eq!(changed(&task.model, &model).len(), 10);
        assert!(changed(&whole.model().unwrap(), &model).contains(&"block0.weight"));
        let part = part.statistics();
        let whole = whole.statistics();
        assert_eq!(whole.flops - part.flops, f64::from(3 * 2 * 16 * 8 * 8), "three blocks' Wᵀ are left out");
        assert!(part.dispatches < whole.dispatches || whole.dispatches == 0, "{part:?} against {whole:?}");
    }
}

#[test]
fn a_choice_that_leaves_nothing_to_train_is_refused() {
    let mut task = chain();
    task.options.terms = Some(1);
    task.options.parameters = vec!["fc1.*".to_owned()];
    assert_refused(
        Trainer::new(&Device::cpu(), &task.model, &task.options, &task.training),
        "nothing to train",
    );
}
