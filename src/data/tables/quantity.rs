//! A column of numbers, dates or times as a model's inputs.

use std::collections::HashSet;
use std::f64::consts::TAU;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::column::Column;
use super::dates::{self, First};
use super::features::{FEW, SetInput};
use super::gaps::is_gap;
use super::{number, times, units};
use crate::base::text::counted;

/// The cycles that a date can lie in, with their days.
const CYCLES: [(&str, f64); 3] = [("year", 365.2425), ("week", 7.0), ("day", 1.0)];
/// Float32 leaves only a thousand steps between numbers that are this many times their range.
const FAR_FROM_ZERO: f64 = 16_384.0;

/// How a column writes its values. Dates and times count in days.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Notation {
    #[default]
    Plain,
    Unit(String),
    Date {
        first: Option<First>,
    },
    Time {
        minutes_first: bool,
    },
}

/// The inputs are the value less the `origin`, a sine and a cosine for each of the `cycles`, and, if the training rows
/// had `gaps`, 1 for a gap.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Quantity {
    /// The first input for a gap: the median.
    fill: f32,
    #[serde(default, skip_serializing_if = "is_default")]
    notation: Notation,
    #[serde(default, skip_serializing_if = "is_default")]
    origin: f64,
    #[serde(default, skip_serializing_if = "is_default")]
    cycles: Vec<f64>,
    #[serde(default, skip_serializing_if = "is_default")]
    gaps: bool,
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub(crate) fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_unstable_by(f64::total_cmp);
    Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
}

/// A cycle tells something once it has repeated, unless all dates lie at one place in it.
pub(crate) fn telling_cycles(days: &[f64], middle: f64) -> Vec<f64> {
    let span = days.iter().fold(0.0, |span: f64, day| span.max((day - middle).abs()));
    let tells =
        |&cycle: &f64| span >= cycle && days.iter().any(|day| (TAU * (day - days[0]) / cycle).cos() < 0.99);
    CYCLES.map(|(_, days)| days).into_iter().filter(tells).collect()
}

/// Sets a row's value, and then a sine and a cosine for each cycle.
pub(crate) fn set_with_waves(set: SetInput, row: usize, value: f64, cycles: &[f64]) {
    set(row, 0, value as f32);
    for (number, cycle) in cycles.iter().enumerate() {
        let angle = TAU * value / cycle;
        set(row, 1 + 2 * number, angle.sin() as f32);
        set(row, 2 + 2 * number, angle.cos() as f32);
    }
}

pub(crate) fn wave_names(column: &str, cycles: &[f64]) -> impl Iterator<Item = String> {
    cycles.iter().flat_map(move |&cycle| {
        let name = CYCLES.iter().find(|(_, days)| *days == cycle).map_or("cycle", |(name, _)| name);
        ["sin", "cos"].map(|wave| format!("{column}:{wave} {name}"))
    })
}

impl Notation {
    /// `None` for a column of text. With any other answer, a cell that does not fit it is a fault.
    pub(super) fn of(column: &Column) -> Result<Option<Self>> {
        if !column.has_words() || column.is_truth() {
            let has_dates = dates::are_numbers_dates(column);
            return Ok(Some(if has_dates { Self::Date { first: None } } else { Self::Plain }));
        }
        let rows = column.filled().count();
        let has_few_values = HashSet::<_>::from_iter(column.filled()).len() <= FEW;
        let units = units::counts(column);
        let is_main = |(unit, cells): &(&String, &usize)| {
            2 * **cells > rows && (!has_few_values || units::is_usual(unit))
        };
        let unit = units.iter().find(is_main).map_or("", |(unit, _)| unit);
        let numbers = if unit.is_empty() { Self::Plain } else { Self::Unit(unit.to_owned()) };
        let bare = units::stripped(column, unit);
        if !bare.has_words() || bare.is_truth() {
            return Ok(Some(numbers));
        }
        let count = |fits: fn(&str) -> bool| match column.filled().take(100).any(fits) {
            true => column.filled().filter(|cell| fits(cell)).count(),
            false => 0,
        };
        if 2 * count(|cell| number::is_word(cell) && dates::is_date(cell)) > rows {
            return Ok(Some(Self::Date { first: dates::order_of(column, None)? }));
        }
        let time_cells = count(times::is_time);
        if time_cells == rows || !has_few_values && 2 * time_cells > rows {
            return Ok(Some(Self::Time { minutes_first: times::has_minutes_first(column) }));
        }
        let is_numbers = match has_few_values {
            true => unit.is_empty() && has_stray_word(&bare),
            false => has_few_words(&bare),
        };
        Ok(is_numbers.then_some(numbers))
    }

