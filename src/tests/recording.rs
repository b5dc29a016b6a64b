//! Recording into an app's encoder, on its device and buffers.

use super::app::app;
use super::net::uniform;
use crate::{
    AdapterClass, Array, Builder, Device, Error, HashGrid, Loss, Model, Optimizer, Options, Part, Predictor,
    Reading, Solver, Trainer, Training,
};

const MOST: usize = 70;

pub fn field() -> Model {
    let mut b = Builder::new(5);
    let x = b.input("x", &[2]);
    let h = b.hash_grid("grid", x, &HashGrid { levels: 4, coarsest: 2, table_size: 64, ..HashGrid::new(16) });
    let h = b.linear("fc1", h, 16);
    let h = b.relu(h);
    let y = b.linear("fc2", h, 3);
    b.finish(y).unwrap()
}

pub fn batch(seed: u64, rows: usize) -> (Array, Array) {
    let mut random = fastrand::Rng::with_seed(seed);
    (Array::from_fn([rows, 2], |_| random.f32()), uniform(&mut random, &[rows, 3], 1.0))
}

fn trainer(options: &Options) -> Trainer {
    let training = Training { cosine_steps: Some(10), ..Training::new(Optimizer::Adam, 0.01) };
    Trainer::new(&app().lent, &field(), options, &training).unwrap()
}

pub fn weights(trainer: &mut Trainer) -> Vec<Array> {
    trainer.model().unwrap().parameters().map(|(_, values)| values.clone()).collect()
}

pub fn first_rows(array: &Array, rows: usize) -> Array {
    array.select_rows(&Vec::from_iter(0..rows)).unwrap()
}

#[test]
fn steps_of_changing_size_in_one_encoder_give_the_bits_of_separate_steps() {
    for class in [AdapterClass::Software, AdapterClass::Discrete] {
        let options = Options { kernels_for: Some(class), ..Options::new(Loss::Mse, MOST) };
        let compiling = std::thread::spawn({
            let options = options.clone();
            move || trainer(&options)
        });
        let mut plain = trainer(&options);
        let mut recorded = compiling.join().unwrap();
        // The rows given, and the count that a shader wrote.
        let sizes =
            [(MOST, None), (1, None), (MOST, Some(33)), (9, Some(0)), (20, Some(u32::MAX)), (47, None)];
        let record = |encoder: &mut wgpu::CommandEncoder| {
            for (seed, (rows, count)) in (0..).zip(sizes) {
                let (x, y) = batch(seed, rows);
                let valid = count.map_or(rows, |count| rows.min(count as usize));
                if valid > 0 {
                    plain.step(&first_rows(&x, valid), &first_rows(&y, valid))?;
                }
                // Both lie in one buffer, and the rows that don't count hold NaN.
                let spoil = |array: &Array| {
                    let mut values = array.values().to_vec();
                    values[valid * array.shape()[1]..].fill(f32::NAN);
                    values
                };
                let data = app().buffer(&[vec![0.0], spoil(&x), spoil(&y)].concat());
                recorded
                    .record(encoder)?
                    .input(data.slice(4..), rows)?
                    .target(data.slice(4 + 8 * rows as u64..))?;
                if let Some(count) = count {
                    let counter = app().buffer(&[7_u32]);
                    let source = format!(
                        "@group(0) @binding(0) var<storage, read_write> count: u32;
                         @compute @workgroup_size(1) fn main() {{ count = {count}u; }}"
                    );
                    app().compute(encoder, &source, &[&counter], 1);
                    recorded.record(encoder)?.valid_rows(counter.slice(..))?;
                }
                recorded.record(encoder)?.step()?;
            }
            Ok(())
        };
        app().frame(record).unwrap();
        assert_eq!(recorded.progress().unwrap(), plain.progress().unwrap());
        assert_eq!(weights(&mut recorded), weights(&mut plain));
        let x = batch(9, 5).0;
        assert_eq!(recorded.predict(&x).unwrap(), plain.predict(&x).unwrap());
    }
}

