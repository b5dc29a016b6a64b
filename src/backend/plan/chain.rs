//! Runs successive narrow kernels in one dispatch. No operation mixes rows, so a workgroup can take
//! a few rows through all of them, and hand each layer's result to the next in workgroup memory.

use super::kernel::{Draft, Kernel};
use super::method::Grid;
use super::{Binding, Dispatch, Plan, wgsl};
use crate::program::{Contraction, Instr, Location, Size, Tensor, TensorId};

/// The most values of a row that a stage takes or gives.
pub(super) const WIDTH: usize = 64;
/// The rows of a workgroup. With a part of a weight, they fill 16 KiB.
const ROWS: usize = 32;
/// The stages' offsets must fit in a uniform buffer.
const MOST_STAGES: usize = 512;
/// Stages that differ in their code, which bounds the time to compile.
const MOST_KINDS: usize = 12;
/// No memory is reused within a dispatch, so a long chain ends once it has stored this many elements.
const LONG: usize = 16;
const MOST_STORED: usize = 1 << 22;

/// A stage's code. Tensors have the kernel's numbers.
#[derive(Clone, PartialEq)]
pub(super) struct Kind {
    pub kernel: Kernel,
    /// The result that the next stage multiplies.
    pub carried: Option<TensorId>,
    /// The tensors in memory, each with its binding once that is known.
    pub bound: Vec<(TensorId, usize)>,
}

pub(super) struct Stage {
    kind: Kind,
    /// The program's tensor for each of [`Kind::bound`].
    tensors: Vec<TensorId>,
}

impl Stage {
    fn place_of(&self, tensor: TensorId) -> Option<usize> {
        self.tensors.iter().position(|&own| own == tensor)
    }

    fn unbind(&mut self, place: usize) {
        self.tensors.remove(place);
        let (local, _) = self.kind.bound.remove(place);
        self.kind.kernel.tensors[local].stored = false;
    }
}

pub(super) struct Chain {
    pub stages: Vec<Stage>,
}

/// Whether an instruction is a narrow layer, or a plain loop over narrow rows.
fn is_narrow(head: &Instr, tensors: &[Tensor]) -> bool {
    let size = tensors[head.out].size;
    let fits = |shape: Contraction| head.dims[shape.k[0]] <= WIDTH;
    size.batched && size.len <= WIDTH && (!head.folds() || Contraction::of_rows(head).is_some_and(fits))
}

impl Chain {
    /// The longest chain at the start of `groups`. `readers` counts the reads of each tensor.
    pub fn new(
        groups: &[Vec<Draft>],
        tensors: &[Tensor],
        readers: &[usize],
        capacity: usize,
    ) -> Option<Self> {
        let (mut stages, mut kernels, mut stored) = (Vec::<Stage>::new(), Vec::new(), 0);
        for (number, group) in groups.iter().enumerate().take(MOST_STAGES) {
            let [draft] = &group[..] else { break };
            let head = &draft.instrs[0];
            if !is_narrow(head, tensors) || number >= LONG && stored > MOST_STORED {
                break;
            }
            let (kernel, bound) = draft.kernel(tensors);
            if !kernels.contains(&kernel) {
                kernels.push(kernel.clone());
            }
            // The last word of a stage's offsets names its kind.
            if bound.len() > 7 || kernels.len() > MOST_KINDS {
                break;
            }
            let locals = kernel.bound().map(|local| (local, 0)).collect();
            let mut stage = Stage { kind: Kind { kernel, carried: None, bound: locals }, tensors: bound };
            if let (Some(last), Some(shape)) = (stages.last_mut(), Contraction::of_rows(head)) {
                let (a, depth) = (&head.reads[shape.a], head.dims[shape.k[0]]);
                let whole_rows = a.guards.is_empty() && a.at.offset == 0 && a.at.strides[shape.k[0]] == 1;
                let made_last = |tensor: &TensorId| {
                    groups[number - 1][0].stored.contains(tensor)
                        && tensors[*tensor].size == Size::per_row(depth)
                };
                let Some(carried) = a.tensor.filter(made_last).filter(|_| whole_rows) else { break };
                let (written, read) = (last.place_of(carried)?, stage.place_of(carried)?);
                last.kind.carried = Some(last.kind.bound[written].0);
                if readers[carried] == 1 && tensors[carried].location.is_none() {
                    last.unbind(written);
                    stage.unbind(read);
                }
            }
            stored +=
                draft.stored.iter().map(|&tensor| tensors[tensor].size.for_rows(capacity)).sum::<usize>();
            stages.push(stage);
        }
        let products = stages.iter().filter(|stage| stage.kind.kernel.head().folds()).count();
        (products > 1).then_some(Self { stages })
    }

    pub fn tensors(&self) -> impl Iterator<Item = TensorId> {
        self.stages.iter().flat_map(|stage| stage.tensors.iter().copied())
    }

    /// Adds the chain's module to the plan. `None` if its tensors lie in more buffers than can be bound.
    pub fn dispatch(&self, plan: &mut Plan, tensors: &[Tensor], places: &[Location]) -> Option<Dispatch> {
        let (mut buffers, mut kinds, mut offsets) = (Vec::new(), Vec::new(), Vec::new());
        let mut writable = Vec::new();
        for stage in &self.stages {
            let (mut kind, mut words) = (stage.kind.clone(), [0; 8]);
            for (((local, binding), &tensor), word) in
                kind.bound.iter_mut().zip(&stage.tensors).zip(&mut words)
            {
                (*binding, *word) =
                    (number_in(&mut buffers, places[tensor].slot), places[tensor].offset as u32);
                writable.resize(buffers.len(), false);
                writable[*binding] |= kind.kernel.tensors[*local].stored;
            }
            words[7] = number_in(&mut kinds, kind) as u32;
            offsets.push(words);
        }
        if buffers.len() > super::fuse::BINDINGS {
            return None;
        }
        let source = wgsl::chain(&kinds, self.stages.len(), &writable);
        let known = plan.modules.iter().position(|module| module.source == source);
        let capacity = plan.target.capacity;
        let products = self.stages.iter().map(|stage| stage.kind.kernel.head()).filter(|head| head.folds());
        let steps: Vec<usize> =
            products.map(|head| head.extent(0..head.dims.len()).for_rows(capacity)).collect();
        let mut touched: Vec<TensorId> = self.tensors().collect();
        let label = format!("{} and on: a chain of {} products", tensors[touched[0]].label, steps.len());
        touched.sort_unstable();
        touched.dedup();
        Some(Dispatch {
            module: known.unwrap_or_else(|| plan.add_module("chain", source, writable)),
            bindings: buffers
                .iter()
                .map(|&buffer| Binding { buffer, range: 0..plan.buffers[buffer] })
                .collect(),
            offsets,
            instances: 1,
            grid: Grid(vec![(Size::per_row(1), ROWS)]),
            label,
            product: None,
            flops: 2.0 * steps.iter().sum::<usize>() as f64,
            bytes: touched.iter().map(|&tensor| 4 * tensors[tensor].size.for_rows(capacity)).sum(),
        })
    }
}

/// The place of `item` in `list`, to which it is added if it is new.
fn number_in<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
