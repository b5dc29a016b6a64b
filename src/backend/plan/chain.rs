//! Runs successive narrow kernels in one dispatch. No operation mixes rows, so a workgroup can take
//! a few rows through all of them, and hand each layer's result to the next in workgroup memory.
//!
//! For a tall batch the weights' gradients are stages too. A fixed number of workgroups then share the rows out,
//! and what only the chain reads needs memory for their present rows alone.

use std::collections::{HashMap, HashSet};

use super::kernel::{Draft, Kernel};
use super::method::Grid;
use super::target::Target;
use crate::program::{Contraction, Instr, Read, Size, Tensor, TensorId};

/// The most values of a row that a stage takes or gives.
pub(super) const WIDTH: usize = 128;
/// The values that a workgroup holds. With a part of a weight, they fill 16 KiB.
const HELD: usize = 2048;
/// The stages' offsets must fit in a uniform buffer. The last of a stage's words names its kind. `chain.wgsl`
/// takes them as two quads.
const MOST_STAGES: usize = 512;
pub(super) const WORDS: usize = 8;
/// Stages that differ in their code, which bounds the time to compile. A weight's gradient has little.
const MOST_KINDS: usize = 12;
/// An invocation's turns of all loops. Lavapipe 22 silently stops at 65,535.
const MOST_TURNS: usize = 60_000;
/// No memory is reused within a dispatch, so a long chain ends once it has stored this many elements.
const LONG: usize = 16;
const MOST_STORED: usize = 1 << 22;
/// The elements of all workgroups' partial gradients.
const MOST_PARTIAL: usize = 1 << 24;

/// A stage's code. Tensors have the kernel's numbers.
#[derive(Clone, PartialEq)]
pub(super) struct Kind {
    pub kernel: Kernel,
    /// The result that later stages take from workgroup memory.
    pub carried: Option<TensorId>,
    /// For a weight's gradient: the number of the read that it takes from there.
    pub gathers: Option<usize>,
    /// The tensors in memory, each with whether it has room for the workgroups' present rows only.
    pub bound: Vec<(TensorId, bool)>,
}

pub(super) struct ChainStage {
    pub kind: Kind,
    /// The program's tensor for each of [`Kind::bound`].
    pub tensors: Vec<TensorId>,
}

pub(super) struct Chain {
    pub stages: Vec<ChainStage>,
    /// The most values of a row, and so the rows, that a workgroup holds.
    pub width: usize,
    pub rows: usize,
    /// Their fixed number, if the chain forms weights' gradients.
    pub workgroups: Option<usize>,
}

/// A stage while the chain is put together. Tensors have the program's numbers.
struct Link {
    draft: Draft,
    carried: Option<TensorId>,
    /// The number of the head's read that comes from workgroup memory.
    takes: Option<usize>,
    gathers: bool,
}

/// The widest of a narrow layer's sides, or the width of a plain loop over narrow rows.
pub(super) fn narrow_width(head: &Instr, tensors: &[Tensor]) -> Option<usize> {
    let size = tensors[head.out].size;
    let depth = if head.folds() { head.dims[Contraction::of_rows(head)?.k[0]] } else { 0 };
    Some(size.len.max(depth)).filter(|&width| size.batched && width <= WIDTH)
}

/// The tensor whose rows `read` takes whole, but for their padding, along this axis.
fn whole_rows(head: &Instr, read: &Read, axis: usize, tensors: &[Tensor]) -> Option<TensorId> {
    let plain = read.guards.is_empty() && read.at.offset == 0 && read.at.strides[axis] == 1;
    let widths = [head.dims[axis], head.dims[axis].next_multiple_of(4)].map(Size::per_row);
    read.tensor.filter(|&tensor| plain && widths.contains(&tensors[tensor].size))
}

/// Whether an invocation of this stage may load from a buffer what another has stored in an earlier one.
fn reads_from_others(draft: &Draft, earlier: &[Link], tensors: &[Tensor]) -> bool {
    let is_earlier = |tensor: TensorId| earlier.iter().any(|link| link.draft.stored.contains(&tensor));
    let is_own = |tensor: TensorId| draft.instrs.iter().any(|instr| instr.out == tensor);
    let size = tensors[draft.instrs[0].out].size;
    let mut loads_earlier = false;
    let mut moves_elements = false;
    for instr in &draft.instrs {
        let from_workgroup_memory = Contraction::of_rows(instr).map(|shape| shape.a);
        for (_, read) in instr.reads.iter().enumerate().filter(|&(at, _)| Some(at) != from_workgroup_memory) {
            let Some(tensor) = read.tensor.filter(|&tensor| is_earlier(tensor) || is_own(tensor)) else {
                continue;
            };
            loads_earlier |= is_earlier(tensor);
            moves_elements |= instr.folds() || tensors[tensor].size != size || !read.is_in_order(&instr.dims);
        }
    }
    loads_earlier && moves_elements
}

