//! Lays the temporaries out in a few slabs, reusing space once its tensor is dead.

use std::collections::{BTreeMap, BTreeSet};

use crate::program::lifetimes::last_uses;
use crate::program::{Location, Program, Tensor, TensorId};

/// Offsets are multiples of 256 bytes, which any device can bind.
pub(crate) const ALIGNMENT: usize = 64;

/// Places are (slab, offset), in elements.
pub(crate) struct Slabs {
    limit: usize,
    /// How much of each slab has ever been in use.
    pub lens: Vec<usize>,
    by_place: BTreeMap<(usize, usize), usize>,
    by_len: BTreeSet<(usize, (usize, usize))>,
}

impl Slabs {
    pub fn new(limit: usize) -> Self {
        Self {
            limit: limit / ALIGNMENT * ALIGNMENT,
            lens: Vec::new(),
            by_place: BTreeMap::new(),
            by_len: BTreeSet::new(),
        }
    }

    /// A single slab, as long as is needed.
    pub fn unlimited() -> Self {
        Self::new(usize::MAX / 2)
    }

    /// Finds each of `tensors` a place, given those that each step of each phase touches. The slabs are numbered
    /// after the program's slots.
    pub fn lay_out(
        &mut self,
        program: &Program,
        tensors: &[Tensor],
        phases: &[Vec<Vec<TensorId>>],
        len: impl Fn(&Tensor) -> usize,
    ) -> Vec<Location> {
        let uses = phases.iter().map(|steps| steps.iter().map(|step| step.iter().copied()));
        let mut taken = vec![None; tensors.len()];
        for (step, dying) in phases.iter().flatten().zip(last_uses(tensors.len(), uses, program)) {
            for &tensor in step.iter().filter(|&&tensor| tensors[tensor].location.is_none()) {
                taken[tensor].get_or_insert_with(|| self.take(len(&tensors[tensor])));
            }
            for (tensor, place) in dying.into_iter().filter_map(|tensor| Some((tensor, taken[tensor]?))) {
                self.release(place, len(&tensors[tensor]));
            }
        }
        let in_slab = |(slab, offset)| Location { slot: program.slots.len() + slab, offset };
        let places = tensors.iter().zip(taken);
        places.map(|(tensor, place)| tensor.location.unwrap_or(in_slab(place.unwrap_or_default()))).collect()
    }

    /// Takes the smallest gap that fits.
    pub fn take(&mut self, len: usize) -> (usize, usize) {
        let len = len.next_multiple_of(ALIGNMENT);
        let (gap, place) = self.by_len.range((len, (0, 0))..).next().copied().unwrap_or_else(|| {
            self.lens.push(0);
            (self.limit.max(len), (self.lens.len() - 1, 0))
        });
        self.close(place);
        if gap > len {
            self.open((place.0, place.1 + len), gap - len);
        }
        self.lens[place.0] = self.lens[place.0].max(place.1 + len);
        place
    }

    pub fn release(&mut self, mut place: (usize, usize), len: usize) {
        let mut len = len.next_multiple_of(ALIGNMENT);
        len += self.close((place.0, place.1 + len));
        if let Some((&before, &gap)) = self.by_place.range((place.0, 0)..place).next_back()
            && before.1 + gap == place.1
        {
            len += self.close(before);
            place = before;
        }
        self.open(place, len);
    }

    fn open(&mut self, place: (usize, usize), len: usize) {
        self.by_place.insert(place, len);
        self.by_len.insert((len, place));
    }

    /// Removes the gap that starts at `place`, if there is one, and returns its length.
    fn close(&mut self, place: (usize, usize)) -> usize {
        let len = self.by_place.remove(&place).unwrap_or(0);
        self.by_len.remove(&(len, place));
        len
    }
}
