//! Evaluates a formula over a loop, a block of elements at a time, and folds the results.

use rayon::prelude::*;

use super::walk::PlainWalk;
use super::{Real, Rows};
use crate::program::formula::{Primitive, Step};
use crate::program::primitives::apply;
use crate::program::{Fold, Instr};

/// Elements evaluated together: few enough that a formula's steps stay in the first cache.
const BLOCK: usize = 512;
/// Elements a thread takes at a time. It is fixed, so results don't depend on the thread count.
const TASK: usize = 1 << 15;

pub(super) fn run<T: Real>(instr: &Instr, rows: Rows, sources: &[&[T]], out: &mut [T]) {
    let dims = instr.dims_for(rows.here);
    let kept = 0..instr.kept;
    let folded = instr.kept..dims.len();
    let depth: usize = dims[folded.clone()].iter().product();
    // Walk the folded axes outermost where the data runs along the kept ones, as for a bias.
    let runs_along = |axis: usize| instr.reads.iter().filter(|read| read.at.strides[axis] == 1).count();
    let downwards =
        instr.folds() && instr.kept > 0 && runs_along(instr.kept - 1) > runs_along(dims.len() - 1);
    let axes: Vec<usize> =
        if downwards { folded.chain(kept).collect() } else { kept.chain(folded).collect() };
    let walks: Vec<_> = instr
        .reads
        .iter()
        .zip(sources)
        .map(|(read, source)| PlainWalk::new(source, read, &dims, &axes))
        .collect();
    if let Fold::Scatter { stride, .. } = instr.fold {
        return scatter(&walks, depth, stride, instr.fold, out);
    }
    let job = Folding {
        steps: &instr.formula.steps,
        walks,
        batch_rows: rows.batch,
        fold: instr.fold,
        width: out.len(),
        depth,
        downwards,
    };

    if !instr.folds() {
        return in_parts(out, TASK, |first, part| {
            job.stretch(first, part.len(), |at, values| {
                part[at - first..][..values.len()].copy_from_slice(values)
            });
        });
    }
    let share = (TASK / depth.max(1)).max(if downwards { 256 } else { 1 });
    in_parts(out, share, |first, part| {
        // A long fold into few results is itself cut into tasks.
        let reach = (TASK / part.len()).max(1);
        let partial =
            |task: usize| job.fold(first..first + part.len(), task * reach..depth.min((task + 1) * reach));
        let tasks = depth.div_ceil(reach).max(1);
        let partials: Vec<Vec<f64>> =
            if tasks == 1 { vec![partial(0)] } else { (0..tasks).into_par_iter().map(partial).collect() };
        for (at, result) in part.iter_mut().enumerate() {
            *result = T::round(
                partials.iter().fold(job.fold.identity(), |sum, partial| job.fold.join(sum, partial[at])),
            );
        }
    });
}

/// One thread joins all, so the order is fixed.
fn scatter<T: Real>(walks: &[PlainWalk<T>], steps: usize, stride: usize, fold: Fold, out: &mut [T]) {
    let mut sums =
        Vec::from_iter(out.iter().map(|&old| if fold.puts() { old.into() } else { fold.identity() }));
    let mut blocks = [[T::ZERO; BLOCK]; 2];
    for start in (0..steps).step_by(BLOCK) {
        let count = BLOCK.min(steps - start);
        walks.iter().zip(&mut blocks).for_each(|(walk, block)| walk.fetch(start, &mut block[..count]));
        let [values, indices] = &blocks;
        walks[2].each_place(start, &indices[..count], stride, |step, place| {
            let sum = &mut sums[place.min(out.len() - 1)];
            match fold.puts() {
                true if indices[step] < T::ZERO => {}
                true => *sum = values[step].into(),
                false => *sum = fold.join(*sum, values[step].into()),
            }
        });
    }
    out.iter_mut().zip(sums).for_each(|(to, sum)| *to = T::round(sum));
}

