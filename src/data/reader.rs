//! Reads a data set's files, and pairs the inputs with their targets.

use anyhow::{Result, bail, ensure};

use super::bytes::split_port;
use super::dataset::Dataset;
use super::files::Files;
use super::inputs::{InputSource, Opened};
use super::messages::{Notices, listed};
use super::read::{Data, read};
use super::rules::Rules;
use super::schema::Schema;
use super::split::HeldOut;
use super::tables::features::Freedom;
use super::tables::join;
use super::tables::records::TableFormat;
use super::tables::table::Table;
use super::targets::{TargetReader, Targets, announce, classifies};
use crate::base::Error;
use crate::system::loss::Loss;

#[derive(Clone, Copy)]
pub(crate) struct DataReader<'a> {
    pub files: &'a Files,
    pub loss: Loss,
    pub notices: &'a Notices,
    /// What messages call the targets' file.
    pub flag: &'a str,
    pub freedom: Freedom,
    /// See [`TargetReader`].
    pub sizes_model: bool,
    pub trains: bool,
    /// The rows that nothing is to be learnt from.
    pub held_out: Option<HeldOut>,
}

impl<'a> DataReader<'a> {
    /// One that learns nothing from the data.
    pub(crate) fn new(files: &'a Files, loss: Loss, notices: &'a Notices) -> Self {
        let freedom = Freedom::None;
        Self {
            files,
            loss,
            notices,
            flag: "--target",
            freedom,
            sizes_model: false,
            trains: false,
            held_out: None,
        }
    }

    /// Reads by the names of columns and classes that are `known`.
    pub(crate) fn read(&self, known: &Schema) -> Result<Dataset> {
        let &Self { files, loss, notices, flag, .. } = self;
        let known = &Schema { rules: self.rules_for(known), ..known.clone() };
        let mut input = Opened::new(files, known, notices)?;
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
        let targets = self.targets(first, &mut input, known)?;
        let split = targets
            .as_ref()
            .zip(self.held_out)
            .map(|(targets, held)| held.rows(&targets.values, loss))
            .transpose()?;
        let mut schema = Schema { loss: Some(loss.to_string()), ..known.clone() };
        let training = split.as_ref().map(|[training, _]| &training[..]);
        let freedom = if files.rules == Rules::One { Freedom::None } else { self.freedom };
        let input = input.inputs(files, &mut schema, (freedom, training), notices)?;
        let targets = match (targets, input.images()) {
            (Some(targets), _) => targets,
            (None, Some(images)) if classifies(loss) => {
                let (values, classes) = images.labels(files, known, notices)?;
                classes
                    .iter()
                    .filter(|_| known.classes.is_none())
                    .try_for_each(|new| announce(new, loss, notices))?;
                Targets { classes, ..Targets::plain(values, None) }
            }
            (None, _) => {
                bail!(Error::Usage(format!("--loss {loss} on {} needs {flag}", files.input.display())))
            }
        };
        schema.targets = targets.names;
        schema.classes = targets.classes.or(schema.classes.filter(|_| classifies(loss)));
        schema.numbered = schema.classes.is_some() && (schema.numbered || targets.numbered);
        if let Some(images) = input.images() {
            schema.images = Some(images.preparation.clone());
            schema.input_shape = Some(images.row_shape().to_vec());
        }
        let input_names = schema.input_names();
        Ok(Dataset {
            input,
            target: targets.values,
            output,
            others,
            input_names,
            loss,
            is_indivisible: false,
            schema,
        })
    }

    /// A model keeps its rules, unless it is to be trained on tables or images for the first time, or on images anew.
    fn rules_for(&self, known: &Schema) -> Rules {
        let starts_afresh =
            self.trains && known.columns.is_none() && (known.images.is_none() || self.sizes_model);
        if starts_afresh { self.files.rules } else { known.rules.min(self.files.rules) }
    }

