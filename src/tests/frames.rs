//! What a renderer records besides plain steps: full frames, sums over frames, weights, normals and timestamps.

use super::app::{App, app};
use super::case::assert_close;
use super::recording::{batch, field, first_rows, weights};
use crate::{
    AdapterClass, Array, Arrays, Builder, Device, Loss, Mode, Model, NormalLoss, Optimizer, Options, Part,
    Predictor, Recorder, Solver, Trainer, Training,
};

const ROWS: usize = 300;

#[track_caller]
fn assert_same<'a>(got: impl IntoIterator<Item = &'a f32>, want: impl IntoIterator<Item = &'a f32>) {
    let widen = |&value: &f32| f64::from(value);
    assert_close(
        &Vec::from_iter(got.into_iter().map(widen)),
        &Vec::from_iter(want.into_iter().map(widen)),
        1e-4,
        "the result",
    );
}

#[track_caller]
fn assert_same_weights(got: &mut Trainer, want: &mut Trainer) {
    weights(got).iter().zip(weights(want)).for_each(|(got, want)| assert_same(got.values(), want.values()));
}

fn sgd() -> Training {
    Training::new(Optimizer::Sgd, 0.5)
}

/// A part of this many values, once the frame has run.
fn copied(recorder: &mut Recorder, part: Part, len: usize) -> wgpu::Buffer {
    let buffer = app().buffer(&vec![0.0_f32; len]);
    recorder.copy(part, buffer.slice(..)).unwrap();
    buffer
}

fn give<'r, 'a>(
    recorder: &'r mut Recorder<'a>,
    (x, y): &(Array, Array),
) -> crate::Result<&'r mut Recorder<'a>> {
    recorder.input(app().buffer(x.values()).slice(..), x.rows())?.target(app().buffer(y.values()).slice(..))
}

/// With room for only a part of the batch.
fn cramped(loss: Loss, class: AdapterClass) -> Options {
    Options { memory_limit: Some(60_000), kernels_for: Some(class), ..Options::new(loss, ROWS) }
}

#[test]
fn a_batch_in_pieces_steps_as_a_whole_one_whatever_the_count_of_valid_rows() {
    for class in [AdapterClass::Software, AdapterClass::Discrete] {
        let mut trainer = Trainer::new(&app().lent, &field(), &cramped(Loss::Mse, class), &sgd()).unwrap();
        let mut want =
            Trainer::new(&Device::cpu(), &field(), &Options::new(Loss::Mse, ROWS), &sgd()).unwrap();
        assert!(trainer.statistics().rows_at_once < ROWS / 2);
        let record = |encoder: &mut wgpu::CommandEncoder| {
            for (seed, (rows, count)) in
                (0..).zip([(ROWS, None), (ROWS, Some(170)), (ROWS, Some(0)), (5, None), (ROWS, Some(3))])
            {
                let data = batch(seed, rows);
                let mut recorder = trainer.record(encoder)?;
                give(&mut recorder, &data)?;
                if let Some(count) = count {
                    recorder.valid_rows(app().buffer(&[count as u32]).slice(..))?;
                }
                recorder.step()?;
                if let valid @ 1.. = count.unwrap_or(rows) {
                    want.step(&first_rows(&data.0, valid), &first_rows(&data.1, valid))?;
                }
            }
            Ok(())
        };
        app().frame(record).unwrap();
        assert_same_weights(&mut trainer, &mut want);
        assert_eq!(trainer.progress().unwrap().rows, want.progress().unwrap().rows);
    }
}

