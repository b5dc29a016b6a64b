//! Names the files of a data set, and how they are to be read.

use std::path::PathBuf;

use super::bytes::file_of;
use super::preparation::ImageOptions;
use super::rules::Rules;
use super::spelling::LetterCase;

/// The files that hold a set of examples. `FILE:NAME` chooses one array of an `.npz` or safetensors file.
///
/// For a model with several inputs or outputs, such a file can have an array under each one's name, and
/// `NAME=FILE` gives a file for one of them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Files {
    /// The inputs, a row for each example: a data file, an image, or a folder of images.
    pub input: PathBuf,
    /// Those of a model's other inputs.
    pub more_inputs: Vec<PathBuf>,
    /// The targets. Without them, those are the `target_column`, or the subfolders of images.
    pub target: Option<PathBuf>,
    /// Those of a model's other outputs.
    pub more_targets: Vec<PathBuf>,
    /// The column that holds the targets: of the targets' table if there is one, and else of the inputs'.
    pub target_column: Option<String>,
    /// Columns of the input table to leave out.
    pub ignore_columns: Vec<String>,
    /// Columns of the input table that a recipe learns from, though they look like IDs or names.
    pub keep_columns: Vec<String>,
    /// The encoding of tables with no byte-order mark, such as `windows-1250`. By default it is detected.
    pub encoding: Option<String>,
    /// For new classes and categories. By default `Setosa` is `setosa`, and `a` beside `A` is an error.
    pub letter_case: Option<LetterCase>,
    /// The only cells, besides an empty one, that mark a target in a table as missing. By default the table shows
    /// whether a word such as `NA` does, and it is an error if it does not.
    pub missing_targets: Option<Vec<String>>,
    /// For inputs that are images.
    pub images: ImageOptions,
    /// Those of the run that reads them.
    pub(crate) rules: Rules,
}

impl Files {
    /// These inputs, and nothing else yet.
    pub fn new(input: impl Into<PathBuf>) -> Self {
        Self {
            input: input.into(),
            more_inputs: Vec::new(),
            target: None,
            more_targets: Vec::new(),
            target_column: None,
            ignore_columns: Vec::new(),
            keep_columns: Vec::new(),
            encoding: None,
            letter_case: None,
            missing_targets: None,
            images: ImageOptions::default(),
            rules: Rules::default(),
        }
    }

    /// The files and folders that reading opens.
    pub fn paths(&self) -> Vec<PathBuf> {
        self.inputs().chain(self.targets()).map(|path| file_of(path)).collect()
    }

    pub(super) fn inputs(&self) -> impl Iterator<Item = &PathBuf> {
        std::iter::once(&self.input).chain(&self.more_inputs)
    }

    pub(super) fn targets(&self) -> impl Iterator<Item = &PathBuf> {
        self.target.iter().chain(&self.more_targets)
    }
}
