//! The loop on a source that makes its batches on demand, and the stored forms that resuming relies on.

use std::cell::RefCell;

use nilgrad::{Builder, Device, Loss, Optimizer, Options, Training};

use super::*;
use crate::dataset::Dataset;
use crate::schema::Schema;

const ROWS: usize = 22;

/// Hands out another source's batches one by one, and can raise `stop` as it does.
struct Streamed<'a> {
    source: &'a Dataset,
    asked: RefCell<Vec<Vec<usize>>>,
    stop_at: usize,
    stop: AtomicBool,
}

impl<'a> Streamed<'a> {
    fn new(source: &'a Dataset, stop_at: usize) -> Self {
        Self { source, asked: RefCell::default(), stop_at, stop: false.into() }
    }
}

impl Examples for Streamed<'_> {
    fn count(&self) -> usize {
        self.source.count()
    }

    fn fingerprint(&self) -> Result<String> {
        self.source.fingerprint()
    }

    fn batch(&self, rows: &[usize]) -> Result<(Array, Array)> {
        self.asked.borrow_mut().push(rows.to_vec());
        self.stop.fetch_or(self.asked.borrow().len() == self.stop_at, Ordering::Relaxed);
        self.source.batch(rows)
    }
}

fn data() -> Dataset {
    let input = Array::from_fn([ROWS, 2], |at| (at as f32).sin());
    let target = Array::from_fn([ROWS], |row| (row % 3) as f32);
    Dataset {
        input: crate::inputs::Inputs::Array(input),
        target,
        loss: Loss::CrossEntropy,
        schema: Schema::default(),
    }
}

fn course<'a>(examples: &'a dyn Examples, test: &'a dyn Examples, checkpoint: &'a Path) -> Course<'a> {
    let batching = Batching { size: 4, exact: false };
    Course { examples, test: Some(test), epochs: 2, batching, seed: 5, checkpoint, log: None }
}

fn start<'a>(course: &'a Course<'a>) -> Run<'a> {
    let mut b = Builder::new(0);
    let x = b.input("x", &[2]);
    let y = crate::recipe::mlp(&mut b, x, &[4], 3);
    let mut training = Training::new(Optimizer::Adam, 0.05);
    training.cosine_steps = Some(course.steps());
    let options = Options::new(Loss::CrossEntropy, course.batching.size);
    let trainer = Trainer::new(&Device::cpu(), &b.finish(y).unwrap(), &options, &training).unwrap();
    Run::new(course, trainer, Settings::new()).unwrap()
}

fn finished(mut run: Run) -> (Vec<u8>, Vec<Epoch>) {
    run.finish(2, &false.into()).unwrap();
    (run.trainer.model().unwrap().to_onnx().unwrap(), run.record.history)
}

#[test]
fn batches_made_on_demand_train_as_data_in_memory_does() {
    let (data, file) = (data(), tempfile::NamedTempFile::new().unwrap().into_temp_path());
    let (model, history) = finished(start(&course(&data, &data, &file)));
    let (stream, test) = (Streamed::new(&data, 0), Streamed::new(&data, 0));
    let (streamed_model, streamed_history) = finished(start(&course(&stream, &test, &file)));
    assert_eq!(streamed_model, model);
    for (got, want) in streamed_history.iter().zip(&history) {
        assert_eq!((got.loss, got.test_accuracy), (want.loss, want.test_accuracy));
        assert!((got.test_loss.unwrap() - want.test_loss.unwrap()).abs() < 1e-6);
    }

    let first_epoch = &stream.asked.borrow()[..6];
    assert_eq!(Vec::from_iter(first_epoch.iter().map(Vec::len)), [4, 4, 4, 4, 4, 2]);
    let mut rows = first_epoch.concat();
    rows.sort_unstable();
    assert_eq!(rows, Vec::from_iter(0..ROWS));
}

#[test]
fn a_stop_at_any_step_resumes_to_the_same_weights_and_history() {
    let (data, file) = (data(), tempfile::NamedTempFile::new().unwrap().into_temp_path());
    let whole = course(&data, &data, &file);
    let unbroken = finished(start(&whole));
    let mut places = Vec::new();
    for stop_at in 1..=11 {
        let stream = Streamed::new(&data, stop_at);
        let error = start(&course(&stream, &data, &file)).finish(2, &stream.stop).unwrap_err();
        assert!(error.to_string().contains("--resume"), "{error}");
        let mut run = start(&whole);
        run.resume(false).unwrap();
        places.push(run.steps());
        assert_eq!(finished(run), unbroken, "stopped at batch {stop_at}");
    }
    places.dedup();
    assert_eq!(places, [2, 4, 6, 8, 10]);
}

/// A checkpoint stores only its place, so a change of order would break resuming.
#[test]
fn the_order_is_fixed_by_the_seed_and_the_epoch() {
    let orders = [(0, 1), (0, 2), (1, 1)].map(|(seed, epoch)| examples::shuffled(6, seed, epoch));
    assert_eq!(orders, [[5, 3, 1, 4, 0, 2], [1, 5, 3, 2, 0, 4], [2, 0, 4, 3, 5, 1]]);
}

#[test]
fn version_1_of_the_notes_is_read_and_written() {
    let notes = r#"{"version":1,"settings":{"--lr":"0.001","the model":"crc32:0badf00d"},"history":[{"epoch":1,"steps":6,"skipped_steps":0,"learning_rate":0.0005,"loss":1.25,"test_loss":1.5,"test_accuracy":null}],"current":{"steps":2,"loss":9.0,"rows":8}}"#;
    let record = Record::from_notes(notes).unwrap();
    assert_eq!((record.history[0].test_loss, record.current.mean_loss()), (Some(1.5), 1.125));
    assert_eq!(record.to_notes().unwrap(), notes);
    let newer = Record::from_notes(&notes.replace("\"version\":1", "\"version\":2")).unwrap_err();
    assert!(newer.to_string().contains("version 2"), "{newer}");
}
