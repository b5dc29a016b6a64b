//! A kernel: instructions that run as one dispatch, numbered so that equal ones compare equal.

use std::collections::HashMap;

use crate::base::Encoding;
use crate::program::formula::Formula;
use crate::program::{Fold, Instr, Join, Read, Size, Tensor, TensorId};

/// A kernel as fusion makes it, still with the program's own tensors.
#[derive(Clone, Debug, Default)]
pub(super) struct Draft {
    /// The first is the head: it sets the loop, and is the only one that may fold, but for `passes`.
    pub instrs: Vec<Instr>,
    /// The results that go to memory. The others stay in registers.
    pub stored: Vec<TensorId>,
    /// The tensor, if any, that a scatter joins its values into.
    pub atomic: Option<(TensorId, Atomic)>,
    pub side_sums: Option<SideSums>,
    /// In a kernel on lines: the results of its folds, in their order. Each has one value for a line.
    pub passes: Vec<TensorId>,
}

/// How a scatter's results are held as whole numbers, which join alike in any order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Atomic {
    /// In fixed point, at two words an element.
    Sums,
    /// In one word, which is ordered as the values are.
    Peaks,
}

impl Atomic {
    pub fn words(self) -> usize {
        if self == Self::Sums { 2 } else { 1 }
    }
}

