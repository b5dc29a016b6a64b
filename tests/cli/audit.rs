//! `nilgrad audit`. `python/tests/browser/test_report.py` loads its HTML report in a browser.

use nilgrad::{Array, Builder};
use serde_json::{Value, json};

use crate::harness::{Folder, TRAIN, assert_has, each, number};

const PETS: &str = "--input pets.csv --target-column kind --loss cross-entropy --device cpu";

fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(number).collect()
}

#[test]
fn paths_and_truncation_errors_are_pytorchs() {
    for (case, device) in [
        ("pre-norm-residual", "cpu"),
        ("shared-weights", "cpu"),
        ("grouped-dilated", "cpu"),
        ("concat-skip", "gpu"),
    ] {
        let folder = Folder::with_case(case);
        let facts: Value = serde_json::from_slice(&folder.read("case.json")).unwrap();
        let loss = facts["loss"].as_str().unwrap();
        let report = folder.json(&format!(
            "audit model.onnx --input input.npy --target target.npy --loss {loss} --device {device}"
        ));
        assert_eq!(report["nilpotency_index"], facts["weight_depth"]);
        for key in ["path_norms", "truncation_errors"] {
            let got = numbers(&report[key]);
            let want = numbers(&facts[key]);
            let close =
                got.len() == want.len() && got.iter().zip(&want).all(|(a, b)| (a - b).abs() <= 1e-3 * b);
            assert!(close, "{case}: {key} are {got:?}, not {want:?}");
        }
    }
}

#[test]
fn a_trained_model_passes_strict_and_its_inputs_have_the_tables_names() {
    let folder = Folder::with_pets();
    folder.text(&format!("{TRAIN} --epochs 50 --lr 0.02 --device cpu"));
    let text = folder.text(&format!("audit m.onnx {PETS} --strict"));
    assert_has(
        &text,
        &["Findings: none", "single-path", "term 2 is exactly 0", "at most", "mass (", "height (", "fc2"],
    );
    let report = folder.json(&format!("audit m.onnx {PETS} --batch 7"));
    assert_eq!((&report["columns"], &report["batch"]), (&json!(["mass", "height"]), &json!(7)));
}

#[test]
fn a_finding_is_status_3_only_under_strict_and_the_files_are_still_written() {
    let folder = Folder::with_pets();
    let audit = format!("audit mlp:width=16,depth=24 {PETS}");
    assert_has(&folder.text(&audit), &["The gradient vanishes", "skip connections"]);
    let report = folder.run(&format!("{audit} --strict --json --html r.html --csv out")).json(3);
    assert_eq!(report["findings"][0]["kind"], "vanishing_gradient");
    assert_eq!(folder.rows("out/findings.csv")[1][0], "vanishing_gradient");
    assert!(folder.read("r.html").starts_with(b"<!doctype html>"));
}

#[test]
fn the_tables_hold_the_json_figures() {
    let folder = Folder::with_pets();
    let report = folder.json(&format!("audit residual:width=4,depth=2 {PETS} --csv out"));
    let column = |file: &str, name: &str| -> Vec<f64> {
        let rows = folder.rows(&format!("out/{file}.csv"));
        let at = rows[0].iter().position(|heading| heading.trim_start_matches('\u{feff}') == name).unwrap();
        rows[1..].iter().map(|row| row[at].parse().unwrap()).collect()
    };
    assert_eq!(column("terms", "truncation_error"), numbers(&report["truncation_errors"]));
    assert_eq!(column("layers", "sensitivity"), numbers(&each(&report["layers"], "sensitivity")));
    assert_eq!(column("parameters", "gradient_norm"), numbers(&each(&report["parameters"], "gradient_norm")));
    assert_eq!(
        column("inputs", "integrated_gradients"),
        numbers(&report["attributions"]["integrated_gradients"])
    );
    assert_eq!(column("summary", "amplification_bound"), [number(&report["amplification"]["bound"])]);
    assert_eq!(column("blocks", "from_index"), [1.0, 2.0, 3.0, 2.0, 3.0, 3.0]);
    assert_eq!(column("layer_terms", "k"), [1.0, 2.0, 3.0, 1.0, 2.0, 1.0, 0.0]);
}

#[test]
fn names_become_neither_markup_nor_formulas() {
    let folder = Folder::new();
    let mut b = Builder::new(0);
    let x = b.input("x", &[1]);
    let y = b.linear("=1+1</script><b>", x, 1);
    b.finish(y).unwrap().save(folder.path("model.onnx")).unwrap();
    folder.write("t.csv", "@SUM(A1)<!--,y\n1,2\n3,5\n");
    folder.text(
        "audit model.onnx --input t.csv --target-column y --loss mse --device cpu --csv . --html r.html",
    );
    assert_eq!(folder.rows("layers.csv")[1][1], "'=1+1</script><b>");
    assert_eq!(folder.rows("inputs.csv")[1][1], "'@SUM(A1)<!--");
    let page = String::from_utf8(folder.read("r.html")).unwrap();
    assert!(page.contains(r"=1+1\u003c/script>") && !page.contains("<b>") && !page.contains("<!--"));
}

