//! Attention's backward pass, which forms each tile's pairings once for all gradients.
//!
//! A stack's chunks are dealt out to a fixed number of *hands*. A chunk's own gradients are complete when the queries
//! have passed it. Each hand has a sum of its own for the queries' gradients, and those are joined in their order.

use rayon::prelude::*;

use super::coefficients::LATEST;
use super::sheet::{Sheet, Sheets};
use super::{AttendedMemory, CHUNK, CpuAttention, Multiplied};
use crate::backend::cpu::group::{CORES, WORKER, Worker};
use crate::backend::cpu::loops::join_runs;
use crate::program::Fold;
use crate::program::attending::{TILE, Yield};

/// What a thread has for one member.
struct Gradient<'a> {
    member: usize,
    for_keys: bool,
    /// The summed operand's rows for a tile's queries, or for a chunk's keys.
    summed: Sheet<'a>,
    /// For a chunk's keys, or for all queries.
    sums: Sheet<'a>,
}

impl CpuAttention {
    fn most_stacks(&self) -> usize {
        self.dims[..self.dims.len() - 3].iter().product()
    }

    fn hands(&self) -> usize {
        CORES.div_ceil(self.most_stacks()).min(self.keys.div_ceil(CHUNK))
    }

    fn members_for_queries(&self) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(|&member| self.members[member].outcome == Yield::ForQueries)
    }

    /// The elements of one member's sums for all queries, and of those that a hand has.
    fn sums_len(&self) -> usize {
        self.queries * Sheet::pitch(self.features)
    }

    fn hand_len(&self) -> usize {
        (self.members_for_queries().count() * self.sums_len()).max(1)
    }

    pub(super) fn partial_sums(&self) -> usize {
        self.most_stacks() * self.hands() * self.hand_len()
    }

    pub(super) fn backward(&self, memory: &AttendedMemory, workspace: &mut [f32]) {
        let hand_len = self.hand_len();
        let stacks =
            workspace.par_chunks_mut(self.hands() * hand_len).take(self.stacks.for_rows(memory.rows.here));
        stacks.enumerate().with_max_len(1).for_each(|(stack, all_sums)| {
            all_sums.par_chunks_mut(hand_len).enumerate().with_max_len(1).for_each(|(hand, sums)| {
                // SAFETY: each task has other chunks, or another stack.
                WORKER
                    .with_borrow_mut(|worker| unsafe { self.play_hand(memory, [stack, hand], sums, worker) });
            });
            let (totals, others) = all_sums.split_at_mut(hand_len);
            others.chunks(hand_len).for_each(|sums| join_runs(Fold::Sum, totals, sums));
            for (member, total) in self.members_for_queries().zip(totals.chunks_mut(self.sums_len())) {
                // SAFETY: this is the stack's only task that stores results for queries.
                unsafe { self.store(memory, member, [stack, 0], Sheet::over(total, self.features).all()) };
            }
        });
    }

    /// # Safety
    ///
    /// No other thread may have this hand of this stack.
    unsafe fn play_hand(
        &self,
        memory: &AttendedMemory,
        [stack, hand]: [usize; 2],
        sums: &mut [f32],
        worker: &mut Worker,
    ) {
        let Worker { registers, sheets, .. } = worker;
        let mut sheets = Sheets::new(sheets, 6 + 2 * self.members.len());
        let count =
            1 + usize::from(self.members.iter().any(|member| member.coefficients.uses_second_pairing()));
        let mut chunk_factors = Vec::from_iter((0..count).map(|_| sheets.take(self.features, CHUNK)));
        let mut tile_sheets = [(); LATEST + 1].map(|()| sheets.take(TILE, CHUNK));
        let mut fresh = sheets.take(TILE, CHUNK);
        let mut gradients = self.gradients(&mut sheets, sums);
        let operand = |member: usize, role: Multiplied| self.operand(memory, member, role, stack);

        for chunk in self.chunks().skip(hand).step_by(self.hands()) {
            for (number, factors) in chunk_factors.iter_mut().enumerate() {
                factors.load(operand(0, Multiplied::OfKeys(number)).rows(chunk.clone()).transposed());
            }
            for gradient in &mut gradients {
                match gradient.for_keys {
                    true => gradient.sums.values.fill(0.0),
                    false => {
                        gradient.summed.load(operand(gradient.member, Multiplied::Summed).rows(chunk.clone()))
                    }
                }
            }
            for tile in self.tiles(stack, 0..self.queries, chunk.clone()) {
                for (number, (pairing, factors)) in tile_sheets.iter_mut().zip(&chunk_factors).enumerate() {
                    let of_queries = operand(0, Multiplied::OfQueries(number)).rows(tile.queries.clone());
                    pairing
                        .set_product(of_queries, factors.all().part(0..self.features, tile.in_chunk.clone()));
                }
                for Gradient { member, for_keys, summed, sums } in &mut gradients {
                    if self.members[*member].coefficients.are_new {
                        self.evaluate(memory, *member, (&tile, &tile_sheets), &mut fresh, registers);
                        std::mem::swap(&mut fresh, &mut tile_sheets[LATEST]);
                    }
                    let by_query = tile_sheets[LATEST].all().part(0..tile.queries.len(), 0..tile.keys.len());
                    if *for_keys {
                        summed.load(operand(*member, Multiplied::Summed).rows(tile.queries.clone()));
                        sums.add_product(tile.in_chunk.start, by_query.transposed(), summed.all());
                    } else {
                        sums.add_product(
                            tile.queries.start,
                            by_query,
                            summed.all().rows(tile.in_chunk.clone()),
                        );
                    }
                }
            }
            for Gradient { member, sums, .. } in gradients.iter().filter(|gradient| gradient.for_keys) {
                // SAFETY: by the caller's promise, since the chunk is in this hand alone.
                unsafe { self.store(memory, *member, [stack, chunk.start], sums.all().rows(0..chunk.len())) };
            }
        }
    }

    /// Those for the queries have their sums in `hand_sums`, and start at zero.
    fn gradients<'a>(&self, sheets: &mut Sheets<'a>, hand_sums: &'a mut [f32]) -> Vec<Gradient<'a>> {
        hand_sums.fill(0.0);
        let mut for_queries = hand_sums.chunks_mut(self.sums_len());
        let gradient = |member: usize| {
            let for_keys = self.members[member].outcome == Yield::ForKeys;
            let sums = match for_keys {
                true => sheets.take(CHUNK, self.features),
                false => Sheet::over(for_queries.next().expect("they were counted"), self.features),
            };
            let summed = sheets.take(if for_keys { TILE } else { CHUNK }, self.features);
            Gradient { member, for_keys, summed, sums }
        };
        (0..self.members.len()).map(gradient).collect()
    }
}
