//! Einsum, as transpositions, sums and products of matrices. So a weight in it makes a layer.

use crate::base::shape::Range;
use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::rows::across;
use crate::model::onnx::value::{Lowered, OnnxValue, require};

/// A letter's byte, or for an axis of the ellipsis a number that falls to −1 at its last.
type Label = i32;

struct Factor {
    value: OnnxValue,
    labels: Vec<Label>,
}

/// The labels of one side, whose ellipsis has `spare(letters)` axes.
fn labels(text: &str, spare: impl Fn(usize) -> usize) -> Lowered<Vec<Label>> {
    let (before, after) = text.split_once("...").unwrap_or((text, ""));
    let letters = [before, after].concat();
    require(letters.bytes().all(|byte| byte.is_ascii_alphabetic()), || {
        format!("\"{text}\" is no list of axes")
    })?;
    let dots = if text.contains("...") { spare(letters.len()) as Label } else { 0 };
    Ok(before.bytes().map(Label::from).chain(-dots..0).chain(after.bytes().map(Label::from)).collect())
}

pub(super) fn einsum(lowering: &mut Lowering, call: &Call) -> Lowered {
    let equation = call.text("equation")?.unwrap_or_default().replace(' ', "");
    let (left, right) =
        equation.split_once("->").map_or((&equation[..], None), |(left, right)| (left, Some(right)));
    let operands = call.operands()?;
    let misfit = || format!("its equation, \"{equation}\", does not fit its inputs");
    require(left.split(',').count() == operands.len(), misfit)?;
    let mut terms = Vec::new();
    for (text, value) in left.split(',').zip(operands) {
        let labels = labels(text, |letters| value.rank().saturating_sub(letters))?;
        require(labels.len() == value.rank(), misfit)?;
        terms.push(Factor { value, labels });
    }
    let mut all = Vec::from_iter(terms.iter().flat_map(|term| term.labels.iter().copied()));
    all.sort_unstable();
    let result = match right {
        Some(text) => labels(text, |_| all.first().map_or(0, |&least| -least.min(0) as usize))?,
        None => {
            all.chunk_by(|a, b| a == b).filter(|run| run.len() == 1 || run[0] < 0).map(|run| run[0]).collect()
        }
    };
    let is_once = |(at, label): (usize, &Label)| all.contains(label) && !result[..at].contains(label);
    require(result.iter().enumerate().all(is_once), misfit)?;

    let mut terms = terms.into_iter().map(|term| term.diagonal(lowering)).collect::<Lowered<Vec<_>>>()?;
    let mut product = terms.remove(0);
    while !terms.is_empty() {
        let next = terms.remove(0);
        let later = Vec::from_iter(terms.iter().flat_map(|term| &term.labels).chain(&result).copied());
        product = product.times(lowering, next, &later)?;
    }
    product.keeping(lowering, |_, label| result.contains(&label))?.ordered(lowering, &result)
}

impl Factor {
    fn axis(&self, label: Label) -> Option<usize> {
        self.labels.iter().position(|&known| known == label)
    }

    fn len(&self, lowering: &Lowering, label: Label) -> Option<usize> {
        Some(lowering.full_shape(&self.value)[self.axis(label)?])
    }

    fn ordered(&self, lowering: &mut Lowering, labels: &[Label]) -> Lowered {
        let order = Vec::from_iter(labels.iter().filter_map(|&label| self.axis(label)));
        if order.is_sorted() { Ok(self.value.clone()) } else { lowering.transpose(&self.value, &order) }
    }

    /// Takes the diagonal wherever a label stands twice.
    fn diagonal(self, lowering: &mut Lowering) -> Lowered<Self> {
        let rank = self.labels.len();
        let twice = (0..rank)
            .find_map(|late| Some([self.axis(self.labels[late]).filter(|&early| early < late)?, late]));
        let Some(pair) = twice else { return Ok(self) };
        let x = across(&self.value, &pair)?;
        let len = self.value.shape[pair[0]];
        require(x.shape[pair[1]] == len, || format!("shape {:?} has no diagonal", x.shape))?;
        let order = Vec::from_iter((0..rank).filter(|axis| !pair.contains(axis)).chain(pair));
        let turned = lowering.transpose(&x, &order)?;
        let flat = lowering.merge(&turned, rank - 2..rank)?;
        let value = lowering.take(&flat, rank - 2, Range { start: 0, step: len as isize + 1, len })?;
        Self { value, labels: order[..rank - 1].iter().map(|&axis| self.labels[axis]).collect() }
            .diagonal(lowering)
    }

    /// Sums over the labels that are not to be kept.
    fn keeping(&self, lowering: &mut Lowering, keep: impl Fn(&Lowering, Label) -> bool) -> Lowered<Self> {
        let (kept, axes): (Vec<usize>, Vec<usize>) =
            (0..self.labels.len()).partition(|&axis| keep(lowering, self.labels[axis]));
        let sum = lowering.sum(&self.value, &axes)?;
        Ok(Self {
            value: lowering.without_axes(&sum, &axes)?,
            labels: kept.iter().map(|&axis| self.labels[axis]).collect(),
        })
    }

    /// The product, summed over the labels that nothing `later` has.
    fn times(self, lowering: &mut Lowering, other: Self, later: &[Label]) -> Lowered<Self> {
        // An axis of length 1 is broadcast, so the other operand can be summed along it alone.
        let stays = |lowering: &Lowering, label: Label| {
            let lens = [self.len(lowering, label), other.len(lowering, label)];
            later.contains(&label)
                || lens[0] == lens[1]
                || lens.iter().all(|len| len.is_some_and(|len| len > 1))
        };
        let a = self.keeping(lowering, stays)?;
        let b = other.keeping(lowering, stays)?;
        let (both, rows): (Vec<Label>, Vec<Label>) =
            a.labels.iter().partition(|label| b.labels.contains(label));
        let (stacks, inner): (Vec<Label>, Vec<Label>) = both.iter().partition(|label| later.contains(label));
        let columns = Vec::from_iter(b.labels.iter().copied().filter(|label| !both.contains(label)));
        let lens = |term: &Self, labels: &[Label]| {
            Vec::from_iter(labels.iter().filter_map(|&l| term.len(lowering, l)))
        };
        let outer_lens = [lens(&a, &rows), lens(&b, &columns)].concat();
        require(lens(&a, &inner) == lens(&b, &inner), || {
            "its inputs differ on an axis that it sums".to_owned()
        })?;
        let at = stacks.len();
        let mut matrices = |term: &Self, first: &[Label], second: &[Label]| {
            let ordered = term.ordered(lowering, &[&stacks[..], first, second].concat())?;
            let merged = lowering.merge(&ordered, at + first.len()..ordered.rank())?;
            lowering.merge(&merged, at..at + first.len())
        };
        let left = matrices(&a, &rows, &inner)?;
        let right = matrices(&b, &inner, &columns)?;
        let product = if inner.is_empty() {
            lowering.map("Mul", [&left, &right])?
        } else {
            lowering.matmul(&left, &right)?
        };
        Ok(Self {
            value: lowering.regroup(&product, at..at + 2, &outer_lens)?,
            labels: [stacks, rows, columns].concat(),
        })
    }
}
