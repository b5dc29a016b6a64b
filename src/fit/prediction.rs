//! Runs a model on its inputs, and reads the outputs as answers: classes with their probabilities, or named numbers.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::backend::device::Device;
use crate::base::arrays::titled;
use crate::base::numbers::argmax;
use crate::base::{self, Array, Arrays, Error};
use crate::data::inputs::Inputs;
use crate::data::messages::typed;
use crate::data::schema::Schema;
use crate::data::write::{Cell, csv_text};
use crate::engine::options::Options;
use crate::engine::predictor::Predictor;
use crate::graph::probabilities::Squashing;
use crate::model::Model;
use crate::system::loss::Loss;

/// The most rows, and the most images, to run at once.
const BATCH: usize = 256;
const IMAGE_BATCH: usize = 16;

/// What a row of the output stands for.
#[derive(Clone, Copy, Debug)]
enum OutputMeaning {
    /// A logit or a probability for each class.
    Classes,
    /// One, for the second of two classes.
    TwoClasses,
    /// One for each of several labels that hold independently.
    Labels,
    Numbers,
}

/// A model's answer for each row of some inputs, read by the loss and the names that the model remembers.
#[derive(Clone, Debug)]
pub struct Prediction {
    all: Arrays,
    /// The first of those, which the table shows.
    outputs: Array,
    schema: Schema,
    files: Vec<PathBuf>,
    meaning: OutputMeaning,
    /// Whether the model has turned its logits into probabilities itself.
    has_probabilities: bool,
    /// The numbers in a row of the output.
    width: usize,
}

impl Prediction {
    /// Runs the model on all the inputs, a batch at a time, and fails if an output is not finite. The options
    /// shape the kernels and limit the memory; their loss and batch play no part.
    pub fn new(device: &Device, model: &Model, inputs: &Inputs, options: &Options) -> base::Result<Self> {
        let schema = Schema::of(model).map_err(typed)?;
        let mut model = model.clone();
        let all =
            inputs.fit(&mut model).and_then(|()| predict(device, &model, inputs, options)).map_err(typed)?;
        for (name, array) in all.iter() {
            if let Some(at) = array.values().iter().position(|value| !value.is_finite()) {
                let what = titled("the output", name, all.iter().count());
                let row = at * array.rows() / array.values().len() + 1;
                return Err(Error::Data(format!(
                    "{what} for row {row} of the data (from 1, without a header) is not finite"
                )));
            }
        }
        let (_, outputs) = all.iter().next().expect("a model has an output");
        let (outputs, width) = (outputs.clone(), outputs.values().len() / outputs.rows());
        let images = inputs.images().filter(|_| outputs.rows() == inputs.rows());
        let files = images.map(|images| images.files().to_vec()).unwrap_or_default();
        let meaning = match schema.loss() {
            Some(Loss::CrossEntropy) if outputs.shape().get(1) == Some(&width) => OutputMeaning::Classes,
            Some(Loss::Bce) if width == 1 => OutputMeaning::TwoClasses,
            Some(Loss::Bce) => OutputMeaning::Labels,
            _ => OutputMeaning::Numbers,
        };
        let graph = model.any_graph()?;
        let squashing = if matches!(meaning, OutputMeaning::Classes) {
            Squashing::Softmax(width)
        } else {
            Squashing::Sigmoid
        };
        let has_probabilities = graph.holds_probabilities(graph.output())
            && graph.clone().logits_of(graph.output(), squashing).is_some();
        Ok(Self { all, outputs, schema, files, meaning, has_probabilities, width })
    }

    /// Each of the model's outputs, under its name.
    pub fn named_outputs(&self) -> &Arrays {
        &self.all
    }

    /// The first output as it is, so most classifiers' logits. The table and the labels are read from it.
    pub fn outputs(&self) -> &Array {
        &self.outputs
    }

    /// Each row's file where the inputs were images, and otherwise none.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// The name for each class number, where the model remembers them.
    pub fn classes(&self) -> Option<&[String]> {
        self.schema.classes.as_deref()
    }

    /// For a classifier, the class that each row gets: its name, or else its number.
    pub fn labels(&self) -> Option<Vec<Cell>> {
        self.outputs.values().chunks(self.width).map(|row| self.class(row)).collect()
    }

    fn class(&self, row: &[f32]) -> Option<Cell> {
        let number = match self.meaning {
            OutputMeaning::Classes => argmax(row.iter().copied()),
            OutputMeaning::TwoClasses => usize::from(row[0] > if self.has_probabilities { 0.5 } else { 0.0 }),
            OutputMeaning::Labels | OutputMeaning::Numbers => return None,
        };
        let Some(name) = self.classes().map(|names| &names[number]) else { return Some(Cell::Count(number)) };
        Some(
            name.parse()
                .ok()
                .filter(|_| self.schema.numbered)
                .map_or(Cell::Text(name.clone()), Cell::Integer),
        )
    }

