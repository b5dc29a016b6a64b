//! Instructions that take a block of lines through all of them at a time, so that it stays in the cache.
//!
//! A result that only the group reads lives in a thread's scratch memory. A sum over the lines is formed for a
//! fixed number of runs of blocks, which are then joined in their order.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::TASK;
use super::blocks::{Buffers, Multiplication};
use super::formula::Register;
use super::loops::{Loop, join_runs};
use super::matrix::Destination;
use super::places::{Aligned, Elements, Home, LINE, Memory};
use super::product::{Portion, Product, ROWS, pieces};
use crate::backend::memory::Slabs;
use crate::program::lifetimes::last_uses;
use crate::program::lines::Cut;
use crate::program::{Fold, Instr, Location, Rows, Size, Tensor, TensorId};

/// The elements that a block should touch: a part of a usual second cache.
pub(super) const CACHED: usize = 1 << 16;
/// The cores for which sums are cut.
pub(super) const CORES: usize = 16;

/// What a thread keeps from job to job.
#[derive(Default)]
pub(super) struct Worker {
    scratch: Aligned,
    pub registers: Vec<Register>,
    pub buffers: Buffers,
    pub sheets: Vec<Aligned>,
}

thread_local! {
    pub(super) static WORKER: RefCell<Worker> = RefCell::default();
}

#[derive(Clone)]
pub(super) enum Runner {
    Loop(Arc<Loop>),
    /// `shares_b` if the lines lie along m, so that B is packed once for all blocks.
    Product {
        product: Arc<Product>,
        shares_b: bool,
    },
}

pub(super) struct Member {
    pub instr: Instr,
    pub runner: Runner,
    pub cut: Cut,
    /// The elements of its tensors that go with the lines, and its time, at full capacity.
    pub touched: usize,
    pub cycles: usize,
}

/// How a member sees a tensor.
#[derive(Clone, Copy)]
enum Access {
    Whole(TensorId),
    /// The block's lines, of this width.
    Lines(TensorId, usize),
    Scratch {
        offset: usize,
        width: usize,
    },
    /// A read that only counts.
    Nothing,
}

struct Placed {
    runner: Runner,
    cut: Cut,
    /// Its result, and for a fold the terms of each element.
    result: TensorId,
    fold: Fold,
    depth: Option<Size>,
    reads: Vec<Access>,
    out: Access,
    /// Where its packed B, or its partial sums within one run's, start in the workspace.
    offset: usize,
}

pub(super) struct Group {
    steps: Vec<Placed>,
    lines: Size,
    /// The most lines in a block, and the fewest that are worth a thread.
    height: usize,
    least: usize,
    /// The elements of scratch memory, of the packed operands, and of one run's sums.
    pub scratch: usize,
    packed: usize,
    sums: usize,
    /// The most runs of blocks.
    pub runs: usize,
}

impl Group {
    /// `by_lines` are the tensors that the members read or write line by line, each with whether it is needed elsewhere.
    pub fn new(
        members: Vec<Member>,
        lines: Size,
        by_lines: &HashMap<TensorId, bool>,
        tensors: &[Tensor],
        capacity: usize,
    ) -> Self {
        let (count, width) =
            (lines.for_rows(capacity), |tensor: TensorId| tensors[tensor].size.len / lines.len);
        let is_inner = |tensor: &TensorId| by_lines.get(tensor) == Some(&false);
        let inner = Vec::from_iter(members.iter().map(|member| member.instr.out).filter(is_inner));
        let number: HashMap<TensorId, usize> = inner.iter().copied().zip(0..).collect();
        let uses = members.iter().map(|member| {
            member
                .instr
                .tensors_read()
                .chain([member.instr.out])
                .filter_map(|tensor| number.get(&tensor).copied())
        });
        let deaths = last_uses(inner.len(), std::iter::once(uses), &Default::default());
        let mut live = 0;
        let mut widest = 1;
        for (member, dying) in members.iter().zip(&deaths) {
            live += if is_inner(&member.instr.out) { width(member.instr.out) } else { 0 };
            widest = widest.max(live).max(member.touched / count);
            live -= dying.iter().map(|&number| width(inner[number])).sum::<usize>();
        }
        let cycles = members.iter().map(|member| member.cycles).fold(0, usize::saturating_add);
        let efficient = members.iter().map(|member| member.efficient_height(lines)).max().unwrap_or(1);
        let height = round_down((CACHED / widest).max(efficient)).min(count);
        let least = (TASK.saturating_mul(count) / cycles.max(1)).max(efficient / 4).clamp(1, height);

        let mut slabs = Slabs::unlimited();
        let mut offsets = HashMap::new();
        let mut steps = Vec::new();
        let mut packed = 0;
        let mut sums = 0;
        for (member, dying) in members.into_iter().zip(deaths) {
            let out = member.instr.out;
            if is_inner(&out) {
                offsets.insert(out, slabs.take(height * width(out)));
            }
            dying
                .into_iter()
                .for_each(|number| slabs.release(offsets[&inner[number]], height * width(inner[number])));
            let access = |tensor: TensorId| match by_lines.get(&tensor) {
                None => Access::Whole(tensor),
                Some(true) => Access::Lines(tensor, width(tensor)),
                Some(false) => Access::Scratch { offset: offsets[&tensor].1, width: width(tensor) },
            };
            let (total, len) = match &member.runner {
                Runner::Product { product, shares_b: true } => (&mut packed, product.packed_len(capacity)),
                _ => (&mut sums, if member.cut == Cut::Terms { tensors[out].size.len } else { 0 }),
            };
            let reads =
                member.instr.reads.iter().map(|read| read.tensor.map_or(Access::Nothing, access)).collect();
            let Member { instr, runner, cut, .. } = member;
            let depth = instr.folds().then(|| instr.extent(instr.side(Cut::Terms)));
            steps.push(Placed {
                runner,
                cut,
                result: out,
                fold: instr.fold,
                depth,
                reads,
                out: access(out),
                offset: *total,
            });
            *total += len.next_multiple_of(LINE);
        }
        let runs = (4 * CACHED / sums.max(1)).clamp(CORES, 4 * CORES).min(count.div_ceil(least));
        Self { steps, lines, height, least, scratch: slabs.lens.iter().sum(), packed, sums, runs }
    }

