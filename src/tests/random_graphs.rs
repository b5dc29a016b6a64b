//! Seeded random graphs, on which every way to the gradients must agree.

use super::case::{Case, DOUBLE, SINGLE};
use super::net::Net;
use super::{CLASSES, SCHEDULES, gpu};
use crate::graph::attention::{Adjustment, Attention};
use crate::graph::function::Function;
use crate::graph::{NodeId, Op};
use crate::{Array, Device, Loss};

/// How many graphs the CPU path gets, which compiles no kernels.
const GRAPHS: u64 = 200;

/// An index below `len` for each place of a row, from one of the input's features.
fn indices(net: &mut Net, len: usize) -> NodeId {
    let feature = net.random.usize(..8);
    let feature = net.slice(net.graph.inputs[0].node, 2, feature, 1, 1);
    let size = net.apply("Abs", &[feature]);
    let len_as_factor = net.op(Op::Constant(Array::from_fn([], |_| len as f32 - 0.01)), &[]);
    let scaled = net.apply("Mul", &[size, len_as_factor]);
    net.apply("Floor", &[scaled])
}

/// Adds an operation on `x`, and perhaps on one of the `earlier` values.
fn grow(net: &mut Net, x: NodeId, earlier: &[NodeId]) -> NodeId {
    let width = net.width(x);
    let name = format!("fc{}", net.graph.nodes.len());
    let alike: Vec<NodeId> = earlier.iter().copied().filter(|&other| net.width(other) == width).collect();
    let other = net.random.choice(alike).unwrap();
    match net.random.u8(..22) {
        0 => {
            let outputs = net.random.choice([5, 7, 8, 12]).unwrap();
            net.linear(&name, x, outputs)
        }
        1 | 2 => {
            let branch = net.linear(&name, x, width);
            let branch = net.apply("Tanh", &[branch]);
            net.apply("Add", &[other, branch])
        }
        3 => {
            // A weight that is shared, also in transposed form.
            let shape = [width, width];
            let known = net.graph.nodes.iter().position(|node| !node.batched && node.shape == shape);
            let weight = known.unwrap_or_else(|| net.weight(&shape));
            let once = net.op(Op::MatMul, &[x, weight]);
            let transposed = net.op(Op::Transpose(vec![1, 0]), &[weight]);
            let once = net.apply("Sigmoid", &[once]);
            net.op(Op::MatMul, &[once, transposed])
        }
        4 | 5 => {
            let function = net.random.choice(["Relu", "Gelu", "Elu", "Abs", "Sin", "Softplus"]).unwrap();
            let z = net.linear(&name, x, width);
            net.apply(function, &[z])
        }
        6 => {
            let function = net.random.choice(["Add", "Mul", "Max"]).unwrap();
            net.apply(function, &[x, other])
        }
        7 => {
            let gate = net.linear(&name, other, width);
            let gate = net.op(Op::Softmax(2), &[gate]);
            net.apply("Mul", &[x, gate])
        }
        8 => {
            let other = net.random.choice(earlier).unwrap();
            net.op(Op::Concat(2), &[x, *other])
        }
        9 if width >= 10 => net.slice(x, 2, width - 1, -2, width / 2),
        9 => net.slice(x, 2, width - 1, -1, width),
        10 => {
            let scale = net.weight(&[width]);
            let shift = net.weight(&[width]);
            let normal = net.op(Op::Normalize { first_axis: 2, epsilon: 1e-2 }, &[x]);
            let scaled = net.apply("Mul", &[normal, scale]);
            net.apply("Add", &[scaled, shift])
        }
        11 => {
            let mixer = net.weight(&[net.shape(x)[1]; 2]);
            net.op(Op::MatMul, &[mixer, x])
        }
        12 | 13 => {
            // A gain computed from a parameter, which broadcasts along some axes or all.
            let shape = [net.shape(x)[1], width].map(|len| if net.random.bool() { len } else { 1 });
            let weight = net.weight(&shape);
            let axes = (0..2).filter(|_| net.random.bool()).collect();
            let sum = net.op(Op::Sum(axes), &[weight]);
            let gain = net.apply("Softplus", &[sum]);
            let scaled = net.apply("Mul", &[x, gain]);
            net.apply("Add", &[scaled, weight])
        }
        14 => {
            // An embedding, which all rows and places share.
            let table = net.weight(&[1, 5, width]);
            let indices = indices(net, 5);
            let found = net.op(Op::Gather(1), &[table, indices]);
            net.apply("Add", &[x, found])
        }
        15 => {
            let places = indices(net, net.shape(x)[1]);
            let picked = net.op(Op::Gather(1), &[other, places]);
            let picked = net.apply("Sin", &[picked]);
            net.apply("Add", &[x, picked])
        }
        16 => {
            let len = net.shape(x)[1];
            let places = indices(net, len);
            let sums = net.op(Op::Scatter { axis: 1, len, max: false }, &[other, places]);
            let sums = net.apply("Tanh", &[sums]);
            net.apply("Add", &[x, sums])
        }
        17 => {
            let z = net.linear(&name, x, width);
            let axis = net.random.usize(1..3);
            let peak = net.op(Op::Max(vec![axis]), &[z]);
            let shifted = net.apply("Add", &[x, peak]);
            net.apply("Sin", &[shifted])
        }
        18 | 19 => {
            let queries = net.linear(&name, x, width);
            let keys = net.op(Op::Transpose(vec![0, 2, 1]), &[other]);
            let scale = net.op(Op::Constant(Array::from_fn([], |_| 0.1)), &[]);
            let bias = net.weight(&[net.shape(x)[1]; 2]);
            let adjustment =
                |name| Adjustment { function: Function::named(name).unwrap(), settings: [0.0; 2], scores: 0 };
            let attention = Attention {
                adjustments: ["Mul", "Add"].map(adjustment).into(),
                dropout: None,
                band: crate::program::attending::Band(0, 0),
                block: net.random.usize(1..4),
            };
            let mixed = net.op(Op::Attention(attention), &[queries, keys, x, scale, bias]);
            net.apply("Add", &[x, mixed])
        }
        20 => {
            let function = net.random.choice(["Atan", "Softsign", "Swish", "Asinh", "Celu"]).unwrap();
            net.apply(function, &[x])
        }
        _ => {
            let sum = net.op(Op::Sum(vec![1]), &[other]);
            let sum = net.apply("Sin", &[sum]);
            net.apply("Sub", &[x, sum])
        }
    }
}

