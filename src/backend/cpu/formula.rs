//! Evaluates an instruction's formula, a primitive or a relay at a time on a block of elements.

use super::functions::apply;
use super::places::Elements;
use super::relay::{OPERANDS, Relay};
use super::walk::Walk;
use crate::program::Instr;
use crate::program::formula::{Primitive, Step};

/// Elements evaluated together: few enough that a formula's registers stay in the first cache.
pub(super) const BLOCK: usize = 1024;

#[derive(Clone)]
#[repr(align(64))]
pub(super) struct Register(pub [f32; BLOCK]);

/// What is done for a step of a formula.
#[derive(Clone)]
enum Action {
    /// For a look-up's table, and for what has become a part of a relay.
    Nothing,
    Fetch(usize),
    Constant(f32),
    BatchRows,
    Apply(Primitive, [usize; 3]),
    Relay(Relay),
    /// The read, the stride and the step with the indices.
    LookUp(usize, usize, usize),
}

impl Action {
    fn of(steps: &[Step], number: usize) -> Self {
        match steps[number] {
            Step::Operand(read) => Self::Fetch(read),
            Step::Constant(bits) => Self::Constant(f64::from_bits(bits) as f32),
            Step::BatchRows => Self::BatchRows,
            Step::Apply(primitive, from @ [first, second, _]) => match (primitive, steps[first]) {
                (Primitive::Lookup(stride), Step::Operand(read)) => Self::LookUp(read, stride, second),
                _ => Relay::ways(steps, number).pop().map_or(Self::Apply(primitive, from), Self::Relay),
            },
        }
    }

    fn operands(&self) -> &[usize] {
        match self {
            Self::Apply(_, from) => from,
            Self::Relay(relay) => &relay.operands,
            Self::LookUp(_, _, index) => std::slice::from_ref(index),
            Self::Nothing | Self::Fetch(_) | Self::Constant(_) | Self::BatchRows => &[],
        }
    }
}

/// The numbers of the actions that take this step's value.
fn users(actions: &[Action], step: usize) -> impl Iterator<Item = usize> {
    (step + 1..actions.len()).filter(move |&later| actions[later].operands().contains(&step))
}

/// Lets each relay go on from an earlier one whose value nothing else needs.
fn join_relays(steps: &[Step], steady: &[bool], actions: &mut [Action]) {
    for number in 0..steps.len() {
        let joined = |way: &Relay| {
            let (&earlier, others) = way.operands.split_first()?;
            let Action::Relay(relay) = &actions[earlier] else { return None };
            let is_free =
                !steady[earlier] && !others.contains(&earlier) && users(actions, earlier).eq([number]);
            Some((earlier, relay.then(way).filter(|_| is_free)?))
        };
        if let Some((earlier, relay)) = Relay::ways(steps, number).iter().find_map(joined) {
            actions[earlier] = Action::Nothing;
            actions[number] = Action::Relay(relay);
        }
    }
}

/// A formula on a loop whose axes are walked in some order.
pub(super) struct Compiled {
    /// Each with the register that takes its value.
    steps: Vec<(Action, usize)>,
    /// For each step, whether it has one value throughout.
    steady: Vec<bool>,
    registers: usize,
    walks: Vec<Walk>,
    /// So many steps go evenly in all reads.
    run: usize,
}

impl Compiled {
    pub fn new(instr: &Instr, dims: &[usize], axes: &[usize]) -> Self {
        let steps = &instr.formula.steps;
        let mut actions = vec![Action::Nothing; steps.len()];
        for number in (0..steps.len()).rev() {
            if number + 1 == steps.len() || users(&actions, number).next().is_some() {
                actions[number] = Action::of(steps, number);
            }
        }
        let walks = Vec::from_iter(instr.reads.iter().map(|read| Walk::new(read, dims, axes)));
        let mut steady: Vec<bool> = Vec::new();
        for action in &actions {
            steady.push(match *action {
                Action::Fetch(read) => walks[read].period == 1,
                Action::LookUp(..) => false,
                _ => action.operands().iter().all(|&step| steady[step]),
            });
        }
        join_relays(steps, &steady, &mut actions);
        let last_use = Vec::from_iter((0..steps.len()).map(|number| users(&actions, number).last()));
        // Steady steps and operands keep their registers, since their values may serve the next block too.
        let is_passing = |number: usize| !steady[number] && !actions[number].operands().is_empty();
        let (mut placed, mut free, mut registers) = (Vec::<(Action, usize)>::new(), Vec::new(), 0);
        for (number, action) in actions.iter().enumerate() {
            let reused = if is_passing(number) { free.pop() } else { None };
            placed.push((action.clone(), reused.unwrap_or(registers)));
            registers += usize::from(reused.is_none());
            let ends_here = |&earlier: &usize| last_use[earlier] == Some(number) && is_passing(earlier);
            free.extend((0..number).filter(ends_here).map(|earlier| placed[earlier].1));
        }
        let run = walks.iter().map(Walk::run).min().unwrap_or(1);
        Self { steps: placed, steady, registers, walks, run }
    }

