//! State apart from code: what outlives a program on a device.
//!
//! A program names the slots that it shares. Some are [held weights](HeldWeights). The others, such as trained weights
//! and an optimizer's state, are made and filled by the first program to name them, and any later one is bound to
//! them as they then stand.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::backend::cpu::{Agenda, Aligned, Cpu};
use crate::backend::device::Device;
use crate::backend::gpu::{DeferredWrites, Gpu, Player};
use crate::backend::held::HeldWeights;
use crate::backend::plan::Plan;
use crate::backend::sizing::Footprint;
use crate::base::{Error, Result};
use crate::program::{Program, SlotId};

/// Clones share the state.
#[derive(Clone)]
pub(crate) struct Store {
    pub device: Device,
    pub weights: HeldWeights,
    shelves: Arc<Mutex<Shelves>>,
    deferred: Arc<Mutex<DeferredWrites>>,
    /// Once an allocation has failed: the most bytes to try from now on.
    ceiling: Arc<Mutex<Option<usize>>>,
}

#[derive(Default)]
struct Shelves {
    lens: HashMap<String, usize>,
    on_gpu: HashMap<String, wgpu::Buffer>,
    on_cpu: HashMap<String, Aligned>,
}

/// Some of a program's shared slots, with their names.
pub(super) type NamedSlots = BTreeMap<SlotId, String>;

impl Shelves {
    /// Those of these slots that an earlier program has filled.
    fn filled(&self, program: &Program, slots: &NamedSlots) -> Result<NamedSlots> {
        let mut filled = NamedSlots::new();
        for (&slot, name) in slots {
            let Some(&stored) = self.lens.get(name) else { continue };
            let needed = program.slots[slot].len;
            if stored != needed {
                return Err(Error::Model(format!(
                    "the device holds {stored} numbers as {name}, not {needed}"
                )));
            }
            filled.insert(slot, name.clone());
        }
        Ok(filled)
    }
}

impl Store {
    pub fn new(device: &Device) -> Self {
        let weights = HeldWeights::new(device.gpu.clone());
        Self {
            device: device.clone(),
            weights,
            shelves: Arc::default(),
            deferred: Arc::default(),
            ceiling: Arc::default(),
        }
    }

    /// One with the same held weights, and nothing else in common.
    pub fn with_same_weights(&self) -> Self {
        Self { shelves: Arc::default(), ..self.clone() }
    }

    pub fn ceiling(&self) -> Option<usize> {
        *self.ceiling.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For when the device has refused a plan: the next may have half of what it could do without.
    pub(super) fn lower_ceiling(&self, refused: Footprint) {
        let words = refused.fixed_words.midpoint(refused.words.saturating_sub(1));
        *self.ceiling.lock().unwrap_or_else(PoisonError::into_inner) = Some(words.saturating_mul(4));
    }

    fn shelves(&self) -> MutexGuard<'_, Shelves> {
        self.shelves.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A program's slots of held weights, and its other shared ones.
    pub(super) fn slots_of(&self, program: &Program) -> (NamedSlots, NamedSlots) {
        program.shared.clone().into_iter().partition(|(_, name)| self.weights.has_slot(name))
    }

    pub(super) fn bind_on_gpu(&self, gpu: &Gpu, program: &Program, plan: Plan) -> Result<Player> {
        let (held, state) = self.slots_of(program);
        let mut shelves = self.shelves();
        let filled = shelves.filled(program, &state)?;
        let mut buffers =
            HashMap::from_iter(filled.iter().map(|(&slot, name)| (slot, shelves.on_gpu[name].clone())));
        for (slot, name) in held {
            buffers.insert(slot, self.weights.on_gpu(gpu, &name)?);
        }
        let player = Player::new(gpu, plan, &program.contents, &buffers, self.deferred.clone())?;
        for (slot, name) in state {
            shelves.lens.insert(name.clone(), program.slots[slot].len);
            shelves.on_gpu.insert(name, player.buffers[slot].clone());
        }
        Ok(player)
    }

    pub(super) fn bind_on_cpu(&self, program: &Program, agenda: Agenda) -> Result<OnCpu> {
        let (held, state) = self.slots_of(program);
        let mut shelves = self.shelves();
        let filled = shelves.filled(program, &state)?;
        let elsewhere = || held.keys().chain(filled.keys());
        let mut rest = program.clone();
        elsewhere().for_each(|&slot| rest.slots[slot].len = 0);
        rest.contents.retain(|(location, _)| !filled.contains_key(&location.slot));

        let capacity = agenda.capacity;
        let mut cpu = Cpu::new(&rest, agenda)?;
        let bytes = cpu.bytes() + elsewhere().map(|&slot| 4 * program.words_of(slot, 1)).sum::<usize>();
        for (&slot, name) in state.iter().filter(|(slot, _)| !filled.contains_key(slot)) {
            shelves.lens.insert(name.clone(), program.slots[slot].len);
            shelves.on_cpu.insert(name.clone(), std::mem::take(cpu.slot_mut(slot)));
        }
        Ok(OnCpu { cpu, capacity, bytes, store: self.clone(), state })
    }
}

/// A program on the CPU path, which borrows its shared slots from the store while it works.
pub(super) struct OnCpu {
    pub cpu: Cpu,
    pub capacity: usize,
    pub bytes: usize,
    store: Store,
    state: NamedSlots,
}

impl OnCpu {
    pub fn with<T>(&mut self, work: impl FnOnce(&mut Cpu) -> T) -> Result<T> {
        self.cpu.regain()?;
        let mut shelves = self.store.shelves();
        let mut exchange = |cpu: &mut Cpu| {
            for (&slot, name) in &self.state {
                let shelf = shelves.on_cpu.get_mut(name).expect("binding has filled the shelf");
                std::mem::swap(cpu.slot_mut(slot), shelf);
            }
        };
        exchange(&mut self.cpu);
        let result = work(&mut self.cpu);
        exchange(&mut self.cpu);
        Ok(result)
    }
}
