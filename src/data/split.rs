//! Chooses the rows to hold out for validation.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use crate::base::numbers::argmax;
use crate::base::{Array, Error};
use crate::system::loss::Loss;

#[derive(Clone, Copy, Debug)]
pub(crate) struct HeldOut {
    pub share: f64,
    pub seed: u64,
}

/// Each row's class, where it has just one.
pub(super) fn classes_of(target: &Array, loss: Loss) -> Option<Vec<i64>> {
    let values = target.values();
    let width = target.values().len() / target.rows().max(1);
    let is_one_hot = || target.shape().len() == 2 && values.iter().all(|value| (0.0..=1.0).contains(value));
    match loss {
        Loss::CrossEntropy | Loss::Bce if width == 1 => {
            Some(values.iter().map(|value| value.round() as i64).collect())
        }
        Loss::CrossEntropy if width > 1 && is_one_hot() => {
            Some(values.chunks(width).map(|row| argmax(row.iter().copied()) as i64).collect())
        }
        _ => None,
    }
}

impl HeldOut {
    /// The rows to train on and those held out, each in order. Each class gives its share, but never its last row.
    pub(crate) fn rows(self, target: &Array, loss: Loss) -> Result<[Vec<usize>; 2]> {
        let Self { share, seed } = self;
        let count = target.rows();
        ensure!(
            share > 0.0 && share < 1.0,
            Error::Usage(format!("--validation is {share}, but must lie between 0 and 1"))
        );
        let mut classes = BTreeMap::<i64, Vec<usize>>::new();
        for (row, class) in classes_of(target, loss).unwrap_or(vec![0; count]).into_iter().enumerate() {
            classes.entry(class).or_default().push(row);
        }
        // A stream apart from those of the weights and of the epochs.
        let mut random = fastrand::Rng::with_seed(!seed);
        let [mut training, mut held] = [Vec::new(), Vec::new()];
        let mut seen = 0;
        for mut rows in classes.into_values() {
            random.shuffle(&mut rows);
            seen += rows.len();
            // What rounding takes from one class, it gives to the next.
            let due = ((share * seen as f64).round() as usize).saturating_sub(held.len());
            held.extend(
                rows.drain(..due.min((share * rows.len() as f64).ceil() as usize).min(rows.len() - 1)),
            );
            training.extend(rows);
        }
        ensure!(!held.is_empty(), "--validation {share} holds out none of the {count} rows");
        training.sort_unstable();
        held.sort_unstable();
        Ok([training, held])
    }
}
