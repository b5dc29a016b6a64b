//! What all commands share: wrong usage, help, the choice of device, and closed pipes.

use serde_json::json;

use crate::harness::{Folder, GRAD, Outcome, assert_has, each};

#[test]
fn wrong_usage_exits_with_2_and_names_the_mistake() {
    let folder = Folder::with_case("digits-mlp");
    for (words, part) in [
        ("", "subcommand"),
        ("gradd", "gradd"),
        ("grad model.onnx --input input.npy --loss mse", "--target"),
        ("grad model.onnx --input input.npy --target target.npy", "--loss"),
        ("grad model.onnx --input input.npy --target target.npy --loss hinge", "cross-entropy"),
        ("grad model.onnx --input input.npy --output-grad target.npy --loss mse", "--output-grad"),
        ("grad mnist --input input.npy --target target.npy --loss mse", "workload"),
        ("inspect mnist --terms 0", "--terms"),
        ("inspect mnist --terms 2 --schedule substitution", "--schedule substitution"),
        ("inspect mnist --kernels-for quantum", "integrated"),
        ("inspect mnist --memory-limit 5parsecs", "MiB"),
        ("inspect mlp:widht=8,depth=2", "unknown key \"widht\""),
        ("inspect mlp:width=8,width=9,depth=2", "twice"),
        ("inspect mlp:8,width=8,depth=2", "either"),
        ("inspect mlp:8,0", "\"0\""),
        ("inspect residual:width=8", "depth"),
        ("inspect resnet:8", "mlp, residual"),
        ("bench mnist --batch 8,0", "--batch"),
        ("bench --weights w", "MODEL"),
    ] {
        folder.assert_fails(words, 2, &[part]);
    }
}

#[test]
fn without_json_a_failure_is_one_line_on_standard_error() {
    let Outcome { status, stdout, stderr } = Folder::new().run("inspect absent.onnx");
    assert_eq!((status, &*stdout, stderr.lines().count()), (Some(1), "", 1));
    assert!(stderr.starts_with("error: absent.onnx: "), "{stderr}");
}

#[test]
fn the_help_has_an_example_for_each_command() {
    let folder = Folder::new();
    for command in ["demo", "devices", "inspect", "grad", "train", "predict", "bench"] {
        for words in ["--help".to_owned(), format!("{command} --help")] {
            assert_has(&folder.text(&words), &["Examples:", &format!("\n  nilgrad {command}")]);
        }
    }
    assert!(folder.json("--help")["help"].is_string());
}

#[test]
fn each_listed_device_can_be_chosen() {
    let folder = Folder::with_case("digits-mlp");
    let devices = &folder.json("devices")["devices"];
    let ids = each(devices, "id");
    assert_eq!((&ids[0], ids.as_array().unwrap().last()), (&json!("0"), Some(&json!("cpu"))));
    for device in devices.as_array().unwrap() {
        let report = folder.json(&format!("{GRAD} --device {}", device["id"].as_str().unwrap()));
        assert_eq!((&report["device"], &report["backend"]), (&device["name"], &device["backend"]));
    }
}

#[test]
fn each_device_passes_for_each_kind_of_kernel() {
    for device in Folder::new().json("devices --check")["devices"].as_array().unwrap() {
        assert_eq!(
            each(&device["checks"], "kind"),
            json!(["map", "fold", "product", "convolution", "chain", "scatter"])
        );
        assert_eq!(each(&device["checks"], "fault"), json!([null, null, null, null, null, null]));
    }
}

#[test]
fn without_an_adapter_only_the_defaults_fall_to_the_cpu() {
    let folder = Folder::with_case("digits-mlp");
    let run =
        |words: &str| Outcome::of(folder.command(words).arg("--json").env("WGPU_ADAPTER_NAME", "abacus"));
    for words in [GRAD, "bench mlp:4 --steps 1"] {
        let outcome = run(words);
        assert_eq!(outcome.json(0)["backend"], "cpu");
        assert_has(&outcome.stderr, &["note: ", "CPU path"]);
        for device in ["gpu", "hardware"] {
            assert_has(
                run(&format!("{words} --device {device}")).json(1)["error"].as_str().unwrap(),
                &["adapter"],
            );
        }
    }
}

#[test]
fn a_closed_pipe_is_no_failure() {
    for words in ["inspect mnist --plan", "inspect mnist --json", "--help"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let outcome = Outcome::of(Folder::new().command(words).stdout(writer));
        assert_eq!((outcome.status, &*outcome.stderr), (Some(0), ""), "{words}");
    }
}

#[cfg(not(feature = "mpi"))]
#[test]
fn a_build_without_mpi_does_not_train_a_copy_in_each_of_a_launchers_processes() {
    let folder = Folder::with_case("digits-mlp");
    let train =
        "train model.onnx --input input.npy --target target.npy --loss cross-entropy --out m.onnx --json";
    let outcome = Outcome::of(folder.command(train).env("OMPI_COMM_WORLD_SIZE", "3"));
    assert_has(outcome.json(1)["error"].as_str().unwrap(), &["3 processes", "--features mpi"]);
    assert!(!folder.path("m.onnx").exists());
    assert_eq!(Outcome::of(folder.command(train).env("OMPI_COMM_WORLD_SIZE", "1")).json(0)["processes"], 1);
}