#[test]
fn a_solver_in_pieces_takes_the_apps_losses_on_outputs_and_normals() {
    let model = field();
    let (x, seed) = batch(0, ROWS);
    let rate = batch(1, ROWS).0;
    let with_normals =
        |options| Options { input_gradient: true, normal_loss: Some(NormalLoss::Gradient), ..options };
    let mut solver = Solver::new(
        &app().lent,
        &model,
        &with_normals(cramped(Loss::OutputGradient, AdapterClass::Software)),
    )
    .unwrap();
    assert!(solver.statistics().rows_at_once < ROWS);
    let record = |encoder: &mut wgpu::CommandEncoder| {
        let mut r = solver.record(encoder)?;
        r.input(app().buffer(x.values()).slice(..), ROWS)?.forward()?;
        let first = [copied(&mut r, Part::Output, 3 * ROWS), copied(&mut r, Part::Normals, 2 * ROWS)];
        assert!(
            r.target(app().buffer(seed.values()).slice(..))?
                .gradients()
                .unwrap_err()
                .to_string()
                .contains("normal_gradient")
        );
        r.normal_gradient(app().buffer(rate.values()).slice(..))?.gradients()?;
        Ok((
            first,
            [
                copied(&mut r, Part::Gradient("fc1.weight"), 128),
                copied(&mut r, Part::InputGradient, 2 * ROWS),
            ],
        ))
    };
    let ([output, normals], gradients) = app().frame(record).unwrap();

    let mut predictor = Predictor::with_options(
        &Device::cpu(),
        &model,
        &Options { normals: true, ..Options::new(Loss::Mse, ROWS) },
    )
    .unwrap();
    assert_same(&app().read(&output), predictor.predict(&x).unwrap().values());
    assert_same(&app().read(&normals), predictor.normals(&x).unwrap().values());
    // The gradient is the seed's, plus the Hessian's product for the first output alone.
    let options = Options { input_gradient: true, ..Options::new(Loss::OutputGradient, ROWS) };
    let mut plain = Solver::new(&Device::cpu(), &model, &options).unwrap();
    let probe = Array::from_fn([ROWS, 3], |at| f32::from(at % 3 == 0));
    assert_same(&app().read(&normals), plain.gradients(&x, &probe).unwrap().get("x").unwrap().values());
    let parts = [
        plain.gradients(&x, &seed),
        plain.hessian_product(&(&x).into(), &probe.into(), &Arrays::new().with("x", rate.clone())),
    ]
    .map(Result::unwrap);
    for (name, got) in ["fc1.weight", "x"].into_iter().zip(&gradients) {
        let [a, b] = parts.each_ref().map(|part| part.get(name).unwrap().values());
        assert_same(&app().read(got), &Vec::from_iter(a.iter().zip(b).map(|(a, b)| a + b)));
    }
    assert!(
        solver
            .check_named(&x.into(), &Arrays::from(seed).with(Options::NORMAL_GRADIENT, rate))
            .unwrap()
            .passed
    );
}

#[test]
fn a_full_frame_is_recorded_under_the_default_limits() {
    const FULL: usize = 1 << 18;
    let mut b = Builder::new(0);
    let x = b.input("x", &[2]);
    let h =
        b.hash_grid("grid", x, &crate::HashGrid { levels: 20, table_size: 256, ..crate::HashGrid::new(64) });
    let y = b.linear("fc", h, 3);
    let model = b.finish(y).unwrap();
    let data = batch(0, FULL);
    let options = Options::new(Loss::Mse, FULL);
    let [mut trainer, mut want] =
        [&app().lent, &Device::cpu()].map(|device| Trainer::new(device, &model, &options, &sgd()).unwrap());
    assert!(trainer.statistics().rows_at_once < FULL);
    let output = app().frame(|encoder| {
        Ok(copied(give(&mut trainer.record(encoder)?, &data)?.step()?.forward()?, Part::Output, 3 * FULL))
    });
    want.step(&data.0, &data.1).unwrap();
    assert_same(&app().read(&output.unwrap()), want.predict(&data.0).unwrap().values());
}

#[test]
fn gradients_added_up_over_frames_step_as_one_batch_of_all_their_rows() {
    let model = field();
    let (x, y) = batch(0, ROWS + 30);
    let part = |rows: std::ops::Range<usize>| {
        [&x, &y].map(|all| all.select_rows(&Vec::from_iter(rows.clone())).unwrap()).into()
    };
    for loss in [Loss::Mse, Loss::OutputGradient] {
        let training = Training { accumulate: true, ..sgd() };
        let options = cramped(loss, AdapterClass::Software);
        let mut trainer = Trainer::new(&app().lent, &model, &options, &training).unwrap();
        let mut want = Trainer::new(&Device::cpu(), &model, &Options::new(loss, x.rows()), &sgd()).unwrap();
        for turn in 0..2 {
            for rows in [0..7, 7..ROWS + 7, ROWS + 7..ROWS + 30] {
                app()
                    .frame(|encoder| give(&mut trainer.record(encoder)?, &part(rows))?.gradients().map(drop))
                    .unwrap();
            }
            // Neither call may lose the sums, or have the last batch added again.
            match turn {
                0 => trainer.set_learning_rate(0.5).unwrap(),
                _ => drop(trainer.predict(&x).unwrap()),
            }
            app().frame(|encoder| trainer.record(encoder)?.step().map(drop)).unwrap();
            want.step(&x, &y).unwrap();
        }
        assert_same_weights(&mut trainer, &mut want);
        let [got, want] = [trainer, want].map(|mut trained| trained.progress().unwrap());
        assert_eq!((got.steps, got.rows), (want.steps, want.rows));
        assert_same(&[got.loss.unwrap() as f32], &[want.loss.unwrap() as f32]);
    }
}

