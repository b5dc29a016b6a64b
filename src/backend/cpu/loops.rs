//! Runs a part of an instruction that is no matrix product: a formula at each element, or a fold of one.

use std::ops::Range;

use super::formula::{BLOCK, Compiled, Evaluator, Register};
use super::places::{Elements, LINE};
use crate::program::lines::Cut;
use crate::program::{Fold, Instr};

/// Blocks that are added in `f32` before their sums go on in `f64`.
const SHORT_SUM: usize = 32;

pub(super) struct Loop {
    formula: Compiled,
    fold: Option<Fold>,
    /// At full capacity: the results, and the terms of each.
    width: usize,
    depth: usize,
    /// Whether the folded axes are walked outermost, because the data runs along the results, as for a bias.
    pub downwards: bool,
}

impl Loop {
    pub fn new(instr: &Instr, capacity: usize) -> Self {
        let dims = instr.dims_for(capacity);
        let kept = 0..instr.kept;
        let folded = instr.kept..dims.len();
        let [width, depth] = [&kept, &folded].map(|axes| dims[axes.clone()].iter().product());
        let runs_along = |axis: usize| instr.reads.iter().filter(|read| read.at.strides[axis] == 1).count();
        let downwards = instr.folds()
            && instr.kept > 0
            && (runs_along(instr.kept - 1) > runs_along(dims.len() - 1)
                || dims[dims.len() - 1] < 4 && dims[instr.kept - 1] >= LINE);
        let axes: Vec<usize> =
            if downwards { folded.chain(kept).collect() } else { kept.chain(folded).collect() };
        let formula = Compiled::new(instr, &dims, &axes);
        Self { formula, fold: instr.folds().then_some(instr.fold), width, depth, downwards }
    }

    /// Writes the results from number `first` on. A fold joins these `terms` of each to what `out` holds. If it is
    /// cut by its terms, `out` has all results.
    pub fn run(
        &self,
        (sources, batch_rows): (&[Elements], usize),
        (first, out): (usize, &mut [f32]),
        (cut, terms): (Cut, Range<usize>),
        registers: &mut Vec<Register>,
    ) {
        let mut evaluator = Evaluator::new(&self.formula, sources, batch_rows, registers);
        match self.fold {
            None => {
                for block in self.blocks(first..first + out.len()) {
                    evaluator.write(block.start, &mut out[block.start - first..block.end - first]);
                }
            }
            Some(fold) if self.downwards => {
                // With few results, a block holds several terms of each. That changes the order of the sum, so it
                // must not depend on how the threads have shared the results out.
                let lines = if cut == Cut::Terms { (BLOCK / self.width).max(1) } else { 1 };
                for block in self.blocks(first..first + out.len()) {
                    let out = &mut out[block.start - first..block.end - first];
                    self.fold_downwards(fold, &mut evaluator, (block.start, out), (terms.clone(), lines));
                }
            }
            Some(fold) if terms.len() == self.depth && self.depth <= BLOCK => {
                let count = BLOCK / self.depth;
                for (number, out) in out.chunks_mut(count).enumerate() {
                    let values =
                        evaluator.values((first + number * count) * self.depth, out.len() * self.depth);
                    join_runs(fold, out, values);
                }
            }
            Some(fold) => {
                for (result, out) in (first..).zip(out) {
                    let start = result * self.depth;
                    let total = self.blocks(start + terms.start..start + terms.end).fold(
                        f64::from(*out),
                        |total, block| {
                            let mut part = [fold.identity() as f32];
                            join_runs(fold, &mut part, evaluator.values(block.start, block.len()));
                            fold.join(total, part[0].into())
                        },
                    );
                    *out = total as f32;
                }
            }
        }
    }

    fn blocks(&self, steps: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let from = move |at: usize| (at < steps.end).then(|| at..self.formula.block_end(at, steps.end));
        std::iter::successors(from(steps.start), move |last| from(last.end))
    }

    fn fold_downwards(
        &self,
        fold: Fold,
        evaluator: &mut Evaluator,
        (first, out): (usize, &mut [f32]),
        (terms, lines): (Range<usize>, usize),
    ) {
        let mut fold_some = |some: Range<usize>, sums: &mut [f32]| {
            for term in some.clone().step_by(lines) {
                let len = lines.min(some.end - term) * (sums.len() / lines);
                join_runs(fold, &mut sums[..len], evaluator.values(term * self.width + first, len));
            }
        };
        if lines == 1 && terms.len() <= SHORT_SUM {
            return fold_some(terms, out);
        }
        let mut totals = Vec::from_iter(out.iter().copied().map(f64::from));
        let mut sums = Register([0.0; BLOCK]);
        let sums = &mut sums.0[..lines * out.len()];
        for start in terms.clone().step_by(SHORT_SUM * lines) {
            sums.fill(fold.identity() as f32);
            fold_some(start..terms.end.min(start + SHORT_SUM * lines), sums);
            for line in sums.chunks(out.len()) {
                totals.iter_mut().zip(line).for_each(|(total, &sum)| *total = fold.join(*total, sum.into()));
            }
        }
        out.iter_mut().zip(totals).for_each(|(out, total)| *out = total as f32);
    }
}

/// Cuts `values` into a run for each of `sums`, and joins it to that.
pub(super) fn join_runs(fold: Fold, sums: &mut [f32], values: &[f32]) {
    pulp::Arch::new().dispatch(Joining { fold, sums, values });
}

struct Joining<'a> {
    fold: Fold,
    sums: &'a mut [f32],
    values: &'a [f32],
}

impl Joining<'_> {
    #[inline(always)]
    fn with(self, fold: Fold) {
        if self.sums.len() == self.values.len() {
            for (sum, &value) in self.sums.iter_mut().zip(self.values) {
                *sum = fold.join(*sum, value);
            }
            return;
        }
        let depth = self.values.len() / self.sums.len();
        for (sum, run) in self.sums.iter_mut().zip(self.values.chunks_exact(depth)) {
            let (whole, rest) = run.as_chunks::<LINE>();
            if let Some((&first, others)) = whole.split_first() {
                let mut lanes = first;
                for chunk in others {
                    for lane in 0..LINE {
                        lanes[lane] = fold.join(lanes[lane], chunk[lane]);
                    }
                }
                // Seen through, the tree below makes the compiler use narrow vectors above too.
                let mut lanes = std::hint::black_box(lanes);
                for half in [8, 4, 2, 1] {
                    for lane in 0..half {
                        lanes[lane] = fold.join(lanes[lane], lanes[lane + half]);
                    }
                }
                *sum = fold.join(*sum, lanes[0]);
            }
            *sum = rest.iter().fold(*sum, |sum, &value| fold.join(sum, value));
        }
    }
}

impl pulp::WithSimd for Joining<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, _: S) {
        if self.fold == Fold::Sum { self.with(Fold::Sum) } else { self.with(Fold::Max) }
    }
}
