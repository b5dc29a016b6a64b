//! `nilgrad bench`: what it reports, never how fast.

use serde_json::json;

use crate::harness::{Folder, assert_has, each, number};

#[test]
fn each_batch_size_is_timed_and_checked_on_both_devices() {
    let report = Folder::new().json("bench mlp:8 --batch 16,4 --steps 2 --check");
    let results = &report["results"];
    assert_eq!(each(results, "batch"), json!([4, 4, 16, 16]));
    let mut worst = 0.0_f64;
    for (result, on_cpu) in results.as_array().unwrap().iter().zip([false, true, false, true]) {
        assert_eq!((&result["model"], &result["steps"]), (&json!("mlp:8"), &json!(2)));
        assert_eq!((result["backend"] == "cpu", result["dispatches"] == 0), (on_cpu, on_cpu));
        for key in ["step_ms", "round_trip_ms", "first_gradient_ms", "gflops", "device_bytes"] {
            assert!(result[key].is_number(), "{key}");
        }
        assert_eq!(result["check"]["passed"], true);
        worst = worst.max(number(&result["check"]["relative_error"]));
    }
    assert_eq!(number(&report["check"]["relative_error"]), worst);
    assert_eq!(each(&report["gpu_wins_from"], "model"), json!(["mlp:8"]));
}

#[test]
fn the_text_has_a_verdict_and_says_when_the_adapter_is_software() {
    let folder = Folder::new();
    let text = folder.text("bench mlp:8 --batch 4,16 --steps 1");
    assert_has(&text, &["step ms", "round trip ms", "first gradient ms", "mlp:8: the GPU "]);
    let is_software = folder.json("devices")["devices"][0]["class"] == "software";
    assert_eq!(text.contains("This adapter is software"), is_software);
}

#[test]
fn without_a_model_the_four_workloads_run() {
    let report = Folder::new().json("bench --device cpu --batch 2 --steps 1");
    assert_eq!(each(&report["results"], "model"), json!(["tiny", "mnist", "wide", "deep"]));
}

#[test]
fn a_file_is_timed_with_the_series_flags() {
    let report = Folder::with_case("residual").json("bench model.onnx --device cpu --steps 1 --terms 2");
    assert_eq!(each(&report["results"], "sweeps"), json!([2]));
}

#[test]
fn a_failed_check_exits_with_3() {
    // Half of the random products are negative.
    let folder = Folder::new();
    folder.write_model(&[1.0], &["Log"]);
    let report = folder.run("bench model.onnx --device cpu --steps 1 --check --json").json(3);
    assert_eq!(report["check"]["passed"], false);
}

#[test]
fn a_profile_covers_every_dispatch_and_has_the_peaks() {
    let report = Folder::new().json("bench mlp:8 --batch 16 --steps 1 --device gpu --profile");
    let result = &report["results"][0];
    let profile = &report["results"][0]["profile"];
    let kernels = profile["kernels"].as_array().unwrap();
    assert_eq!(
        kernels.iter().map(|kernel| number(&kernel["dispatches"])).sum::<f64>(),
        number(&result["dispatches"])
    );
    assert!(kernels.iter().all(|kernel| ["ms", "gflops", "gbps"].iter().all(|key| kernel[key].is_number())));
    assert!(number(&profile["peak_gflops"]) > 0.0 && number(&profile["peak_gbps"]) > 0.0);
}