#[test]
fn a_loss_in_the_apps_shader_gives_the_gradients_of_the_same_loss_built_in() {
    let model = field();
    let (x, y) = batch(1, 64);
    let options = |loss| Options { input_gradient: true, ..Options::new(loss, MOST) };
    let want = Solver::new(&Device::cpu(), &model, &options(Loss::Mse)).unwrap().gradients(&x, &y).unwrap();
    let mut solver = Solver::new(&app().lent, &model, &options(Loss::OutputGradient)).unwrap();
    let [input, target, output] = [&x, &y, &y].map(|array| app().buffer(array.values()));
    let results: Vec<_> =
        want.iter().map(|(_, gradient)| app().buffer(&vec![0.0_f32; gradient.values().len()])).collect();
    let record = |encoder: &mut wgpu::CommandEncoder| {
        solver
            .record(encoder)?
            .input(input.slice(..), 64)?
            .forward()?
            .copy(Part::Output, output.slice(..))?;
        let slope = "@group(0) @binding(0) var<storage, read> wanted: array<f32>;
                     @group(0) @binding(1) var<storage, read_write> y: array<f32>;
                     @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
                         y[id.x] = 2.0 * (y[id.x] - wanted[id.x]) / 192.0;
                     }";
        app().compute(encoder, slope, &[&target, &output], 3);
        let mut recorder = solver.record(encoder)?;
        recorder.target(output.slice(..))?.gradients()?;
        for ((name, _), result) in want.iter().zip(&results) {
            recorder.copy(
                if name == "x" { Part::InputGradient } else { Part::Gradient(name) },
                result.slice(..),
            )?;
        }
        Ok(())
    };
    app().frame(record).unwrap();
    for ((name, want), got) in want.iter().zip(&results) {
        let widen = |values: &[f32]| values.iter().map(|&value| f64::from(value)).collect::<Vec<_>>();
        super::case::assert_close(&widen(&app().read(got)), &widen(want.values()), 1e-4, name);
    }
}

#[test]
fn a_reading_arrives_by_poll_or_as_a_future() {
    let mut predictor = Predictor::new(&app().lent, &field(), MOST).unwrap();
    let mut reading = Reading::new();
    for rows in [3, MOST] {
        let x = batch(0, rows).0;
        let want = predictor.predict(&x).unwrap();
        let input = app().buffer(x.values());
        let mut record = |encoder: &mut wgpu::CommandEncoder, reading: &mut Reading| {
            predictor
                .record(encoder)?
                .input(input.slice(..), rows)?
                .forward()?
                .read(Part::Output, reading)
                .map(drop)
        };
        let mut encoder = app().device.create_command_encoder(&Default::default());
        record(&mut encoder, &mut reading).unwrap();
        assert!(reading.poll().unwrap().is_none() && reading.is_pending());
        assert!(record(&mut encoder, &mut reading).unwrap_err().to_string().contains("not been taken"));
        drop(encoder);
        assert!(reading.poll().unwrap_err().to_string().contains("dropped"));

        app().frame(|encoder| record(encoder, &mut reading)).unwrap();
        assert_eq!(pollster::block_on(reading.wait()).unwrap(), want);
        app().frame(|encoder| record(encoder, &mut reading)).unwrap();
        assert_eq!(
            std::iter::repeat_with(|| reading.poll().unwrap()).find_map(|arrived| arrived),
            Some(want)
        );
        assert!(!reading.is_pending());
    }
}

#[test]
fn a_reading_carries_a_range_of_the_apps_own() {
    let mut predictor = Predictor::new(&app().lent, &field(), 1).unwrap();
    let values = app().buffer(&[1.0_f32, 2.0, 3.0, 4.0]);
    let mut reading = Reading::new();
    let mut read = |range| {
        app().frame(|encoder| {
            predictor.record(encoder)?.read_buffer(values.slice(range), &mut reading).map(drop)
        })
    };
    assert!(matches!(read(2..10), Err(Error::BufferAlignment { offset: 2, .. })));
    assert!(matches!(read(4..10), Err(Error::BufferSize { needed: 8, found: 6, .. })));
    read(4..12).unwrap();
    assert_eq!(pollster::block_on(reading.wait()).unwrap().values(), [2.0, 3.0]);
}

