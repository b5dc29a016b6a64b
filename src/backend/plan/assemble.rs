//! Turns work into dispatches, once its tensors have their places: binds the buffers, and prints the modules.

use std::collections::HashMap;

use super::chain::{Chain, WORDS};
use super::dispatch::{Binding, Dispatch, Module, Plan, Share};
use super::family::KernelFamily;
use super::fuse::BINDINGS;
use super::kernel::Kernel;
use super::method::Method;
use super::mirror::{self, Mirrored};
use super::wgsl;
use super::wgsl::access::{Buffer, Storage};
use super::wgsl::printer::Printed;
use super::work::{KernelGroup, Work};
use crate::backend::memory::ALIGNMENT;
use crate::program::attending::Yield;
use crate::program::{Contraction, Instr, Location, Size, Tensor, TensorId};

pub(super) struct Assembler<'a> {
    pub plan: Plan,
    tensors: &'a [Tensor],
    places: &'a [Location],
    printed: Vec<Printed>,
    known_kernels: HashMap<(&'a Kernel, Method), usize>,
    known_modules: HashMap<(Vec<BoundKernel>, Vec<Buffer>), KnownModule>,
}

/// A module's number, and the numbers that it reads from its table.
type KnownModule = (usize, Vec<u32>);

/// A printed kernel in a module: its number, how many layers it serves, and the binding of each of its tensors that is
/// not in the mirror.
type BoundKernel = (usize, usize, Vec<Option<usize>>);

/// The bindings and the offsets of a dispatch.
#[derive(Clone, Default)]
struct Bound {
    bindings: Vec<(Binding, Storage)>,
    written: Vec<usize>,
    /// The bindings through which single elements are written.
    narrow: Vec<usize>,
    mirrored: Vec<Mirrored>,
    offsets: Vec<u32>,
}

impl Bound {
    /// A buffer that a dispatch writes can't also be bound read-only.
    fn buffers(&self) -> Vec<Buffer> {
        let buffer = |(binding, storage): &(Binding, Storage)| Buffer {
            storage: *storage,
            writable: self.written.contains(&binding.buffer),
        };
        self.bindings.iter().map(buffer).collect()
    }

    /// Whether it writes a buffer that two bindings share a part of.
    fn has_aliases(&self) -> bool {
        let written = || {
            self.bindings
                .iter()
                .map(|(binding, _)| binding)
                .filter(|binding| self.written.contains(&binding.buffer))
        };
        written()
            .enumerate()
            .any(|(number, binding)| written().take(number).any(|other| other.overlaps(binding)))
    }

    /// One binding for scalars and vectors alike. It is of vectors, which can also be read by the element, where
    /// that helps a tensor and none is written by the element.
    fn share(&mut self, binding: Binding, storage: Storage, stored: bool) -> usize {
        let alike = |(known_binding, known): &(Binding, Storage)| {
            *known_binding == binding && known.narrowed() == storage.narrowed()
        };
        let number = self.bindings.iter().position(alike).unwrap_or_else(|| {
            self.bindings.push((binding, storage));
            self.bindings.len() - 1
        });
        let is_narrow = storage == storage.narrowed();
        let known = &mut self.bindings[number].1;
        if is_narrow && stored {
            number_in(&mut self.narrow, number);
            *known = storage;
        } else if !is_narrow && !self.narrow.contains(&number) {
            *known = storage;
        }
        number
    }
}

impl<'a> Assembler<'a> {
    pub fn new(plan: Plan, tensors: &'a [Tensor], places: &'a [Location]) -> Self {
        Self {
            plan,
            tensors,
            places,
            printed: Vec::new(),
            known_kernels: HashMap::new(),
            known_modules: HashMap::new(),
        }
    }

    /// `None` if a kernel's tensors lie in more buffers than can be bound.
    pub fn dispatches(&mut self, work: &'a Work) -> Option<Vec<Dispatch>> {
        let steps = match work {
            Work::Chain(chain) => return Some(vec![self.chain(chain)?]),
            Work::Kernels(steps) => steps,
        };
        let mut dispatches = Vec::new();
        let mut parts = Vec::new();
        let mut bound = Bound::default();
        for step in steps {
            let number = self.print(step);
            // One kernel serves only layers whose tensors lie in the same bindings.
            let alike = |a: &Vec<TensorId>, b: &Vec<TensorId>| {
                a.iter().zip(b).all(|(&a, &b)| self.binding(a) == self.binding(b))
            };
            for layers in Vec::from_iter(step.instances.chunk_by(alike)) {
                let beside = self.plan.target.bundles() || parts.is_empty();
                let mut more =
                    beside.then(|| self.bind_layers(bound.clone(), step, number, layers)).flatten();
                if more.is_none() && !parts.is_empty() {
                    dispatches.push(self.kernels(std::mem::take(&mut parts), std::mem::take(&mut bound)));
                    more = self.bind_layers(Bound::default(), step, number, layers);
                }
                let bindings;
                (bound, bindings) = more?;
                parts.push((step, layers, (number, layers.len(), bindings)));
            }
        }
        dispatches.push(self.kernels(parts, bound));
        Some(dispatches)
    }

