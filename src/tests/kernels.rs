//! Every tile of the matrix product, and long folds. The data are small integers, so the sums are
//! exact in any order, and one lost or repeated term shows.

use super::{CLASSES, gpu, target};
use crate::backend::gpu::Player;
use crate::backend::plan::tiles::{SPLIT_FACTORS, product_candidates};
use crate::backend::plan::{GRID_WIDTH, Plan, Target};
use crate::program::{Location, Over, Program, Rows, Size, View, Writer};
use crate::{AdapterClass, Array};

/// A program with one result, and that result by plain loops.
pub struct Sample {
    program: Program,
    result: Location,
    want: Vec<f32>,
}

/// A stored tensor of integers from −1 to 2.
fn integers(w: &mut Writer, dims: &[usize]) -> (View, Array) {
    let mut random = fastrand::Rng::with_seed(w.program.slots.len() as u64);
    let values = Array::from_fn(dims, |_| random.i8(-1..=2).into());
    let location = Location::start(w.program.add_slot(Size::fixed(values.values().len())));
    w.program.contents.push((location, values.clone()));
    (w.load(location, dims), values)
}

impl Sample {
    /// The result is followed by a few guard elements, which must stay zero.
    fn new(w: Writer, result: &View, want: Vec<f32>) -> Self {
        Self::of_several(w, &[result], want)
    }

    /// Each result but the last has a multiple of four elements, or is followed by zeros up to one.
    fn of_several(mut w: Writer, results: &[&View], mut want: Vec<f32>) -> Self {
        want.extend([0.0; 64]);
        let location = Location::start(w.program.add_slot(Size::fixed(want.len())));
        results.iter().fold(0, |offset, result| {
            w.store(result, Location { offset, ..location });
            offset + result.len().next_multiple_of(4)
        });
        Self { program: w.program, result: location, want }
    }

    /// `g` products, of which A is stored with k last, and B too if `transposed`. A single product
    /// also gives one operand's sums over k, as for a bias: A's if m is odd, and else B's.
    fn product([g, m, n, k]: [usize; 4], transposed: bool) -> Self {
        let mut w = Writer::new();
        let (a, left) = integers(&mut w, &[g, m, 1, k]);
        let (b, right) = integers(&mut w, &if transposed { [g, 1, n, k] } else { [g, 1, k, n] });
        let b = if transposed { b } else { b.transposed(&[0, 1, 3, 2]) };
        let product = w.fold(Over::sum(&[3]), &[&a, &b], |v| v[0] * v[1]);
        let element = |at: usize| {
            let row = at / n;
            let column = at % n;
            let start = at / (m * n) * n * k;
            let place = |step: usize| start + if transposed { column * k + step } else { step * n + column };
            (0..k).map(|step| left.values()[row * k + step] * right.values()[place(step)]).sum()
        };
        let mut want: Vec<f32> = (0..g * m * n).map(element).collect();
        if g > 1 {
            return Self::new(w, &product, want);
        }
        want.resize(want.len().next_multiple_of(4), 0.0);
        let sums = w.fold(Over::sum(&[3]), &[if m % 2 == 1 { &a } else { &b }], |v| v[0]);
        match m % 2 {
            1 => want.extend(left.values().chunks(k).map(|row| row.iter().sum::<f32>())),
            _ => want.extend((0..n).map(|column| right.values()[column..].iter().step_by(n).sum::<f32>())),
        }
        Self::of_several(w, &[&product, &sums], want)
    }

    /// Sums the middle axis.
    fn sum([outer, depth, inner]: [usize; 3]) -> Self {
        let mut w = Writer::new();
        let (x, values) = integers(&mut w, &[outer, depth, inner]);
        let sum = w.fold(Over::sum(&[1]), &[&x], |v| v[0]);
        let element = |at: usize| {
            values.values()[at / inner * depth * inner + at % inner..].iter().step_by(inner).take(depth).sum()
        };
        Self::new(w, &sum, (0..outer * inner).map(element).collect())
    }

    fn plan(&self, class: AdapterClass) -> Plan {
        Plan::new(&self.program, target(class))
    }

    fn assert_exact(&self, plan: Plan) {
        let what: Vec<String> = plan.phases[0].iter().map(|dispatch| dispatch.label.clone()).collect();
        let mut player = Player::new(
            gpu().gpu.as_ref().unwrap(),
            plan,
            &self.program.contents,
            &Default::default(),
            Default::default(),
        )
        .unwrap();
        player.run(0..1, Rows::all(1)).unwrap();
        let got = pollster::block_on(player.read(self.result, self.want.len())).unwrap();
        let wrong = got.iter().zip(&self.want).enumerate().find(|(_, (got, want))| got != want);
        assert_eq!(wrong, None, "{what:?}");
    }
}

