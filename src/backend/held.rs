//! The weights that programs only read. They stay the model's own until somebody replaces one.
//!
//! The CPU path reads them where they lie on the host. A GPU has them in [banks](SharedBank) that all its users share,
//! and whoever replaces a weight first takes a copy of its bank.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::backend::gpu::{Gpu, SharedBank};
use crate::base::mapped::Sources;
use crate::base::{Array, Encoding, Result};
use crate::program::banks::{Placement, SharedPlace};
use crate::program::{Location, Program};

/// Clones see each other's changes.
#[derive(Clone)]
pub(crate) struct HeldWeights {
    gpu: Option<Gpu>,
    holdings: Arc<Mutex<Holdings>>,
}

#[derive(Default)]
struct Holdings {
    /// By the names of their slots.
    banks: HashMap<String, Bank>,
    places: Placement,
    /// The present values, by the weights' names.
    values: HashMap<String, Array>,
    /// The same as the device has them, which may be decoded or quantised.
    stored: HashMap<String, Array>,
    changes: u64,
    moves: u64,
    /// Whether an app has had a recorder, through which it can write weights that the host has not seen.
    is_lent: bool,
}

enum Bank {
    Host(Array),
    Shared(Arc<SharedBank>),
    Private(wgpu::Buffer),
}

impl Holdings {
    /// The name of a shared bank's slot, if it has one here.
    fn slot_of(&self, bank: &Arc<SharedBank>) -> Option<&String> {
        let is_it = |held: &Bank| matches!(held, Bank::Shared(held) if Arc::ptr_eq(held, bank));
        self.banks.iter().find(|(_, held)| is_it(held)).map(|(slot, _)| slot)
    }

    fn add_bank(&mut self, bank: Bank) -> String {
        let slot = format!("held weights {}", self.banks.len());
        self.banks.insert(slot.clone(), bank);
        slot
    }

    fn add_on_gpu(&mut self, gpu: &Gpu, weights: &[(&str, Array)]) {
        let tensors = Vec::from_iter(weights.iter().map(|(_, values)| values));
        let is_taken = |bank: &Arc<SharedBank>, offset: usize| {
            let is_there =
                |slot| self.places.values().any(|place| place.slot == slot && place.offset == offset);
            self.slot_of(bank).is_some_and(|slot| is_there(slot.as_str()))
        };
        let places = gpu.banks.place(&tensors, is_taken);
        for ((name, values), (bank, offset)) in weights.iter().zip(places) {
            let len = bank.len;
            let slot = self.slot_of(&bank).cloned().unwrap_or_else(|| self.add_bank(Bank::Shared(bank)));
            self.places
                .insert(name.to_string(), SharedPlace { slot, len, offset, encoding: values.encoding() });
        }
    }
}

impl HeldWeights {
    pub(super) fn new(gpu: Option<Gpu>) -> Self {
        Self { gpu, holdings: Arc::default() }
    }

