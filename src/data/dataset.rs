//! Inputs with their targets. A table is read by the names of columns and classes that the model knows.

use anyhow::{Result, anyhow, bail, ensure};

use super::bytes::split_port;
use super::files::Files;
use super::inputs::{InputSource, Inputs, Opened};
use super::messages::{Notices, listed, typed};
use super::read::{Data, read};
use super::schema::{Schema, class_count};
use super::targets::{Targets, announce, classifies};
use crate::base::{self, Array, Arrays, Error, text};
use crate::model::Model;
use crate::system::loss::Loss;

/// Inputs, and the targets that a loss compares the outputs with.
#[derive(Debug)]
pub struct Dataset {
    pub(crate) input: Inputs,
    pub(crate) target: Array,
    /// The output that `target` is for, and the targets of any others.
    output: String,
    others: Arrays,
    pub(crate) loss: Loss,
    /// Whether all of it is one example, such as a graph with its edges.
    pub(crate) is_indivisible: bool,
    /// What was known before, and what the files add.
    pub(crate) schema: Schema,
}

impl Dataset {
    /// Examples that are in memory already, and have no names.
    pub fn new(input: impl Into<Inputs>, target: Array, loss: Loss) -> Self {
        let schema = Schema { loss: Some(loss.to_string()), ..Schema::default() };
        Self {
            input: input.into(),
            target,
            output: String::new(),
            others: Arrays::new(),
            loss,
            is_indivisible: false,
            schema,
        }
    }

    /// Reads the targets as `loss` needs them, and the inputs. With a `model`, columns and classes are matched
    /// by the names that it remembers, and images get its size.
    pub fn read(files: &Files, loss: Loss, model: Option<&Model>, notices: &Notices) -> base::Result<Self> {
        let known = model.map_or(Ok(Schema::default()), Schema::of);
        known.and_then(|known| Self::read_by(files, loss, &known, "--target", notices)).map_err(typed)
    }

    /// The number of examples.
    pub fn rows(&self) -> usize {
        self.input.rows()
    }

    /// The loss that the targets are for.
    pub fn loss(&self) -> Loss {
        self.loss
    }

    /// The names of the inputs, where those are a table's columns.
    pub fn columns(&self) -> Option<&[String]> {
        self.schema.columns.as_deref()
    }

    /// The name for each class number, where the classes have names.
    pub fn classes(&self) -> Option<&[String]> {
        self.schema.classes.as_deref()
    }

    /// The inputs and the targets: all, or at most `most` rows. Those are spread evenly, since files are
    /// often sorted by class.
    pub fn arrays(&self, most: Option<usize>) -> base::Result<(Arrays, Arrays)> {
        let (rows, targets) = (self.rows(), self.target.rows());
        let Some(count) = most.filter(|&most| most < rows) else {
            return Ok((self.input.all().map_err(typed)?, self.targets()));
        };
        if self.is_indivisible {
            return Err(Error::Data(format!(
                "--batch cannot take some of the {rows} rows, since another input refers to them all"
            )));
        }
        if rows != targets {
            return Err(Error::Data(format!(
                "--batch needs a target for each of the {rows} rows, but there are {targets}"
            )));
        }
        let chosen: Vec<usize> = (0..count).map(|number| number * rows / count).collect();
        Ok((self.input.select(&chosen).map_err(typed)?, self.targets().select_rows(&chosen, |_| true)?))
    }

    pub(crate) fn targets(&self) -> Arrays {
        self.others.clone().with(&self.output, self.target.clone())
    }

    /// Learns from a model that the inputs fit how they can be cut.
    pub(crate) fn follow(&mut self, model: &Model) {
        self.input.follow(model);
        self.is_indivisible = model.is_indivisible();
    }

    /// Reads test data by the names of columns and classes that this data was found to have.
    pub(crate) fn read_test(&self, files: &Files, notices: &Notices) -> Result<Self> {
        let test = Self::read_by(files, self.loss, &self.schema, "--test-target", notices)?;
        ensure!(
            test.schema.classes == self.schema.classes,
            "{} names its classes, but the training targets only number them",
            files.target.as_ref().unwrap_or(&files.input).display()
        );
        Ok(test)
    }

