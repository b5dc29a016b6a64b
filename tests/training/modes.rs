//! Training mode: batch norm by the batch's statistics, dropout, and the adjustments of the loss and the rate.

use nilgrad::{
    Array, Arrays, Audit, Builder, Device, Loss, Mode, Model, Optimizer, Options, ParameterGroup, Solver,
    Trainer, Training,
};
use serde_json::Value;

use crate::harness::*;

fn numbers(list: &Value) -> Vec<f32> {
    list.as_array().unwrap().iter().map(|value| value.as_f64().unwrap() as f32).collect()
}

fn in_training(loss: Loss, batch: usize) -> Options {
    let mut options = Options::new(loss, batch);
    options.mode = Mode::Train;
    options
}

pub fn network(norm: bool, dropout: f32) -> Model {
    let mut b = Builder::new(0);
    let x = b.input("input", &[5]);
    let x = b.linear("fc1", x, 7);
    let x = if norm { b.batch_norm("bn", x) } else { x };
    let x = b.tanh(x);
    let x = b.dropout(x, dropout);
    let y = b.linear("fc2", x, 3);
    b.finish(y).unwrap()
}

#[test]
fn steps_with_every_adjustment_give_pytorchs_weights_statistics_and_average() {
    let want: Value = serde_json::from_slice(&std::fs::read(fixture("modes.json")).unwrap()).unwrap();
    let mut model = network(true, 0.0);
    for (name, old) in model.clone().parameters() {
        model.set_parameter(name, Array::new(old.shape(), numbers(&want["start"][name])).unwrap()).unwrap();
    }
    let [x, y] = [(vec![16, 5], "inputs"), (vec![16], "targets")]
        .map(|(shape, key)| Array::new(shape, numbers(&want[key])).unwrap());
    let mut options = in_training(Loss::CrossEntropy, 16);
    options.label_smoothing = 0.1;
    options.class_weights = vec![0.5, 2.0, 1.0];
    let mut training = Training::new(Optimizer::Sgd, 0.1);
    let mut group = ParameterGroup::new("fc2.*");
    group.rate_factor = 3.0;
    group.weight_decay = Some(0.0);
    training.weight_decay = 0.05;
    training.warmup_steps = 3;
    training.cosine_steps = Some(8);
    training.groups = vec![group];
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    for (device, (key, average)) in
        devices().iter().flat_map(|device| [("end", None), ("average", Some(0.7))].map(|run| (device, run)))
    {
        training.average = average;
        let mut trainer = Trainer::new(device, &model, &options, &training).unwrap();
        for (step, loss) in numbers(&want["losses"]).into_iter().enumerate() {
            let rows = Vec::from_iter(step..16);
            trainer.step(&x.select_rows(&rows).unwrap(), &y.select_rows(&rows).unwrap()).unwrap();
            assert!(
                (trainer.progress().unwrap().loss.unwrap() / f64::from(loss) - 1.0).abs() < 1e-5,
                "step {step}"
            );
        }
        let saved = Model::from_onnx(&trainer.model().unwrap().to_onnx().unwrap()).unwrap();
        saved.save_weights(&file).unwrap();
        let got = tensors(&file);
        assert_eq!(got.len(), want[key].as_object().unwrap().len());
        for (name, bytes) in got {
            let pairs =
                bytemuck::pod_collect_to_vec::<_, f32>(&bytes).into_iter().zip(numbers(&want[key][&name]));
            pairs.for_each(|(got, want)| {
                assert!((got - want).abs() < 1e-5, "{key} of {name}: {got}, not {want}")
            });
        }
        let plain = nilgrad::Predictor::new(device, &saved, 16).unwrap().predict(&x).unwrap();
        let from_trainer = trainer.predict(&x).unwrap();
        assert!(from_trainer.values().iter().zip(plain.values()).all(|(a, b)| (a - b).abs() < 1e-5));
    }
}

/// The factor that dropout gives each of 40 × 250 elements, in two calls.
fn masks(device: &Device, batch: usize, seed: u64) -> [Vec<f32>; 2] {
    let mut b = Builder::new(0);
    let x = b.input("x", &[250]);
    let y = b.dropout(x, 0.2);
    let mut options = in_training(Loss::OutputGradient, batch);
    options.input_gradient = true;
    options.seed = seed;
    let mut solver = Solver::new(device, &b.finish(y).unwrap(), &options).unwrap();
    let ones = Array::from_fn([40, 250], |_| 1.0);
    [(); 2].map(|()| {
        let gradients = solver.gradients(&ones, &ones).unwrap();
        let mask = gradients.get("x").unwrap().values().to_vec();
        assert_eq!(gradients.loss(), mask.iter().sum::<f32>(), "the two passes have one mask");
        mask
    })
}