#[test]
fn a_nan_is_a_finding_and_leaves_empty_cells() {
    let folder = Folder::new();
    folder.write_model(&[-1.0], &["Log"]);
    folder.write("t.csv", "x,y\n1,2\n3,5\n");
    let report = folder.json("audit model.onnx --input t.csv --target-column y --loss mse --csv out");
    assert_eq!((&report["loss"], &report["findings"][0]["kind"]), (&Value::Null, &json!("not_finite")));
    assert_eq!(folder.rows("out/layers.csv")[1][2], "");
}

#[test]
fn a_model_that_mixes_its_rows_and_has_no_weight_layer_is_audited() {
    let folder = Folder::new();
    let mut b = Builder::new(0);
    let x = b.input("x", &[2]);
    let gain = b.parameter("gain", Array::new([2], [2.0, -4.0]).unwrap());
    let scaled = b.mul(x, gain);
    let y = b.softmax(scaled, 1);
    // The builder refuses a softmax over the batch, so its axis is changed in the file.
    let mut bytes = b.finish(y).unwrap().to_onnx().unwrap();
    let axis = bytes.windows(6).position(|window| window == b"axis\x18\x01").unwrap();
    bytes[axis + 5] = 0;
    folder.write("model.onnx", bytes);
    folder.write("t.csv", "a,b\n0.1,0.2\n0.9,0.5\n0.4,0.1\n");
    assert_ne!(folder.json("inspect model.onnx --batch 3")["batch_reason"], Value::Null);
    let report = folder.json("audit model.onnx --input t.csv --target t.csv --loss mse --html r.html");
    assert_eq!((&report["nilpotency_index"], &report["findings"]), (&json!(0), &json!([])));
    assert_eq!(report["amplification"]["bound"], 2.0);
    assert_eq!(numbers(&report["attributions"]["integrated_gradients"]).len(), 2);
    assert!(number(&report["attributions"]["gap"]) <= 0.01);
}

#[test]
fn outputs_that_would_destroy_a_file_and_batches_that_do_not_fit_are_refused() {
    let folder = Folder::with_pets();
    for (flags, cause) in [
        ("--html pets.csv", "one of this run's inputs"),
        ("--csv pets.csv", "cannot make the folder"),
        ("--csv out --html out/terms.csv", "one of the tables"),
        ("--memory-limit 10kB", "rows fit; --batch"),
    ] {
        folder.assert_fails(&format!("audit mlp:8 {PETS} {flags}"), 1, &[cause]);
    }
}

#[test]
fn rows_keep_their_numbers_in_the_file_and_a_wrong_label_ranks_first() {
    let folder = Folder::new();
    let line = |row: usize, label: &str| format!("{},{},{label}\n", row % 2 * 4 + row % 3, row % 5);
    let right = |row: usize| ["<b>low", "high"][row % 2];
    let changed = |row: usize| {
        line(
            row,
            if row == 3 {
                ""
            } else if row == 20 {
                "high"
            } else {
                right(row)
            },
        )
    };
    folder.write("data.csv", "size,other,kind\n".to_owned() + &String::from_iter((0..40).map(changed)));
    folder.write(
        "test.csv",
        "size,other,kind\n".to_owned() + &String::from_iter((0..12).map(|row| line(row, right(row)))),
    );
    let data = "--input data.csv --target-column kind --loss cross-entropy --device cpu";
    folder.text(&format!("train mlp:8 {data} --epochs 60 --lr 0.01 --out m.onnx"));
    for (test, columns) in [("", 3), ("--test-input test.csv", 4)] {
        let report = folder.json(&format!("audit m.onnx {data} {test} --rows rows.csv --html page.html"));
        let rows = folder.rows("rows.csv");
        assert_eq!(rows[0], ["row", "loss", "gradient_norm", "influence"][..columns]);
        assert_eq!((rows.len(), &*rows[3][0], &*rows[4][0]), (40, "2", "4"));
        let first = &report["suspects"][0];
        assert_eq!(
            [&first["row"], &first["label"], &first["answer"]],
            [&json!(20), &json!("high"), &json!("<b>low")]
        );
        assert_eq!(first["text"], "size=2, other=0");
        assert!(!String::from_utf8(folder.read("page.html")).unwrap().contains("<b>low"));
    }
    folder.assert_fails(&format!("audit m.onnx {data} --rows data.csv"), 1, &["inputs"]);
    folder.assert_fails(&format!("audit m.onnx {data} --test-input test.csv"), 2, &["--rows"]);
    folder.assert_fails("audit m.onnx --input data.csv --target-column kind --rows rows.csv", 2, &["--loss"]);
}
