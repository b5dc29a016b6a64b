//! The flags that name inputs, targets and a loss, and those that say how tables and images are read.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args, ValueEnum};
use nilgrad::Error::Usage;
use nilgrad::Loss;
use nilgrad::data::{Files, ImageFit, ImageOptions, LetterCase};

/// The flags that exclude each other as sources of targets.
const TARGET_GROUP: &str = "targets";

#[derive(Debug, Args)]
#[command(next_help_heading = "Data", group = ArgGroup::new(TARGET_GROUP))]
pub struct DataFlags {
    /// The inputs, a row for each example: .npy, .npz, safetensors, IDX or CSV, or a folder of PNG or JPEG
    /// images with a subfolder for each class. For several inputs, an .npz or safetensors file with their
    /// names, or NAME=FILE for each
    #[arg(long, value_name = "X", required = true)]
    input: Vec<PathBuf>,
    /// The targets; for cross-entropy, class numbers (−100 is ignored), class names, or a share for each class
    #[arg(long, value_name = "Y", group = TARGET_GROUP)]
    target: Option<PathBuf>,
    /// The column that holds the targets: of the input table, or of the --target table
    #[arg(long, value_name = "NAME")]
    target_column: Option<String>,
    /// A column of the input table to leave out, such as a name or an ID; can be repeated
    #[arg(long, value_name = "NAME")]
    ignore_column: Vec<String>,
    /// A column to learn from, though it looks like a counter, an ID or a name; can be repeated
    #[arg(long, value_name = "NAME")]
    keep_column: Vec<String>,
    /// Whether classes or categories such as a and A are two [default: an error, but Setosa is setosa]
    #[arg(long, value_name = "HOW")]
    letter_case: Option<CaseName>,
    /// A word, such as NA, that marks a table's target as missing; can be repeated. With "", only an empty cell does
    #[arg(long, value_name = "WORD", allow_negative_numbers = true)]
    missing_target: Option<Vec<String>>,
    /// mse, l1 or huber; cross-entropy or bce; relative-l1, relative-l2, relative-l2-luminance, mape or smape
    #[arg(long, value_name = "NAME", required = true)]
    loss: Option<Loss>,
    #[command(flatten)]
    reading: ReadingFlags,
}

impl DataFlags {
    pub fn files(&self) -> Files {
        let mut files = self.reading.files(&self.input);
        files.target.clone_from(&self.target);
        files.target_column.clone_from(&self.target_column);
        files.ignore_columns.clone_from(&self.ignore_column);
        files.keep_columns.clone_from(&self.keep_column);
        files.missing_targets.clone_from(&self.missing_target);
        files.letter_case = self.letter_case.map(|name| match name {
            CaseName::Keep => LetterCase::Keep,
            CaseName::Ignore => LetterCase::Ignore,
        });
        files
    }

    pub fn loss(&self) -> Result<Loss> {
        Ok(self.loss.ok_or_else(|| Usage("--loss is needed".to_owned()))?)
    }
}

#[derive(Debug, Args)]
pub struct TestFlags {
    /// The inputs of a test set, given as with --input
    #[arg(long, value_name = "X", help_heading = "Data")]
    test_input: Vec<PathBuf>,
    /// Their targets [default: the test table's --target-column, or the test images' subfolders]
    #[arg(long, value_name = "Y", requires = "test_input", help_heading = "Data")]
    test_target: Option<PathBuf>,
}

impl TestFlags {
    pub fn inputs(&self) -> &[PathBuf] {
        &self.test_input
    }

    /// The test data has the same target column as the training data, and its images are prepared alike.
    pub fn files(&self, training: &Files) -> Result<Option<Files>> {
        let Some((input, more)) = self.test_input.split_first() else { return Ok(None) };
        ensure!(
            self.test_target.is_some()
                || training.target_column.is_some() && training.target.is_none()
                || input.is_dir()
                || !more.is_empty(),
            Usage("--test-input needs --test-target, unless it is a folder of classes".to_owned())
        );
        let mut test = training.clone();
        test.input = input.clone();
        test.target = self.test_target.clone();
        test.ignore_columns = Vec::new();
        test.more_inputs = more.to_vec();
        if training.target.is_some() != test.target.is_some() {
            test.target_column = None;
        }
        Ok(Some(test))
    }
}

#[derive(Debug, Args)]
pub struct SeedFlags {
    /// ∂loss/∂output for a loss of your own, in place of a target and --loss. For several outputs, by their
    /// names as with --input; one that is left out gets no gradient
    #[arg(long, value_name = "S", group = TARGET_GROUP, conflicts_with_all = ["loss", "target_column"], help_heading = "Data")]
    output_grad: Vec<PathBuf>,
}

impl SeedFlags {
    /// The files and the loss, with these gradients in place of the targets if there are any.
    pub fn or_targets(&self, data: &DataFlags) -> Result<(Files, Loss)> {
        let mut files = data.files();
        let Some((first, more)) = self.output_grad.split_first() else { return Ok((files, data.loss()?)) };
        files.target = Some(first.clone());
        files.more_targets = more.to_vec();
        Ok((files, Loss::OutputGradient))
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum CaseName {
    /// They are two
    Keep,
    /// They are one
    Ignore,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum FitName {
    /// Keep the largest part in the centre
    Crop,
    /// Keep all of it, distorted
    Stretch,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Images")]
pub struct ReadingFlags {
    /// The encoding of tables, such as windows-1250 or shift_jis [default: detected]
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    encoding: Option<String>,
    /// The size that images are brought to: N, or WIDTHxHEIGHT [default: the model's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    image_size: Option<[usize; 2]>,
    /// How an image gets those proportions [default: the model's, or crop]
    #[arg(long, value_name = "HOW")]
    image_fit: Option<FitName>,
    /// Subtracted from values of 0 to 1: one number, or one for each channel [default: the model's, or 0]
    #[arg(long, value_name = "F,F,F", value_delimiter = ',', allow_hyphen_values = true)]
    image_mean: Option<Vec<f32>>,
    /// Then divides them [default: the model's, or 1]
    #[arg(long, value_name = "F,F,F", value_delimiter = ',')]
    image_std: Option<Vec<f32>>,
}

fn parse_size(text: &str) -> Result<[usize; 2], String> {
    let most = ImageOptions::MAX_SIDE;
    let (width, height) = text.split_once(['x', '×']).unwrap_or((text, text));
    let side = |text: &str| text.trim().parse().ok().filter(|side| (1..=most).contains(side));
    let size = side(width).zip(side(height)).map(<[usize; 2]>::from);
    size.ok_or_else(|| format!("write N or WIDTHxHEIGHT, with whole numbers from 1 to {most}"))
}

impl ReadingFlags {
    /// The inputs at these paths, to be read as the flags say.
    pub fn files(&self, inputs: &[PathBuf]) -> Files {
        let mut files = Files::new(&inputs[0]);
        files.more_inputs = inputs[1..].to_vec();
        files.encoding.clone_from(&self.encoding);
        files.images.size = self.image_size;
        files.images.fit = self.image_fit.map(|name| match name {
            FitName::Crop => ImageFit::Crop,
            FitName::Stretch => ImageFit::Stretch,
        });
        files.images.mean.clone_from(&self.image_mean);
        files.images.std.clone_from(&self.image_std);
        files
    }
}
