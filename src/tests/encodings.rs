//! The hash grid and the frequency encoding.

use std::f64::consts::PI;

use super::case::{Case, SINGLE, assert_close};
use super::net::uniform;
use super::{CLASSES, devices, gpu};
use crate::{Array, Builder, Device, HashGrid, Loss, Model, Options, Predictor};

/// The first level fits its table, and the last is hashed.
fn settings(features: usize) -> HashGrid {
    HashGrid { levels: 3, coarsest: 2, finest: 18, features, table_size: 64 }
}

/// A grid with entries of ordinary size, and after it what `rest` adds.
fn model(row: &[usize], features: usize, rest: fn(&mut Builder, crate::Value) -> crate::Value) -> Model {
    let mut b = Builder::new(0);
    let x = b.input("x", row);
    let encoded = b.hash_grid("grid", x, &settings(features));
    let y = rest(&mut b, encoded);
    let mut model = b.finish(y).unwrap();
    let table =
        uniform(&mut fastrand::Rng::with_seed(1), model.parameter("grid.table").unwrap().shape(), 1.0);
    model.set_parameter("grid.table", table).unwrap();
    model
}

/// Some of the points lie outside the unit cube.
fn case(model: &Model, loss: Loss, rows: usize) -> Case {
    let mut random = fastrand::Rng::with_seed(2);
    let input = Array::from_fn([&[rows], model.input_shape()].concat(), |_| 1.2 * random.f32() - 0.1);
    let target = uniform(&mut random, &[&[rows], model.output_shape()].concat(), 1.0);
    let options = Options { input_gradient: true, ..Options::new(loss, rows) };
    Case { name: format!("{model:?}"), graph: model.graph(rows).unwrap(), options, input, target }
}

pub fn cases() -> impl Iterator<Item = Case> {
    let shapes: [(&[usize], usize); 3] = [(&[2], 2), (&[3], 4), (&[5, 2], 3)];
    let layer = |b: &mut Builder, x| b.linear("fc", x, 3);
    shapes.into_iter().map(move |(row, features)| case(&model(row, features, layer), Loss::Mse, 67))
}

/// A grid under layers, with points well inside their cells, so that rounding decides no branch.
pub fn tall_case(rows: usize) -> Case {
    let layers = |b: &mut Builder, x| {
        let wide = b.linear("fc", x, 64);
        b.residual("block", wide)
    };
    let case = case(&model(&[2], 2, layers), Loss::Mse, rows);
    Case { input: Array::from_fn([rows, 2], |at| ((at * 7 % 18) as f32 + 0.3) / 18.0), ..case }
}

#[test]
fn a_grid_interpolates_the_entries_that_the_paper_names() {
    for dims in [2, 3] {
        let model = model(&[dims], 2, |_, x| x);
        let (table, mut input) =
            (model.parameter("grid.table").unwrap().values(), case(&model, Loss::Mse, 50).input);
        input = Array::from_fn(input.shape(), |at| {
            if at < 2 * dims { (at / dims) as f32 } else { input.values()[at] }
        });
        let mut want = Vec::new();
        for point in input.values().chunks(dims) {
            let mut first = 0;
            for cells in [2_u32, 6, 18] {
                let (mut sums, vertices) = ([0.0; 2], (cells + 1).pow(dims as u32));
                for corner in 0..1 << dims {
                    let (mut weight, mut dense, mut hash) = (1.0, 0, 0);
                    for (axis, factor) in
                        [1, 2_654_435_761_u32, 805_459_861].into_iter().enumerate().take(dims)
                    {
                        let position = f64::from(point[axis]).clamp(0.0, 1.0) * f64::from(cells);
                        let vertex = (position as u32).min(cells - 1) + (corner >> axis & 1);
                        weight *= 1.0 - (position - f64::from(vertex)).abs();
                        dense += vertex * (cells + 1).pow(axis as u32);
                        hash ^= vertex.wrapping_mul(factor);
                    }
                    let entry = (first + if vertices <= 64 { dense } else { hash % 64 }) as usize;
                    sums.iter_mut()
                        .zip(&table[2 * entry..])
                        .for_each(|(sum, &value)| *sum += weight * f64::from(value));
                }
                want.extend(sums);
                first += vertices.min(64);
            }
        }
        for device in devices() {
            assert_close(&predict(&device, &model, &input), &want, 1e-5, "the encoding");
        }
    }
}

