//! Reads a model's outputs as answers: classes with their probabilities, or named numbers.

use std::path::PathBuf;

use nilgrad::{Array, Loss};

use crate::data::Cell;
use crate::schema::Schema;

/// What a row of the output stands for.
enum Reading {
    /// A logit for each class.
    Classes,
    /// One logit, for the second of two classes.
    TwoClasses,
    /// A logit for each of several labels that hold independently.
    Labels,
    Numbers,
}

pub struct Answers<'a> {
    outputs: &'a Array,
    schema: &'a Schema,
    /// Where the inputs were images: each row's file.
    files: &'a [PathBuf],
    reading: Reading,
    /// The numbers in a row of the output.
    width: usize,
}

impl<'a> Answers<'a> {
    pub fn new(outputs: &'a Array, schema: &'a Schema, files: &'a [PathBuf]) -> Self {
        let width = outputs.values().len() / outputs.rows();
        let reading = match schema.loss() {
            Some(Loss::CrossEntropy) if outputs.shape().get(1) == Some(&width) => Reading::Classes,
            Some(Loss::Bce) if width == 1 => Reading::TwoClasses,
            Some(Loss::Bce) => Reading::Labels,
            _ => Reading::Numbers,
        };
        Self { outputs, schema, files, reading, width }
    }

    /// Each row of the output, flattened.
    pub fn outputs(&self) -> impl Iterator<Item = &'a [f32]> {
        self.outputs.values().chunks(self.width)
    }

    /// For a classifier, the class that a row of the output picks: its name, or else its number.
    pub fn class(&self, row: &[f32]) -> Option<Cell> {
        let number = match self.reading {
            Reading::Classes => {
                (1..row.len()).fold(0, |best, at| if row[at] > row[best] { at } else { best })
            }
            Reading::TwoClasses => usize::from(row[0] > 0.0),
            Reading::Labels | Reading::Numbers => return None,
        };
        Some(
            self.schema
                .classes
                .as_ref()
                .map_or(Cell::Count(number), |names| Cell::Text(names[number].clone())),
        )
    }

    /// The names of the columns of [`rows`](Self::rows).
    pub fn header(&self) -> Vec<String> {
        self.files.first().map(|_| "file".to_owned()).into_iter().chain(self.answer_names()).collect()
    }

    fn answer_names(&self) -> Vec<String> {
        let Schema { targets, classes, .. } = self.schema;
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
        match self.reading {
            Reading::Numbers => outputs(),
            Reading::Labels => outputs().into_iter().map(probability).collect(),
            Reading::Classes | Reading::TwoClasses => {
                let numbers = || (0..self.width.max(2)).map(|class| class.to_string()).collect();
                let mut header = targets(1).unwrap_or_else(|| vec!["class".to_owned()]);
                header.extend(classes.clone().unwrap_or_else(numbers).into_iter().map(probability));
                header
            }
        }
    }

    /// For each row, its file if it has one, and then its class and the probabilities, or else its numbers.
    pub fn rows(&self) -> impl Iterator<Item = Vec<Cell>> {
        self.outputs().enumerate().map(|(at, row)| {
            let sigmoid = |logit: f32| softmax(&[0.0, logit])[1];
            let numbers = match self.reading {
                Reading::Classes => softmax(row),
                Reading::TwoClasses => softmax(&[0.0, row[0]]),
                Reading::Labels => row.iter().copied().map(sigmoid).collect(),
                Reading::Numbers => row.to_vec(),
            };
            let file = self.files.get(at).map(|file| Cell::Text(file.display().to_string()));
            file.into_iter().chain(self.class(row)).chain(numbers.into_iter().map(Cell::Single)).collect()
        })
    }
}

fn softmax(logits: &[f32]) -> Vec<f32> {
    let peak = logits.iter().copied().fold(f32::MIN, f32::max);
    let weights = Vec::from_iter(logits.iter().map(|&logit| (f64::from(logit) - f64::from(peak)).exp()));
    let sum: f64 = weights.iter().sum();
    weights.iter().map(|weight| (weight / sum) as f32).collect()
}
