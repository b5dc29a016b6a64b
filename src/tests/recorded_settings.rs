//! What the host sets between recorded commands, and targets that count for nothing in an app's buffers.

use super::app::app;
use super::case::assert_close;
use crate::{
    Array, Arrays, Builder, Device, Loss, Model, Optimizer, Options, Part, Result, Solver, Trainer, Training,
};

fn linear(outputs: usize) -> Model {
    let mut b = Builder::new(0);
    let x = b.input("x", &[2]);
    let y = b.linear("fc", x, outputs);
    b.finish(y).unwrap()
}

fn points(rows: usize) -> Array {
    Array::from_fn([rows, 2], |at| (at as f32).sin())
}

/// One on the app's device, and one on the CPU path that is to give the same.
fn pair(model: &Model, options: &Options, training: &Training) -> [Trainer; 2] {
    let whole = Options { memory_limit: None, ..options.clone() };
    [(&app().lent, options), (&Device::cpu(), &whole)]
        .map(|(device, options)| Trainer::new(device, model, options, training).unwrap())
}

fn record_step(
    trainer: &mut Trainer,
    encoder: &mut wgpu::CommandEncoder,
    x: &Array,
    y: &Array,
) -> Result<()> {
    let [input, target] = [x, y].map(|array| app().buffer(array.values()));
    trainer.record(encoder)?.input(input.slice(..), x.rows())?.target(target.slice(..))?.step().map(drop)
}

