//! Where a run's examples come from, and the order in which it takes them.

use std::fmt::Debug;

use anyhow::Result;

use super::record::{Fingerprint, Score};
use crate::base::Array;
use crate::data::dataset::Dataset;
use crate::data::inputs::InputRows;
use crate::engine::train::Trainer;

/// Numbered examples. A source that is too large for memory makes each batch when it is asked for.
pub(crate) trait Examples: Debug + Sync {
    fn count(&self) -> usize;

    /// Changes when the examples do. It reads them all, and so fails on any that cannot be read.
    fn fingerprint(&self) -> Result<String>;

    /// The inputs and the targets with these numbers, in this order.
    fn batch(&self, rows: &[usize]) -> Result<(Array, Array)>;

    /// All inputs and targets, if they are in memory. They can then stay on the device.
    fn whole(&self) -> Option<(&Array, &Array)> {
        None
    }
}

impl Examples for Dataset {
    fn count(&self) -> usize {
        self.input.rows()
    }

    fn fingerprint(&self) -> Result<String> {
        let inputs = match &self.input.0 {
            InputRows::Array(array) => Fingerprint::default().array(array),
            InputRows::Images(images) => Fingerprint::default()
                .bytes(bytemuck::cast_slice(&images.checksums()?))
                .bytes(&serde_json::to_vec(&(&images.preparation, images.row_shape()))?),
        };
        let names = [&self.schema.columns, &self.schema.classes].into_iter().flatten().flatten();
        Ok(names.fold(inputs.array(&self.target), |print, name| print.bytes(name.as_bytes())).finish())
    }

    fn batch(&self, rows: &[usize]) -> Result<(Array, Array)> {
        Ok((self.input.select(rows)?, self.target.select_rows(rows)?))
    }

    fn whole(&self) -> Option<(&Array, &Array)> {
        match &self.input.0 {
            InputRows::Array(array) => Some((array, &self.target)),
            InputRows::Images(_) => None,
        }
    }
}

/// How examples are cut into batches.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BatchCut {
    pub size: usize,
    /// Whether the model mixes the rows of a batch, and so takes no short one.
    pub exact: bool,
}

impl BatchCut {
    /// The batches in one pass over `rows` examples.
    pub(crate) fn count(self, rows: usize) -> usize {
        if self.exact { rows / self.size } else { rows.div_ceil(self.size) }
    }

    pub(crate) fn cut(self, rows: &[usize]) -> Vec<&[usize]> {
        rows.chunks(self.size).take(self.count(rows.len())).collect()
    }
}

/// The order of the examples in an epoch. It depends on nothing else, so a run can resume anywhere.
pub(crate) fn shuffled(count: usize, seed: u64, epoch: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..count);
    // Drawing the seed keeps this stream apart from that of a recipe's weights.
    let mut random = fastrand::Rng::with_seed(fastrand::Rng::with_seed(seed).u64(..) ^ epoch as u64);
    random.shuffle(&mut order);
    order
}

/// The loss and the accuracy over all the examples, with the trainer's present weights.
pub(crate) fn score(trainer: &mut Trainer, examples: &dyn Examples, batching: BatchCut) -> Result<Score> {
    if let Some((input, target)) = examples.whole().filter(|_| !batching.exact) {
        let evaluation = trainer.evaluate(input, target)?;
        return Ok(Score { loss: evaluation.loss, accuracy: evaluation.accuracy });
    }
    let (mut loss, mut right, mut answers) = (0.0, None, 0.0);
    for rows in batching.cut(&Vec::from_iter(0..examples.count())) {
        let (input, target) = examples.batch(rows)?;
        let (evaluation, count) = (trainer.evaluate(&input, &target)?, target.values().len() as f64);
        loss += evaluation.loss * count;
        right = evaluation.accuracy.map(|share| right.unwrap_or(0.0) + (share * count).round());
        answers += count;
    }
    Ok(Score { loss: loss / answers, accuracy: right.map(|right| right / answers) })
}
