//! For each family of kernels, a small program that shows whether a driver runs it right. Most are one kernel, so
//! that they add little to the first start. No size is a multiple of a tile.

use std::time::{Duration, Instant};

use crate::backend::gpu::{Gpu, Player};
use crate::backend::plan::tiles::{Sharing, tilings};
use crate::backend::plan::{AdapterClass, KernelFamily, Plan, Target};
use crate::backend::reference::Interpreter;
use crate::base::numbers::norm;
use crate::base::wait::blocking;
use crate::base::{Array, Encoding, Result};
use crate::graph::attention::Attention;
use crate::program::attending::Band;
use crate::program::{Location, Over, Program, Rows, Size, Stage, View, Writer};
use crate::system::attention::{backward, forward};

const ROWS: usize = 37;
/// The elements that the probes need in a binding. Every driver offers 32 times that, unless an app asks for less.
pub(super) const PROBE_ROOM: usize = 1 << 20;
/// The greatest ‖got − want‖ / ‖want‖.
const TOLERANCE: f64 = 1e-4;

pub(crate) struct KernelProbe {
    program: Program,
    results: Vec<(Location, usize)>,
    pub plan: Plan,
}

impl KernelProbe {
    pub fn new(family: KernelFamily, device: Target) -> Self {
        let mut w = Writer::new();
        let results = match family {
            KernelFamily::Map => functions(&mut w),
            KernelFamily::Scatter => scatter(&mut w),
            KernelFamily::Halves => in_halves(&mut w),
            KernelFamily::Decoding => decoding(&mut w),
            KernelFamily::Fold | KernelFamily::SharedFold | KernelFamily::SubgroupFold => softmax(&mut w),
            KernelFamily::Chain => layers(&mut w),
            KernelFamily::Attention => attention(&mut w),
            _ => convolution(&mut w, family == KernelFamily::MatrixProduct),
        };
        let keep = |result: &View| {
            let size = Size { len: result.len(), batched: w.is_batched(result) };
            let location = Location::start(w.program.add_slot(size));
            w.store(result, location);
            (location, size.for_rows(ROWS))
        };
        let results = results.iter().map(keep).collect();
        let shorter = w.program.with_shortcuts(|_| true);
        let plan = Plan::tuned(
            shorter.as_ref().unwrap_or(&w.program),
            target_for(family, device),
            &Default::default(),
        );
        Self { program: w.program, results, plan }
    }

    /// What is wrong with the device's results, if anything is.
    pub fn fault(self, gpu: &Gpu) -> Result<Option<String>> {
        let contents = &self.program.contents;
        let coded = contents.iter().filter(|(at, _)| self.program.encoding_of(at.slot) != Encoding::F32);
        let held = coded
            .map(|(at, values)| Ok((at.slot, gpu.banks.place(&[values], |_, _| false)[0].0.buffer(gpu)?)));
        let mut player =
            Player::new(gpu, self.plan, contents, &held.collect::<Result<_>>()?, Default::default())?;
        player.run(0..1, Rows::all(ROWS))?;
        let mut reference = Interpreter::<f64>::new(self.program, ROWS)?;
        reference.run(Stage::Forward.into(), Rows::all(ROWS));
        for (location, len) in self.results {
            let got = blocking(player.read(location, len))?;
            let want = reference.read(location, len);
            let differences = got.iter().zip(want).map(|(&got, want)| f64::from(got) - want);
            let error = norm(differences) / norm(want.iter().copied());
            if error.is_nan() || error > TOLERANCE {
                return Ok(Some(format!("a result has a relative error of {error:.1e}")));
            }
        }
        Ok(None)
    }
}

