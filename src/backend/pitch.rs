//! Pads the lines of a product's result to whole vectors, so that an awkward width loads and stores as fast as any.
//!
//! The product and the element-wise loops after it then run over the padded width. What they leave in the padding
//! has no meaning, and nothing else reads it.

use std::collections::HashMap;

use crate::program::formula::{Primitive, Step};
use crate::program::{Contraction, Instr, Linear, Program, Read, TensorId};

/// Fewer lines than this are too little work to matter.
const FEWEST_LINES: usize = 32;

/// What a device asks of the padding.
#[derive(Clone, Copy)]
pub(super) struct Pitch {
    /// The elements of a vector. A line of under three quarters of one is left as it is.
    pub grain: usize,
    /// Whether a tensor in a slot can be read up to the end of its last vector.
    pub slots_have_room: bool,
    /// The most elements of a tensor.
    pub limit: usize,
}

pub(super) fn pad(program: &mut Program, capacity: usize, Pitch { grain, slots_have_room, limit }: Pitch) {
    let mut readers = vec![Vec::new(); program.tensors.len()];
    let all = program
        .phases
        .iter()
        .enumerate()
        .flat_map(|(phase, phase_instrs)| (0..phase_instrs.len()).map(move |at| (phase, at)));
    let all = Vec::from_iter(all);
    for &(phase, at) in &all {
        program.phases[phase][at].tensors_read().for_each(|tensor| readers[tensor].push((phase, at)));
    }
    // For each padded tensor, the width of its lines.
    let mut widths: HashMap<TensorId, usize> = HashMap::new();
    for (phase, at) in all {
        let instr = &program.phases[phase][at];
        let Some(width) = awkward_width(instr, &widths, capacity, grain) else { continue };
        let out = instr.out;
        let mut size = program.tensors[instr.out].size;
        size.len = size.len / width * width.next_multiple_of(grain);
        if program.tensors[out].location.is_some() || size.for_rows(capacity) > limit {
            continue;
        }
        readers[out].dedup();
        let readdressed = readers[out]
            .iter()
            .map(|&(phase, at)| readdressed(&program.phases[phase][at], out, width, grain));
        let Some(changed) = readdressed.collect::<Option<Vec<_>>>() else { continue };
        let has_room = |tensor: TensorId| {
            widths.contains_key(&tensor) || slots_have_room && program.tensors[tensor].location.is_some()
        };
        program.phases[phase][at] = widened(instr.clone(), width, grain, has_room);
        readers[out].iter().zip(changed).for_each(|(&(phase, at), instr)| program.phases[phase][at] = instr);
        program.tensors[out].size = size;
        widths.insert(out, width);
    }
}

/// The length of the result's last axis, for a product, or for a loop along the lines of a padded tensor.
fn awkward_width(
    instr: &Instr,
    widths: &HashMap<TensorId, usize>,
    capacity: usize,
    grain: usize,
) -> Option<usize> {
    let last = instr.kept.checked_sub(1).filter(|&last| instr.rows_axis != Some(last))?;
    let width =
        Some(instr.dims[last]).filter(|&width| 4 * width >= 3 * grain && !width.is_multiple_of(grain))?;
    let follows = |read: &Read| {
        read.at.strides[last] == 1 && read.tensor.is_some_and(|tensor| widths.get(&tensor) == Some(&width))
    };
    let looks_up =
        instr.formula.steps.iter().any(|step| matches!(step, Step::Apply(Primitive::Lookup(_), _)));
    let gains = match Contraction::of(instr) {
        Some(shape) => shape.n.contains(&last) && instr.extent(shape.m).for_rows(capacity) >= FEWEST_LINES,
        None => !instr.folds() && !looks_up && instr.reads.iter().any(follows),
    };
    gains.then_some(width)
}

fn widened(mut instr: Instr, width: usize, grain: usize, has_room: impl Fn(TensorId) -> bool) -> Instr {
    let last = instr.kept - 1;
    let column =
        Linear { offset: 0, strides: (0..instr.dims.len()).map(|axis| isize::from(axis == last)).collect() };
    instr.dims[last] = width.next_multiple_of(grain);
    for read in instr.reads.iter_mut().filter(|read| read.at.strides[last] != 0) {
        let others =
            read.at.strides.iter().enumerate().filter(|&(axis, _)| axis != last).map(|(_, stride)| stride);
        let in_vectors = read.at.strides[last] == 1
            && others.chain([&read.at.offset]).all(|step| step % grain as isize == 0);
        if read.tensor.is_some_and(|tensor| !(in_vectors && has_room(tensor))) {
            read.guards.push((column.clone(), width));
        }
    }
    instr
}

/// `instr` for when the lines of `tensor` are padded. `None` if it cannot tell lines from columns.
fn readdressed(instr: &Instr, tensor: TensorId, width: usize, grain: usize) -> Option<Instr> {
    let mut instr = instr.clone();
    let [old, new] = [width, width.next_multiple_of(grain)].map(|len| len as isize);
    for number in 0..instr.reads.len() {
        let read = &instr.reads[number];
        if read.tensor != Some(tensor) {
            continue;
        }
        if !read.guards.is_empty() || instr.looks_up(read) {
            return None;
        }
        let spans_lines = |&axis: &usize| instr.dims[axis] > width || instr.rows_axis == Some(axis);
        if let Some(axis) = (0..instr.dims.len()).filter(spans_lines).find(|&axis| read.at.strides[axis] == 1)
        {
            instr.split_axis(axis, width)?;
        }
        let at = &mut instr.reads[number].at;
        let within = at.strides.iter().map(|&stride| if stride % old == 0 { 0 } else { stride });
        let column = Linear { offset: at.offset % old, strides: within.collect() };
        let (low, high) = column.bounds(&instr.dims);
        if low < 0 || high >= old || instr.rows_axis.is_some_and(|axis| column.strides[axis] != 0) {
            return None;
        }
        at.offset = at.offset / old * new + column.offset;
        at.strides
            .iter_mut()
            .filter(|stride| **stride % old == 0)
            .for_each(|stride| *stride = *stride / old * new);
    }
    Some(instr)
}

impl Instr {
    /// Makes two axes of one, of which the inner has this length.
    fn split_axis(&mut self, axis: usize, inner: usize) -> Option<()> {
        let can_split = self.dims[axis].is_multiple_of(inner) && self.attending().is_none();
        self.dims[axis] = can_split.then_some(self.dims[axis] / inner)?;
        self.dims.insert(axis + 1, inner);
        self.kept += usize::from(axis < self.kept);
        self.rows_axis = self.rows_axis.map(|rows| rows + usize::from(rows > axis));
        for linear in self.reads.iter_mut().flat_map(Read::linears_mut) {
            linear.strides.insert(axis, linear.strides[axis] * inner as isize);
        }
        Some(())
    }
}
