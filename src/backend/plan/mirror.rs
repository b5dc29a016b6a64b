//! The *mirror*: a texture into which a dispatch's operands are copied just before it runs.
//!
//! Lavapipe loads from a buffer one value of one lane at a time, and from a texture a quad of all lanes at once.
//! That is worth many times the copy.

use std::ops::Range;

use super::kernel::Kernel;
use super::target::Target;
use crate::program::{Contraction, Instr, Location, Size, TensorId};

/// The elements in a line of the mirror. Each tensor starts a line.
pub(crate) const MIRROR_WIDTH: usize = 1 << 12;
/// After the two uniforms and the buffers.
pub(crate) const MIRROR_BINDING: usize = 2 + super::fuse::BINDINGS;

/// The loads that repay the command to copy, and the copied elements that one load repays.
const FEWEST_LOADS: f64 = 2048.0;
const ELEMENTS_A_LOAD: f64 = 8.0;

/// A tensor in the mirror.
#[derive(Clone)]
pub(crate) struct Mirrored {
    pub from: Location,
    /// In words.
    size: Size,
    pub first_line: usize,
}

impl Mirrored {
    /// The whole quads of its buffer that it lies in.
    pub fn range(&self, rows: usize) -> Range<usize> {
        self.from.offset / 4 * 4..(self.from.offset + self.size.for_rows(rows)).next_multiple_of(4)
    }

    pub fn end_line(&self, rows: usize) -> usize {
        self.first_line + self.range(rows).len().div_ceil(MIRROR_WIDTH)
    }
}

/// Adds a tensor to those of a dispatch if it is new, and returns the number of its first element in the mirror.
pub(super) fn place(all: &mut Vec<Mirrored>, from: Location, size: Size, capacity: usize) -> usize {
    let known = all.iter().find(|known| (known.from, known.size) == (from, size));
    let first_line = known.map(|known| known.first_line).unwrap_or_else(|| {
        let first_line = all.last().map_or(0, |last| last.end_line(capacity));
        all.push(Mirrored { from, size, first_line });
        first_line
    });
    first_line * MIRROR_WIDTH + from.offset % 4
}

/// The tensors that a kernel reads through the mirror, when it serves so many layers.
pub(super) fn chosen(kernel: &Kernel, layers: usize, target: &Target) -> Vec<TensorId> {
    if !target.mirrors() {
        return Vec::new();
    }
    let mut room = target.mirror_lines;
    let pays_and_fits = |&tensor: &TensorId| {
        let operand = &kernel.tensors[tensor];
        let readers = kernel.instrs.iter().filter(|instr| instr.tensors_read().any(|read| read == tensor));
        let loads: f64 = readers.map(|instr| loads(instr, target.capacity)).sum();
        let len = operand.encoding.words(operand.size.for_rows(target.capacity));
        let lines = layers * (len + 3).div_ceil(MIRROR_WIDTH);
        let is_plain = !operand.stored && !operand.half && operand.atomic.is_none();
        let is_chosen = is_plain && loads >= FEWEST_LOADS.max(len as f64 / ELEMENTS_A_LOAD) && lines <= room;
        room -= if is_chosen { lines } else { 0 };
        is_chosen
    };
    kernel.bound().filter(pays_and_fits).collect()
}

/// Roughly how often an instruction loads each of its operands.
fn loads(instr: &Instr, capacity: usize) -> f64 {
    let shared_by = if Contraction::of(instr).is_some() { 4.0 } else { 1.0 };
    instr.steps(capacity) / shared_by
}
