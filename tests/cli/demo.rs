//! `nilgrad demo`.

use serde_json::json;

use crate::harness::{Folder, assert_has, each, number};

#[test]
fn on_the_gpu_the_series_ends_in_an_exact_zero_and_the_check_passes() {
    let report = Folder::new().json("demo");
    assert_ne!(report["backend"], "cpu");
    assert_eq!(each(&report["terms"], "layers"), json!([["fc4"], ["fc3"], ["fc2"], ["fc1"], []]));
    let norms: Vec<f64> = each(&report["terms"], "norm").as_array().unwrap().iter().map(number).collect();
    assert!(norms[..4].iter().all(|&norm| norm > 0.0) && norms[4] == 0.0, "{norms:?}");
    assert_eq!(report["check"]["passed"], true);
    assert_eq!(each(&report["times"], "backend"), json!([report["backend"], "cpu"]));
}

#[test]
fn the_text_credits_the_data_and_explains_the_system() {
    let text = Folder::new().text("demo --device cpu");
    assert_has(&text, &["Alpaydin", "CC BY 4.0", "(I − B) X* = G", "B⁴G", "exactly 0", "passed"]);
}
