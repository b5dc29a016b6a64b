//! A step's results in buckets, which a team sums while the later sweeps run.
//!
//! The sweeps finish the last layers first, so the buckets go from the end of the gradients to their start. They follow
//! from the trained parameters alone, and so are the same in each process, whatever its device.

use crate::program::{Location, Program};
use crate::system::System;

/// A bucket is closed once it has this many values, which is 2 MiB.
const FULL: usize = 1 << 19;

#[derive(Default)]
pub(super) struct Bucket {
    /// Its stretches, each with its length.
    pub places: Vec<(Location, usize)>,
    /// Where the sweeps are cut for it: the phases before this one fill it.
    pub ready: Option<usize>,
}

impl Bucket {
    pub fn len(&self) -> usize {
        self.places.iter().map(|(_, len)| len).sum()
    }

    fn holds(&self, at: Location) -> bool {
        self.places.iter().any(|(start, len)| {
            start.slot == at.slot && (start.offset..start.offset + len).contains(&at.offset)
        })
    }
}

/// The last one is not full, and has room for the step's other results.
pub(super) fn of(system: &System) -> Vec<Bucket> {
    let (mut buckets, mut open) = (Vec::new(), Bucket::default());
    for (_, own) in system.trained.iter().rev() {
        let at = own.within(&system.gradients);
        let after = open.places.pop_if(|(next, _)| *next == at.plus(own.len));
        open.places.push((at, own.len + after.map_or(0, |(_, len)| len)));
        if open.len() >= FULL {
            buckets.push(std::mem::take(&mut open));
        }
    }
    buckets.push(open);
    buckets
}

/// Cuts the program's last phase, which has the sweeps, behind each full bucket. Returns how many phases that adds.
pub(super) fn cut_sweeps(program: &mut Program, buckets: &mut [Bucket]) -> usize {
    let (before, full) = (program.phases.len(), buckets.len() - 1);
    for bucket in &mut buckets[..full] {
        let rest = program.phases.last_mut().expect("a program has a phase");
        let last = rest
            .iter()
            .rposition(|instr| program.tensors[instr.out].location.is_some_and(|at| bucket.holds(at)));
        let later = rest.split_off(last.map_or(0, |last| last + 1));
        bucket.ready = Some(program.phases.len());
        program.phases.push(later);
    }
    program.phases.len() - before
}
