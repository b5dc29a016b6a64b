//! Cuts loops and tensors into equal lines, so that line r of a loop touches only line r of a tensor.
//!
//! No operation mixes rows, so each row of a batch is such a line. Often a token or a pixel is one too.
//! Instructions that share their lines can take some of them through all their steps, apart from the rest.

use std::ops::Range;

use super::{Instr, Read, Size};

/// The side of a loop that is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cut {
    Results,
    /// Each line gives some terms of every result.
    Terms,
}

impl Instr {
    pub fn side(&self, cut: Cut) -> Range<usize> {
        if cut == Cut::Results { 0..self.kept } else { self.kept..self.dims.len() }
    }

    /// The most lines that this side of the loop has in common with the tensor of this size that `read` reads.
    /// Any divisor of their number will do as well. `None` if only one of the two has rows.
    pub fn lines(&self, cut: Cut, read: &Read, size: Size) -> Option<Size> {
        if self.extent(self.side(cut)).batched != size.batched {
            return None;
        }
        let mut rest = self.dims.clone();
        let mut span = size.len as isize;
        let mut lines = 1;
        // A look-up may go anywhere in its row, and a guarded address may lie outside it.
        let is_plain = read.guards.is_empty() && !self.looks_up(read);
        for axis in self.side(cut).take_while(|_| is_plain) {
            if read.at.strides[axis] * self.dims[axis] as isize != span {
                break;
            }
            span = read.at.strides[axis];
            rest[axis] = 1;
            let (low, high) = read.at.bounds(&rest);
            if low >= 0 && high < span {
                lines = size.len / span as usize;
            }
        }
        Some(Size { len: lines, ..size })
    }
}

/// The most lines into which two counts of lines can both be gathered.
pub(crate) fn common_lines(a: Size, b: Size) -> Option<Size> {
    let mut divisor = a.len;
    let mut rest = b.len;
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    (a.batched == b.batched).then_some(Size { len: divisor, ..a })
}