    fn print(&mut self, step: &'a KernelGroup) -> usize {
        *self.known_kernels.entry((&step.kernel, step.method)).or_insert_with(|| {
            self.plan.families.extend(KernelFamily::of(&step.kernel, &step.method));
            self.printed.push(Printed::new(&step.kernel, &step.method));
            self.printed.len() - 1
        })
    }

    fn len(&self, tensor: TensorId) -> usize {
        self.tensors[tensor].words(self.plan.target.capacity)
    }

    /// A tensor's whole buffer, which others can share, unless that is more than one binding covers.
    fn binding(&self, tensor: TensorId) -> Binding {
        let Location { slot, offset } = self.places[tensor];
        let len = self.plan.buffers[self.places[tensor].slot];
        let tensor_range = offset / ALIGNMENT * ALIGNMENT..(offset + self.len(tensor)).next_multiple_of(4);
        Binding {
            buffer: slot,
            range: if len <= self.plan.target.binding_limit { 0..len } else { tensor_range },
        }
    }

    /// Adds a tensor's offset, and returns the number of its binding.
    fn bind(&self, bound: &mut Bound, tensor: TensorId, storage: Storage, stored: bool) -> usize {
        let binding = self.binding(tensor);
        bound.offsets.push(storage.element_at(self.places[tensor].offset - binding.range.start) as u32);
        if stored {
            number_in(&mut bound.written, binding.buffer);
        }
        match self.plan.target.aliases {
            true => number_in(&mut bound.bindings, (binding, storage)),
            false => bound.share(binding, storage, stored),
        }
    }

    fn bind_mirrored(&self, bound: &mut Bound, tensor: TensorId) {
        let from = self.places[tensor];
        let size = Size { len: self.tensors[tensor].words(1), ..self.tensors[tensor].size };
        bound.offsets.push(mirror::place(&mut bound.mirrored, from, size, self.plan.target.capacity) as u32);
    }

    /// Where bindings are short, a buffer is not bound a second time as an array of vectors.
    fn bind_layers(
        &self,
        before: Bound,
        step: &KernelGroup,
        number: usize,
        layers: &[Vec<TensorId>],
    ) -> Option<(Bound, Vec<Option<usize>>)> {
        let mirrored = mirror::chosen(&step.kernel, layers.len(), &self.plan.target);
        [true, false].into_iter().find_map(|vectors| {
            let mut bound = before.clone();
            let mut bindings = Vec::new();
            for layer in layers {
                let bind = |(local, &tensor): (usize, &TensorId)| {
                    if mirrored.contains(&local) {
                        self.bind_mirrored(&mut bound, tensor);
                        return None;
                    }
                    let operand = &step.kernel.tensors[local];
                    let storage =
                        Storage::of(operand, vectors && self.printed[number].takes_only_vectors(local));
                    Some(self.bind(&mut bound, tensor, storage, operand.stored))
                };
                bindings = step.kernel.bound().zip(layer).map(bind).collect();
            }
            // One kernel has no aliases, but it may clear the atomics that another adds to.
            let clashes = !self.plan.target.aliases && !before.bindings.is_empty() && bound.has_aliases();
            (bound.bindings.len() <= BINDINGS && !clashes).then_some((bound, bindings))
        })
    }

    fn kernels(
        &mut self,
        parts: Vec<(&KernelGroup, &[Vec<TensorId>], BoundKernel)>,
        bound: Bound,
    ) -> Dispatch {
        let key = (Vec::from_iter(parts.iter().map(|(_, _, part)| part.clone())), bound.buffers());
        let (module, numbers) = self.known_modules.entry(key).or_insert_with_key(|(key_parts, buffers)| {
            let kernels = key_parts
                .iter()
                .map(|(number, layers, bindings)| (&self.printed[*number], *layers, &bindings[..]));
            let name = if let [(step, ..)] = parts[..] { step.method.name() } else { "bundle" };
            let text = wgsl::printer::module(&Vec::from_iter(kernels), buffers, self.plan.target.specialize);
            (self.plan.add_module(name, text.source, &bound), text.numbers)
        });
        let module = *module;
        let offsets = [&bound.offsets[..], numbers].concat();
        let label = |(step, layers, _): &(&KernelGroup, &[Vec<TensorId>], BoundKernel)| {
            let others =
                if layers.len() > 1 { format!(" and {} more", layers.len() - 1) } else { String::new() };
            let passes = step.kernel.passes.len();
            let passes = if passes > 0 { format!(", {} passes", passes + 1) } else { String::new() };
            format!(
                "{}{others}: {}, {}{passes}",
                self.tensors[layers[0][0]].label,
                step.kernel.head(),
                step.method
            )
        };
        Dispatch {
            module,
            bindings: bound.bindings.into_iter().map(|(binding, _)| binding).collect(),
            mirrored: bound.mirrored,
            offsets,
            shares: parts.iter().map(|(step, layers, _)| self.share(step, layers)).collect(),
            label: Vec::from_iter(parts.iter().map(label)).join("; "),
            product: if let [(step, ..)] = parts[..] { step.product.clone() } else { None },
            flops: parts
                .iter()
                .map(|(step, layers, _)| self.flops_of(&step.kernel) * layers.len() as f64)
                .sum(),
            bytes: parts
                .iter()
                .flat_map(|(_, layers, _)| layers.iter().flatten())
                .map(|&tensor| self.bytes(tensor))
                .fold(0, usize::saturating_add),
        }
    }

