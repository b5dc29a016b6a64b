//! A run's history as CSV, which grows by a row each epoch.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

use super::record::Epoch;
use crate::base::Error;
use crate::base::file::{open_stream, write_atomically};
use crate::data::write::{Cell, csv_text};

const HEADER: [&str; 9] = [
    "epoch",
    "steps",
    "skipped_steps",
    "learning_rate",
    "loss",
    "test_loss",
    "test_accuracy",
    "validation_loss",
    "validation_accuracy",
];

#[derive(Debug)]
pub(super) struct Log {
    path: PathBuf,
    columns: usize,
    /// Once it is open: the file, and the epochs that it has.
    open: Option<(File, usize)>,
}

impl Log {
    pub(super) fn new(path: PathBuf, has_validation: bool) -> Self {
        Self { path, columns: if has_validation { 9 } else { 7 }, open: None }
    }

    /// Adds the epochs that it lacks. An ordinary file starts afresh, so that it has each epoch once however the run
    /// was broken. A stream keeps what it has, which for a run that `resumes` is the history so far.
    pub(super) fn update(&mut self, history: &[Epoch], resumes: bool) -> Result<()> {
        let failed = || Error::io(&self.path);
        let (mut file, done) = match self.open.take() {
            Some((file, done)) => (file, Some(done)),
            None => match open_stream(&self.path).map_err(failed())? {
                Some(stream)
                    if resumes
                        && stream
                            .metadata()
                            .is_ok_and(|metadata| metadata.is_file() && metadata.len() > 0) =>
                {
                    (stream, Some(history.len()))
                }
                Some(stream) => (stream, None),
                None => {
                    write_atomically(&self.path, self.text(history)?.as_bytes())?;
                    (File::options().append(true).open(&self.path).map_err(failed())?, Some(history.len()))
                }
            },
        };
        let text = self.text(&history[done.unwrap_or(0)..])?;
        let new = String::from_iter(text.split_inclusive('\n').skip(done.is_some().into()));
        // A reader such as `head` closes the pipe once it has enough, which is no reason to stop training.
        let written = file.write_all(new.as_bytes());
        written.or_else(|error| {
            if error.kind() == std::io::ErrorKind::BrokenPipe { Ok(()) } else { Err(failed()(error)) }
        })?;
        self.open = Some((file, history.len()));
        Ok(())
    }

    fn text(&self, epochs: &[Epoch]) -> Result<String> {
        let optional = |value: Option<f64>| value.map_or(Cell::Text(String::new()), Cell::Double);
        let row = |epoch: &Epoch| {
            let counts = [epoch.epoch, epoch.steps as usize, epoch.skipped_steps as usize].map(Cell::Count);
            let scores = [
                Some(epoch.loss),
                epoch.test_loss,
                epoch.test_accuracy,
                epoch.validation_loss,
                epoch.validation_accuracy,
            ];
            counts
                .into_iter()
                .chain([Cell::Single(epoch.learning_rate as f32)])
                .chain(scores.map(optional))
                .take(self.columns)
        };
        csv_text(&HEADER[..self.columns], epochs.iter().map(row))
    }
}
