//! `nilgrad grad`, against PyTorch's gradients and ones worked out by hand.

use serde_json::{Value, json};

use crate::harness::{Folder, GRAD, Tensors, assert_close, assert_has, each, number};

const PETS: &str = "mass;kind;legs\n4,5;cat;4\n0,1;bird;2\n30,0;dog;4\n3,5;cat;4\n";

#[test]
fn both_devices_and_both_schedules_give_pytorchs_gradients() {
    let folder = Folder::with_case("residual");
    let case: Value = serde_json::from_slice(&folder.read("case.json")).unwrap();
    for (device, schedule) in [("gpu", "substitution"), ("cpu", "substitution"), ("cpu", "neumann")] {
        let report = folder
            .json(&format!("{GRAD} --input-grad --check --out g --device {device} --schedule {schedule}"));
        assert_close(&folder.tensors("g"), &folder.tensors("gradients.safetensors"));
        assert!((number(&report["loss"]) - number(&case["loss_value"])).abs() < 1e-5);
        assert_eq!(report["backend"] == "cpu", device == "cpu");
        assert_eq!((&report["schedule"], &report["sweeps"]), (&json!(schedule), &case["weight_depth"]));
        assert_eq!(report["check"]["passed"], true);
        assert!(report["device"].is_string() && report["check"]["worst_tensor"].is_string());
        assert!(number(&report["check"]["relative_error"]) <= 1e-4);
    }
}

#[test]
fn the_text_gives_the_loss_the_schedule_and_each_shape() {
    let text = Folder::with_case("digits-mlp").text(GRAD);
    assert_has(&text, &["Loss: 1.1236", "neumann, 3 sweeps", "0.weight  [32, 64]", "4.bias    [10]"]);
}

#[test]
fn terms_cuts_the_series() {
    let folder = Folder::with_case("residual");
    let report = folder.json(&format!("{GRAD} --terms 2 --out g"));
    assert_eq!((&report["schedule"], &report["sweeps"]), (&json!("neumann"), &json!(2)));
    assert_close(&folder.tensors("g"), &folder.tensors("gradients-2-terms.safetensors"));
}

#[test]
fn params_limits_the_gradients() {
    let folder = Folder::with_case("digits-mlp");
    let report = folder.json(&format!("{GRAD} --params 4.* --params 2.bias --out g"));
    assert_eq!(each(&report["gradients"], "name"), json!(["2.bias", "4.weight", "4.bias"]));
    let mut want = folder.tensors("gradients.safetensors");
    want.retain(|name, _| name.starts_with("4.") || name == "2.bias");
    assert_close(&folder.tensors("g"), &want);
}

#[test]
fn a_memory_limit_cuts_the_batch_and_keeps_the_gradients() {
    let folder = Folder::with_case("digits-mlp");
    let report = folder.json(&format!("{GRAD} --input-grad --out g --device gpu --memory-limit 64KiB"));
    assert!(number(&report["rows_at_once"]) < number(&report["batch"]));
    assert_close(&folder.tensors("g"), &folder.tensors("gradients.safetensors"));
}

#[test]
fn weights_replace_parameters_by_name() {
    let folder = Folder::new();
    folder.write_model(&[1.0, 1.0], &[]);
    folder.write_tensor("weights", "w", &[2, 1], &[3.0, -1.0]);
    folder.write("data.csv", "a,b,y\n2,1,1\n");
    let grad = "grad model.onnx --input data.csv --target-column y --loss mse";
    let loss = |flags| number(&folder.json(&format!("{grad} {flags}"))["loss"]);
    assert_eq!([loss(""), loss("--weights weights")], [4.0, 16.0]);
}

#[test]
fn an_output_gradient_seeds_the_sweeps() {
    let folder = Folder::new();
    folder.write_model(&[2.0, -1.0], &[]);
    folder.write("x.csv", "a,b\n1,2\n3,4\n");
    folder.write("seed.csv", "s\n10\n1\n");
    let report = folder.json("grad model.onnx --input x.csv --output-grad seed.csv --input-grad --out g");
    let want = Tensors::from([
        ("w".to_owned(), (vec![2, 1], vec![13.0, 24.0])),
        ("x".to_owned(), (vec![2, 2], vec![20.0, -10.0, 2.0, -1.0])),
    ]);
    assert_eq!(folder.tensors("g"), want);
    assert_eq!(number(&report["gradients"][0]["norm"]), 745_f64.sqrt());
}

