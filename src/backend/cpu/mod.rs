//! The CPU path: runs a program in `f32`, with SIMD, on all cores.
//!
//! [`prepare`] rewrites the program, and [`schedule`] gathers its instructions into jobs. Most jobs are a
//! [`group`], which takes a few lines at a time through several instructions while they stay in the cache.
//! Sums are cut by their shapes alone, so the results have the same bits on any number of threads.

mod formula;
mod functions;
mod group;
mod job;
mod loops;
mod matrix;
mod places;
mod prepare;
mod product;
mod scatter;
mod schedule;
mod tile;
mod walk;

use std::ops::Range;

use rayon::prelude::*;

use crate::base::Result;
use crate::program::{Cycle, Location, Program, Rows, SlotId};
pub(super) use places::Aligned;
use places::Memory;
pub(crate) use schedule::Agenda;

/// Work of fewer cycles than this is not worth handing to another thread.
const TASK: usize = 1 << 15;

pub(crate) struct Cpu {
    slots: Vec<Aligned>,
    /// Holds the temporaries that pass from job to job.
    arena: Aligned,
    schedule: Agenda,
    cycle: Cycle,
}

impl Cpu {
    pub fn new(program: &Program, schedule: Agenda) -> Result<Self> {
        let slots = program
            .slots
            .iter()
            .map(|slot| Aligned::zeros(slot.for_rows(schedule.capacity)))
            .collect::<Result<_>>()?;
        let mut cpu =
            Self { slots, arena: Aligned::zeros(schedule.arena)?, schedule, cycle: program.cycle.clone() };
        program.contents.iter().for_each(|(location, values)| cpu.write(*location, values.values()));
        Ok(cpu)
    }

    pub fn bytes(&self) -> usize {
        4 * (self.slots.iter().map(|slot| slot.len()).sum::<usize>() + self.schedule.elements())
    }

    pub(super) fn slot_mut(&mut self, slot: SlotId) -> &mut Aligned {
        &mut self.slots[slot]
    }

    pub fn write(&mut self, location: Location, values: &[f32]) {
        self.slots[location.slot][location.offset..][..values.len()].copy_from_slice(values);
    }

    pub fn read(&self, location: Location, len: usize) -> &[f32] {
        &self.slots[location.slot][location.offset..][..len]
    }

    pub fn run(&mut self, phases: Range<usize>, rows: Rows) {
        let buffers = self.slots.iter_mut().chain([&mut self.arena]).map(|buffer| &mut buffer[..]);
        let (memory, schedule) = (Memory::new(buffers), &self.schedule);
        // From a thread of the pool, work is shared out without waking that pool each time.
        rayon::scope(|_| {
            for wave in self.cycle.order(phases).flat_map(|phase| &schedule.phases[phase]) {
                // SAFETY: the schedule puts jobs in one wave only if none reads what another writes, and
                // gives all that a wave touches places of their own. No other wave is running.
                let run = |job: &job::Job| unsafe { job.run(&memory, &schedule.places, rows) };
                match wave.cycles < 2 * TASK {
                    true => wave.jobs.iter().for_each(run),
                    false => wave.jobs.par_iter().with_max_len(wave.jobs.len().div_ceil(64)).for_each(run),
                }
            }
        });
    }
}
