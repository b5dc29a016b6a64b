//! The fast path for a tall batch of narrow rows. No operation mixes rows, so a thread can take a
//! strip of them through a whole phase while it stays in the cache; the strips' sums are then added.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;

use super::{Cpu, Rows};
use crate::base::Result;
use crate::program::{Fold, Instr, Location, Program, Size, TensorId};

/// The elements that a strip should hold at once: half of a usual second cache.
const STRIP: usize = 1 << 17;
/// Fewer rows than this make poor matrix products.
const LOWEST: usize = 32;
/// The most runs of strips that are summed apart. It is fixed, so results don't depend on the thread count.
const PARTS: usize = 16;

/// A program on the CPU in `f32`.
pub(crate) struct StripedCpu {
    /// Has two phases for each of the program's: the work before the strips, and after.
    pub whole: Cpu<f32>,
    strips: Vec<Option<Strips>>,
}

/// A tensor that crosses between the whole program and a strip's, with its place in each.
#[derive(Clone, Copy)]
struct Crossing {
    outer: Location,
    inner: Location,
    size: Size,
}

struct Strips {
    program: Program,
    height: usize,
    inputs: Vec<Crossing>,
    /// One that is not batched is a sum over the rows.
    outputs: Vec<Crossing>,
    idle: Mutex<Vec<Cpu<f32>>>,
}

impl StripedCpu {
    pub fn new(program: &Program, capacity: usize) -> Result<Self> {
        let (outer, strips) = divide(program, capacity);
        Ok(Self { whole: Cpu::new(outer, capacity)?, strips })
    }

    /// The memory that `program` takes, in elements.
    pub fn elements_needed(program: &Program, capacity: usize) -> usize {
        let (outer, strips) = divide(program, capacity);
        let own = strips.iter().flatten().map(|strips| strips.elements(capacity));
        own.fold(Cpu::<f32>::elements_needed(&outer, capacity), usize::saturating_add)
    }

    pub fn bytes(&self, capacity: usize) -> usize {
        self.whole.bytes()
            + self.strips.iter().flatten().map(|strips| 4 * strips.elements(capacity)).sum::<usize>()
    }

    pub fn run(&mut self, phases: Range<usize>, rows: Rows) -> Result<()> {
        // From a thread of the pool, work is shared out without waking that pool each time.
        rayon::scope(|_| {
            for phase in phases {
                self.whole.run(2 * phase..2 * phase + 1, rows);
                self.strips[phase].iter().try_for_each(|strips| strips.run(&mut self.whole, rows))?;
                self.whole.run(2 * phase + 1..2 * phase + 2, rows);
            }
            Ok(())
        })
    }
}

impl Strips {
    fn elements(&self, capacity: usize) -> usize {
        let results = self
            .outputs
            .iter()
            .map(|output| output.size.len * if output.size.batched { capacity } else { PARTS });
        let workers = rayon::current_num_threads().min(PARTS);
        workers * Cpu::<f32>::elements_needed(&self.program, self.height) + results.sum::<usize>()
    }

    fn run(&self, whole: &mut Cpu<f32>, rows: Rows) -> Result<()> {
        let share = rows.here.div_ceil(self.height).div_ceil(PARTS).max(1) * self.height;
        let part = |number: usize| {
            self.run_part(whole, number * share..rows.here.min((number + 1) * share), rows.batch)
        };
        let parts: Vec<_> =
            (0..rows.here.div_ceil(share)).into_par_iter().map(part).collect::<Result<_>>()?;
        let mut totals = vec![Vec::new(); self.outputs.len()];
        for part in &parts {
            self.collect(&mut totals, part.iter().map(Vec::as_slice));
        }
        self.outputs.iter().zip(totals).for_each(|(output, total)| whole.write(output.outer, &total));
        Ok(())
    }

    fn run_part(&self, whole: &Cpu<f32>, rows: Range<usize>, batch: usize) -> Result<Vec<Vec<f32>>> {
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let waiting = idle().pop();
        let mut cpu = waiting.map_or_else(|| Cpu::new(self.program.clone(), self.height), Ok)?;
        let mut totals = vec![Vec::new(); self.outputs.len()];
        for first in rows.clone().step_by(self.height) {
            let here = self.height.min(rows.end - first);
            for &Crossing { outer, inner, size } in
                self.inputs.iter().filter(|input| input.size.batched || first == rows.start)
            {
                let offset = outer.offset + if size.batched { first * size.len } else { 0 };
                cpu.write(inner, whole.read(Location { offset, ..outer }, size.for_rows(here)));
            }
            cpu.run(0..1, Rows { here, batch });
            self.collect(
                &mut totals,
                self.outputs.iter().map(|output| cpu.read(output.inner, output.size.for_rows(here))),
            );
        }
        idle().push(cpu);
        Ok(totals)
    }

