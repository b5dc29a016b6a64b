//! The grids, and the encodings that have no parameters.

use std::f64::consts::PI;

use super::case::{Case, SINGLE, assert_close};
use super::net::uniform;
use super::{CLASSES, devices, gpu};
use crate::{Array, Builder, Device, GridKind, HashGrid, Interpolation, Loss, Model, Options, Predictor};

/// The first level fits its table, and the last is hashed.
fn settings(features: usize) -> HashGrid {
    HashGrid { levels: 3, coarsest: 2, finest: 18, features, table_size: 64, ..HashGrid::new(18) }
}

/// A grid with entries of ordinary size, and after it what `rest` adds.
fn model(row: &[usize], features: usize, rest: fn(&mut Builder, crate::Value) -> crate::Value) -> Model {
    model_of(row, &settings(features), rest)
}

/// Each kind, each interpolation and each count of coordinates, in some of their combinations.
fn variants() -> impl Iterator<Item = (usize, HashGrid)> {
    let kinds = [GridKind::Hashed, GridKind::Tiled, GridKind::Dense];
    let interpolations = [Interpolation::Linear, Interpolation::Smoothstep, Interpolation::Nearest];
    (0..12).map(move |at| {
        let kind = kinds[at / 4];
        let interpolation = interpolations[(at + at / 4) % 3];
        let table_size = if at % 4 == 0 { 8 } else { 128 };
        let finest = if kind == GridKind::Dense { 8 } else { 18 };
        (1 + at % 4, HashGrid { kind, interpolation, table_size, finest, ..settings(2) })
    })
}