    /// Where the block from step `at` ends: with a run if it can, so that the next one lies alike.
    pub fn block_end(&self, at: usize, end: usize) -> usize {
        let most = at + BLOCK;
        let behind = (at + BLOCK) % self.run;
        if end <= most { end } else { most - if behind < BLOCK { behind } else { 0 } }
    }
}

pub(super) struct Evaluator<'a> {
    formula: &'a Compiled,
    sources: &'a [Elements<'a>],
    batch_rows: usize,
    registers: &'a mut [Register],
    states: Vec<Whereabouts<'a>>,
}

/// Where a step's values are.
#[derive(Clone, Copy)]
enum Whereabouts<'a> {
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
        sources: &'a [Elements<'a>],
        batch_rows: usize,
        registers: &'a mut Vec<Register>,
    ) -> Self {
        if registers.len() < formula.registers {
            registers.resize(formula.registers, Register([0.0; BLOCK]));
        }
        let states = vec![Whereabouts::Held { phase: 0, len: 0 }; formula.steps.len()];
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
            Whereabouts::Borrowed(values) => values,
            Whereabouts::Held { .. } => &self.registers[self.formula.steps[last].1].0[..len],
        }
    }

    #[inline(always)]
    fn evaluate<S: pulp::Simd>(&mut self, simd: S, at: usize, len: usize, mut out: Option<&mut [f32]>) {
        let Compiled { steps, steady, walks, .. } = self.formula;
        for (number, (action, register)) in steps.iter().enumerate() {
            if matches!(action, Action::Nothing) {
                continue;
            }
            let (below, rest) = self.registers.split_at_mut(*register);
            let (written, above) = rest.split_first_mut().expect("the registers were counted");
            let direct = out.take_if(|_| number + 1 == steps.len());
            let is_direct = direct.is_some();
            let to = direct.unwrap_or(&mut written.0[..len]);
            let mut operands: [&[f32]; OPERANDS] = [&[]; OPERANDS];
            for (operand, &step) in operands.iter_mut().zip(action.operands()) {
                *operand = match (&self.states[step], steps[step].1) {
                    (Whereabouts::Borrowed(values), _) => values,
                    (_, other) if other < *register => &below[other].0,
                    (_, other) => &above[other - register - 1].0,
                };
            }
            let [a, b, c, ..] = operands;
            let state = &mut self.states[number];
            let mut must_fill = |phase: usize| {
                let is_held = matches!(*state, Whereabouts::Held { phase: known, len: held } if known == phase && held >= len);
                if is_direct || !is_held {
                    *state = Whereabouts::Held { phase, len: if is_direct { 0 } else { len } };
                }
                is_direct || !is_held
            };
            match *action {
                _ if steady[number] && !must_fill(0) => {}
                Action::Fetch(read) if steady[number] => walks[read].fetch(self.sources[read], at, to),
                Action::Apply(primitive, _) if S::F32_LANES == 1 => apply::<false>(primitive, [a, b, c], to),
                Action::Apply(primitive, _) => apply::<true>(primitive, [a, b, c], to),
                Action::Relay(ref relay) => relay.run(simd, &operands, to),
                Action::LookUp(read, stride, _) => {
                    walks[read].look_up(self.sources[read], at, (&a[..len], stride), to)
                }
                Action::Fetch(read) => match walks[read].borrow(self.sources[read], at, len) {
                    Some(values) if !is_direct => *state = Whereabouts::Borrowed(values),
                    _ if must_fill(at % walks[read].period) => walks[read].fetch(self.sources[read], at, to),
                    _ => {}
                },
                Action::Constant(value) => to.fill(value),
                Action::BatchRows => to.fill(self.batch_rows as f32),
                Action::Nothing => unreachable!("it was skipped"),
            }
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
    fn with_simd<S: pulp::Simd>(self, simd: S) {
        self.evaluator.evaluate(simd, self.at, self.len, self.out);
    }
}
