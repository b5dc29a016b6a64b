//! Steps whose loss or gradient is not finite.

use nilgrad::{Array, Builder, Device, Loss, Model, Optimizer, Options, Trainer, Training};

use crate::harness::{Task, assert_refused, assert_same_change, devices, state};

const GOOD: &[usize] = &[0, 1];
/// The root has no slope at 0, but the loss is finite.
const BAD_GRADIENT: &[usize] = &[0, 2];
/// The square of the error overflows, but the gradient is finite.
const BAD_LOSS: &[usize] = &[3, 1];

/// √(x · gain), and then two layers, of which one is orthogonal.
fn roots(optimizer: Optimizer) -> Task {
    let mut b = Builder::new(0);
    let x = b.input("input", &[2]);
    let gain = b.parameter("gain", Array::from_fn([2], |_| 1.0));
    let scaled = b.mul(x, gain);
    let root = b.op("Sqrt", &[scaled], &[]);
    let turned = b.orthogonal("turn", root);
    let y = b.linear("head", turned, 1);
    let mut training = Training::new(optimizer, 0.01);
    training.weight_decay = 0.1;
    Task {
        model: b.finish(y).unwrap(),
        options: Options::new(Loss::Mse, 2),
        training,
        inputs: Array::new([4, 2], [1.0, 2.0, 3.0, 0.5, 0.0, 1.0, 1.0, 1.0]).unwrap(),
        targets: Array::new([4, 1], [1.0, -1.0, 2.0, 1e25]).unwrap(),
    }
}

fn take(trainer: &mut Trainer, steps: &[&[usize]]) -> nilgrad::Progress {
    steps.iter().for_each(|rows| trainer.step_on(rows).unwrap());
    trainer.progress().unwrap()
}

#[test]
fn a_bad_step_is_counted_and_changes_neither_weights_nor_moments() {
    let clipped = roots(Optimizer::AdamW).with(|task| task.training.clip_norm = Some(1.0));
    for (device, task) in
        devices().iter().flat_map(|device| [(device, roots(Optimizer::Sgd)), (device, clipped.clone())])
    {
        let mut trainer = task.trainer(device);
        take(&mut trainer, &[GOOD, GOOD]);
        let before = state(&mut trainer);

        let progress = take(&mut trainer, &[BAD_GRADIENT]);
        assert_eq!(
            (progress.steps, progress.skipped_steps, progress.bad_step, progress.rows),
            (3, 1, None, 2)
        );
        let progress = take(&mut trainer, &[BAD_LOSS, BAD_LOSS]);
        assert_eq!(
            (progress.steps, progress.skipped_steps, progress.bad_step, progress.loss),
            (5, 3, Some(4), None)
        );
        assert_eq!(state(&mut trainer), before);

        // Adam's correction does not count the skipped steps either.
        assert_eq!(take(&mut trainer, &[GOOD]).skipped_steps, 3);
        let mut unbroken = task.trainer(device);
        take(&mut unbroken, &[GOOD; 3]);
        assert_eq!(state(&mut trainer), state(&mut unbroken));
        assert_ne!(state(&mut trainer), before);
    }
}

#[test]
fn a_bad_loss_can_freeze_the_run_until_a_checkpoint_is_loaded() {
    let task = roots(Optimizer::Adam).with(|task| task.training.stop_on_bad_loss = true);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("good");
    for device in devices() {
        let mut trainer = task.trainer(&device);
        assert_eq!(take(&mut trainer, &[GOOD, BAD_GRADIENT, GOOD]).bad_step, None);
        trainer.save_checkpoint(&path, "").unwrap();
        let before = state(&mut trainer);

        let progress = take(&mut trainer, &[BAD_LOSS, GOOD, GOOD]);
        assert_eq!((progress.steps, progress.skipped_steps, progress.bad_step), (4, 2, Some(4)));
        assert_eq!(state(&mut trainer), before);
        assert_eq!(trainer.first_non_finite(&task.inputs).unwrap(), None, "the fault is the loss's own");

        trainer.load_checkpoint(&path).unwrap();
        let progress = take(&mut trainer, &[GOOD]);
        assert_eq!((progress.steps, progress.skipped_steps, progress.bad_step), (4, 1, None));
        assert_ne!(state(&mut trainer), before);
    }
}

