//! The planner: turns a program into dispatches of WGSL kernels on a few buffers. It needs no device.

mod bias;
mod chain;
pub(crate) mod choices;
mod fuse;
mod kernel;
mod merge;
mod method;
pub(crate) mod peaks;
pub(crate) mod tiles;
mod wgsl;

use std::collections::HashMap;

use crate::backend::memory::{ALIGNMENT, Slabs};
use crate::program::{Contraction, Fold, Location, Program, Tensor, TensorId};
pub(crate) use choices::Choices;
use kernel::{Draft, Kernel};
pub use method::AdapterClass;
use method::{Grid, Method};
pub(crate) use wgsl::{GRID_WIDTH, export};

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
    pub fusion: bool,
    /// Runs each product by the entry of this number in [`tiles::product_candidates`], in place of the
    /// one estimated to be fastest. A product with fewer candidates keeps the estimate's.
    pub candidate: Option<usize>,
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
            fusion: true,
            candidate: None,
            chaining: None,
        }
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
#[derive(Clone, Debug)]
pub(crate) struct Binding {
    pub buffer: usize,
    pub range: std::ops::Range<usize>,
}

pub(crate) struct Dispatch {
    pub module: usize,
    pub bindings: Vec<Binding>,
    /// For each layer served, where its tensors start within the bindings.
    pub offsets: Vec<[u32; 8]>,
    /// The layers that run side by side, each on a grid of its own.
    pub instances: usize,
    pub grid: Grid,
    /// What it computes, for people.
    pub label: String,
    /// The key in [`Choices`] of the product that it runs or completes.
    pub product: Option<String>,
    /// At full capacity: the operations of its product, and the bytes of the tensors it touches.
    pub flops: f64,
    pub bytes: usize,
}

pub(crate) struct Plan {
    pub target: Target,
    /// The elements of each buffer: the program's slots, then the slabs.
    pub buffers: Vec<usize>,
    pub modules: Vec<Module>,
    pub phases: Vec<Vec<Dispatch>>,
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
    KernelGroup(KernelGroup),
    Chain(chain::Chain),
}

impl Work {
    fn tensors(&self) -> Vec<TensorId> {
        match self {
            Self::KernelGroup(step) => step.instances.concat(),
            Self::Chain(chain) => chain.tensors().collect(),
        }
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
        let mut tensors = program.tensors.clone();
        let phases = arrange(program, &target, choices, &mut tensors);
        let (buffers, places) = allocate(program, &tensors, &phases, &target);
        let mut plan = Self { target, buffers, modules: Vec::new(), phases: Vec::new() };
        let mut known = HashMap::new();
        for works in &phases {
            let mut dispatches = Vec::new();
            for work in works {
                let step = match work {
                    Work::KernelGroup(step) => step,
                    Work::Chain(chain) => {
                        let Some(dispatch) = chain.dispatch(&mut plan, &tensors, &places) else {
                            return Self::tuned(program, Target { chaining: Some(false), ..target }, choices);
                        };
                        dispatches.push(dispatch);
                        continue;
                    }
                };
                // A binding covers at most one buffer, so layers whose tensors lie further apart are parted here.
                let share_bindings = |a: &Vec<TensorId>, b: &Vec<TensorId>| {
                    let fits = |slot: usize| plan.buffers[slot] <= target.binding_limit;
                    a.iter()
                        .zip(b)
                        .all(|(&a, &b)| a == b || places[a].slot == places[b].slot && fits(places[a].slot))
                };
                for instances in Vec::from_iter(step.instances.chunk_by(share_bindings)) {
                    let KernelGroup { kernel, method, .. } = step;
                    let module = *known.entry((kernel, method, instances.len())).or_insert_with(|| {
                        let writable = kernel.bound().map(|tensor| kernel.tensors[tensor].writable).collect();
                        plan.add_module(
                            &method.to_string(),
                            wgsl::module(kernel, method, instances.len()),
                            writable,
                        )
                    });
                    dispatches.push(dispatch(module, step, instances, &tensors, &places, target.capacity));
                }
            }
            plan.phases.push(dispatches);
        }
        plan
    }

    /// `method` describes the kernel; up to its first comma it names it.
    fn add_module(&mut self, method: &str, source: String, writable: Vec<bool>) -> usize {
        let name = format!("{:02}-{}", self.modules.len(), method.split(',').next().unwrap_or_default());
        self.modules.push(Module { name, source, writable });
        self.modules.len() - 1
    }

    /// The memory that playing it takes: the buffers, each dispatch's offsets, and the run-time sizes.
    pub fn elements(&self) -> usize {
        let offsets = self.phases.iter().flatten().map(|dispatch| dispatch.offsets.as_flattened().len());
        let uniforms = offsets.map(|len| len.next_multiple_of(ALIGNMENT)).chain([4]);
        self.buffers.iter().copied().chain(uniforms).fold(0, usize::saturating_add)
    }
}

