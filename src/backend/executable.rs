//! One interface to a program on either device, sized to fit that device.

use std::collections::BTreeMap;

use rayon::prelude::*;

use crate::backend::cpu::Agenda;
use crate::backend::gpu::{Gpu, Player};
use crate::backend::held::HeldWeights;
use crate::backend::plan::Plan;
use crate::backend::sizing::{Constraints, Fitted, Misfit, agenda, plan};
use crate::backend::store::{NamedSlots, OnCpu, Store};
use crate::backend::trust::trusted_plan;
use crate::base::mapped::Sources;
use crate::base::{Array, Encoding, Error, Result, room};
use crate::program::{Location, Program, Rows, SlotId, StageMap, Stages};

/// The CPU path copies fewer elements than this on one thread.
const SMALL_COPY: usize = 1 << 16;

pub(crate) struct Executable {
    backend: Backend,
    pub stages: StageMap,
    /// The operations of a step that form activations again.
    pub repeated_flops: f64,
    weights: HeldWeights,
    /// The slots of those, and the count of their [changes](HeldWeights::changes) that it has followed.
    held: NamedSlots,
    followed: Option<u64>,
    /// The count of their [moves](HeldWeights::moves) when it was made.
    moves: u64,
    /// The mapped files that the CPU path reads them in.
    sources: Sources,
}

pub(crate) enum Prepared {
    Cpu(Agenda),
    Gpu(Plan),
}

enum Backend {
    Cpu(Box<OnCpu>),
    Gpu(Box<Player>),
}

impl Executable {
    /// Binds `program` to `store`, with room for `rows` rows or for as many as fit.
    pub fn new(store: &Store, program: &Program, rows: usize, constraints: Constraints) -> Result<Self> {
        Self::bind(store, program, Self::prepare(store, program, rows, constraints)?)
    }

    /// The first half of that, which takes no memory on the device.
    pub fn prepare(
        store: &Store,
        program: &Program,
        rows: usize,
        constraints: Constraints,
    ) -> Result<Fitted<Prepared>, Misfit> {
        store.device.require(constraints.precision)?;
        let constraints = Constraints { budget: store.device.budget(), ..constraints }.below(store.ceiling());
        let Some(gpu) = &store.device.gpu else {
            return Ok(agenda(program, rows, constraints)?.map(Prepared::Cpu));
        };
        let planned = trusted_plan(gpu, |target| plan(program, rows, constraints, target, &gpu.choices))?;
        Ok(planned.map(Prepared::Gpu))
    }

    /// The second half. If the device is out of memory, the store's next plans are smaller.
    pub fn bind(
        store: &Store,
        program: &Program,
        Fitted { made, footprint }: Fitted<Prepared>,
    ) -> Result<Self> {
        let bound = match (made, &store.device.gpu) {
            (Prepared::Gpu(plan), Some(gpu)) => Self::playing(store, gpu, program, plan),
            (Prepared::Gpu(_), None) => unreachable!("a plan is made for a GPU"),
            (Prepared::Cpu(agenda), _) => store
                .bind_on_cpu(program, agenda)
                .and_then(|cpu| Self::on(Backend::Cpu(Box::new(cpu)), store, program)),
        };
        if let Err(Error::OutOfMemory(_)) = bound {
            store.lower_ceiling(footprint);
        }
        Ok(Self { repeated_flops: footprint.repeated_flops, ..bound? })
    }

    /// Like [`Executable::new`], with a plan of the caller's choice.
    pub fn playing(store: &Store, gpu: &Gpu, program: &Program, plan: Plan) -> Result<Self> {
        Self::on(Backend::Gpu(Box::new(store.bind_on_gpu(gpu, program, plan)?)), store, program)
    }

    fn on(backend: Backend, store: &Store, program: &Program) -> Result<Self> {
        Sources::of(program.contents.iter().map(|(_, values)| values.stored())).require_unchanged()?;
        let (held, _) = store.slots_of(program);
        Ok(Self {
            backend,
            stages: program.stages.clone(),
            weights: store.weights.clone(),
            held,
            repeated_flops: 0.0,
            followed: None,
            moves: store.weights.moves(),
            sources: Sources::default(),
        })
    }