    /// The targets, from their file or from a column of the input. Inputs that have none are left out.
    fn targets(&self, given: Option<Data>, input: &mut Opened, known: &Schema) -> Result<Option<Targets>> {
        let &Self { files, loss, notices, flag, sizes_model, trains, .. } = self;
        let reader = TargetReader { files, loss, known, notices, sizes_model, trains };
        let (mut table, mut order) = match (given, input.main(), &files.target_column) {
            (Some(Data::Table(mut table)), main, name) => {
                let wanted = Vec::from_iter(name.iter().chain(known.targets.iter().flatten()).cloned());
                let order = match main {
                    InputSource::Images(folder) => folder.rows_in(&mut table)?,
                    InputSource::File(Data::Table(inputs)) if !files.rules.are_earlier() => {
                        join::align(inputs, &mut table, &wanted)?;
                        None
                    }
                    InputSource::File(_) => None,
                };
                if name.is_none() && !files.rules.are_earlier() {
                    join::drop_ids(&mut table, &wanted);
                }
                let name =
                    name.clone().map_or_else(|| label_column(&table, loss, known), |name| Ok(Some(name)))?;
                (if let Some(name) = name { table.split_off(&name)? } else { table }, order)
            }
            (Some(Data::Array(_)), _, Some(_)) => {
                bail!(Error::Usage(format!("--target-column needs a table, and {flag} is an array")))
            }
            (Some(Data::Array(values)), main, None) => {
                if let InputSource::Images(folder) = main {
                    folder.require_clear_order()?;
                }
                return reader.array(values).map(Some);
            }
            (None, InputSource::File(Data::Table(table)), Some(name)) => (table.split_off(name)?, None),
            (None, InputSource::File(Data::Table(_)), None) => {
                bail!(Error::Usage(format!("{flag} or --target-column is needed")))
            }
            (None, _, Some(_)) => bail!(
                "{} is no table, and so has no named columns; give its targets with {flag}",
                files.input.display()
            ),
            (None, _, None) => return Ok(None),
        };
        let count = table.rows();
        match (reader.drop_unlabelled(&mut table)?, &mut order) {
            (None, _) => {}
            (Some(rows), None) => input.keep_rows(&rows, count)?,
            (Some(rows), Some(order)) => {
                let places = order
                    .iter()
                    .enumerate()
                    .filter_map(|(at, row)| Some((at, rows.binary_search(row).ok()?)));
                let (images, places): (Vec<usize>, Vec<usize>) = places.unzip();
                input.keep_rows(&images, order.len())?;
                *order = places;
            }
        }
        let all = reader.table(&table)?;
        let values = order.map_or(Ok(all.values.clone()), |rows| all.values.select_rows(&rows))?;
        Ok(Some(Targets { values, ..all }))
    }
}

/// The column with the labels, in a table of targets that has others beside it. `None` if all are targets.
fn label_column(table: &Table, loss: Loss, known: &Schema) -> Result<Option<String>> {
    const USUAL: [&str; 6] = ["label", "labels", "class", "category", "target", "y"];
    let names = table.names();
    if let Some([name]) = known
        .targets
        .as_deref()
        .filter(|targets| names.len() > 1 && targets.iter().all(|name| names.contains(name)))
    {
        return Ok(Some(name.clone()));
    }
    let has_text = table.columns().iter().any(|column| !column.is_numeric() && !column.is_truth());
    let mut usual = names.iter().filter(|name| USUAL.contains(&&*name.to_lowercase()));
    match (usual.next(), usual.next()) {
        _ if names.len() < 2 => Ok(None),
        (Some(name), None) if has_text || loss == Loss::CrossEntropy && name.len() > 1 => {
            table
                .source()
                .notice(format_args!("the targets are the column {name:?}; --target-column chooses another"));
            Ok(Some(name.clone()))
        }
        _ if has_text => bail!(
            "{}: the targets could be any of {}; choose one with --target-column",
            table.source(),
            listed(names)
        ),
        _ => Ok(None),
    }
}

/// The files of targets, each under the name of its output, or under the empty one.
fn read_targets(files: &Files, loss: Loss, known: &Schema, notices: &Notices) -> Result<Vec<(String, Data)>> {
    let format = TableFormat::new(files, known.rules)?;
    let mut all: Vec<(String, Data)> = Vec::new();
    for (name, path) in files.targets().map(|path| split_port(path)) {
        // Beside the labels, a file may well hold another model's answers under the output's name.
        let by_name = name.is_none() && (loss == Loss::OutputGradient || known.outputs.len() > 1);
        for (name_in_file, data) in read(path, if by_name { &known.outputs } else { &[] }, format, notices)? {
            let name = name.map_or(name_in_file, str::to_owned);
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
