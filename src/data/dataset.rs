//! Inputs with their targets.

use anyhow::{Result, ensure};

use super::files::Files;
use super::images::splits::Subset;
use super::inputs::Inputs;
use super::messages::{Notices, typed};
use super::reader::DataReader;
use super::schema::{Schema, class_count};
use super::split::{HeldOut, classes_of};
use crate::base::{self, Array, Arrays, Error, text};
use crate::model::Model;
use crate::system::loss::Loss;

/// Inputs, and the targets that a loss compares the outputs with.
#[derive(Clone, Debug)]
pub struct Dataset {
    pub(crate) input: Inputs,
    pub(crate) target: Array,
    /// The output that `target` is for, and the targets of any others.
    pub(super) output: String,
    pub(super) others: Arrays,
    /// A name for each input that a table's columns have become.
    pub(super) input_names: Option<Vec<String>>,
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
            input_names: None,
            loss,
            is_indivisible: false,
            schema,
        }
    }

    /// Reads the targets as `loss` needs them, and the inputs. With a `model`, columns and classes are matched
    /// by the names that it remembers, and images get its size.
    pub fn read(files: &Files, loss: Loss, model: Option<&Model>, notices: &Notices) -> base::Result<Self> {
        let read = || {
            let known = model.map_or(Ok(Schema::default()), Schema::of)?;
            let training = files.part(Subset::Training, notices)?;
            DataReader::new(training.as_ref().unwrap_or(files), loss, notices).read(&known)
        };
        read().map_err(typed)
    }

    /// The number of examples.
    pub fn rows(&self) -> usize {
        self.input.rows()
    }

    /// The loss that the targets are for.
    pub fn loss(&self) -> Loss {
        self.loss
    }

    /// The names of the inputs, where those come from a table's columns. A category is called `column=name`.
    pub fn columns(&self) -> Option<&[String]> {
        self.input_names.as_deref()
    }

    /// The name for each class number, where the classes have names.
    pub fn classes(&self) -> Option<&[String]> {
        self.schema.classes.as_deref()
    }

    /// The inputs and the targets: all, or at most `most` rows. Those are spread evenly, since files are
    /// often sorted by class.
    pub fn arrays(&self, most: Option<usize>) -> base::Result<(Arrays, Arrays)> {
        let rows = self.rows();
        let targets = self.target.rows();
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
        let test = DataReader { flag: "--test-target", ..DataReader::new(files, self.loss, notices) }
            .read(&self.schema)?;
        ensure!(
            test.schema.classes == self.schema.classes,
            "{} names its classes, but the training targets only number them",
            files.target.as_ref().unwrap_or(&files.input).display()
        );
        Ok(test)
    }

    /// `name` says what the data is for.
    pub(crate) fn require_a_target_each(&self, name: &str) -> Result<()> {
        let inputs = self.rows();
        let targets = self.target.rows();
        ensure!(inputs == targets, "the {name} data has {inputs} inputs, but {targets} targets");
        Ok(())
    }

    /// The rows to train on, and those that are held out.
    pub(crate) fn split(&self, held_out: HeldOut) -> Result<[Self; 2]> {
        ensure!(!self.is_indivisible, "no rows can be held out, since an input ties them all together");
        self.require_a_target_each("training")?;
        let part = |rows: Vec<usize>| -> Result<Self> {
            let input = self.input.subset(&rows)?;
            let target = self.target.select_rows(&rows)?;
            Ok(Self { input, target, others: self.others.select_rows(&rows, |_| true)?, ..self.clone() })
        };
        let [training, rest] = held_out.rows(&self.target, self.loss)?;
        Ok([part(training)?, part(rest)?])
    }

    /// For each class, the weight by which all classes count alike: the labels, over the classes times its own labels.
    /// A class with no label gets 1.
    pub fn balanced_weights(&self, model: &Model) -> base::Result<Vec<f64>> {
        let labels = classes_of(&self.target, self.loss);
        let labels = labels
            .ok_or_else(|| Error::Options("balanced weights need one class for each row".to_owned()))?;
        let mut counts = vec![0.0; class_count(model)];
        for label in labels {
            usize::try_from(label)
                .ok()
                .and_then(|label| counts.get_mut(label))
                .into_iter()
                .for_each(|count| *count += 1.0);
        }
        let even = counts.iter().sum::<f64>() / counts.iter().filter(|&&count| count > 0.0).count() as f64;
        Ok(counts.iter().map(|&count| if count > 0.0 { even / count } else { 1.0 }).collect())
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
