//! Rewrites a program into the form that the CPU path runs.

use std::collections::HashMap;

use super::tile::Unit;
use crate::backend::padding;
use crate::backend::pitch::{self, Pitch};
use crate::program::{Contraction, Instr, Location, Program, Read, Tensor, TensorId, View};

/// The tensors and the phases of a program in which:
///
/// - products write whole vectors, and have no guards,
/// - no instruction reads what it overwrites,
/// - a formula that only the next one reads, element for element, is a part of that,
/// - and a kink's choice, which is cheaper to form than to store, comes right before its first use.
pub(super) fn prepare(program: &Program, capacity: usize) -> (Vec<Tensor>, Vec<Vec<Instr>>) {
    let mut program = program.code();
    pitch::pad(
        &mut program,
        capacity,
        Pitch { grain: Unit::here().lanes, slots_have_room: false, limit: usize::MAX },
    );
    let mut tensors = std::mem::take(&mut program.tensors);
    let mut can_wait = vec![false; tensors.len()];
    program.kinks.iter().for_each(|kink| can_wait[kink.choice] = tensors[kink.choice].location.is_none());
    let mut readers = vec![0; tensors.len()];
    program.phases.iter().flatten().flat_map(Instr::tensors_read).for_each(|tensor| readers[tensor] += 1);
    let mut waiting: HashMap<TensorId, &Instr> = HashMap::new();
    let mut phases = Vec::new();
    for phase in &program.phases {
        let mut instrs = Vec::new();
        for instr in phase {
            instrs.extend(instr.tensors_read().filter_map(|tensor| waiting.remove(&tensor).cloned()));
            // What a slot holds may have changed by then.
            let stays = |tensor: TensorId| tensors[tensor].location.is_none();
            if can_wait[instr.out] && !instr.folds() && instr.tensors_read().all(stays) {
                waiting.insert(instr.out, instr);
                continue;
            }
            let mut instr = instr.clone();
            while let Some(last) =
                instrs.last().filter(|last: &&Instr| readers.get(last.out) == Some(&1) && stays(last.out))
                && let Some(both) = inlined(last, &instr)
            {
                instr = both;
                instrs.pop();
            }
            if Contraction::of(&instr).is_some() {
                for read in 0..2 {
                    instrs.extend(padding::write_out(&mut instr, read, |_| true, &mut tensors));
                }
            }
            let in_place = instr.tensors_read().any(|read| overlap(&tensors[read], &tensors[instr.out]));
            let copy = in_place.then(|| {
                let result = std::mem::replace(&mut instr.out, tensors.len());
                tensors.push(tensors[result].helper(tensors[result].size));
                Instr::copy(result, tensors[result].size, instr.out)
            });
            instrs.extend([instr].into_iter().chain(copy));
        }
        // A later phase may run many times, so it gets its choices from memory.
        let mut rest = Vec::from_iter(waiting.drain().map(|(_, instr)| instr.clone()));
        rest.sort_by_key(|instr| instr.out);
        phases.push([instrs, rest].concat());
    }
    (tensors, phases)
}

/// `outer` with `inner` in place of its result, if one of their loops serves both.
fn inlined(inner: &Instr, outer: &Instr) -> Option<Instr> {
    let number = outer.reads.iter().position(|read| read.tensor == Some(inner.out))?;
    let size = |instr: &Instr| instr.extent(0..instr.dims.len());
    let is_plain = outer.reads[number].is_in_order(&outer.dims) && !outer.looks_up(&outer.reads[number]);
    let is_short = inner.formula.steps.len() + outer.formula.steps.len() <= 32;
    if inner.folds() || outer.folds() || size(inner) != size(outer) || !is_plain || !is_short {
        return None;
    }
    let dims = if inner.dims.len() > outer.dims.len() { &inner.dims } else { &outer.dims };
    let on_that_loop = |instr: &Instr, read: &Read| match instr.dims.len() {
        _ if instr.dims == *dims => Some(read.clone()),
        1 => Some(View { dims: instr.dims.clone(), read: read.clone() }.reshaped(dims)?.read),
        _ => None,
    };
    let reads = [outer, inner]
        .into_iter()
        .flat_map(|instr| instr.reads.iter().map(move |read| on_that_loop(instr, read)));
    let reads: Vec<Read> = reads.collect::<Option<_>>()?;
    let (formula, used) =
        outer.formula.with_inner(outer.reads.len(), number, &inner.formula, inner.reads.len());
    let reads = used.into_iter().map(|number| reads[number].clone()).collect();
    Some(Instr::map(outer.out, dims.clone(), size(outer).batched, formula, reads))
}

/// Whether two tensors are stored in the same place.
pub(super) fn overlap(a: &Tensor, b: &Tensor) -> bool {
    let before = |tensor: &Tensor, at: Location, other: Location| {
        !tensor.size.batched && at.offset + tensor.size.len <= other.offset
    };
    a.location.zip(b.location).is_some_and(|(x, y)| x.slot == y.slot && !before(a, x, y) && !before(b, y, x))
}
