//! What a run has done so far, and with which settings. A checkpoint carries it as its notes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use nilgrad::Array;
use serde::{Deserialize, Serialize};

use crate::data::{self, Cell};
use crate::versioned;

const VERSION: u64 = 1;
/// Opens a value that only says whether two things are the same.
const FINGERPRINT: &str = "crc32:";

/// All that decides a run's result, each under the name that messages give it.
pub type Settings = BTreeMap<String, String>;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub settings: Settings,
    /// The finished epochs.
    pub history: Vec<Epoch>,
    /// The epoch under way.
    pub current: Tally,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub steps: usize,
    /// The sum of the rows' losses.
    pub loss: f64,
    pub rows: u64,
}

impl Tally {
    pub fn mean_loss(&self) -> f64 {
        self.loss / self.rows as f64
    }
}

/// A result on the test data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Score {
    pub loss: f64,
    pub accuracy: Option<f64>,
}

/// One finished epoch. The counts of steps are from the start of the run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Epoch {
    pub epoch: usize,
    pub steps: u64,
    pub skipped_steps: u64,
    pub learning_rate: f64,
    pub loss: f64,
    /// None without test data, and where it is not finite.
    pub test_loss: Option<f64>,
    pub test_accuracy: Option<f64>,
}

impl Record {
    pub fn from_notes(notes: &str) -> Result<Self> {
        versioned::read(notes, VERSION)
    }

    pub fn to_notes(&self) -> Result<String> {
        versioned::write(self, VERSION)
    }

    /// The name of each setting that is not as in `now`, and a phrase that says how.
    pub fn differences<'a>(&'a self, now: &'a Settings) -> Vec<(&'a str, String)> {
        let names: BTreeSet<&String> = self.settings.keys().chain(now.keys()).collect();
        let difference = |name: &'a String| {
            let [then, now] =
                [&self.settings, now].map(|all| all.get(name).map_or("not given", |value| value));
            let phrase = match [then, now].iter().any(|value| value.starts_with(FINGERPRINT)) {
                true => format!("{name} changed"),
                false => format!("{name} was {then}, and is now {now}"),
            };
            (then != now).then_some((name.as_str(), phrase))
        };
        names.into_iter().filter_map(difference).collect()
    }

    /// Writes the whole log afresh, so that it has each finished epoch once, however the run was broken.
    pub fn write_log(&self, path: &Path) -> Result<()> {
        let header =
            ["epoch", "steps", "skipped_steps", "learning_rate", "loss", "test_loss", "test_accuracy"];
        let optional = |value: Option<f64>| value.map_or(Cell::Text(String::new()), Cell::Double);
        let row = |epoch: &Epoch| {
            [
                Cell::Count(epoch.epoch),
                Cell::Count(epoch.steps as usize),
                Cell::Count(epoch.skipped_steps as usize),
                Cell::Single(epoch.learning_rate as f32),
                Cell::Double(epoch.loss),
                optional(epoch.test_loss),
                optional(epoch.test_accuracy),
            ]
        };
        data::write_csv(path, &header, self.history.iter().map(row))
    }
}

/// A checksum that stands for something large among the [`Settings`].
#[derive(Default)]
pub struct Fingerprint(flate2::Crc);

impl Fingerprint {
    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.update(&(bytes.len() as u64).to_le_bytes());
        self.0.update(bytes);
        self
    }

    pub fn array(self, array: &Array) -> Self {
        self.bytes(format!("{:?}", array.shape()).as_bytes()).bytes(bytemuck::cast_slice(array.values()))
    }

    pub fn finish(self) -> String {
        format!("{FINGERPRINT}{:08x}", self.0.sum())
    }
}
