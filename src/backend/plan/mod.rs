//! The planner: turns a program into dispatches of WGSL kernels on a few buffers. It needs no device.

mod assemble;
mod bias;
mod bundle;
mod chain;
pub(crate) mod choices;
mod fuse;
mod kernel;
mod layout;
mod lines;
mod merge;
mod method;
pub(crate) mod peaks;
pub(crate) mod tiles;
mod wgsl;

use std::collections::BTreeSet;

use crate::backend::memory::{ALIGNMENT, Slabs};
use crate::backend::pitch::{self, Pitch};
use crate::program::{Cycle, Fold, Location, Program, Tensor, TensorId};
use assemble::Assembler;
pub(crate) use choices::Choices;
use fuse::Room;
use kernel::{Draft, Kernel};
pub use method::AdapterClass;
use method::{Grid, Method};
#[cfg(not(target_family = "wasm"))]
pub(crate) use wgsl::for_naga;
pub(crate) use wgsl::{Export, GRID_WIDTH, export};

/// What a plan is made for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub class: AdapterClass,
    /// The most rows in one run.
    pub capacity: usize,
    /// The most elements that one binding can cover.
    pub binding_limit: usize,
    /// Whether the device has subgroup operations, and whether its subgroups have exactly 8 lanes.
    pub subgroups: bool,
    pub eight_lanes: bool,
    /// Whether it has f16, and its cooperative matrices for that.
    pub halves: bool,
    pub matrices: Option<tiles::Matrices>,
    /// Whether a dispatch may bind a buffer that it writes twice, as arrays of two types. Browsers forbid that.
    pub aliases: bool,
    pub fusion: bool,
    /// Runs each product by the entry of this number in [`tiles::product_candidates`], in place of the
    /// one estimated to be fastest. A product with fewer candidates keeps the estimate's.
    pub candidate: Option<usize>,
    /// Likewise cuts each product's sum by the entry of this number in [`tiles::SPLIT_FACTORS`].
    pub splitting: Option<usize>,
    /// Whether kernels of different code may share a dispatch. Tuning times them apart.
    pub bundling: bool,
    /// Whether narrow layers run in one kernel, in place of what is best for the class.
    pub chaining: Option<bool>,
}

impl Target {
    /// A device with wgpu's default limits and no features.
    pub fn plain(class: AdapterClass) -> Self {
        Self {
            class,
            capacity: 1,
            binding_limit: 1 << 25,
            subgroups: false,
            eight_lanes: false,
            halves: false,
            matrices: None,
            aliases: true,
            fusion: true,
            candidate: None,
            splitting: None,
            bundling: true,
            chaining: None,
        }
    }

    /// A software adapter runs one workgroup for each core, so it has no idle chip to fill.
    fn bundles(&self) -> bool {
        self.fusion && self.bundling && self.class != AdapterClass::Software
    }

    /// A chain lives on workgroup memory and barriers, which are slow on a software adapter.
    fn chains(&self) -> bool {
        self.fusion && self.chaining.unwrap_or(self.class != AdapterClass::Software)
    }
}

pub(crate) struct Module {
    pub name: String,
    pub source: String,
    /// For each storage binding, whether it is bound for writing.
    pub writable: Vec<bool>,
}

/// A range of a buffer, in elements.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Binding {
    pub buffer: usize,
    pub range: std::ops::Range<usize>,
}

impl Binding {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.buffer == other.buffer
            && self.range.start < other.range.end
            && other.range.start < self.range.end
    }
}

pub(crate) struct Dispatch {
    pub module: usize,
    pub bindings: Vec<Binding>,
    /// Where each tensor of each layer starts within its binding.
    pub offsets: Vec<u32>,
    /// For each kernel: the workgroups of one layer, and the layers that it serves.
    grids: Vec<(Grid, usize)>,
    /// What it computes, for people.
    pub label: String,
    /// The key in [`Choices`] of the product that it runs or completes.
    pub product: Option<String>,
    /// At full capacity: the operations of its product, and the bytes of the tensors it touches.
    pub flops: f64,
    pub bytes: usize,
}

impl Dispatch {
    pub fn workgroups(&self, rows: usize) -> usize {
        self.grids.iter().map(|(grid, layers)| grid.workgroups(rows) * layers).sum()
    }

    /// The same as a sum of terms [factor, len, share], each factor · ⌈rows · len / share⌉, or with no share the factor.
    pub fn workgroup_terms(&self) -> impl Iterator<Item = [usize; 3]> {
        self.grids.iter().map(|(grid, layers)| {
            grid.0.iter().fold([*layers, 0, 0], |[factor, len, share], (size, own)| match size.batched {
                true => [factor, size.len, *own],
                false => [factor * size.len.div_ceil(*own), len, share],
            })
        })
    }
}

