//! The forward-mode pass. For all that a writer has written, it writes how fast each tensor changes while some
//! others do. It works on the sweeps as on the forward pass, and on its own results too.
//!
//! A tensor's tangent is laid out as the tensor is, so a view of the one is a view of the other.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use super::formula::Formula;
use super::{Contraction, Fold, Instr, Read, TensorId, View, Writer};

/// The tensors that one instruction may read: with its result, they are the bindings that any device has.
const MOST_READ: usize = 7;

/// Writes a result's tangent, in place of the one that its formula has. `None` if it does not move.
pub(super) type TangentRule = Rc<dyn Fn(&mut Writer, &Tangents) -> Option<View>>;

/// The tangent of each tensor that moves.
#[derive(Default)]
pub(crate) struct Tangents(HashMap<TensorId, TensorId>);

impl Tangents {
    pub fn of(&self, view: &View) -> Option<View> {
        Some(View { dims: view.dims.clone(), read: self.of_read(&view.read)? })
    }

    fn of_read(&self, read: &Read) -> Option<Read> {
        Some(Read { tensor: Some(*self.0.get(&read.tensor?)?), ..read.clone() })
    }

    fn set(&mut self, w: &mut Writer, value: &View, tangent: &View) {
        self.0.extend(value.read.tensor.zip(w.laid_like(tangent, value).read.tensor));
    }
}

impl Writer {
    /// Gives a new result a tangent other than its formula's: one that takes a kink's branch, or none.
    ///
    /// A largest value needs that if it is wanted for its own sake. Otherwise it counts as constant, which is right
    /// for the shift of a softmax and for a unit.
    pub fn set_tangent(
        &mut self,
        result: &View,
        rule: impl Fn(&mut Self, &Tangents) -> Option<View> + 'static,
    ) {
        self.rules.extend(
            result.read.tensor.map(|tensor| (tensor, (result.clone(), Rc::new(rule) as TangentRule))),
        );
    }

    /// The same values, which count as constant.
    pub fn detached(&mut self, view: &View) -> View {
        let copy = self.compute(super::Over::sum(&[]), &[view], |v| v[0]);
        self.set_tangent(&copy, |_, _| None);
        copy
    }

    /// Writes the tangents into the present phase. Each pair is a whole tensor, and the rate at which it changes.
    pub fn tangents(&mut self, moving: &[(View, View)]) -> Tangents {
        let instrs = self.program.phases.concat();
        self.program.has_tangents = true;
        let mut tangents = Tangents::default();
        moving.iter().for_each(|(value, rate)| tangents.set(self, value, rate));
        for instr in &instrs {
            self.label = self.program.tensors[instr.out].label.clone();
            if let Some((value, rule)) = self.rules.get(&instr.out).cloned() {
                rule(self, &tangents).iter().for_each(|tangent| tangents.set(self, &value, tangent));
            } else if let Some(tangent) = self.tangent_of(instr, &tangents) {
                tangents.0.insert(instr.out, tangent);
            }
        }
        tangents
    }

    /// The sum of a term for each moving operand. One loop forms as many of them as it can.
    fn tangent_of(&mut self, instr: &Instr, tangents: &Tangents) -> Option<TensorId> {
        let rates = Vec::from_iter(instr.reads.iter().map(|read| tangents.of_read(read)));
        let moving = Vec::from_iter((0..rates.len()).filter(|&number| rates[number].is_some()));
        if moving.is_empty() || instr.fold != Fold::Sum {
            return None;
        }
        // A product stays one, so that it is run as one.
        let multiplies = Contraction::of(instr).or_else(|| Contraction::of_rows(instr)).is_some();
        let all_at_once = term(instr, &rates, &moving)?;
        let terms = match multiplies || BTreeSet::from_iter(all_at_once.tensors_read()).len() > MOST_READ {
            true => Vec::from_iter(moving.iter().filter_map(|&number| term(instr, &rates, &[number]))),
            false => vec![all_at_once],
        };
        let size = self.program.tensors[instr.out].size;
        let write = |term: Instr| {
            let is_copy =
                term.formula == Formula::identity() && !term.folds() && term.reads[0].is_in_order(&term.dims);
            let same =
                term.tensors_read().find(|&tensor| is_copy && self.program.tensors[tensor].size == size);
            let tensor = same.unwrap_or_else(|| {
                let out = self.tensor(size, None);
                self.add(Instr { out, ..term });
                out
            });
            View::whole(tensor, &[size.len])
        };
        let terms = Vec::from_iter(terms.into_iter().map(write));
        terms.into_iter().reduce(|a, b| self.map(&[&a, &b], |v| v[0] + v[1]))?.read.tensor
    }
}

/// The loop of `instr`, with the part of its tangent that comes from the reads of these numbers.
fn term(instr: &Instr, rates: &[Option<Read>], numbers: &[usize]) -> Option<Instr> {
    let count = instr.reads.len();
    let mut moves = false;
    if let (true, &[number]) = (instr.formula.is_product(), numbers) {
        let mut term = instr.clone();
        term.reads[number] = rates[number].clone()?;
        return Some(term);
    }
    let (formula, used) = Formula::record(2 * count, |v| {
        let operand_tangents =
            Vec::from_iter((0..count).map(|number| numbers.contains(&number).then_some(v[count + number])));
        instr.formula.tangent(&v[..count], &operand_tangents).inspect(|_| moves = true).unwrap_or(v[0])
    });
    let read = |number: usize| instr.reads.get(number).or_else(|| rates[number - count].as_ref()).cloned();
    let reads = used.into_iter().map(read).collect::<Option<_>>()?;
    moves.then(|| Instr { formula, reads, ..instr.clone() })
}
