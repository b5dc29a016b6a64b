//! Lets attention form its mask score by score, where a stored one would grow with the square of the length.

use std::collections::{HashMap, HashSet};

use super::attending::MOST_EXTRAS;
use super::{Fold, Instr, Linear, Program, Read, TensorId};
use crate::base::shape::contiguous_strides;

/// The most steps that a formula gains.
const MOST_STEPS: usize = 48;

/// The element-wise loops of a program, by their results.
type Makers<'a> = HashMap<TensorId, &'a Instr>;

impl Program {
    /// Each attending instruction with many keys takes over the loops that make its masks, if that leaves it no operand
    /// with a value for each score. What those loops read stays as it is until the sweeps are over, as all operands of the
    /// forward pass do.
    pub(super) fn form_masks_in_attention(&mut self) {
        let can_be_formed = |instr: &&Instr| {
            let looks_up = instr.reads.iter().any(|read| instr.looks_up(read));
            !instr.folds() && !looks_up && self.tensors[instr.out].location.is_none()
        };
        let makers = self.phases.iter().flatten().filter(can_be_formed);
        let makers = Makers::from_iter(makers.map(|instr| (instr.out, instr)));
        let attending = self.phases.iter().flatten().filter(|instr| instr.attends_to_many());
        let formed = Vec::from_iter(attending.map(|instr| forming_masks(instr, &makers)));
        let attending = self.phases.iter_mut().flatten().filter(|instr| instr.attends_to_many());
        for (instr, formed) in attending.zip(formed) {
            if let Some(formed) = formed {
                *instr = formed;
            }
        }
    }
}

fn forming_masks(original: &Instr, makers: &Makers) -> Option<Instr> {
    let (own, other, _) = original.attended_axes();
    let is_mask = |read: &Read| read.tensor.is_some() && read.varies_with(own) && read.varies_with(other);
    let mut instr = original.clone();
    while let Some(mask) = instr.reads[..instr.formula_reads()].iter().position(is_mask) {
        let maker = makers.get(&instr.reads[mask].tensor?)?;
        instr = with_maker(&instr, mask, maker)?;
        if instr.formula.steps.len() > original.formula.steps.len() + MOST_STEPS {
            return None;
        }
    }
    let tensors = instr.reads[..instr.formula_reads()].iter().filter_map(|read| read.tensor);
    // Backward, the statistics and the mean are read too.
    let statistics = if instr.goes_back() { 2 } else { 0 };
    (HashSet::<_>::from_iter(tensors).len() <= MOST_EXTRAS + statistics).then_some(instr)
}

/// `instr` with the formula of `maker` in the place of its operand number `mask`.
fn with_maker(instr: &Instr, mask: usize, maker: &Instr) -> Option<Instr> {
    let (operands, roles) = instr.reads.split_at(instr.formula_reads());
    let indices = indices_in(&maker.dims, &operands[mask], &instr.dims)?;
    let mut all = operands.to_vec();
    for read in &maker.reads {
        let mut read = read.clone();
        read.linears_mut().for_each(|linear| *linear = at_indices(linear, &indices, instr.dims.len()));
        all.push(read);
    }
    let (formula, used) = instr.formula.with_inner(operands.len(), mask, &maker.formula, maker.reads.len());
    let mut attending = instr.attending()?;
    let renumbered =
        |operand: u8| used.iter().position(|&old| old == usize::from(operand)).map(|new| new as u8);
    attending.pairings = attending.pairings.map(|operand| renumbered(operand?));
    let reads = used.iter().map(|&old| &all[old]).chain(roles).cloned().collect();
    Some(Instr { formula, reads, fold: Fold::Attention(attending), ..instr.clone() })
}

/// For each axis of a tensor with this `shape`, the index that `read` has along it, on a loop with `dims`. `None` unless
/// those are linear too.
fn indices_in(shape: &[usize], read: &Read, dims: &[usize]) -> Option<Vec<Linear>> {
    let mut rest = Some(read.at.clone()).filter(|_| read.guards.is_empty())?;
    let mut indices = Vec::new();
    for (&len, pitch) in shape.iter().zip(contiguous_strides(shape)) {
        let take = |value: &mut isize| {
            let steps = *value / pitch;
            *value %= pitch;
            steps
        };
        let index =
            Linear { offset: take(&mut rest.offset), strides: rest.strides.iter_mut().map(take).collect() };
        let (low, high) = index.bounds(dims);
        indices.push(Some(index).filter(|_| low >= 0 && high < len as isize)?);
    }
    Some(indices)
}

/// `linear` where its own indices are these, on a loop with so many axes.
fn at_indices(linear: &Linear, indices: &[Linear], axes: usize) -> Linear {
    let mut sum = Linear { offset: linear.offset, strides: vec![0; axes] };
    for (index, stride) in indices.iter().zip(&linear.strides) {
        sum.offset += stride * index.offset;
        sum.strides.iter_mut().zip(&index.strides).for_each(|(total, step)| *total += stride * step);
    }
    sum
}
