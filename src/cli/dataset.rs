//! The flags that name inputs, targets and a loss, and the data set that they load. A table is read
//! by the names of columns and classes that the model knows.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{ArgGroup, Args};
use nilgrad::{Array, Loss, Model};

use crate::data::{self, Data};
use crate::images::ImageFlags;
use crate::inputs::{Inputs, Opened};
use crate::recipe::{End, Ends};
use crate::report::Usage;
use crate::scaling::Scaling;
use crate::schema::{Schema, class_count};
use crate::targets::{Targets, announce, classifies};
use crate::text;

/// A command can offer another kind of target by adding its own flag to this group.
pub const TARGET_GROUP: &str = "targets";

#[derive(Debug, Args)]
#[command(next_help_heading = "Data", group = ArgGroup::new(TARGET_GROUP))]
pub struct DataFlags {
    /// The inputs, a row for each example: .npy, .npz, safetensors, IDX or CSV, or a folder of PNG or JPEG
    /// images with a subfolder for each class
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
    #[command(flatten)]
    images: ImageFlags,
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
        let other = self.read((input, Opened::at(input)?), target, first.loss, &first.schema)?;
        ensure!(
            other.schema.classes == first.schema.classes,
            "{} names its classes, but the training targets only number them",
            target.unwrap_or(input).display()
        );
        Ok(other)
    }

    fn input_data(&self) -> Result<(&Path, Opened)> {
        let mut data = Opened::at(&self.input)?;
        for name in &self.ignore_column {
            let Opened::File(Data::Table(table)) = &mut data else {
                bail!("{} is no table, and so has no named columns to ignore", self.input.display());
            };
            table.take_column(name)?;
        }
        Ok((&self.input, data))
    }

    /// Without a `target` file, the targets are a table's `--target-column`, or the subfolders of images.
    fn read(
        &self,
        input: (&Path, Opened),
        target: Option<&Path>,
        loss: Loss,
        known: &Schema,
    ) -> Result<Dataset> {
        let (path, mut input) = input;
        let flag = if path == self.input { "--target" } else { "--test-target" };
        let targets = match (target.map(data::read).transpose()?, &mut input, &self.target_column) {
            (Some(Data::Table(mut table)), Opened::Images(folder), _) => {
                let rows = folder.rows_in(&mut table)?;
                let all = Targets::of_table(table, loss, known)?;
                let values = rows.map_or(Ok(all.values.clone()), |rows| all.values.select_rows(&rows))?;
                Some(Targets { values, ..all })
            }
            (Some(Data::Table(table)), ..) => Some(Targets::of_table(table, loss, known)?),
            (Some(Data::Array(values)), input, _) => {
                if let Opened::Images(folder) = input {
                    folder.tell_order();
                }
                Some(Targets { values, names: known.targets.clone(), classes: None })
            }
            (None, Opened::File(Data::Table(table)), Some(name)) => {
                Some(Targets::of_column(&table.take_column(name)?, loss, known)?)
            }
            (None, Opened::File(Data::Table(_)), None) => {
                bail!(Usage(format!("{flag} or --target-column is needed")))
            }
            (None, _, Some(_)) => {
                bail!(
                    "{} is no table, and so has no named columns; give its targets with {flag}",
                    path.display()
                )
            }
            (None, _, None) => None,
        };
        let text_column = match &input {
            Opened::File(Data::Table(table)) if known.columns.is_none() => {
                table.first_text_column().map(str::to_owned)
            }
            _ => None,
        };
        let (input, columns) = input.inputs(&self.images, known).map_err(|error| match text_column {
            Some(name) => anyhow!("{error:#}; to leave out a column of text, give --ignore-column {name:?}"),
            None => error,
        })?;
        let targets = match (targets, &input) {
            (Some(targets), _) => targets,
            (None, Inputs::Images(images)) if classifies(loss) => {
                let (values, classes) = images.labels(known)?;
                classes.iter().filter(|_| known.classes.is_none()).try_for_each(|new| announce(new, loss))?;
                Targets { values, names: None, classes }
            }
            (None, _) => bail!(Usage(format!("--loss {loss} on {} needs {flag}", path.display()))),
        };
        let mut schema =
            Schema { loss: Some(loss.to_string()), columns, targets: targets.names, ..known.clone() };
        schema.classes = targets.classes.or(schema.classes.filter(|_| classifies(loss)));
        if let Inputs::Images(images) = &input {
            (schema.images, schema.input_shape) =
                (Some(images.preparation.clone()), Some(images.row_shape().to_vec()));
        }
        Ok(Dataset { input, target: targets.values, loss, schema })
    }
}

/// Inputs, and the targets that a loss compares the outputs with.
#[derive(Debug)]
pub struct Dataset {
    pub input: Inputs,
    pub target: Array,
    pub loss: Loss,
    /// What was known before, and what the files add.
    pub schema: Schema,
}

impl Dataset {
    /// The rows that a recipe's model must take and give for this data.
    pub fn ends(&self) -> Ends {
        let row = |shape: &[usize]| if shape.is_empty() { vec![1] } else { shape.to_vec() };
        let mut output = row(self.target.shape().get(1..).unwrap_or_default());
        // A wider target is one-hot, and so as wide as the output already.
        if self.loss == Loss::CrossEntropy && output == [1] {
            output = vec![self.class_count()];
        }
        Ends { input: End::plain(row(self.input.row_shape())), output: End::plain(output) }
    }

    /// The same, with the scaling that standardises a table's columns, a regression's targets included.
    pub fn standardised_ends(&self) -> Ends {
        let (mut ends, Schema { columns, targets, .. }) = (self.ends(), &self.schema);
        if let (Inputs::Array(table), Some(_)) = (&self.input, columns) {
            ends.input.scaling = Some(Scaling::of(table));
        }
        ends.output.scaling =
            (targets.is_some() && !classifies(self.loss)).then(|| Scaling::of(&self.target));
        ends
    }

    /// The outputs that a new last layer needs, where they lie along this axis of an output row of this rank.
    pub fn head_width(&self, axis: usize, rank: usize) -> usize {
        let row = self.ends().output.shape;
        match self.loss {
            Loss::CrossEntropy if row.len() < rank => self.class_count(),
            _ if row.len() < rank => 1,
            _ => row[axis],
        }
    }

    /// For targets that are class numbers.
    fn class_count(&self) -> usize {
        (self.target.values().iter().copied().fold(1.0, f32::max) as usize).saturating_add(1)
    }

    /// Refuses class names that are not as many as the model's classes: a missing one would shift
    /// the numbers of those after it.
    pub fn require_classes_of(&self, model: &Model) -> Result<()> {
        let (Some(names), count) = (&self.schema.classes, class_count(model)) else { return Ok(()) };
        ensure!(
            names.len() == count,
            "the model has {count} classes, but the targets name {} ({}); give class numbers instead, or train with --new-head",
            names.len(),
            text::names(names)
        );
        Ok(())
    }
}