    /// Whether some weight has moved since it was made.
    pub fn is_stale(&self) -> bool {
        self.moves != self.weights.moves()
    }

    /// The most rows in one run.
    pub fn capacity(&self) -> usize {
        match &self.backend {
            Backend::Cpu(cpu) => cpu.capacity,
            Backend::Gpu(player) => player.plan.target.capacity,
        }
    }

    pub fn bytes(&self) -> usize {
        match &self.backend {
            Backend::Cpu(cpu) => cpu.bytes,
            Backend::Gpu(player) => player.bytes(),
        }
    }

    /// `None` on the CPU path.
    pub fn player(&self) -> Option<&Player> {
        if let Backend::Gpu(player) = &self.backend { Some(player) } else { None }
    }

    pub fn player_mut(&mut self) -> Option<&mut Player> {
        if let Backend::Gpu(player) = &mut self.backend { Some(player) } else { None }
    }

    /// The kernels that these stages dispatch; none on the CPU.
    pub fn dispatches(&self, stages: Stages) -> usize {
        self.player().map_or(0, |player| player.plan.dispatches(self.stages.phases(stages)))
    }

    /// Binds the held weights anew, if any has been replaced.
    pub fn follow_weights(&mut self) -> Result<()> {
        let changes = Some(self.weights.changes());
        if self.followed == changes {
            return Ok(());
        }
        if self.is_stale() {
            return Err(Error::Options(
                "a weight has changed its encoding, so the batch must be given again".to_owned(),
            ));
        }
        let Self { backend, weights, held, sources, .. } = self;
        match backend {
            Backend::Cpu(on_cpu) => {
                let arrays = Vec::from_iter(held.values().map(|name| weights.on_host(name)));
                *sources = Sources::of(arrays.iter().map(Array::stored));
                held.keys().zip(arrays).for_each(|(&slot, values)| on_cpu.cpu.lend(slot, values));
            }
            Backend::Gpu(player) => {
                let buffers = held.iter().map(|(&slot, name)| Ok((slot, weights.on_gpu(&player.gpu, name)?)));
                player.rebind(buffers.collect::<Result<_>>()?)?;
            }
        }
        self.followed = changes;
        Ok(())
    }

    /// Makes sure that writing to a slot on a GPU changes no weights that others read.
    pub fn make_private(&mut self, slot: SlotId) -> Result<()> {
        self.held.get(&slot).map_or(Ok(()), |name| self.weights.make_private(name))?;
        self.follow_weights()
    }

    /// Replaces the held weight of this name, which lies at `location`.
    pub fn set_weight(&mut self, name: &str, location: Location, values: Array) -> Result<()> {
        let encoding = self.weights.encoding_of(name);
        let stored = values.in_encoding(encoding, name)?;
        if self.player().is_some() {
            self.make_private(location.slot)?;
        }
        match self.player_mut() {
            None => {}
            Some(_) if encoding == Encoding::F32 => self.set_all([(location, stored.values())])?,
            Some(player) => {
                player.write(
                    Location { offset: encoding.words(location.offset), ..location },
                    stored.stored(),
                )?;
            }
        }
        self.weights.remember(name, values, stored);
        Ok(())
    }

    pub fn write(&mut self, location: Location, values: &[f32]) -> Result<()> {
        match &mut self.backend {
            Backend::Cpu(cpu) => cpu.with(|cpu| cpu.write(location, values))?,
            Backend::Gpu(player) => player.write(location, values)?,
        }
        Ok(())
    }

    /// Like [`write`](Self::write), but it does not overtake what an app has recorded and not yet submitted.
    pub fn set(&mut self, location: Location, values: &[f32]) -> Result<()> {
        match self.player_mut() {
            Some(player) => player.set(location, values),
            None => self.write(location, values),
        }
    }

