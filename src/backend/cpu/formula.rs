//! Evaluates an instruction's formula, one primitive at a time on a block of elements.

use super::functions::apply;
use super::places::Source;
use super::walk::Walk;
use crate::program::Instr;
use crate::program::formula::{Primitive, Step};

/// Elements evaluated together: few enough that a formula's registers stay in the first cache.
pub(super) const BLOCK: usize = 512;

#[derive(Clone)]
#[repr(align(64))]
pub(super) struct Register(pub [f32; BLOCK]);

/// A formula on a loop whose axes are walked in some order.
pub(super) struct Compiled {
    /// Each with the register that takes its value.
    steps: Vec<(Step, usize)>,
    registers: usize,
    walks: Vec<Walk>,
    /// For each read, whether it is only a look-up's table, and so is never fetched.
    is_table: Vec<bool>,
    /// So many steps go evenly in all reads.
    run: usize,
}

impl Compiled {
    pub fn new(instr: &Instr, dims: &[usize], axes: &[usize]) -> Self {
        let steps = &instr.formula.steps;
        let (mut last_use, mut is_table) = (vec![0; steps.len()], vec![true; instr.reads.len()]);
        let mut fetch = |step: usize| {
            if let Step::Operand(read) = steps[step] {
                is_table[read] = false;
            }
        };
        fetch(steps.len() - 1);
        for (number, step) in steps.iter().enumerate() {
            let Step::Apply(primitive, from) = *step else { continue };
            from.iter().for_each(|&earlier| last_use[earlier] = number);
            from.into_iter()
                .filter(|&step| !matches!(primitive, Primitive::Lookup(_)) || step == from[1])
                .for_each(&mut fetch);
        }
        // Constants and operands keep their registers, since their values may serve the next block too.
        let (mut placed, mut free, mut registers) = (Vec::<(Step, usize)>::new(), Vec::new(), 0);
        for (number, &step) in steps.iter().enumerate() {
            let reused = if let Step::Apply(..) = step { free.pop() } else { None };
            placed.push((step, reused.unwrap_or(registers)));
            registers += usize::from(reused.is_none());
            let ends_here =
                |&earlier: &usize| last_use[earlier] == number && matches!(steps[earlier], Step::Apply(..));
            free.extend((0..number).filter(ends_here).map(|earlier| placed[earlier].1));
        }
        let walks = Vec::from_iter(instr.reads.iter().map(|read| Walk::new(read, dims, axes)));
        let run = walks.iter().map(Walk::run).min().unwrap_or(1);
        Self { steps: placed, registers, walks, is_table, run }
    }

    /// Where the block from step `at` ends: with a run if it can, so that the next one lies alike.
    pub fn block_end(&self, at: usize, end: usize) -> usize {
        let (most, behind) = (at + BLOCK, (at + BLOCK) % self.run);
        if end <= most { end } else { most - if behind < BLOCK { behind } else { 0 } }
    }
}

pub(super) struct Evaluator<'a> {
    formula: &'a Compiled,
    sources: &'a [Source<'a>],
    batch_rows: usize,
    registers: &'a mut [Register],
    states: Vec<State<'a>>,
}

/// Where a step's values are.
#[derive(Clone, Copy)]
enum State<'a> {
    Borrowed(&'a [f32]),
    /// In its register: so many, from this place in their period on.
    Held {
        phase: usize,
        len: usize,
    },
}

impl<'a> Evaluator<'a> {
    pub fn new(
        formula: &'a Compiled,
        sources: &'a [Source<'a>],
        batch_rows: usize,
        registers: &'a mut Vec<Register>,
    ) -> Self {
        if registers.len() < formula.registers {
            registers.resize(formula.registers, Register([0.0; BLOCK]));
        }
        let states = vec![State::Held { phase: 0, len: 0 }; formula.steps.len()];
        Self { formula, sources, batch_rows, registers, states }
    }

    /// Fills `out`, of a block at most, with the values from step `at` on.
    pub fn write(&mut self, at: usize, out: &mut [f32]) {
        pulp::Arch::new().dispatch(Block { evaluator: self, at, len: out.len(), out: Some(out) });
    }

    /// The values of up to a block of steps.
    pub fn values(&mut self, at: usize, len: usize) -> &[f32] {
        pulp::Arch::new().dispatch(Block { evaluator: self, at, len, out: None });
        let last = self.states.len() - 1;
        match self.states[last] {
            State::Borrowed(values) => values,
            State::Held { .. } => &self.registers[self.formula.steps[last].1].0[..len],
        }
    }

    #[inline(always)]
    fn evaluate(&mut self, at: usize, len: usize, mut out: Option<&mut [f32]>) {
        let Compiled { steps, walks, is_table, .. } = self.formula;
        for (number, &(step, register)) in steps.iter().enumerate() {
            let (below, rest) = self.registers.split_at_mut(register);
            let (own, above) = rest.split_first_mut().expect("the registers were counted");
            let direct = out.take_if(|_| number + 1 == steps.len());
            let is_direct = direct.is_some();
            let to = direct.unwrap_or(&mut own.0[..len]);
            if let Step::Apply(primitive, from) = step {
                let operands = from.map(|step| match (self.states[step], steps[step].1) {
                    (State::Borrowed(values), _) => values,
                    (_, other) if other < register => &below[other].0[..len],
                    (_, other) => &above[other - register - 1].0[..len],
                });
                if let (Primitive::Lookup(stride), Step::Operand(read)) = (primitive, steps[from[0]].0) {
                    let Source { values, first } = self.sources[read];
                    let last = values.len() - 1;
                    walks[read].each_place(at, operands[1], stride, |step, place| {
                        to[step] = values[(place - first).min(last)];
                    });
                } else {
                    apply(primitive, operands, to);
                }
                continue;
            }
            let mut phase = 0;
            if let Step::Operand(read) = step {
                if is_table[read] {
                    continue;
                }
                if !is_direct && let Some(values) = walks[read].borrow(self.sources[read], at, len) {
                    self.states[number] = State::Borrowed(values);
                    continue;
                }
                phase = at % walks[read].period;
            }
            if !is_direct
                && matches!(self.states[number], State::Held { phase: known, len: held } if known == phase && held >= len)
            {
                continue;
            }
            match step {
                Step::Operand(read) => walks[read].fetch(self.sources[read], at, to),
                Step::Constant(bits) => to.fill(f64::from_bits(bits) as f32),
                _ => to.fill(self.batch_rows as f32),
            }
            self.states[number] = State::Held { phase, len: if is_direct { 0 } else { len } };
        }
    }
}

/// Has [`Evaluator::evaluate`] compiled for each set of SIMD instructions. A closure would not be inlined there.
struct Block<'a, 'b> {
    evaluator: &'a mut Evaluator<'b>,
    at: usize,
    len: usize,
    out: Option<&'a mut [f32]>,
}

impl pulp::WithSimd for Block<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, _: S) {
        self.evaluator.evaluate(self.at, self.len, self.out);
    }
}
