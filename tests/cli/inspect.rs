//! `nilgrad inspect`, and through it the recipes and workloads.

use serde_json::json;

use crate::harness::{Folder, Outcome, assert_has, each, number};

#[test]
fn a_model_is_described_without_any_adapter() {
    let folder = Folder::with_case("residual");
    let mut command = folder.command("inspect model.onnx --batch 7 --json");
    let report = Outcome::of(command.env("WGPU_ADAPTER_NAME", "abacus")).json(0);
    let got = ["batch", "weight_depth", "single_path", "schedule"].map(|key| report[key].clone());
    assert_eq!(got, [json!(7), json!(14), json!(false), json!("substitution")]);
    assert_eq!(report["dispatches"], report["plan"].as_array().unwrap().len());
    assert!(number(&report["device_bytes"]) > 0.0);
}

#[test]
fn shared_parameters_are_pointed_out() {
    assert_has(&Folder::with_case("shared-weights").text("inspect model.onnx"), &[", used ", " times"]);
}

#[test]
fn the_workloads_have_their_stated_sizes() {
    let workloads = [
        ("tiny", 16_384, 4, 958.0),
        ("mnist", 128, 3, 129.0),
        ("wide", 512, 4, 11_811.0),
        ("deep", 64, 128, 201.0),
    ];
    for (name, batch, depth, mflop) in workloads {
        let report = Folder::new().json(&format!("inspect {name}"));
        assert_eq!((&report["batch"], &report["weight_depth"]), (&json!(batch), &json!(depth)), "{name}");
        assert_eq!((number(&report["flops"]) / 1e6).round(), mflop, "{name}");
    }
}

#[test]
fn a_recipes_ends_come_from_its_keys_or_its_widths() {
    let shapes =
        |recipe: &str| each(&Folder::new().json(&format!("inspect {recipe}"))["parameters"], "shape");
    assert_eq!(shapes("mlp:6,4"), json!([[6, 6], [6], [4, 6], [4], [4, 4], [4]]));
    assert_eq!(shapes("mlp:6,inputs=3,outputs=2"), json!([[6, 3], [6], [2, 6], [2]]));
    assert_eq!(shapes("mlp:width=5,depth=2"), shapes("mlp:5,5"));
    assert_eq!(shapes("residual:width=4,depth=1,outputs=2"), json!([[4, 4], [4], [4, 4], [4], [2, 4], [2]]));
}

#[test]
fn the_plan_lists_the_sweeps_that_the_flags_leave() {
    let folder = Folder::new();
    assert_has(&folder.text("inspect mnist --plan"), &["0  fc3", "2  fc1", "Dispatches, with their kernels"]);
    assert_eq!(folder.json("inspect mnist --terms 2")["layers_by_sweep"], json!([["fc3"], ["fc2"]]));
    assert_eq!(folder.json("inspect mnist --params fc3.*")["layers_by_sweep"], json!([["fc3"]]));
}

#[test]
fn long_lists_are_abridged_as_text_and_whole_as_json() {
    let folder = Folder::new();
    let text = folder.text("inspect deep");
    assert_has(&text, &["block1.weight", "more (--json has them all)", "block128.bias"]);
    assert!(text.lines().count() < 50, "{text}");
    assert_eq!(folder.json("inspect deep")["parameters"].as_array().unwrap().len(), 256);
}

#[test]
fn each_dumped_kernel_is_complete_wgsl() {
    for class in ["discrete", "integrated", "software"] {
        let folder = Folder::new();
        let report = folder.json(&format!("inspect mnist --kernels-for {class} --dump-wgsl new/kernels"));
        assert_eq!(report["kernels_for"], class);
        let files = report["wgsl_files"].as_array().unwrap();
        assert!(!files.is_empty());
        for file in files {
            let source = String::from_utf8(folder.read(file.as_str().unwrap())).unwrap();
            assert_eq!(naga::front::wgsl::parse_str(&source).unwrap().entry_points.len(), 1, "{file}");
        }
    }
}