    /// Appends further rows, and adds further sums.
    fn collect<'a>(&self, totals: &mut [Vec<f32>], more: impl Iterator<Item = &'a [f32]>) {
        for ((output, total), more) in self.outputs.iter().zip(totals).zip(more) {
            match output.size.batched || total.is_empty() {
                true => total.extend_from_slice(more),
                false => total.iter_mut().zip(more).for_each(|(sum, value)| *sum += value),
            }
        }
    }
}

/// Takes the work that gains by strips out of each phase.
fn divide(program: &Program, capacity: usize) -> (Program, Vec<Option<Strips>>) {
    let mut outer = Program { phases: Vec::new(), ..program.clone() };
    let mut last_phase = vec![0; program.tensors.len()];
    for (number, phase) in program.phases.iter().enumerate() {
        phase.iter().flat_map(Instr::tensors_read).for_each(|tensor| last_phase[tensor] = number);
    }
    let mut all = Vec::new();
    for (number, phase) in program.phases.iter().enumerate() {
        let [before, inside, after] = sort(program, phase);
        let mut leaves: Vec<bool> = program
            .tensors
            .iter()
            .zip(&last_phase)
            .map(|(t, &last)| t.location.is_some() || last > number)
            .collect();
        after.iter().flat_map(Instr::tensors_read).for_each(|tensor| leaves[tensor] = true);
        let strips = strips(&mut outer, inside, &leaves, capacity);
        outer.phases.extend(if strips.is_some() { [before, after] } else { [phase.clone(), Vec::new()] });
        all.push(strips);
    }
    (outer, all)
}

/// The instructions that need no rows, those that a strip can run, and those that need all rows first.
fn sort(program: &Program, phase: &[Instr]) -> [Vec<Instr>; 3] {
    let mut sorted = [Vec::new(), Vec::new(), Vec::new()];
    // For each tensor, the first of the three in which it can be read.
    let mut ready = vec![0; program.tensors.len()];
    for instr in phase {
        let over_rows = instr.rows_axis.is_some() && !program.tensors[instr.out].size.batched;
        let own = usize::from(instr.rows_axis.is_some()) + usize::from(over_rows && instr.fold != Fold::Sum);
        let place = instr.tensors_read().map(|tensor| ready[tensor]).fold(own, usize::max);
        ready[instr.out] = if over_rows { 2 } else { place };
        sorted[place].push(instr.clone());
    }
    sorted
}

/// `None` where strips would not pay. Otherwise the tensors that cross get slots in `outer`.
fn strips(outer: &mut Program, inside: Vec<Instr>, leaves: &[bool], capacity: usize) -> Option<Strips> {
    let mut program = Program { tensors: outer.tensors.clone(), ..Program::default() };
    program.tensors.iter_mut().for_each(|tensor| tensor.location = None);
    let mut known = vec![false; program.tensors.len()];
    inside.iter().for_each(|instr| known[instr.out] = true);
    let reads = inside.iter().flat_map(Instr::tensors_read);
    let inputs: Vec<TensorId> =
        reads.filter(|&tensor| !std::mem::replace(&mut known[tensor], true)).collect();
    let outputs: Vec<TensorId> =
        inside.iter().map(|instr| instr.out).filter(|&tensor| leaves[tensor]).collect();
    for &tensor in inputs.iter().chain(&outputs) {
        program.tensors[tensor].location =
            Some(Location::start(program.add_slot(program.tensors[tensor].size)));
    }
    program.phases = vec![inside];

    let shared = Cpu::<f32>::elements_needed(&program, 0);
    let per_row = (Cpu::<f32>::elements_needed(&program, 1) - shared).max(1);
    let height = (STRIP / per_row / LOWEST * LOWEST).max(LOWEST);
    let copied: usize = program.slots.iter().filter(|slot| slot.batched).map(|slot| slot.len).sum();
    if capacity < 2 * height || shared > height * per_row || 2 * copied > per_row {
        return None;
    }
    let mut cross = |&tensor: &TensorId| {
        let size = outer.tensors[tensor].size;
        let location =
            outer.tensors[tensor].location.unwrap_or_else(|| Location::start(outer.add_slot(size)));
        outer.tensors[tensor].location = Some(location);
        Some(Crossing { outer: location, inner: program.tensors[tensor].location?, size })
    };
    let (inputs, outputs) =
        (inputs.iter().filter_map(&mut cross).collect(), outputs.iter().filter_map(&mut cross).collect());
    Some(Strips { program, height, inputs, outputs, idle: Mutex::default() })
}
