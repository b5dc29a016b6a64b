//! Scatters. Each thread owns a range of the result, and picks its own entries from all of them in their order.
//!
//! An *entry* is some neighbouring values that share an index and go to neighbouring places, as a table's row does.

use rayon::prelude::*;

use super::TASK;
use super::formula::BLOCK;
use super::places::{Elements, LINE, copy, prefetch};
use super::walk::Walk;
use crate::program::{Fold, Instr, Size};

/// The most elements of a [`Page`], unless an entry has more. Their sums fit the first cache.
const PAGE: usize = 4096;

pub(super) struct Scatter {
    values: Walk,
    /// These two have a step for each entry. The first places and the stride count entries too.
    indices: Walk,
    places: Walk,
    stride: usize,
    entries: Size,
    /// The values of an entry.
    width: usize,
    fold: Fold,
}

/// Some entries in a row, and those among them that a thread owns.
struct EntryRun<'a> {
    values: &'a [f32],
    indices: &'a [f32],
    /// The number of each in the run, and of its place in the thread's range.
    owned: &'a [(usize, usize)],
}

/// A stretch of the result. Its terms are listed, and joined in `f64` only once they are many or complete. So the
/// sums of a large table never exist all at once.
#[derive(Clone, Default)]
struct Page {
    terms: Vec<(u32, f32)>,
    sums: Vec<f64>,
}

impl Page {
    fn join_terms(&mut self, fold: Fold, len: usize) {
        self.sums.resize(len, fold.identity());
        for (place, value) in self.terms.drain(..) {
            let sum = &mut self.sums[place as usize];
            *sum = fold.join(*sum, value.into());
        }
    }
}

impl Scatter {
    pub fn of(instr: &Instr, capacity: usize) -> Option<Self> {
        let Fold::Scatter { stride, .. } = instr.fold else { return None };
        let [values, indices, places] = &instr.reads[..] else { unreachable!("a scatter has three reads") };
        let dims = instr.dims_for(capacity);
        let all_axes = Vec::from_iter(0..dims.len());
        let entry_axis = all_axes.last().copied().filter(|&last| {
            let mut moves =
                places.at.strides[..last].iter().copied().chain([places.at.offset, stride as isize]);
            instr.rows_axis != Some(last)
                && dims[last] > 1
                && !indices.varies_with(last)
                && places.at.strides[last] == 1
                && moves.all(|step| step % dims[last] as isize == 0)
        });
        let width = entry_axis.map_or(1, |axis| dims[axis]);
        let outer_axes = &all_axes[..entry_axis.unwrap_or(dims.len())];
        let mut places = places.clone();
        places.at.offset /= width as isize;
        places.at.strides.iter_mut().for_each(|step| *step /= width as isize);
        Some(Self {
            values: Walk::new(values, &dims, &all_axes),
            indices: Walk::new(indices, &dims, outer_axes),
            places: Walk::new(&places, &dims, outer_axes),
            stride: stride / width,
            entries: instr.extent(outer_axes.iter().copied()),
            width,
            fold: instr.fold,
        })
    }

    pub fn run(&self, sources: &[Elements], rows: usize, out: &mut [f32]) {
        let entries = self.entries.for_rows(rows);
        let places = out.len() / self.width;
        let threads = ((entries * self.width + out.len()) / TASK).clamp(1, rayon::current_num_threads());
        let share = places.div_ceil(threads).max(1);
        out.par_chunks_mut(share * self.width).enumerate().for_each(|(number, out)| {
            let own_count = out.len() / self.width;
            let own_place = |place: usize| place.min(places - 1).wrapping_sub(number * share);
            let each_run =
                |take: &mut dyn FnMut(EntryRun)| self.each_run(sources, entries, own_place, own_count, take);
            match self.fold.puts() {
                true => each_run(&mut |run| self.put(run, out)),
                false => self.join(each_run, out),
            }
        });
    }

    /// Goes through so many entries. A thread owns those whose `own_place` is less than `own_count`.
    fn each_run(
        &self,
        sources: &[Elements],
        entries: usize,
        own_place: impl Fn(usize) -> usize,
        own_count: usize,
        take: &mut dyn FnMut(EntryRun),
    ) {
        let most = (PAGE / self.width).clamp(1, BLOCK);
        let mut fetched = vec![0.0; most * self.width];
        let mut indices = [0.0; BLOCK];
        let mut owned = [(0, 0); BLOCK];
        for start in (0..entries).step_by(most) {
            let indices = &mut indices[..most.min(entries - start)];
            self.indices.fetch(sources[1], start, indices);
            // Whose an entry is cannot be predicted, so this thread's are first listed without a branch.
            let mut found = 0;
            self.places.each_place(start, indices, self.stride, |entry, place| {
                owned[found] = (entry, own_place(place));
                found += usize::from(owned[found].1 < own_count);
            });
            let fetched = &mut fetched[..indices.len() * self.width];
            let values =
                self.values.borrow(sources[0], start * self.width, fetched.len()).unwrap_or_else(|| {
                    self.values.fetch(sources[0], start * self.width, fetched);
                    fetched
                });
            take(EntryRun { values, indices, owned: &owned[..found] });
        }
    }

    /// Gives each element the sum, or the largest, of the values for it.
    fn join(&self, each_run: impl FnOnce(&mut dyn FnMut(EntryRun)), out: &mut [f32]) {
        let Self { width, fold, .. } = *self;
        // A page has a power of two of places, which spares a division.
        let shift = (PAGE / width).max(1).ilog2();
        let len = width << shift;
        let mut pages = vec![Page::default(); out.len().div_ceil(len)];
        each_run(&mut |EntryRun { values, owned, .. }| {
            for &(entry, place) in owned {
                let page = &mut pages[place >> shift];
                let first = (place * width - (place >> shift) * len) as u32;
                page.terms.extend((first..first + width as u32).zip(values[entry * width..].iter().copied()));
                if 4 * page.terms.len() > len {
                    page.join_terms(fold, len);
                }
            }
        });
        for (out, mut page) in out.chunks_mut(len).zip(pages) {
            if page.terms.is_empty() && page.sums.is_empty() {
                out.fill(fold.identity() as f32);
                continue;
            }
            page.join_terms(fold, len);
            out.iter_mut().zip(page.sums).for_each(|(out, sum)| *out = sum as f32);
        }
    }

    /// Stores each entry at its place, unless its index is negative.
    fn put(&self, EntryRun { values, indices, owned }: EntryRun, out: &mut [f32]) {
        // Stores leave a processor in their order, so each would wait for the miss of the one before.
        const AHEAD: usize = 32;
        let width = self.width;
        owned.iter().take(AHEAD).for_each(|&(_, place)| prefetch(&raw const out[place * width], LINE));
        for (number, &(entry, place)) in owned.iter().enumerate() {
            if let Some(&(_, later_place)) = owned.get(number + AHEAD) {
                prefetch(&raw const out[later_place * width], LINE);
            }
            if indices[entry] >= 0.0 {
                copy(&values[entry * width..][..width], &mut out[place * width..][..width]);
            }
        }
    }
}
