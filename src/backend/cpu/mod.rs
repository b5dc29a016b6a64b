//! The CPU path: runs a program in `f32`, with SIMD, on all cores.
//!
//! [`prepare`] rewrites the program, and [`schedule`] gathers its instructions into jobs. Most jobs are a
//! [`group`], which takes a few lines at a time through several instructions while they stay in the cache.
//! Sums are cut by their shapes alone, so the results have the same bits on any number of threads.

mod attention;
mod blocks;
mod decode;
mod finish;
mod formula;
mod functions;
mod group;
mod job;
mod loops;
mod matrix;
mod packing;
mod places;
mod prepare;
mod product;
mod relay;
mod scatter;
mod schedule;
mod tile;
mod walk;

use std::ops::Range;

use rayon::prelude::*;

use crate::base::{Array, Result};
use crate::program::{Cycles, Location, Program, Rows, SlotId};
pub(super) use places::Aligned;
pub(super) use places::LINE;
use places::Memory;
pub(crate) use schedule::Agenda;

/// Work of fewer cycles than this is not worth handing to another thread.
const TASK: usize = 1 << 15;

pub(crate) struct Cpu {
    slots: Vec<Aligned>,
    /// For each slot, any array that is read in its place.
    lent: Vec<Option<Array>>,
    /// Whether each slot starts with something else than zeros.
    has_contents: Vec<bool>,
    /// Holds the temporaries that pass from job to job.
    arena: Aligned,
    /// The lengths of the memory that has been given back.
    released: Vec<usize>,
    schedule: Agenda,
    cycles: Cycles,
}

impl Cpu {
    pub fn new(program: &Program, schedule: Agenda) -> Result<Self> {
        let slots = program
            .slots
            .iter()
            .map(|slot| Aligned::zeros(slot.for_rows(schedule.capacity)))
            .collect::<Result<_>>()?;
        let lent = vec![None; program.slots.len()];
        let mut has_contents = vec![false; program.slots.len()];
        program.contents.iter().for_each(|(location, _)| has_contents[location.slot] = true);
        let mut cpu = Self {
            has_contents,
            slots,
            lent,
            arena: Aligned::zeros(schedule.arena)?,
            released: Vec::new(),
            schedule,
            cycles: program.cycles.clone(),
        };
        program.contents.iter().for_each(|(location, values)| cpu.write(*location, values.values()));
        Ok(cpu)
    }

    /// Gives back the memory of all that a run has written, until [`regain`](Self::regain).
    pub(super) fn release(&mut self) {
        if self.released.is_empty() {
            self.released = self.written().map(|memory| std::mem::take(memory).len()).collect();
        }
    }

    /// Fills what was released with zeros.
    pub(super) fn regain(&mut self) -> Result<()> {
        if !self.released.is_empty() {
            let fresh = self.released.iter().map(|&len| Aligned::zeros(len)).collect::<Result<Vec<_>>>()?;
            self.written().zip(fresh).for_each(|(memory, fresh)| *memory = fresh);
            self.released.clear();
        }
        Ok(())
    }

    fn written(&mut self) -> impl Iterator<Item = &mut Aligned> {
        let slots = self.slots.iter_mut().zip(&self.has_contents).filter(|(_, has_contents)| !**has_contents);
        slots.map(|(slot, _)| slot).chain([&mut self.arena])
    }

    pub fn bytes(&self) -> usize {
        4 * (self.slots.iter().map(|slot| slot.len()).sum::<usize>() + self.schedule.elements())
    }

    pub(super) fn slot_mut(&mut self, slot: SlotId) -> &mut Aligned {
        &mut self.slots[slot]
    }

    /// Has a slot that is never written lie in this array.
    pub(super) fn lend(&mut self, slot: SlotId, values: Array) {
        self.lent[slot] = Some(values);
    }

    pub fn write(&mut self, location: Location, values: &[f32]) {
        self.slots[location.slot][location.offset..][..values.len()].copy_from_slice(values);
    }

    pub fn read(&self, location: Location, len: usize) -> &[f32] {
        let slot = self.lent[location.slot].as_ref().map_or(&self.slots[location.slot][..], Array::values);
        &slot[location.offset..][..len]
    }

    pub fn run(&mut self, phases: Range<usize>, rows: Rows) {
        let mut memory = Memory::default();
        for (slot, lent) in self.slots.iter_mut().zip(&self.lent) {
            match lent {
                Some(array) => memory.add_read_only(array),
                None => memory.add(slot),
            }
        }
        memory.add(&mut self.arena);
        let schedule = &self.schedule;
        // From a thread of the pool, work is shared out without waking that pool each time.
        rayon::scope(|_| {
            for wave in
                self.cycles.order(phases, rows.labels).into_iter().flat_map(|phase| &schedule.phases[phase])
            {
                // SAFETY: the schedule puts jobs in one wave only if none reads what another writes, and
                // gives all that a wave touches places of their own. No other wave is running.
                let run = |job: &job::CpuJob| unsafe { job.run(&memory, &schedule.places, rows) };
                match wave.cycles < 2 * TASK {
                    true => wave.jobs.iter().for_each(run),
                    false => wave.jobs.par_iter().with_max_len(wave.jobs.len().div_ceil(64)).for_each(run),
                }
            }
        });
    }
}
