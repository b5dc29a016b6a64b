//! Reads a table's cells as the targets that a loss needs: numbers, or the names of classes.

use anyhow::{Result, ensure};

use super::inputs::{MaybeNames, columns_of};
use super::messages::Notices;
use super::schema::Schema;
use super::tables::column::{Column, Labels};
use super::tables::table::Table;
use crate::base::{Array, text};
use crate::system::loss::Loss;

pub(crate) struct Targets {
    pub values: Array,
    /// The columns that they come from.
    pub names: MaybeNames,
    pub classes: MaybeNames,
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

impl Targets {
    pub(crate) fn of_table(mut table: Table, loss: Loss, known: &Schema, notices: &Notices) -> Result<Self> {
        if let [only] = &table.names()[..] {
            return Self::of_column(&table.take_column(only)?, loss, known, notices);
        }
        let one_hot = loss == Loss::CrossEntropy;
        let expected = match loss {
            Loss::OutputGradient => None,
            _ if one_hot => known.classes.clone(),
            _ => known.targets.clone().filter(|names| names.len() > 1),
        };
        let (values, names) = columns_of(&table, &expected)?;
        Ok(match one_hot {
            true => Self { values, names: None, classes: names.filter(|_| table.has_header()) },
            false => Self { values, names, classes: None },
        })
    }

    pub(crate) fn of_column(column: &Column, loss: Loss, known: &Schema, notices: &Notices) -> Result<Self> {
        // Where a class is called 1, a cell that says 1 means that class, whatever its number.
        let has_numeric_name = known.classes.iter().flatten().any(|class| class.parse::<u64>().is_ok());
        let (values, classes) = match &known.classes {
            _ if !classifies(loss) || column.is_numeric() && !has_numeric_name => (column.numbers()?, None),
            Some(classes) => (column.labels_among(classes)?, None),
            None => {
                let Labels { classes, indices } = column.labels()?;
                announce(&classes, loss, notices)?;
                (indices, Some(classes))
            }
        };
        Ok(Self { values, names: Some(vec![column.name().to_owned()]), classes })
    }
}
