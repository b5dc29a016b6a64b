//! Real architectures, with tokens, several inputs and outputs, and open lengths, through every command.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::harness::{Folder, assert_has, each, fixtures, number};

const INPUT: &str = "model.onnx --input inputs.safetensors";

fn all_models() -> Vec<PathBuf> {
    let entries = std::fs::read_dir(fixtures().join("models")).unwrap().map(|entry| entry.unwrap().path());
    let folders = Vec::from_iter(entries.filter(|path| path.is_dir()));
    assert!(!folders.is_empty());
    folders
}

fn with_model(name: &str) -> Folder {
    Folder::with_copy_of(&fixtures().join("models").join(name))
}

/// The model, its inputs and its loss.
fn problem(folder: &Folder) -> String {
    match folder.path("target.npy").exists() {
        true => format!("{INPUT} --target target.npy --loss cross-entropy"),
        false => format!("{INPUT} --output-grad output-grads.safetensors"),
    }
}

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

#[track_caller]
fn assert_gives_the_modules_gradients(folder: &Folder, flags: &str, what: &str) {
    let report = folder.json(&format!("grad {} --out g {flags}", problem(folder)));
    let case: Value = serde_json::from_slice(&folder.read("case.json")).unwrap();
    let error = (number(&report["loss"]) - number(&case["loss_value"])).abs();
    assert!(error <= 1e-4 * number(&case["loss_scale"]), "{what}: the loss is off by {error}");
    let got = folder.tensors("g");
    let want = folder.tensors("gradients.safetensors");
    let largest = want.values().map(|(_, values)| norm(values.iter().copied())).fold(0.0, f64::max);
    for (name, (shape, want)) in &want {
        assert_eq!(&got[name].0, shape, "{what}: {name}");
        let error = norm(got[name].1.iter().zip(want).map(|(a, b)| a - b));
        // Some are 0 but for rounding, as a key's bias in attention is.
        assert!(
            error <= 1e-4 * (norm(want.iter().copied()) + 0.01 * largest),
            "{what}: {name} is off by {error}"
        );
    }
}

#[test]
fn every_model_gives_its_modules_gradients_under_both_schedules() {
    for path in all_models() {
        for flags in ["--schedule substitution --check", "--schedule neumann", "--memory-limit 2MiB"] {
            let what = format!("{} with {flags}", path.display());
            assert_gives_the_modules_gradients(
                &Folder::with_copy_of(&path),
                &format!("--device cpu {flags}"),
                &what,
            );
        }
    }
}

#[test]
fn tokens_graphs_and_masked_attention_give_them_on_the_gpu() {
    for name in ["ignored-labels", "message-passing", "attention-empty-row", "top-k-experts"] {
        assert_gives_the_modules_gradients(&with_model(name), "--device gpu --check", name);
    }
}

#[test]
fn every_model_can_be_inspected_timed_and_run() {
    for path in all_models() {
        let folder = Folder::with_copy_of(&path);
        let summary = folder.json("inspect model.onnx");
        let timed = folder.json("bench model.onnx --device cpu --steps 1 --batch 3 --check");
        assert_eq!(timed["check"]["passed"], true, "{}", path.display());
        folder.json(&format!("predict {INPUT} --device cpu --out y.npz"));
        // What has been written reads back under the outputs' names, and in their shapes.
        let report = folder.json(&format!("grad {INPUT} --device cpu --output-grad y.npz"));
        assert!(
            number(&report["loss"]) > 0.0 && summary["outputs"][0]["name"].is_string(),
            "{}",
            path.display()
        );
    }
}

#[test]
fn an_audit_of_any_model_agrees_with_its_gradients_and_with_a_cut_series() {
    for path in all_models() {
        let folder = Folder::with_copy_of(&path);
        let what = path.display();
        let [audit, full, cut] = ["audit", "grad --out full", "grad --out cut --terms 2"]
            .map(|command| folder.json(&format!("{command} {} --device cpu", problem(&folder))));
        assert_eq!(audit["nilpotency_index"], full["weight_depth"], "{what}");
        assert_eq!(audit["term_norms"].as_array().unwrap().last().unwrap(), 0.0, "{what}");
        assert_eq!(each(&audit["parameters"], "name"), each(&cut["gradients"], "name"), "{what}");
        let [full, cut] = ["full", "cut"]
            .map(|name| Vec::from_iter(folder.tensors(name).into_values().flat_map(|(_, values)| values)));
        let want = norm(full.iter().zip(&cut).map(|(a, b)| a - b)) / norm(full.into_iter());
        let got = audit["truncation_errors"].get(2).map_or(0.0, number);
        assert!((got - want).abs() < 1e-3, "{what}: {got}, not {want}");
    }
}