fn turns(head: &Instr) -> usize {
    48 + if head.folds() { head.dims[head.kept] } else { 0 }
}

impl Chain {
    /// Takes the longest chain off the end of `groups`, which are in reverse order. `readers` counts the reads of
    /// each tensor from memory.
    pub fn take(
        groups: &mut Vec<Vec<Draft>>,
        tensors: &mut Vec<Tensor>,
        readers: &[usize],
        target: &Target,
    ) -> Option<Self> {
        let mut links = Vec::<Link>::new();
        let mut kernels = Vec::new();
        let mut stored = 0;
        let mut spent = 0;
        let mut width = WIDTH / 2;
        for (number, group) in groups.iter().rev().enumerate().take(MOST_STAGES) {
            let [draft] = &group[..] else { break };
            let head = &draft.instrs[0];
            let Some(head_width) =
                narrow_width(head, tensors).filter(|_| draft.passes.is_empty() && !draft.puts())
            else {
                break;
            };
            let (kernel, bound) = draft.kernel(tensors);
            if !kernels.contains(&kernel) {
                kernels.push(kernel);
            }
            spent += turns(head);
            let is_long = number >= LONG && stored > MOST_STORED || spent > MOST_TURNS;
            if is_long || bound.len() >= WORDS || kernels.len() > MOST_KINDS {
                break;
            }
            if !target.coherent && reads_from_others(draft, &links, tensors) {
                break;
            }
            let mut takes = None;
            if let (Some(last), Some(shape)) = (links.last_mut(), Contraction::of_rows(head)) {
                let rows = whole_rows(head, &head.reads[shape.a], shape.k[0], tensors);
                let Some(carried) = rows.filter(|tensor| last.draft.stored.contains(tensor)) else { break };
                last.carried = Some(carried);
                takes = Some(shape.a);
            }
            stored +=
                draft.stored.iter().map(|&out| tensors[out].size.for_rows(target.capacity)).sum::<usize>();
            width = width.max(head_width.next_power_of_two());
            links.push(Link { draft: draft.clone(), carried: None, takes, gathers: false });
        }
        if links.iter().filter(|link| link.draft.instrs[0].folds()).count() < 2 {
            return None;
        }
        groups.truncate(groups.len() - links.len());
        let mut chain = Self { stages: Vec::new(), width, rows: HELD / width, workgroups: None };
        chain.add_gradients(&mut links, groups, tensors, target);
        chain.bind(links, tensors, readers);
        Some(chain)
    }

