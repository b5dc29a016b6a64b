//! Packs conversations into rows of about equal length, so that little time goes to padding.
//!
//! For training, each row has equally many, and so a step has the same number whichever rows it takes. The rows are made
//! once, and shuffled for each epoch.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use anyhow::Result;

use super::network::{LOGITS, POSITIONS, TOKENS};
use super::turns::Tokens;
use crate::base::{Array, Arrays};
use crate::fit::examples::{Examples, TokenCount, shuffled};
use crate::fit::record::Fingerprint;
use crate::system::loss::IGNORED;

/// A row's length is a multiple of this.
const GRAIN: usize = 8;
/// The share of padding that is not worth longer rows.
const LITTLE_PADDING: f64 = 0.04;
/// Each length is compiled for. So there are few, and each is shorter than the last by a quarter and serves some rows.
const MOST_LENGTHS: usize = 4;
const FEWEST_ROWS: usize = 4;

#[derive(Debug)]
pub(super) struct Packs {
    conversations: Vec<Tokens>,
    /// The numbers of each row's conversations. The longest row comes first.
    rows: Vec<Vec<usize>>,
    /// A batch is padded to the least of these that holds its rows. The greatest comes first.
    pub lengths: Vec<usize>,
}

impl Packs {
    /// For steps of `batch` conversations, in rows of at most `limit` tokens. Also returns the rows of a step.
    pub fn for_training(conversations: Vec<Tokens>, batch: usize, limit: usize) -> (Self, usize) {
        let sizes = Vec::from_iter(conversations.iter().map(Vec::len));
        let tokens: usize = sizes.iter().sum();
        let batch = batch.min(sizes.len());
        let counts = (1..=batch).filter(|&count| batch.is_multiple_of(count) || batch == sizes.len());
        let mut best = (usize::MAX, Vec::new(), Vec::new(), 0);
        for count in counts.take_while(|&count| count == 1 || count * tokens / sizes.len() <= limit) {
            let rows = balanced(&sizes, count);
            let totals = Vec::from_iter(rows.iter().map(|row| total(&sizes, row)));
            let lengths = lengths_for(&totals);
            let step = batch.div_ceil(count);
            let order = Vec::from_iter(shuffled(rows.len(), 0, 0).into_iter().map(|row| totals[row]));
            let padded =
                order.chunks(step).map(|part| part.len() * fitting(&lengths, part.iter().copied())).sum();
            if padded < best.0 && (count == 1 || totals[0] <= limit) {
                best = (padded, rows, lengths, step);
            }
            if best.0 as f64 <= (1.0 + LITTLE_PADDING) * tokens as f64 {
                break;
            }
        }
        let (_, rows, lengths, step) = best;
        (Self { conversations, rows, lengths }, step)
    }

    /// For a set that is only measured: rows of the training's `lengths`, each with as many as fit.
    pub fn for_scoring(conversations: Vec<Tokens>, lengths: &[usize]) -> Self {
        let sizes = Vec::from_iter(conversations.iter().map(Vec::len));
        let mut rows = Vec::<Vec<usize>>::new();
        let mut rooms = BTreeSet::<(usize, usize)>::new();
        for number in longest_first(&sizes) {
            let tightest = rooms.range((sizes[number], 0)..).next().copied();
            let (room, row) = tightest.unwrap_or((lengths[0], rows.len()));
            rooms.remove(&(room, row));
            rooms.insert((room.saturating_sub(sizes[number]), row));
            rows.resize(rows.len().max(row + 1), Vec::new());
            rows[row].push(number);
        }
        let longest = sizes.iter().max().map(|size| size.next_multiple_of(GRAIN));
        let beyond = longest.filter(|&longest| longest > lengths[0]);
        Self { conversations, rows, lengths: beyond.into_iter().chain(lengths.iter().copied()).collect() }
    }

    /// With a row for each conversation.
    pub fn apart(conversations: Vec<Tokens>) -> Self {
        let sizes = Vec::from_iter(conversations.iter().map(Vec::len));
        let order = longest_first(&sizes);
        let lengths = lengths_for(&Vec::from_iter(order.iter().map(|&number| sizes[number])));
        Self { conversations, rows: order.into_iter().map(|number| vec![number]).collect(), lengths }
    }

    /// From a value for each row, that of each conversation.
    pub fn by_conversation(&self, of_rows: &[f32]) -> Vec<f32> {
        let mut all = vec![0.0; self.conversations.len()];
        self.rows
            .iter()
            .zip(of_rows)
            .for_each(|(row, &value)| row.iter().for_each(|&number| all[number] = value));
        all
    }

    pub fn conversations(&self) -> &[Tokens] {
        &self.conversations
    }

    fn row(&self, row: usize) -> impl Iterator<Item = &Tokens> {
        self.rows[row].iter().map(|&number| &self.conversations[number])
    }
}

