//! How a table's columns become a model's inputs. That is learnt from the training rows, and saved with the model.

use std::collections::{BTreeMap, HashSet};
use std::f64::consts::TAU;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::column::{Column, NameIndex, folded};
use super::table::Table;
use super::{dates, number};
use crate::base::Array;
use crate::base::limits::MAX_CATEGORIES;
use crate::base::text::counted;
use crate::data::messages::{listed, quoted};
use crate::data::schema::Schema;

/// The cycles that a date can lie in, with their days.
const CYCLES: [(&str, f64); 3] = [("year", 365.2425), ("week", 7.0), ("day", 1.0)];
/// A column with no more values than this is a list of choices, whatever they look like.
const FEW: usize = 12;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(crate) enum Feature {
    /// One input. A missing cell is `fill`, the median.
    Number { fill: f32 },
    /// An input for each name, which is 1 where the cell has that. A missing cell is `fill`, the commonest.
    Category { names: Vec<String>, fill: String },
    /// The days since `origin`, the median, and then a sine and a cosine for each cycle of so many days.
    Date { format: String, origin: f64, cycles: Vec<f64> },
}

/// What may be learnt of a table whose features are not known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Freedom {
    #[default]
    None,
    /// What fills a missing number.
    Fills,
    /// Also which columns are inputs, and how many each becomes.
    All,
}

/// A table's inputs, with shape `[rows, inputs]`. What is learnt from the `training` rows goes into `schema`.
pub(crate) fn encode(
    table: &Table,
    schema: &mut Schema,
    freedom: Freedom,
    training: &[usize],
) -> Result<Array> {
    let is_new = schema.columns.is_none();
    let mut columns =
        schema.columns.as_ref().map_or(Ok(table.columns().iter().collect()), |names| table.chosen(names))?;
    let advised = |column: &Column, error: anyhow::Error| match is_new
        && column.cells().filter(|cell| is_word(cell)).nth(1).is_some()
    {
        true => anyhow!("{error:#}; to leave the column out, give --ignore-column {:?}", column.name()),
        false => error,
    };
    if schema.features.is_none() && freedom != Freedom::None {
        let learn = |column: &&Column| {
            Feature::learn(column, training, freedom).map_err(|error| advised(column, error))
        };
        let learnt = columns.iter().map(learn).collect::<Result<Vec<_>>>()?;
        columns = columns
            .into_iter()
            .zip(&learnt)
            .filter_map(|(column, feature)| feature.as_ref().map(|_| column))
            .collect();
        schema.features = Some(learnt.into_iter().flatten().collect());
    }
    schema.columns.get_or_insert_with(|| columns.iter().map(|column| column.name().to_owned()).collect());
    table.joined(columns.iter().enumerate().map(|(at, column)| match &schema.features {
        Some(features) => features[at].apply(column),
        None => column.numbers().map_err(|error| advised(column, error)),
    }))
}

fn is_word(cell: &str) -> bool {
    number::parse(cell).is_none() && !number::is_missing(cell)
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_unstable_by(f64::total_cmp);
    Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
}

impl Feature {
    /// `None` for a column to leave out.
    fn learn(column: &Column, training: &[usize], freedom: Freedom) -> Result<Option<Self>> {
        let known = |values: &[Option<f64>]| Vec::from_iter(training.iter().filter_map(|&row| values[row]));
        let feature = if freedom == Freedom::Fills || holds_numbers(column) {
            let values = Vec::from_iter(
                column
                    .values(Some(f64::NAN))?
                    .into_iter()
                    .map(|value| Some(value).filter(|value| !value.is_nan())),
            );
            warn_of_id(column, &values);
            let fill = median(known(&values));
            if fill.is_none() && freedom == Freedom::Fills {
                column.numbers()?;
            }
            fill.or((freedom == Freedom::Fills).then_some(0.0)).map(|fill| Self::Number { fill: fill as f32 })
        } else if let Some(format) = dates::format_of(column)? {
            column.notice("read as dates");
            Self::date(format, known(&dates::read(column, format)?))
        } else {
            let cells = Vec::from_iter(column.present());
            let (count, distinct) =
                (cells.iter().flatten().count(), HashSet::<_>::from_iter(cells.iter().flatten()).len());
            if distinct == count && count > 1 || distinct > FEW && 2 * distinct > count {
                column.notice(format_args!(
                    "left out, since it has {distinct} different texts in {count} rows, as names or IDs do"
                ));
                return Ok(None);
            }
            Self::category(column, training.iter().filter_map(|&row| cells[row]))
        };
        if feature.is_none() {
            column.notice("left out, since no training row has a value");
        }
        Ok(feature)
    }

    fn date(format: &str, days: Vec<f64>) -> Option<Self> {
        let origin = median(days.clone())?;
        let span = days.iter().fold(0.0, |span: f64, day| span.max((day - origin).abs()));
        // A cycle tells something once it has repeated, unless all dates lie at one place in it.
        let tells = |&cycle: &f64| {
            span >= cycle && days.iter().any(|day| (TAU * (day - days[0]) / cycle).cos() < 0.99)
        };
        Some(Self::Date {
            format: format.to_owned(),
            origin,
            cycles: CYCLES.map(|(_, days)| days).into_iter().filter(tells).collect(),
        })
    }

