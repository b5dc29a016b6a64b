//! Devices, a small task, and ways to compare trainers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use nilgrad::{Array, Builder, Device, Loss, Model, Optimizer, Options, Trainer, Training};

pub const BATCH: usize = 16;

pub fn gpu() -> &'static Device {
    static GPU: LazyLock<Device> = LazyLock::new(|| Device::gpu().expect("the tests need a wgpu adapter"));
    &GPU
}

pub fn devices() -> [Device; 2] {
    [Device::cpu(), gpu().clone()]
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// Values from −1 to 1.
pub fn uniform(seed: u64, shape: &[usize]) -> Array {
    let mut random = fastrand::Rng::with_seed(seed);
    Array::from_fn(shape, |_| 2.0 * random.f32() - 1.0)
}

/// Layers `fc1`, `fc2`, … between these widths, with tanh between them.
pub fn mlp(seed: u64, widths: &[usize]) -> Model {
    let mut b = Builder::new(seed);
    let mut x = b.input("input", &widths[..1]);
    for (number, &width) in (1..).zip(&widths[1..]) {
        if number > 1 {
            x = b.tanh(x);
        }
        x = b.linear(&format!("fc{number}"), x, width);
    }
    b.finish(x).unwrap()
}

/// A classifier, and how to train it.
#[derive(Clone)]
pub struct Task {
    pub model: Model,
    pub options: Options,
    pub training: Training,
    pub inputs: Array,
    pub targets: Array,
}

impl Task {
    /// Adam on random rows, whose class is the place of the largest of their first three values.
    pub fn new(model: Model, rows: usize) -> Self {
        let inputs = uniform(1, &[&[rows], model.input_shape()].concat());
        let row = |row: usize| &inputs.values()[row * inputs.values().len() / rows..][..3];
        let targets = Array::from_fn([rows], |at| largest(row(at)) as f32);
        let options = Options::new(Loss::CrossEntropy, BATCH);
        let training = Training::new(Optimizer::Adam, 0.01);
        Self { model, options, training, inputs, targets }
    }

    /// Two full batches and a short one, for two ragged layers.
    pub fn small() -> Self {
        Self::new(mlp(0, &[5, 7, 3]), 43)
    }

    pub fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut task = self.clone();
        change(&mut task);
        task
    }

    /// A trainer with the data loaded.
    pub fn trainer(&self, device: &Device) -> Trainer {
        let mut trainer = Trainer::new(device, &self.model, &self.options, &self.training).unwrap();
        trainer.load_data(&self.inputs, &self.targets).unwrap();
        trainer
    }

    /// The batches of one shuffled pass over the data.
    pub fn batches(&self, seed: u64) -> Vec<Vec<usize>> {
        let mut rows: Vec<usize> = (0..self.inputs.rows()).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut rows);
        rows.chunks(self.options.batch).map(<[usize]>::to_vec).collect()
    }

    pub fn run(&self, trainer: &mut Trainer, epochs: std::ops::Range<u64>) {
        epochs.flat_map(|epoch| self.batches(epoch)).for_each(|rows| trainer.step_on(&rows).unwrap());
    }

    pub fn trained(&self, device: &Device, epochs: u64) -> Trainer {
        let mut trainer = self.trainer(device);
        self.run(&mut trainer, 0..epochs);
        trainer
    }
}

pub fn largest(values: &[f32]) -> usize {
    (0..values.len()).max_by(|&a, &b| values[a].total_cmp(&values[b])).unwrap()
}

/// The bytes of each tensor in a safetensors file.
pub fn tensors(path: &Path) -> BTreeMap<String, Vec<u8>> {
    let bytes = std::fs::read(path).unwrap();
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    file.iter().map(|(name, tensor)| (name.to_owned(), tensor.data().to_vec())).collect()
}

/// The bits of the trained weights and of their running averages.
pub fn state(trainer: &mut Trainer) -> BTreeMap<String, Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    trainer.save_checkpoint(&path, "").unwrap();
    tensors(&path)
}

/// ‖got − want‖ / ‖want − start‖. Measured against the weights themselves, a wrong update could hide.
fn error_of_change(start: &Array, got: &Array, want: &Array) -> f64 {
    let distance = |from: &Array| {
        assert_eq!(from.shape(), want.shape());
        from.values().iter().zip(want.values()).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>().sqrt()
    };
    distance(got) / distance(start)
}

/// Each parameter has moved from `start` as in `want`, to 1e-4. Returns the worst error.
#[track_caller]
pub fn assert_same_change(start: &Model, got: &Model, want: &Model, what: &str) -> f64 {
    let mut worst: f64 = 0.0;
    for (name, start) in start.parameters() {
        let [got, want] = [got, want].map(|model| model.parameter(name).unwrap());
        let error = if got == want { 0.0 } else { error_of_change(start, got, want) };
        assert!(error <= 1e-4, "{what}: the change of \"{name}\" is off by {error:e}");
        worst = worst.max(error);
    }
    worst
}

/// The names of the parameters that differ.
pub fn changed<'a>(start: &'a Model, end: &Model) -> Vec<&'a str> {
    start
        .parameters()
        .filter(|(name, values)| end.parameter(name) != Some(values))
        .map(|(name, _)| name)
        .collect()
}

#[track_caller]
pub fn assert_refused<T>(result: nilgrad::Result<T>, cause: &str) {
    let message =
        result.err().unwrap_or_else(|| panic!("no error, but \"{cause}\" was expected")).to_string();
    assert!(message.contains(cause), "\"{message}\" lacks \"{cause}\"");
}
