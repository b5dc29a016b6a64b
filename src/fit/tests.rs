//! The loop on a source that makes its batches on demand, and the stored forms that resuming relies on.

use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;

use super::examples::{self, BatchCut, Examples};
use super::plan::RunPlan;
use super::record::{RunRecord, Settings};
use super::*;
use crate::backend::device::Device;
use crate::base::{Array, Error};
use crate::data::dataset::Dataset;
use crate::data::messages::Notices;
use crate::engine::options::Options;
use crate::engine::train::trainer::Trainer;
use crate::model::builder::Builder;
use crate::optimizer::settings::{Optimizer, Training};
use crate::system::loss::Loss;

const ROWS: usize = 22;

/// Hands out another source's batches one by one, and can raise `stop` as it does.
#[derive(Debug)]
struct Streamed<'a> {
    source: &'a Dataset,
    asked: Mutex<Vec<Vec<usize>>>,
    stop_at: usize,
    stop: AtomicBool,
}

impl<'a> Streamed<'a> {
    fn new(source: &'a Dataset, stop_at: usize) -> Self {
        Self { source, asked: Mutex::default(), stop_at, stop: false.into() }
    }
}

impl Examples for Streamed<'_> {
    fn count(&self) -> usize {
        self.source.count()
    }

    fn fingerprint(&self) -> Result<String> {
        self.source.fingerprint()
    }

    fn batch(&self, rows: &[usize]) -> Result<(crate::base::Arrays, crate::base::Arrays)> {
        let mut asked = self.asked.lock().unwrap();
        asked.push(rows.to_vec());
        self.stop.fetch_or(asked.len() == self.stop_at, Ordering::Relaxed);
        self.source.batch(rows)
    }
}

fn data() -> Dataset {
    let input = Array::from_fn([ROWS, 2], |at| (at as f32).sin());
    let target = Array::from_fn([ROWS], |row| (row % 3) as f32);
    Dataset::new(input, target, Loss::CrossEntropy)
}

fn plan<'a>(examples: &'a dyn Examples, test: &'a dyn Examples, checkpoint: &'a Path) -> RunPlan<'a> {
    let batches = BatchCut { size: 4, exact: false, least: 1 };
    RunPlan {
        examples,
        test: Some(test),
        validation: None,
        patience: None,
        augmentation: None,
        epochs: 2,
        batches,
        batches_per_step: 1,
        seed: 5,
        checkpoint: Some(checkpoint.to_owned()),
        log: None,
    }
}

fn start<'a>(plan: &RunPlan<'a>) -> Run<'a> {
    let mut b = Builder::new(0);
    let x = b.input("x", &[2]);
    let y = recipe::mlp(&mut b, x, &[4], 3);
    let mut training = Training::new(Optimizer::Adam, 0.05);
    training.cosine_steps = Some(plan.steps());
    let options = Options::new(Loss::CrossEntropy, plan.batches.size);
    let trainer = Trainer::new(&Device::cpu(), &b.finish(y).unwrap(), &options, &training).unwrap();
    Run::with_trainer(plan.clone(), trainer, Settings::new(), 2).unwrap()
}

fn finished(mut run: Run) -> (Vec<u8>, Vec<Epoch>) {
    run.finish(&false.into(), |_| ()).unwrap();
    (run.trainer.model().unwrap().to_onnx().unwrap(), run.record.history)
}

#[test]
fn batches_made_on_demand_train_as_data_in_memory_does() {
    let data = data();
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let (model, history) = finished(start(&plan(&data, &data, &file)));
    let stream = Streamed::new(&data, 0);
    let test = Streamed::new(&data, 0);
    let (streamed_model, streamed_history) = finished(start(&plan(&stream, &test, &file)));
    assert_eq!(streamed_model, model);
    for (got, want) in streamed_history.iter().zip(&history) {
        assert_eq!((got.loss, got.test_accuracy), (want.loss, want.test_accuracy));
        assert!((got.test_loss.unwrap() - want.test_loss.unwrap()).abs() < 1e-6);
    }

    let first_epoch = &stream.asked.lock().unwrap()[..6];
    assert_eq!(Vec::from_iter(first_epoch.iter().map(Vec::len)), [4, 4, 4, 4, 4, 2]);
    let mut rows = first_epoch.concat();
    rows.sort_unstable();
    assert_eq!(rows, Vec::from_iter(0..ROWS));
}

