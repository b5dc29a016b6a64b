//! The flags that name inputs, targets and a loss, and the data set that they load.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgGroup, Args};
use nilgrad::{Array, Loss, Model};

use crate::data::{self, Column, Data};
use crate::recipe::Shapes;
use crate::report::notice;
use crate::text;

/// A command can offer another kind of target by adding its own flag to this group.
pub const TARGET_GROUP: &str = "targets";

#[derive(Debug, Args)]
#[command(next_help_heading = "Data", group = ArgGroup::new(TARGET_GROUP).required(true))]
pub struct DataFlags {
    /// The inputs, a row for each example: .npy, .npz, safetensors, IDX or CSV
    #[arg(long, value_name = "X")]
    pub input: PathBuf,
    /// The targets; for cross-entropy, class numbers, class names or one-hot rows
    #[arg(long, value_name = "Y", group = TARGET_GROUP)]
    target: Option<PathBuf>,
    /// The column of the input table that holds the targets
    #[arg(long, value_name = "NAME", group = TARGET_GROUP)]
    target_column: Option<String>,
    /// mse, l1, huber, cross-entropy or bce; the last two take logits
    #[arg(long, value_name = "NAME", required = true)]
    loss: Option<Loss>,
}

impl DataFlags {
    /// The files that [`load`](Self::load) reads.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        std::iter::once(&self.input).chain(&self.target).map(|path| data::split_name(path).0.to_owned())
    }

    pub fn load(&self) -> Result<Dataset> {
        let loss = self.loss.context("--loss is needed")?;
        match (&self.target, &self.target_column) {
            (Some(target), _) => Dataset::from_files(&self.input, target, loss),
            (None, Some(column)) => Dataset::from_table(&self.input, column, loss),
            (None, None) => bail!("--target or --target-column is needed"),
        }
    }
}

/// Inputs, and the targets that a loss compares the outputs with.
#[derive(Debug)]
pub struct Dataset {
    pub input: Array,
    pub target: Array,
    pub loss: Loss,
    /// Where the targets were names of classes: the name for each class number.
    pub classes: Option<Vec<String>>,
}

impl Dataset {
    /// Reads inputs and targets from a file each.
    pub fn from_files(input: &Path, target: &Path, loss: Loss) -> Result<Self> {
        let input = data::read(input)?.into_array()?;
        match data::read(target)? {
            Data::Table(mut table) if table.names().len() == 1 => {
                Self::with_column(input, &table.take_column(&table.names()[0])?, loss)
            }
            target => Ok(Self { input, target: target.into_array()?, loss, classes: None }),
        }
    }

    /// Reads a table, of which one column holds the targets and the others the inputs.
    pub fn from_table(path: &Path, column: &str, loss: Loss) -> Result<Self> {
        let Data::Table(mut table) = data::read(path)? else {
            bail!(
                "{} is an array, which has no named columns; give the targets with --target",
                path.display()
            );
        };
        let column = table.take_column(column)?;
        Self::with_column(table.numbers()?, &column, loss)
    }

    fn with_column(input: Array, column: &Column, loss: Loss) -> Result<Self> {
        if loss != Loss::CrossEntropy || column.is_numeric() {
            return Ok(Self { input, target: column.numbers()?, loss, classes: None });
        }
        let data::Labels { classes, indices } = column.labels()?;
        notice(format_args!("the classes are numbered from 0 in this order: {}", text::names(&classes)));
        Ok(Self { input, target: indices, loss, classes: Some(classes) })
    }

    /// The rows that a recipe's model must take and give for this data.
    pub fn shapes(&self) -> Shapes {
        let row = |array: &Array| match array.shape() {
            [] | [_] => vec![1],
            [_, row @ ..] => row.to_vec(),
        };
        let mut output = row(&self.target);
        // A wider target is one-hot, and so as wide as the output already.
        if self.loss == Loss::CrossEntropy && output == [1] {
            let highest = self.target.values().iter().copied().fold(1.0, f32::max);
            output = vec![(highest as usize).saturating_add(1)];
        }
        Shapes { input: row(&self.input), output }
    }

    /// Refuses class names that are not as many as the model's classes: a missing one would shift
    /// the numbers of those after it.
    pub fn require_classes_of(&self, model: &Model) -> Result<()> {
        let (Some(names), Some(&count)) = (&self.classes, model.output_shape().first()) else {
            return Ok(());
        };
        ensure!(
            names.len() == count,
            "the model has {count} classes, but the targets name {} ({}); give class numbers instead",
            names.len(),
            text::names(names)
        );
        Ok(())
    }
}
