//! Scatters. Each thread owns a range of the result, and picks its own steps from all of them in their order.

use rayon::prelude::*;

use super::TASK;
use super::formula::BLOCK;
use super::places::{Elements, LINE, prefetch};
use super::walk::Walk;
use crate::program::{Fold, Instr, Size};

/// Sums are kept in `f64`, for those pages of the result that some step reaches.
const PAGE: usize = 1024;

pub(super) struct Scatter {
    /// The values, the indices, and the first places.
    walks: Vec<Walk>,
    steps: Size,
    stride: usize,
    fold: Fold,
}

impl Scatter {
    pub fn of(instr: &Instr, capacity: usize) -> Option<Self> {
        let Fold::Scatter { stride, .. } = instr.fold else { return None };
        let dims = instr.dims_for(capacity);
        let axes = Vec::from_iter(0..instr.dims.len());
        let walks = instr.reads.iter().map(|read| Walk::new(read, &dims, &axes)).collect();
        Some(Self { walks, steps: instr.extent(axes), stride, fold: instr.fold })
    }

    pub fn run(&self, sources: &[Elements], rows: usize, out: &mut [f32]) {
        let steps = self.steps.for_rows(rows);
        let last = out.len().saturating_sub(1);
        let threads = ((steps + out.len()) / TASK).clamp(1, rayon::current_num_threads());
        let share = out.len().div_ceil(threads).max(1).next_multiple_of(PAGE);
        out.par_chunks_mut(share).enumerate().for_each(|(number, chunk)| {
            let mut pages: Vec<Vec<f64>> = vec![Vec::new(); chunk.len().div_ceil(PAGE)];
            let [mut values, mut indices] = [[0.0; BLOCK]; 2];
            let mut own = [(0, 0); BLOCK];
            for start in (0..steps).step_by(BLOCK) {
                let count = BLOCK.min(steps - start);
                self.walks[0].fetch(sources[0], start, &mut values[..count]);
                self.walks[1].fetch(sources[1], start, &mut indices[..count]);
                // Whose a step is cannot be predicted, so this thread's are first listed without a branch.
                let mut found = 0;
                self.walks[2].each_place(start, &indices[..count], self.stride, |step, place| {
                    own[found] = (step, place.min(last).wrapping_sub(number * share));
                    found += usize::from(own[found].1 < chunk.len());
                });
                let own = &own[..found];
                if self.fold.puts() {
                    put(own, &values, &indices, chunk);
                    continue;
                }
                for &(step, place) in own {
                    let page = &mut pages[place / PAGE];
                    if page.is_empty() {
                        *page = vec![self.fold.identity(); PAGE];
                    }
                    page[place % PAGE] = self.fold.join(page[place % PAGE], values[step].into());
                }
            }
            for (out, page) in chunk.chunks_mut(PAGE).zip(pages).filter(|_| !self.fold.puts()) {
                out.fill(self.fold.identity() as f32);
                out.iter_mut().zip(page).for_each(|(out, sum)| *out = sum as f32);
            }
        });
    }
}

/// Stores each of these steps' values at its place, unless its index is negative.
fn put(steps: &[(usize, usize)], values: &[f32], indices: &[f32], out: &mut [f32]) {
    // Stores leave a processor in their order, so each would wait for the miss of the one before.
    const AHEAD: usize = 48;
    for (number, &(step, place)) in steps.iter().enumerate() {
        let (_, later_place) = steps[(number + AHEAD).min(steps.len() - 1)];
        prefetch(&raw const out[later_place], LINE);
        if indices[step] >= 0.0 {
            out[place] = values[step];
        }
    }
}
