//! A job: a group, a product, a scatter or attention, which all threads share.

use std::sync::Arc;

use rayon::prelude::*;

use super::TASK;
use super::attention::{AttendedMemory, CpuAttention};
use super::blocks::Multiplication;
use super::group::{Group, WORKER, join_parts};
use super::matrix::Destination;
use super::places::{Elements, Home, Memory};
use super::product::{Portion, Product, ROWS, pieces};
use super::scatter::Scatter;
use crate::program::{Fold, Instr, Read, Rows, TensorId};

pub(super) struct CpuJob {
    pub work: JobKind,
    /// The tensors in memory that it reads, and those that it writes.
    pub reads: Vec<TensorId>,
    pub writes: Vec<TensorId>,
    pub workspace: TensorId,
    pub cycles: usize,
}

pub(super) enum JobKind {
    Group(Group),
    /// A product alone, with its sum cut into so many chunks.
    Product(Instr, Arc<Product>, usize),
    Scatter(Instr, Box<Scatter>),
    Attention(CpuAttention),
}

impl CpuJob {
    /// # Safety
    ///
    /// Nothing else may write the tensors that it reads, or touch its workspace and the tensors that it writes.
    pub unsafe fn run(&self, memory: &Memory, places: &[Home], rows: Rows) {
        let all = |tensor: TensorId| 0..places[tensor].size.for_rows(rows.here);
        // SAFETY: by the caller's promise. Each is taken once, and no instruction reads the place that it writes.
        let target = |tensor: TensorId| unsafe { memory.target(places[tensor].location, all(tensor)) };
        // SAFETY: by the caller's promise.
        let source = |tensor: TensorId| unsafe { memory.source(places[tensor].location, all(tensor)) };
        let sources = |instr: &Instr| {
            Vec::from_iter(instr.reads.iter().map(|read| read.tensor.map(source).unwrap_or_default()))
        };
        match &self.work {
            // SAFETY: by the caller's promise.
            JobKind::Group(group) => unsafe { group.run(memory, places, rows, target(self.workspace)) },
            JobKind::Scatter(instr, scatter) => scatter.run(&sources(instr), rows.here, target(instr.out)),
            JobKind::Attention(attention) => {
                let instrs = || attention.members.iter().map(|member| &member.instr);
                // The mixing names the statistics as a read only so that it comes after them.
                let outer_source = |read: &Read| {
                    read.tensor.filter(|tensor| !self.writes.contains(tensor)).map(source).unwrap_or_default()
                };
                let memory = AttendedMemory {
                    sources: instrs().map(|instr| instr.reads.iter().map(outer_source).collect()).collect(),
                    results: instrs().map(|instr| Destination::new(target(instr.out), 0)).collect(),
                    rows,
                };
                attention.run(&memory, target(self.workspace));
            }
            JobKind::Product(instr, product, chunks) => {
                multiply(
                    product,
                    *chunks,
                    &sources(instr),
                    rows.here,
                    [instr.out, self.workspace].map(target),
                );
            }
        }
    }
}

/// Runs a product on all threads.
fn multiply(
    product: &Product,
    chunks: usize,
    sources: &[Elements],
    rows: usize,
    [out, partial]: [&mut [f32]; 2],
) {
    let whole = product.whole(rows);
    let chunks = Vec::from_iter(pieces(whole.k.clone(), chunks, 1));
    let threads = rayon::current_num_threads();
    let worth = product.cycles(rows) / TASK;
    // More parts than threads let a fast thread take over from a slow one, but must not copy B much more often.
    let cheap = chunks.len() * whole.g.len() * whole.n.len() * whole.m.len().div_ceil(4 * ROWS);
    // A processor with few cores has equal ones.
    let most = if threads <= 4 { 1 } else { 8 };
    let wanted = (threads * (cheap.min(worth / 2) / threads).clamp(1, most)).min(worth.max(1));
    let parts = product.parts(rows, wanted.div_ceil(chunks.len().max(1)));
    let multiplication = Multiplication { product, sources, packed: None, rows, adds: false };
    let len = out.len();
    let results = if chunks.len() == 1 { &mut *out } else { &mut *partial };
    results.par_chunks_mut(len.max(1)).zip(&chunks).with_max_len(1).for_each(|(result, k)| {
        let result = Destination::new(result, 0);
        parts.par_iter().with_max_len(1).for_each(|part| {
            // SAFETY: the parts differ in g, m or n, and each element of the result has its own values of those.
            let mut result = unsafe { result.share() };
            let part = Portion { k: k.clone(), ..part.clone() };
            WORKER.with_borrow_mut(|worker| multiplication.run(&part, &mut result, &mut worker.buffers));
        });
    });
    if chunks.len() != 1 {
        join_parts(Fold::Sum, out, (0..chunks.len()).map(|chunk| &partial[chunk * len..]));
    }
}
