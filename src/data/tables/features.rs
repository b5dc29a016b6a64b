//! How a table's columns become a model's inputs. That is learnt from the training rows, and saved with the model.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use super::column::{Column, Role};
use super::identifiers::Identity;
use super::quantity::{Notation, Quantity, median};
use super::table::Table;
use super::text::{self, Categories, Words};
use super::{gaps, number};
use crate::base::Array;
use crate::base::limits::{MAX_ARRAY_ELEMENTS, MAX_CATEGORY_CELLS};
use crate::base::text::{counted, names};
use crate::data::earlier::{self, features::EarlierFeature};
use crate::data::files::Files;
use crate::data::messages::quoted;
use crate::data::schema::Schema;
use crate::data::targets::classifies;

/// A column with no more values than this is a list of choices, whatever they look like.
pub(super) const FEW: usize = 12;

/// Takes a row, the place of one of a feature's inputs, and its value. An input that is not set is 0.
pub(crate) type SetInput<'a> = &'a mut dyn FnMut(usize, usize, f32);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(crate) enum Feature {
    Number(Quantity),
    Categories(Categories),
    Words(Words),
    #[serde(untagged)]
    Earlier(EarlierFeature),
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
    files: &Files,
    schema: &mut Schema,
    freedom: Freedom,
    training: &[usize],
) -> Result<Array> {
    let is_new = schema.columns.is_none();
    let mut columns =
        schema.columns.as_ref().map_or(Ok(table.columns().iter().collect()), |names| table.chosen(names))?;
    let advised = |column: &Column, error: anyhow::Error| match is_new
        && column.cells().filter(|cell| number::is_word(cell)).nth(1).is_some()
    {
        true => anyhow!("{error:#}; to leave the column out, give --ignore-column {:?}", column.name()),
        false => error,
    };
    let learns = schema.features.is_none() && freedom != Freedom::None;
    if learns {
        let kept =
            files.keep_columns.iter().map(|name| Ok(table.column(name)?.name())).collect::<Result<_>>()?;
        let learner =
            Learner { table, files, training, kept, classifies: schema.loss().is_some_and(classifies) };
        let mut features = Vec::new();
        for column in std::mem::take(&mut columns) {
            let feature = match freedom {
                _ if schema.rules.are_earlier() => earlier::features::learn(column, training, freedom),
                Freedom::All => learner.feature(column),
                _ => learner.filled_number(column).map(Some),
            };
            if let Some(feature) = feature.map_err(|error| advised(column, error))? {
                features.push(feature);
                columns.push(column);
            }
        }
        schema.features = Some(features);
    }
    schema.columns.get_or_insert_with(|| columns.iter().map(|column| column.name().to_owned()).collect());
    match &schema.features {
        Some(features) => inputs(table, &columns, features, !learns),
        None => table
            .joined(columns.iter().map(|column| column.numbers().map_err(|error| advised(column, error)))),
    }
}

fn inputs(table: &Table, columns: &[&Column], features: &[Feature], new_rows: bool) -> Result<Array> {
    let source = table.source();
    let widths = Vec::from_iter(features.iter().map(|feature| feature.inputs("").len()));
    let width: usize = widths.iter().sum();
    let len = width.saturating_mul(table.rows());
    ensure!(
        width > 0,
        "{source}: the table has no column left to read; --keep-column keeps one that is left out"
    );
    ensure!(
        len <= MAX_ARRAY_ELEMENTS,
        "{source}: its inputs are over the limit of {MAX_ARRAY_ELEMENTS} numbers"
    );
    let mut values = Vec::new();
    values.try_reserve_exact(len).with_context(|| format!("{source}: not enough memory for {len} inputs"))?;
    values.resize(len, 0.0);
    let mut start = 0;
    for ((column, feature), feature_width) in columns.iter().zip(features).zip(widths) {
        let set = &mut |row: usize, place: usize, value| values[row * width + start + place] = value;
        match feature {
            Feature::Number(quantity) => quantity.apply(column, set)?,
            Feature::Categories(categories) => categories.apply(column, new_rows, set)?,
            Feature::Words(words) => words.apply(column, set),
            Feature::Earlier(feature) => feature.apply(column, set)?,
        }
        start += feature_width;
    }
    Ok(Array::new([table.rows(), width], values)?)
}

impl Feature {
    /// The name of each input, and whether it is a quantity, which a model should standardise.
    pub(crate) fn inputs(&self, column: &str) -> Vec<(String, bool)> {
        let flags = |names: &[String], sign: char| {
            names.iter().map(|name| (format!("{column}{sign}{name}"), false)).collect()
        };
        match self {
            Self::Number(quantity) => quantity.inputs(column),
            Self::Categories(categories) => flags(&categories.names, '='),
            Self::Words(words) => flags(&words.names, ':'),
            Self::Earlier(feature) => feature.inputs(column),
        }
    }
}