    /// Puts each weight's gradient after the stage that forms its X*. What joins the partial ones takes its place.
    fn add_gradients(
        &mut self,
        links: &mut Vec<Link>,
        groups: &mut Vec<Vec<Draft>>,
        tensors: &mut Vec<Tensor>,
        target: &Target,
    ) {
        let blocks = target.capacity.div_ceil(self.rows);
        let most = target.class.busy() / 128;
        if blocks < most / 2 || links.len() > LONG {
            return;
        }
        let later =
            HashSet::<TensorId>::from_iter(groups.iter().flatten().flat_map(|draft| draft.stored.clone()));
        let maker = |tensor: TensorId| links.iter().position(|link| link.draft.stored.contains(&tensor));
        // The stage to follow, and the number of the read that it hands on.
        let place = |draft: &Draft| {
            let head = &draft.instrs[0];
            Contraction::of(head).filter(|_| {
                head.kept == 2 && head.dims.len() == 3 && head.dims[2] == 1 && head.rows_axis == Some(2)
            })?;
            let rows = |read: &Read| {
                let axis = usize::from(read.varies_with(1));
                whole_rows(head, read, axis, tensors)
                    .filter(|t| head.dims[axis] <= self.width && !later.contains(t))
            };
            let operands = [rows(&head.reads[0])?, rows(&head.reads[1])?];
            let taken = usize::from(maker(operands[1]) > maker(operands[0]));
            let stage = maker(operands[taken])
                .filter(|&at| links[at].carried.is_none_or(|carried| carried == operands[taken]))?;
            let sums_taken = draft.side_sums.is_none_or(|sums| sums.of_a == head.reads[taken].varies_with(0));
            // An invocation loads the block of the other operand that it has stored, unless that has one column.
            let sees_other = target.coherent || tensors[operands[1 - taken]].size.len > 1;
            (sums_taken && sees_other).then_some((stage, taken))
        };
        let mut found = Vec::new();
        for (number, group) in groups.iter().enumerate() {
            for (member, draft) in group.iter().enumerate() {
                // A stage hands on only one of its results.
                let is_free =
                    |&(stage, _): &(usize, usize)| found.iter().all(|&(known, _, _, _)| known != stage);
                found.extend(
                    place(draft).filter(is_free).map(|(stage, taken)| (stage, taken, number, member)),
                );
            }
        }
        let partial: usize = found
            .iter()
            .map(|&(_, _, number, member)| tensors[groups[number][member].instrs[0].out].size.len)
            .sum();
        let count = blocks.div_ceil(2).min(most).min(MOST_PARTIAL.min(target.binding_limit) / partial.max(1));
        let spent = links.iter().map(|link| turns(&link.draft.instrs[0])).sum::<usize>() + 256 * found.len();
        if found.is_empty() || count < (most / 4).max(1) || blocks.div_ceil(count) * spent > MOST_TURNS {
            return;
        }
        self.workgroups = Some(count);
        let mut added = Vec::new();
        for &(stage, taken, number, member) in found.iter().rev() {
            let mut parts = groups[number].remove(member).split(count, target.capacity, tensors);
            let draft = parts.remove(0);
            links[stage].carried = draft.instrs[0].reads[taken].tensor;
            added.push((stage, Link { draft, carried: None, takes: Some(taken), gathers: true }));
            groups.splice(number + 1..number + 1, parts.into_iter().map(|join| vec![join]));
        }
        groups.retain(|group| !group.is_empty());
        added.sort_by_key(|(stage, _)| std::cmp::Reverse(*stage));
        added.into_iter().for_each(|(stage, link)| links.insert(stage + 1, link));
    }

    /// Makes the stages. A result that only they take from workgroup memory is not stored at all.
    fn bind(&mut self, links: Vec<Link>, tensors: &mut [Tensor], readers: &[usize]) {
        let (mut inner, mut taken) = (HashMap::<TensorId, usize>::new(), HashMap::<TensorId, usize>::new());
        for link in &links {
            link.draft.loads().for_each(|tensor| *inner.entry(tensor).or_default() += 1);
            let held = link.takes.and_then(|read| link.draft.instrs[0].reads[read].tensor);
            held.into_iter().for_each(|tensor| *taken.entry(tensor).or_default() += 1);
        }
        let made = HashSet::<TensorId>::from_iter(
            links.iter().filter(|link| !link.gathers).flat_map(|link| link.draft.stored.clone()),
        );
        let only = |reads: &HashMap<TensorId, usize>, tensor: TensorId| {
            made.contains(&tensor)
                && tensors[tensor].location.is_none()
                && reads.get(&tensor) == Some(&readers[tensor])
        };
        let mut scratch = HashSet::new();
        for Link { draft, carried, takes, gathers } in links {
            let (mut kernel, all) = draft.kernel(tensors);
            let mut bound = Vec::new();
            let mut bound_tensors = Vec::new();
            let locals = Vec::from_iter(kernel.bound());
            for (&local, &tensor) in locals.iter().zip(&all) {
                if only(&taken, tensor) {
                    kernel.tensors[local].stored = false;
                    continue;
                }
                let is_scratch = self.workgroups.is_some() && only(&inner, tensor);
                scratch.extend(is_scratch.then_some(tensor));
                bound.push((local, is_scratch));
                bound_tensors.push(tensor);
            }
            let carried = all.iter().position(|&tensor| Some(tensor) == carried).map(|place| locals[place]);
            let kind = Kind { kernel, carried, gathers: takes.filter(|_| gathers), bound };
            self.stages.push(ChainStage { kind, tensors: bound_tensors });
        }
        for tensor in scratch {
            tensors[tensor].size =
                Size::fixed(tensors[tensor].size.len * self.rows * self.workgroups.unwrap_or(0));
        }
    }

    pub fn grid(&self) -> Grid {
        Grid(vec![self.workgroups.map_or((Size::per_row(1), self.rows), |count| (Size::fixed(count), 1))])
    }
}