/// Three layers of one number each, with these weights.
fn line(weights: [f32; 3]) -> Model {
    let mut b = Builder::new(0);
    let x = b.input("input", &[1]);
    let y = ["fc1", "fc2", "fc3"].iter().fold(x, |x, name| b.linear(name, x, 1));
    let mut model = b.finish(y).unwrap();
    for (number, weight) in (1..).zip(weights) {
        model.set_parameter(&format!("fc{number}.weight"), Array::from_fn([1, 1], |_| weight)).unwrap();
    }
    model
}

fn column(values: &[f32]) -> Array {
    Array::new([values.len(), 1], values).unwrap()
}

fn sgd(device: &Device, model: &Model, rate: f64, clip_norm: Option<f64>) -> Trainer {
    let mut training = Training::new(Optimizer::Sgd, rate);
    training.clip_norm = clip_norm;
    Trainer::new(device, model, &Options::new(Loss::L1, 2), &training).unwrap()
}

#[test]
fn the_first_layer_that_overflows_is_named_whatever_the_sign_and_the_row() {
    for device in devices() {
        let mut trainer = sgd(&device, &line([1.0, 1e15, 1e15]), 0.1, None);
        let mut culprit = |rows: &[f32]| trainer.first_non_finite(&column(rows)).unwrap();
        assert_eq!(culprit(&[1.0, 2.0, 3.0]), None);
        assert_eq!(culprit(&[1.0, 1e15]).as_deref(), Some("fc3"));
        assert_eq!(culprit(&[1.0, 1e15, 1e30]).as_deref(), Some("fc2"));
        assert_eq!(culprit(&[-1e30]).as_deref(), Some("fc2"));
    }
}

#[test]
fn a_mask_of_minus_infinity_is_no_fault() {
    let mut b = Builder::new(0);
    let x = b.input("input", &[1]);
    let scores = b.linear("scores", x, 2);
    let mask = b.constant(Array::new([2], [0.0, f32::NEG_INFINITY]).unwrap());
    let masked = b.add(scores, mask);
    let y = b.softmax(masked, -1);
    let mut trainer = sgd(&Device::cpu(), &b.finish(y).unwrap(), 0.1, None);
    assert_eq!(trainer.first_non_finite(&column(&[1.0])).unwrap(), None);
}

#[test]
fn weights_that_have_overflowed_are_named_and_never_saved() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("good");
    for device in devices() {
        let mut trainer = sgd(&device, &line([1.0; 3]), 1e20, None);
        trainer.save_checkpoint(&path, "good").unwrap();
        trainer.step(&column(&[1e25]), &column(&[0.0])).unwrap();
        assert_eq!(trainer.first_non_finite(&column(&[1.0])).unwrap().as_deref(), Some("fc1.weight"));
        assert_refused(trainer.model(), "\"fc1.weight\" holds -inf");
        assert_refused(trainer.save_checkpoint(&path, "bad"), "\"fc1.weight\" (weights) holds -inf");
        assert_eq!(trainer.load_checkpoint(&path).unwrap(), "good");
    }
}

#[test]
fn clipping_copes_with_a_gradient_whose_square_overflows_and_with_zero() {
    let start = line([1.0; 3]);
    // Each weight's gradient is the input, and beside that a bias's is nothing.
    let want = line([1.0 - 0.5 / 3.0_f32.sqrt(); 3]);
    for device in devices() {
        let mut trainer = sgd(&device, &start, 0.5, Some(1.0));
        let one = column(&[1.0]);
        let huge = column(&[1e30]);
        let exact = trainer.predict(&one).unwrap();
        trainer.step(&one, &exact).unwrap();
        trainer.step(&huge, &one).unwrap();
        assert_eq!(trainer.progress().unwrap().skipped_steps, 0);
        assert_same_change(&start, &trainer.model().unwrap(), &want, &device.info().name);
    }
}

#[test]
fn adam_moves_by_its_rate_even_if_the_gradients_square_overflows() {
    let start = line([1.0; 3]);
    let options = Options::new(Loss::L1, 1);
    let training = Training::new(Optimizer::Adam, 0.25);
    for device in devices() {
        let mut trainer = Trainer::new(&device, &start, &options, &training).unwrap();
        trainer.step(&column(&[1e30]), &column(&[0.0])).unwrap();
        let end = trainer.model().unwrap();
        for (name, old) in start.parameters() {
            let moved = old.values()[0] - end.parameter(name).unwrap().values()[0];
            assert!((moved - 0.25).abs() < 1e-5, "\"{name}\" has moved by {moved}");
        }
    }
}
