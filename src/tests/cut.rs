//! A weight that is too large for one binding is cut, and gives the same gradients.

use super::case::{Case, DOUBLE, SINGLE};
use super::net::Net;
use super::target;
use crate::backend::plan::Target;
use crate::graph::Op;
use crate::{AdapterClass, Array, Loss};

const WORDS: usize = 203;
const LIMIT: usize = 1024;

/// A table that is looked up, and then multiplied from both sides.
fn tied() -> Case {
    let (mut net, ids) = Net::new(0, &[1, 2, 1]);
    let table = net.weight(&[WORDS, 8]);
    let stacked = net.op(Op::Reshape(vec![1, WORDS, 8]), &[table]);
    let transposed = net.op(Op::Transpose(vec![1, 0]), &[table]);
    let found = net.op(Op::Gather(1), &[stacked, ids]);
    let bias = net.weight(&[WORDS]);
    let logits = net.op(Op::MatMul, &[found, transposed, bias]);
    let shares = net.op(Op::Softmax(2), &[logits]);
    let output = net.op(Op::MatMul, &[shares, table]);
    let case = net.case("a tied table", output, Loss::Mse, 2).with(|options| options.input_gradient = false);
    Case { input: Array::new([2, 2, 1], [0.0, 64.0, 202.0, 63.0]).unwrap(), ..case }
}

#[test]
fn a_cut_table_fits_the_bindings_and_keeps_its_gradients_and_terms() {
    for terms in [None, Some(1), Some(2)] {
        let whole = tied().with(|options| options.terms = terms);
        let cut = Case { graph: whole.graph.cut_to(LIMIT).unwrap(), ..whole.clone() };
        assert_eq!(cut.graph.parts.len(), 4);
        cut.exact().assert_close(&whole.exact(), DOUBLE, "the cut table");
        if terms.is_none() {
            let plan = cut.plan(Target { binding_limit: LIMIT, ..target(AdapterClass::Software) });
            cut.run(&mut cut.solver_playing(plan)).assert_close(
                &whole.exact(),
                SINGLE,
                "the cut table on the GPU",
            );
        }
    }
}
