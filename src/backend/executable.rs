//! One interface to a program on either device, sized to fit that device.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use rayon::prelude::*;

use crate::backend::device::Device;
use crate::backend::gpu::{Gpu, Player};
use crate::backend::plan::Plan;
use crate::backend::sizing::{Constraints, agenda, elements_on_cpu, plan};
use crate::backend::store::{OnCpu, Store};
use crate::base::{Array, Result, room};
use crate::program::{Location, Program, Rows, SlotId};

pub(crate) enum Executable {
    Cpu(Box<OnCpu>),
    Gpu(Box<Player>),
}

impl Executable {
    /// Binds `program` to `store`, with room for `rows` rows or for as many as fit.
    pub fn new(store: &Store, program: &Program, rows: usize, constraints: Constraints) -> Result<Self> {
        store.device.require(constraints.precision)?;
        let Some(gpu) = &store.device.gpu else {
            return Ok(Self::Cpu(Box::new(store.bind_on_cpu(program, agenda(program, rows, constraints)?)?)));
        };
        Self::playing(store, gpu, program, plan(program, rows, constraints, gpu.target(), &gpu.choices)?)
    }

    /// Like [`Executable::new`], with a plan of the caller's choice.
    pub fn playing(store: &Store, gpu: &Gpu, program: &Program, plan: Plan) -> Result<Self> {
        Ok(Self::Gpu(Box::new(store.bind_on_gpu(gpu, program, plan)?)))
    }

    /// The rows that [`Executable::new`] would make room for.
    pub fn capacity_for(
        device: &Device,
        program: &Program,
        rows: usize,
        constraints: Constraints,
    ) -> Result<usize> {
        match &device.gpu {
            Some(gpu) => Ok(plan(program, rows, constraints, gpu.target(), &gpu.choices)?.target.capacity),
            None => Ok(agenda(program, rows, constraints)?.capacity),
        }
    }

    /// The least memory limit under which `rows` rows run at once; `None` if the device cannot bind so many.
    pub fn bytes_for(
        device: &Device,
        program: &Program,
        rows: usize,
        constraints: Constraints,
    ) -> Option<usize> {
        let unlimited = Constraints { memory_limit: Some(usize::MAX - 3), ..constraints };
        let (capacity, elements) = match &device.gpu {
            Some(gpu) => {
                let plan = plan(program, rows, unlimited, gpu.target(), &gpu.choices).ok()?;
                (plan.target.capacity, plan.elements())
            }
            None => {
                let agenda = agenda(program, rows, unlimited).ok()?;
                (agenda.capacity, elements_on_cpu(program, &agenda))
            }
        };
        (capacity == rows).then_some(4 * elements)
    }

    /// The most rows in one run.
    pub fn capacity(&self) -> usize {
        match self {
            Self::Cpu(cpu) => cpu.capacity,
            Self::Gpu(player) => player.plan.target.capacity,
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Cpu(cpu) => cpu.bytes,
            Self::Gpu(player) => player.bytes(),
        }
    }

    /// The kernels that these phases dispatch; none on the CPU.
    pub fn dispatches(&self, phases: Range<usize>) -> usize {
        match self {
            Self::Cpu(_) => 0,
            Self::Gpu(player) => player.plan.dispatches(phases),
        }
    }

    pub fn write(&mut self, location: Location, values: &[f32]) -> Result<()> {
        match self {
            Self::Cpu(cpu) => cpu.with(|cpu| cpu.write(location, values)),
            Self::Gpu(player) => player.write(location, values)?,
        }
        Ok(())
    }

    /// Like [`write`](Self::write), but it does not overtake what an app has recorded and not yet submitted.
    pub fn set(&mut self, location: Location, values: &[f32]) -> Result<()> {
        if let Self::Gpu(player) = self { player.set(location, values) } else { self.write(location, values) }
    }

    /// [Sets](Self::set) several places, so that an app's own shaders see them as soon as that order allows.
    pub fn set_all(&mut self, places: impl IntoIterator<Item = (Location, impl AsRef<[f32]>)>) -> Result<()> {
        places.into_iter().try_for_each(|(location, values)| self.set(location, values.as_ref()))?;
        if let Self::Gpu(player) = self { player.settle() } else { Ok(()) }
    }

    pub fn write_all(&mut self, slots: Vec<(Location, impl AsRef<[f32]>)>) -> Result<()> {
        slots.into_iter().try_for_each(|(location, values)| self.write(location, values.as_ref()))
    }

    pub async fn read(&mut self, location: Location, len: usize) -> Result<Vec<f32>> {
        let keep = |values: Cow<[f32]>| match values {
            Cow::Borrowed(lent) => room::copied(lent),
            Cow::Owned(values) => Ok(values),
        };
        self.read_with(location, len, keep).await?
    }

    /// Hands the values to `take`. The CPU path lends them, and makes no copy.
    pub async fn read_with<T>(
        &mut self,
        location: Location,
        len: usize,
        take: impl FnOnce(Cow<[f32]>) -> T,
    ) -> Result<T> {
        Ok(match self {
            Self::Cpu(cpu) => cpu.with(|cpu| take(cpu.read(location, len).into())),
            Self::Gpu(player) => take(player.read(location, len).await?.into()),
        })
    }

    /// Reads arrays of these shapes. Each read waits for a GPU, so there a slot is read just once.
    pub async fn read_arrays(&mut self, places: &[(Location, Vec<usize>)]) -> Result<Vec<Array>> {
        let len = |shape: &[usize]| shape.iter().product::<usize>();
        let player = match self {
            Self::Gpu(player) => player,
            Self::Cpu(cpu) => {
                return cpu.with(|cpu| {
                    let copy = |(at, shape): &(Location, Vec<usize>)| {
                        Array::new(&shape[..], room::copied(cpu.read(*at, len(shape)))?)
                    };
                    places.par_iter().map(copy).collect()
                });
            }
        };
        let (mut ends, mut slots) = (BTreeMap::<SlotId, usize>::new(), BTreeMap::new());
        for (Location { slot, offset }, shape) in places {
            ends.insert(*slot, ends.get(slot).copied().unwrap_or(0).max(offset + len(shape)));
        }
        for (slot, end) in ends {
            slots.insert(slot, player.read(Location::start(slot), end).await?);
        }
        places
            .iter()
            .map(|(at, shape)| {
                Array::new(&shape[..], room::copied(&slots[&at.slot][at.offset..][..len(shape)])?)
            })
            .collect()
    }

    /// Starts the work queued so far.
    pub fn submit(&mut self) -> Result<()> {
        if let Self::Gpu(player) = self { player.submit() } else { Ok(()) }
    }

    pub fn run(&mut self, phases: Range<usize>, rows: Rows) -> Result<()> {
        match self {
            Self::Cpu(cpu) => cpu.with(|cpu| cpu.run(phases, rows)),
            Self::Gpu(player) => player.run(phases, rows)?,
        }
        Ok(())
    }
}
