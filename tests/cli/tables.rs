//! `train` on tables as they are published: their labels, their gaps and their units.

use serde_json::json;

use crate::harness::{Folder, assert_has, fixtures, number};

const TRAIN: &str =
    "train mlp:8 --input t.csv --target-column y --out m.onnx --device cpu --lr 0.02 --epochs 100";

fn with_table(header: &str, row: impl Fn(usize) -> String) -> Folder {
    let folder = Folder::new();
    folder.write("t.csv", format!("{header}\n{}", String::from_iter((0..60).map(|at| row(at) + "\n"))));
    folder
}

#[test]
fn a_saved_model_reads_text_and_gaps_as_its_training_did() {
    let row = |at: usize| {
        format!(
            "pet {at},{},{},{}",
            ["fur", "down"][at % 2],
            ["1", "2", "NA"][at % 3],
            if at == 7 { "" } else { ["cat", "bird"][at % 2] }
        )
    };
    let folder = with_table("name,coat,age,y", row);
    let outcome = folder.run(&format!("{TRAIN} --loss cross-entropy"));
    assert_has(
        &outcome.stderr,
        &["left out 1 row with no target", "\"name\": left out", "filled 20 missing cells", "59 rows"],
    );
    folder.write("new.csv", "age,coat\n,down\n2,fur\n1,scales\n");
    let outcome = folder.run("predict m.onnx --input new.csv --json");
    assert_eq!(outcome.json(0)["predictions"].as_array().unwrap()[..2], ["bird", "cat"]);
    assert_has(&outcome.stderr, &["no category \"scales\"", "filled 1 missing cell"]);
}

#[test]
fn numbers_are_names_of_classes_unless_they_run_from_0() {
    for (labels, loss, outputs) in [
        ([200, 404], "cross-entropy", 2),
        ([-1, 1], "cross-entropy", 2),
        ([-1, 1], "bce", 1),
        ([0, 2], "cross-entropy", 3),
    ] {
        let folder = with_table("a,y", |at| format!("{},{}", at % 2, labels[at % 2]));
        assert_eq!(folder.json(&format!("{TRAIN} --loss {loss} --test-input t.csv"))["test_accuracy"], 1.0);
        let answers = folder.json("predict m.onnx --input t.csv");
        assert_eq!(answers["shape"], json!([60, outputs]));
        assert_eq!(answers["predictions"].as_array().unwrap()[..2], labels);
        assert!(
            number(
                &folder.json(&format!("grad m.onnx --input t.csv --target-column y --loss {loss}"))["loss"]
            ) < 0.1
        );
    }
}

#[test]
fn a_regression_fits_alike_in_any_units() {
    for flags in ["--loss mse", "--loss mse --optimizer sgd", "--loss huber", "--loss l1 --optimizer sgd"] {
        let misses = [2.0, 2e-6, 5e4].map(|factor| {
            let folder = with_table("a,y", |at| format!("{},{:e}", at % 20, factor * (at % 20) as f64));
            1.0 - number(&folder.json(&format!("{TRAIN} {flags} --batch 8"))["training_r_squared"])
        });
        assert!(
            misses.iter().all(|miss| *miss < 0.01 && (miss - misses[0]).abs() < 1e-3),
            "{flags}: {misses:?}"
        );
    }
}

#[test]
fn runs_that_began_with_version_1_resume_to_their_own_end() {
    let folder = Folder::with_copy_of(&fixtures().join("formats/runs-1"));
    for (name, loss) in [("code", "cross-entropy"), ("grams", "mse")] {
        let flags = format!(
            "--target-column {name} --loss {loss} --out {name}.onnx --batch 1 --epochs 100 --device cpu"
        );
        let report = folder.json(&format!("train mlp:2 --input t.csv {flags} --resume"));
        assert!((1.0..2000.0).contains(&number(&report["first_step"])));
        let outputs =
            |model: &str| folder.json(&format!("predict {model}.onnx --input t.csv"))["outputs"][0].clone();
        let [got, want] =
            [name, &format!("{name}-end")].map(|model| outputs(model).as_array().unwrap().clone());
        assert_eq!(got.len(), want.len());
        assert!(
            got.iter()
                .zip(&want)
                .all(|(a, b)| (number(a) - number(b)).abs() < 1e-3 * (1.0 + number(b).abs())),
            "{name}"
        );
    }
}
