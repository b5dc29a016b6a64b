//! Sums that compare outputs with their targets, and the figures that follow from them.

use std::collections::BTreeMap;

use crate::base::numbers::argmax;
use crate::system::batch::ByClass;
use crate::system::loss::{Form, IGNORED, Loss};

/// How well one class is told from the others.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct ClassScore {
    /// Its number.
    pub class: usize,
    /// The labels that have it.
    pub support: usize,
    /// The share of right answers among those that name it; `None` if none does.
    pub precision: Option<f64>,
    /// The share of its labels that are found; `None` if it has none.
    pub recall: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Comparison {
    /// How often each label has had each answer.
    pub confusion: BTreeMap<(usize, usize), usize>,
    /// For each output and column of a regression: the sums of 1, t, t² and (y − t)².
    columns: BTreeMap<(usize, usize), [f64; 4]>,
}

#[cfg(feature = "fit")]
type PackedComparison = (Vec<((usize, usize), usize)>, Vec<((usize, usize), [u64; 4])>);

impl Comparison {
    /// Adds some rows of the output of this number, which has `dims` for one.
    pub fn add(
        &mut self,
        (loss, form): (Loss, Form),
        (number, dims): (usize, &[usize]),
        outputs: &[f32],
        targets: &[f32],
    ) {
        let mut count =
            |label: usize, answer: usize| *self.confusion.entry((label, answer)).or_default() += 1;
        if let Some(axis) = form.axis() {
            let logits = ByClass::new(outputs, dims, axis);
            for at in 0..logits.count() {
                match form {
                    Form::Shares { .. } => {
                        count(argmax(ByClass::new(targets, dims, axis).at(at)), argmax(logits.at(at)))
                    }
                    _ if targets[at] == IGNORED => {}
                    _ => count(targets[at] as usize, argmax(logits.at(at))),
                }
            }
        } else if loss == Loss::Bce {
            outputs
                .iter()
                .zip(targets)
                .for_each(|(&logit, &target)| count((target > 0.5).into(), (logit > 0.0).into()));
        } else {
            let width = if let [_, width] = dims { *width } else { 1 };
            for column in 0..width {
                let sums = self.columns.entry((number, column)).or_default();
                for (&y, &t) in outputs.iter().zip(targets).skip(column).step_by(width) {
                    let y = f64::from(y);
                    let t = f64::from(t);
                    add_to(sums, [1.0, t, t * t, (y - t) * (y - t)]);
                }
            }
        }
    }

    /// The same where the device has found the likeliest classes.
    pub fn add_answers(&mut self, answers: &[f32], labels: &[f32]) {
        for (&answer, &label) in answers.iter().zip(labels).filter(|(_, label)| **label != IGNORED) {
            *self.confusion.entry((label as usize, answer as usize)).or_default() += 1;
        }
    }

    pub fn join(&mut self, other: &Self) {
        other.confusion.iter().for_each(|(&pair, count)| *self.confusion.entry(pair).or_default() += count);
        other
            .columns
            .iter()
            .for_each(|(&column, &sums)| add_to(self.columns.entry(column).or_default(), sums));
    }

    /// As whole numbers, which JSON carries whatever the sums are.
    #[cfg(feature = "fit")]
    pub fn packed(&self) -> PackedComparison {
        (
            self.confusion.clone().into_iter().collect(),
            self.columns.iter().map(|(&key, sums)| (key, sums.map(f64::to_bits))).collect(),
        )
    }

    #[cfg(feature = "fit")]
    pub fn unpacked((confusion, columns): PackedComparison) -> Self {
        let columns = columns.into_iter().map(|(key, sums)| (key, sums.map(f64::from_bits))).collect();
        Self { confusion: confusion.into_iter().collect(), columns }
    }

    pub fn accuracy(&self) -> f64 {
        let right =
            self.confusion.iter().filter(|((label, answer), _)| label == answer).map(|(_, count)| count);
        right.sum::<usize>() as f64 / self.confusion.values().sum::<usize>().max(1) as f64
    }

    /// The mean over the columns whose targets vary.
    pub fn r_squared(&self) -> Option<f64> {
        let of_column = |&[count, sum, squares, errors]: &[f64; 4]| {
            let spread = squares - sum * sum / count;
            (spread > 1e-14 * squares).then(|| 1.0 - errors / spread)
        };
        let all = Vec::from_iter(self.columns.values().filter_map(of_column));
        Some(all.iter().sum::<f64>() / all.len() as f64).filter(|mean| mean.is_finite())
    }

    pub fn classes(&self) -> Vec<ClassScore> {
        // The labels, the answers, and the right ones.
        let mut counts = BTreeMap::<usize, [usize; 3]>::new();
        for (&(label, answer), &count) in &self.confusion {
            counts.entry(label).or_default()[0] += count;
            counts.entry(answer).or_default()[1] += count;
            counts.entry(label).or_default()[2] += if label == answer { count } else { 0 };
        }
        let score = |(class, [support, answers, right]): (usize, [usize; 3])| {
            let share = |all: usize| (all > 0).then(|| right as f64 / all as f64);
            ClassScore { class, support, precision: share(answers), recall: share(support) }
        };
        counts.into_iter().map(score).collect()
    }
}

fn add_to(sums: &mut [f64; 4], more: [f64; 4]) {
    sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
}
