//! Several programs on one copy of the weights.

use super::net::uniform;
use super::{devices, gpu};
use crate::backend::executable::Executable;
use crate::{Builder, Device, Loss, Model, Optimizer, Options, Predictor, Trainer, Training};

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
    let Executable::Gpu(player) = &predictor.variants.current().executable else {
        panic!("it is not on the GPU")
    };
    assert_eq!(player.plan.target.capacity, 9);
    assert!(player.buffers.contains(trainer.weight_buffer().unwrap()));
}
