//! [Attending](crate::program::attending) instructions as one job, whose scores never leave a thread's cache.
//!
//! A thread copies a *chunk* of keys and values, and takes the queries past it a tile at a time, as far as the band
//! leaves them open.

mod backward;
mod coefficients;
mod forward;
mod sheet;

use std::ops::Range;

use super::formula::Register;
use super::matrix::{Destination, offset_of};
use super::places::Elements;
use crate::base::Encoding;
use crate::program::attending::{Band, TILE, Yield};
use crate::program::{Instr, Linear, Program, Read, Rows, Size};
use coefficients::Coefficients;
use sheet::{Sheet, Strided};

/// The keys of a chunk. With their values and a tile's scores they fit a usual second cache.
const CHUNK: usize = 8 * TILE;

/// The forward pass's two instructions, or those of the backward pass.
pub(super) struct CpuAttention {
    pub members: Vec<Attendant>,
    /// Of the loop, at full capacity.
    dims: Vec<usize>,
    stacks: Size,
    queries: usize,
    keys: usize,
    features: usize,
    band: Band,
}

pub(super) struct Attendant {
    pub instr: Instr,
    outcome: Yield,
    coefficients: Coefficients,
}

/// The memory of a run: for each member, what it reads and its result.
pub(super) struct AttendedMemory<'a> {
    pub sources: Vec<Vec<Elements<'a>>>,
    pub results: Vec<Destination<'a>>,
    pub rows: Rows,
}

/// The scores of some queries for some keys of one chunk.
struct ScoreTile {
    /// The number of its first score among all those of the loop, and the scores of each query there.
    first: usize,
    all_keys: usize,
    queries: Range<usize>,
    keys: Range<usize>,
    /// The same keys, counted from the chunk's start.
    in_chunk: Range<usize>,
}

/// A factor of a pairing or the summed operand, by its place among [`Roles`](crate::program::attending::Roles).
#[derive(Clone, Copy)]
enum Multiplied {
    /// Of the pairing with this number.
    OfQueries(usize),
    OfKeys(usize),
    Summed,
}

impl CpuAttention {
    /// Whether all of a program's attending instructions multiply plain `f32`, and can count their scores.
    pub fn can_run(program: &Program, capacity: usize) -> bool {
        let is_plain = |read: &Read| {
            read.guards.is_empty()
                && read.tensor.is_none_or(|tensor| program.tensors[tensor].encoding == Encoding::F32)
        };
        program.phases.iter().flatten().filter(|instr| instr.attending().is_some()).all(|instr| {
            let scores = instr.steps(capacity) / instr.dims[instr.dims.len() - 1] as f64;
            instr.reads[instr.formula_reads()..].iter().all(is_plain) && scores < (usize::MAX / 2) as f64
        })
    }

    /// Whether one job serves an instruction and the next.
    pub fn joins(last: &Instr, next: &Instr) -> bool {
        let Some((earlier, later)) = last.attending().zip(next.attending()) else { return false };
        let is_alike = (&last.dims, earlier.band, last.roles().pairings)
            == (&next.dims, later.band, next.roles().pairings);
        last.is_statistics() || last.goes_back() && next.goes_back() && is_alike
    }

    pub fn new(instrs: &[Instr], capacity: usize) -> Self {
        let head = &instrs[0];
        let dims = head.dims_for(capacity);
        let [.., queries, keys, features] = dims[..] else { unreachable!("it attends") };
        let mut instrs = Vec::from_iter(instrs);
        if head.goes_back() {
            // The values' coefficients are a part of the others', and so come first.
            instrs.sort_by_key(|instr| instr.formula.steps.len());
        }
        let member = |(number, &instr): (usize, &&Instr)| {
            let earlier = instrs[..number].last().copied().filter(|earlier| !earlier.is_statistics());
            let outcome = instr.attending().expect("it attends").outcome;
            Attendant {
                instr: instr.clone(),
                outcome,
                coefficients: Coefficients::new(instr, &dims, earlier),
            }
        };
        Self {
            members: instrs.iter().enumerate().map(member).collect(),
            stacks: head.extent(0..dims.len() - 3),
            band: head.attending().expect("it attends").band,
            dims,
            queries,
            keys,
            features,
        }
    }

