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
    assert_has(&outcome.stderr, &["left out 1 row with no target", "\"name\": left out", "59 rows"]);
    folder.write("new.csv", "age,coat\n,down\n2,fur\n1,scales\n");
    let outcome = folder.run("predict m.onnx --input new.csv --json");
    assert_eq!(outcome.json(0)["predictions"].as_array().unwrap()[..2], ["bird", "cat"]);
    assert_has(&outcome.stderr, &["no category \"scales\""]);
}

#[test]
fn an_encoding_can_be_given_and_a_wrong_one_is_noticed() {
    let folder = with_table("town,y", |at| ["Łódź,a", "Gdańsk,b"][at % 2].to_owned());
    folder.json(&format!("{TRAIN} --loss cross-entropy"));
    folder.write("old.csv", b"town\n\xa3\xf3d\x9f\nGda\xf1sk\n");
    let predict = "predict m.onnx --input old.csv --device cpu --encoding";
    assert_eq!(folder.json(&format!("{predict} windows-1250"))["predictions"], json!(["a", "b"]));
    folder.assert_fails(&format!("{predict} latin1"), 1, &["unknown to the model", "£ódŸ", "--encoding"]);
    folder.assert_fails(&format!("{predict} polish"), 2, &["--encoding polish is unknown"]);
    folder.write("new.csv", "town,y\nOpole,a\n");
    folder.assert_fails(&format!("{TRAIN} --loss cross-entropy --test-input new.csv"), 1, &["Opole"]);
}

#[test]
fn tables_with_no_key_need_as_many_rows() {
    let folder = with_table("a", |at| format!("{at}.5"));
    folder.write("y.csv", "y\n1\n");
    folder.assert_fails(&format!("{TRAIN} --target y.csv --loss mse"), 1, &["60 inputs, but 1 targets"]);
}

#[test]
fn the_flags_settle_what_a_table_leaves_open() {
    let folder = with_table("tick,y", |at| format!("{at},{}", ["a", "A", "N/A"][at / 20]));
    let train = format!("{TRAIN} --loss cross-entropy --keep-column tick");
    let classes = |flags: &str| folder.json(&format!("{train} {flags}"))["classes"].clone();
    assert_eq!(classes("--letter-case keep --missing-target N/A"), json!(["A", "a"]));
    assert_eq!(classes("--letter-case ignore --missing-target="), json!(["N/A", "a"]));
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