    fn holdings(&self) -> MutexGuard<'_, Holdings> {
        self.holdings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds the weights whose names are new, each in the encoding beside it. Those that a GPU lacks get banks that they
    /// share with no others.
    pub fn add<'a>(&self, weights: impl Iterator<Item = (&'a str, &'a Array, Encoding)>) -> Result<()> {
        let mut holdings = self.holdings();
        let given = Vec::from_iter(weights.filter(|(name, ..)| !holdings.values.contains_key(*name)));
        let convert = |&(name, values, encoding): &(&'a str, &Array, _)| {
            Ok((name, values.in_encoding(encoding, name)?))
        };
        let new = given.iter().map(convert).collect::<Result<Vec<_>>>()?;
        Sources::of(given.iter().map(|(_, values, _)| values.stored())).require_unchanged()?;
        holdings.values.extend(given.iter().map(|&(name, values, _)| (name.to_owned(), values.clone())));
        holdings.stored.extend(new.iter().map(|(name, values)| (name.to_string(), values.clone())));
        if let Some(gpu) = &self.gpu {
            holdings.add_on_gpu(gpu, &new);
            return Ok(());
        }
        for (name, values) in new {
            let slot = holdings.add_bank(Bank::Host(values.clone()));
            let place = SharedPlace { slot, len: values.count(), offset: 0, encoding: values.encoding() };
            holdings.places.insert(name.to_owned(), place);
        }
        Ok(())
    }

    /// Gives a weight new values in another encoding, and so a new place. All programs must then be compiled again.
    pub fn relocate(&self, name: &str, values: &Array, encoding: Encoding) -> Result<()> {
        let old = self.holdings().values.remove(name);
        let added = self.add([(name, values, encoding)].into_iter());
        let mut holdings = self.holdings();
        match added {
            Ok(()) => {
                holdings.changes += 1;
                holdings.moves += 1;
            }
            Err(_) => holdings.values.extend(old.map(|old| (name.to_owned(), old))),
        }
        added
    }

    /// Rises whenever a weight gets a new place.
    pub fn moves(&self) -> u64 {
        self.holdings().moves
    }

    /// The encoding that a weight has on the device.
    pub fn encoding_of(&self, name: &str) -> Encoding {
        self.holdings().places.get(name).map(|place| place.encoding).unwrap_or_default()
    }

    pub fn placement(&self) -> Placement {
        self.holdings().places.clone()
    }

    /// A weight's present values, as the host knows them.
    pub fn get(&self, name: &str) -> Option<Array> {
        self.holdings().values.get(name).cloned()
    }

    /// The present values of all those in a program's slots, for a machine that has no store.
    pub fn contents_of(&self, program: &Program) -> Vec<(Location, Array)> {
        let holdings = self.holdings();
        let slots = HashMap::<_, _>::from_iter(program.shared.iter().map(|(&slot, name)| (name, slot)));
        let locate = |(name, place): (&String, &SharedPlace)| {
            let location = Location { slot: *slots.get(&place.slot)?, offset: place.offset };
            Some((location, holdings.stored[name].clone()))
        };
        holdings.places.iter().filter_map(locate).collect()
    }

    pub fn lend_to_app(&self) {
        self.holdings().is_lent = true;
    }

    pub fn is_lent(&self) -> bool {
        self.holdings().is_lent
    }

    /// Rises whenever a weight or a bank is replaced.
    pub fn changes(&self) -> u64 {
        self.holdings().changes
    }

    /// Takes a weight's new values, and those as the device stores them. On a GPU, somebody must also write them there.
    pub fn remember(&self, name: &str, values: Array, stored: Array) {
        let holdings = &mut *self.holdings();
        if let Some(Bank::Host(held)) = holdings.banks.get_mut(&holdings.places[name].slot) {
            *held = stored.clone();
        }
        holdings.stored.insert(name.to_owned(), stored);
        holdings.values.insert(name.to_owned(), values);
        holdings.changes += 1;
    }

    pub(super) fn has_slot(&self, slot: &str) -> bool {
        self.holdings().banks.contains_key(slot)
    }

    /// Makes a slot safe to write on a GPU.
    pub(super) fn make_private(&self, slot: &str) -> Result<()> {
        let holdings = &mut *self.holdings();
        if let (Some(gpu), Some(bank)) = (&self.gpu, holdings.banks.get_mut(slot))
            && let Bank::Shared(shared) = bank
        {
            *bank = Bank::Private(shared.copy(gpu)?);
            holdings.changes += 1;
        }
        Ok(())
    }

    pub(super) fn on_host(&self, slot: &str) -> Array {
        let Bank::Host(values) = &self.holdings().banks[slot] else { unreachable!("the store is on a GPU") };
        values.clone()
    }

    pub(super) fn on_gpu(&self, gpu: &Gpu, slot: &str) -> Result<wgpu::Buffer> {
        match &self.holdings().banks[slot] {
            Bank::Shared(bank) => bank.buffer(gpu),
            Bank::Private(buffer) => Ok(buffer.clone()),
            Bank::Host(_) => unreachable!("the store is on the CPU path"),
        }
    }
}