#[test]
fn training_lowers_the_loss_of_tokens_and_of_a_graph_and_keeps_every_output() {
    for name in ["ignored-labels", "soft-labels", "message-passing", "vae"] {
        let folder = with_model(name);
        let outputs = each(&folder.json("inspect model.onnx")["outputs"], "name");
        let output = outputs[0].as_str().unwrap();
        let goal = match folder.path("target.npy").exists() {
            true => "--target target.npy --loss cross-entropy".to_owned(),
            false => format!("--target output-grads.safetensors:{output} --loss mse --output {output}"),
        };
        let data = format!("--input inputs.safetensors {goal} --device cpu");
        folder.json(&format!("train model.onnx {data} --epochs 30 --lr 0.01 --out m.onnx"));
        let [before, after] = ["model.onnx", "m.onnx"]
            .map(|model| number(&folder.json(&format!("grad {model} {data}"))["loss"]));
        assert!(after < 0.9 * before, "{name}: {before} has become {after}");
        assert_eq!(each(&folder.json("inspect m.onnx")["outputs"], "name"), outputs);
    }
}

#[test]
fn inputs_can_come_from_a_file_each_and_a_wrong_name_is_refused() {
    let folder = with_model("bert");
    let names = each(&folder.json("inspect model.onnx")["inputs"], "name");
    let flags = Vec::from_iter(
        names
            .as_array()
            .unwrap()
            .iter()
            .map(|name| format!("--input {0}=inputs.safetensors:{0}", name.as_str().unwrap())),
    );
    let grad = |flags: &[String]| {
        format!("grad model.onnx {} --output-grad output-grads.safetensors --device cpu", flags.join(" "))
    };
    let whole = folder.json(&grad(&["--input inputs.safetensors".to_owned()]));
    assert_eq!(folder.json(&grad(&flags))["gradients"], whole["gradients"]);
    folder.assert_fails(&grad(&flags[1..]), 1, &["\"input_ids\" is missing"]);
    folder.assert_fails(&grad(&[&flags[..], &flags[..1]].concat()), 1, &["given twice"]);
    folder.assert_fails(
        &grad(&["--input ids=inputs.safetensors:input_ids".to_owned()]),
        1,
        &["no input \"ids\""],
    );
    folder.assert_fails(
        &grad(&["--input inputs.safetensors:input_ids".to_owned()]),
        1,
        &["NAME=FILE", "input_ids"],
    );
}

#[test]
fn several_outputs_need_a_choice_for_a_table_or_a_loss() {
    let folder = with_model("vae");
    folder.assert_fails(&format!("predict {INPUT} --device cpu"), 2, &["--output", "Y.npz"]);
    folder.assert_fails(&format!("predict {INPUT} --output nothing"), 1, &["no output \"nothing\""]);
    folder.write_tensor("y", "y", &[1], &[0.0]);
    folder.assert_fails(&format!("grad {INPUT} --target y --loss mse"), 2, &["--output"]);
}

#[test]
fn dim_sets_a_length_where_there_is_no_data() {
    let folder = with_model("gpt2");
    let lengths = folder.json("inspect model.onnx")["lengths"].clone();
    let name = lengths.as_object().unwrap().keys().next().unwrap();
    let report = folder.json(&format!("inspect model.onnx --dim {name}=5"));
    assert_eq!((&report["lengths"][name], &report["output"]["shape"][0]), (&json!(5), &json!(5)));
    assert_has(&folder.text("inspect model.onnx"), &["Input: input_ids, integer [", "Lengths: any"]);
    folder.assert_fails("inspect model.onnx --dim width=5", 1, &["no length \"width\"", name]);
}

#[test]
fn an_audit_attributes_the_output_to_each_token() {
    for name in ["bert", "text-cnn"] {
        let folder = with_model(name);
        let report = folder.json(&format!("audit {} --html a.html --device cpu", problem(&folder)));
        let all = &report["attributions"];
        let sum: f64 = all["integrated_gradients"].as_array().unwrap().iter().map(number).sum();
        let sizes: f64 = all["integrated_gradients_size"].as_array().unwrap().iter().map(number).sum();
        assert!(sizes > 0.0 && (sum - number(&all["output_change"])).abs() <= 0.02 * sizes, "{name}: {all}");
        assert_has(&String::from_utf8(folder.read("a.html")).unwrap(), &["\"tokens\":[\""]);
    }
}

#[test]
fn adapters_apart_give_the_merged_model_also_with_a_tied_embedding() {
    let folder = with_model("gpt2");
    let shape = folder.json(&format!("predict {INPUT} --device cpu --out y.npy"))["shape"].clone();
    let [rows, length] = [0, 1].map(|axis| number(&shape[axis]) as usize);
    folder.write_tensor("labels", "y", &[rows, length], &vec![1.0; rows * length]);
    let flags = "--target labels --loss cross-entropy --lora 2 --lr 0.05 --adapters apart --out m.onnx";
    folder.json(&format!("train {INPUT} {flags} --device cpu"));
    let [merged, apart] = ["m.onnx", "model.onnx --weights apart"].map(|model| {
        let report = folder.json(&format!("predict {model} --input inputs.safetensors --device cpu"));
        Vec::from_iter(report["outputs"][0].as_array().unwrap().iter().map(number))
    });
    assert!(norm(merged.iter().zip(&apart).map(|(a, b)| a - b)) <= 1e-4 * norm(merged.into_iter()));
}