/// Chooses each column's feature.
struct Learner<'a> {
    table: &'a Table,
    files: &'a Files,
    training: &'a [usize],
    /// The columns that are inputs whatever they look like.
    kept: Vec<&'a str>,
    classifies: bool,
}

impl Learner<'_> {
    /// `None` for a column to leave out.
    fn feature(&self, column: &Column) -> Result<Option<Feature>> {
        if column.filled().next().is_none() {
            return self.categories(column);
        }
        let is_kept = self.kept.contains(&column.name());
        match Identity::of(column) {
            _ if is_kept => {}
            _ if column.role == Role::Target => return Ok(left_out(column, "it holds the targets")),
            Identity::Row => return Ok(left_out(column, "it identifies the rows; --keep-column keeps it")),
            Identity::Group => return self.categories(column),
            Identity::Counter if self.table.columns().len() > 1 => return self.counter(column),
            Identity::Counter | Identity::None => {}
        }
        if let Some(notation) = Notation::of(column)? {
            return self.quantity(column, notation);
        }
        if is_kept {
            return self.categories(column);
        }
        text::refuse_measurements(column)?;
        if !text::seldom_repeats(column) {
            return self.categories(column);
        }
        if let Some(words) = Words::learn(column, self.training) {
            column.notice(format_args!("read as text, by {} in it", counted(words.names.len(), "word")));
            self.require_room(column, words.names.len())?;
            return Ok(Some(Feature::Words(words)));
        }
        let gaps = column.cells().filter(|cell| gaps::may_be_gap(cell)).count();
        if 10 * gaps >= column.rows() && gaps > 2 {
            column.notice("read as present or missing, since its texts seldom repeat");
            return Ok(Some(Feature::Categories(Categories::gap_alone())));
        }
        Ok(left_out(column, "its texts seldom repeat, as names or IDs do; --keep-column keeps it"))
    }

    /// Published tables of classes often open with a bare number for each row. Any other count may be a time.
    fn counter(&self, column: &Column) -> Result<Option<Feature>> {
        if self.classifies && !self.table.has_header() && column.name() == "1" {
            return Ok(left_out(column, "it counts the rows; --keep-column keeps it"));
        }
        bail!(column.refusal(format_args!(
            "it has another whole number for each row, as a counter does: give --ignore-column {0} if it is an ID, \
             or --keep-column {0} if it is an input",
            quoted(column.name())
        )))
    }

    fn training_values(&self, column: &Column, notation: &Notation) -> Result<Vec<Option<f64>>> {
        let values = notation.read(column)?;
        Ok(self.training.iter().map(|&row| values[row]).collect())
    }

    fn quantity(&self, column: &Column, notation: Notation) -> Result<Option<Feature>> {
        let values = self.training_values(column, &notation)?;
        match &notation {
            Notation::Plain => {}
            Notation::Unit(unit) => column.notice(format_args!("read as numbers in {}", quoted(unit))),
            Notation::Date { .. } => column.notice("read as dates"),
            Notation::Time { .. } => column.notice("read as times"),
        }
        let quantity = Quantity::learn(notation, &values);
        Ok(quantity.map(Feature::Number).or_else(|| left_out(column, "no training row has a value")))
    }

    fn categories(&self, column: &Column) -> Result<Option<Feature>> {
        let categories = Categories::learn(column, self.training, self.files.letter_case)?;
        if categories.names.len() < 2 && !self.kept.contains(&column.name()) {
            return Ok(left_out(column, "it is the same in all training rows"));
        }
        self.require_room(column, categories.names.len())?;
        let shown = categories.names.iter().map(|name| if name.is_empty() { "(empty)" } else { name });
        column.notice(format_args!("read as the categories {}", names(&Vec::from_iter(shown))));
        Ok(Some(Feature::Categories(categories)))
    }

    fn require_room(&self, column: &Column, inputs: usize) -> Result<()> {
        let rows = column.rows();
        ensure!(
            inputs <= FEW || inputs.saturating_mul(rows) <= MAX_CATEGORY_CELLS,
            column.refusal(format_args!(
                "{inputs} inputs for each of {rows} rows are over the limit of {MAX_CATEGORY_CELLS} numbers: merge \
                 its rare values, or take fewer rows"
            ))
        );
        Ok(())
    }

    /// For a model from a file, which has one input for the column and so none that could mark a gap.
    fn filled_number(&self, column: &Column) -> Result<Feature> {
        let training = self.training_values(column, &Notation::Plain)?;
        let values = Vec::from_iter(training.iter().flatten().copied());
        ensure!(
            values.len() == training.len() || values.iter().any(|&value| value != values[0]),
            column.refusal(
                "it has gaps and at most one value, so filling them would erase it: write a number in each"
            )
        );
        Ok(Feature::Number(Quantity::plain(median(values).unwrap_or(0.0) as f32)))
    }
}

fn left_out(column: &Column, cause: &str) -> Option<Feature> {
    column.notice(format_args!("left out, since {cause}"));
    None
}
