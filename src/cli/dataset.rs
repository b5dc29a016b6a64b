//! The flags that name inputs, targets and a loss, and the data set that they load. A table is read
//! by the names of columns and classes that the model knows.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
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
    input: PathBuf,
    /// The targets; for cross-entropy, class numbers, class names or one-hot rows
    #[arg(long, value_name = "Y", group = TARGET_GROUP)]
    target: Option<PathBuf>,
    /// The column of the input table that holds the targets
    #[arg(long, value_name = "NAME", group = TARGET_GROUP)]
    pub target_column: Option<String>,
    /// A column of the input table to leave out, such as a name or an ID; can be repeated
    #[arg(long, value_name = "NAME")]
    ignore_column: Vec<String>,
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
        self.read(self.input_data()?, self.target.as_deref(), loss, known)
    }

    /// The inputs, with ∂loss/∂output from the file `seed` in place of targets.
    pub fn load_with_seed(&self, seed: &Path, known: &Schema) -> Result<Dataset> {
        self.read(self.input_data()?, Some(seed), Loss::OutputGradient, known)
    }

    /// Reads other files by the names of columns and classes that `first` was found to have.
    pub fn load_like(&self, first: &Dataset, input: &Path, target: Option<&Path>) -> Result<Dataset> {
        let other = self.read((input, data::read(input)?), target, first.loss, &first.schema)?;
        ensure!(
            other.schema.classes == first.schema.classes,
            "{} names its classes, but the training targets only number them",
            target.unwrap_or(input).display()
        );
        Ok(other)
    }

    fn input_data(&self) -> Result<(&Path, Data)> {
        let mut data = data::read(&self.input)?;
        for name in &self.ignore_column {
            let Data::Table(table) = &mut data else {
                bail!("{} is an array, which has no named columns to ignore", self.input.display());
            };
            table.take_column(name)?;
        }
        Ok((&self.input, data))
    }

    /// Without a `target` file, the targets are the input table's `--target-column`.
    fn read(
        &self,
        input: (&Path, Data),
        target: Option<&Path>,
        loss: Loss,
        known: &Schema,
    ) -> Result<Dataset> {
        let (path, mut input) = input;
        let targets = match (target.map(data::read).transpose()?, &mut input, &self.target_column) {
            (Some(Data::Table(table)), ..) => Targets::of_table(table, loss, known)?,
            (Some(Data::Array(values)), ..) => {
                Targets { values, names: known.targets.clone(), classes: None }
            }
            (None, Data::Table(table), Some(name)) => {
                Targets::of_column(&table.take_column(name)?, loss, known)?
            }
            (None, Data::Table(_), None) => bail!("--target or --target-column is needed"),
            (None, Data::Array(_), _) => bail!(
                "{} is an array, which has no named columns; give its targets with {}",
                path.display(),
                if path == self.input { "--target" } else { "--test-target" }
            ),
        };
        let text_column = match &input {
            Data::Table(table) if known.columns.is_none() => table.first_text_column().map(str::to_owned),
            _ => None,
        };
        let (input, columns) = inputs_of(input, known).map_err(|error| match text_column {
            Some(name) => anyhow!("{error:#}; to leave out a column of text, give --ignore-column {name:?}"),
            None => error,
        })?;
        let classes = targets.classes.or_else(|| known.classes.clone().filter(|_| classifies(loss)));
        let schema = Schema { loss: Some(loss.to_string()), columns, targets: targets.names, classes };
        Ok(Dataset { input, target: targets.values, loss, schema })
    }
}

/// A model's inputs, and the names of their columns. A table's columns are chosen by the names that
/// are `known`, or else all taken in the file's order.
pub fn inputs_of(data: Data, known: &Schema) -> Result<(Array, Names)> {
    match data {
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
