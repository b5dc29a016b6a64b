//! State apart from code: one copy of the weights and of the optimizer's state on a device.
//!
//! A program names the slots that it shares. The first program to name one makes and fills it, and
//! any later one is bound to it as it then stands.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::backend::cpu::{Agenda, Aligned, Cpu};
use crate::backend::device::Device;
use crate::backend::gpu::{DeferredWrites, Gpu, Player};
use crate::backend::plan::Plan;
use crate::base::{Error, Result};
use crate::program::{Program, SlotId};

/// Clones share the state.
#[derive(Clone)]
pub(crate) struct Store {
    pub device: Device,
    shelves: Arc<Mutex<Shelves>>,
}

#[derive(Default)]
struct Shelves {
    lens: HashMap<String, usize>,
    on_gpu: HashMap<String, wgpu::Buffer>,
    on_cpu: HashMap<String, Aligned>,
    deferred: Arc<Mutex<DeferredWrites>>,
}

impl Shelves {
    /// The slots of `program` that the store holds already, with their names.
    fn held<'a>(&self, program: &'a Program) -> Result<BTreeMap<SlotId, &'a str>> {
        let mut held = BTreeMap::new();
        for (&slot, name) in &program.shared {
            let (Some(&stored), needed) = (self.lens.get(name), program.slots[slot].len) else { continue };
            if stored != needed {
                return Err(Error::Model(format!(
                    "the device holds {stored} numbers as {name}, not {needed}"
                )));
            }
            held.insert(slot, name.as_str());
        }
        Ok(held)
    }
}

impl Store {
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), shelves: Arc::default() }
    }

    fn shelves(&self) -> MutexGuard<'_, Shelves> {
        self.shelves.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn bind_on_gpu(&self, gpu: &Gpu, program: &Program, plan: Plan) -> Result<Player> {
        let mut shelves = self.shelves();
        let held =
            shelves.held(program)?.into_iter().map(|(slot, name)| (slot, shelves.on_gpu[name].clone()));
        let player = Player::new(gpu, plan, &program.contents, &held.collect(), shelves.deferred.clone())?;
        for (&slot, name) in &program.shared {
            shelves.lens.insert(name.clone(), program.slots[slot].len);
            shelves.on_gpu.insert(name.clone(), player.buffers[slot].clone());
        }
        Ok(player)
    }

    pub(super) fn bind_on_cpu(&self, program: &Program, agenda: Agenda) -> Result<OnCpu> {
        let mut shelves = self.shelves();
        let held = shelves.held(program)?;
        let mut own = program.clone();
        held.keys().for_each(|&slot| own.slots[slot].len = 0);
        own.contents.retain(|(location, _)| !held.contains_key(&location.slot));
        let (capacity, mut cpu) = (agenda.capacity, Cpu::new(&own, agenda)?);
        let bytes = cpu.bytes() + held.keys().map(|&slot| 4 * program.slots[slot].len).sum::<usize>();
        for (&slot, name) in program.shared.iter().filter(|(slot, _)| !held.contains_key(slot)) {
            shelves.lens.insert(name.clone(), program.slots[slot].len);
            shelves.on_cpu.insert(name.clone(), std::mem::take(cpu.slot_mut(slot)));
        }
        Ok(OnCpu { cpu, capacity, bytes, store: self.clone(), shared: own.shared })
    }
}

/// A program on the CPU path, which borrows its shared slots from the store while it works.
pub(crate) struct OnCpu {
    cpu: Cpu,
    pub capacity: usize,
    pub bytes: usize,
    store: Store,
    shared: BTreeMap<SlotId, String>,
}

impl OnCpu {
    pub(super) fn with<T>(&mut self, work: impl FnOnce(&mut Cpu) -> T) -> T {
        let mut shelves = self.store.shelves();
        let mut exchange = |cpu: &mut Cpu| {
            for (&slot, name) in &self.shared {
                let shelf = shelves.on_cpu.get_mut(name).expect("binding has filled the shelf");
                std::mem::swap(cpu.slot_mut(slot), shelf);
            }
        };
        exchange(&mut self.cpu);
        let result = work(&mut self.cpu);
        exchange(&mut self.cpu);
        result
    }
}
