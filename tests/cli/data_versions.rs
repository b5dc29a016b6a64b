//! Models and runs of each version of `nilgrad.data` keep reading their tables and images as they did.

use std::fs;

use nilgrad::data::{Files, Notices};
use nilgrad::fit::{ModelSource, Run, RunOptions, Task};
use nilgrad::{Device, Loss, Optimizer, Options, Training};

use crate::harness::{Folder, fixtures, number};

/// Each run's name, its data, and the inputs whose answers are kept. Today's rules read all of them otherwise.
const RUNS: [(&str, &str, &str); 4] = [
    (
        "table-cells",
        "--input table-old.csv --target-column y --loss cross-entropy --test-input table-old.csv",
        "table-old.csv",
    ),
    (
        "table-pairs",
        "--input table-inputs.csv --target table-targets.csv --target-column y --loss mse",
        "table-inputs.csv",
    ),
    ("images-numbered", "--input numbered --target images-targets.csv --loss mse", "numbered"),
    ("images-split", "--input split --loss cross-entropy", "numbered"),
];

fn with_runs() -> Folder {
    let folder = Folder::with_copy_of(&fixtures().join("formats/runs-2"));
    for part in ["numbered", "split/training_set/a", "split/test_set/a"] {
        fs::create_dir_all(folder.path(part)).unwrap();
        for number in [1, 2, 10] {
            folder.write(&format!("{part}/{number}.png"), folder.read(&format!("images-{number}.png")));
        }
    }
    folder
}

#[track_caller]
fn assert_answers(folder: &Folder, model: &str, input: &str, expected: &str) {
    folder.text(&format!("predict {model} --input {input} --device cpu --out answers.csv"));
    let [got, want] = ["answers.csv", expected].map(|file| folder.rows(file).concat());
    let agrees = |(got, want): (&String, &String)| match (got.parse::<f64>(), want.parse::<f64>()) {
        (Ok(got), Ok(want)) => (got - want).abs() < 1e-4 * (1.0 + want.abs()),
        _ => got.replace('\\', "/") == *want,
    };
    assert!(got.len() == want.len() && got.iter().zip(&want).all(agrees), "{model}: {got:?} is not {want:?}");
}

#[test]
fn earlier_models_answer_as_they_did() {
    let folder = with_runs();
    for (name, _, input) in RUNS {
        assert_answers(&folder, &format!("{name}-end.onnx"), input, &format!("{name}-end.csv"));
    }
}

#[test]
fn runs_that_began_with_version_2_read_their_data_as_they_did() {
    let folder = with_runs();
    for (name, data, input) in RUNS {
        let flags = "--batch 1 --epochs 12 --lr 0.02 --device cpu --resume";
        let report = folder.json(&format!("train mlp:3 {data} {flags} --out {name}.onnx"));
        assert!(number(&report["first_step"]) > 0.0);
        assert_answers(&folder, &format!("{name}.onnx"), input, &format!("{name}-end.csv"));
    }
}

#[test]
fn the_library_reads_a_task_again_for_an_earlier_run() {
    let folder = with_runs();
    let notices = Notices::new(|_| ());
    let mut files = Files::new(folder.path("table-inputs.csv"));
    files.target = Some(folder.path("table-targets.csv"));
    files.target_column = Some("y".to_owned());
    let mut source = ModelSource::parse("mlp:3").unwrap();
    source.standardise = true;
    let task = Task::load(&source, &files, Loss::Mse, &notices).unwrap();
    let mut plan = RunOptions::default();
    plan.epochs = 12;
    plan.checkpoint = Some(folder.path("table-pairs.onnx.checkpoint"));
    plan.resume = true;
    let device = Device::select("cpu").unwrap();
    let adam = Training::new(Optimizer::Adam, 0.02);
    let mut run = Run::new(&device, &task, &Options::new(Loss::Mse, 1), &adam, &plan, &notices).unwrap();
    run.finish(&false.into(), |_| ()).unwrap();
    run.model().unwrap().save(folder.path("m.onnx")).unwrap();
    assert_answers(&folder, "m.onnx", "table-inputs.csv", "table-pairs-end.csv");
}

#[test]
fn a_model_of_version_3_answers_as_it_did() {
    let folder = Folder::with_copy_of(&fixtures().join("formats/data-3"));
    assert_answers(&folder, "table.onnx", "table.csv", "answers.csv");
}
