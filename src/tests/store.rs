//! Several programs on one copy of the weights.

use std::collections::HashSet;

use super::allocations::retained;
use super::app::app;
use super::net::uniform;
use super::{devices, gpu};
use crate::engine::variants::{Compile, Variants};
use crate::model::onnx::tensor::Type;
use crate::model::onnx::tests::Sketch;
use crate::{
    Array, Arrays, Builder, Device, Loss, Model, Optimizer, Options, Part, Predictor, Solver, Trainer,
    Training,
};

fn model() -> Model {
    let mut b = Builder::new(0);
    let x = b.input("x", &[3]);
    let y = ["a", "b", "c"].iter().fold(x, |x, name| {
        let z = b.linear(name, x, 5);
        b.tanh(z)
    });
    b.finish(y).unwrap()
}

fn trainer(device: &Device, trained: &str) -> Trainer {
    let options = Options { parameters: vec![trained.to_owned()], ..Options::new(Loss::Mse, 4) };
    Trainer::new(device, &model(), &options, &Training::new(Optimizer::Adam, 0.05)).unwrap()
}

#[test]
fn a_predictor_of_another_batch_size_follows_its_trainers_weights() {
    let mut random = fastrand::Rng::with_seed(0);
    let [x, y, many] = [[4, 3], [4, 5], [9, 3]].map(|shape| uniform(&mut random, &shape, 1.0));
    for device in devices() {
        for trained in ["*", "*.bias", "b.*"] {
            let mut trainer = trainer(&device, trained);
            trainer.step(&x, &y).unwrap();
            let mut predictor = trainer.predictor(9).unwrap();
            let mut last = Predictor::new(&device, &model(), 9).unwrap().predict(&many).unwrap();
            for _ in 0..2 {
                let now = predictor.predict(&many).unwrap();
                let mut copy = Predictor::new(&device, &trainer.model().unwrap(), 9).unwrap();
                assert_eq!(now, copy.predict(&many).unwrap(), "{trained} on {}", device.info());
                assert_ne!(now, std::mem::replace(&mut last, now.clone()));
                trainer.step(&x, &y).unwrap();
            }
        }
    }
}

#[test]
fn a_trainer_and_its_predictor_bind_the_same_buffer() {
    let trainer = trainer(gpu(), "*");
    let predictor = trainer.predictor(9).unwrap();
    let player = predictor.variants.current().executable.player().unwrap();
    assert_eq!(player.plan.target.capacity, 9);
    assert!(player.buffers.contains(trainer.weight_buffer().unwrap()));
}

fn waves(shape: &[usize]) -> Array {
    Array::from_fn(shape, |at| 0.05 * (at as f32).sin())
}

fn buffers_of<T: Compile>(variants: &Variants<T>) -> Vec<wgpu::Buffer> {
    let players = variants.all().iter().filter_map(|variant| variant.executable.player());
    players.flat_map(|player| player.buffers.clone()).collect()
}

#[test]
fn a_solver_a_trainer_and_two_predictors_at_three_lengths_hold_the_frozen_weights_once() {
    const WIDTH: usize = 1024;
    const FROZEN_BYTES: usize = 4 * 2 * WIDTH * WIDTH;
    let mut sketch = Sketch::new(&[0]).input("x", Type::F32, &format!("n,length,{WIDTH}"));
    for (name, shape) in [("a", [WIDTH, WIDTH]), ("head", [WIDTH, 1]), ("b", [WIDTH, WIDTH])] {
        sketch = sketch.floats(name, &shape, waves(&shape).values());
    }
    let mut model =
        sketch.nodes("h = MatMul x a; t = Tanh h; u = MatMul t b; y = MatMul u head").load().unwrap();
    model.set_lengths([("length", 1)]).unwrap();
    let file = model.to_onnx().unwrap();
    let options = Options { parameters: vec!["head".to_owned()], ..Options::new(Loss::Mse, 1) };

    for device in [Device::cpu(), app().lent.clone()] {
        let (users, on_host) = retained(|| {
            let mut model = Model::from_onnx(&file).unwrap();
            model.set_lengths([("length", 1)]).unwrap();
            let mut trainer =
                Trainer::new(&device, &model, &options, &Training::new(Optimizer::Adam, 0.01)).unwrap();
            let mut solver = Solver::new(&device, &model, &options).unwrap();
            trainer.step(&waves(&[1, 1, WIDTH]), &waves(&[1, 1, 1])).unwrap();
            let mut predictors =
                [model, trainer.model().unwrap()].map(|model| Predictor::new(&device, &model, 1).unwrap());
            for length in [1, 2, 3] {
                let x = waves(&[1, length, WIDTH]);
                let y = waves(&[1, length, 1]);
                solver.set_parameter("head", waves(&[WIDTH, 1])).unwrap();
                solver.gradients(&x, &y).unwrap();
                trainer.step(&x, &y).unwrap();
                let [before, after] = predictors.each_mut().map(|predictor| predictor.predict(&x).unwrap());
                assert_ne!(before, after);
            }
            (solver, trainer, predictors)
        });
        let (solver, trainer, [first, second]) = &users;
        let buffers = [
            buffers_of(&solver.variants),
            buffers_of(&trainer.variants),
            buffers_of(&first.variants),
            buffers_of(&second.variants),
        ];
        let on_device: u64 =
            HashSet::<_>::from_iter(buffers.iter().flatten()).into_iter().map(wgpu::Buffer::size).sum();
        println!(
            "{}: {on_host} bytes on the host and {on_device} on the device, for {FROZEN_BYTES}",
            device.info()
        );
        let once = FROZEN_BYTES..FROZEN_BYTES * 3 / 2;
        assert!(once.contains(&on_host), "{on_host}");
        assert!(device.gpu.is_none() || once.contains(&(on_device as usize)), "{on_device}");
    }
}

