//! Where a run's examples come from, and the order in which it takes them.

use std::fmt::Debug;

use anyhow::Result;

use super::record::Fingerprint;
use crate::base::Arrays;
use crate::base::wait::blocking;
use crate::data::dataset::Dataset;
use crate::data::inputs::InputRows;
use crate::engine::team::Team;
use crate::engine::train::evaluation::Evaluation;
use crate::engine::train::trainer::Trainer;

/// Numbered examples. A source that is too large for memory makes each batch when it is asked for.
pub(crate) trait Examples: Debug + Sync {
    fn count(&self) -> usize;

    /// Changes when the examples do. It reads them all, and so fails on any that cannot be read.
    fn fingerprint(&self) -> Result<String>;

    /// The inputs and the targets with these numbers, in this order.
    fn batch(&self, rows: &[usize]) -> Result<(Arrays, Arrays)>;

    /// All inputs and targets, if they are in memory. They can then stay on the device.
    fn whole(&self) -> Option<(Arrays, Arrays)> {
        None
    }

    /// Whether each is known to suit the model, with no need to try.
    fn is_checked(&self) -> bool {
        false
    }

    /// For examples of text: what those with these numbers hold.
    fn tokens(&self, _: &[usize]) -> Option<TokenCount> {
        None
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TokenCount {
    pub all: u64,
    /// Those that the loss is the mean over.
    pub trained: u64,
}

impl Examples for Dataset {
    fn count(&self) -> usize {
        if self.is_indivisible { 1 } else { self.input.rows() }
    }

    fn fingerprint(&self) -> Result<String> {
        let mut print = Fingerprint::default();
        for (_, part) in &self.input.parts {
            print = match part {
                InputRows::Array(array) => print.array(array),
                InputRows::Images(images) => print
                    .bytes(bytemuck::cast_slice(&images.checksums()?))
                    .bytes(&serde_json::to_vec(&(&images.preparation, images.row_shape()))?),
            };
        }
        print = self.targets().iter().fold(print, |print, (_, target)| print.array(target));
        let names = [&self.schema.columns, &self.schema.classes].into_iter().flatten().flatten();
        Ok(names.fold(print, |print, name| print.bytes(name.as_bytes())).finish())
    }

    fn batch(&self, rows: &[usize]) -> Result<(Arrays, Arrays)> {
        if self.is_indivisible {
            return Ok(self.arrays(None)?);
        }
        Ok((self.input.select(rows)?, self.targets().select_rows(rows, |_| true)?))
    }

    fn whole(&self) -> Option<(Arrays, Arrays)> {
        (self.input.images().is_none() && !self.is_indivisible).then(|| self.arrays(None).ok())?
    }
}

/// How examples are cut into batches.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BatchCut {
    pub size: usize,
    /// Whether the model mixes the rows of a batch, and so takes no short one.
    pub exact: bool,
    /// Otherwise, the fewest rows that it takes.
    pub least: usize,
}

impl BatchCut {
    /// The batches in one pass over `rows` examples.
    pub(crate) fn count(self, rows: usize) -> usize {
        rows / self.size + usize::from(!self.exact && rows % self.size >= self.least)
    }

    /// This process's rows of a batch. The shares differ by one row at most, and some are empty before any is too short.
    pub(crate) fn share<'a>(self, rows: &'a [usize], team: Option<&dyn Team>) -> &'a [usize] {
        let Some(team) = team else { return rows };
        let parts = team.size().min(rows.len() / self.least).max(1);
        let edge = |rank: usize| rank.min(parts) * rows.len() / parts;
        &rows[edge(team.rank())..edge(team.rank() + 1)]
    }

    /// The most rows in such a share.
    pub(crate) fn largest_share(self, processes: usize) -> usize {
        self.size.div_ceil(processes).max(2 * self.least - 1).min(self.size)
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
pub(crate) fn score(
    trainer: &mut Trainer,
    examples: &dyn Examples,
    batching: BatchCut,
) -> Result<Evaluation> {
    match examples.whole().filter(|_| !batching.exact && trainer.membership.is_none()) {
        Some((inputs, targets)) => Ok(trainer.evaluate_named(&inputs, &targets)?),
        None => score_rows(trainer, examples, &Vec::from_iter(0..examples.count()), batching),
    }
}

/// The same over some of them, and where rows mix at least a batch. In a team each process takes its share, and all get the same result.
pub(crate) fn score_rows(
    trainer: &mut Trainer,
    examples: &dyn Examples,
    rows: &[usize],
    batching: BatchCut,
) -> Result<Evaluation> {
    let team = trainer.membership.as_ref().map(|membership| membership.team.clone());
    let batching = BatchCut { least: 1, ..batching };
    let part = |rows| {
        examples.batch(rows).and_then(|(inputs, targets)| Ok(trainer.evaluate_named(&inputs, &targets)?))
    };
    let mut parts = batching
        .cut(batching.share(rows, team.as_deref()))
        .into_iter()
        .map(part)
        .collect::<Result<Vec<_>>>()?;
    if batching.exact && !rows.len().is_multiple_of(batching.size) {
        let (inputs, targets) = examples.batch(&rows[rows.len() - batching.size..])?;
        let filling = batching.size - rows.len() % batching.size;
        parts.push(blocking(trainer.evaluate_batch(&inputs, &targets, filling))?);
    }
    if let Some(team) = team {
        parts = Evaluation::gathered(&*team, &parts)?;
    }
    Ok(Evaluation::joined(&parts))
}
