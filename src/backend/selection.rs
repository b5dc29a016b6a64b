//! The rows of a data set that make a batch. `shaders/gather.wgsl` draws them as the host does.

use crate::program::primitives::scramble;

#[derive(Clone, Copy)]
pub(crate) enum ChosenRows<'a> {
    Listed(&'a [usize]),
    /// `count` draws of a row below `among`. Each follows from the key and its own number, from `first` on.
    Drawn {
        key: u32,
        first: usize,
        count: usize,
        among: usize,
    },
}

impl ChosenRows<'_> {
    pub fn drawn(seed: u64, count: usize, among: usize) -> Self {
        Self::Drawn { key: scramble(scramble(!(seed >> 32) as u32) ^ seed as u32), first: 0, count, among }
    }

    pub fn part(self, start: usize, count: usize) -> Self {
        match self {
            Self::Listed(rows) => Self::Listed(&rows[start..][..count]),
            Self::Drawn { key, first, among, .. } => Self::Drawn { key, first: first + start, count, among },
        }
    }

    pub fn rows(self) -> Vec<usize> {
        match self {
            Self::Listed(rows) => rows.to_vec(),
            Self::Drawn { key, first, count, among } => (first..first + count)
                .map(|draw| scramble(scramble(draw as u32) ^ key) as usize % among)
                .collect(),
        }
    }

    /// The shader's `Chosen`.
    pub fn words(self) -> Vec<u32> {
        let (head, rows) = match self {
            Self::Listed(rows) => ([rows.len(), 0, 0, 0], rows),
            Self::Drawn { key, first, count, among } => ([count, among, key as usize, first], &[][..]),
        };
        head.iter().chain(rows).map(|&word| word as u32).collect()
    }
}