/// The inputs and the labels of rows that are padded to `length`.
pub(super) fn arrays(rows: &[Vec<&Tokens>], length: usize) -> Result<(Arrays, Arrays)> {
    let [mut tokens, mut positions, mut labels] = [const { Vec::new() }; 3];
    for (filled, row) in (1..).zip(rows) {
        for conversation in row {
            tokens.extend(conversation.iter().map(|&(token, _)| token as f32));
            positions.extend((0..conversation.len()).map(|position| position as f32));
            let label = |&(token, is_trained): &(u32, bool)| if is_trained { token as f32 } else { IGNORED };
            labels.extend(conversation[1..].iter().map(label).chain([IGNORED]));
        }
        tokens.resize(filled * length, 0.0);
        positions.resize(filled * length, 0.0);
        labels.resize(filled * length, IGNORED);
    }
    let [tokens, positions, labels] =
        [tokens, positions, labels].map(|all| Array::new([rows.len(), length], all));
    Ok((
        Arrays::from_iter([(TOKENS, tokens?), (POSITIONS, positions?)]),
        Arrays::from_iter([(LOGITS, labels?)]),
    ))
}

impl Examples for Packs {
    fn count(&self) -> usize {
        self.rows.len()
    }

    fn fingerprint(&self) -> Result<String> {
        let row = |print: Fingerprint, row: usize| {
            let words = self.row(row).flatten().map(|&(token, is_trained)| 2 * token + u32::from(is_trained));
            print.bytes(&Vec::from_iter(words.flat_map(u32::to_le_bytes)))
        };
        Ok((0..self.count()).fold(Fingerprint::default(), row).finish())
    }

    fn batch(&self, rows: &[usize]) -> Result<(Arrays, Arrays)> {
        let totals = rows.iter().map(|&row| self.row(row).map(Vec::len).sum());
        let rows = Vec::from_iter(rows.iter().map(|&row| self.row(row).collect()));
        arrays(&rows, fitting(&self.lengths, totals))
    }

    fn is_checked(&self) -> bool {
        true
    }

    fn tokens(&self, rows: &[usize]) -> Option<TokenCount> {
        let tokens = || rows.iter().flat_map(|&row| self.row(row)).flatten();
        let trained = tokens().filter(|(_, is_trained)| *is_trained).count() as u64;
        Some(TokenCount { all: tokens().count() as u64, trained })
    }
}

fn total(sizes: &[usize], row: &[usize]) -> usize {
    row.iter().map(|&number| sizes[number]).sum()
}

fn longest_first(sizes: &[usize]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..sizes.len());
    order.sort_by_key(|&number| Reverse(sizes[number]));
    order
}

/// The least of the `lengths` that holds rows with these `totals`.
fn fitting(lengths: &[usize], totals: impl Iterator<Item = usize>) -> usize {
    let needed = totals.max().unwrap_or(0);
    lengths.iter().copied().rfind(|&length| length >= needed).unwrap_or(lengths[0])
}

/// For rows with these totals, of which the greatest comes first.
fn lengths_for(totals: &[usize]) -> Vec<usize> {
    let mut lengths = vec![totals[0].next_multiple_of(GRAIN)];
    for total in &totals[..(totals.len() + 1).saturating_sub(FEWEST_ROWS)] {
        let length = total.next_multiple_of(GRAIN);
        if lengths.len() < MOST_LENGTHS && 4 * length <= 3 * lengths[lengths.len() - 1] {
            lengths.push(length);
        }
    }
    lengths
}

/// Rows of `count` conversations, but for one that has the rest. The longest row comes first, and is about as short as
/// can be.
fn balanced(sizes: &[usize], count: usize) -> Vec<Vec<usize>> {
    let mut rows = vec![Vec::new(); sizes.len().div_ceil(count)];
    let room = |row: usize| count.min(sizes.len() - row * count);
    // Each goes to the row that would end up shortest if all others were as short as any.
    let least = sizes.iter().copied().min().unwrap_or(0);
    let mut open = BinaryHeap::from_iter((0..rows.len()).map(|row| Reverse((room(row) * least, row))));
    for number in longest_first(sizes) {
        let Reverse((bound, row)) = open.pop().expect("the rows have room for all");
        rows[row].push(number);
        if rows[row].len() < room(row) {
            open.push(Reverse((bound + sizes[number] - least, row)));
        }
    }
    level(sizes, &mut rows);
    rows.sort_by_cached_key(|row| Reverse(total(sizes, row)));
    rows
}

/// Exchanges conversations between the longest row and the shortest ones, for as long as that shortens it.
fn level(sizes: &[usize], rows: &mut [Vec<usize>]) {
    const PARTNERS: usize = 16;
    let mut by_total = BTreeSet::from_iter(rows.iter().map(|row| total(sizes, row)).zip(0..));
    for _ in 0..8 * rows.len() {
        let Some((longest, long)) = by_total.pop_last() else { return };
        let mut best = None;
        for &(shortest, short) in by_total.iter().take(PARTNERS) {
            let (given, taken): (&Vec<usize>, &Vec<usize>) = (&rows[long], &rows[short]);
            for (out, back) in (0..given.len()).flat_map(|out| (0..taken.len()).map(move |back| (out, back)))
            {
                let moved = sizes[given[out]].saturating_sub(sizes[taken[back]]);
                let exchange = ((longest - moved).max(shortest + moved), shortest, short, out, back, moved);
                best = best.into_iter().chain([exchange]).min();
            }
        }
        let Some((_, shortest, short, out, back, moved)) = best.filter(|best| best.0 < longest) else {
            return;
        };
        (rows[long][out], rows[short][back]) = (rows[short][back], rows[long][out]);
        by_total.remove(&(shortest, short));
        by_total.extend([(longest - moved, long), (shortest + moved, short)]);
    }
}
