//! Takes a program through the planner's passes, in their order.

use std::collections::BTreeSet;

use super::assemble::Assembler;
use super::choices::{self, Choices};
use super::dispatch::Plan;
use super::fuse::{self, Room};
use super::kernel::Draft;
use super::method::Method;
use super::target::Target;
use super::work::{KernelGroup, Work};
use super::{bias, bundle, chain, layout, lines, merge, siblings};
use crate::backend::memory::Slabs;
use crate::backend::pitch::{self, Pitch};
use crate::program::{Fold, Location, Program, Tensor};

impl Plan {
    #[cfg(test)]
    pub fn new(program: &Program, target: Target) -> Self {
        Self::tuned(program, target, &Choices::default())
    }

    /// `choices` apply where the target leaves the choice open.
    pub fn tuned(program: &Program, target: Target, choices: &Choices) -> Self {
        Self::if_it_binds(program, target, choices).expect("each plain kernel has a binding for each tensor")
    }

    /// `None` if a shortcut's tensors lie in more buffers than a kernel can bind.
    pub fn if_it_binds(program: &Program, mut target: Target, choices: &Choices) -> Option<Self> {
        target.chaining =
            target.chaining.or(choices.get(&choices::chaining_key(&target)).map(|&choice| choice > 0));
        let target = target.without_distrusted();
        // Kernels count on their temporaries sharing a few slabs. Where they don't, each gets a binding of its own.
        let apart = Target { chaining: Some(false), ..target };
        let attempts = [(target, true), (apart, true), (apart, false)];
        attempts.into_iter().find_map(|(target, shares)| Self::attempt(program, target, choices, shares))
    }

    fn attempt(program: &Program, target: Target, choices: &Choices, shares_bindings: bool) -> Option<Self> {
        let (tensors, phases) = arrange(program, &target, choices, shares_bindings);
        let (buffers, places) = allocate(program, &tensors, &phases, &target);
        let plan = Self::empty(target, buffers, program.cycles.clone());
        let mut assembler = Assembler::new(plan, &tensors, &places);
        for works in &phases {
            let dispatches: Option<Vec<_>> = works.iter().map(|work| assembler.dispatches(work)).collect();
            assembler.plan.phases.push(dispatches?.into_iter().flatten().collect());
        }
        Some(assembler.plan)
    }
}

/// Takes each phase through the passes. Also returns the tensors, with those that the passes add.
fn arrange(
    program: &Program,
    target: &Target,
    choices: &Choices,
    shares_bindings: bool,
) -> (Vec<Tensor>, Vec<Vec<Work>>) {
    let mut program = program.code();
    let stretches = cut_at_fences(&mut program);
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
    let mut tensors = program.tensors.clone();
    let mut readers = vec![0; program.tensors.len()];
    phases.iter().flatten().flat_map(Draft::loads).for_each(|tensor| readers[tensor] += 1);
    let arrange_phase = |drafts: Vec<Draft>| {
        let mut groups = match target.fusion {
            true => {
                let mut drafts = lines::join(drafts, room, &mut readers, target);
                if target.bundles() {
                    siblings::free(&mut drafts, room, &mut readers, target);
                }
                merge::merge(drafts, &tensors, target)
            }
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
            let next =
                groups.last_mut().filter(|next| target.bundles() && group.len() == 1 && next.len() == 1);
            let next = next.map(|next| (&mut next[0], shares_bindings));
            add_steps(&group, &target, product.as_deref(), next, &mut tensors, &mut works);
        }
        if target.bundles() { bundle::bundle(works) } else { works }
    };
    let mut arranged = phases.into_iter().map(arrange_phase);
    let phases =
        stretches.into_iter().map(|count| arranged.by_ref().take(count).flatten().collect()).collect();
    (tensors, phases)
}

/// Makes a phase of each stretch between fences, since no pass moves work across phases. Returns how many each of the
/// old phases has become.
fn cut_at_fences(program: &mut Program) -> Vec<usize> {
    let mut counts = Vec::new();
    for phase in std::mem::take(&mut program.phases) {
        let stretches = Vec::from_iter(phase.chunk_by(|_, next| !program.fences.contains(&next.out)));
        counts.push(stretches.len());
        program.phases.extend(stretches.into_iter().map(<[_]>::to_vec));
    }
    counts
}

/// Chooses a group's method, and adds its step, or several for a scatter or a fold that is split. The `next`
/// kernel may take over adding the chunks. It comes with [`Room::shares_bindings`].
fn add_steps(
    group: &[Draft],
    target: &Target,
    product: Option<&str>,
    mut next: Option<(&mut Draft, bool)>,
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
        if let Some((next, shares_bindings)) = next.take_if(|_| number == 1 && !scatters)
            && let Some(both) =
                lines::after_chunks(&group[0], next, Room { tensors, shares_bindings }, target)
        {
            *next = both;
            continue;
        }
        let Some(method) = method.filter(|_| number == 0) else {
            add_steps(&group, target, product, None, tensors, works);
            continue;
        };
        let kernel = group[0].kernel(tensors).0;
        let instances = group.iter().map(|draft| draft.kernel(tensors).1).collect();
        works.push(Work::Kernels(vec![KernelGroup {
            kernel,
            method,
            instances,
            product: product.map(str::to_owned),
        }]));
    }
}

/// The buffers' lengths, and each tensor's buffer and offset, in words.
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
    let slots =
        (0..program.slots.len()).map(|slot| program.words_of(slot, target.capacity).next_multiple_of(4));
    let mut buffers = Vec::from_iter(slots);
    let in_words = |tensor: &Tensor| {
        tensor.location.map(|at| Location { offset: tensor.encoding.words(at.offset), ..at })
    };
    let mut places = Vec::from_iter(tensors.iter().map(in_words));
    for kind in BTreeSet::from_iter(types.iter().copied()) {
        let touched = |work: &Work| {
            work.uses().into_iter().map(|(tensor, _)| tensor).filter(|&t| types[t] == kind).collect()
        };
        let uses = Vec::from_iter(phases.iter().map(|works| works.iter().map(touched).collect()));
        let mut slabs = Slabs::new(target.binding_limit);
        let found = slabs.lay_out(program, tensors, &uses, |tensor| tensor.words(target.capacity));
        let earlier = buffers.len() - program.slots.len();
        for (tensor, place) in found.into_iter().enumerate().filter(|&(tensor, _)| types[tensor] == kind) {
            places[tensor].get_or_insert(Location { slot: place.slot + earlier, ..place });
        }
        buffers.extend(slabs.lens);
    }
    (buffers, places.into_iter().flatten().collect())
}