pub fn graph(seed: u64) -> Case {
    let (mut net, input) = Net::new(seed, &[1, 2 + seed as usize % 2, 8]);
    let mut values = vec![input, net.linear("first", input, 8)];
    for _ in 0..7 {
        values.push(grow(&mut net, values[values.len() - 1], &values));
    }
    let output = net.linear("last", values[values.len() - 1], 3);
    let loss = net.random.choice([Loss::Mse, Loss::Huber, Loss::Bce]).unwrap();
    let rows = net.random.choice([1, 3, 4, 19]).unwrap();
    net.case(&format!("random graph {seed}"), output, loss, rows)
}

/// Asks for some of the parameters, and perhaps the input.
fn subset(case: &Case, seed: u64) -> Case {
    let mut random = fastrand::Rng::with_seed(seed);
    let names = case.graph.parameters.iter().map(|parameter| parameter.name.clone());
    let names = random.choose_multiple(names, 3);
    case.with(|options| (options.parameters, options.input_gradient) = (names, random.bool()))
}

#[test]
fn random_graphs_have_the_gradient_of_finite_differences() {
    (0..GRAPHS).for_each(|seed| graph(seed).assert_matches_finite_differences());
}

#[test]
fn both_schedules_agree_in_f64_and_on_the_cpu_path() {
    for case in (0..GRAPHS).map(graph) {
        let exact = case.exact();
        for schedule in SCHEDULES {
            let what = format!("{} by {schedule}", case.name);
            let case = case.with(|options| options.schedule = Some(schedule));
            case.exact().assert_close(&exact, DOUBLE, &what);
            case.on(&Device::cpu()).assert_close(&exact, SINGLE, &what);
        }
    }
}

#[test]
fn a_gradient_does_not_depend_on_which_others_are_wanted() {
    for seed in 0..GRAPHS {
        let ways = SCHEDULES.map(|schedule| (Some(schedule), None));
        for way in ways.into_iter().chain([1, 2, 3].map(|terms| (None, Some(terms)))) {
            let case = graph(seed).with(|options| (options.schedule, options.terms) = way);
            let some = subset(&case, seed);
            let mut all = case.exact();
            let Case { options, .. } = &some;
            all.0.retain(|(name, _)| {
                name == "loss"
                    || options.parameters.contains(name)
                    || name == "input" && options.input_gradient
            });
            some.exact().assert_close(&all, DOUBLE, &format!("{} with {way:?}", case.name));
        }
    }
}

#[test]
fn more_terms_than_the_weight_depth_give_the_full_gradient() {
    for case in (0..GRAPHS).map(graph) {
        let depth = case.program().0.b.depth;
        let [all, all_but_one] = [depth + 1, depth].map(|terms| case.with(|o| o.terms = Some(terms)).exact());
        all.assert_close(&case.exact(), DOUBLE, &case.name);
        // Only the input lies beyond the last layer.
        assert_ne!(all_but_one.get("input"), all.get("input"), "{}", case.name);
        assert_eq!(all_but_one.get("first.weight"), all.get("first.weight"), "{}", case.name);
    }
}

fn assert_gpu_matches_f64(case: &Case) {
    case.on(gpu()).assert_close(&case.exact(), SINGLE, &format!("{} with {:?}", case.name, case.options));
}

/// Each pairing of a schedule with a class gets a graph of its own.
fn assert_every_class_and_schedule_match_f64(fusion: bool) {
    let pairings = CLASSES.into_iter().flat_map(|class| SCHEDULES.map(|schedule| (class, schedule)));
    for (seed, (class, schedule)) in (0..).zip(pairings) {
        assert_gpu_matches_f64(&graph(seed).with(|options| {
            options.kernels_for = Some(class);
            options.schedule = Some(schedule);
            options.fusion = fusion;
        }));
    }
}

#[test]
fn fused_plans_match_f64_for_every_class_and_schedule() {
    assert_every_class_and_schedule_match_f64(true);
}

#[test]
fn unfused_plans_match_f64_for_every_class_and_schedule() {
    assert_every_class_and_schedule_match_f64(false);
}

#[test]
fn plans_for_some_terms_or_some_parameters_match_f64() {
    assert_gpu_matches_f64(&graph(6).with(|options| options.terms = Some(2)));
    assert_gpu_matches_f64(&subset(&graph(7), 7));
    assert_gpu_matches_f64(&subset(&graph(8), 8).with(|options| options.terms = Some(3)));
}
