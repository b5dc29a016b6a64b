//! What `train` does with no flag beside those that it needs.

use nilgrad::{Builder, Model};
use serde_json::{Value, json};

use crate::harness::{Folder, TRAIN, fixtures, number};

const SOFTMAX: &str =
    "train softmax-start.onnx --input softmax-x.npy --target softmax-y.npy --loss cross-entropy --device cpu";

fn with_softmax_model() -> Folder {
    Folder::with_copy_of(&fixtures().join("formats/runs-2"))
}

fn state(folder: &Folder, model: &str) -> Vec<f32> {
    let tensors = Model::load(folder.path(model)).unwrap().state_dict().unwrap();
    tensors.iter().flat_map(|(_, array)| array.values().to_vec()).collect()
}

#[test]
fn the_default_run_learns_a_small_table() {
    let folder = Folder::with_pets();
    let outcome = folder.run(&format!("{TRAIN} --device cpu --json"));
    let report = outcome.json(0);
    assert_eq!((&report["steps"], &report["training_accuracy"]), (&json!(2000), &json!(1.0)));
    assert!(
        number(&report["loss"]) < 0.2 && outcome.stderr.contains("epoch 2000/2000"),
        "{}",
        report["loss"]
    );
}

#[test]
fn a_model_that_ends_in_a_softmax_trains_in_training_mode_to_sure_answers() {
    let folder = with_softmax_model();
    for (out, flags) in [("a.onnx", ""), ("b.onnx", "--mode train")] {
        folder.json(&format!("{SOFTMAX} --epochs 150 --lr 0.05 --out {out} {flags}"));
    }
    assert_eq!(state(&folder, "a.onnx"), state(&folder, "b.onnx"));
    let outputs = &folder.json("predict a.onnx --input softmax-x.npy --device cpu")["outputs"];
    folder.json("predict a.onnx --input softmax-x.npy --device cpu --out p.csv");
    let mut surest: f64 = 0.0;
    for (row, cells) in folder.rows("p.csv")[1..].iter().enumerate() {
        for (class, cell) in cells[1..].iter().enumerate() {
            let shown: f64 = cell.parse().unwrap();
            assert!((shown - number(&outputs[row][class])).abs() < 1e-6);
            surest = surest.max(shown);
        }
    }
    assert!(surest > 0.95, "{surest}");
}

#[test]
fn a_model_that_ends_in_a_sigmoid_predicts_by_its_probability() {
    let folder = Folder::new();
    folder.write_model(&[0.1], &["Sigmoid"]);
    folder.write("t.csv", "x,y\n-2,no\n-1,no\n1,yes\n2,yes\n");
    let flags = "--input t.csv --target-column y --loss bce --out m.onnx --lr 0.1 --epochs 100 --device cpu";
    assert!(number(&folder.json(&format!("train model.onnx {flags}"))["loss"]) < 0.05);
    let answers = folder.json("predict m.onnx --input t.csv --device cpu");
    assert_eq!(answers["predictions"], json!(["no", "no", "yes", "yes"]));
}

#[test]
fn a_run_of_version_2_keeps_its_mode_its_epochs_and_its_loss() {
    let folder = with_softmax_model();
    let report = folder.json(&format!("{SOFTMAX} --batch 2 --out softmax.onnx --resume"));
    assert!((1.0..600.0).contains(&number(&report["first_step"])) && report["epochs"] == 10);
    let [got, want] = ["softmax.onnx", "softmax-end.onnx"].map(|model| state(&folder, model));
    assert!(got.len() == want.len() && got.iter().zip(want).all(|(a, b)| (a - b).abs() < 1e-5));
}

#[test]
fn a_finished_model_is_not_replaced_by_a_resume_or_by_a_run_that_diverges() {
    let folder = Folder::with_pets();
    let words = format!("{TRAIN} --device cpu --epochs 1");
    folder.json(&format!("{words} --resume"));
    let finished = folder.read("m.onnx");
    for flags in ["--resume", "--resume --force"] {
        folder.assert_fails(
            &format!("{words} {flags}"),
            1,
            &["no m.onnx.checkpoint", "would replace m.onnx"],
        );
    }
    folder.assert_fails(&format!("{words} --lr 1000"), 1, &["has diverged", "No model is written", "--lr"]);
    assert!(folder.read("m.onnx") == finished);
}

#[test]
fn the_default_batch_gives_way_where_batch_norm_has_no_room() {
    let folder = with_softmax_model();
    let words = format!("{SOFTMAX} --epochs 1 --out m.onnx");
    let whole = number(&folder.json(&words)["device_bytes"]) as usize;
    let words = format!("{words} --memory-limit {}", whole * 3 / 4);
    let report = folder.json(&words);
    assert!([32, 64].map(Value::from).contains(&report["batch"]), "{}", report["batch"]);
    folder.assert_fails(&format!("{words} --batch 120"), 1, &["whole batch", "lower --batch"]);
}

#[test]
fn a_later_run_removes_the_draft_of_one_that_was_killed() {
    let folder = Folder::with_pets();
    folder.write(".nilgrad-x7Gq2B", "half a checkpoint");
    folder.json(&format!("{TRAIN} --device cpu --epochs 1"));
    assert!(!folder.path(".nilgrad-x7Gq2B").exists());
}

#[test]
fn a_built_model_with_the_operators_of_other_domains_trains() {
    let mut b = Builder::new(0);
    let x = b.input("x", &[1]);
    let scaled = b.op(
        "Scaler",
        &[x],
        &[("offset", [1.0_f32].as_slice().into()), ("scale", [0.5_f32].as_slice().into())],
    );
    let first = b.linear("first", scaled, 1);
    let still = b.op("Detach", &[first], &[]);
    let table = b.parameter("table", nilgrad::Array::from_fn([3, 1], |at| at as f32));
    let settings = [("resolutions", [2_i64].as_slice().into()), ("table_size", 4.into())];
    let y = b.op("HashGrid", &[still, table], &settings);
    let folder = Folder::new();
    b.finish(y).unwrap().save(folder.path("model.onnx")).unwrap();
    folder.write("t.csv", "x,y\n1,5\n2,6\n");
    let report = folder.json("grad model.onnx --input t.csv --target-column y --loss mse --device cpu");
    let norms = report["gradients"]
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| (&entry["name"], number(&entry["norm"]) > 0.0));
    assert_eq!(
        json!(Vec::from_iter(norms)),
        json!([["first.weight", false], ["first.bias", false], ["table", true]])
    );
}