    fn goes_forward(&self) -> bool {
        self.members[0].outcome == Yield::Statistics
    }

    /// The elements that it needs while it runs, besides its tensors.
    pub fn workspace(&self) -> usize {
        if self.goes_forward() { 0 } else { self.partial_sums() }
    }

    pub fn run(&self, memory: &AttendedMemory, workspace: &mut [f32]) {
        if self.goes_forward() { self.forward(memory) } else { self.backward(memory, workspace) }
    }

    fn chunks(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.keys).step_by(CHUNK).map(|start| start..self.keys.min(start + CHUNK))
    }

    /// The open tiles of a chunk, for queries that start at a whole tile.
    fn tiles(
        &self,
        stack: usize,
        queries: Range<usize>,
        chunk: Range<usize>,
    ) -> impl Iterator<Item = ScoreTile> {
        queries.clone().step_by(TILE).filter_map(move |start| {
            let queries = start..queries.end.min(start + TILE);
            let open = self.band.keys_for(&queries, self.keys);
            let keys = open.start.max(chunk.start)..open.end.min(chunk.end);
            (!keys.is_empty()).then(|| {
                let in_chunk = keys.start - chunk.start..keys.end - chunk.start;
                let first = (stack * self.queries + queries.start) * self.keys + keys.start;
                ScoreTile { first, all_keys: self.keys, queries, keys, in_chunk }
            })
        })
    }

    /// The axis of the loop that has the queries, or else the keys.
    fn axis_of_lines(&self, of_queries: bool) -> usize {
        self.dims.len() - if of_queries { 3 } else { 2 }
    }

    /// Where a stack's matrix starts, and its strides from line to line and along the features.
    fn layout(&self, at: &Linear, stack: usize, lines_axis: usize) -> (isize, [isize; 2]) {
        let stacks = Vec::from_iter((0..self.dims.len() - 3).map(|axis| (self.dims[axis], at.strides[axis])));
        (
            at.offset + offset_of(&stacks, stack),
            [lines_axis, self.dims.len() - 1].map(|axis| at.strides[axis]),
        )
    }

    /// One stack of what a member multiplies, with a row for each query or key.
    fn operand<'a>(
        &self,
        memory: &AttendedMemory<'a>,
        member: usize,
        role: Multiplied,
        stack: usize,
    ) -> Strided<'a> {
        let Attendant { instr, outcome, .. } = &self.members[member];
        let numbers = instr.role_numbers();
        let (read, of_queries) = match role {
            Multiplied::OfQueries(pairing) => (numbers.pairings[pairing][0], true),
            Multiplied::OfKeys(pairing) => (numbers.pairings[pairing][1], false),
            Multiplied::Summed => (numbers.summed, *outcome == Yield::ForKeys),
        };
        let axis = self.axis_of_lines(of_queries);
        let (start, strides) = self.layout(&instr.reads[read].at, stack, axis);
        Strided {
            source: memory.sources[member][read],
            start,
            shape: [self.dims[axis], self.features],
            strides,
        }
    }

    /// Stores a member's results for the queries, or the keys, from `first` on.
    ///
    /// # Safety
    ///
    /// No other thread may store the same lines of this stack.
    unsafe fn store(
        &self,
        memory: &AttendedMemory,
        member: usize,
        [stack, first]: [usize; 2],
        values: Strided,
    ) {
        let Attendant { instr, outcome, .. } = &self.members[member];
        let axis = self.axis_of_lines(*outcome != Yield::ForKeys);
        let (start, [down, along]) = self.layout(&instr.roles().result.at, stack, axis);
        let along = if *outcome == Yield::Statistics { 1 } else { along };
        // SAFETY: by the caller's promise, since each line of each stack has elements of its own.
        let mut result = unsafe { memory.results[member].share() };
        values.store(&mut result, start + first as isize * down, [down, along]);
    }

    /// A member's coefficients for a tile, from the tile's sheets.
    fn evaluate(
        &self,
        memory: &AttendedMemory,
        member: usize,
        tile: (&ScoreTile, &[Sheet]),
        out: &mut Sheet,
        registers: &mut Vec<Register>,
    ) {
        self.members[member].coefficients.evaluate(
            (&memory.sources[member], memory.rows.batch),
            tile,
            out,
            registers,
        );
    }
}
