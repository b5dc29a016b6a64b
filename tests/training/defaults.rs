//! What a trainer does with no option set, and the rules that a checkpoint keeps.

use nilgrad::{
    Audit, Device, Loss, Mode, Model, NormalLoss, Optimizer, Options, Precision, Schedule, Solver, Trainer,
    Training,
};

use crate::harness::*;
use crate::modes::network;

fn in_mode(task: &Task, mode: Mode) -> Task {
    task.with(|task| task.options.mode = mode)
}

#[test]
fn a_trainer_runs_in_training_mode_and_a_solver_does_not() {
    let task = Task::new(network(true, 0.3), 43);
    let cpu = Device::cpu();
    let [by_default, train, eval] = [Mode::Auto, Mode::Train, Mode::Eval].map(|mode| in_mode(&task, mode));
    assert_eq!(task.options.mode, Mode::Auto);
    let ends = [&by_default, &train, &eval].map(|task| state(&mut task.trained(&cpu, 1)));
    assert!(ends[0] == ends[1] && ends[0] != ends[2]);
    let [got, want] = [by_default, eval].map(|Task { model, options, inputs, targets, .. }| {
        Solver::new(&cpu, &model, &options).unwrap().gradients(&inputs, &targets).unwrap()
    });
    assert_eq!(got, want);
}

#[test]
fn a_frozen_batch_norm_keeps_its_statistics_unless_training_mode_is_asked_for() {
    let task = Task::new(network(true, 0.0), 43);
    let cpu = Device::cpu();
    let freezings: [fn(&mut Task); 4] = [
        |task| task.options.last_layers = Some(1),
        |task| task.options.terms = Some(1),
        |task| task.options.parameters = vec!["fc?.*".to_owned()],
        |task| task.options.parameters = task.model.add_adapters(&[], 2, 2.0, 0).unwrap(),
    ];
    for freeze in freezings {
        let [by_default, train, eval] = [Mode::Auto, Mode::Train, Mode::Eval].map(|mode| {
            in_mode(&task.with(freeze), mode).trained(&cpu, 1).model().unwrap().state_dict().unwrap()
        });
        assert_ne!(train.get("bn.running_mean"), eval.get("bn.running_mean"));
        assert!(by_default.iter().eq(eval.iter()));
    }
}

#[test]
fn a_checkpoint_resumes_in_the_mode_that_it_began_in() {
    let task = Task::new(network(true, 0.3), 43).with(|task| task.options.last_layers = Some(1));
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    for (device, mode) in [(gpu(), Mode::Eval), (&Device::cpu(), Mode::Train), (&Device::cpu(), Mode::Auto)] {
        let mut unbroken = in_mode(&task, mode).trained(device, 1);
        unbroken.save_checkpoint(&file, "").unwrap();
        let mut resumed = task.trainer(device);
        resumed.load_checkpoint(&file).unwrap();
        for trainer in [&mut unbroken, &mut resumed] {
            task.run(trainer, 1..2);
        }
        assert!(state(&mut resumed) == state(&mut unbroken), "{mode}");
    }
    let mut other = in_mode(&task, Mode::Eval).trainer(&Device::cpu());
    assert_refused(other.load_checkpoint(&file), "its mode is auto, not eval");
}

#[test]
fn a_checkpoint_of_version_2_keeps_eval_mode_and_takes_the_output_for_logits() {
    let model = Model::load(fixture("formats/runs-2/softmax-start.onnx")).unwrap();
    let task = Task::new(model, 16);
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let mut first = task.trainer(&Device::cpu());
    first.load_checkpoint(fixture("formats/runs-2/softmax.onnx.checkpoint")).unwrap();
    first.save_checkpoint(&file, "").unwrap();
    let mut trainer = task.trainer(&Device::cpu());
    trainer.load_checkpoint(&file).unwrap();

    let outputs = trainer.predict(&task.inputs).unwrap();
    let loss =
        |(row, &label): (&[f32], &f32)| row.iter().map(|p| p.exp()).sum::<f32>().ln() - row[label as usize];
    let want = outputs.values().chunks(3).zip(task.targets.values()).map(loss).sum::<f32>() / 16.0;
    trainer.step(&task.inputs, &task.targets).unwrap();
    assert!((trainer.progress().unwrap().loss.unwrap() - f64::from(want)).abs() < 1e-5);
}

#[test]
fn a_checkpoint_of_version_3_loads() {
    let task = Task::new(network(true, 0.3), 43).with(|task| task.options.last_layers = Some(1));
    let sample = fixture("formats/checkpoint-3.safetensors");
    let mut trainer = task.trainer(&Device::cpu());
    assert_eq!(trainer.load_checkpoint(&sample).unwrap(), "notes");
    assert_eq!(trainer.progress().unwrap().steps, 6);
    assert!(state(&mut trainer) == tensors(&sample));
}

#[test]
fn an_evaluation_gives_the_loss_that_is_trained_with_its_eikonal_term() {
    let model = mlp(0, &[3, 8, 1]);
    let x = uniform(1, &[40, 3]);
    let y = uniform(2, &[40, 1]);
    let mut options = Options::new(Loss::Mse, 16);
    options.normal_loss = Some(NormalLoss::Eikonal(0.7));
    let want = Solver::new(&Device::cpu(), &model, &options).unwrap().gradients(&x, &y).unwrap().loss();
    for device in devices() {
        let mut trainer =
            Trainer::new(&device, &model, &options, &Training::new(Optimizer::Adam, 0.01)).unwrap();
        assert!((trainer.evaluate(&x, &y).unwrap().loss / f64::from(want) - 1.0).abs() < 1e-5);
    }
}

#[test]
fn an_audit_refuses_the_options_that_it_would_not_follow() {
    type Change = fn(&mut Options);
    let changes: [(Change, &str); 4] = [
        (|options| options.terms = Some(1), "no count of terms"),
        (|options| options.precision = Precision::Mixed, "the precision f32"),
        (|options| options.schedule = Some(Schedule::Neumann), "no schedule"),
        (|options| options.normals = true, "no normals"),
    ];
    for (change, cause) in changes {
        let Task { model, options, inputs, targets, .. } =
            Task::small().with(|task| change(&mut task.options));
        assert_refused(Audit::new(&Device::cpu(), &model, &options, &inputs, &targets), cause);
    }
}

#[test]
fn the_error_for_a_memory_limit_names_the_least_that_will_do() {
    // The first is mostly weights, whose sums over pieces would cost more than its whole batch does.
    for (widths, batch) in [(&[5, 300, 300, 3][..], 4), (&[5, 7, 3], 4000)] {
        let task = Task::new(mlp(0, widths), 4).with(|task| task.options.batch = batch);
        let under = |limit: usize| {
            let Task { model, options, training, .. } =
                task.with(|task| task.options.memory_limit = Some(limit));
            Trainer::new(&Device::cpu(), &model, &options, &training).map(drop)
        };
        let message = under(100).unwrap_err().to_string();
        let need: usize = message.split(' ').find_map(|word| word.parse().ok()).unwrap();
        under(need).unwrap();
        assert_refused(under(need - 4), &format!("needs {need} bytes"));
    }
}