fn model_of(
    row: &[usize],
    settings: &HashGrid,
    rest: fn(&mut Builder, crate::Value) -> crate::Value,
) -> Model {
    let mut b = Builder::new(0);
    let x = b.input("x", row);
    let encoded = b.hash_grid("grid", x, settings);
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
    let others = variants()
        .skip(3)
        .step_by(2)
        .chain(variants().take(1))
        .map(move |(dims, grid)| model_of(&[dims], &grid, layer));
    let models = shapes.into_iter().map(move |(row, features)| model(row, features, layer)).chain(others);
    models.map(|model| case(&model, Loss::Mse, 67))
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
    for (dims, grid) in variants().chain([(2, settings(2)), (3, settings(2))]) {
        let model = model_of(&[dims], &grid, |_, x| x);
        let size = grid.table_size as u32;
        let tile = (1_u32..).take_while(|side| side.pow(dims as u32) <= size).last().unwrap();
        let table = model.parameter("grid.table").unwrap().values();
        let mut input = case(&model, Loss::Mse, 50).input;
        input = Array::from_fn(input.shape(), |at| {
            if at < 2 * dims { (at / dims) as f32 } else { input.values()[at] }
        });
        let mut want = Vec::new();
        for point in input.values().chunks(dims) {
            let mut first = 0;
            for cells in [2_u32, (2 * grid.finest as u32).isqrt(), grid.finest as u32] {
                let mut sums = [0.0; 2];
                let vertices = (cells + 1).pow(dims as u32);
                let fits = vertices <= size || grid.kind == GridKind::Dense;
                for corner in 0..1 << dims {
                    let mut weight = 1.0;
                    let mut dense = 0;
                    let mut hash = 0;
                    let mut tiled = 0;
                    for (axis, factor) in
                        [1, 2_654_435_761_u32, 805_459_861, 3_674_653_429].into_iter().enumerate().take(dims)
                    {
                        let position = f64::from(point[axis]).clamp(0.0, 1.0) * f64::from(cells);
                        let vertex = (position as u32).min(cells - 1) + (corner >> axis & 1);
                        let near = 1.0 - (position - f64::from(vertex)).abs();
                        weight *= match grid.interpolation {
                            Interpolation::Linear => near,
                            Interpolation::Smoothstep => near * near * (3.0 - 2.0 * near),
                            _ => near.round(),
                        };
                        tiled += vertex % tile * tile.pow(axis as u32);
                        dense += vertex * (cells + 1).pow(axis as u32);
                        hash ^= vertex.wrapping_mul(factor);
                    }
                    let entry = (first
                        + if fits {
                            dense
                        } else if grid.kind == GridKind::Tiled {
                            tiled
                        } else {
                            hash % size
                        }) as usize;
                    sums.iter_mut()
                        .zip(&table[2 * entry..])
                        .for_each(|(sum, &value)| *sum += weight * f64::from(value));
                }
                want.extend(sums);
                first += if fits {
                    vertices
                } else if grid.kind == GridKind::Tiled {
                    tile.pow(dims as u32)
                } else {
                    size
                };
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
    let model = b.finish(y).unwrap();
    let input = uniform(&mut fastrand::Rng::with_seed(0), &[7, 2], 1.0);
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

/// An encoding's values for these rows, which are the same on both devices.
fn encoded<const N: usize>(
    rows: &[[f32; N]],
    encode: impl Fn(&mut Builder, crate::Value) -> crate::Value,
) -> Vec<f64> {
    let mut b = Builder::new(0);
    let x = b.input("x", &[N]);
    let y = encode(&mut b, x);
    let model = b.finish(y).unwrap();
    let input = Array::new([rows.len(), N], rows.as_flattened()).unwrap();
    let [on_cpu, on_gpu] = devices().map(|device| predict(&device, &model, &input));
    assert_close(&on_gpu, &on_cpu, 1e-5, "the encoding");
    on_cpu
}

#[test]
fn triangle_waves_and_blobs_have_the_values_of_their_definitions() {
    let waves = encoded(&[[0.0, 0.25]], |b, x| b.triangle_waves(x, 3));
    assert_eq!(waves, [1.0, 0.0, -1.0, 0.5, -1.0, 1.0]);
    // A quartic bump has 53/512 of its mass beyond half its radius.
    let blobs = encoded(&[[0.375, 0.0]], |b, x| b.one_blob(x, 4));
    let tail = 53.0 / 512.0;
    assert_close(&blobs, &[tail, 1.0 - 2.0 * tail, tail, 0.0, 0.5, 0.0, 0.0, 0.5], 1e-6, "the blobs");
}

#[test]
fn spherical_harmonics_are_orthonormal_and_start_as_the_tables_do() {
    let [x, y, z] = [2.0, 3.0, 6.0].map(|coordinate| coordinate / 7.0);
    let [first, second] = [(3.0 / (4.0 * PI)).sqrt(), (15.0 / (4.0 * PI)).sqrt()];
    let band_1 = [0.5 / PI.sqrt(), -first * y, first * z, -first * x];
    let band_2 = [x * y, -y * z, (3.0 * z * z - 1.0) / 12f64.sqrt(), -x * z, 0.5 * (x * x - y * y)]
        .map(|term| second * term);
    let got = encoded(&[[x, y, z].map(|coordinate| coordinate as f32)], |b, x| b.spherical_harmonics(x, 3));
    assert_close(&got, &[&band_1[..], &band_2].concat(), 1e-6, "the first bands");

    // Equal steps of height have equal areas.
    let point = |at: usize| {
        let z = ((at / 16) as f32 + 0.5) / 200.0 - 1.0;
        let angle = (at % 16) as f32 * std::f32::consts::PI / 8.0;
        [(1.0 - z * z).sqrt() * angle.cos(), (1.0 - z * z).sqrt() * angle.sin(), z]
    };
    let all = encoded(&Vec::from_iter((0..6400).map(point)), |b, x| b.spherical_harmonics(x, 8));
    let product =
        |at: usize| all.chunks(64).map(|row| row[at / 64] * row[at % 64]).sum::<f64>() * 4.0 * PI / 6400.0;
    let identity = Vec::from_iter((0..64 * 64).map(|at| f64::from(at / 64 == at % 64)));
    assert_close(&Vec::from_iter((0..64 * 64).map(product)), &identity, 1e-3, "their products");
}

#[test]
fn a_model_with_both_encodings_is_the_same_after_saving() {
    let both = |b: &mut Builder, x| b.frequencies(x, 2);
    let model = model(&[3], 2, both);
    let loaded = Model::from_onnx(&model.to_onnx().unwrap()).unwrap();
    let input = case(&model, Loss::Mse, 9).input;
    assert_eq!(predict(&Device::cpu(), &loaded, &input), predict(&Device::cpu(), &model, &input));
}

#[test]
fn a_grid_that_cannot_be_is_refused_with_the_cause() {
    let plain = settings(2);
    for (dims, settings, cause) in [
        (5, plain.clone(), "1 to 4 coordinates, not 5"),
        (
            3,
            HashGrid { finest: 512, kind: GridKind::Dense, ..plain.clone() },
            "a dense grid of resolution 512",
        ),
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