#[test]
fn a_stop_at_any_step_resumes_to_the_same_weights_and_history() {
    let data = data();
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let whole = plan(&data, &data, &file);
    let unbroken = finished(start(&whole));
    let mut places = Vec::new();
    for stop_at in 1..=11 {
        let stream = Streamed::new(&data, stop_at);
        let error = start(&plan(&stream, &data, &file)).finish(&stream.stop, |_| ()).unwrap_err();
        assert!(error.to_string().contains("--resume"), "{error}");
        let mut run = start(&whole);
        run.resume(&file, false).unwrap();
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
fn version_1_of_the_notes_is_read_and_saved_with_its_rules() {
    let notes = r#"{"version":1,"settings":{"--lr":"0.001","the model":"crc32:0badf00d"},"history":[{"epoch":1,"steps":6,"skipped_steps":0,"learning_rate":0.0005,"loss":1.25,"test_loss":1.5,"test_accuracy":null}],"current":{"steps":2,"loss":9.0,"rows":8}}"#;
    let record = RunRecord::from_notes(notes).unwrap();
    assert_eq!((record.history[0].test_loss, record.current.mean_loss()), (Some(1.5), 1.125));
    assert_eq!(record.to_notes().unwrap(), notes.replace("\"version\":", "\"version\":3,\"rules\":"));
    let newer = RunRecord::from_notes(&notes.replace("\"version\":1", "\"version\":4")).unwrap_err();
    assert!(newer.to_string().contains("version 4"), "{newer}");
}

#[test]
fn version_2_of_the_notes_is_read_and_saved_with_its_rules() {
    let notes = r#"{"version":2,"settings":{"--mode":"train"},"history":[{"epoch":1,"steps":6,"skipped_steps":0,"learning_rate":0.0005,"loss":1.25,"test_loss":null,"test_accuracy":null,"validation_loss":1.5,"validation_accuracy":0.5}],"current":{"steps":0,"loss":0.0,"rows":0}}"#;
    let record = RunRecord::from_notes(notes).unwrap();
    assert_eq!(
        (record.best().unwrap().validation_accuracy, record.rules),
        (Some(0.5), crate::data::rules::Rules::Two)
    );
    assert_eq!(record.to_notes().unwrap(), notes.replace("\"version\":", "\"version\":3,\"rules\":"));
}

#[test]
fn flips_and_crops_move_whole_images_and_differ_by_row_and_epoch() {
    let images = Array::from_fn([200, 3, 2, 3], |at| 1.0 + (at % 18) as f32);
    let data = Dataset::new(images.clone(), Array::from_fn([200], |_| 0.0), Loss::Mse);
    let run = RunOptions { flip: true, crop: 1, ..RunOptions::default() };
    let augmentation = augment::Augmentation::new(task().model(), &data, &run).unwrap().unwrap();
    let changed = |epoch| augmentation.apply((&images).into(), &Vec::from_iter(0..200), 0, epoch).unwrap();
    assert!(changed(1) == changed(1) && changed(1) != changed(2));
    let batch = changed(1);
    let rows = batch
        .get("")
        .unwrap()
        .values()
        .chunks(18)
        .map(|row| Vec::from_iter(row.iter().map(|&value| value as u8)));
    let rows = std::collections::BTreeSet::from_iter(rows);
    assert_eq!(rows.len(), 2 * 3 * 3);
    // Three channels of two lines, mirrored, then moved one to the right and one down.
    assert!(rows.contains(&vec![0, 0, 0, 0, 3, 2, 0, 0, 0, 0, 9, 8, 0, 0, 0, 0, 15, 14]));
}

fn task() -> Task {
    Task::new(ModelSource::parse("mlp:4,inputs=2,outputs=3").unwrap().load().unwrap(), data(), None).unwrap()
}

fn run<'a>(task: &'a Task, training: &Training, run: &RunOptions) -> Result<Run<'a>, Error> {
    let notices = Notices::new(|_| ());
    Run::new(&Device::cpu(), task, &Options::new(Loss::CrossEntropy, 4), training, run, &notices)
}

#[test]
fn a_run_with_no_checkpoint_stops_when_asked_and_goes_on_in_memory() {
    let task = task();
    let adam = Training::new(Optimizer::Adam, 0.05);
    let options = RunOptions::default();
    let mut broken = run(&task, &adam, &options).unwrap();
    let error = broken.finish(&true.into(), |_| ()).unwrap_err();
    assert!(matches!(error, Error::Interrupted(_)), "{error}");
    let mut epochs = Vec::new();
    broken.finish(&false.into(), |progress| epochs.extend(progress.finished.clone())).unwrap();
    assert_eq!(epochs, broken.history()[1..]);
    assert_eq!(finished(broken), finished(run(&task, &adam, &options).unwrap()));
}

#[test]
fn a_checkpoint_is_refused_if_a_setting_without_a_flag_has_changed() {
    let task = task();
    let folder = tempfile::tempdir().unwrap();
    let options =
        RunOptions { checkpoint: Some(folder.path().join("run")), resume: true, ..RunOptions::default() };
    let adam = Training::new(Optimizer::Adam, 0.05);
    finished(run(&task, &adam, &options).unwrap());
    let error = run(&task, &Training { betas: [0.5, 0.9], ..adam }, &options).unwrap_err();
    assert!(error.to_string().contains("betas was not given, and is now 0.5 0.9"), "{error}");
}
