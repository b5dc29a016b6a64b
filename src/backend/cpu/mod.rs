//! The CPU path: runs a program in `f32`, with SIMD, on all cores.
//!
//! [`prepare`] rewrites the program, and [`schedule`] gathers its instructions into jobs. Most jobs are a
//! [`group`], which takes a few lines at a time through several instructions while they stay in the cache.
//! Sums are cut by their shapes alone, so the results have the same bits on any number of threads.

mod formula;
mod functions;
mod group;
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

use crate::base::{Error, Result};
use crate::program::{Location, Program, Rows, SlotId};
use places::{Aligned, Memory};
use schedule::Schedule;

/// Work of fewer cycles than this is not worth handing to another thread.
const TASK: usize = 1 << 15;

pub(crate) struct Cpu {
    slots: Vec<Vec<f32>>,
    /// Holds the temporaries that pass from job to job.
    arena: Aligned,
    schedule: Schedule,
}

impl Cpu {
    pub fn new(program: &Program, capacity: usize) -> Result<Self> {
        let schedule = Schedule::new(program, capacity);
        let slots = program.slots.iter().map(|slot| zeros(slot.for_rows(capacity))).collect::<Result<_>>()?;
        let mut cpu = Self { slots, arena: Aligned::zeros(schedule.arena)?, schedule };
        program.contents.iter().for_each(|(location, values)| cpu.write(*location, values.values()));
        Ok(cpu)
    }

    /// The memory that `program` takes, in elements.
    pub fn elements_needed(program: &Program, capacity: usize) -> usize {
        let slots = program.slots.iter().map(|slot| slot.for_rows(capacity));
        slots.fold(Schedule::new(program, capacity).elements(), usize::saturating_add)
    }

    pub fn bytes(&self) -> usize {
        4 * (self.slots.iter().map(Vec::len).sum::<usize>() + self.schedule.elements())
    }

    pub fn slot_mut(&mut self, slot: SlotId) -> &mut Vec<f32> {
        &mut self.slots[slot]
    }

    pub fn write(&mut self, location: Location, values: &[f32]) {
        self.slots[location.slot][location.offset..][..values.len()].copy_from_slice(values);
    }

    pub fn read(&self, location: Location, len: usize) -> &[f32] {
        &self.slots[location.slot][location.offset..][..len]
    }

    pub fn run(&mut self, phases: Range<usize>, rows: Rows) {
        let buffers = self.slots.iter_mut().map(Vec::as_mut_slice).chain([&mut self.arena[..]]);
        let (memory, schedule) = (Memory::new(buffers), &self.schedule);
        // From a thread of the pool, work is shared out without waking that pool each time.
        rayon::scope(|_| {
            for wave in schedule.phases[phases].iter().flatten() {
                // SAFETY: the schedule puts jobs in one wave only if none reads what another writes, and
                // gives all that a wave touches places of their own. No other wave is running.
                let run = |job: &schedule::Job| unsafe { job.run(&memory, &schedule.places, rows) };
                match wave.cycles < 2 * TASK {
                    true => wave.jobs.iter().for_each(run),
                    false => wave.jobs.par_iter().for_each(run),
                }
            }
        });
    }
}

fn zeros<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| {
        Error::OutOfMemory(format!("{} bytes were refused", len.saturating_mul(size_of::<T>())))
    })
}
