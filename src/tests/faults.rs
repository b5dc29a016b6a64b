//! Devices that are lost, full, too small for a weight, or shared among threads.

use super::app::{App, app};
use super::gpu;
use crate::{
    Array, Builder, Device, Error, Loss, Model, Optimizer, Options, Part, Predictor, Reading, Result, Solver,
    Trainer, Training,
};

const ROWS: usize = 4;

fn model(seed: u64, width: usize) -> Model {
    let mut b = Builder::new(seed);
    let x = b.input("x", &[width]);
    let y = b.linear("fc", x, width);
    b.finish(y).unwrap()
}

fn rows(width: usize) -> Array {
    Array::from_fn([ROWS, width], |at| (at as f32).sin())
}

fn compile(device: &Device, model: &Model) -> (Result<Solver>, Result<Trainer>, Result<Predictor>) {
    let options = Options::new(Loss::Mse, ROWS);
    (
        Solver::new(device, model, &options),
        Trainer::new(device, model, &options, &Training::new(Optimizer::Sgd, 0.1)),
        Predictor::new(device, model, ROWS),
    )
}

fn errors(device: &Device, model: &Model) -> [Option<Error>; 3] {
    let (solver, trainer, predictor) = compile(device, model);
    [solver.err(), trainer.err(), predictor.err()]
}

#[track_caller]
fn assert_lost(error: Option<Error>) {
    assert!(matches!(&error, Some(Error::Device(why)) if why.contains("it was lost")), "{error:?}");
}

#[test]
fn every_call_on_a_lost_device_says_so_and_a_checkpoint_stays_whole() {
    let model = model(0, 3);
    let x = rows(3);
    let app = App::new(Default::default());
    let checkpoint = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    for device in [Device::gpu().unwrap(), app.lent.clone()] {
        let (Ok(mut solver), Ok(mut trainer), Ok(mut predictor)) = compile(&device, &model) else { panic!() };
        solver.gradients(&x, &x).unwrap();
        trainer.load_data(&x, &x).unwrap();
        trainer.save_checkpoint(&checkpoint, "before").unwrap();
        trainer.step_on(&[0, 1]).unwrap();

        device.gpu.as_ref().unwrap().device.destroy();
        assert_lost(solver.repeat().err());
        assert_lost(solver.gradients(&x, &x).err());
        assert_lost(solver.set_parameter("fc.bias", Array::from_fn([3], |_| 0.0)).err());
        assert_lost(predictor.predict(&x).err());
        assert_lost(trainer.step_on(&[0, 1]).err());
        assert_lost(trainer.step(&x, &x).err());
        assert_lost(trainer.progress().err());
        assert_lost(trainer.evaluate(&x, &x).err());
        assert_lost(trainer.load_data(&x, &x).err());
        assert_lost(trainer.model().err());
        assert_lost(trainer.save_checkpoint(&checkpoint, "after").err());
        errors(&device, &model).into_iter().for_each(assert_lost);

        let mut elsewhere = compile(&Device::cpu(), &model).1.unwrap();
        assert_eq!(elsewhere.load_checkpoint(&checkpoint).unwrap(), "before");
    }
}

#[test]
fn a_reading_from_a_lost_device_fails_and_does_not_wait_for_ever() {
    let app = App::new(Default::default());
    let input = app.buffer(rows(3).values());
    let [mut used, mut fresh] = [0; 2].map(|_| Predictor::new(&app.lent, &model(0, 3), ROWS).unwrap());
    let [mut submitted, mut polled, mut awaited] = [0; 3].map(|_| Reading::new());
    let mut record = |encoder: &mut wgpu::CommandEncoder, reading: &mut Reading| {
        used.record(encoder)?.input(input.slice(..), ROWS)?.forward()?.read(Part::Output, reading).map(drop)
    };
    app.frame(|encoder| record(encoder, &mut submitted)).unwrap();
    let mut encoder = app.device.create_command_encoder(&Default::default());
    record(&mut encoder, &mut polled).unwrap();
    record(&mut encoder, &mut awaited).unwrap();

    let mut waiting = std::pin::pin!(awaited.wait());
    assert!(
        waiting.as_mut().poll(&mut std::task::Context::from_waker(std::task::Waker::noop())).is_pending()
    );
    app.device.destroy();
    assert_lost(pollster::block_on(waiting).err());
    assert_lost(polled.poll().err());
    assert_lost(pollster::block_on(submitted.wait()).err());
    assert_lost(record(&mut encoder, &mut Reading::new()).err());
    assert_lost(fresh.record(&mut encoder).unwrap().input(input.slice(..), ROWS).err());
}

#[test]
fn a_matrix_beyond_one_binding_trains_in_parts() {
    let app = App::new(wgpu::Limits { max_storage_buffer_binding_size: 1 << 16, ..Default::default() });
    let model = model(0, 200);
    let x = rows(200);
    let [got, want] = [&app.lent, &Device::cpu()].map(|device| {
        let (Ok(mut solver), Ok(mut trainer), Ok(_)) = compile(device, &model) else {
            panic!("{:?}", errors(device, &model))
        };
        assert!(solver.check(&x, &x).unwrap().passed);
        trainer.step(&x, &x).unwrap();
        Vec::from_iter(trainer.predict(&x).unwrap().values().iter().map(|&value| f64::from(value)))
    });
    super::case::assert_close(&got, &want, 1e-5, "the output after a step");
}

#[test]
fn any_other_weight_beyond_one_binding_runs_in_spans_or_is_refused_by_name() {
    let app = App::new(wgpu::Limits { max_storage_buffer_binding_size: 1 << 16, ..Default::default() });
    let sketch = crate::model::onnx::tests::Sketch::new(&[0, 200]).weight("fc.weight", &[200, 200]);
    let model = sketch.clone().nodes("t = Sin fc.weight; y = MatMul x t").load().unwrap();
    let mut solver = compile(&app.lent, &model).0.unwrap();
    assert!(solver.check(&rows(200), &rows(200)).unwrap().passed);

    let model = sketch.nodes("w = Reshape fc.weight [-1]; at = Cast x to=7; y = Gather w at").load().unwrap();
    for error in errors(&app.lent, &model) {
        let words = "takes 160000 bytes, the device can bind only 65536";
        assert!(matches!(&error, Some(Error::Limit(why)) if why.contains(words)), "{error:?}");
    }
    assert!(errors(&Device::cpu(), &model).iter().all(Option::is_none));
}

#[test]
fn threads_that_share_a_device_get_the_bits_that_each_gets_alone() {
    let run = |device: &Device, seed: u64| {
        let model = model(seed, 3);
        let x = rows(3);
        let (Ok(mut solver), Ok(mut trainer), Ok(mut predictor)) = compile(device, &model) else { panic!() };
        let round = |count: usize| {
            let x = x.select_rows(&Vec::from_iter(0..=count % ROWS)).unwrap();
            trainer.step(&x, &x).unwrap();
            (solver.gradients(&x, &x).unwrap(), predictor.predict(&x).unwrap(), trainer.predict(&x).unwrap())
        };
        (0..20).map(round).collect::<Vec<_>>()
    };
    for device in [&Device::cpu(), gpu(), &app().lent] {
        let alone = [0, 1, 2].map(|seed| run(device, seed));
        let together = std::thread::scope(|scope| {
            [0, 1, 2].map(|seed| scope.spawn(move || run(device, seed))).map(|thread| thread.join().unwrap())
        });
        assert!(together == alone && alone[0] != alone[1], "{}", device.info());
    }
}