    /// The [`header`](Self::header) and the [`rows`](Self::rows) as CSV.
    pub fn to_csv(&self) -> base::Result<String> {
        csv_text(&self.header(), self.rows()).map_err(typed)
    }

    /// The names of the columns of [`rows`](Self::rows).
    pub fn header(&self) -> Vec<String> {
        self.files.first().map(|_| "file".to_owned()).into_iter().chain(self.answer_names()).collect()
    }

    fn answer_names(&self) -> Vec<String> {
        let Schema { targets, classes, .. } = &self.schema;
        // A table without a header numbers its columns, and a header of numbers would read as data.
        let targets = |count: usize| {
            let is_name = |name: &String| name.parse::<f64>().is_err();
            targets.clone().filter(|names| names.len() == count && names.iter().all(is_name))
        };
        let outputs = || {
            targets(self.width).unwrap_or_else(|| match self.width {
                1 => vec!["output".to_owned()],
                width => (0..width).map(|at| format!("output_{at}")).collect(),
            })
        };
        let probability = |name: String| format!("p({name})");
        match self.meaning {
            OutputMeaning::Numbers => outputs(),
            OutputMeaning::Labels => outputs().into_iter().map(probability).collect(),
            OutputMeaning::Classes | OutputMeaning::TwoClasses => {
                let numbers = || (0..self.width.max(2)).map(|class| class.to_string()).collect();
                let mut header = targets(1).unwrap_or_else(|| vec!["class".to_owned()]);
                header.extend(classes.clone().unwrap_or_else(numbers).into_iter().map(probability));
                header
            }
        }
    }

    /// For each row, its file if it has one, and then its class and the probabilities, or else its numbers.
    pub fn rows(&self) -> impl Iterator<Item = Vec<Cell>> {
        self.outputs.values().chunks(self.width).enumerate().map(|(at, row)| {
            let sigmoid = |logit: f32| softmax(&[0.0, logit])[1];
            let numbers = match self.meaning {
                OutputMeaning::TwoClasses if self.has_probabilities => vec![1.0 - row[0], row[0]],
                _ if self.has_probabilities => row.to_vec(),
                OutputMeaning::Classes => softmax(row),
                OutputMeaning::TwoClasses => softmax(&[0.0, row[0]]),
                OutputMeaning::Labels => row.iter().copied().map(sigmoid).collect(),
                OutputMeaning::Numbers => row.to_vec(),
            };
            let file = self.files.get(at).map(|file| Cell::Text(file.display().to_string()));
            file.into_iter().chain(self.class(row)).chain(numbers.into_iter().map(Cell::Single)).collect()
        })
    }
}

fn predict(device: &Device, model: &Model, input: &Inputs, options: &Options) -> Result<Arrays> {
    // For an empty input, the predictor's message about its shape is the clearer one.
    let rows = input.rows().max(1);
    let mixes_rows = model.mixes_rows();
    let on_disk = input.images().is_some();
    let most = if on_disk { IMAGE_BATCH } else { BATCH };
    let batch = model.fixed_batch().unwrap_or(if mixes_rows { rows } else { rows.min(most) });
    let mut predictor = Predictor::with_options(device, model, &Options { batch, ..options.clone() })?;
    if rows <= batch || !mixes_rows && !on_disk || model.is_indivisible() {
        return Ok(predictor.predict_named(&input.all()?)?);
    }
    ensure!(
        !mixes_rows || rows.is_multiple_of(batch),
        "the model takes exactly {batch} rows at a time, but the data has {rows}"
    );
    let part = |rows| Ok(predictor.predict_named(&input.select_by(rows, |name| model.has_rows(name))?)?);
    let parts = Vec::from_iter(0..rows).chunks(batch).map(part).collect::<Result<Vec<_>>>()?;
    let joined = |(name, first): (&str, &Array)| {
        let parts = || parts.iter().filter_map(|part| part.get(name));
        let shape = [&[parts().map(Array::rows).sum()], first.shape().get(1..).unwrap_or_default()].concat();
        Ok((name.to_owned(), Array::new(shape, Vec::from_iter(parts().flat_map(Array::values).copied()))?))
    };
    parts[0].iter().map(joined).collect()
}

fn softmax(logits: &[f32]) -> Vec<f32> {
    let peak = logits.iter().copied().fold(f32::MIN, f32::max);
    let weights = Vec::from_iter(logits.iter().map(|&logit| (f64::from(logit) - f64::from(peak)).exp()));
    let sum: f64 = weights.iter().sum();
    weights.iter().map(|weight| (weight / sum) as f32).collect()
}
