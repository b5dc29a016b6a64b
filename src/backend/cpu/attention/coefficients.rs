//! Evaluates an attending instruction's formula on a tile of scores.

use super::sheet::Sheet;
use super::{CHUNK, ScoreTile};
use crate::backend::cpu::formula::{Compiled, Evaluator, Register};
use crate::backend::cpu::places::Elements;
use crate::program::formula::Step;
use crate::program::{Instr, Read};

/// The sheets of a tile that a formula can read are the two pairings, and then this: the coefficients that were formed last.
pub(super) const LATEST: usize = 2;

pub(super) struct Coefficients {
    /// On the loop without its features.
    formula: Compiled,
    /// The operand that stands for each of the tile's sheets.
    in_sheets: [Option<usize>; 3],
    /// Whether they are other than the latest.
    pub are_new: bool,
}

impl Coefficients {
    /// They take over what they can from those of the `earlier` instruction.
    pub fn new(instr: &Instr, dims: &[usize], earlier: Option<&Instr>) -> Self {
        let mut on_scores = instr.clone();
        on_scores.reads.truncate(instr.formula_reads());
        let shared_step = earlier.and_then(|earlier| step_with_value_of(instr, earlier));
        let latest = shared_step.map(|step| {
            on_scores.formula.steps[step] = Step::Operand(on_scores.reads.len());
            on_scores.reads.push(instr.result());
            on_scores.reads.len() - 1
        });
        let [first, second] = pairings(instr);
        let in_sheets = [first, second, latest];
        let mut strides = vec![0; dims.len()];
        strides[dims.len() - 3..][..2].copy_from_slice(&[Sheet::pitch(CHUNK) as isize, 1]);
        for operand in in_sheets.into_iter().flatten() {
            on_scores.reads[operand] = Read::plain(Some(instr.out), strides.clone());
        }
        let formula = Compiled::new(&on_scores, dims, &Vec::from_iter(0..dims.len() - 1));
        Self { formula, in_sheets, are_new: shared_step != Some(instr.formula.steps.len() - 1) }
    }

    pub fn uses_second_pairing(&self) -> bool {
        self.in_sheets[1].is_some()
    }

    /// `sources` are the instruction's.
    pub fn evaluate(
        &self,
        (sources, batch_rows): (&[Elements], usize),
        (tile, sheets): (&ScoreTile, &[Sheet]),
        out: &mut Sheet,
        registers: &mut Vec<Register>,
    ) {
        let first = tile.queries.start * Sheet::pitch(CHUNK) + tile.keys.start;
        let mut sources = sources.to_vec();
        for (operand, sheet) in self.in_sheets.iter().zip(sheets) {
            if let Some(operand) = *operand {
                sources[operand] = Elements { first, ..Elements::of(sheet.values) };
            }
        }
        let mut evaluator = Evaluator::new(&self.formula, &sources, batch_rows, registers);
        for row in 0..tile.queries.len() {
            evaluator.write(tile.first + row * tile.all_keys, &mut out.row(row)[..tile.keys.len()]);
        }
    }
}

/// The operand that stands for each pairing.
fn pairings(instr: &Instr) -> [Option<usize>; 2] {
    instr.attending().expect("it attends").pairings.map(|operand| operand.map(usize::from))
}

/// The step of `instr`'s formula that is the whole formula of `other`, which has the same pairings.
fn step_with_value_of(instr: &Instr, other: &Instr) -> Option<usize> {
    let meaning = |instr: &Instr, operand: usize| {
        (pairings(instr).map(|pairing| pairing == Some(operand)), instr.reads[operand].clone())
    };
    let mut found: Vec<usize> = Vec::new();
    for &step in &other.formula.steps {
        let is_same = |&candidate: &Step| match (candidate, step) {
            (Step::Operand(a), Step::Operand(b)) => meaning(instr, a) == meaning(other, b),
            (_, Step::Apply(primitive, from)) => {
                candidate == Step::Apply(primitive, from.map(|step| found[step]))
            }
            _ => candidate == step,
        };
        found.push(instr.formula.steps.iter().position(is_same)?);
    }
    found.pop()
}
