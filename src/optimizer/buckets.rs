//! A step's results in buckets, which a team sums while the later sweeps run.
//!
//! The sweeps finish the last layers first, so the buckets go from the end of the gradients to their start. They follow
//! from the trained parameters alone, and so are the same in each process, whatever its device.

use crate::program::{Location, Program, Stage};
use crate::system::System;

/// A bucket is closed once it has this many values, which is 2 MiB.
const FULL: usize = 1 << 19;

#[derive(Default)]
pub(crate) struct Bucket {
    /// Its stretches, each with its length.
    pub places: Vec<(Location, usize)>,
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
pub(crate) fn of(system: &System) -> Vec<Bucket> {
    let mut buckets = Vec::new();
    let mut open = Bucket::default();
    for (_, stretch) in system.trained.iter().rev() {
        let at = stretch.within(&system.gradients);
        let after = open.places.pop_if(|(next, _)| *next == at.plus(stretch.len));
        open.places.push((at, stretch.len + after.map_or(0, |(_, len)| len)));
        if open.len() >= FULL {
            buckets.push(std::mem::take(&mut open));
        }
    }
    buckets.push(open);
    buckets
}

/// Cuts the program's last phase, which has the sweeps, behind each full bucket. [`Stage::Sweeps`] of a bucket's
/// number then finishes that bucket.
pub(crate) fn cut_sweeps(program: &mut Program, buckets: &[Bucket]) {
    for (number, bucket) in buckets[..buckets.len() - 1].iter().enumerate() {
        let rest = program.phases.last_mut().expect("a program has a phase");
        let last = rest
            .iter()
            .rposition(|instr| program.tensors[instr.out].location.is_some_and(|at| bucket.holds(at)));
        let later = rest.split_off(last.map_or(0, |last| last + 1));
        program.add_phase(Stage::Sweeps(number + 1), later);
    }
}