/// A second result of a product: one operand's sums over k. That is a bias's gradient, beside its weight's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct SideSums {
    pub out: TensorId,
    pub of_a: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Operand {
    pub size: Size,
    pub stored: bool,
    pub half: bool,
    pub encoding: Encoding,
    pub atomic: Option<Atomic>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Kernel {
    pub tensors: Vec<Operand>,
    pub instrs: Vec<Instr>,
    pub side_sums: Option<SideSums>,
    pub passes: Vec<TensorId>,
}

impl Kernel {
    pub fn head(&self) -> &Instr {
        &self.instrs[0]
    }

    /// Whether its head reads f16, and so may round its other operand to that too.
    pub fn multiplies_halves(&self) -> bool {
        self.head().tensors_read().any(|tensor| self.tensors[tensor].half)
    }

    /// Whether, in a kernel on lines, a result has a value for each element of a line.
    pub fn is_spread(&self, tensor: TensorId) -> bool {
        !self.passes.is_empty() && self.tensors[tensor].size != self.tensors[self.head().out].size
    }

    /// Whether `tensor` is `source`, or is computed from it element by element.
    pub fn follows(&self, tensor: TensorId, source: TensorId) -> bool {
        let maker = self.instrs.iter().find(|instr| instr.out == tensor && !instr.folds());
        tensor == source
            || maker.is_some_and(|instr| instr.tensors_read().any(|read| self.follows(read, source)))
    }

    /// The tensors that are in memory, in the order of their bindings.
    pub fn bound(&self) -> impl Iterator<Item = TensorId> {
        (0..self.tensors.len())
            .filter(|&t| self.tensors[t].stored || self.instrs.iter().all(|instr| instr.out != t))
    }
}

impl Draft {
    /// Whether it stores a result at indices. Only a plain loop can.
    pub fn puts(&self) -> bool {
        self.instrs.iter().any(|instr| instr.fold.puts())
    }

    /// The tensor of each read from memory.
    pub fn loads(&self) -> impl Iterator<Item = TensorId> {
        let reads = self.instrs.iter().flat_map(Instr::tensors_read);
        reads.filter(|&tensor| self.instrs.iter().all(|instr| instr.out != tensor))
    }

    /// The kernel, and the program's tensor for each of its bindings.
    pub fn kernel(&self, tensors: &[Tensor]) -> (Kernel, Vec<TensorId>) {
        let mut order: Vec<TensorId> = Vec::new();
        let mut numbers: HashMap<TensorId, usize> = HashMap::new();
        let mut number = |tensor: TensorId, order: &mut Vec<TensorId>| {
            *numbers.entry(tensor).or_insert_with(|| {
                order.push(tensor);
                order.len() - 1
            })
        };
        for &tensor in std::iter::once(&self.instrs[0].out).chain(&self.stored).chain(&self.passes) {
            number(tensor, &mut order);
        }
        let mut instrs = Vec::new();
        let mut next = 0;
        while let Some(&tensor) = order.get(next) {
            if let Some(mut instr) = self.instrs.iter().find(|instr| instr.out == tensor).cloned() {
                instr.out = next;
                instr
                    .reads
                    .iter_mut()
                    .filter_map(|read| read.tensor.as_mut())
                    .for_each(|t| *t = number(*t, &mut order));
                instrs.push(instr);
            }
            next += 1;
        }
        let operand = |&tensor: &TensorId| Operand {
            size: tensors[tensor].size,
            stored: self.stored.contains(&tensor),
            half: tensors[tensor].half,
            encoding: tensors[tensor].encoding,
            atomic: self.atomic.filter(|(target, _)| *target == tensor).map(|(_, atomic)| atomic),
        };
        let side_sums = self.side_sums.map(|sums| SideSums { out: numbers[&sums.out], ..sums });
        let passes = self.passes.iter().map(|fold| numbers[fold]).collect();
        let kernel = Kernel { tensors: order.iter().map(operand).collect(), instrs, side_sums, passes };
        let bound = kernel.bound().map(|local| order[local]).collect();
        (kernel, bound)
    }

    /// The kernel that folds each of `count` chunks; then one that folds their results and does the
    /// rest, and one for the side sums.
    pub fn split(&self, count: usize, capacity: usize, tensors: &mut Vec<Tensor>) -> Vec<Self> {
        let mut in_chunks = |out: TensorId| {
            let size = tensors[out].size;
            let partial = tensors.len();
            let pitch = size.for_rows(capacity);
            tensors.push(tensors[out].helper(Size::fixed(pitch * count)));
            let join = Instr {
                out,
                dims: vec![size.len, count],
                kept: 1,
                rows_axis: size.batched.then_some(0),
                fold: self.instrs[0].fold,
                formula: Formula::identity(),
                reads: vec![Read::plain(Some(partial), vec![1, pitch as isize])],
            };
            (partial, join)
        };
        let mut parts = vec![self.clone(), Self { side_sums: None, ..self.clone() }];
        (parts[0].instrs[0].out, parts[1].instrs[0]) = in_chunks(self.instrs[0].out);
        parts[0].stored = vec![parts[0].instrs[0].out];
        if let Some(sums) = self.side_sums {
            let (out, join) = in_chunks(sums.out);
            parts[0].stored.push(out);
            parts[0].side_sums = Some(SideSums { out, ..sums });
            parts[1].stored.retain(|&tensor| tensor != sums.out);
            parts.push(Self { instrs: vec![join], stored: vec![sums.out], ..Self::default() });
        }
        parts
    }

    /// Three plain loops for a scatter: they clear the sums, add to them, and do the rest with them.
    pub fn scatter(&self, tensors: &mut Vec<Tensor>) -> Vec<Self> {
        let sums = tensors.len();
        let result = self.instrs[0].out;
        let is_max = matches!(self.instrs[0].fold, Fold::Scatter { join: Join::Max, .. });
        let atomic = if is_max { Atomic::Peaks } else { Atomic::Sums };
        let size = tensors[result].size;
        let words = Size { len: atomic.words() * size.len, ..size };
        tensors.push(tensors[result].helper(words));
        let zero = Formula::record(1, |v| v[0].constant(0.0)).0;
        let clear = Self {
            instrs: vec![Instr::map(sums, vec![words.len], size.batched, zero, Vec::new())],
            stored: vec![sums],
            ..Self::default()
        };
        let mut rest = Self { atomic: Some((sums, atomic)), ..self.clone() };
        let mut add = Self { stored: vec![sums], ..rest.clone() };
        add.instrs[0].out = sums;
        add.instrs[0].kept = add.instrs[0].dims.len();
        rest.instrs[0] = Instr::copy(result, size, sums);
        vec![clear, add, rest]
    }
}