/// Whether cooperative matrices take a tenth off the time of a large product. On some chips they add to it.
pub(super) fn matrices_pay(gpu: &Gpu) -> Result<bool> {
    const SIDE: usize = 1024;
    // A software adapter runs them only when it is asked to try a GPU's kernels.
    if gpu.target().class == AdapterClass::Software {
        return Ok(true);
    }
    let mut w = Writer::new();
    let [a, b] = [&[SIDE, 1, SIDE][..], &[SIDE, SIDE]].map(|dims| given(&mut w, dims, false));
    let a = halved(&mut w, &a);
    let product = w.fold(Over::sum(&[2]), &[&a, &b], |v| v[0] * v[1]);
    let location = Location::start(w.program.add_slot(Size::fixed(SIDE * SIDE)));
    w.store(&product, location);

    let device = gpu.target();
    let time = |matrices| -> Result<Duration> {
        let plan = Plan::tuned(&w.program, Target { matrices, ..device }, &Default::default());
        let mut player =
            Player::new(gpu, plan, &w.program.contents, &Default::default(), Default::default())?;
        let mut runs = 1;
        // The first run may compile, and a short one would time only the reading.
        loop {
            let start = Instant::now();
            (0..runs).try_for_each(|_| player.run(0..1, Rows::all(1)))?;
            blocking(player.read(location, 1))?;
            if runs > 1 && start.elapsed() > Duration::from_millis(20) {
                return Ok(start.elapsed() / runs);
            }
            runs *= 2;
        }
    };
    Ok(10 * time(device.matrices)? < 9 * time(None)?)
}

/// One for which the planner chooses the family.
fn target_for(family: KernelFamily, device: Target) -> Target {
    let class = match family {
        KernelFamily::Map | KernelFamily::Scatter | KernelFamily::Halves | KernelFamily::Decoding => {
            device.class
        }
        KernelFamily::Fold
        | KernelFamily::Product
        | KernelFamily::ShuffledProduct
        | KernelFamily::Attention => AdapterClass::Software,
        KernelFamily::StagedProduct => AdapterClass::Discrete,
        _ => AdapterClass::Integrated,
    };
    let target = Target {
        class,
        // A chain forms weights' gradients only where it has room for many rows.
        capacity: if family == KernelFamily::Chain { 2048 } else { ROWS },
        subgroups: family == KernelFamily::SubgroupFold,
        chaining: Some(family == KernelFamily::Chain),
        distrusted: Default::default(),
        ..device
    };
    let candidate = tilings(&target).into_iter().position(|(_, _, slices, sharing)| match sharing {
        Sharing::None => family == KernelFamily::Product,
        Sharing::Shuffled => family == KernelFamily::ShuffledProduct,
        Sharing::Staged(_) => family == KernelFamily::StagedProduct && slices > 1,
        Sharing::Matrices(_) => family == KernelFamily::MatrixProduct,
    });
    Target { candidate, ..target }
}

/// Eighths from −2 to 2, which f16 holds exactly.
fn given(w: &mut Writer, dims: &[usize], batched: bool) -> View {
    let mut random = fastrand::Rng::with_seed(w.program.slots.len() as u64);
    let size = Size { len: dims.iter().product(), batched };
    let values = Array::from_fn([size.for_rows(ROWS)], |_| f32::from(random.i8(-16..=16)) / 8.0);
    let location = Location::start(w.program.add_slot(size));
    w.program.contents.push((location, values));
    w.load(location, dims)
}

/// A copy of `view` that a GPU stores in f16.
fn halved(w: &mut Writer, view: &View) -> View {
    let copy = w.compute(Over::sum(&[]), &[view], |v| v[0]);
    w.program.tensors[copy.read.tensor.expect("a result is a tensor")].half = true;
    copy
}

fn functions(w: &mut Writer) -> Vec<View> {
    let x = given(w, &[3, 5], true);
    let bias = given(w, &[3, 1], false);
    vec![w.map(&[&x, &bias], |v| {
        let whole = (41.0 * v[1]).quotient(41.0).floor();
        (30.0 * v[0]).tanh() + v[0].erf() + (9.0 * v[0]).sin() + v[0].softplus() + whole
    })]
}

fn scatter(w: &mut Writer) -> Vec<View> {
    let x = given(w, &[9], true);
    let values = w.map(&[&x], |v| 0.25 * v[0]);
    let index = w.map(&[&x], |v| (v[0] + 2.0).floor());
    vec![w.scatter(&[5], Over::sum(&[0]).and_rows(true), &values, &index)]
}

