//! `nilgrad tune` and its cache.

use serde_json::{Value, json};

use crate::harness::{Folder, number};

const MODEL: &str = "mlp:8 --batch 256 --kernels-for integrated --device gpu";

#[test]
fn the_cache_steers_later_runs_unless_it_is_damaged_or_stale() {
    let folder = Folder::new();
    let dispatches = || {
        let report = folder.json(&format!("bench {MODEL} --steps 1 --check"));
        number(&report["results"][0]["dispatches"])
    };
    let untuned = dispatches();
    let report = folder.json(&format!("tune {MODEL}"));
    assert_eq!((&report["tuning"]["candidates"], &report["tuning"]["rejected"]), (&json!(15), &json!(0)));

    // Which candidates win is up to the clock, so the test puts a choice of its own in their place.
    let file = report["cache"].as_str().unwrap();
    let mut saved: Value = serde_json::from_slice(&folder.read(file)).unwrap();
    saved["choices"] = json!({ "integrated chains up to 256 rows": 0 });
    folder.write(file, saved.to_string());
    assert!(dispatches() > untuned);

    folder.write(file, &saved.to_string()[..40]);
    assert_eq!(dispatches(), untuned);
    saved["made_for"][3] = json!("an older driver");
    folder.write(file, saved.to_string());
    assert_eq!(dispatches(), untuned);
}