#[test]
fn new_values_of_a_shared_weight_reach_only_the_one_that_gets_them() {
    let model = model();
    let x = waves(&[4, 3]);
    let y = waves(&[4, 5]);
    let new = Array::from_fn([5, 5], |at| (at as f32).cos());
    let mut changed = model.clone();
    changed.set_parameter("b.weight", new.clone()).unwrap();
    for device in [Device::cpu(), app().lent.clone()] {
        let solver = |model: &Model| Solver::new(&device, model, &Options::new(Loss::Mse, 4)).unwrap();
        let mut first = solver(&model);
        let mut second = solver(&model);
        let before = second.gradients(&x, &y).unwrap();
        first.set_parameter("b.weight", new.clone()).unwrap();
        assert_eq!(
            first.gradients(&x, &y).unwrap().loss(),
            solver(&changed).gradients(&x, &y).unwrap().loss()
        );
        assert_ne!(first.gradients(&x, &y).unwrap(), before);
        assert!(first.check(&x, &y).unwrap().passed);
        assert_eq!(second.gradients(&x, &y).unwrap(), before);
        assert_eq!(solver(&model).gradients(&x, &y).unwrap(), before);
    }

    let [mut written, mut other] = [(); 2].map(|()| Predictor::new(&app().lent, &model, 4).unwrap());
    let before = other.predict(&x).unwrap();
    let values = app().buffer(new.values());
    app()
        .frame(|encoder| {
            written.record(encoder)?.write(Part::Parameter("b.weight"), values.slice(..)).map(drop)
        })
        .unwrap();
    assert_eq!(
        written.predict(&x).unwrap(),
        Predictor::new(&app().lent, &changed, 4).unwrap().predict(&x).unwrap()
    );
    assert_eq!(other.predict(&x).unwrap(), before);
}

#[test]
fn two_parameters_with_one_array_can_get_values_of_their_own() {
    let mut model = model();
    let x = waves(&[4, 3]);
    let y = waves(&[4, 5]);
    model.set_parameter("c.weight", model.parameter("b.weight").unwrap().clone()).unwrap();
    for (device, trained) in devices().into_iter().flat_map(|device| [(device.clone(), "*"), (device, "b.*")])
    {
        let options = Options { parameters: vec![trained.to_owned()], ..Options::new(Loss::Mse, 4) };
        let _holder = Predictor::new(&device, &model, 4).unwrap();
        let mut solver = Solver::new(&device, &model, &options).unwrap();
        solver.set_parameter("b.weight", waves(&[5, 5])).unwrap();
        assert!(solver.check(&x, &y).unwrap().passed);
    }
}

#[test]
fn a_solver_beside_another_follows_its_weights_even_between_two_passes() {
    let x = Arrays::from(waves(&[4, 3]));
    let seed = Arrays::from(waves(&[4, 5]));
    let options = Options::new(Loss::OutputGradient, 4);
    for device in devices() {
        let mut first = Solver::for_inputs(&device, &model(), &options, &x).unwrap();
        let mut second = first.beside(&model(), &options, &x).unwrap();
        let before = second.gradients_named(&x, &seed).unwrap();
        let (_, tape) = second.forward(&x).unwrap();
        first.set_parameter("a.weight", waves(&[5, 3])).unwrap();
        let after = second.backward(&tape, &seed).unwrap();
        assert!(after != before && after == first.gradients_named(&x, &seed).unwrap());
    }
}

#[test]
fn a_trainer_of_a_small_model_keeps_its_frozen_weights_in_the_buffer_for_a_shader() {
    let trainer = trainer(&app().lent, "c.*");
    assert_eq!(app().read(trainer.weight_buffer().unwrap()), model().to_wgsl("net_", 0, 0).unwrap().weights);
}
