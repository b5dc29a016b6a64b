//! Joins the folds along a line, and the loops around them, into one kernel: a norm, a softmax, or the gradient
//! of either. The folds' results stay in registers, and what lies between them is computed where it is read.

use std::collections::HashSet;

use super::fuse::Room;
use super::kernel::Draft;
use super::method::choose_fold;
use super::target::Target;
use crate::program::formula::Formula;
use crate::program::lines::Cut;
use crate::program::{Contraction, Fold, Instr, Linear, Read, Size, TensorId};

/// Each pass computes again what leads up to it, so a kernel has only a few.
const MOST_PASSES: usize = 4;
const MOST_INSTRS: usize = 24;
const MOST_CHUNKS: usize = 8;

/// `readers` counts the reads of each tensor from memory, and is kept up to date.
pub(super) fn join(drafts: Vec<Draft>, room: Room, readers: &mut [usize], target: &Target) -> Vec<Draft> {
    let mut joined = Vec::new();
    let mut open = None::<Draft>;
    for draft in drafts {
        if let Some(known) = &mut open {
            if let Some(both) = together(known, &draft, room, readers) {
                known.loads().chain(draft.loads()).for_each(|tensor| readers[tensor] -= 1);
                both.loads().for_each(|tensor| readers[tensor] += 1);
                *known = both;
                continue;
            }
            // A parameter's gradient that lies in between can go first.
            let is_free = draft.loads().all(|tensor| !known.stored.contains(&tensor));
            if is_free
                && known.stored.iter().all(|&out| room.tensors[out].size.batched)
                && !room.tensors[draft.instrs[0].out].size.batched
            {
                joined.push(draft);
                continue;
            }
        }
        joined.extend(open.take());
        match can_take_lines(&draft.instrs[0], target) {
            true => open = Some(draft),
            false => joined.push(draft),
        }
    }
    joined.extend(open);
    joined
}

/// One kernel for `join`, which adds the few chunks of a split sum, and for `next`, which folds the lines of that.
pub(super) fn after_chunks(join: &Draft, next: &Draft, room: Room, target: &Target) -> Option<Draft> {
    let sum = &join.instrs[0];
    let (results, chunks) = sides(sum);
    if sum.fold != Fold::Sum || chunks.len > MOST_CHUNKS {
        return None;
    }
    let Read { tensor, at, .. } = &sum.reads[0];
    let chunk = |number: usize| {
        let at = Linear { offset: number as isize * at.strides[1], strides: vec![1] };
        Read { tensor: *tensor, at, guards: Vec::new() }
    };
    let (formula, _) = Formula::record(chunks.len, |v| v[1..].iter().fold(v[0], |sum, &term| sum + term));
    let added = Instr::map(
        sum.out,
        vec![results.len],
        results.batched,
        formula,
        (0..chunks.len).map(chunk).collect(),
    );
    led_by(&Draft { instrs: [&[added], &join.instrs[1..]].concat(), ..join.clone() }, next, room, target)
}

/// One kernel for the plain loop `first`, and for `next`, which folds the lines of its results.
pub(super) fn led_by(first: &Draft, next: &Draft, room: Room, target: &Target) -> Option<Draft> {
    let head = &next.instrs[0];
    let (lines, width) = sides(head);
    let whole = Size { len: lines.len.checked_mul(width.len)?, ..lines };
    let is_next_step = can_take_lines(head, target)
        && first.stored.iter().all(|&out| room.tensors[out].size == whole)
        && next.loads().any(|tensor| first.stored.contains(&tensor));
    let both = Draft {
        instrs: [&next.instrs[..], &first.instrs].concat(),
        stored: [&next.stored[..], &first.stored].concat(),
        passes: if next.passes.is_empty() { vec![head.out] } else { next.passes.clone() },
        ..Draft::default()
    };
    (is_next_step && !first.puts() && is_sound(&both, room)).then_some(both)
}

/// Whether a workgroup takes each of its lines whole.
fn can_take_lines(head: &Instr, target: &Target) -> bool {
    let method = is_plain_fold(head).then(|| choose_fold(head, target, 1));
    method.is_some_and(|method| method.along_fold && method.split.count == 1 && !sides(head).1.batched)
}

fn is_plain_fold(head: &Instr) -> bool {
    head.folds()
        && !matches!(head.fold, Fold::Scatter { .. } | Fold::Attention(_))
        && Contraction::of(head).or_else(|| Contraction::of_rows(head)).is_none()
}

/// The results, and the terms of each.
fn sides(head: &Instr) -> (Size, Size) {
    (head.extent(head.side(Cut::Results)), head.extent(head.side(Cut::Terms)))
}

fn together(known: &Draft, next: &Draft, room: Room, readers: &[usize]) -> Option<Draft> {
    let tensors = room.tensors;
    let head = &next.instrs[0];
    let (lines, width) = sides(&known.instrs[0]);
    let shape_fits = match head.folds() {
        true => is_plain_fold(head) && sides(head) == (lines, width),
        false => [lines, Size { len: lines.len.checked_mul(width.len)?, ..lines }].contains(&sides(head).0),
    };
    let instrs = [&known.instrs[..], &next.instrs].concat();
    let made = HashSet::<TensorId>::from_iter(instrs.iter().map(|instr| instr.out));
    let keeps_to_its_line = |instr: &Instr| {
        let mut inner_reads =
            instr.reads.iter().filter_map(|read| Some((read, read.tensor.filter(|t| made.contains(t))?)));
        inner_reads.all(|(read, tensor)| {
            let common = instr.lines(Cut::Results, read, tensors[tensor].size);
            common
                .is_some_and(|common| common.batched == lines.batched && common.len.is_multiple_of(lines.len))
        })
    };
    if next.puts() || !(shape_fits && next.instrs.iter().all(keeps_to_its_line)) {
        return None;
    }
    let is_needed = |&out: &TensorId| {
        tensors[out].location.is_some() || readers[out] > next.loads().filter(|&read| read == out).count()
    };
    let mut passes = if known.passes.is_empty() { vec![known.instrs[0].out] } else { known.passes.clone() };
    passes.extend(head.folds().then_some(head.out));
    let stored = known.stored.iter().copied().filter(is_needed).chain(next.stored.iter().copied()).collect();
    let both = Draft { instrs, stored, passes, ..Draft::default() };
    is_sound(&both, room).then_some(both)
}

fn is_sound(draft: &Draft, room: Room) -> bool {
    // An element may be read again after another has been stored, so nothing is replaced in place.
    let slot = |tensor: TensorId| Some(room.tensors[tensor].location?.slot);
    let in_place =
        draft.loads().filter_map(slot).any(|read| draft.stored.iter().any(|&out| slot(out) == Some(read)));
    let is_small = draft.passes.len() <= MOST_PASSES && draft.instrs.len() <= MOST_INSTRS;
    let fits = room.allows(draft.loads().chain(draft.stored.iter().copied()), 0);
    is_small && fits && !in_place
}
