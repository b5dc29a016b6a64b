//! Reads a table's cells as the targets that a loss needs: numbers, or the names of classes.

use anyhow::{Result, ensure};
use nilgrad::{Array, Loss};

use crate::data::{self, Column, Table};
use crate::inputs::{Names, columns_of};
use crate::report::notice;
use crate::schema::Schema;
use crate::text;

pub struct Targets {
    pub values: Array,
    /// The columns that they come from.
    pub names: Names,
    pub classes: Names,
}

pub fn classifies(loss: Loss) -> bool {
    matches!(loss, Loss::CrossEntropy | Loss::Bce)
}

/// Checks classes that the model did not know, and says how they are numbered.
pub fn announce(classes: &[String], loss: Loss) -> Result<()> {
    let listed = text::names(classes);
    ensure!(classes.len() > 1, "the targets name only one class, {listed}");
    ensure!(
        loss != Loss::Bce || classes.len() == 2,
        "bce tells two classes apart, but the targets name {} ({listed}); use cross-entropy",
        classes.len()
    );
    notice(format_args!("the classes are numbered from 0 in this order: {listed}"));
    Ok(())
}

impl Targets {
    pub fn of_table(mut table: Table, loss: Loss, known: &Schema) -> Result<Self> {
        if let [only] = &table.names()[..] {
            return Self::of_column(&table.take_column(only)?, loss, known);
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

    pub fn of_column(column: &Column, loss: Loss, known: &Schema) -> Result<Self> {
        // Where a class is called 1, a cell that says 1 means that class, whatever its number.
        let has_numeric_name = known.classes.iter().flatten().any(|class| class.parse::<u64>().is_ok());
        let (values, classes) = match &known.classes {
            _ if !classifies(loss) || column.is_numeric() && !has_numeric_name => (column.numbers()?, None),
            Some(classes) => (column.labels_among(classes)?, None),
            None => {
                let data::Labels { classes, indices } = column.labels()?;
                announce(&classes, loss)?;
                (indices, Some(classes))
            }
        };
        Ok(Self { values, names: Some(vec![column.name().to_owned()]), classes })
    }
}
