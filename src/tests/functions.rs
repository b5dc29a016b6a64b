//! The gradients of every row of the table of element-wise functions. A new row needs nothing here.

use super::case::Case;
use super::net::Net;
use crate::graph::Op;
use crate::graph::function::Function;
use crate::graph::functions::FUNCTIONS;
use crate::{Array, Loss};

#[derive(Clone, Copy, Debug)]
enum Operand {
    /// A part of the input.
    Batched(&'static [usize]),
    Parameter(&'static [usize]),
}
use Operand::{Batched, Parameter};

/// The rows, and the operands, of which a function takes as many as it needs.
const LAYOUTS: [(usize, [Operand; 3]); 4] = [
    (3, [Batched(&[1, 77]), Parameter(&[77]), Batched(&[1, 1])]),
    (67, [Batched(&[3, 8]), Batched(&[3, 8]), Parameter(&[8])]),
    (1, [Parameter(&[3, 1]), Batched(&[1, 127]), Parameter(&[1])]),
    (4, [Batched(&[3, 1]), Parameter(&[3, 68]), Batched(&[1, 68])]),
];

/// Each operand has a lattice of its own, so that none is near zero or near another.
fn draw(random: &mut fastrand::Rng, operand: usize, Domain { signed, scale, shift }: Domain) -> f32 {
    let size = (random.u8(4..32) as f32 + 0.2537 * operand as f32 + 0.1) / 16.0;
    shift + scale * if signed && random.bool() { -size } else { size }
}

#[derive(Clone, Copy)]
struct Domain {
    signed: bool,
    scale: f32,
    shift: f32,
}

/// Both signs up to 2, then positive numbers, those within ±1, and those above 1.
const DOMAINS: [Domain; 4] = [
    Domain { signed: true, scale: 1.0, shift: 0.0 },
    Domain { signed: false, scale: 1.0, shift: 0.0 },
    Domain { signed: true, scale: 0.45, shift: 0.0 },
    Domain { signed: false, scale: 1.0, shift: 1.0 },
];

fn case(function: &'static Function, rows: usize, operands: &[Operand], domain: Domain) -> Case {
    // The number of the operand that each element of an input row belongs to.
    let owners = operands.iter().enumerate().flat_map(|(number, operand)| match operand {
        Batched(shape) => vec![number; shape.iter().product()],
        Parameter(_) => Vec::new(),
    });
    let owners: Vec<usize> = owners.collect();
    let (mut net, input) = Net::new(rows as u64, &[1, owners.len()]);
    let mut nodes = Vec::new();
    for (number, operand) in operands.iter().enumerate() {
        let mut node = match *operand {
            Batched(shape) => {
                let start = owners.iter().position(|&owner| owner == number).unwrap();
                let part = net.slice(input, 1, start, 1, shape.iter().product());
                net.op(Op::Reshape(shape.to_vec()), &[part])
            }
            Parameter(shape) => {
                let values = Array::from_fn(shape, |_| draw(&mut net.random, number, domain));
                net.parameter(&format!("operand {number}"), values)
            }
        };
        // An operand with neither a derivative nor a kink is a truth value.
        if function.pulls[number].is_none() && function.kink.is_none() {
            let zero = net.op(Op::Constant(Array::from_fn([1], |_| 0.0)), &[]);
            node = net.apply("Greater", &[node, zero]);
        }
        nodes.push(node);
    }
    // Not the defaults, which a rule could have built in.
    let output = net.op(Op::Elementwise(function, [0.3, 0.7]), &nodes);
    let input =
        Array::from_fn([rows, owners.len()], |at| draw(&mut net.random, owners[at % owners.len()], domain));
    Case { input, ..net.case(&format!("{} of {operands:?}", function.name), output, Loss::Mse, rows) }
}

/// Operands come from the first domain in which the function is finite.
pub fn cases() -> impl Iterator<Item = Case> {
    FUNCTIONS.iter().flat_map(|function| {
        let layouts = &LAYOUTS[..if function.arity() == 1 { 2 } else { LAYOUTS.len() }];
        layouts.iter().map(move |(rows, operands)| {
            let mut cases = DOMAINS
                .into_iter()
                .map(|domain| case(function, *rows, &operands[..function.arity()], domain));
            cases.find(|case| case.exact().get("loss")[0].is_finite()).expect(function.name)
        })
    })
}

#[test]
fn every_function_has_the_gradient_of_finite_differences() {
    cases().for_each(|case| case.assert_matches_finite_differences());
}

#[test]
fn every_function_matches_f64_on_both_devices() {
    cases().for_each(|case| case.assert_devices_match_f64());
}
