//! Reads weights that are stored in another encoding than `f32`. Only the part in hand is ever decoded.

use super::matrix::Offsets;
use super::places::{Aligned, Elements, LINE};
use crate::base::Array;

/// A tensor that starts at value number `start` of an array.
#[derive(Clone, Copy)]
pub(super) struct Coded<'a> {
    pub array: &'a Array,
    pub start: usize,
}

impl<'a> Coded<'a> {
    pub fn decode(self, at: isize, out: &mut [f32]) {
        self.array.decode(self.start + at as usize, out);
    }

    /// Gives single elements. It keeps the last few that it has decoded, which are mostly those that come next.
    pub fn reader(self) -> impl FnMut(usize) -> f32 + 'a {
        let count = self.array.count();
        let span = self.array.encoding().block_len().max(2 * LINE);
        let mut known = vec![0.0; span];
        let mut first = usize::MAX;
        move |at| {
            let at = (self.start + at).min(count - 1);
            if at - at % span != first {
                first = at - at % span;
                self.array.decode(first, &mut known[..span.min(count - first)]);
            }
            known[at - first]
        }
    }

    /// Decodes the matrix that has these rows and columns from `offset` on, and points the tables at that copy.
    pub fn matrix<'b>(
        self,
        offset: isize,
        [rows, columns]: [&mut Offsets; 2],
        scratch: &'b mut Aligned,
    ) -> Elements<'b> {
        let (lines, along) =
            if rows.is_running() && !columns.is_running() { (columns, rows) } else { (rows, columns) };
        let (count, len) = (lines.all().len(), along.all().len());
        // Lines that lie a power of two apart would share a few sets of the cache.
        let pitch = len.next_multiple_of(LINE) | LINE;
        let copy = scratch.room(count * pitch);
        let mut done = 0;
        for run in along.all().chunk_by(|a, b| a + 1 == *b) {
            for (line, out) in lines.all().iter().zip(copy.chunks_mut(pitch)) {
                self.decode(offset + line + run[0], &mut out[done..][..run.len()]);
            }
            done += run.len();
        }
        lines.evenly(count, pitch);
        along.evenly(len, 1);
        Elements::of(copy)
    }
}