/// Calls `work` on each `len` elements of `out`, with the number of the first, on all threads.
fn in_parts<T: Real>(out: &mut [T], len: usize, work: impl Fn(usize, &mut [T]) + Sync) {
    if out.len() > len {
        out.par_chunks_mut(len).enumerate().for_each(|(number, part)| work(number * len, part));
    } else if !out.is_empty() {
        work(0, out);
    }
}

struct Folding<'a, T> {
    steps: &'a [Step],
    walks: Vec<PlainWalk<'a, T>>,
    batch_rows: usize,
    fold: Fold,
    /// The number of results, and of elements folded into each.
    width: usize,
    depth: usize,
    downwards: bool,
}

impl<T: Real> Folding<'_, T> {
    /// Folds the steps `along` the folded axes, for some results. Sums are kept in `f64`.
    fn fold(&self, results: std::ops::Range<usize>, along: std::ops::Range<usize>) -> Vec<f64> {
        let mut sums = vec![self.fold.identity(); results.len()];
        let (major, minor, pitch) =
            if self.downwards { (along, results, self.width) } else { (results, along, self.depth) };
        let lines = if minor.len() == pitch { major.len().max(1) } else { 1 };
        for line in major.clone().step_by(lines) {
            self.stretch(line * pitch + minor.start, lines * minor.len(), |mut at, mut values| {
                while !values.is_empty() {
                    let run;
                    (run, values) = values.split_at(values.len().min(pitch - at % pitch));
                    if self.downwards {
                        let sums = sums[at % pitch - minor.start..].iter_mut();
                        sums.zip(run).for_each(|(sum, &value)| *sum = self.fold.join(*sum, value.into()));
                    } else {
                        let sum = &mut sums[at / pitch - major.start];
                        *sum = self.fold.join(*sum, self.fold_run(run));
                    }
                    at += run.len();
                }
            });
        }
        sums
    }

    fn fold_run(&self, run: &[T]) -> f64 {
        let (whole, rest) = run.as_chunks::<8>();
        let mut lanes = [self.fold.identity(); 8];
        for chunk in whole {
            lanes
                .iter_mut()
                .zip(chunk)
                .for_each(|(lane, &value)| *lane = self.fold.join(*lane, value.into()));
        }
        lanes
            .into_iter()
            .chain(rest.iter().map(|&value| value.into()))
            .fold(self.fold.identity(), |a, b| self.fold.join(a, b))
    }

    /// Evaluates `len` steps of the walk from `start`, and hands each block of values to `sink`.
    fn stretch(&self, start: usize, len: usize, mut sink: impl FnMut(usize, &[T])) {
        let block = BLOCK.min(len).max(1);
        let mut registers = vec![T::ZERO; self.steps.len() * block];
        for (step, register) in self.steps.iter().zip(registers.chunks_mut(block)) {
            match step {
                Step::Constant(bits) => register.fill(T::round(f64::from_bits(*bits))),
                Step::BatchRows => register.fill(T::round(self.batch_rows as f64)),
                _ => {}
            }
        }
        for at in (start..start + len).step_by(block) {
            let count = block.min(start + len - at);
            let borrowed = |step: usize| match self.steps[step] {
                Step::Operand(number) => self.walks[number].borrow(at, count),
                _ => None,
            };
            for (number, step) in self.steps.iter().enumerate() {
                let (earlier, later) = registers.split_at_mut(number * block);
                let out = &mut later[..count];
                match *step {
                    Step::Operand(read) if borrowed(number).is_none() => self.walks[read].fetch(at, out),
                    Step::Apply(primitive, from) => {
                        let operands =
                            from.map(|step| borrowed(step).unwrap_or(&earlier[step * block..][..count]));
                        match (primitive, self.steps[from[0]]) {
                            (Primitive::Lookup(stride), Step::Operand(read)) => {
                                self.walks[read].look_up(at, operands[1], stride, out);
                            }
                            _ => apply(primitive, operands, out),
                        }
                    }
                    _ => {}
                }
            }
            let last = self.steps.len() - 1;
            sink(at, borrowed(last).unwrap_or(&registers[last * block..][..count]));
        }
    }
}
