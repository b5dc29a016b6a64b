//! How a table's columns became inputs. A gap is the commonest category, and a counter is a number like any other.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::dates;
use crate::base::text::counted;
use crate::data::messages::{listed, quoted};
use crate::data::tables::column::{Column, NameIndex};
use crate::data::tables::features::{Feature, Freedom, SetInput};
use crate::data::tables::number;
use crate::data::tables::quantity::{Quantity, median, set_with_waves, telling_cycles, wave_names};

const FEW: usize = 12;
const MOST_CATEGORIES: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(crate) enum EarlierFeature {
    /// An input for each name, which is 1 where the cell has that. A missing cell is `fill`, the commonest.
    Category { names: Vec<String>, fill: String },
    /// The days since `origin`, the median, and then a sine and a cosine for each cycle of so many days.
    Date { format: String, origin: f64, cycles: Vec<f64> },
}

/// `None` for a column to leave out.
pub(crate) fn learn(column: &Column, training: &[usize], freedom: Freedom) -> Result<Option<Feature>> {
    if freedom == Freedom::Fills || holds_numbers(column) {
        let values = column.values(Some(f64::NAN))?;
        let mut fill =
            median(training.iter().map(|&row| values[row]).filter(|value| !value.is_nan()).collect());
        if fill.is_none() && freedom == Freedom::Fills {
            column.numbers()?;
            fill = Some(0.0);
        }
        return Ok(fill.map(|fill| Feature::Number(Quantity::plain(fill as f32))));
    }
    let feature = match dates::format_of(column)? {
        Some(format) => {
            let all = dates::read(column, format)?;
            let days = Vec::from_iter(training.iter().filter_map(|&row| all[row]));
            median(days.clone()).map(|origin| EarlierFeature::Date {
                format: format.to_owned(),
                origin,
                cycles: telling_cycles(&days, origin),
            })
        }
        None => category(column, training),
    };
    Ok(feature.map(Feature::Earlier))
}

fn category(column: &Column, training: &[usize]) -> Option<EarlierFeature> {
    let cells = Vec::from_iter(column.present());
    let count = cells.iter().flatten().count();
    let distinct = HashSet::<_>::from_iter(cells.iter().flatten()).len();
    if distinct == count && count > 1 || distinct > FEW && 2 * distinct > count {
        return None;
    }
    let mut counts = BTreeMap::<&str, usize>::new();
    training.iter().filter_map(|&row| cells[row]).for_each(|cell| *counts.entry(cell).or_default() += 1);
    let mut names = Vec::from_iter(counts.keys().map(|&name| name.to_owned()));
    names.sort_by_key(|name| std::cmp::Reverse(counts[&**name]));
    let fill = names.first()?.clone();
    names.truncate(MOST_CATEGORIES);
    names.sort();
    Some(EarlierFeature::Category { names, fill })
}

impl EarlierFeature {
    /// See [`Feature::inputs`].
    pub(crate) fn inputs(&self, column: &str) -> Vec<(String, bool)> {
        match self {
            Self::Category { names, .. } => {
                names.iter().map(|name| (format!("{column}={name}"), false)).collect()
            }
            Self::Date { cycles, .. } => {
                let waves = wave_names(column, cycles).map(|name| (name, false));
                std::iter::once((column.to_owned(), true)).chain(waves).collect()
            }
        }
    }

    pub(crate) fn apply(&self, column: &Column, set: SetInput) -> Result<()> {
        let tell_filled = |count: usize, fill: &str| {
            if count > 0 {
                let cells = counted(count, "missing cell");
                column.notice(format_args!("filled {cells} with {fill}, as in this model's training"));
            }
        };
        match self {
            Self::Category { names, fill } => {
                let index = NameIndex::new(names.iter().map(String::as_str));
                let is_missing = |cell: &str| number::is_missing(cell) && index.find(cell).is_none();
                tell_filled(column.cells().filter(|cell| is_missing(cell)).count(), &quoted(fill));
                let mut unknown = BTreeSet::new();
                for (row, cell) in column.cells().enumerate() {
                    let name = if is_missing(cell) { fill } else { cell };
                    match index.find(name) {
                        Some(place) => set(row, place, 1.0),
                        None => _ = unknown.insert(name),
                    }
                }
                if !unknown.is_empty() {
                    let unknown = listed(unknown);
                    column.notice(format_args!(
                        "the model has no category {unknown}, so such rows count as none of its own"
                    ));
                }
            }
            Self::Date { format, origin, cycles } => {
                let days = dates::read(column, format)?;
                tell_filled(days.iter().filter(|day| day.is_none()).count(), "the median date");
                for (row, day) in days.into_iter().enumerate() {
                    set_with_waves(set, row, day.map_or(0.0, |day| day - origin), cycles);
                }
            }
        }
        Ok(())
    }
}

/// Whether a column is meant to hold numbers, so that a word in it is a fault.
fn holds_numbers(column: &Column) -> bool {
    let mut words = BTreeMap::<&str, usize>::new();
    column.cells().filter(|cell| number::is_word(cell)).for_each(|word| *words.entry(word).or_default() += 1);
    if words.is_empty() || column.is_truth() {
        return true;
    }
    let count = words.values().sum::<usize>();
    let rows = column.present().flatten().count();
    let distinct = HashSet::<_>::from_iter(column.present().flatten()).len();
    if distinct <= FEW {
        // Such as 2, 4 and "more".
        let is_stray = |(word, &times): (&&str, &usize)| {
            times < 3 || 10 * times < rows && !word.contains(|c: char| c.is_ascii_digit())
        };
        return column.is_numeric() && words.iter().any(is_stray);
    }
    let has_unit = |word: &str| {
        let bare = word.trim_start_matches(['$', '€', '£', '¥', '<', '>', '~', ' ']);
        number::parse(bare.trim_end_matches(|c: char| !c.is_ascii_digit())).is_some()
    };
    // Codes, such as tickets, are numbers on some rows only.
    2 * words.keys().filter(|word| has_unit(word)).count() > words.len()
        || words.len() <= FEW && distinct > words.len() + FEW
        || column.is_numeric() && (words.len() <= FEW || 10 * count < rows)
}