    fn chain(&mut self, chain: &Chain) -> Option<Dispatch> {
        let mut bound = Bound::default();
        let mut kinds = Vec::new();
        for (number, stage) in chain.stages.iter().enumerate() {
            let bind = |(&(local, _), &tensor): (&(usize, bool), &TensorId)| {
                let operand = &stage.kind.kernel.tensors[local];
                self.bind(&mut bound, tensor, Storage::of(operand, false), operand.stored)
            };
            let bindings = Vec::from_iter(stage.kind.bound.iter().zip(&stage.tensors).map(bind));
            bound.offsets.resize(WORDS * (number + 1) - 1, 0);
            bound.offsets.push(number_in(&mut kinds, (&stage.kind, bindings)) as u32);
        }
        bound.offsets.push(chain.stages.len() as u32);
        let buffers = Some(bound.buffers()).filter(|buffers| buffers.len() <= BINDINGS)?;
        let text = wgsl::chain::chain(chain, &kinds, &buffers, self.plan.target.specialize);
        bound.offsets.extend(text.numbers);
        let products =
            || chain.stages.iter().map(|stage| stage.kind.kernel.head()).filter(|head| head.folds());
        let mut touched = Vec::from_iter(chain.stages.iter().flat_map(|stage| stage.tensors.iter().copied()));
        let label =
            format!("{} and on: a chain of {} products", self.tensors[touched[0]].label, products().count());
        touched.sort_unstable();
        touched.dedup();
        let bytes = touched.into_iter().map(|tensor| self.bytes(tensor)).fold(0, usize::saturating_add);
        let cost = self.cost(chain.stages.iter().flat_map(|stage| &stage.kind.kernel.instrs), bytes);
        self.plan.families.insert(KernelFamily::Chain);
        Some(Dispatch {
            module: self.plan.add_module("chain", text.source, &bound),
            bindings: bound.bindings.into_iter().map(|(binding, _)| binding).collect(),
            mirrored: bound.mirrored,
            offsets: bound.offsets,
            shares: vec![Share { grid: chain.grid(), layers: 1, cost }],
            label,
            product: None,
            flops: products().map(|head| self.flops(head)).sum(),
            bytes,
        })
    }

    fn share(&self, step: &KernelGroup, layers: &[Vec<TensorId>]) -> Share {
        let bytes = layers[0].iter().map(|&tensor| self.bytes(tensor)).fold(0, usize::saturating_add);
        let each = match step.method {
            Method::Attention => self.flops_of(&step.kernel),
            _ => self.cost(step.kernel.instrs.iter(), bytes),
        };
        let cost = each * layers.len() as f64;
        Share { grid: step.method.grid(step.kernel.head()), layers: layers.len(), cost }
    }

    /// Moving a byte counts as ten operations. So does each read outside a product, which no tile shares out.
    fn cost<'b>(&self, instrs: impl Iterator<Item = &'b Instr>, bytes: usize) -> f64 {
        let operations = |instr: &Instr| match Contraction::of(instr) {
            Some(_) => self.flops(instr),
            None => {
                instr.steps(self.plan.target.capacity)
                    * (instr.formula.steps.len() + 10 * instr.reads.len()) as f64
            }
        };
        instrs.map(operations).sum::<f64>().max(10.0 * bytes as f64)
    }

    /// The operations of its products.
    fn flops_of(&self, kernel: &Kernel) -> f64 {
        let head = kernel.head();
        if head.attending().is_none() {
            return if Contraction::of(head).is_some() { self.flops(head) } else { 0.0 };
        }
        let all = || kernel.instrs.iter().filter_map(Instr::attending);
        let products = 1
            + usize::from(all().any(|attending| attending.pairings[1].is_some()))
            + all().filter(|attending| attending.outcome != Yield::Statistics).count();
        self.flops(head) * head.open_share() * products as f64
    }

    fn flops(&self, head: &Instr) -> f64 {
        2.0 * head.steps(self.plan.target.capacity)
    }

    fn bytes(&self, tensor: TensorId) -> usize {
        4 * self.len(tensor)
    }
}

impl Plan {
    /// Returns its number, or that of the one with the same source.
    fn add_module(&mut self, name: &str, source: String, bound: &Bound) -> usize {
        if let Some(known) = self.modules.iter().position(|module| module.source == source) {
            return known;
        }
        self.modules.push(Module {
            name: format!("{:02}-{name}", self.modules.len()),
            source,
            writable: bound.buffers().iter().map(|buffer| buffer.writable).collect(),
            reads_mirror: !bound.mirrored.is_empty(),
        });
        self.modules.len() - 1
    }
}

/// The place of `item` in `list`, to which it is added if it is new.
pub(super) fn number_in<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