#[test]
fn each_batch_that_is_added_up_has_its_own_masks_and_a_mean_is_not_added_to_a_sum() {
    let mut b = Builder::new(0);
    let x = b.input("x", &[2]);
    let h = b.linear("fc", x, 3);
    let y = b.dropout(h, 0.5);
    let model = b.finish(y).unwrap();
    let data = batch(0, 20);
    let training = Training { accumulate: true, ..sgd() };
    let options = Options { mode: Mode::Train, ..Options::new(Loss::Mse, 20) };
    let mut trainer = Trainer::new(&app().lent, &model, &options, &training).unwrap();
    let mut loss = || {
        app().frame(|encoder| {
            Ok(copied(give(&mut trainer.record(encoder)?, &data)?.gradients()?, Part::Loss, 1))
        })
    };
    let [first, both] = [loss(), loss()].map(|buffer| app().read(&buffer.unwrap())[0]);
    assert!((both / first - 1.0).abs() > 1e-3);
    let mixed = Options { normal_loss: Some(NormalLoss::Gradient), ..options };
    assert!(
        Trainer::new(&Device::cpu(), &model, &mixed, &training)
            .unwrap_err()
            .to_string()
            .contains("both be built in")
    );
}

#[test]
fn a_rows_weight_counts_as_so_many_copies_of_it() {
    let model = field();
    let data = batch(0, 4);
    let options = Options::new(Loss::RelativeL2, 4);
    let [x, y] = [&data.0, &data.1].map(|all| all.select_rows(&[0, 0, 0, 2]).unwrap());
    let want = Solver::new(&Device::cpu(), &model, &options).unwrap().gradients(&x, &y).unwrap();
    let mut solver = Solver::new(&app().lent, &model, &Options { row_weights: true, ..options }).unwrap();
    let counts = Array::new([4], [3.0, 0.0, 1.0, 0.0]).unwrap();
    let got = solver
        .gradients_named(&(&data.0).into(), &Arrays::from(&data.1).with(Options::ROW_WEIGHTS, counts.clone()))
        .unwrap();
    got.iter().zip(want.iter()).for_each(|((_, got), (_, want))| assert_same(got.values(), want.values()));
    let record = |encoder: &mut wgpu::CommandEncoder| {
        let mut r = solver.record(encoder)?;
        assert!(give(&mut r, &data)?.gradients().unwrap_err().to_string().contains("row_weights"));
        Ok(copied(r.row_weights(app().buffer(counts.values()).slice(..))?.gradients()?, Part::Loss, 1))
    };
    assert_same(&app().read(&app().frame(record).unwrap()), &[want.loss()]);
}

fn flat(model: &Model) -> Vec<f32> {
    model.to_wgsl("net_", 0, 0).unwrap().weights
}

