//! The planner: turns a program into dispatches of WGSL kernels on a few buffers. It needs no device.

mod fuse;
mod kernel;
mod memory;
mod merge;
mod method;
pub(crate) mod tiles;
mod wgsl;

use std::collections::HashMap;

use crate::program::{Contraction, Home, Program, Tensor, TensorId};
use kernel::{Draft, Kernel};
use memory::{ALIGNMENT, Slabs};
pub use method::AdapterClass;
use method::{Grid, Method};
pub(crate) use wgsl::GRID_WIDTH;

/// What a plan is made for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub class: AdapterClass,
    /// The most rows in one run.
    pub capacity: usize,
    /// The most elements that one binding can cover.
    pub binding_limit: usize,
    /// Whether the device has subgroup operations, on subgroups of exactly 8.
    pub eight_lanes: bool,
    pub fusion: bool,
    /// Runs each product by the entry of this number in [`tiles::product_candidates`], in place of the
    /// one estimated to be fastest. A product with fewer candidates keeps the estimate's.
    pub candidate: Option<usize>,
}

impl Target {
    /// A device with wgpu's default limits and no features.
    pub fn plain(class: AdapterClass) -> Self {
        Self { class, capacity: 1, binding_limit: 1 << 25, eight_lanes: false, fusion: true, candidate: None }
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
    pub grid: Grid,
    /// What it computes, for people.
    pub label: String,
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
struct Step {
    kernel: Kernel,
    method: Method,
    instances: Vec<Vec<TensorId>>,
}

impl Plan {
    pub fn new(program: &Program, target: Target) -> Self {
        let mut tensors = program.tensors.clone();
        let mut phases: Vec<Vec<Step>> = Vec::new();
        for drafts in fuse::fuse(program, target.fusion) {
            let groups = match target.fusion {
                true => merge::merge(drafts, &tensors, target.capacity),
                false => drafts.into_iter().map(|draft| vec![draft]).collect(),
            };
            let mut steps = Vec::new();
            groups.into_iter().for_each(|group| add_steps(group, &target, &mut tensors, &mut steps));
            phases.push(steps);
        }

        let (buffers, places) = allocate(program, &tensors, &phases, &target);
        let mut plan = Self { target, buffers, modules: Vec::new(), phases: Vec::new() };
        let mut known = HashMap::new();
        for steps in &phases {
            let mut dispatches = Vec::new();
            for step in steps {
                // A binding covers one buffer, so layers whose tensors lie in different ones part here.
                let same_buffers = |a: &Vec<TensorId>, b: &Vec<TensorId>| {
                    a.iter().zip(b).all(|(&a, &b)| places[a].slot == places[b].slot)
                };
                for instances in step.instances.chunk_by(same_buffers) {
                    let module = *known
                        .entry((&step.kernel, step.method, instances.len()))
                        .or_insert_with(|| plan.add_module(step, instances.len()));
                    dispatches.push(dispatch(module, step, instances, &tensors, &places, target.capacity));
                }
            }
            plan.phases.push(dispatches);
        }
        plan
    }

    fn add_module(&mut self, Step { kernel, method, .. }: &Step, instances: usize) -> usize {
        let kind = method.to_string();
        self.modules.push(Module {
            name: format!("{:02}-{}", self.modules.len(), kind.split(',').next().unwrap_or_default()),
            source: wgsl::module(kernel, method, instances),
            writable: kernel.bound().map(|tensor| kernel.tensors[tensor].writable).collect(),
        });
        self.modules.len() - 1
    }

    /// The memory that playing it takes: the buffers, each dispatch's offsets, and the run-time sizes.
    pub fn elements(&self) -> usize {
        let offsets = self.phases.iter().flatten().map(|dispatch| dispatch.offsets.as_flattened().len());
        let uniforms = offsets.map(|len| len.next_multiple_of(ALIGNMENT)).chain([4]);
        self.buffers.iter().copied().chain(uniforms).fold(0, usize::saturating_add)
    }
}

/// Chooses a group's method, and adds its step, or several where its fold is split.
fn add_steps(mut group: Vec<Draft>, target: &Target, tensors: &mut Vec<Tensor>, steps: &mut Vec<Step>) {
    loop {
        let method = Method::choose(&group[0].kernel(tensors).0, target, group.len());
        let mut rest = Vec::new();
        if method.splits() > 1 {
            (group, rest) =
                group.iter().map(|draft| draft.split(method.splits(), target.capacity, tensors)).unzip();
        }
        let instances = group.iter().map(|draft| draft.kernel(tensors).1).collect();
        steps.push(Step { kernel: group[0].kernel(tensors).0, method, instances });
        if rest.is_empty() {
            return;
        }
        group = rest;
    }
}

/// The buffers' lengths, and each tensor's buffer and offset.
fn allocate(
    program: &Program,
    tensors: &[Tensor],
    phases: &[Vec<Step>],
    target: &Target,
) -> (Vec<usize>, Vec<Home>) {
    let uses = phases.iter().map(|steps| steps.iter().map(|step| step.instances.iter().flatten().copied()));
    let deaths = crate::lifetimes::last_uses(tensors.len(), uses);
    let len = |tensor: TensorId| tensors[tensor].size.for_rows(target.capacity);
    let mut slabs = Slabs::new(target.binding_limit);
    let mut taken: Vec<Option<(usize, usize)>> = vec![None; tensors.len()];
    for (step, dying) in phases.iter().flatten().zip(deaths) {
        for &tensor in step.instances.iter().flatten().filter(|&&tensor| tensors[tensor].home.is_none()) {
            taken[tensor].get_or_insert_with(|| slabs.take(len(tensor)));
        }
        for (tensor, place) in dying.into_iter().filter_map(|tensor| Some((tensor, taken[tensor]?))) {
            slabs.release(place, len(tensor));
        }
    }
    let in_slab = |(slab, offset)| Home { slot: program.slots.len() + slab, offset };
    let places = tensors
        .iter()
        .zip(taken)
        .map(|(tensor, place)| tensor.home.unwrap_or(in_slab(place.unwrap_or_default())));
    let slots = program.slots.iter().map(|slot| slot.for_rows(target.capacity).next_multiple_of(4));
    (slots.chain(slabs.lens).collect(), places.collect())
}

fn dispatch(
    module: usize,
    step: &Step,
    instances: &[Vec<TensorId>],
    tensors: &[Tensor],
    places: &[Home],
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
        grid: step.method.grid(head),
        label: format!("{}{others}: {head}, {}", tensors[instances[0][0]].label, step.method),
        flops: if Contraction::of(head).is_some() { 2.0 * steps * instances.len() as f64 } else { 0.0 },
        bytes: instances.iter().flatten().map(|&tensor| 4 * len(tensor)).sum(),
    }
}