#[test]
fn masks_are_independent_and_the_same_on_each_device_and_in_pieces() {
    let [first, second] = masks(&Device::cpu(), 40, 0);
    assert!(first.iter().all(|factor| [0.0, 1.25].contains(factor)));
    let both_dropped = |other: &[f32]| {
        first.iter().zip(other).filter(|&(a, b)| a + b == 0.0).count() as f64 / other.len() as f64
    };
    assert!((both_dropped(&first) - 0.2).abs() < 0.015);
    for other in [&second, &masks(&Device::cpu(), 40, 1 << 50)[0], &first[1..], &first[250..]] {
        assert!((both_dropped(other) - 0.04).abs() < 0.008, "{}", both_dropped(other));
    }
    for (device, batch) in [(&Device::cpu(), 7), (gpu(), 40), (gpu(), 7)] {
        assert!(masks(device, batch, 0) == [first.clone(), second.clone()]);
    }
}

#[test]
fn gradients_in_training_mode_pass_the_check_and_the_audit_agrees() {
    let model = network(true, 0.3);
    let task = Task::small();
    let mut options = in_training(Loss::CrossEntropy, 43);
    for (device, class) in [(&Device::cpu(), None), (gpu(), None), (gpu(), "discrete".parse().ok())] {
        options.kernels_for = class;
        let mut solver = Solver::new(device, &model, &options).unwrap();
        let gradients = solver.gradients(&task.inputs, &task.targets).unwrap();
        let check = solver.check(&task.inputs, &task.targets).unwrap();
        assert!(check.passed, "{check:?}");
        assert_eq!(gradients.get("fc1.bias").unwrap().norm(), 0.0);
        let audit = Audit::new(device, &model, &options, &task.inputs, &task.targets).unwrap();
        let audited_norm =
            audit.parameters.iter().find(|parameter| parameter.name == "fc1.weight").unwrap().gradient_norm;
        assert!((audited_norm / gradients.get("fc1.weight").unwrap().norm() - 1.0).abs() < 1e-4);
        assert!(audit.attributions.unwrap().gap <= 0.01);
    }
}

#[test]
fn dropout_trains_alike_in_pieces_and_after_a_checkpoint() {
    let task = Task::new(network(false, 0.3), 600)
        .with(|task| (task.options.mode, task.options.batch) = (Mode::Train, 300));
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    for device in devices() {
        let mut whole = task.trained(&device, 2);
        let limit = Trainer::new(&device, &task.model, &task.options, &task.training)
            .unwrap()
            .statistics()
            .device_bytes
            / 2;
        let mut cut = task.with(|task| task.options.memory_limit = Some(limit)).trained(&device, 2);
        assert!(cut.statistics().rows_at_once < 300);
        assert_same_change(&task.model, &cut.model().unwrap(), &whole.model().unwrap(), "in pieces");
        task.trained(&device, 1).save_checkpoint(&file, "").unwrap();
        let mut resumed = task.trainer(&device);
        resumed.load_checkpoint(&file).unwrap();
        task.run(&mut resumed, 1..2);
        assert!(state(&mut resumed) == state(&mut whole));
    }
}

#[test]
fn batch_norm_refuses_pieces_and_a_single_value() {
    let task = Task::small();
    let mut solver =
        Solver::new(&Device::cpu(), &network(true, 0.0), &in_training(Loss::CrossEntropy, 16)).unwrap();
    assert_refused(
        solver.gradients(&task.inputs, &task.targets),
        "batch norm in training mode needs its whole batch",
    );
    let [x, y] = [&task.inputs, &task.targets].map(|all| all.select_rows(&[0]).unwrap());
    assert_refused(solver.gradients(&x, &y), "more than one value");
}

#[test]
fn version_2_of_the_checkpoint_is_read() {
    let task = Task::new(network(true, 0.3), 43)
        .with(|task| (task.options.mode, task.training.average) = (Mode::Train, Some(0.9)));
    let sample = fixture("formats/checkpoint-2.safetensors");
    let mut trainer = task.trainer(&Device::cpu());
    assert_eq!(trainer.load_checkpoint(&sample).unwrap(), "notes");
    assert!(state(&mut trainer) == tensors(&sample));
    assert!(tensors(&sample).contains_key("average/bn.running_var"));
}

#[test]
fn a_tape_gives_the_gradients_of_its_pass_whether_or_not_another_came_between() {
    let model = network(false, 0.5);
    let options = in_training(Loss::OutputGradient, 6);
    let [a, b] = [1, 2].map(|seed| Arrays::new().with("input", uniform(seed, &[6, 5])));
    let seed = uniform(3, &[6, 3]);
    let dot = |a: &Array, b: &Array| a.values().iter().zip(b.values()).map(|(a, b)| a * b).sum::<f32>();
    for device in devices() {
        let mut solver = Solver::for_inputs(&device, &model, &options, &a).unwrap();
        let passes = [&a, &b].map(|inputs| solver.forward(inputs).unwrap());
        for (outputs, tape) in passes.iter().rev() {
            let (name, output) = outputs.iter().next().unwrap();
            let gradients = solver.backward(tape, &Arrays::new().with(name, seed.clone())).unwrap();
            // The output is linear in the last layer's parameters, so this holds with the same mask alone.
            let sum = ["fc2.weight", "fc2.bias"]
                .map(|parameter| dot(gradients.get(parameter).unwrap(), model.parameter(parameter).unwrap()));
            assert!(
                (sum[0] + sum[1] - dot(output, &seed)).abs() < 1e-5,
                "{sum:?} and {}",
                dot(output, &seed)
            );
        }
    }
}