/// Fuses, merges and chains each phase's instructions. `tensors` gets those that this adds.
fn arrange(
    program: &Program,
    target: &Target,
    choices: &Choices,
    tensors: &mut Vec<Tensor>,
) -> Vec<Vec<Work>> {
    let fused = fuse::fuse(program, target.fusion);
    let mut readers = vec![0; tensors.len()];
    let reads = fused.iter().flatten().flat_map(|draft| &draft.instrs).flat_map(|instr| instr.tensors_read());
    reads.for_each(|tensor| readers[tensor] += 1);
    let arrange_phase = |drafts: Vec<Draft>| {
        let groups = match target.fusion {
            true => merge::merge(bias::join(drafts, tensors, target.capacity), tensors, target),
            false => drafts.into_iter().map(|draft| vec![draft]).collect(),
        };
        let (mut works, mut next) = (Vec::new(), 0);
        while next < groups.len() {
            let chain = target
                .chains()
                .then(|| chain::Chain::new(&groups[next..], tensors, &readers, target.capacity));
            if let Some(chain) = chain.flatten() {
                next += chain.stages.len();
                works.push(Work::Chain(chain));
            } else {
                let product = choices::product_key(&groups[next][0].instrs[0], groups[next].len(), target);
                let candidate =
                    target.candidate.or(product.as_ref().and_then(|key| choices.get(key).copied()));
                add_steps(
                    &groups[next],
                    &Target { candidate, ..*target },
                    product.as_deref(),
                    tensors,
                    &mut works,
                );
                next += 1;
            }
        }
        works
    };
    fused.into_iter().map(arrange_phase).collect()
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
        None => draft.scatter(tensors).to_vec(),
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
        works.push(Work::KernelGroup(KernelGroup {
            kernel,
            method,
            instances,
            product: product.map(str::to_owned),
        }));
    }
}

/// The buffers' lengths, and each tensor's buffer and offset.
fn allocate(
    program: &Program,
    tensors: &[Tensor],
    phases: &[Vec<Work>],
    target: &Target,
) -> (Vec<usize>, Vec<Location>) {
    let uses = phases.iter().map(|works| works.iter().map(|work| work.tensors().into_iter()));
    let deaths = crate::program::lifetimes::last_uses(tensors.len(), uses);
    let len = |tensor: TensorId| tensors[tensor].size.for_rows(target.capacity);
    let mut slabs = Slabs::new(target.binding_limit);
    let mut taken: Vec<Option<(usize, usize)>> = vec![None; tensors.len()];
    for (work, dying) in phases.iter().flatten().zip(deaths) {
        for tensor in work.tensors().into_iter().filter(|&tensor| tensors[tensor].location.is_none()) {
            taken[tensor].get_or_insert_with(|| slabs.take(len(tensor)));
        }
        for (tensor, place) in dying.into_iter().filter_map(|tensor| Some((tensor, taken[tensor]?))) {
            slabs.release(place, len(tensor));
        }
    }
    let in_slab = |(slab, offset)| Location { slot: program.slots.len() + slab, offset };
    let places = tensors
        .iter()
        .zip(taken)
        .map(|(tensor, place)| tensor.location.unwrap_or(in_slab(place.unwrap_or_default())));
    let slots = program.slots.iter().map(|slot| slot.for_rows(target.capacity).next_multiple_of(4));
    (slots.chain(slabs.lens).collect(), places.collect())
}

fn dispatch(
    module: usize,
    step: &KernelGroup,
    instances: &[Vec<TensorId>],
    tensors: &[Tensor],
    places: &[Location],
    capacity: usize,
) -> Dispatch {
    let len = |tensor: TensorId| tensors[tensor].size.for_rows(capacity);
    let mut offsets = vec![[0; 8]; instances.len()];
    let mut bindings = Vec::new();
    for number in 0..instances[0].len() {
        let all = || instances.iter().map(|bound| bound[number]);
        let start = all().map(|tensor| places[tensor].offset).min().unwrap_or(0) / ALIGNMENT * ALIGNMENT;
        let end =
            all().map(|tensor| places[tensor].offset + len(tensor)).max().unwrap_or(0).next_multiple_of(4);
        offsets
            .iter_mut()
            .zip(all())
            .for_each(|(offsets, tensor)| offsets[number] = (places[tensor].offset - start) as u32);
        bindings.push(Binding { buffer: places[instances[0][number]].slot, range: start..end });
    }
    let head = step.kernel.head();
    let others =
        if instances.len() > 1 { format!(" and {} more", instances.len() - 1) } else { String::new() };
    let steps = head.extent(0..head.dims.len()).for_rows(capacity) as f64;
    Dispatch {
        module,
        bindings,
        offsets,
        instances: instances.len(),
        grid: step.method.grid(head),
        label: format!("{}{others}: {head}, {}", tensors[instances[0][0]].label, step.method),
        product: step.product.clone(),
        flops: if Contraction::of(head).is_some() { 2.0 * steps * instances.len() as f64 } else { 0.0 },
        bytes: instances.iter().flatten().map(|&tensor| 4 * len(tensor)).sum(),
    }
}
