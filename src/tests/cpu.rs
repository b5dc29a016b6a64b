//! The CPU path's own ways to run a program, at sizes that reach each of them.

use super::case::{Case, SINGLE};
use super::net::{Net, chain};
use super::{CLASSES, gpu};
use crate::graph::{NodeId, Op, Window};
use crate::{Array, Device, Loss};

/// Square filters as [channels, taps, stride, padding, groups], and tanh.
fn convolve(net: &mut Net, x: NodeId, [channels, taps, stride, padding, groups]: [usize; 5]) -> NodeId {
    let shape = net.shape(x);
    let window = |&len: &usize| Window {
        taps,
        stride,
        dilation: 1,
        padding,
        count: (len + 2 * padding - taps) / stride + 1,
        len,
    };
    let terms = shape[1] / groups * taps * taps;
    let values = super::net::uniform(
        &mut net.random,
        &[channels, shape[1] / groups, taps, taps],
        (terms as f32).sqrt().recip(),
    );
    let filters = net.parameter(&format!("filters {}", net.graph.nodes.len()), values);
    let bias = net.weight(&[channels, 1, 1]);
    let op = Op::Conv { windows: shape[2..].iter().map(window).collect(), groups, transposed: false };
    let sums = net.op(op, &[x, filters, bias]);
    net.apply("Tanh", &[sums])
}

pub fn convolutions(side: usize, layers: &[[usize; 5]], rows: usize) -> Case {
    let (mut net, x) = Net::new(5, &[1, 3, side, side + 1]);
    let y = layers.iter().fold(x, |x, &layer| convolve(&mut net, x, layer));
    net.case(&format!("the convolutions {layers:?}"), y, Loss::Mse, rows)
}

fn image_cases() -> [Case; 3] {
    [
        // Depthwise, with a last vector that overlaps, and with a stride.
        convolutions(13, &[[24, 3, 1, 1, 1], [24, 3, 1, 1, 24], [72, 1, 1, 0, 1], [72, 5, 2, 2, 72]], 17),
        // Pixels whose pitch is padded, and sums of more than a block.
        convolutions(6, &[[256, 1, 1, 0, 1], [20, 3, 2, 1, 1], [40, 1, 2, 0, 4]], 3),
        // Filters' gradients that are summed an image at a time.
        convolutions(16, &[[16, 3, 1, 1, 1], [32, 4, 2, 1, 1]], 16),
    ]
}

/// Each of so many rows looks up four entries of a table.
fn look_up([entries, width]: [usize; 2], rows: usize) -> Case {
    let (mut net, ids) = Net::new(3, &[1, 4, 1]);
    let table = net.weight(&[1, entries, width]);
    let found = net.op(Op::Gather(1), &[table, ids]);
    let input = Array::from_fn([rows, 4, 1], |_| net.random.usize(..entries) as f32);
    let case = net.case(&format!("a table of {entries} × {width}"), found, Loss::Mse, rows);
    Case { input, ..case.with(|options| options.input_gradient = false) }
}

fn table_cases() -> [Case; 4] {
    [
        // Pages with few terms or none, and with very many.
        look_up([300_001, 2], 30),
        look_up([7, 3], 20_000),
        // Entries of one value, and of more than a page.
        look_up([9001, 1], 20_000),
        look_up([50, 4099], 9),
    ]
}

#[test]
fn results_match_f64_and_have_the_same_bits_on_any_number_of_threads() {
    let dense = [
        chain(&[3, 40, 40, 2], "Tanh", 3001),
        chain(&[39, 50, 50, 3], "Gelu", 10_000),
        chain(&[1100, 300, 130], "Sigmoid", 101),
        chain(&[200, 129, 1], "Tanh", 1),
        super::encodings::tall_case(3001),
        // Tiles apply the bias and ReLU: in blocks of rows, on fewer rows than a tile's, and after several blocks of terms.
        chain(&[8, 32, 48, 2], "Relu", 1003),
        chain(&[8, 32, 48, 2], "Relu", 3),
        chain(&[1100, 144, 400, 16], "Relu", 301),
    ];
    let others = image_cases().into_iter().chain(table_cases()).chain(super::attention::long_cases());
    for case in dense.into_iter().chain(others) {
        let mut solver = case.solver(&Device::cpu());
        let results = case.run(&mut solver);
        results.assert_close(&case.exact(), SINGLE, &case.name);
        for threads in [1, 5, 16] {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            assert!(pool.install(|| case.on(&Device::cpu())).0 == results.0, "{} on {threads}", case.name);
        }
        let roomy = case.with(|options| options.batch = 3 * options.batch + 1);
        roomy.on(&Device::cpu()).assert_close(&results, SINGLE, &case.name);
    }
}

#[test]
fn a_tall_batch_keeps_no_activations_beyond_a_block() {
    let bytes = chain(&[32, 64, 64, 64, 3], "Relu", 100_000).solver(&Device::cpu()).statistics().device_bytes;
    assert!(bytes < 4 * 100_000 * (32 + 32 + 3 + 64), "{bytes}");
}

#[test]
fn the_same_convolutions_are_right_on_the_gpu() {
    for (case, class) in image_cases().into_iter().zip(CLASSES) {
        let case = case.with(|options| options.kernels_for = Some(class));
        case.on(gpu()).assert_close(&case.exact(), SINGLE, &case.name);
    }
}

#[test]
fn the_way_back_through_every_stride_and_padding_matches_finite_differences() {
    for (taps, stride) in (1..=5).flat_map(|taps| (1..=3).map(move |stride| (taps, stride))) {
        for padding in 0..=taps {
            let case = convolutions(6, &[[2, taps, stride, padding, 1]], 1);
            case.assert_matches_finite_differences();
            case.on(&Device::cpu()).assert_close(&case.exact(), SINGLE, &case.name);
        }
    }
}
