//! Prints a chain: the code of each kind of stage, and the loop that runs the stages.

use super::access::Buffer;
use super::body::{Body, Needs, type_name};
use super::operand::Multiplicand;
use super::printer::{ModuleText, Printer, assemble};
use super::template::{Values, with_prefix};
use crate::backend::plan::chain::{Chain, Kind, WORDS};
use crate::backend::plan::tiles::Split;
use crate::program::Contraction;

/// Each kind comes with the numbers of its tensors' bindings. The first stage is of the first kind.
pub(in crate::backend::plan) fn chain(
    chain: &Chain,
    kinds: &[(&Kind, Vec<usize>)],
    buffers: &[Buffer],
    specialize: bool,
) -> ModuleText {
    let mut math = false;
    let mut parts = Vec::new();
    for (number, (kind, bindings)) in kinds.iter().enumerate() {
        let mut needs = Needs::default();
        let mut printer = Printer::new(&kind.kernel, &mut needs);
        printer
            .values
            .count("ROWS", chain.rows)
            .text("FIRST", number == 0)
            .text("GATHERS", kind.gathers.is_some());
        match kind.gathers {
            Some(taken) => printer.gradient_stage(taken),
            None => printer.layer_stage(kind, number == 0),
        }
        let mut lines = vec![printer.values.expand(include_str!("../../../../shaders/stage.wgsl"))];
        for (place, (&(t, is_scratch), &binding)) in kind.bound.iter().zip(bindings).enumerate() {
            let operand = &kind.kernel.tensors[t];
            let mut base = format!("bases{}[{}]", place / 4, place % 4);
            if is_scratch {
                let len = operand.size.len * chain.rows;
                base += &format!(" + (workgroup_number - i / {len}u) * {len}u");
            }
            let array = format!("buffer{binding}");
            lines.extend(buffers[binding].accessors(t, &array, &base, operand.stored, &needs));
        }
        math |= needs.math;
        parts.push(with_prefix(&lines.join("\n"), &format!("k{number}_")));
    }
    let mut values = Values::default();
    let blocks = values.expand(include_str!("../../../../shaders/blocks.wgsl"));
    values
        .text("BLOCKS", blocks)
        .count("KINDS", kinds.len())
        .count("STAGES", chain.stages.len())
        .count("WIDTH", chain.width)
        .count("ROWS", chain.rows)
        .text("GATHERS", chain.workgroups.is_some())
        .count("WORKGROUPS", chain.workgroups.unwrap_or(0))
        .text("LOADS_INPUT", kinds[0].0.kernel.head().folds());
    parts.push(values.expand(include_str!("../../../../shaders/chain.wgsl")));
    assemble(buffers, WORDS * chain.stages.len() + 1, math, parts, specialize)
}

impl Printer<'_> {
    fn layer_stage(&mut self, kind: &Kind, is_first: bool) {
        let head = self.head;
        let shape = Contraction::of_rows(head);
        let width = self.kernel.tensors[head.out].size.len;
        let depth = shape.as_ref().map_or(0, |shape| head.dims[shape.k[0]]);
        if let Some(shape) = &shape {
            let weights = Multiplicand { read: &head.reads[shape.b], g: &[], side: &shape.n, k: &shape.k };
            let load = self.block_load(weights, false);
            self.values.text("LOAD_B", load).text("ALONG_K", weights.is_along_k(head));
            if is_first {
                let input = Multiplicand { read: &head.reads[shape.a], side: &shape.m, ..weights };
                let load = self.block_load(input, false);
                self.values.text("LOAD_A", load);
            }
        }
        let split = shape.is_some().then_some(Split { count: 1, chunk: depth });
        self.finish(width.is_multiple_of(4), split, Some(kind.carried.unwrap_or(head.out)));
        self.values
            .text("MULTIPLIES", shape.is_some())
            .text("SIDE_SUMS", false)
            .text("VECTOR_STORE", width.is_multiple_of(4));
        self.values.count("N", width).count("K", depth).count("ROW_STRIDE", width).count("COLUMN_STRIDE", 1);
    }

    /// `taken` is the number of the read that is in workgroup memory.
    fn gradient_stage(&mut self, taken: usize) {
        let kernel = self.kernel;
        let head = self.head;
        let taken_axis = usize::from(head.reads[taken].varies_with(1));
        let other = Multiplicand { read: &head.reads[1 - taken], g: &[], side: &[1 - taken_axis], k: &[2] };
        let load = self.block_load(other, true);
        let [m, n] = [taken_axis, 1 - taken_axis].map(|axis| head.dims[axis]);
        let strides = head.result().at.strides;
        let wide = taken_axis == 0 && n % 4 == 0;
        // A workgroup's first block of rows starts its sums.
        let mut add = |tensor: usize, len: usize, (index, value): (&str, &str), wide: bool| {
            let mut body = Body::new(kernel, self.needs);
            let at = body.name(format!("workgroup_number * {len}u + {index}"));
            let kind = type_name(wide);
            let before = body.load(tensor, &at, wide);
            let sum =
                format!("{value} + select({before}, {kind}(), first == workgroup_number * ROW_QUADS * 4u)");
            let store = body.store(tensor, &at, wide, &sum);
            body.end(store)
        };
        let finish = add(head.out, m * n, ("i", "folded"), wide) + "\nreturn folded;";
        let total = kernel.side_sums.map(|sums| add(sums.out, m, ("row", "total"), false));
        self.values
            .text("LOAD_B", load)
            .text("ALONG_K", other.is_along_k(head))
            .text("MULTIPLIES", true)
            .count("M", m)
            .count("N", n);
        self.values.text("FINISH", finish).text("RESULT_TYPE", type_name(wide)).text("VECTOR_STORE", wide);
        self.values.text("SIDE_SUMS", total.is_some()).text("ADD_TOTAL", total.unwrap_or_default());
        self.values
            .count("ROW_STRIDE", strides[taken_axis] as usize)
            .count("COLUMN_STRIDE", strides[1 - taken_axis] as usize);
    }
}