    /// Reads by the names that are `known`. Messages call the targets' file `flag`.
    pub(crate) fn read_by(
        files: &Files,
        loss: Loss,
        known: &Schema,
        flag: &str,
        notices: &Notices,
    ) -> Result<Self> {
        let (path, mut input) = (&files.input, Opened::new(files, known, notices)?);
        let mut given = read_targets(files, loss, known, notices)?.into_iter();
        let (output, first) = given.next().unzip();
        let others = given.map(|(name, data)| Ok((name, data.into_array()?))).collect::<Result<_>>()?;
        let output = output.unwrap_or_default();
        ensure!(
            known.outputs.len() < 2 || !output.is_empty(),
            Error::Usage(format!(
                "the model has the outputs {}; choose one with --output",
                listed(&known.outputs)
            ))
        );
        let targets = match (first, input.main(), &files.target_column) {
            (Some(Data::Table(mut table)), InputSource::Images(folder), _) => {
                let rows = folder.rows_in(&mut table)?;
                let all = Targets::of_table(table, loss, known, notices)?;
                let values = rows.map_or(Ok(all.values.clone()), |rows| all.values.select_rows(&rows))?;
                Some(Targets { values, ..all })
            }
            (Some(Data::Table(table)), ..) => Some(Targets::of_table(table, loss, known, notices)?),
            (Some(Data::Array(values)), input, _) => {
                if let InputSource::Images(folder) = input {
                    folder.tell_order();
                }
                Some(Targets { values, names: known.targets.clone(), classes: None })
            }
            (None, InputSource::File(Data::Table(table)), Some(name)) => {
                Some(Targets::of_column(&table.take_column(name)?, loss, known, notices)?)
            }
            (None, InputSource::File(Data::Table(_)), None) => {
                bail!(Error::Usage(format!("{flag} or --target-column is needed")))
            }
            (None, _, Some(_)) => {
                bail!(
                    "{} is no table, and so has no named columns; give its targets with {flag}",
                    path.display()
                )
            }
            (None, _, None) => None,
        };
        let text_column = match input.main() {
            InputSource::File(Data::Table(table)) if known.columns.is_none() => {
                table.first_text_column().map(str::to_owned)
            }
            _ => None,
        };
        let (input, columns) = input.inputs(files, known, notices).map_err(|error| match text_column {
            Some(name) => {
                anyhow!("{error:#}; to leave out a column of text, give --ignore-column {name:?}")
            }
            None => error,
        })?;
        let targets = match (targets, input.images()) {
            (Some(targets), _) => targets,
            (None, Some(images)) if classifies(loss) => {
                let (values, classes) = images.labels(known, notices)?;
                classes
                    .iter()
                    .filter(|_| known.classes.is_none())
                    .try_for_each(|new| announce(new, loss, notices))?;
                Targets { values, names: None, classes }
            }
            (None, _) => bail!(Error::Usage(format!("--loss {loss} on {} needs {flag}", path.display()))),
        };
        let mut schema =
            Schema { loss: Some(loss.to_string()), columns, targets: targets.names, ..known.clone() };
        schema.classes = targets.classes.or(schema.classes.filter(|_| classifies(loss)));
        if let Some(images) = input.images() {
            (schema.images, schema.input_shape) =
                (Some(images.preparation.clone()), Some(images.row_shape().to_vec()));
        }
        Ok(Self { input, target: targets.values, output, others, loss, is_indivisible: false, schema })
    }

    /// Refuses class names that are not as many as the model's classes: a missing one would shift
    /// the numbers of those after it.
    pub(crate) fn require_classes_of(&self, model: &Model) -> Result<()> {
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

/// The files of targets, each under the name of its output, or under the empty one.
fn read_targets(files: &Files, loss: Loss, known: &Schema, notices: &Notices) -> Result<Vec<(String, Data)>> {
    let mut all: Vec<(String, Data)> = Vec::new();
    for (name, path) in files.targets().map(|path| split_port(path)) {
        // Beside the labels, a file may well hold another model's answers under the output's name.
        let by_name = name.is_none() && (loss == Loss::OutputGradient || known.outputs.len() > 1);
        for (own, data) in read(path, if by_name { &known.outputs } else { &[] }, notices)? {
            let name = name.map_or(own, str::to_owned);
            ensure!(
                all.iter().all(|(other, _)| *other != name),
                "{} is for an output that has a file already",
                path.display()
            );
            all.push((name, data));
        }
    }
    Ok(all)
}