    /// The elements that it needs while it runs, besides its tensors.
    pub fn workspace(&self) -> usize {
        self.packed + self.runs * self.sums
    }

    /// # Safety
    ///
    /// Nothing else may write the tensors that it reads, or touch those that it writes.
    pub unsafe fn run(&self, memory: &Memory, places: &[Home], rows: Rows, workspace: &mut [f32]) {
        let (packed, sums) = workspace.split_at_mut(self.packed);
        let whole = |tensor: TensorId| (places[tensor].location, 0..places[tensor].size.for_rows(rows.here));
        let mut rest = &mut *packed;
        let mut packs = Vec::new();
        for Placed { runner, reads, offset, .. } in self.steps.iter().rev() {
            let Runner::Product { product, shares_b: true } = runner else { continue };
            let Access::Whole(b) = reads[product.reads[1]] else {
                unreachable!("a shared B is made before the group")
            };
            let ((location, all), to);
            ((location, all), (rest, to)) = (whole(b), rest.split_at_mut(*offset));
            // SAFETY: the group writes only what it sees by lines or sums, and `b` is neither.
            packs.push((product, unsafe { memory.source(location, all) }, to));
        }
        let least = (packs.len() * TASK / self.packed.max(1)).max(1);
        if !packs.is_empty() {
            packs
                .into_par_iter()
                .with_min_len(least)
                .for_each(|(product, b, to)| product.pack_all(b, rows.here, to));
        }

        // Without sums, the blocks have no bearing on the results, and follow the threads.
        let count = self.lines.for_rows(rows.here);
        let threads = if self.sums == 0 { rayon::current_num_threads() } else { CORES };
        let wanted = count.div_ceil(self.height).next_multiple_of(threads).min(count / self.least);
        let runs = Vec::from_iter(pieces(
            0..count,
            wanted.min(self.runs),
            grain(count / wanted.clamp(1, self.runs)),
        ));
        let mut rest = &mut *sums;
        let mut tasks = Vec::new();
        for lines in &runs {
            let run_sums;
            (run_sums, rest) = rest.split_at_mut(self.sums);
            tasks.push((lines.clone(), run_sums));
        }
        let run = |(lines, sums): (Range<usize>, &mut [f32])| {
            self.summing().for_each(|(step, out)| {
                sums[step.offset..][..places[out].size.len].fill(step.fold.identity() as f32)
            });
            WORKER.with_borrow_mut(|worker| {
                for block in pieces(lines.clone(), lines.len().div_ceil(self.height), grain(self.height)) {
                    // SAFETY: by the caller's promise, and no other thread has these lines.
                    unsafe { self.run_block(memory, places, rows, block, (packed, sums), worker) };
                }
            });
        };
        if tasks.len() > 1 {
            tasks.into_par_iter().with_max_len(1).for_each(run)
        } else {
            tasks.into_iter().for_each(run)
        }

        for (step, out) in self.summing() {
            let (location, all) = whole(out);
            // SAFETY: by the caller's promise, and the blocks are done.
            let out = unsafe { memory.target(location, all) };
            join_parts(step.fold, out, (0..runs.len()).map(|run| &sums[run * self.sums + step.offset..]));
        }
    }

    fn summing(&self) -> impl Iterator<Item = (&Placed, TensorId)> {
        self.steps.iter().filter(|step| step.cut == Cut::Terms).map(|step| (step, step.result))
    }

