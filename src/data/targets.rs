//! Reads a table's cells as the targets that a loss needs: numbers, or the names of classes.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Result, anyhow, bail, ensure};

use super::arrays::elements::EXACT_INTEGERS;
use super::earlier;
use super::files::Files;
use super::inputs::MaybeNames;
use super::messages::Notices;
use super::rules::Rules;
use super::schema::Schema;
use super::spelling::Vocabulary;
use super::tables::column::{Column, Labels};
use super::tables::gaps;
use super::tables::table::Table;
use crate::base::{Array, text};
use crate::system::loss::{IGNORED, Loss};

pub(crate) struct Targets {
    pub values: Array,
    /// The columns that they come from.
    pub names: MaybeNames,
    /// The classes, where the model did not know them, and whether they are called by whole numbers.
    pub classes: MaybeNames,
    pub numbered: bool,
}

impl Targets {
    pub(super) fn plain(values: Array, names: MaybeNames) -> Self {
        Self { values, names, classes: None, numbered: false }
    }
}

pub(crate) fn classifies(loss: Loss) -> bool {
    matches!(loss, Loss::CrossEntropy | Loss::Bce)
}

/// Checks classes that the model did not know, and says how they are numbered.
pub(crate) fn announce(classes: &[String], loss: Loss, notices: &Notices) -> Result<()> {
    let listed = text::names(classes);
    ensure!(classes.len() > 1, "the targets name only one class, {listed}");
    ensure!(
        loss != Loss::Bce || classes.len() == 2,
        "bce tells two classes apart, but the targets name {} ({listed}); use cross-entropy",
        classes.len()
    );
    notices.tell(format_args!("the classes are numbered from 0 in this order: {listed}"));
    Ok(())
}

/// What targets are read for.
#[derive(Clone, Copy)]
pub(crate) struct TargetReader<'a> {
    pub files: &'a Files,
    pub loss: Loss,
    pub known: &'a Schema,
    pub notices: &'a Notices,
    /// Whether the model's outputs will follow the labels, and whether it is to be trained.
    pub sizes_model: bool,
    pub trains: bool,
}

