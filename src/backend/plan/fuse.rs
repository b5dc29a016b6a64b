//! Fusion: which instructions share a kernel, so that their results stay in registers.
//!
//! An element-wise instruction with one user is *inlined*: computed where it is read. One that
//! is left joins the kernel that forms its last operand, if it reads that element for element.

use std::collections::BTreeSet;

use super::kernel::Draft;
use crate::program::{Contraction, Instr, Program, Tensor, TensorId};

/// Storage buffers that a kernel may bind on any device.
pub(super) const BINDINGS: usize = 8;
/// Instructions in one kernel, at most, which bounds the time to compile it.
const INSTRS: usize = 32;

/// The tensors in memory that a kernel may have.
pub(super) const MOST_TENSORS: usize = 16;

/// Tells whether a kernel can bind some tensors.
#[derive(Clone, Copy)]
pub(super) struct Room<'a> {
    pub tensors: &'a [Tensor],
    /// Whether the tensors of a slot count as one binding, and all temporaries as two.
    pub shares_bindings: bool,
}

impl Room<'_> {
    /// `more` are tensors that are not known yet.
    pub fn allows(self, tensors: impl Iterator<Item = TensorId>, more: usize) -> bool {
        let tensors = BTreeSet::from_iter(tensors);
        let slots =
            Vec::from_iter(tensors.iter().filter_map(|&tensor| Some(self.tensors[tensor].location?.slot)));
        let shared = (tensors.len() - slots.len()).min(2) + BTreeSet::from_iter(slots).len();
        let bindings = if self.shares_bindings { shared } else { tensors.len() };
        bindings + more <= BINDINGS && tensors.len() + more <= MOST_TENSORS
    }
}

/// An instruction with those inlined into it.
#[derive(Clone, Default)]
struct Tree {
    instrs: Vec<usize>,
    /// The tensors read from outside, each with whether element i is read for result i only.
    leaves: Vec<(TensorId, bool)>,
}

impl Tree {
    fn add_leaf(&mut self, tensor: TensorId, in_order: bool) {
        match self.leaves.iter_mut().find(|leaf| leaf.0 == tensor) {
            Some(leaf) => leaf.1 &= in_order,
            None => self.leaves.push((tensor, in_order)),
        }
    }
}

/// The kernels of each phase, in an order that can run.
pub(super) fn fuse(program: &Program, room: Room, enabled: bool) -> Vec<Vec<Draft>> {
    let numbered = program.phases.iter().enumerate();
    let (phases, instrs): (Vec<usize>, Vec<&Instr>) =
        numbered.flat_map(|(phase, all)| all.iter().map(move |instr| (phase, instr))).unzip();
    let trees = inline(program, &instrs, &phases, room, enabled);

    // How many trees read each tensor from memory. A tree whose result none reads was inlined everywhere.
    let mut readers = vec![0_usize; program.tensors.len()];
    let mut roots = Vec::new();
    for (number, instr) in instrs.iter().enumerate().rev() {
        // Attention's kernel stores a result even where only its statistics are needed.
        if instr.attending().is_some() {
            readers[instr.out] = readers[instr.out].max(1);
        }
        if readers[instr.out] > 0 || program.tensors[instr.out].location.is_some() {
            trees[number].leaves.iter().for_each(|leaf| readers[leaf.0] += 1);
            roots.push(number);
        }
    }

    let mut kernels: Vec<Vec<usize>> = Vec::new();
    let mut kernel_of: Vec<Option<usize>> = vec![None; program.tensors.len()];
    let mut source_of: Vec<Option<&Instr>> = vec![None; program.tensors.len()];
    let stored = |members: &[usize]| -> Vec<TensorId> {
        let inside =
            |tensor| members.iter().filter(|&&m| trees[m].leaves.iter().any(|leaf| leaf.0 == tensor)).count();
        let outs = members.iter().map(|&member| instrs[member].out);
        outs.filter(|&out| program.tensors[out].location.is_some() || readers[out] > inside(out)).collect()
    };
    let steps = |instr: &Instr| match instr.fold.puts() {
        true => instr.extent(0..instr.kept),
        false => program.tensors[instr.out].size,
    };
    for &number in roots.iter().rev() {
        let instr = instrs[number];
        let tree = &trees[number];
        // The result that it would be formed beside. Attention has several, and stores each by itself.
        let source_in = |kernel: usize| {
            let head = instrs[kernels[kernel][0]];
            if head.attending().is_none() {
                return Some(head);
            }
            let made_here = tree.leaves.iter().filter(|leaf| kernel_of[leaf.0] == Some(kernel));
            let sources = Vec::from_iter(made_here.filter_map(|leaf| source_of[leaf.0]));
            sources.first().copied().filter(|&first| {
                sources.iter().all(|other| other.out == first.out)
                    && !first.is_statistics()
                    && !instr.fold.puts()
            })
        };
        let accepts = |&kernel: &usize| {
            let members = [&kernels[kernel][..], &[number]].concat();
            let made_here = |tensor: TensorId| kernel_of[tensor] == Some(kernel);
            let loads =
                members.iter().flat_map(|&m| &trees[m].leaves).map(|leaf| leaf.0).filter(|&t| !made_here(t));
            phases[members[0]] == phases[number]
                && source_in(kernel).is_some_and(|source| steps(source) == steps(instr))
                && !(instr.fold.puts() && instrs[members[0]].folds())
                && tree.leaves.iter().all(|&(tensor, in_order)| in_order || !made_here(tensor))
                && members.iter().map(|&member| trees[member].instrs.len()).sum::<usize>() <= INSTRS
                && room.allows(loads.chain(stored(&members)), 0)
        };
        let producer = tree.leaves.iter().filter_map(|leaf| kernel_of[leaf.0]).max();
        // Failing that, the last kernel will do if it is a plain loop of the same size.
        let neighbour = kernels.len().checked_sub(1).filter(|&last| !instrs[kernels[last][0]].folds());
        let joined =
            producer.into_iter().chain(neighbour).filter(|_| enabled && !instr.folds()).find(accepts);
        let partner = kernels.len().checked_sub(1).filter(|&last| {
            matches!(kernels[last][..], [only] if phases[only] == phases[number] && instr.attends_with(instrs[only]))
        });
        source_of[instr.out] = joined.map_or(Some(instr), source_in);
        let kernel = joined.or(partner).unwrap_or_else(|| {
            kernels.push(Vec::new());
            kernels.len() - 1
        });
        kernels[kernel].push(number);
        kernel_of[instr.out] = Some(kernel);
    }

    let mut drafts = vec![Vec::new(); program.phases.len()];
    for members in &kernels {
        let all =
            members.iter().flat_map(|&member| &trees[member].instrs).map(|&number| instrs[number].clone());
        drafts[phases[members[0]]].push(Draft {
            instrs: all.collect(),
            stored: stored(members),
            ..Draft::default()
        });
    }
    drafts
}