#[test]
fn written_weights_and_a_reset_optimizer_go_on_as_a_new_trainer_does() {
    let options = Options { parameters: vec!["fc*".to_owned()], ..Options::new(Loss::Mse, ROWS) };
    let adam = Training { average: Some(0.9), ..Training::new(Optimizer::Adam, 0.1) };
    let data = batch(0, ROWS);
    let [mut recorded, mut on_host, mut new] =
        [0; 3].map(|_| Trainer::new(&app().lent, &field(), &options, &adam).unwrap());
    let first = app().buffer(&flat(&field()));
    let spoilt = app().buffer(&vec![9.0_f32; flat(&field()).len()]);
    let record = |encoder: &mut wgpu::CommandEncoder| {
        let mut r = recorded.record(encoder)?;
        assert!(
            r.write(Part::Parameter("grid.table"), spoilt.slice(..))
                .unwrap_err()
                .to_string()
                .contains("not trained")
        );
        assert!(r.write(Part::Loss, spoilt.slice(..)).unwrap_err().to_string().contains("is a result"));
        give(&mut r, &data)?.step()?.write(Part::Parameter("fc2.bias"), spoilt.slice(..))?.step()?;
        r.write(Part::Weights, first.slice(..))?.reset_optimizer()?.step()?.step().map(drop)
    };
    app().frame(record).unwrap();
    on_host.step(&data.0, &data.1).unwrap();
    field()
        .parameters()
        .skip(1)
        .for_each(|(name, values)| on_host.set_parameter(name, values.clone()).unwrap());
    on_host.reset_optimizer().unwrap();
    for trainer in [&mut on_host, &mut new] {
        (0..2).for_each(|_| trainer.step(&data.0, &data.1).unwrap());
        assert_eq!(weights(trainer), weights(&mut recorded));
    }

    // The live weights are bound whole, though the table is frozen.
    let mut live = recorded.predictor(7).unwrap();
    let mut averaged = recorded.averaged_predictor(500).unwrap();
    recorded.step(&data.0, &data.1).unwrap();
    let snapshots = [&mut live, &mut averaged].map(|predictor| {
        app().read(
            &app()
                .frame(|encoder| {
                    Ok(copied(&mut predictor.record(encoder)?, Part::Weights, flat(&field()).len()))
                })
                .unwrap(),
        )
    });
    assert_eq!(snapshots, [app().read(recorded.weight_buffer().unwrap()), flat(&recorded.model().unwrap())]);
    assert_ne!(snapshots[0], snapshots[1]);
    assert_same(averaged.predict(&data.0).unwrap().values(), recorded.predict(&data.0).unwrap().values());
    assert!(
        app().frame(|encoder| live.record(encoder)?.write(Part::Weights, first.slice(..)).map(drop)).is_err()
    );
}

#[test]
fn the_check_follows_weights_that_an_app_has_written() {
    let mut solver = Solver::new(&app().lent, &field(), &Options::new(Loss::Mse, 9)).unwrap();
    let (x, y) = batch(0, 9);
    let before = solver.gradients(&x, &y).unwrap().loss();
    let bias = app().buffer(&[5.0_f32; 3]);
    app()
        .frame(|encoder| solver.record(encoder)?.write(Part::Parameter("fc2.bias"), bias.slice(..)).map(drop))
        .unwrap();
    assert!(solver.gradients(&x, &y).unwrap().loss() > before + 10.0);
    assert!(solver.check(&x, &y).unwrap().passed);
}

#[test]
fn recorded_steps_move_batch_norms_statistics_as_plain_ones_do() {
    let mut b = Builder::new(0);
    let x = b.input("x", &[2]);
    let h = b.linear("fc", x, 3);
    let y = b.batch_norm("norm", h);
    let model = b.finish(y).unwrap();
    let data = batch(0, 20);
    let options = Options { mode: Mode::Train, ..Options::new(Loss::Mse, 20) };
    let [mut recorded, mut plain] =
        [0; 2].map(|_| Trainer::new(&app().lent, &model, &options, &sgd()).unwrap());
    app().frame(|encoder| give(&mut recorded.record(encoder)?, &data)?.step().map(drop)).unwrap();
    plain.step(&data.0, &data.1).unwrap();
    assert_eq!(recorded.predict(&data.0).unwrap(), plain.predict(&data.0).unwrap());
}

#[test]
fn a_step_in_pieces_writes_its_two_timestamps_in_order() {
    let app = App::with(wgpu::Limits::default(), wgpu::Features::TIMESTAMP_QUERY);
    let set = app.device.create_query_set(&wgpu::QuerySetDescriptor {
        label: None,
        ty: wgpu::QueryType::Timestamp,
        count: 4,
    });
    let usage = wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC;
    let resolved = app.device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: 32,
        usage,
        mapped_at_creation: false,
    });
    let mut trainer =
        Trainer::new(&app.lent, &field(), &cramped(Loss::Mse, AdapterClass::Software), &sgd()).unwrap();
    let data = app.buffer(batch(0, ROWS).1.values());
    let record = |encoder: &mut wgpu::CommandEncoder| {
        let mut r = trainer.record(encoder)?;
        assert!([[1, 1], [0, 4]].iter().all(|&queries| r.timestamps(&set, queries).is_err()));
        r.input(data.slice(..), ROWS)?.target(data.slice(..))?;
        r.timestamps(&set, [0, 1])?.step()?.timestamps(&set, [2, 3])?.forward()?;
        encoder.resolve_query_set(&set, 0..4, &resolved, 0);
        Ok(())
    };
    app.frame(record).unwrap();
    let ticks: Vec<u64> = bytemuck::pod_collect_to_vec(&app.read(&resolved));
    assert!(ticks[0] > 0 && ticks.is_sorted() && ticks[0] < ticks[1], "{ticks:?}");
}
