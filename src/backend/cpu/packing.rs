//! Copies a product's B into panels, whose rows are a few vectors wide and follow each other.

use std::ops::Range;

use rayon::prelude::*;

use super::TASK;
use super::matrix::{Destination, Matrix, Offsets};
use super::places::{Aligned, Elements, LINE};
use super::product::{B, Portion, Product, pieces};

/// What a thread keeps from copy to copy.
#[derive(Default)]
pub(super) struct Packing {
    tables: [Offsets; 4],
    decoded: Aligned,
}

impl Product {
    /// Copies these terms of some of B's panels.
    pub fn pack(
        &self,
        b: Elements,
        (g, panels, k): (usize, Range<usize>, Range<usize>),
        rows: usize,
        to: &mut [f32],
        Packing { tables: [from_k, from_n, to_k, to_n], decoded }: &mut Packing,
    ) {
        let len = self.panel * k.len();
        let whole = panels.end.min(self.n.size.for_rows(rows) / self.panel).max(panels.start);
        // The whole panels go together, so that B is read in long stretches. The last one may be narrower.
        for some in [panels.start..whole, whole..panels.end].into_iter().filter(|some| !some.is_empty()) {
            let (formed, span) = self.columns(some.start, rows);
            let to = &mut to[(some.start - panels.start) * len..][..some.len() * k.len() * span.len()];
            if formed != span {
                to.fill(0.0);
            }
            // What is decoded must stay in the cache until it is copied, so it comes a few of its lines at a time.
            let [shares_n, shares_k] = match b.coded {
                None => [1, 1],
                Some(_) if self.n.contiguous(B) > 1 => [1, k.len().div_ceil(LINE)],
                Some(_) => [some.len(), 1],
            };
            for columns in pieces(0..some.len(), shares_n, 1) {
                for terms in pieces(0..k.len(), shares_k, 1) {
                    let count = columns.len() * formed.len();
                    let first = formed.start + columns.start * formed.len();
                    from_k.fill(&self.k.runs[B], k.start + terms.start..k.start + terms.end);
                    from_n.fill(&self.n.runs[B], first..first + count);
                    let offset = self.start(B, g);
                    let (source, offset) = b
                        .coded
                        .map_or((b, offset), |coded| (coded.matrix(offset, [from_k, from_n], decoded), 0));
                    let in_panels = [(columns.len(), len as isize), (formed.len(), 1)];
                    let dense = [to_k.evenly(terms.len(), span.len()), to_n.fill(&in_panels, 0..count)];
                    let start = columns.start * len + terms.start * span.len() + formed.start - span.start;
                    let from = Matrix::new(source, offset, [from_k, from_n], 1);
                    Destination::new(to, 0).matrix(start as isize, dense, 1).take(from, false);
                }
            }
        }
    }

    /// Copies all of B, for parts that share it.
    pub fn pack_all(&self, b: Elements, rows: usize, to: &mut [f32]) {
        if self.reads_b_in_place(b) {
            return;
        }
        let Portion { n, k, .. } = self.whole(rows);
        let len = self.panel * k.len();
        let panels =
            to[..self.packed_len(rows)].par_chunks_mut(len).enumerate().with_min_len(TASK.div_ceil(len));
        panels.for_each_init(Packing::default, |tables, (number, to)| {
            let panel = number % n.len();
            self.pack(b, (number / n.len(), panel..panel + 1, k.clone()), rows, to, tables);
        });
    }
}
