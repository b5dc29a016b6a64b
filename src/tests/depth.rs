//! A chain of 10,000 layers: no step recurses along it, or needs more than its share for each layer.

use super::CLASSES;
use super::allocations::allocated;
use crate::{Array, Builder, Device, Inspection, Loss, Model, Optimizer, Options, Solver, Trainer, Training};

const LAYERS: usize = 10_000;

/// Each layer swaps two values, and the ReLU after it lets positive ones pass.
fn swaps(layers: usize) -> Vec<u8> {
    let mut b = Builder::new(0);
    let mut x = b.input("x", &[2]);
    for layer in 0..layers {
        let weight = b.parameter(&format!("w{layer}"), Array::new([2, 2], [0.0, 1.0, 1.0, 0.0]).unwrap());
        let product = b.matmul(x, weight);
        x = b.relu(product);
    }
    b.finish(x).unwrap().to_onnx().unwrap()
}

/// Calls `measure` for a chain and for one ten times as long, with 25 bytes of stack for each layer.
fn assert_in_proportion(measure: impl Fn(usize) -> Vec<usize> + Sync) {
    let [short, long] = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(25 * LAYERS);
        thread.spawn_scoped(scope, || [LAYERS / 10, LAYERS].map(&measure)).unwrap().join().unwrap()
    });
    // Vectors and tables grow by doubling, which can make a fair share seem larger.
    assert!(short.iter().zip(&long).all(|(short, long)| *long <= 15 * short), "{short:?} grow to {long:?}");
}

#[test]
fn it_is_built_imported_and_planned_for_every_class_in_proportion_to_its_length() {
    assert_in_proportion(|layers| {
        let (file, building) = allocated(|| swaps(layers));
        let (model, importing) = allocated(|| Model::from_onnx(&file).unwrap());
        let mut sizes = vec![building, importing];
        for class in CLASSES {
            let options = Options { kernels_for: Some(class), ..Options::new(Loss::Mse, 8) };
            let (inspection, planning) = allocated(|| Inspection::new(&model, &options).unwrap());
            let statistics = inspection.statistics;
            assert_eq!(statistics.sweeps, layers);
            assert!(inspection.kernels.len() < 20, "{class} has {} kernels", inspection.kernels.len());
            sizes.extend([planning, statistics.dispatches, statistics.device_bytes]);
        }
        sizes
    });
}

#[test]
fn its_gradient_reaches_the_first_layer_and_it_trains() {
    let [x, y] = [[1.0, 2.0], [0.0, 0.0]].map(|row| Array::new([1, 2], row).unwrap());
    let options = Options::new(Loss::Mse, 1);
    let device = Device::cpu();
    assert_in_proportion(|layers| {
        let model = Model::from_onnx(&swaps(layers)).unwrap();
        let (gradients, solving) =
            allocated(|| Solver::new(&device, &model, &options).unwrap().gradients(&x, &y).unwrap());
        // The output is x again, and so is its gradient, which an odd number of swaps brings back.
        assert_eq!(
            (gradients.loss(), gradients.get("w0").unwrap().values()),
            (2.5, &[2.0, 1.0, 4.0, 2.0][..])
        );
        let (trained, training) = allocated(|| {
            let mut trainer =
                Trainer::new(&device, &model, &options, &Training::new(Optimizer::Sgd, 0.125)).unwrap();
            trainer.step(&x, &y).unwrap();
            trainer.model().unwrap()
        });
        assert_eq!(trained.parameter("w0").unwrap().values(), [-0.25, 0.875, 0.5, -0.25]);
        vec![solving, training]
    });
}