    /// [Sets](Self::set) several places, so that an app's own shaders see them as soon as that order allows.
    pub fn set_all(&mut self, places: impl IntoIterator<Item = (Location, impl AsRef<[f32]>)>) -> Result<()> {
        places.into_iter().try_for_each(|(location, values)| self.set(location, values.as_ref()))?;
        self.player_mut().map_or(Ok(()), Player::settle)
    }

    pub async fn read(&mut self, location: Location, len: usize) -> Result<Vec<f32>> {
        Ok(self.read_all(&[(location, len)]).await?.swap_remove(0))
    }

    /// Hands the values to `take`. The CPU path lends them, and makes no copy.
    pub async fn read_with(
        &mut self,
        location: Location,
        len: usize,
        take: impl FnOnce(&[f32]),
    ) -> Result<()> {
        self.follow_weights()?;
        match &mut self.backend {
            Backend::Cpu(cpu) => cpu.with(|cpu| take(cpu.read(location, len)))?,
            Backend::Gpu(player) => take(&player.read(location, len).await?),
        }
        Ok(())
    }

    /// Reads so many elements at each place.
    pub async fn read_all(&mut self, places: &[(Location, usize)]) -> Result<Vec<Vec<f32>>> {
        self.follow_weights()?;
        match &mut self.backend {
            Backend::Gpu(player) => read_by_slot(player, places).await,
            Backend::Cpu(cpu) => cpu.with(|cpu| {
                let copy = |&(location, len): &(Location, usize)| room::copied(cpu.read(location, len));
                match places.iter().map(|(_, len)| len).sum::<usize>() < SMALL_COPY {
                    true => places.iter().map(copy).collect(),
                    false => places.par_iter().map(copy).collect(),
                }
            })?,
        }
    }

    /// Reads arrays of these shapes.
    pub async fn read_arrays(&mut self, places: &[(Location, &[usize])]) -> Result<Vec<Array>> {
        let lens = Vec::from_iter(places.iter().map(|(location, shape)| (*location, shape.iter().product())));
        let values = self.read_all(&lens).await?;
        places.iter().zip(values).map(|(&(_, shape), values)| Array::new(shape, values)).collect()
    }

    /// On the CPU path, gives the memory of the last run back. What the store holds stays.
    pub fn release(&mut self) {
        if let Backend::Cpu(on_cpu) = &mut self.backend {
            on_cpu.cpu.release();
        }
    }

    /// Starts the work queued so far.
    pub fn submit(&mut self) -> Result<()> {
        self.player_mut().map_or(Ok(()), Player::submit)
    }

    /// Queues some stages on the rows that the slots hold.
    pub fn queue(&mut self, stages: Stages, rows: Rows) -> Result<()> {
        self.follow_weights()?;
        let phases = self.stages.phases(stages);
        match &mut self.backend {
            Backend::Cpu(cpu) => cpu.with(|cpu| cpu.run(phases, rows))?,
            Backend::Gpu(player) => player.run(phases, rows)?,
        }
        self.sources.require_unchanged()
    }
}

/// Each read waits for the GPU, so a slot is read just once.
async fn read_by_slot(player: &mut Player, places: &[(Location, usize)]) -> Result<Vec<Vec<f32>>> {
    let mut by_slot = BTreeMap::<SlotId, Vec<usize>>::new();
    for (number, (location, _)) in places.iter().enumerate() {
        by_slot.entry(location.slot).or_default().push(number);
    }
    let mut all = vec![Vec::new(); places.len()];
    for (slot, numbers) in by_slot {
        if let [only] = numbers[..] {
            all[only] = player.read(places[only].0, places[only].1).await?;
            continue;
        }
        let range = |number: usize| places[number].0.offset..places[number].0.offset + places[number].1;
        let end = numbers.iter().map(|&number| range(number).end).max().unwrap_or(0);
        let values = player.read(Location::start(slot), end).await?;
        for number in numbers {
            all[number] = room::copied(&values[range(number)])?;
        }
    }
    Ok(all)
}