impl TargetReader<'_> {
    /// Leaves out a table's rows that lack a target. If there are any, returns the others' numbers.
    pub(super) fn drop_unlabelled(&self, table: &mut Table) -> Result<Option<Vec<usize>>> {
        let mut has_target = vec![true; table.rows()];
        for column in table.columns().iter().filter(|_| self.loss != Loss::OutputGradient) {
            let missing = self.missing_cells(column)?;
            for (has, cell) in has_target.iter_mut().zip(column.cells()) {
                *has &= !missing.contains(cell);
            }
        }
        let rows = Vec::from_iter((0..table.rows()).filter(|&row| has_target[row]));
        if rows.len() == table.rows() {
            return Ok(None);
        }
        ensure!(!rows.is_empty(), "{}: no row has a target", table.source());
        table.source().notice(format_args!(
            "left out {} with no target",
            text::counted(table.rows() - rows.len(), "row")
        ));
        table.keep_rows(&rows);
        Ok(Some(rows))
    }

    /// The cells of a column that mark a target as missing.
    fn missing_cells<'c>(&self, column: &'c Column) -> Result<HashSet<&'c str>> {
        let classes = self.known.classes.as_deref().filter(|_| classifies(self.loss));
        let cells_where =
            |is_gap: &dyn Fn(&str) -> bool| column.cells().filter(|cell| is_gap(cell)).collect();
        Ok(match (&self.files.missing_targets, classes) {
            _ if self.files.rules.are_earlier() => {
                earlier::missing_targets(column, self.known.classes.as_deref().unwrap_or_default())
            }
            (Some(words), _) => cells_where(&|cell| cell.is_empty() || words.iter().any(|word| word == cell)),
            (None, Some(classes)) => {
                let vocabulary = Vocabulary::new(classes);
                cells_where(&|cell| gaps::is_gap(cell) && vocabulary.find(cell).is_none())
            }
            (None, None) if !classifies(self.loss) => cells_where(&gaps::is_gap),
            (None, None) => gaps::among_new_classes(column)?,
        })
    }

    pub(super) fn table(&self, table: &Table) -> Result<Targets> {
        if let [only] = table.columns() {
            return self.column(only);
        }
        let one_hot = self.loss == Loss::CrossEntropy;
        let expected = match self.loss {
            Loss::OutputGradient => None,
            _ if one_hot => self.known.classes.clone(),
            _ => self.known.targets.clone().filter(|names| names.len() > 1),
        };
        let values = expected.as_ref().map_or_else(|| table.numbers(), |names| table.select(names))?;
        let names = expected.or_else(|| Some(table.names()));
        Ok(match one_hot {
            true => Targets { classes: names.filter(|_| table.has_header()), ..Targets::plain(values, None) },
            false => Targets::plain(values, names),
        })
    }

    pub(super) fn array(&self, values: Array) -> Result<Targets> {
        let labels =
            Vec::from_iter(values.values().iter().map(|&value| f64::from(value)).take(values.rows()));
        let is_list = labels.len() == values.values().len();
        ensure!(
            !classifies(self.loss)
                || self.files.rules.are_earlier()
                || labels.iter().all(|label| label.abs() < EXACT_INTEGERS),
            "float32 cannot tell labels from {EXACT_INTEGERS} up apart: number the classes from 0, or give them as a table"
        );
        self.numbers(Targets::plain(values, self.known.targets.clone()), is_list.then_some(&labels), None)
    }

    fn column(&self, column: &Column) -> Result<Targets> {
        let Self { loss, known, notices, .. } = *self;
        let names = Some(vec![column.name().to_owned()]);
        // Where a class is called 1, a cell that says 1 means that class, whatever its number.
        let has_numeric_name =
            !known.numbered && known.classes.iter().flatten().any(|class| class.parse::<u64>().is_ok());
        let is_earlier = self.files.rules.are_earlier();
        // A gap that is still here is a class.
        let is_numeric = column.is_numeric() && (is_earlier || !column.cells().any(gaps::is_gap));
        match &known.classes {
            _ if !classifies(loss) || is_numeric && !has_numeric_name => self.numbers(
                Targets::plain(column.numbers()?, names),
                Some(&column.values(None)?),
                Some(column),
            ),
            Some(classes) if is_earlier => Ok(Targets::plain(earlier::labels_among(column, classes)?, names)),
            Some(classes) => Ok(Targets::plain(column.labels_among(classes)?, names)),
            None => {
                let Labels { classes, indices } = if is_earlier {
                    earlier::labels(column)?
                } else {
                    column.labels(self.files.letter_case)?
                };
                announce(&classes, loss, notices)?;
                Ok(Targets { classes: Some(classes), ..Targets::plain(indices, names) })
            }
        }
    }

    /// Reads `labels` as names of classes, if that is what they are. Otherwise the `plain` targets stand.
    fn numbers(&self, plain: Targets, labels: Option<&Vec<f64>>, column: Option<&Column>) -> Result<Targets> {
        let Some(labels) = labels.filter(|_| classifies(self.loss)) else { return Ok(plain) };
        let is_ignored = |label: f64| self.loss == Loss::CrossEntropy && label == f64::from(IGNORED);
        let mut distinct = BTreeSet::from_iter(
            labels.iter().filter(|&&label| !is_ignored(label)).map(|&label| label as i64),
        );
        if labels.iter().copied().any(is_ignored) && self.is_ignored_label_a_class(&distinct, column)? {
            distinct.insert(IGNORED as i64);
        }
        let (classes, is_new) = match &self.known.classes {
            Some(classes) if self.known.numbered => (classes.clone(), false),
            None if labels.iter().all(|label| label.fract() == 0.0)
                && self.are_names(&distinct, column.is_some()) =>
            {
                (distinct.iter().map(i64::to_string).collect(), true)
            }
            _ => return Ok(plain),
        };
        if is_new {
            announce(&classes, self.loss, self.notices)?;
        }
        let places = HashMap::<&str, usize>::from_iter(classes.iter().map(String::as_str).zip(0..));
        let place = |(row, &label): (usize, &f64)| match places.get(&*(label + 0.0).to_string()) {
            Some(&place) => Ok(place as f32),
            None if is_ignored(label) => Ok(IGNORED),
            None => {
                let cause = format!("is none of the classes {}", text::names(&classes));
                Err(column.map_or_else(
                    || anyhow!("the target {label} in row {row} (counting from 0) {cause}"),
                    |column| column.fault(row, &label.to_string(), &cause),
                ))
            }
        };
        let values = Array::new(
            plain.values.shape(),
            labels.iter().enumerate().map(place).collect::<Result<Vec<_>>>()?,
        )?;
        Ok(Targets { values, classes: is_new.then_some(classes), numbered: true, ..plain })
    }

    /// Whether −100 is one more name beside the `others`, and not PyTorch's mark for a label to ignore.
    fn is_ignored_label_a_class(&self, others: &BTreeSet<i64>, column: Option<&Column>) -> Result<bool> {
        let (Some(&least), Some(&most)) = (others.first(), others.last()) else { return Ok(false) };
        if self.known.classes.is_some() || self.files.rules.are_earlier() {
            return Ok(false);
        }
        let count = others.len() as i64;
        Ok(match (self.known.class_count, column) {
            (Some(outputs), _) => (least < 0 || most >= outputs as i64) && others.len() + 1 == outputs,
            // An array's labels can be tokens, which are sparse.
            (None, None) => least < 0 || most == 100 && most > 2 * count,
            (None, Some(column))
                if least >= 0 && most <= 2 * count && count > 1 && self.files.missing_targets.is_none() =>
            {
                let written = column.cells().find(|cell| cell.starts_with(['-', '−']));
                bail!(gaps::undecided(column, written.unwrap_or_default()))
            }
            (None, Some(_)) => true,
        })
    }

    /// Whether these labels are names, and not the numbers of a model's outputs.
    fn are_names(&self, labels: &BTreeSet<i64>, in_table: bool) -> bool {
        let (Some(&least), Some(&most), count @ 2..) = (labels.first(), labels.last(), labels.len() as i64)
        else {
            return false;
        };
        let outputs = if self.loss == Loss::Bce { Some(2) } else { self.known.class_count };
        match outputs.map(|outputs| outputs as i64) {
            _ if !(in_table || self.trains) || self.files.rules == Rules::One => false,
            // With 0 among them, one out of range is more likely a slip.
            Some(outputs) => {
                let may_be_slip = labels.contains(&0) && !labels.contains(&(IGNORED as i64));
                (least < 0 || most >= outputs) && count == outputs && !may_be_slip
            }
            None => self.sizes_model && (least < 0 || most >= (2 * count).max(100) || in_table && least > 0),
        }
    }
}
