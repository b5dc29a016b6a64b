//! Runs the binary in a scratch folder, and reads and writes the files that it works on.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nilgrad::{Array, Builder};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

/// `grad` on the files of a reference case whose loss is cross-entropy.
pub const GRAD: &str = "grad model.onnx --input input.npy --target target.npy --loss cross-entropy";

/// `train` on the table of [`Folder::with_pets`].
pub const TRAIN: &str = "train mlp:8 --input pets.csv --target-column kind --loss cross-entropy --out m.onnx";

/// Each tensor's shape and values, by name.
pub type Tensors = BTreeMap<String, (Vec<usize>, Vec<f64>)>;

pub struct Folder(TempDir);

#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// A folder with a copy of a reference case's files.
    pub fn with_case(name: &str) -> Self {
        Self::with_copy_of(&fixtures().join("cases").join(name))
    }

    pub fn with_copy_of(case: &Path) -> Self {
        let folder = Self::new();
        for file in fs::read_dir(case).unwrap().map(Result::unwrap) {
            folder.write(file.file_name().to_str().unwrap(), fs::read(file.path()).unwrap());
        }
        folder
    }

    /// A folder with `pets.csv`: 60 animals of three kinds, with masses in grams and heights in metres.
    pub fn with_pets() -> Self {
        let row = |at: usize| {
            let (kind, mass, height) =
                [("bird", 50.0, 0.1), ("cat", 4000.0, 0.25), ("dog", 20000.0, 0.6)][at % 3];
            let spread = |pace: f32| 1.0 + 0.2 * (pace * at as f32).sin();
            format!("{:.0},{kind},{:.4}\n", mass * spread(1.0), height * spread(2.3))
        };
        let folder = Self::new();
        folder.write("pets.csv", format!("mass,kind,height\n{}", String::from_iter((0..60).map(row))));
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// The cells of a CSV file that has no quotes.
    pub fn rows(&self, name: &str) -> Vec<Vec<String>> {
        let text = String::from_utf8(self.read(name)).unwrap();
        text.lines().map(|line| line.split(',').map(str::to_owned).collect()).collect()
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn write_tensor(&self, file: &str, name: &str, shape: &[usize], values: &[f32]) {
        let view = TensorView::new(Dtype::F32, shape.to_vec(), bytemuck::cast_slice(values)).unwrap();
        self.write(file, safetensors::serialize([(name, view)], None).unwrap());
    }

    /// Saves `model.onnx`, which applies these operators in turn to x · w, for a column of weights `w`.
    pub fn write_model(&self, weights: &[f32], operators: &[&str]) {
        let mut b = Builder::new(0);
        let x = b.input("x", &[weights.len()]);
        let w = b.parameter("w", Array::new([weights.len(), 1], weights).unwrap());
        let product = b.matmul(x, w);
        let y = operators.iter().fold(product, |y, operator| b.op(operator, &[y], &[]));
        b.finish(y).unwrap().save(self.path("model.onnx")).unwrap();
    }

    pub fn tensors(&self, name: &str) -> Tensors {
        let bytes = self.read(name);
        let values = |view: &TensorView| match view.dtype() {
            Dtype::F32 => {
                bytemuck::pod_collect_to_vec::<_, f32>(view.data()).into_iter().map(f64::from).collect()
            }
            Dtype::F64 => bytemuck::pod_collect_to_vec(view.data()),
            other => panic!("{name} holds {other:?}"),
        };
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        tensors.map(|(name, view)| (name, (view.shape().to_vec(), values(&view)))).collect()
    }

    /// The binary with these words as its arguments, ready to run in this folder.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_nilgrad"));
        command
            .args(words.split_whitespace())
            .current_dir(self.0.path())
            .env("NILGRAD_CACHE_DIR", self.path("cache"));
        command
    }

    pub fn run(&self, words: &str) -> Outcome {
        Outcome::of(&mut self.command(words))
    }

    /// The text of a run that must succeed.
    #[track_caller]
    pub fn text(&self, words: &str) -> String {
        let outcome = self.run(words);
        assert_eq!(outcome.status, Some(0), "{words}: {outcome:#?}");
        outcome.stdout
    }

    /// The JSON report of a run that must succeed.
    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        self.run(&format!("{words} --json")).json(0)
    }

    /// Asserts that a run ends with this status and an error that has all these parts.
    #[track_caller]
    pub fn assert_fails(&self, words: &str, status: i32, parts: &[&str]) {
        let outcome = self.run(&format!("{words} --json"));
        assert_has(outcome.json(status)["error"].as_str().unwrap(), parts);
        assert_has(&outcome.stderr, parts);
        assert!(!outcome.stderr.contains("internal error"), "{outcome:#?}");
    }
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code(), stdout, stderr }
    }

    /// The one object that is all of standard output, from a run that ended with this status.
    #[track_caller]
    pub fn json(&self, status: i32) -> Value {
        assert_eq!(self.status, Some(status), "{self:#?}");
        Value::Object(serde_json::from_str(&self.stdout).unwrap())
    }
}

pub fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// One field of each object in a list.
pub fn each(list: &Value, key: &str) -> Value {
    list.as_array().unwrap().iter().map(|entry| entry[key].clone()).collect()
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}

/// Asserts the same names and shapes, and values within a relative error of 1e-4.
#[track_caller]
pub fn assert_close(got: &Tensors, want: &Tensors) {
    assert_eq!(Vec::from_iter(got.keys()), Vec::from_iter(want.keys()));
    for ((name, (shape, got)), (want_shape, want)) in got.iter().zip(want.values()) {
        assert_eq!(shape, want_shape, "{name}");
        let error: f64 = got.iter().zip(want).map(|(a, b)| (a - b).powi(2)).sum();
        let size: f64 = want.iter().map(|value| value * value).sum();
        assert!(error.sqrt() <= 1e-4 * size.sqrt(), "{name} is off by {}", error.sqrt());
    }
}