fn in_halves(w: &mut Writer) -> Vec<View> {
    let x = given(w, &[6, 6], true);
    let copy = halved(w, &x);
    vec![w.map(&[&copy, &copy.transposed(&[1, 0])], |v| v[0] * v[1])]
}

/// All values and scales lie below the normal numbers of f16, which a driver may take for zeros.
fn decoding(w: &mut Writer) -> Vec<View> {
    const LEN: usize = 512;
    let stored = [Encoding::F16, Encoding::Q5_0, Encoding::Q4_K].map(|encoding| {
        let mut random = fastrand::Rng::with_seed(0);
        let words = Vec::from_iter(
            (0..encoding.bytes(LEN) / 2).flat_map(|_| (random.u16(..) & 0x83ff).to_le_bytes()),
        );
        let location =
            w.program.add_constant(&Array::encoded(&[LEN], encoding, words).expect("they fill it"));
        w.program.encodings.insert(location.slot, encoding);
        w.load(location, &[LEN])
    });
    stored.iter().map(|values| w.map(&[values], |v| -v[0])).collect()
}

fn softmax(w: &mut Writer) -> Vec<View> {
    let x = given(w, &[1, 300], true);
    let peak = w.fold(Over::max(&[1]), &[&x], |v| v[0]);
    let mass = w.fold(Over::sum(&[1]), &[&x, &peak], |v| v[0].minus_as_rounded(v[1]).exp());
    vec![w.map(&[&x, &peak, &mass], |v| v[0].minus_as_rounded(v[1]).exp() / v[2])]
}

/// Along one axis, with padding. The loop's axes are the places, the filters, the taps and the channels.
fn convolution(w: &mut Writer, in_halves: bool) -> Vec<View> {
    let [places, taps, channels] = [5, 3, 12];
    let mut signal = given(w, &[places, channels], true);
    if in_halves {
        signal = halved(w, &signal);
    }
    let windows = signal.reindexed(&[places, 1, taps, channels], |axis| match axis {
        0 => (-1, vec![(0, 1), (2, 1)]),
        _ => (0, vec![(3, 1)]),
    });
    let filters = given(w, &[taps, channels, 1, 36], false).transposed(&[2, 3, 0, 1]);
    vec![w.fold(Over::sum(&[2, 3]).in_order(&[0, 1, 2, 3]), &[&windows, &filters], |v| v[0] * v[1])]
}

/// Two layers, and a weight's gradient from their results.
fn layers(w: &mut Writer) -> Vec<View> {
    let mut results = vec![given(w, &[12], true)];
    for width in [20, 8] {
        let x = results[results.len() - 1].clone();
        let weights = given(w, &[width, x.len()], false);
        let sums = w.fold(Over::sum(&[1]), &[&x, &weights], |v| v[0] * v[1]);
        let y = w.map(&[&sums], |v| (0.2 * v[0]).tanh());
        results.push(w.reshape(&y, &[width]));
    }
    let column = w.reshape(&results[2], &[8, 1]);
    let gradient = w.fold(Over::sum(&[]).and_rows(true), &[&column, &results[1]], |v| v[0] * v[1]);
    vec![results.swap_remove(2), gradient]
}

/// With two tiles each way, and all three gradients.
fn attention(w: &mut Writer) -> Vec<View> {
    let [queries, keys, values, g] =
        [[70, 12], [12, 67], [67, 12], [70, 12]].map(|dims| given(w, &dims, false));
    let layout = Attention { adjustments: Vec::new(), dropout: None, band: Band::whole(70, 67), block: 70 };
    let operands = [&queries, &keys, &values];
    let (result, kept) = forward(w, &layout, &operands, &[]);
    let gradients = backward(w, &layout, (&operands, &kept), &[0, 1, 2].map(|operand| (operand, false)), &g);
    [vec![result], gradients].concat()
}
