//! The flags that name inputs, targets and a loss, and the data set that they load. A table is read
//! by the names of columns and classes that the model knows.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgGroup, Args};
use nilgrad::{Array, Loss, Model};

use crate::data::{self, Column, Data, Table};
use crate::recipe::{End, Ends};
use crate::report::notice;
use crate::scaling::Scaling;
use crate::schema::{Schema, class_count};
use crate::text;

/// A command can offer another kind of target by adding its own flag to this group.
pub const TARGET_GROUP: &str = "targets";

/// Names of columns or of classes, where there are any.
type Names = Option<Vec<String>>;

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
    pub target_column: Option<String>,
    /// mse, l1, huber, cross-entropy or bce; the last two take logits
    #[arg(long, value_name = "NAME", required = true)]
    loss: Option<Loss>,
}

impl DataFlags {
    /// The files that [`load`](Self::load) reads.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        std::iter::once(&self.input).chain(&self.target).map(|path| data::file_of(path))
    }

    pub fn load(&self, known: &Schema) -> Result<Dataset> {
        let loss = self.loss.context("--loss is needed")?;
        match (&self.target, &self.target_column) {
            (Some(target), _) => Dataset::from_files(&self.input, target, loss, known),
            (None, Some(column)) => Dataset::from_table(&self.input, column, loss, known),
            (None, None) => bail!("--target or --target-column is needed"),
        }
    }
}

/// Reads a model's inputs, and gives the names of their columns. A table's columns are chosen by
/// the names that are `known`, or else all taken in the file's order.
pub fn read_input(path: &Path, known: &Schema) -> Result<(Array, Names)> {
    match data::read(path)? {
        Data::Table(table) => columns_of(&table, &known.columns),
        Data::Array(array) => Ok((array, known.columns.clone())),
    }
}

fn columns_of(table: &Table, known: &Names) -> Result<(Array, Names)> {
    Ok(match known {
        Some(names) => (table.select(names)?, known.clone()),
        None => (table.numbers()?, Some(table.names())),
    })
}

/// Inputs, and the targets that a loss compares the outputs with.
#[derive(Debug)]
pub struct Dataset {
    pub input: Array,
    pub target: Array,
    pub loss: Loss,
    /// What was known before, and what the files add.
    pub schema: Schema,
}

struct Targets {
    values: Array,
    names: Names,
    classes: Names,
}

impl Dataset {
    /// Reads inputs and targets from a file each.
    pub fn from_files(input: &Path, target: &Path, loss: Loss, known: &Schema) -> Result<Self> {
        let input = read_input(input, known)?;
        let targets = match data::read(target)? {
            Data::Table(table) => Targets::of_table(table, loss, known)?,
            Data::Array(values) => Targets { values, names: known.targets.clone(), classes: None },
        };
        Ok(Self::new(input, targets, loss, known))
    }

    /// Reads a table, of which one column holds the targets and the others the inputs.
    pub fn from_table(path: &Path, column: &str, loss: Loss, known: &Schema) -> Result<Self> {
        let Data::Table(mut table) = data::read(path)? else {
            bail!(
                "{} is an array, which has no named columns; give the targets with --target",
                path.display()
            );
        };
        let column = table.take_column(column)?;
        let input = columns_of(&table, &known.columns)?;
        Ok(Self::new(input, Targets::of_column(&column, loss, known)?, loss, known))
    }

    fn new((input, columns): (Array, Names), targets: Targets, loss: Loss, known: &Schema) -> Self {
        let classes = targets.classes.or_else(|| known.classes.clone().filter(|_| classifies(loss)));
        let schema = Schema { loss: Some(loss.to_string()), columns, targets: targets.names, classes };
        Self { input, target: targets.values, loss, schema }
    }

    /// The rows that a recipe's model must take and give for this data.
    pub fn ends(&self) -> Ends {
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
        Ends { input: End::plain(row(&self.input)), output: End::plain(output) }
    }

    /// The same, with the scaling that standardises a table's columns, a regression's targets included.
    pub fn standardised_ends(&self) -> Ends {
        let (mut ends, Schema { columns, targets, .. }) = (self.ends(), &self.schema);
        ends.input.scaling = columns.is_some().then(|| Scaling::of(&self.input));
        ends.output.scaling =
            (targets.is_some() && !classifies(self.loss)).then(|| Scaling::of(&self.target));
        ends
    }

    /// Refuses class names that are not as many as the model's classes: a missing one would shift
    /// the numbers of those after it.
    pub fn require_classes_of(&self, model: &Model) -> Result<()> {
        let (Some(names), count) = (&self.schema.classes, class_count(model)) else { return Ok(()) };
        ensure!(
            names.len() == count,
            "the model has {count} classes, but the targets name {} ({}); give class numbers instead",
            names.len(),
            text::names(names)
        );
        Ok(())
    }
}

fn classifies(loss: Loss) -> bool {
    matches!(loss, Loss::CrossEntropy | Loss::Bce)
}

impl Targets {
    fn of_table(mut table: Table, loss: Loss, known: &Schema) -> Result<Self> {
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

    fn of_column(column: &Column, loss: Loss, known: &Schema) -> Result<Self> {
        // Where a class is called 1, a cell that says 1 means that class, whatever its number.
        let has_numeric_name = known.classes.iter().flatten().any(|class| class.parse::<u64>().is_ok());
        let (values, classes) = match &known.classes {
            _ if !classifies(loss) || column.is_numeric() && !has_numeric_name => (column.numbers()?, None),
            Some(classes) => (column.labels_among(classes)?, None),
            None => {
                let data::Labels { classes, indices } = column.labels()?;
                let listed = text::names(&classes);
                ensure!(classes.len() > 1, "the targets name only one class, {listed}");
                ensure!(
                    loss != Loss::Bce || classes.len() == 2,
                    "bce tells two classes apart, but the targets name {} ({listed}); use cross-entropy",
                    classes.len()
                );
                notice(format_args!("the classes are numbered from 0 in this order: {listed}"));
                (indices, Some(classes))
            }
        };
        Ok(Self { values, names: Some(vec![column.name().to_owned()]), classes })
    }
}
