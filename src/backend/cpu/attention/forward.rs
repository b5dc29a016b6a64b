//! Attention's forward pass. The softmax goes along with the chunks: a query's mass and its sum of values are in units
//! of exp(its largest score so far).

use std::ops::Range;

use rayon::prelude::*;

use super::sheet::{Sheet, Sheets};
use super::{AttendedMemory, CHUNK, CpuAttention, Multiplied};
use crate::backend::cpu::functions::exp;
use crate::backend::cpu::group::{WORKER, Worker};
use crate::backend::cpu::loops::join_runs;
use crate::backend::cpu::product::pieces;
use crate::program::Fold;
use crate::program::attending::TILE;
use crate::program::formula::Step;

/// The members.
const STATISTICS: usize = 0;
const MIXED: usize = 1;

/// The most queries whose sums a thread keeps.
const QUERIES: usize = 8 * TILE;

impl CpuAttention {
    pub(super) fn forward(&self, memory: &AttendedMemory) {
        let stacks = self.stacks.for_rows(memory.rows.here);
        // How the queries are shared out has no bearing on the results.
        let shares = self.queries.div_ceil(QUERIES).max(rayon::current_num_threads().div_ceil(stacks.max(1)));
        let shares = Vec::from_iter(pieces(0..self.queries, shares, TILE));
        (0..stacks * shares.len()).into_par_iter().with_max_len(1).for_each(|task| {
            let queries = shares[task % shares.len()].clone();
            // SAFETY: each task has other queries, or another stack.
            WORKER
                .with_borrow_mut(|worker| unsafe { self.mix(memory, task / shares.len(), queries, worker) });
        });
    }

    /// # Safety
    ///
    /// No other thread may have these queries of this stack.
    unsafe fn mix(&self, memory: &AttendedMemory, stack: usize, queries: Range<usize>, worker: &mut Worker) {
        let Worker { registers, sheets, .. } = worker;
        let mut sheets = Sheets::new(sheets, 7);
        let mut chunk_keys = sheets.take(self.features, CHUNK);
        let mut chunk_values = sheets.take(CHUNK, self.features);
        let mut raw = [sheets.take(TILE, CHUNK)];
        let mut weights = sheets.take(TILE, CHUNK);
        let mut factors = sheets.take(TILE, CHUNK);
        let mut sums = sheets.take(queries.len(), self.features);
        // For each query its peak and its mass.
        let mut statistics = sheets.take(queries.len(), 2);
        sums.values.fill(0.0);
        (0..queries.len()).for_each(|line| statistics.row(line).copy_from_slice(&[f32::MIN, 0.0]));

        let all_queries = self.operand(memory, STATISTICS, Multiplied::OfQueries(0), stack);
        let all_keys = self.operand(memory, STATISTICS, Multiplied::OfKeys(0), stack);
        let all_values = self.operand(memory, MIXED, Multiplied::Summed, stack);
        let drops = self.members[MIXED].instr.formula.steps != [Step::Constant(1f64.to_bits())];
        for chunk in self.chunks() {
            for (number, tile) in self.tiles(stack, queries.clone(), chunk.clone()).enumerate() {
                if number == 0 {
                    chunk_keys.load(all_keys.rows(chunk.clone()).transposed());
                    chunk_values.load(all_values.rows(chunk.clone()));
                }
                let keys = chunk_keys.all().part(0..self.features, tile.in_chunk.clone());
                raw[0].set_product(all_queries.rows(tile.queries.clone()), keys);
                self.evaluate(memory, STATISTICS, (&tile, &raw), &mut weights, registers);
                if drops {
                    self.evaluate(memory, MIXED, (&tile, &raw), &mut factors, registers);
                }
                let first = tile.queries.start - queries.start;
                pulp::Arch::new().dispatch(Softmax {
                    weights: &mut weights,
                    factors: drops.then_some(&mut factors),
                    keys: tile.keys.len(),
                    lines: first..first + tile.queries.len(),
                    statistics: &mut statistics,
                    sums: &mut sums,
                });
                let weights = weights.all().part(0..tile.queries.len(), 0..tile.keys.len());
                sums.add_product(first, weights, chunk_values.all().rows(tile.in_chunk));
            }
        }

        for line in 0..queries.len() {
            let mass = &mut statistics.row(line)[1];
            // A query that may attend to nothing gets no weights.
            *mass = if *mass == 0.0 { 1.0 } else { mass.recip() };
            sums.row(line).iter_mut().for_each(|sum| *sum *= *mass);
        }
        for (member, sheet) in [(STATISTICS, statistics), (MIXED, sums)] {
            // SAFETY: by the caller's promise.
            unsafe { self.store(memory, member, [stack, queries.start], sheet.all()) };
        }
    }
}

/// Turns a tile's scores into weights, and brings what its queries have so far to the same units.
struct Softmax<'a, 'b> {
    weights: &'a mut Sheet<'b>,
    /// Dropout's, which apply after the masses are summed.
    factors: Option<&'a mut Sheet<'b>>,
    keys: usize,
    /// The tile's rows of the other two.
    lines: Range<usize>,
    statistics: &'a mut Sheet<'b>,
    sums: &'a mut Sheet<'b>,
}

impl pulp::WithSimd for Softmax<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, _: S) {
        if S::F32_LANES == 1 { self.apply::<false>() } else { self.apply::<true>() }
    }
}

impl Softmax<'_, '_> {
    #[inline(always)]
    fn apply<const FUSED: bool>(mut self) {
        for (row, line) in self.lines.enumerate() {
            let weights = &mut self.weights.row(row)[..self.keys];
            let (peak, mass) = self.statistics.row(line).split_at_mut(1);
            let earlier_peak = peak[0];
            join_runs(Fold::Max, peak, weights);
            let raised = peak[0];
            if raised != earlier_peak {
                let shrink = exp::<FUSED>(earlier_peak - raised);
                mass[0] *= shrink;
                for sum in self.sums.row(line) {
                    *sum *= shrink;
                }
            }
            for weight in &mut *weights {
                *weight = exp::<FUSED>(*weight - raised);
            }
            join_runs(Fold::Sum, mass, weights);
            if let Some(factors) = &mut self.factors {
                for (weight, factor) in weights.iter_mut().zip(factors.row(row)) {
                    *weight *= *factor;
                }
            }
        }
    }
}
