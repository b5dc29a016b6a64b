//! The sparse update of tables, and batches that the device draws.

use super::case::assert_close;
use super::recording::{batch, weights};
use super::{devices, gpu};
use crate::{
    Array, Builder, Device, HashGrid, Loss, Model, NormalLoss, Optimizer, Options, Trainer, Training,
};

const ROWS: usize = 24;

/// Its table has about 15 entries of two values for each of a batch's touches.
fn grid() -> Model {
    let mut b = Builder::new(5);
    let x = b.input("x", &[2]);
    let h =
        b.hash_grid("grid", x, &HashGrid { levels: 3, coarsest: 2, table_size: 4096, ..HashGrid::new(64) });
    let h = b.linear("fc1", h, 8);
    let h = b.tanh(h);
    let y = b.linear("fc2", h, 3);
    b.finish(y).unwrap()
}

/// Each of the input's two values picks one of the first ten of 500 words.
fn embedding() -> Model {
    let mut b = Builder::new(5);
    let x = b.input("x", &[2]);
    let ten = b.constant(Array::from_fn([], |_| 10.0));
    let scaled = b.mul(x, ten);
    let words = b.op("Cast", &[scaled], &[("to", 7.into())]);
    let table = b.parameter("grid.table", Array::from_fn([500, 3], |at| (at as f32).sin()));
    let found = b.op("Gather", &[table, words], &[]);
    let h = b.reshape(found, &[0, 6]);
    let y = b.linear("fc", h, 3);
    b.finish(y).unwrap()
}

fn flat(arrays: &[Array]) -> Vec<f64> {
    arrays.iter().flat_map(Array::values).map(|&value| value.into()).collect()
}

fn trained(device: &Device, model: &Model, options: &Options, training: &Training, steps: u64) -> Trainer {
    let mut trainer = Trainer::new(device, model, options, training).unwrap();
    for (x, y) in (0..steps).map(|seed| batch(seed, ROWS - seed as usize)) {
        trainer.step(&x, &y).unwrap();
    }
    trainer
}

#[test]
fn updating_the_touched_entries_is_updating_all_that_have_a_gradient() {
    let (plain, sparse) = (Options::new(Loss::Mse, ROWS), |optimizer| Training {
        sparse: true,
        ..Training::new(optimizer, 0.01)
    });
    let eikonal = Options { normal_loss: Some(NormalLoss::Eikonal(0.01)), ..plain.clone() };
    for (model, options, training) in [
        (grid(), &plain, Training { weight_decay: 0.1, ..sparse(Optimizer::Adam) }),
        (grid(), &eikonal, Training { clip_norm: Some(0.05), ..sparse(Optimizer::Sgd) }),
        (embedding(), &plain, Training { average: Some(0.5), ..sparse(Optimizer::AdamW) }),
        (embedding(), &plain, Training { momentum: 0.0, clip_norm: Some(0.05), ..sparse(Optimizer::Sgd) }),
    ] {
        // Sums over several batches need the whole gradient, and so take the other way.
        let mut whole =
            trained(&Device::cpu(), &model, options, &Training { accumulate: true, ..training.clone() }, 4);
        assert!(whole.variants.current().code.touched.is_empty());
        let first = flat(&Vec::from_iter(model.parameters().map(|(_, values)| values.clone())));
        let change = |trainer: &mut Trainer| {
            Vec::from_iter(flat(&weights(trainer)).iter().zip(&first).map(|(new, old)| new - old))
        };
        for device in devices() {
            let mut trainer = trained(&device, &model, options, &training, 4);
            assert_eq!(trainer.variants.current().code.touched.len(), 1);
            assert_close(&change(&mut trainer), &change(&mut whole), 1e-4, &format!("{training:?}"));
            assert_eq!(weights(&mut trainer), weights(&mut trained(&device, &model, options, &training, 4)));
        }
    }
}

#[test]
fn the_cpu_path_passes_over_a_table_whose_narrow_entries_a_batch_touches_closely() {
    let training = Training { sparse: true, ..Training::new(Optimizer::Adam, 0.01) };
    let follows_touches = |device: &Device| {
        let trainer = Trainer::new(device, &grid(), &Options::new(Loss::Mse, 2 * ROWS), &training).unwrap();
        !trainer.variants.current().code.touched.is_empty()
    };
    assert_eq!([gpu(), &Device::cpu()].map(follows_touches), [true, false]);
}

#[test]
fn an_entry_that_no_batch_reaches_keeps_its_bits_and_the_others_step_as_in_a_dense_update() {
    let model = embedding();
    let options = Options::new(Loss::Mse, ROWS);
    let dense = Training { weight_decay: 0.5, ..Training::new(Optimizer::AdamW, 0.1) };
    for device in devices() {
        let [dense, sparse] = [dense.clone(), Training { sparse: true, ..dense.clone() }].map(|training| {
            let table = trained(&device, &model, &options, &training, 1)
                .model()
                .unwrap()
                .parameter("grid.table")
                .cloned();
            flat(table.as_slice())
        });
        let first = flat(model.parameter("grid.table").cloned().as_slice());
        assert_eq!(sparse[30..], first[30..]);
        assert_ne!(dense[30..], first[30..]);
        assert_close(&sparse[..30], &dense[..30], 1e-6, "the entries that were reached");
    }
}

#[test]
fn both_devices_draw_the_same_rows_and_draw_them_evenly() {
    let (x, y) = batch(0, 1000);
    let sgd = Training::new(Optimizer::Sgd, 0.1);
    let [on_cpu, on_gpu] = devices().map(|device| {
        let mut trainer = Trainer::new(&device, &grid(), &Options::new(Loss::Mse, ROWS), &sgd).unwrap();
        trainer.load_data(&x, &y).unwrap();
        (0..3).for_each(|seed| trainer.step_on_sample(ROWS, seed << 31).unwrap());
        assert!(trainer.step_on_sample(0, 0).is_err());
        flat(&weights(&mut trainer))
    });
    assert_close(&on_gpu, &on_cpu, 1e-5, "the weights");
    let mut counts = [0; 10];
    (0..100)
        .flat_map(|seed| crate::backend::selection::ChosenRows::drawn(seed, 100, 10).rows())
        .for_each(|row| counts[row] += 1);
    assert!(counts.iter().all(|count| (880..1120).contains(count)), "{counts:?}");
}