fn predict(device: &Device, model: &Model, input: &Array) -> Vec<f64> {
    let output = Predictor::new(device, model, input.rows()).unwrap().predict(input).unwrap();
    output.values().iter().map(|&value| value.into()).collect()
}

#[test]
fn a_grids_gradients_match_finite_differences_on_both_devices() {
    for case in cases() {
        case.assert_matches_finite_differences();
        case.assert_devices_match_f64();
        for changed in [case.with(|o| o.kernels_for = Some(CLASSES[2])), case.with(|o| o.fusion = false)] {
            changed.on(gpu()).assert_close(&case.exact(), SINGLE, &case.name);
        }
    }
}

#[test]
fn a_tables_gradient_has_the_same_bits_in_any_order_and_its_digits_at_any_size() {
    let mut case =
        case(&model(&[2], 2, |_, x| x), Loss::OutputGradient, 5000).with(|o| o.input_gradient = false);
    let mut solver = case.solver(gpu());
    let backwards: Vec<usize> = (0..5000).rev().collect();
    let [forth, back] = [case.clone(), {
        let [input, target] = [&case.input, &case.target].map(|array| array.select_rows(&backwards).unwrap());
        Case { input, target, ..case.clone() }
    }]
    .map(|case| case.run(&mut solver));
    assert_eq!(forth.get("grid.table"), back.get("grid.table"));

    let seed = case.target.clone();
    for scale in [1e-25, 1e25] {
        case.target = Array::from_fn(seed.shape(), |at| seed.values()[at] * scale);
        assert_close(
            case.run(&mut solver).get("grid.table"),
            case.exact().get("grid.table"),
            1e-5,
            "the table",
        );
    }
}

#[test]
fn a_gradient_that_overflows_reaches_the_table_as_such() {
    let exploding = |b: &mut Builder, x| {
        let huge = b.constant(Array::from_fn([1], |_| 1e30));
        b.mul(x, huge)
    };
    let case = case(&model(&[2], 2, exploding), Loss::Mse, 3);
    for device in devices() {
        assert!(case.on(&device).get("grid.table").iter().all(|value| !value.is_finite()));
    }
}

#[test]
fn frequencies_are_the_sines_and_cosines_of_each_octave() {
    let mut b = Builder::new(0);
    let x = b.input("x", &[2]);
    let y = b.frequencies(x, 5);
    let (model, input) = (b.finish(y).unwrap(), uniform(&mut fastrand::Rng::with_seed(0), &[7, 2], 1.0));
    let waves = |&x: &f32| {
        let angles = (0..5).map(move |octave| PI * f64::from(1 << octave) * f64::from(x));
        angles.clone().map(f64::sin).chain(angles.map(f64::cos))
    };
    let want: Vec<f64> = input.values().iter().flat_map(waves).collect();
    assert_eq!(model.output_shape(), [20]);
    for device in devices() {
        assert_close(&predict(&device, &model, &input), &want, 1e-5, "the encoding");
    }
}

#[test]
fn a_model_with_both_encodings_is_the_same_after_saving() {
    let both = |b: &mut Builder, x| b.frequencies(x, 2);
    let model = model(&[3], 2, both);
    let (loaded, input) =
        (Model::from_onnx(&model.to_onnx().unwrap()).unwrap(), case(&model, Loss::Mse, 9).input);
    assert_eq!(predict(&Device::cpu(), &loaded, &input), predict(&Device::cpu(), &model, &input));
}

#[test]
fn a_grid_that_cannot_be_is_refused_with_the_cause() {
    let plain = settings(2);
    for (dims, settings, cause) in [
        (4, plain.clone(), "2 or 3 coordinates, not 4"),
        (2, HashGrid { table_size: 100, ..plain.clone() }, "power of two"),
        (2, HashGrid { levels: usize::MAX, ..plain.clone() }, "1 to 128 levels"),
        (2, HashGrid { coarsest: 0, ..plain.clone() }, "resolution must be"),
        (3, HashGrid { finest: 1 << 19, table_size: 1 << 24, ..plain }, "the limit is"),
    ] {
        let mut b = Builder::new(0);
        let x = b.input("x", &[dims]);
        let y = b.hash_grid("grid", x, &settings);
        let message = b.finish(y).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