/// Sizes with whether B is transposed: ragged and wider than any tile; then with sums so long that
/// they must be split, in vectors of four and ragged.
const PRODUCTS: [([usize; 4], bool); 3] =
    [([2, 131, 135, 67], true), ([1, 20, 132, 4100], false), ([1, 131, 3, 4099], false)];

/// Calls `visit` with each product, and a plan for each candidate.
pub fn for_each_tile(target: Target, mut visit: impl FnMut(&Sample, Plan)) {
    for (sizes, transposed) in PRODUCTS {
        let sample = Sample::product(sizes, transposed);
        for (number, method) in product_candidates(&target, sizes, true).into_iter().enumerate() {
            let plan = Plan::new(&sample.program, Target { candidate: Some(number), ..target });
            let [lanes_m, lanes_n] = method.lanes;
            let [tile_m, tile_n] = method.tile;
            let labels = Vec::from_iter(plan.phases[0].iter().map(|dispatch| &dispatch.label[..])).join("\n");
            assert!(labels.contains(&format!(" {lanes_m}×{lanes_n} tiles of {tile_m}×{tile_n}")), "{labels}");
            assert!(sizes[3] <= 4096 || labels.contains("chunks"), "{labels}");
            // A split adds a kernel for the product's chunks, and one for those of the sums. Copies are not counted.
            let kernels = labels.split(['\n', ';']).filter(|label| !label.ends_with("map")).count();
            let joins = if method.split.count > 1 { 1 + usize::from(sizes[0] == 1) } else { 0 };
            assert_eq!(kernels, 1 + joins, "{labels}");
            visit(&sample, plan);
        }
    }
}

#[test]
fn every_tile_for_software_adapters_is_exact() {
    for_each_tile(target(AdapterClass::Software), Sample::assert_exact);
}

#[test]
fn every_tile_for_integrated_gpus_is_exact() {
    for_each_tile(target(AdapterClass::Integrated), Sample::assert_exact);
}

#[test]
fn every_tile_for_graphics_cards_is_exact() {
    for_each_tile(target(AdapterClass::Discrete), Sample::assert_exact);
}

#[test]
fn every_splitting_that_tuning_tries_is_exact() {
    let sample = Sample::product([1, 20, 36, 2100], false);
    for class in CLASSES {
        let plans = (0..SPLIT_FACTORS.len())
            .map(|number| Plan::new(&sample.program, Target { splitting: Some(number), ..target(class) }));
        let mut labels = std::collections::HashSet::new();
        for plan in plans {
            labels.insert(plan.phases[0][0].label.clone());
            sample.assert_exact(plan);
        }
        assert!(labels.len() > 1, "{labels:?}");
    }
}

#[test]
fn sums_of_more_than_65535_terms_lose_none() {
    let sums = [[1, 70_001, 1], [3, 70_004, 1], [1, 70_001, 3], [2, 66_001, 8]].map(Sample::sum);
    for sample in sums.iter().chain([&Sample::product([1, 3, 5, 270_001], false)]) {
        CLASSES.into_iter().for_each(|class| sample.assert_exact(sample.plan(class)));
    }
}

#[test]
fn a_sum_that_is_split_twice_is_exact() {
    let sample = Sample::sum([1, 4_300_001, 1]);
    let plan = sample.plan(AdapterClass::Software);
    assert_eq!(plan.phases[0].len(), 3);
    sample.assert_exact(plan);
}

#[test]
fn a_split_maximum_of_negative_values_finds_the_last() {
    const LEN: usize = 70_001;
    let mut w = Writer::new();
    let (x, values) = integers(&mut w, &[LEN]);
    let index = View::index(&[LEN], 0);
    let peak = w.fold(Over::max(&[0]), &[&x, &index], |v| v[0] + 4.0 * (v[1] - LEN as f64));
    let sample = Sample::new(w, &peak, vec![values.values()[LEN - 1] - 4.0]);
    for class in CLASSES {
        let plan = sample.plan(class);
        assert!(plan.phases[0].len() > 1);
        sample.assert_exact(plan);
    }
}

#[test]
fn workgroups_beyond_one_axis_of_the_grid_all_run() {
    let mut w = Writer::new();
    let (x, values) = integers(&mut w, &[8_400_001]);
    let shifted = w.map(&[&x], |v| v[0] + 5.0);
    let sample = Sample::new(w, &shifted, values.values().iter().map(|value| value + 5.0).collect());
    let plan = sample.plan(AdapterClass::Discrete);
    assert!(plan.phases[0][0].workgroups(1) > GRID_WIDTH);
    sample.assert_exact(plan);
}
