//! Grids as textures have them: centred, wrapped, with axes of their own, quantised, and with mip levels.

use super::case::assert_close;
use super::devices;
use super::net::uniform;
use crate::{Array, Builder, Device, GridKind, HashGrid, Interpolation, Loss, Model, Optimizer, Options};
use crate::{Predictor, Solver, Trainer, Training};

/// Each setting, in some of their combinations, and whether it takes a mip level.
pub fn variants() -> Vec<(HashGrid, bool)> {
    let texture = || HashGrid::texture(&[8, 4], 3, 3);
    vec![
        (texture(), false),
        (HashGrid { wraps: true, bits: Some(4), ..texture() }, true),
        (HashGrid { wraps: true, centred: false, bits: Some(8), features: 5, ..texture() }, false),
        (
            HashGrid { centred: false, bits: Some(2), interpolation: Interpolation::Corners, ..texture() },
            true,
        ),
        (HashGrid { wraps: true, interpolation: Interpolation::Nearest, bits: Some(1), ..texture() }, false),
        (
            HashGrid {
                kind: GridKind::Hashed,
                table_size: 16,
                interpolation: Interpolation::Corners,
                ..texture()
            },
            false,
        ),
        (HashGrid { centred: false, ..HashGrid::texture(&[4, 8, 12], 2, 2) }, false),
    ]
}

/// Its input has the point, and then a mip level. Some entries lie beyond −1 to 1.
pub fn model((grid, has_mips): &(HashGrid, bool)) -> Model {
    let mut b = Builder::new(0);
    let dims = grid.axes.len();
    let x = b.input("x", &[dims + 1]);
    let [point, mip] = [0..dims, dims..dims + 1].map(|columns| b.columns(x, columns));
    let y = if *has_mips { b.mip_grid("grid", point, mip, grid) } else { b.hash_grid("grid", point, grid) };
    let mut model = b.finish(y).unwrap();
    let table =
        uniform(&mut fastrand::Rng::with_seed(1), model.parameter("grid.table").unwrap().shape(), 1.2);
    model.set_parameter("grid.table", table).unwrap();
    model
}

/// From −0.3 to 2.7, on no cell's border.
pub fn points(model: &Model, rows: usize) -> Array {
    let mut random = fastrand::Rng::with_seed(3);
    Array::from_fn([rows, model.input_shape()[0]], |at| {
        (random.u32(..if at % 5 == 0 { 576 } else { 288 }) as f32 + 0.5) / 192.0 - 0.3125
    })
}

/// By the manual's rules: for each value of a row's result, the table's elements that it sums, with their weights.
fn terms((grid, has_mips): &(HashGrid, bool), row: &[f32]) -> Vec<Vec<(usize, f64)>> {
    let dims = grid.axes.len();
    let chosen = grid.levels - 1 - (row[dims].round().max(0.0) as usize).min(grid.levels - 1);
    let mut all = Vec::new();
    let mut first = 0;
    for level in 0..grid.levels {
        let cells = Vec::from_iter(grid.axes.iter().map(|&len| (len >> (grid.levels - 1 - level)) as i64));
        let sides = Vec::from_iter(cells.iter().map(|cells| cells + i64::from(!grid.wraps && !grid.centred)));
        let vertices = sides.iter().product::<i64>() as usize;
        let is_hashed = grid.kind == GridKind::Hashed && vertices > grid.table_size;
        let corner = |corner: usize| {
            let (mut weight, mut counted, mut hash) = (1.0, 0, 0);
            for axis in (0..dims).rev() {
                let x = f64::from(row[axis]);
                let x = if grid.wraps { x.rem_euclid(1.0) } else { x.clamp(0.0, 1.0) };
                let position = x * cells[axis] as f64 - if grid.centred { 0.5 } else { 0.0 };
                let vertex =
                    (position.floor() as i64).min(cells[axis] - 1) + (corner >> (dims - 1 - axis) & 1) as i64;
                let near = 1.0 - (position - vertex as f64).abs();
                weight *= match grid.interpolation {
                    Interpolation::Nearest => near.round(),
                    Interpolation::Corners => 1.0,
                    _ => near,
                };
                let vertex = if grid.wraps {
                    vertex.rem_euclid(sides[axis])
                } else {
                    vertex.clamp(0, sides[axis] - 1)
                };
                counted = counted * sides[axis] + vertex;
                hash ^= vertex * [1, 2_654_435_761, 805_459_861][axis];
            }
            (first + if is_hashed { hash as usize % grid.table_size } else { counted as usize }, weight)
        };
        let corners = Vec::from_iter((0..1 << dims).map(corner));
        let groups = corners.chunks(if grid.interpolation == Interpolation::Corners { 1 } else { 1 << dims });
        for (group, feature) in
            groups.flat_map(|group| (0..grid.features).map(move |feature| (group, feature)))
        {
            let elements = group.iter().map(|&(entry, weight)| (entry * grid.features + feature, weight));
            all.extend((!has_mips || level == chosen).then(|| elements.collect()));
        }
        first += if is_hashed { grid.table_size } else { vertices };
    }
    all
}