fn widened(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

#[track_caller]
fn assert_same_weights(got: &mut Trainer, want: &mut Trainer) {
    let [got, want] = [got, want].map(|trainer| trainer.model().unwrap());
    for (name, values) in want.parameters() {
        assert_close(&widened(got.parameter(name).unwrap().values()), &widened(values.values()), 1e-5, name);
    }
}

#[test]
fn a_setting_takes_effect_in_its_place_among_the_recorded_steps() {
    let x = points(4);
    let y = Array::from_fn([4, 1], |at| at as f32);
    let folder = tempfile::tempdir().unwrap();
    let start = folder.path().join("start");
    let [mut got, mut want] =
        pair(&linear(1), &Options::new(Loss::Mse, 4), &Training::new(Optimizer::Sgd, 0.1));
    want.save_checkpoint(&start, "").unwrap();
    type Setting<'a> = &'a dyn Fn(&mut Trainer) -> Result<()>;
    let settings: [Setting; 5] = [
        &|trainer| trainer.set_learning_rate(1e-6),
        &|trainer| trainer.set_learning_rate(0.05),
        &|trainer| trainer.set_parameter("fc.bias", Array::new([1], [7.0])?),
        &|trainer| trainer.reset_optimizer(),
        &|trainer| trainer.load_checkpoint(&start).map(drop),
    ];
    for (setting, steps_after) in settings.iter().flat_map(|setting| [(setting, 1), (setting, 0)]) {
        let frame = |encoder: &mut wgpu::CommandEncoder| {
            record_step(&mut got, encoder, &x, &y)?;
            setting(&mut got)?;
            // Reading on the host must not let the setting overtake the step either.
            got.progress()?;
            (0..steps_after).try_for_each(|_| record_step(&mut got, encoder, &x, &y))
        };
        app().frame(frame).unwrap();
        want.step(&x, &y).unwrap();
        setting(&mut want).unwrap();
        (0..steps_after).for_each(|_| want.step(&x, &y).unwrap());
        assert_same_weights(&mut got, &mut want);
    }
}

#[test]
fn a_new_parameter_reaches_a_follower_and_the_weight_buffer_in_its_place() {
    let [mut trainer, _] = pair(&linear(1), &Options::new(Loss::Mse, 4), &Training::new(Optimizer::Sgd, 0.1));
    let mut follower = trainer.predictor(1).unwrap();
    let bias = |value: f32| Array::new([1], [value]).unwrap();
    let [before, after] = [(); 2].map(|()| app().buffer(&[0.0_f32]));
    trainer.set_parameter("fc.bias", bias(1.0)).unwrap();
    let frame = |encoder: &mut wgpu::CommandEncoder| {
        follower.record(encoder)?.copy(Part::Parameter("fc.bias"), before.slice(..))?;
        trainer.set_parameter("fc.bias", bias(2.0))?;
        follower.record(encoder)?.copy(Part::Parameter("fc.bias"), after.slice(..)).map(drop)
    };
    app().frame(frame).unwrap();
    trainer.set_parameter("fc.bias", bias(3.0)).unwrap();
    assert_eq!([app().read(&before), app().read(&after)], [[1.0], [2.0]]);
    assert_eq!(app().read(trainer.weight_buffer().unwrap())[4], 3.0);
}

#[test]
fn recorded_labels_are_ignored_and_weighted_as_those_from_the_host() {
    const ROWS: usize = 300;
    let model = linear(3);
    let x = points(ROWS);
    let labels = Array::from_fn([ROWS], |at| if at % 7 < 3 || at > 250 { -100.0 } else { (at % 3) as f32 });
    let plain = Options::new(Loss::CrossEntropy, ROWS);
    let weighted =
        Options { class_weights: vec![0.5, 2.0, 1.0], memory_limit: Some(12_000), ..plain.clone() };
    for options in [plain, weighted] {
        let [mut got, mut want] = pair(&model, &options, &Training::new(Optimizer::Sgd, 0.5));
        assert_eq!(got.statistics().rows_at_once < ROWS, options.memory_limit.is_some());
        app().frame(|encoder| record_step(&mut got, encoder, &x, &labels)).unwrap();
        want.step(&x, &labels).unwrap();
        assert_same_weights(&mut got, &mut want);

        // A label that is no class changes nothing, and is counted.
        let wrong = Array::from_fn([ROWS], |at| if at == 5 { 3.0 } else { 0.0 });
        app().frame(|encoder| record_step(&mut got, encoder, &x, &wrong)).unwrap();
        assert_same_weights(&mut got, &mut want);
        assert_eq!(got.progress().unwrap().skipped_steps, 1);
    }
}

#[test]
fn a_solver_counts_the_labels_of_its_valid_rows_alone() {
    let model = linear(3);
    let options = Options::new(Loss::CrossEntropy, 4);
    let mut solver = Solver::new(&app().lent, &model, &options).unwrap();
    let [x, labels] = [points(4).values(), &[2.0, -100.0, 1.0, 0.0]].map(|values| app().buffer(values));
    let loss = app().buffer(&[0.0_f32]);
    let frame = |encoder: &mut wgpu::CommandEncoder| {
        let mut recorder = solver.record(encoder)?;
        recorder.input(x.slice(..), 4)?.valid_rows(app().buffer(&[3_u32]).slice(..))?;
        recorder.target(labels.slice(..))?.gradients()?.copy(Part::Loss, loss.slice(..)).map(drop)
    };
    app().frame(frame).unwrap();
    let counted = (points(4).select_rows(&[0, 2]).unwrap(), Array::new([2], [2.0, 1.0]).unwrap());
    let want =
        Solver::new(&Device::cpu(), &model, &options).unwrap().gradients(&counted.0, &counted.1).unwrap();
    assert_close(&widened(&app().read(&loss)), &[want.loss().into()], 1e-5, "the loss");
}

#[test]
fn batches_that_are_added_up_count_by_their_labels() {
    let model = linear(3);
    let x = points(8);
    let labels = Array::new([8], [0.0, -100.0, -100.0, -100.0, 2.0, 1.0, -100.0, 0.0]).unwrap();
    let training = Training { accumulate: true, ..Training::new(Optimizer::Sgd, 0.5) };
    let [mut got, mut want] = pair(&model, &Options::new(Loss::CrossEntropy, 8), &training);
    let frame = |encoder: &mut wgpu::CommandEncoder| {
        let mut recorder = got.record(encoder)?;
        for rows in [&[1, 2][..], &[0, 3], &[4, 5, 6, 7]] {
            let [input, target] =
                [&x, &labels].map(|all| app().buffer(all.select_rows(rows).unwrap().values()));
            recorder.input(input.slice(..), rows.len())?.target(target.slice(..))?.gradients()?;
        }
        recorder.step().map(drop)
    };
    app().frame(frame).unwrap();
    want.step(&x, &labels).unwrap();
    assert_same_weights(&mut got, &mut want);
}

#[test]
fn a_row_with_the_weight_0_may_have_any_target() {
    let options = Options { row_weights: true, ..Options::new(Loss::RelativeL2, 4) };
    let weights = Array::new([4], [1.0, 0.0, 2.0, 0.0]).unwrap();
    let targets = |a: f32, b: f32| Array::new([4, 1], [1.0, a, 3.0, b]).unwrap();
    let with_weights = |y: Array| Arrays::new().with("output", y).with(Options::ROW_WEIGHTS, weights.clone());
    let [mut got, mut want] = pair(&linear(1), &options, &Training::new(Optimizer::Sgd, 0.01));
    let spoilt = targets(f32::INFINITY, f32::NAN);
    let [x, y, w] = [&points(4), &spoilt, &weights].map(|array| app().buffer(array.values()));
    let frame = |encoder: &mut wgpu::CommandEncoder| {
        got.record(encoder)?
            .input(x.slice(..), 4)?
            .target(y.slice(..))?
            .row_weights(w.slice(..))?
            .step()
            .map(drop)
    };
    app().frame(frame).unwrap();
    got.step_named(&points(4).into(), &with_weights(spoilt)).unwrap();
    (0..2).for_each(|_| want.step_named(&points(4).into(), &with_weights(targets(5.0, 6.0))).unwrap());
    assert_same_weights(&mut got, &mut want);
    assert_eq!(got.progress().unwrap().skipped_steps, 0);
}