pub(crate) struct Plan {
    pub target: Target,
    /// The elements of each buffer: the program's slots, then the slabs.
    pub buffers: Vec<usize>,
    pub modules: Vec<Module>,
    pub phases: Vec<Vec<Dispatch>>,
    pub cycle: Cycle,
}

/// Equal kernels that can run together, with each one's bound tensors.
struct KernelGroup {
    kernel: Kernel,
    method: Method,
    instances: Vec<Vec<TensorId>>,
    product: Option<String>,
}

/// What becomes a dispatch.
enum Work {
    Kernels(Vec<KernelGroup>),
    Chain(chain::Chain),
}

impl Work {
    /// The tensors in memory, each with whether it is stored.
    fn uses(&self) -> Vec<(TensorId, bool)> {
        let mut uses = Vec::new();
        match self {
            Self::Kernels(steps) => {
                for KernelGroup { kernel, instances, .. } in steps {
                    let stored = Vec::from_iter(kernel.bound().map(|local| kernel.tensors[local].stored));
                    uses.extend(
                        instances.iter().flat_map(|own| own.iter().copied().zip(stored.iter().copied())),
                    );
                }
            }
            Self::Chain(chain) => {
                for chain::Stage { kind, tensors } in &chain.stages {
                    let stored = kind.bound.iter().map(|&(local, _)| kind.kernel.tensors[local].stored);
                    uses.extend(tensors.iter().copied().zip(stored));
                }
            }
        }
        uses
    }

    /// The tensors that it reaches by atomic operations.
    fn atomics(&self) -> Vec<TensorId> {
        let Self::Kernels(steps) = self else { return Vec::new() };
        let mut found = Vec::new();
        for KernelGroup { kernel, instances, .. } in steps {
            let place = kernel.bound().position(|local| kernel.tensors[local].atomic.is_some());
            found.extend(instances.iter().filter_map(|own| Some(own[place?])));
        }
        found
    }
}

impl Plan {
    #[cfg(test)]
    pub fn new(program: &Program, target: Target) -> Self {
        Self::tuned(program, target, &Choices::default())
    }

    /// `choices` apply where the target leaves the choice open.
    pub fn tuned(program: &Program, mut target: Target, choices: &Choices) -> Self {
        target.chaining =
            target.chaining.or(choices.get(&choices::chaining_key(&target)).map(|&choice| choice > 0));
        // Kernels count on their temporaries sharing a few slabs. Where they don't, each gets a binding of its own.
        let apart = Target { chaining: Some(false), ..target };
        let attempts = [(target, true), (apart, true), (apart, false)];
        let plan =
            attempts.into_iter().find_map(|(target, shares)| Self::attempt(program, target, choices, shares));
        plan.expect("each kernel has a binding for each tensor")
    }

    fn attempt(program: &Program, target: Target, choices: &Choices, shares_bindings: bool) -> Option<Self> {
        let (tensors, phases) = arrange(program, &target, choices, shares_bindings);
        let (buffers, places) = allocate(program, &tensors, &phases, &target);
        let plan =
            Self { target, buffers, modules: Vec::new(), phases: Vec::new(), cycle: program.cycle.clone() };
        let mut assembler = Assembler::new(plan, &tensors, &places);
        for works in &phases {
            let dispatches: Option<Vec<_>> = works.iter().map(|work| assembler.dispatches(work)).collect();
            assembler.plan.phases.push(dispatches?.into_iter().flatten().collect());
        }
        Some(assembler.plan)
    }

    /// The dispatches of a run of these phases.
    pub fn dispatches(&self, phases: std::ops::Range<usize>) -> usize {
        phases.map(|phase| self.phases[phase].len() * self.cycle.times_of(phase)).sum()
    }

    /// The memory that playing it takes: the buffers, each dispatch's offsets, and the run-time sizes.
    pub fn elements(&self) -> usize {
        let offsets = self.phases.iter().flatten().map(|dispatch| dispatch.offsets.len());
        let uniforms = offsets.map(|len| len.next_multiple_of(ALIGNMENT)).chain([4]);
        self.buffers.iter().copied().chain(uniforms).fold(0, usize::saturating_add)
    }
}