#[test]
fn values_and_the_tables_gradient_follow_the_manual() {
    for variant in variants() {
        let model = model(&variant);
        let x = points(&model, 60);
        let terms = Vec::from_iter(x.values().chunks(x.shape()[1]).flat_map(|row| terms(&variant, row)));
        let table = model.parameter("grid.table").unwrap().values();
        let counted = |value: f64| match variant.0.bits.map(|bits| f64::from(1 << bits)) {
            Some(codes) => {
                (2.0 * ((value + 1.0) / 2.0 * codes).floor().clamp(0.0, codes - 1.0) + 1.0) / codes - 1.0
            }
            None => value,
        };
        let sum = |terms: &Vec<(usize, f64)>| {
            terms.iter().map(|&(at, weight)| weight * counted(table[at].into())).sum()
        };
        let want: Vec<f64> = terms.iter().map(sum).collect();
        let seed = uniform(&mut fastrand::Rng::with_seed(4), &[60, want.len() / 60], 1.0);
        let mut gradient = vec![0.0; table.len()];
        for (terms, &g) in terms.iter().zip(seed.values()) {
            terms.iter().for_each(|&(at, weight)| gradient[at] += weight * f64::from(g));
        }
        let wide = |array: &Array| Vec::from_iter(array.values().iter().map(|&value| f64::from(value)));
        for device in devices() {
            let got = Predictor::new(&device, &model, 60).unwrap().predict(&x).unwrap();
            assert_close(&wide(&got), &want, 1e-5, &format!("{variant:?}"));
            let mut solver = Solver::new(&device, &model, &Options::new(Loss::OutputGradient, 60)).unwrap();
            let got = solver.gradients(&x, &seed).unwrap();
            assert_close(&wide(got.get("grid.table").unwrap()), &gradient, 1e-5, &format!("{variant:?}"));
        }
    }
}

#[test]
fn the_points_gradient_is_the_slope_within_their_cells() {
    for variant in variants() {
        let model = model(&variant);
        let x = points(&model, 40);
        let seed = uniform(&mut fastrand::Rng::with_seed(4), &[40, model.output_shape()[0]], 1.0);
        let mut predictor = Predictor::new(&Device::cpu(), &model, 40).unwrap();
        let width = x.shape()[1];
        let step = 1.0 / 512.0;
        let mut want = vec![0.0; 40 * width];
        for (axis, sign) in (0..width).flat_map(|axis| [(axis, 1.0), (axis, -1.0)]) {
            let moved = Array::from_fn(x.shape(), |at| {
                x.values()[at] + if at % width == axis { sign * step } else { 0.0 }
            });
            for (at, (y, g)) in
                predictor.predict(&moved).unwrap().values().iter().zip(seed.values()).enumerate()
            {
                want[at / seed.shape()[1] * width + axis] += f64::from(sign * y * g / (2.0 * step));
            }
        }
        for device in devices() {
            let options = Options { input_gradient: true, ..Options::new(Loss::OutputGradient, 40) };
            let got = Solver::new(&device, &model, &options).unwrap().gradients(&x, &seed).unwrap();
            let gaps = got
                .get("x")
                .unwrap()
                .values()
                .iter()
                .zip(&want)
                .map(|(&got, want)| (f64::from(got) - want).abs());
            assert!(gaps.fold(0.0, f64::max) < 5e-3, "{variant:?}");
        }
    }
}

#[test]
fn training_holds_a_quantised_table_within_its_range() {
    for (bits, sparse) in [(Some(4), false), (Some(4), true), (None, false)] {
        let mut b = Builder::new(0);
        let x = b.input("x", &[2]);
        let y = b.hash_grid("grid", x, &HashGrid { bits, ..HashGrid::texture(&[16, 16], 1, 1) });
        let training = Training { sparse, ..Training::new(Optimizer::Adam, 0.5) };
        let mut trainer =
            Trainer::new(&Device::cpu(), &b.finish(y).unwrap(), &Options::new(Loss::Mse, 1), &training)
                .unwrap();
        let (x, y) = (Array::from_fn([1, 2], |_| 0.5), Array::from_fn([1, 1], |_| 9.0));
        (0..6).for_each(|_| trainer.step(&x, &y).unwrap());
        let largest = trainer
            .model()
            .unwrap()
            .parameter("grid.table")
            .unwrap()
            .values()
            .iter()
            .copied()
            .fold(0.0, f32::max);
        assert!(if bits.is_some() { largest == 1.0 } else { largest > 2.0 }, "{largest}");
    }
}

#[test]
fn settings_that_contradict_the_points_are_refused() {
    let refusal = |grid: HashGrid, mips: usize| {
        let mut b = Builder::new(0);
        let (x, mip) = (b.input("x", &[2]), b.input("mip", &[mips]));
        let y = b.mip_grid("grid", x, mip, &grid);
        b.finish(y).unwrap_err().to_string()
    };
    assert!(refusal(HashGrid { bits: Some(3), ..HashGrid::new(4) }, 1).contains("1, 2, 4 or 8 bits"));
    assert!(refusal(HashGrid::texture(&[4, 4, 4], 1, 1), 1).contains("has 3 axes"));
    assert!(refusal(HashGrid::texture(&[4, 0], 1, 1), 1).contains("resolution must be from 1"));
    assert!(refusal(HashGrid::new(4), 2).contains("one mip level each"));
}