#[test]
fn a_second_seed_after_one_forward_pass_gets_its_own_gradients() {
    let mut b = Builder::new(0);
    let x = b.input("x", &[2]);
    let h = b.linear("stem", x, 16);
    let h = ["a", "b", "c"].into_iter().fold(h, |h, name| b.residual(name, h));
    let y = b.linear("head", h, 3);
    let deep = b.finish(y).unwrap();
    for (model, class) in [
        (field(), AdapterClass::Software),
        (deep.clone(), AdapterClass::Software),
        (deep, AdapterClass::Discrete),
    ] {
        let options = Options {
            input_gradient: true,
            kernels_for: Some(class),
            ..Options::new(Loss::OutputGradient, MOST)
        };
        let mut solver = Solver::new(&app().lent, &model, &options).unwrap();
        let x = batch(0, MOST).0;
        let seeds = [1, 2].map(|seed| batch(seed, MOST).1);
        let input = app().buffer(x.values());
        let result = app().buffer(x.values());
        let record = |encoder: &mut wgpu::CommandEncoder| {
            let mut recorder = solver.record(encoder)?;
            recorder.input(input.slice(..), MOST)?.forward()?;
            for seed in &seeds {
                recorder.target(app().buffer(seed.values()).slice(..))?.gradients()?;
            }
            recorder.copy(Part::InputGradient, result.slice(..)).map(drop)
        };
        app().frame(record).unwrap();
        let want = solver.gradients(&x, &seeds[1]).unwrap();
        assert!(app().read(&result) == want.get("x").unwrap().values(), "{model:?} for {class}");
    }
}

#[test]
fn a_wrong_buffer_or_order_gets_a_typed_error_and_records_nothing() {
    let mut trainer = trainer(&Options::new(Loss::Mse, MOST));
    let before = weights(&mut trainer);
    let good = app().buffer(&[0.5_f32; 30]);
    let usage = wgpu::BufferUsages::STORAGE;
    let closed = app().device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: 120,
        usage,
        mapped_at_creation: false,
    });
    let record = |encoder: &mut wgpu::CommandEncoder| {
        let mut r = trainer.record(encoder)?;
        let says =
            |error: Option<Error>, text: &str| assert!(error.unwrap().to_string().contains(text), "{text}");
        says(r.step().err(), "no input yet");
        assert!(matches!(r.input(closed.slice(..), 10), Err(Error::BufferUsage { needed: "COPY_SRC", .. })));
        assert!(matches!(
            r.input(good.slice(..), 16),
            Err(Error::BufferSize { needed: 128, found: 120, .. })
        ));
        assert!(matches!(r.input(good.slice(2..), 10), Err(Error::BufferAlignment { offset: 2, .. })));
        says(r.input(good.slice(..), MOST + 1).err(), "room for 1 to 70");
        r.input(good.slice(..), 10)?;
        says(r.step().err(), "no target yet");
        says(r.copy(Part::Output, good.slice(..)).err(), "no output yet");
        says(r.copy(Part::Loss, good.slice(..)).err(), "no loss or gradients yet");
        r.target(good.slice(..))?.gradients()?;
        assert!(matches!(
            r.copy(Part::Loss, closed.slice(..)),
            Err(Error::BufferUsage { needed: "COPY_DST", .. })
        ));
        assert!(matches!(r.copy(Part::Weights, good.slice(..)), Err(Error::BufferSize { .. })));
        says(r.copy(Part::Gradient("fc9"), good.slice(..)).err(), "no parameter \"fc9\"");
        says(r.copy(Part::InputGradient, good.slice(..)).err(), "input_gradient");
        let mut on_cpu = Predictor::new(&Device::cpu(), &field(), 1)?;
        says(on_cpu.record(encoder).err(), "CPU path");
        Ok(())
    };
    app().frame(record).unwrap();
    assert_eq!(weights(&mut trainer), before);
}

/// Compiles only while the types can be sent to other threads and shared.
const _: () = {
    const fn both<T: Send + Sync>() {}
    both::<(Device, Model, Solver, Trainer, Predictor, Reading, crate::Recorder, Error)>();
};
