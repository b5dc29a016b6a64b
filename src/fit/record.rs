//! What a run has done so far, and with which settings. A checkpoint carries it as its notes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::str::FromStr;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::base::Array;
use crate::data::rules::Rules;
use crate::data::versioned;
use crate::engine::train::checkpoint::notes_of;

/// Opens a value that only says whether two things are the same.
const FINGERPRINT: &str = "crc32:";

/// All that decides a run's result, each under the name that messages give it.
pub(crate) type Settings = BTreeMap<String, String>;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RunRecord {
    pub settings: Settings,
    /// The finished epochs.
    pub history: Vec<Epoch>,
    /// The epoch under way.
    pub current: Tally,
    /// Those that the run began with.
    #[serde(skip)]
    pub rules: Rules,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub steps: usize,
    /// The sum of the losses of so many rows, or for text of so many tokens.
    pub loss: f64,
    pub rows: u64,
}

impl Tally {
    pub(crate) fn mean_loss(&self) -> f64 {
        self.loss / self.rows as f64
    }
}

/// One finished epoch. The counts of steps are from the start of the run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Epoch {
    /// Its number, from 1.
    pub epoch: usize,
    /// The steps taken.
    pub steps: u64,
    /// Those that changed nothing, since their gradient was not finite.
    pub skipped_steps: u64,
    /// The rate at its end.
    pub learning_rate: f64,
    /// The mean over its rows or its trained tokens, as they were trained on.
    pub loss: f64,
    /// `None` without test data, and where it is not finite.
    pub test_loss: Option<f64>,
    /// A classifier's share of right answers on the test data, from 0 to 1.
    pub test_accuracy: Option<f64>,
    /// The same two for the rows that are held out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub validation_loss: Option<f64>,
    /// See [`validation_loss`](Self::validation_loss).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub validation_accuracy: Option<f64>,
}

impl RunRecord {
    pub(crate) fn from_notes(notes: &str) -> Result<Self> {
        let (record, rules) = versioned::read(notes)?;
        Ok(Self { rules, ..record })
    }

    /// That of the checkpoint at `path`, if there is one that can be read.
    pub(crate) fn in_checkpoint(path: &Path) -> Option<Self> {
        Self::from_notes(&notes_of(path)?).ok()
    }

    pub(crate) fn to_notes(&self) -> Result<String> {
        versioned::write(self, self.rules)
    }

    /// The value that the run began with for a setting, if it was given.
    pub(crate) fn setting<T: FromStr>(&self, name: &str) -> Option<T> {
        self.settings.get(name)?.parse().ok()
    }

    /// The first epoch with the least validation loss.
    pub(crate) fn best(&self) -> Option<&Epoch> {
        let losses = self.history.iter().filter_map(|epoch| Some((epoch, epoch.validation_loss?)));
        losses.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(epoch, _)| epoch)
    }

    /// The name of each setting that is not as in `now`, and a phrase that says how.
    pub(crate) fn differences<'a>(&'a self, now: &'a Settings) -> Vec<(&'a str, String)> {
        let phrase = |(name, values): (&'a str, Option<[&str; 2]>)| match values {
            Some([then, now]) => (name, format!("{name} was {then}, and is now {now}")),
            None => (name, format!("{name} changed")),
        };
        differences(&self.settings, now).into_iter().map(phrase).collect()
    }
}

/// The name of each setting that differs, with its two values unless those are fingerprints.
pub(crate) fn differences<'a>(
    first: &'a Settings,
    second: &'a Settings,
) -> Vec<(&'a str, Option<[&'a str; 2]>)> {
    let names: BTreeSet<&String> = first.keys().chain(second.keys()).collect();
    let difference = |name: &'a String| {
        let values = [first, second].map(|all| all.get(name).map_or("not given", |value| value));
        let shown = values.iter().all(|value| !value.starts_with(FINGERPRINT));
        (values[0] != values[1]).then_some((name.as_str(), shown.then_some(values)))
    };
    names.into_iter().filter_map(difference).collect()
}

/// A checksum that stands for something large among the [`Settings`].
#[derive(Default)]
pub(crate) struct Fingerprint(flate2::Crc);

impl Fingerprint {
    pub(crate) fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.update(&(bytes.len() as u64).to_le_bytes());
        self.0.update(bytes);
        self
    }

    pub(crate) fn array(self, array: &Array) -> Self {
        let mut print = self.bytes(format!("{:?}", array.shape()).as_bytes());
        print.0.update(&(4 * array.count() as u64).to_le_bytes());
        array.each_part(|part| print.0.update(bytemuck::cast_slice(part)));
        print
    }

    pub(crate) fn finish(self) -> String {
        format!("{FINGERPRINT}{:08x}", self.0.sum())
    }
}