#[test]
fn class_names_in_a_table_equal_their_numbers_in_a_file() {
    let folder = Folder::new();
    folder.write("pets.csv", PETS);
    folder.write("x.csv", "mass,legs\n4.5,4\n0.1,2\n30,4\n3.5,4\n");
    folder.write("numbers.csv", "kind\n1\n0\n2\n1\n");
    folder.write("names.csv", "kind\ncat\nbird\ndog\ncat\n");
    folder.write("one-hot.csv", "a,b,c\n0,1,0\n1,0,0\n0,0,1\n0,1,0\n");
    let grad = |data: &str| folder.json(&format!("grad mlp:5 --loss cross-entropy --input {data}"));
    let named = grad("pets.csv --target-column kind");
    assert_eq!(named["classes"], json!(["bird", "cat", "dog"]));
    assert_eq!(each(&named["gradients"], "shape"), json!([[5, 2], [5], [3, 5], [3]]));
    folder.write_tensor("vector", "y", &[4], &[1.0, 0.0, 2.0, 1.0]);
    folder.write_tensor("column", "y", &[4, 1], &[1.0, 0.0, 2.0, 1.0]);
    for target in ["numbers.csv", "names.csv", "one-hot.csv", "vector", "column"] {
        assert_eq!(grad(&format!("x.csv --target {target}"))["gradients"], named["gradients"], "{target}");
    }
}

#[test]
fn the_seed_decides_a_recipes_weights() {
    let folder = Folder::new();
    folder.write("pets.csv", PETS);
    let grad = "grad residual:width=4,depth=3 --input pets.csv --target-column kind --loss cross-entropy";
    let [first, again, other] = [1, 1, 2].map(|seed| folder.json(&format!("{grad} --seed {seed}")));
    assert_eq!(first, again);
    assert_ne!(first["loss"], other["loss"]);
}

#[test]
fn a_recipe_takes_and_gives_rows_with_several_axes() {
    let folder = Folder::new();
    folder.write_tensor("x", "x", &[2, 3, 4], &[0.5; 24]);
    folder.write_tensor("y", "y", &[2, 2, 3], &[1.0; 12]);
    let report = folder.json("grad mlp:5 --input x --target y --loss huber --input-grad --check");
    assert_eq!(each(&report["gradients"], "shape"), json!([[5, 12], [5], [6, 5], [6], [2, 3, 4]]));
}

#[test]
fn a_failed_check_exits_with_3_and_writes_nothing() {
    // In whichever order f32 adds three terms, in some row it loses the 1 beside a large one.
    let folder = Folder::new();
    folder.write_model(&[1.0; 3], &[]);
    folder.write("data.csv", "a,b,c,y\n1e9,1,-1e9,0\n1,1e9,-1e9,0\n1e9,-1e9,1,0\n");
    folder.write("g", "earlier");
    let grad = "grad model.onnx --input data.csv --target-column y --loss mse --check --out g --json";
    let outcome = folder.run(grad);
    assert_eq!(outcome.json(3)["check"]["passed"], false);
    assert_has(&outcome.stderr, &["g is not written"]);
    assert_eq!(folder.read("g"), b"earlier");
}

#[test]
fn second_derivatives_pass_the_check_and_a_wrong_direction_is_named() {
    let folder = Folder::with_case("digits-mlp");
    let plain = folder.json(&format!("{GRAD} --out g"));
    let eikonal = folder.json(&format!("{GRAD} --eikonal 2 --check"));
    assert!(eikonal["check"]["passed"] == true && number(&eikonal["loss"]) > number(&plain["loss"]));

    // Cross-entropy does not change when all logits move alike.
    folder.write_tensor("v", "4.bias", &[10], &[1.0; 10]);
    let level = folder.json(&format!("{GRAD} --direction v --device cpu"));
    let product = folder.json(&format!("{GRAD} --direction g --check"));
    let norm = |report: &Value| number(&report["gradients"][0]["norm"]);
    assert!(product["check"]["passed"] == true && norm(&level) < 1e-5 * norm(&product));

    folder.write_tensor("v", "5.bias", &[10], &[1.0; 10]);
    folder.assert_fails(&format!("{GRAD} --direction v"), 1, &["\"5.bias\", which is no parameter"]);
    assert_eq!(folder.json(&format!("{GRAD} --input-grad-only"))["gradients"].as_array().unwrap().len(), 1);
}
