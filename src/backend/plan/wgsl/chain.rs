//! Prints a chain: the code of each kind of stage, and the loop that runs the stages.

use super::access::Storage;
use super::body::Needs;
use super::template::Values;
use super::{Printer, assemble, offset};
use crate::backend::plan::chain::Kind;
use crate::backend::plan::method::Split;
use crate::program::Contraction;

/// The first stage is of the first kind. `writable` has an entry for each buffer.
pub(in crate::backend::plan) fn chain(kinds: &[Kind], stages: usize, writable: &[bool]) -> String {
    let declare =
        |(number, &writable)| Storage::Scalars.binding(number, &format!("buffer{number}"), writable);
    let mut bindings: Vec<String> = writable.iter().enumerate().map(declare).collect();
    let (mut needs, mut parts) = (Needs::default(), Vec::new());
    for (number, Kind { kernel, carried, bound }) in kinds.iter().enumerate() {
        let head = kernel.head();
        let (shape, width) = (Contraction::of_rows(head), kernel.tensors[head.out].size.len);
        let depth = shape.as_ref().map_or(0, |shape| head.dims[shape.k[0]]);
        let mut printer = Printer::new(kernel, &mut needs);
        if let Some(shape) = &shape {
            let (weights, along_k) =
                printer.block_load(&head.reads[shape.b], [&[], &shape.n, &shape.k], false);
            printer.values.text("LOAD_B", weights).text("ALONG_K", along_k);
            if number == 0 {
                let (input, _) = printer.block_load(&head.reads[shape.a], [&[], &shape.m, &shape.k], false);
                printer.values.text("LOAD_A", input);
            }
        }
        let split = shape.is_some().then_some(Split { count: 1, chunk: depth });
        printer.finish(width % 4 == 0, split, Some(carried.unwrap_or(head.out)));
        printer.values.text("KIND", number).text("FIRST", number == 0).text("MULTIPLIES", shape.is_some());
        printer.values.count("N", width).count("K", depth).text("VECTOR_STORE", width % 4 == 0);
        parts.push(printer.values.expand(include_str!("../../../../shaders/stage.wgsl")));
        for (place, &(t, buffer)) in bound.iter().enumerate() {
            let (array, base) = (format!("buffer{buffer}"), offset("stage", place));
            bindings.extend(Storage::Scalars.accessors(
                t + needs.shift,
                &array,
                &base,
                kernel.tensors[t].stored,
                &needs,
            ));
        }
        needs.shift += kernel.tensors.len();
    }
    let mut values = Values::default();
    values
        .count("KINDS", kinds.len())
        .count("STAGES", stages)
        .text("LOADS_INPUT", kinds[0].kernel.head().folds());
    parts.push(values.expand(include_str!("../../../../shaders/chain.wgsl")));
    assemble(&bindings, &[], [stages, 1], &needs, parts.join("\n"))
}
