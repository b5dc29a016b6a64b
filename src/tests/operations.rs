//! The gradients of every operation that is not element-wise, and of every loss, at awkward sizes.

use super::case::Case;
use super::net::{Net, uniform};
use crate::Loss;
use crate::graph::{NodeId, Op};

/// A name, the rows, the input's shape for one row, and the graph.
type Row = (&'static str, usize, &'static [usize], fn(&mut Net, NodeId) -> NodeId);

/// `x` times weights of the first shape, plus a bias of the second if there is one.
fn times(net: &mut Net, x: NodeId, shapes: &[&[usize]]) -> NodeId {
    let weights = shapes.iter().map(|shape| net.weight(shape));
    let operands: Vec<NodeId> = std::iter::once(x).chain(weights).collect();
    net.op(Op::MatMul, &operands)
}

/// `op` on the input times `op` on a parameter: its batched and its unbatched form.
fn both(net: &mut Net, x: NodeId, op: Op) -> NodeId {
    let weight = net.weight(&net.shape(x));
    let operands = [x, weight].map(|operand| net.op(op.clone(), &[operand]));
    net.apply("Mul", &operands)
}

fn normalize(first_axis: usize) -> Op {
    Op::Normalize { first_axis, epsilon: 1e-5 }
}

const PRODUCTS: &[Row] = &[
    ("a ragged product", 67, &[1, 77], |n, x| times(n, x, &[&[77, 127], &[127]])),
    ("a product of vectors of four", 68, &[1, 64], |n, x| times(n, x, &[&[64, 20], &[20]])),
    ("a product of one row", 1, &[1, 193], |n, x| times(n, x, &[&[193, 3]])),
    ("a product with one output", 127, &[1, 67], |n, x| times(n, x, &[&[67, 1], &[1]])),
    ("a product with one input", 3, &[1, 1], |n, x| times(n, x, &[&[1, 77], &[1, 77]])),
    ("a product of single numbers", 1, &[1, 1], |n, x| times(n, x, &[&[1, 1], &[1]])),
    ("a product of tokens", 3, &[1, 7, 12], |n, x| times(n, x, &[&[12, 67], &[7, 1]])),
    ("stacked weights", 3, &[1, 3, 5, 8], |n, x| times(n, x, &[&[3, 8, 7], &[3, 1, 7]])),
    ("stacks that broadcast both ways", 3, &[1, 2, 1, 5, 7], |n, x| times(n, x, &[&[3, 7, 4]])),
    ("a transposed weight", 77, &[1, 68], |n, x| {
        let weight = n.weight(&[67, 68]);
        let weight = n.op(Op::Transpose(vec![1, 0]), &[weight]);
        n.op(Op::MatMul, &[x, weight])
    }),
    ("a weight on the left", 3, &[1, 67, 4], |n, x| {
        let weight = n.weight(&[77, 67]);
        let bias = n.weight(&[77, 1]);
        n.op(Op::MatMul, &[weight, x, bias])
    }),
    ("a product of two activations", 3, &[1, 3, 7, 12], |n, x| {
        let transposed = n.op(Op::Transpose(vec![0, 1, 3, 2]), &[x]);
        n.op(Op::MatMul, &[x, transposed])
    }),
    ("a product of two weights", 4, &[1, 8], |n, x| {
        let low_rank = n.weight(&[8, 3]);
        let weight = times(n, low_rank, &[&[3, 5], &[5]]);
        n.op(Op::MatMul, &[x, weight])
    }),
    ("a product of reversed and padded operands", 5, &[1, 9], |n, x| {
        let reversed = n.slice(x, 1, 8, -2, 4);
        let weight = n.weight(&[13, 8]);
        let joined = n.op(Op::Concat(1), &[reversed, x]);
        let weight = n.slice(weight, 1, 7, -1, 8);
        let product = n.op(Op::MatMul, &[joined, weight]);
        n.slice(product, 1, 2, 1, 5)
    }),
];