fn inline(program: &Program, instrs: &[&Instr], phases: &[usize], room: Room, enabled: bool) -> Vec<Tree> {
    let mut writer: Vec<Option<usize>> = vec![None; program.tensors.len()];
    let mut uses = vec![0_usize; program.tensors.len()];
    let mut is_choice = vec![false; program.tensors.len()];
    for (number, instr) in instrs.iter().enumerate() {
        writer[instr.out] = Some(number);
        instr.tensors_read().for_each(|tensor| uses[tensor] += 1);
    }
    program.kinks.iter().for_each(|kink| is_choice[kink.choice] = true);

    let mut trees: Vec<Tree> = Vec::new();
    for (number, instr) in instrs.iter().enumerate() {
        let mut tree = Tree { instrs: vec![number], leaves: Vec::new() };
        let multiplies = Contraction::of(instr).or_else(|| Contraction::of_rows(instr)).is_some()
            || instr.attending().is_some();
        for (place, read) in instr.reads.iter().enumerate() {
            let Some(tensor) = read.tensor else { continue };
            let size = program.tensors[tensor].size;
            let in_order =
                !instr.folds() && size == instr.extent(0..instr.kept) && read.is_in_order(&instr.dims);
            let inlined = writer[tensor].filter(|&source| {
                // A kink's choice is a comparison, cheaper to repeat than to store.
                let once = uses[tensor] == 1
                    && instr.steps(1) <= size.len as f64
                    && instr.rows_axis.is_some() == size.batched
                    && phases[source] == phases[number];
                let still_to_read = instr.reads.len() - place - 1;
                enabled
                    && (once || is_choice[tensor])
                    && !multiplies
                    && !instrs[source].folds()
                    && program.tensors[tensor].location.is_none()
                    && room.allows(
                        tree.leaves.iter().chain(&trees[source].leaves).map(|leaf| leaf.0),
                        still_to_read + 2,
                    )
                    && tree.instrs.len() + trees[source].instrs.len() <= INSTRS / 2
            });
            match inlined {
                Some(source) => {
                    tree.instrs.extend(&trees[source].instrs);
                    trees[source].leaves.iter().for_each(|leaf| tree.add_leaf(leaf.0, leaf.1 && in_order));
                }
                None => tree.add_leaf(tensor, in_order),
            }
        }
        trees.push(tree);
    }
    trees
}