    fn category<'a>(column: &Column, cells: impl Iterator<Item = &'a str>) -> Option<Self> {
        let mut counts = BTreeMap::<&str, usize>::new();
        cells.for_each(|cell| *counts.entry(cell).or_default() += 1);
        let mut names = Vec::from_iter(counts.keys().map(|&name| name.to_owned()));
        names.sort_by_key(|name| std::cmp::Reverse(counts[&**name]));
        let fill = names.first()?.clone();
        names.truncate(MAX_CATEGORIES);
        names.sort();
        let spellings = HashSet::<_>::from_iter(names.iter().map(|name| folded(name))).len();
        let twins =
            if spellings < names.len() { ", of which some differ only in letter case or spaces" } else { "" };
        column.notice(format_args!("read as the categories {}{twins}", crate::base::text::names(&names)));
        Some(Self::Category { names, fill })
    }

    /// The name of each input, and whether it is a quantity, which a model should standardise.
    pub(crate) fn inputs(&self, column: &str) -> Vec<(String, bool)> {
        let (own, others): (bool, Vec<String>) = match self {
            Self::Number { .. } => (true, Vec::new()),
            Self::Category { names, .. } => {
                (false, names.iter().map(|name| format!("{column}={name}")).collect())
            }
            Self::Date { cycles, .. } => {
                let name = |cycle: f64| CYCLES.iter().find(|own| own.1 == cycle).map_or("cycle", |own| own.0);
                (
                    true,
                    cycles
                        .iter()
                        .flat_map(|&cycle| {
                            ["sin", "cos"].map(|wave| format!("{column}:{wave} {}", name(cycle)))
                        })
                        .collect(),
                )
            }
        };
        own.then(|| (column.to_owned(), true))
            .into_iter()
            .chain(others.into_iter().map(|name| (name, false)))
            .collect()
    }

    /// The inputs, with shape `[inputs, rows]`.
    fn apply(&self, column: &Column) -> Result<Array> {
        let rows = column.cells().count();
        let tell_filled = |count: usize, fill: String| {
            if count > 0 {
                column.notice(format_args!(
                    "filled {} with {fill}, from the training data",
                    counted(count, "missing cell")
                ));
            }
        };
        Ok(match self {
            Self::Number { fill } => {
                let values = column.values(Some((*fill).into()))?;
                tell_filled(
                    column.cells().filter(|cell| number::is_missing(cell)).count(),
                    format!("the median, {fill}"),
                );
                Array::from_fn([1, rows], |row| values[row] as f32)
            }
            Self::Category { names, fill } => {
                let index = NameIndex::new(names.iter().map(String::as_str));
                let is_missing = |cell: &str| number::is_missing(cell) && index.find(cell).is_none();
                let cells =
                    Vec::from_iter(column.cells().map(|cell| if is_missing(cell) { &**fill } else { cell }));
                tell_filled(
                    column.cells().filter(|cell| is_missing(cell)).count(),
                    format!("the commonest, {}", quoted(fill)),
                );
                let places = Vec::from_iter(cells.iter().map(|cell| index.find(cell)));
                let unknown =
                    cells.iter().zip(&places).filter(|(_, place)| place.is_none()).map(|(cell, _)| cell);
                let unknown = std::collections::BTreeSet::from_iter(unknown);
                if !unknown.is_empty() {
                    column.notice(format_args!(
                        "the model has no category {}, so such rows count as none of its own",
                        listed(unknown)
                    ));
                }
                Array::from_fn([names.len(), rows], |at| f32::from(places[at % rows] == Some(at / rows)))
            }
            Self::Date { format, origin, cycles } => {
                let days = dates::read(column, format)?;
                tell_filled(days.iter().filter(|day| day.is_none()).count(), "the median date".to_owned());
                Array::from_fn([1 + 2 * cycles.len(), rows], |at| {
                    let since = days[at % rows].map_or(0.0, |day| day - origin);
                    let Some(wave) = (at / rows).checked_sub(1) else { return since as f32 };
                    let angle = TAU * since / cycles[wave / 2];
                    (if wave % 2 == 0 { angle.sin() } else { angle.cos() }) as f32
                })
            }
        })
    }
}

/// Whether a column is meant to hold numbers, so that a word in it is a fault.
fn holds_numbers(column: &Column) -> bool {
    let mut words = BTreeMap::<&str, usize>::new();
    column.cells().filter(|cell| is_word(cell)).for_each(|word| *words.entry(word).or_default() += 1);
    if words.is_empty() || column.is_truth() {
        return true;
    }
    let (count, rows) = (words.values().sum::<usize>(), column.present().flatten().count());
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

/// A counter can be a real input, such as a year, so it is not left out.
fn warn_of_id(column: &Column, values: &[Option<f64>]) {
    let Some(mut whole) = values
        .iter()
        .map(|value| value.filter(|value| value.fract() == 0.0).map(|value| value as i64))
        .collect::<Option<Vec<_>>>()
    else {
        return;
    };
    let ascends = whole.is_sorted();
    whole.sort_unstable();
    whole.dedup();
    let name = column.name().to_lowercase();
    let is_named = column.name().ends_with("Id")
        || column.name().ends_with("ID")
        || name
            .split(|c: char| !c.is_alphabetic())
            .any(|word| ["id", "index", "no", "nr", "number", "rownames", "key"].contains(&word));
    let counts = whole.len() == values.len()
        && (ascends || whole.len() as u64 > whole[whole.len() - 1].abs_diff(whole[0]) / 2);
    if whole.len() >= 8 && (counts || is_named && 2 * whole.len() > values.len()) {
        column.notice(format_args!(
            "its whole numbers differ from row to row, as IDs do, and it is learnt from; to leave it out, give --ignore-column {:?}",
            column.name()
        ));
    }
}