    pub(super) fn read(&self, column: &Column) -> Result<Vec<Option<f64>>> {
        let unit = match self {
            Self::Date { first } => return dates::read(column, dates::order_of(column, *first)?),
            Self::Time { minutes_first } => return times::read(column, *minutes_first),
            Self::Unit(unit) => unit,
            Self::Plain => "",
        };
        let is_bare = |cell: &str| !is_gap(cell) && !number::is_word(cell) && cell.parse() != Ok(0.0);
        if let Some((at, cell)) = column.cells().enumerate().find(|(_, cell)| unit == "%" && is_bare(cell)) {
            bail!(column.fault(at, cell, "is either a share or a percentage: write it with a % sign"));
        }
        let values = units::stripped(column, unit).values(Some(f64::NAN))?;
        Ok(values.into_iter().map(|value| Some(value).filter(|value| !value.is_nan())).collect())
    }
}

/// Whether a few numbers have a rare word among them, unlike the choices 2, 4 and "more".
fn has_stray_word(column: &Column) -> bool {
    let rows = column.filled().count();
    let is_stray = |word: &str| {
        let times = column.cells().filter(|&cell| cell == word).count();
        times < 3 || 10 * times < rows && !word.contains(|c: char| c.is_ascii_digit())
    };
    let words = HashSet::<_>::from_iter(column.filled().filter(|cell| number::is_word(cell)));
    column.is_numeric() && words.into_iter().any(is_stray)
}

/// Whether many numbers have only a few words among them. Codes, such as tickets, are numbers on some rows only.
fn has_few_words(column: &Column) -> bool {
    let (words, numbers): (Vec<_>, Vec<_>) = column.filled().partition(|cell| number::is_word(cell));
    let [distinct_words, distinct_numbers] = [&words, &numbers].map(|all| HashSet::<_>::from_iter(all).len());
    distinct_words <= FEW && (distinct_numbers > FEW || column.is_numeric())
        || 9 * words.len() < numbers.len()
}

impl Quantity {
    pub(crate) fn plain(fill: f32) -> Self {
        Self { fill, ..Self::default() }
    }

    /// From the values of the training rows. `None` if those are all gaps.
    pub(super) fn learn(notation: Notation, training: &[Option<f64>]) -> Option<Self> {
        let values = Vec::from_iter(training.iter().flatten().copied());
        let middle = median(values.clone())?;
        let least = values.iter().copied().fold(f64::MAX, f64::min);
        let most = values.iter().copied().fold(f64::MIN, f64::max);
        let (origin, cycles) = match notation {
            Notation::Date { .. } => (middle, telling_cycles(&values, middle)),
            // Times that go round the clock, so that 23:59 lies beside 00:01.
            Notation::Time { .. } if least >= 0.0 && most <= 1.0 && most - least > 0.5 => (0.0, vec![1.0]),
            _ if most > least && middle.abs() > FAR_FROM_ZERO * (most - least) => (middle, Vec::new()),
            _ => (0.0, Vec::new()),
        };
        Some(Self {
            fill: (middle - origin) as f32,
            notation,
            origin,
            cycles,
            gaps: values.len() < training.len(),
        })
    }

    /// See [`Feature::inputs`](super::features::Feature::inputs).
    pub(super) fn inputs(&self, column: &str) -> Vec<(String, bool)> {
        let others = wave_names(column, &self.cycles).chain(self.gaps.then(|| format!("{column}:missing")));
        std::iter::once((column.to_owned(), true)).chain(others.map(|name| (name, false))).collect()
    }

    pub(super) fn apply(&self, column: &Column, set: SetInput) -> Result<()> {
        let values = self.notation.read(column)?;
        let missing = values.iter().filter(|value| value.is_none()).count();
        if missing > 0 && !self.gaps {
            let cells = counted(missing, "missing cell");
            column.notice(format_args!("filled {cells} with the median of the training rows"));
        }
        for (row, value) in values.into_iter().enumerate() {
            let Some(value) = value.map(|value| value - self.origin) else {
                set(row, 0, self.fill);
                if self.gaps {
                    set(row, 1 + 2 * self.cycles.len(), 1.0);
                }
                continue;
            };
            set_with_waves(set, row, value, &self.cycles);
        }
        Ok(())
    }
}