    /// # Safety
    ///
    /// As for [`Group::run`], but other threads may run other lines.
    unsafe fn run_block(
        &self,
        memory: &Memory,
        places: &[Home],
        rows: Rows,
        lines: Range<usize>,
        (packed, sums): (&[f32], &mut [f32]),
        Worker { scratch, registers, buffers, .. }: &mut Worker,
    ) {
        assert!(lines.len() <= self.height);
        let scratch = Memory::new([scratch.room(self.scratch)]);
        let mut sources = Vec::new();
        let scaled = |width: usize| lines.start * width..lines.end * width;
        // The memory, the place in it, the range there, and the number in its tensor of that range's first element.
        let find = |access: Access| match access {
            Access::Whole(tensor) => {
                (memory, places[tensor].location, 0..places[tensor].size.for_rows(rows.here), 0)
            }
            Access::Lines(tensor, width) => {
                (memory, places[tensor].location, scaled(width), lines.start * width)
            }
            Access::Scratch { offset, width } => {
                (&scratch, Location { slot: 0, offset }, 0..lines.len() * width, lines.start * width)
            }
            Access::Nothing => (&scratch, Location::start(0), 0..0, 0),
        };
        for Placed { runner, cut, result, fold, depth, reads, out, offset } in &self.steps {
            sources.extend(reads.iter().map(|&access| {
                let (memory, location, range, first) = find(access);
                // SAFETY: of what the group writes, this is the block's own part, which earlier steps have finished.
                Elements { first, ..unsafe { memory.source(location, range) } }
            }));
            let (first, out) = match cut {
                Cut::Terms => (0, &mut sums[*offset..][..places[*result].size.len]),
                Cut::Results => {
                    let (memory, location, range, first) = find(*out);
                    // SAFETY: this is the block's own part, and no instruction reads the place that it writes.
                    (first, unsafe { memory.target(location, range) })
                }
            };
            let share = |size: Size| scaled(size.len / self.lines.len);
            match runner {
                Runner::Loop(loop_runner) => {
                    let terms = depth.map(|depth| {
                        if *cut == Cut::Terms { share(depth) } else { 0..depth.for_rows(rows.here) }
                    });
                    if *cut == Cut::Results && terms.is_some() {
                        out.fill(fold.identity() as f32);
                    }
                    loop_runner.run(
                        (&sources, rows.batch),
                        (first, out),
                        (*cut, terms.unwrap_or_default()),
                        registers,
                    );
                }
                Runner::Product { product, shares_b } => {
                    let whole = product.whole(rows.here);
                    let part = match (cut, shares_b) {
                        (Cut::Terms, _) => Portion { k: share(product.k.size), ..whole },
                        (_, true) => Portion { m: share(product.m.size), ..whole },
                        (_, false) => Portion { g: share(product.g.size), ..whole },
                    };
                    let packed = shares_b.then(|| &packed[*offset..]);
                    let adds = *cut == Cut::Terms;
                    let multiplication =
                        Multiplication { product, sources: &sources, packed, rows: rows.here, adds };
                    multiplication.run(&part, &mut Destination::new(out, first), buffers);
                }
            }
            sources.clear();
        }
    }
}

impl Member {
    /// The lines that a block needs to repay what is fetched for it whatever its height.
    fn efficient_height(&self, lines: Size) -> usize {
        let (wanted, size) = match (&self.runner, self.cut) {
            (Runner::Product { product, .. }, Cut::Terms) => (2 * ROWS, product.k.size),
            (Runner::Product { product, shares_b: true }, _) => (ROWS, product.m.size),
            (Runner::Loop(loop_runner), Cut::Results) if loop_runner.downwards => {
                (256, self.instr.extent(0..self.instr.kept))
            }
            _ => return 1,
        };
        wanted.div_ceil(size.len / lines.len)
    }
}

/// Heights are multiples of this where they can be, since all tiles and vectors then come out even.
fn grain(height: usize) -> usize {
    [48, 16]
        .into_iter()
        .find(|&grain| height >= 4 * grain || height.is_multiple_of(grain) && height > 0)
        .unwrap_or(1)
}

fn round_down(height: usize) -> usize {
    height / grain(height) * grain(height)
}

/// Joins partial results in their order. Each starts with one for every element of `out`.
pub(super) fn join_parts<'a>(
    fold: Fold,
    out: &mut [f32],
    parts: impl Iterator<Item = &'a [f32]> + Clone + Sync,
) {
    const SHARE: usize = 1 << 12;
    let join = |(number, out): (usize, &mut [f32])| {
        out.fill(fold.identity() as f32);
        parts.clone().for_each(|part| join_runs(fold, out, &part[number * SHARE..][..out.len()]));
    };
    if out.len() > SHARE { out.par_chunks_mut(SHARE).enumerate().for_each(join) } else { join((0, out)) }
}