const MOVEMENTS: &[Row] = &[
    ("a reshape", 3, &[1, 77], |n, x| both(n, x, Op::Reshape(vec![1, 7, 11]))),
    ("a transposition", 3, &[1, 3, 67, 4], |n, x| both(n, x, Op::Transpose(vec![0, 2, 3, 1]))),
    ("a reshape of a transposition", 4, &[1, 8, 12], |n, x| {
        let transposed = n.op(Op::Transpose(vec![0, 2, 1]), &[x]);
        both(n, transposed, Op::Reshape(vec![1, 4, 24]))
    }),
    ("slices with steps", 3, &[1, 7, 193], |n, x| {
        let weight = n.weight(&[7, 127]);
        let operands = [n.slice(x, 2, 191, -3, 64), n.slice(weight, 1, 0, 2, 64)];
        let product = n.apply("Mul", &operands);
        n.slice(product, 1, 5, -2, 3)
    }),
    ("overlapping slices", 67, &[1, 16], |n, x| {
        let parts = [n.slice(x, 1, 4, 1, 8), n.slice(x, 1, 1, 1, 8), n.slice(x, 1, 15, -1, 8)];
        let product = n.apply("Mul", &parts[..2]);
        n.apply("Mul", &[product, parts[2]])
    }),
    ("a slice of one element", 1, &[1, 3], |n, x| n.slice(x, 1, 2, -5, 1)),
    ("an expansion", 3, &[1, 1, 67], |n, x| both(n, x, Op::Expand(vec![2, 1, 3, 67]))),
    ("a ragged concatenation", 3, &[1, 3, 67], |n, x| {
        let weight = n.weight(&[1, 3, 1]);
        let fixed = uniform(&mut n.random, &[1, 3, 3], 1.0);
        let fixed = n.op(Op::Constant(fixed), &[]);
        n.op(Op::Concat(2), &[x, weight, fixed, x])
    }),
    ("a concatenation of vectors of four", 4, &[1, 3, 8], |n, x| {
        let parts = [n.weight(&[1, 1, 8]), n.weight(&[1, 2, 8])];
        let weights = n.op(Op::Concat(1), &parts);
        let joined = n.op(Op::Concat(1), &[weights, x]);
        n.op(Op::Concat(2), &[joined, joined])
    }),
    ("MaxMin of ragged rows", 67, &[1, 3, 14], |n, x| both(n, x, Op::MaxMin)),
    ("MaxMin of one pair", 1, &[1, 2], |n, x| both(n, x, Op::MaxMin)),
    ("MaxMin of a transposition", 3, &[1, 4, 7], |n, x| {
        let transposed = n.op(Op::Transpose(vec![0, 2, 1]), &[x]);
        both(n, transposed, Op::MaxMin)
    }),
    ("MaxMin between products", 5, &[1, 8], |n, x| {
        let before = times(n, x, &[&[8, 12], &[12]]);
        let sorted = n.op(Op::MaxMin, &[before]);
        times(n, sorted, &[&[12, 4]])
    }),
    ("the input itself", 3, &[1, 3], |_, x| x),
];

const FOLDS: &[Row] = &[
    ("a sum of the last axis", 3, &[1, 3, 193], |n, x| both(n, x, Op::Sum(vec![2]))),
    ("a sum of a middle axis", 4, &[1, 77, 8], |n, x| both(n, x, Op::Sum(vec![1]))),
    ("a sum of axes apart", 1, &[1, 3, 5, 68], |n, x| both(n, x, Op::Sum(vec![1, 3]))),
    ("a sum of one term", 67, &[1, 1], |n, x| both(n, x, Op::Sum(vec![1]))),
    ("a function of a sum of weights", 3, &[1, 7], |n, x| {
        let weight = n.weight(&[67]);
        let sum = n.op(Op::Sum(vec![0]), &[weight]);
        let gain = n.apply("Sin", &[sum]);
        n.apply("Mul", &[x, gain])
    }),
    ("a single number that is transformed and used twice", 67, &[1, 8], |n, x| {
        let logarithm = n.weight(&[1]);
        let gain = n.apply("Exp", &[logarithm]);
        let scaled = n.apply("Mul", &[x, gain]);
        n.apply("Add", &[scaled, gain])
    }),
    ("a softmax of the last axis", 67, &[1, 127], |n, x| both(n, x, Op::Softmax(1))),
    ("a softmax of a middle axis", 3, &[1, 3, 8], |n, x| both(n, x, Op::Softmax(1))),
    ("a log-softmax of the last axis", 3, &[1, 3, 68], |n, x| both(n, x, Op::LogSoftmax(2))),
    ("a log-softmax of a middle axis", 1, &[1, 77, 3], |n, x| both(n, x, Op::LogSoftmax(1))),
    ("a normalisation of one axis", 77, &[1, 193], |n, x| both(n, x, normalize(1))),
    ("a normalisation of two axes", 3, &[1, 3, 5, 4], |n, x| both(n, x, normalize(2))),
];

fn graphs(table: &'static [Row]) -> impl Iterator<Item = Case> {
    table.iter().map(|&(name, rows, input, build)| {
        let (mut net, input) = Net::new(2, input);
        let output = build(&mut net, input);
        net.case(name, output, Loss::Mse, rows)
    })
}

fn losses() -> impl Iterator<Item = Case> {
    let losses = [Loss::Mse, Loss::L1, Loss::Huber, Loss::CrossEntropy, Loss::Bce, Loss::OutputGradient];
    losses.into_iter().flat_map(|loss| {
        [(67, &[1, 77][..]), (1, &[1, 3, 8])].map(|(rows, shape)| {
            let (net, input) = Net::new(3, shape);
            net.case(&format!("{loss} of {shape:?}"), input, loss, rows)
        })
    })
}

pub fn cases() -> impl Iterator<Item = Case> {
    [PRODUCTS, MOVEMENTS, FOLDS].into_iter().flat_map(graphs).chain(losses())
}

#[test]
fn every_operation_and_loss_has_the_gradient_of_finite_differences() {
    cases().for_each(|case| case.assert_matches_finite_differences());
}

#[test]
fn products_match_f64_on_both_devices() {
    graphs(PRODUCTS).for_each(|case| case.assert_devices_match_f64());
}

#[test]
fn movements_match_f64_on_both_devices() {
    graphs(MOVEMENTS).for_each(|case| case.assert_devices_match_f64());
}

#[test]
fn folds_match_f64_on_both_devices() {
    graphs(FOLDS).for_each(|case| case.assert_devices_match_f64());
}

#[test]
fn folds_shaped_for_a_graphics_card_match_f64() {
    for case in graphs(FOLDS) {
        case.with(|options| options.kernels_for = Some(crate::AdapterClass::Discrete))
            .assert_devices_match_f64();
    }
}

#[test]
fn losses_match_f64_on_both_devices() {
    losses().for_each(|case| case.assert_devices_match_f64());
}
