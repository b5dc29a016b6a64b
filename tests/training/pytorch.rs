//! Twenty steps of each optimizer, against those that `fixtures/optimizers.py` takes in PyTorch.

use std::collections::BTreeMap;

use nilgrad::{AdapterClass, Array, Device, Model, Optimizer, Options, Training};

use crate::harness::{Task, assert_refused, assert_same_change, fixture, gpu};

type Weights = BTreeMap<String, Vec<f32>>;

#[derive(serde::Deserialize)]
struct Fixture {
    inputs: Vec<f32>,
    targets: Vec<f32>,
    batches: Vec<Vec<usize>>,
    start: Weights,
    runs: Vec<Run>,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Run {
    optimizer: Optimizer,
    learning_rate: f64,
    momentum: Option<f64>,
    betas: Option<[f64; 2]>,
    epsilon: Option<f64>,
    weight_decay: Option<f64>,
    clip_norm: Option<f64>,
    cosine_steps: Option<u64>,
    losses: Vec<f64>,
    weights: Weights,
}

impl Run {
    fn training(&self) -> Training {
        let mut training = Training::new(self.optimizer, self.learning_rate);
        training.momentum = self.momentum.unwrap_or(training.momentum);
        training.betas = self.betas.unwrap_or(training.betas);
        training.epsilon = self.epsilon.unwrap_or(training.epsilon);
        training.weight_decay = self.weight_decay.unwrap_or(training.weight_decay);
        training.clip_norm = self.clip_norm;
        training.cosine_steps = self.cosine_steps;
        training
    }
}

fn model_with(weights: &Weights) -> Model {
    let mut model = Task::small().model;
    for (name, values) in weights {
        let shape = model.parameter(name).unwrap().shape().to_vec();
        model.set_parameter(name, Array::new(shape, &values[..]).unwrap()).unwrap();
    }
    model
}

fn assert_runs_match(device: &Device, chosen: fn(&Run) -> bool, change: fn(&mut Options)) {
    let fixture: Fixture =
        serde_json::from_slice(&std::fs::read(fixture("optimizers.json")).unwrap()).unwrap();
    let mut task = Task::small();
    task.model = model_with(&fixture.start);
    task.inputs = Array::new(task.inputs.shape(), fixture.inputs).unwrap();
    task.targets = Array::new(task.targets.shape(), fixture.targets).unwrap();
    change(&mut task.options);
    let runs: Vec<&Run> = fixture.runs.iter().filter(|run| chosen(run)).collect();
    assert!(!runs.is_empty() && fixture.batches.len() == 20);

    let mut worst_loss = 0.0_f64;
    let mut worst_change = 0.0_f64;
    for run in runs {
        task.training = run.training();
        let what = format!("{:?} on {}", task.training, device.info());
        let mut trainer = task.trainer(device);
        for (step, rows) in fixture.batches.iter().enumerate() {
            trainer.step_on(rows).unwrap();
            let error = (trainer.progress().unwrap().loss.unwrap() / run.losses[step] - 1.0).abs();
            assert!(error <= 1e-4, "{what}: the loss of step {step} is off by {error:e}");
            worst_loss = worst_loss.max(error);
        }
        let error =
            assert_same_change(&task.model, &trainer.model().unwrap(), &model_with(&run.weights), &what);
        worst_change = worst_change.max(error);
    }
    println!(
        "{}: losses within {worst_loss:.1e}, changes of weights within {worst_change:.1e}",
        device.info()
    );
}

#[test]
fn every_optimizer_matches_on_the_cpu() {
    assert_runs_match(&Device::cpu(), |_| true, |_| {});
}

#[test]
fn every_optimizer_matches_on_the_gpu() {
    assert_runs_match(gpu(), |_| true, |_| {});
}

fn adam_with_every_setting(run: &Run) -> bool {
    run.optimizer == Optimizer::Adam && run.clip_norm.is_some()
}

#[test]
fn kernels_shaped_for_a_graphics_card_match() {
    assert_runs_match(gpu(), adam_with_every_setting, |options| {
        options.kernels_for = Some(AdapterClass::Discrete)
    });
}

#[test]
fn unfused_kernels_match() {
    assert_runs_match(gpu(), adam_with_every_setting, |options| options.fusion = false);
}

#[test]
fn settings_out_of_range_are_refused_by_name() {
    type Change = fn(&mut Training);
    let changes: [(Change, &str); 8] = [
        (|training| training.learning_rate = f64::NAN, "the learning rate is NaN"),
        (|training| training.momentum = 1.0, "the momentum is 1"),
        (|training| training.betas[0] = -0.1, "the first beta is -0.1"),
        (|training| training.betas[1] = 1.0, "the second beta is 1"),
        (|training| training.epsilon = 0.0, "epsilon is 0"),
        (|training| training.weight_decay = -1.0, "the weight decay is -1"),
        (|training| training.clip_norm = Some(0.0), "the clipping norm is 0"),
        (|training| training.cosine_steps = Some(0), "count of steps is 0"),
    ];
    for (change, cause) in changes {
        let task = Task::small().with(|task| change(&mut task.training));
        assert_refused(
            nilgrad::Trainer::new(&Device::cpu(), &task.model, &task.options, &task.training),
            cause,
        );
    }
}