/// Takes each phase through the passes. Also returns the tensors, with those that the passes add.
fn arrange(
    program: &Program,
    target: &Target,
    choices: &Choices,
    shares_bindings: bool,
) -> (Vec<Tensor>, Vec<Vec<Work>>) {
    let mut program = Program { contents: Vec::new(), ..program.clone() };
    pitch::pad(
        &mut program,
        target.capacity,
        Pitch { grain: 4, slots_have_room: true, limit: target.binding_limit },
    );
    layout::add_copies(&mut program, target);
    // To put is a plain loop here, which stores at other places than its own.
    program
        .phases
        .iter_mut()
        .flatten()
        .filter(|instr| instr.fold.puts())
        .for_each(|put| put.kept = put.dims.len());
    let room = Room { tensors: &program.tensors, shares_bindings };
    let mut phases = fuse::fuse(&program, room, target.fusion);
    if target.fusion {
        phases = phases.into_iter().map(|drafts| bias::join(drafts, room, target.capacity)).collect();
    }
    let (mut tensors, mut readers) = (program.tensors.clone(), vec![0; program.tensors.len()]);
    phases.iter().flatten().flat_map(Draft::loads).for_each(|tensor| readers[tensor] += 1);
    let arrange_phase = |drafts: Vec<Draft>| {
        let mut groups = match target.fusion {
            true => merge::merge(lines::join(drafts, room, &mut readers, target), &tensors, target),
            false => drafts.into_iter().map(|draft| vec![draft]).collect(),
        };
        groups.reverse();
        let mut works = Vec::new();
        loop {
            if target.chains()
                && let Some(chain) = chain::Chain::take(&mut groups, &mut tensors, &readers, target)
            {
                works.push(Work::Chain(chain));
                continue;
            }
            let Some(group) = groups.pop() else { break };
            let product = choices::product_key(&group[0].instrs[0], group.len(), target);
            let chosen = |key: Option<String>| choices.get(&key?).copied();
            let target = Target {
                candidate: target.candidate.or(chosen(product.clone())),
                splitting: target.splitting.or(chosen(product.as_deref().map(choices::splitting_key))),
                ..*target
            };
            add_steps(&group, &target, product.as_deref(), &mut tensors, &mut works);
        }
        if target.bundles() { bundle::bundle(works) } else { works }
    };
    let phases = phases.into_iter().map(arrange_phase).collect();
    (tensors, phases)
}

/// Chooses a group's method, and adds its step, or several for a scatter or a fold that is split.
fn add_steps(
    group: &[Draft],
    target: &Target,
    product: Option<&str>,
    tensors: &mut Vec<Tensor>,
    works: &mut Vec<Work>,
) {
    let head = &group[0].instrs[0];
    let scatters = matches!(head.fold, Fold::Scatter { .. }) && head.folds();
    let method = (!scatters).then(|| Method::choose(&group[0].kernel(tensors).0, target, group.len()));
    let cut_up = |draft: &Draft| match method.map(|method| method.splits()) {
        None => draft.scatter(tensors),
        Some(1) => vec![draft.clone()],
        Some(count) => draft.split(count, target.capacity, tensors),
    };
    let parts: Vec<Vec<Draft>> = group.iter().map(cut_up).collect();
    for number in 0..parts[0].len() {
        let group: Vec<Draft> = parts.iter().map(|parts| parts[number].clone()).collect();
        let Some(method) = method.filter(|_| number == 0) else {
            add_steps(&group, target, product, tensors, works);
            continue;
        };
        let (kernel, instances) =
            (group[0].kernel(tensors).0, group.iter().map(|draft| draft.kernel(tensors).1).collect());
        works.push(Work::Kernels(vec![KernelGroup {
            kernel,
            method,
            instances,
            product: product.map(str::to_owned),
        }]));
    }
}

/// The buffers' lengths, and each tensor's buffer and offset.
fn allocate(
    program: &Program,
    tensors: &[Tensor],
    phases: &[Vec<Work>],
    target: &Target,
) -> (Vec<usize>, Vec<Location>) {
    // Without aliases, a slab holds one type of element: f32, f16, or a scatter's atomics.
    let mut types = Vec::from_iter(tensors.iter().map(|tensor| usize::from(!target.aliases && tensor.half)));
    if !target.aliases {
        phases.iter().flatten().flat_map(Work::atomics).for_each(|tensor| types[tensor] = 2);
    }
    let slots = program.slots.iter().map(|slot| slot.for_rows(target.capacity).next_multiple_of(4));
    let mut buffers = Vec::from_iter(slots);
    let mut places = Vec::from_iter(tensors.iter().map(|tensor| tensor.location));
    for own in BTreeSet::from_iter(types.iter().copied()) {
        let touched = |work: &Work| {
            work.uses().into_iter().map(|(tensor, _)| tensor).filter(|&t| types[t] == own).collect()
        };
        let uses = Vec::from_iter(phases.iter().map(|works| works.iter().map(touched).collect()));
        let mut slabs = Slabs::new(target.binding_limit);
        let found = slabs.lay_out(program, tensors, &uses, |tensor| tensor.words(target.capacity));
        let earlier = buffers.len() - program.slots.len();
        for (tensor, place) in found.into_iter().enumerate().filter(|&(tensor, _)| types[tensor] == own) {
            places[tensor].get_or_insert(Location { slot: place.slot + earlier, ..place });
        }
        buffers.extend(slabs.lens);
    }
    (buffers, places.into_iter().flatten().collect())
}
