//! `nilgrad predict`, and `grad` on a saved model: columns are matched by name, and answers named.

use serde_json::json;

use crate::harness::{Folder, TRAIN, assert_has, number};

const QUICKLY: &str = "--epochs 40 --batch 16 --lr 0.05 --device cpu";

fn with_classifier() -> Folder {
    let folder = Folder::with_pets();
    folder.json(&format!("{TRAIN} {QUICKLY}"));
    folder
}

fn parsed(cells: &[String]) -> Vec<f64> {
    cells.iter().map(|cell| cell.parse().unwrap()).collect()
}

#[test]
fn a_table_is_matched_by_name_and_answered_with_class_names() {
    let folder = with_classifier();
    folder.write("new.csv", "owner;Height;mass\nAda;0,6;21000\nBo;0,1;60\nCy;0,25;4200\n");
    for device in ["cpu", "gpu"] {
        let outcome = folder.run(&format!("predict m.onnx --input new.csv --json --device {device}"));
        assert_eq!(outcome.json(0)["predictions"], json!(["dog", "bird", "cat"]));
        assert_has(&outcome.stderr, &["not needed: \"owner\""]);
    }

    folder.text("predict m.onnx --input new.csv --out y.csv");
    assert_eq!(folder.text("predict m.onnx --input new.csv").as_bytes(), folder.read("y.csv"));
    let rows = folder.rows("y.csv");
    assert_eq!((rows[0].join(","), &*rows[1][0]), ("kind,p(bird),p(cat),p(dog)".to_owned(), "dog"));

    folder.text("predict m.onnx --input new.csv --out y.npy");
    let bytes = folder.read("y.npy");
    let array = npyz::NpyFile::new(&bytes[..]).unwrap();
    assert_eq!(array.shape(), [3, 3]);
    let weights =
        Vec::from_iter(array.data::<f32>().unwrap().take(3).map(|logit| f64::from(logit.unwrap()).exp()));
    for (probability, weight) in parsed(&rows[1][1..]).iter().zip(&weights) {
        assert!((probability - weight / weights.iter().sum::<f64>()).abs() < 1e-6);
    }
}

#[test]
fn grad_and_further_training_read_a_table_by_the_saved_names() {
    let folder = with_classifier();
    folder.write("named.csv", "kind,height,mass\ndog,0.3,5000\ncat,0.5,19000\n");
    folder.write_tensor("x", "x", &[2, 2], &[5000.0, 0.3, 19000.0, 0.5]);
    folder.write_tensor("y", "y", &[2], &[2.0, 1.0]);
    let [table, arrays] = ["named.csv --target-column kind", "x --target y"].map(|data| {
        let words = format!("m.onnx --loss cross-entropy --device cpu --input {data}");
        folder.json(&format!("train {words} --out tuned.onnx"));
        let tuned = folder.json("predict tuned.onnx --input named.csv");
        assert_eq!(tuned["classes"], json!(["bird", "cat", "dog"]));
        (folder.json(&format!("grad {words}")), tuned)
    });
    assert_eq!(table, arrays);
}

#[test]
fn a_regression_answers_in_the_units_of_its_target() {
    let folder = Folder::new();
    let rows = String::from_iter((0..40).map(|at| format!("{},{}\n", 50 + at, 200_000 + 3000 * at)));
    folder.write("homes.csv", format!("area,price\n{rows}"));
    let report = folder.json(&format!(
        "train mlp:8 --input homes.csv --target-column price --loss mse --out m.onnx --test-input homes.csv {QUICKLY}"
    ));
    assert!(report.get("test_accuracy").is_none() && number(&report["test_loss"]) < 1e7, "{report}");
    folder.write("new.csv", "area\n80\n");
    folder.text("predict m.onnx --input new.csv --out y.csv");
    let rows = folder.rows("y.csv");
    assert_eq!(rows[0], ["price"]);
    assert!((parsed(&rows[1])[0] - 290_000.0).abs() < 5000.0, "{rows:?}");
}

#[test]
fn two_names_train_one_logit_and_class_numbers_stay_numbers() {
    let folder = Folder::new();
    folder.write("new.csv", "x\n-3\n3\n");
    for (loss, [low, high], want) in
        [("bce", ["yes", "no"], json!(["yes", "no"])), ("cross-entropy", ["1", "0"], json!([1, 0]))]
    {
        folder.write("data.csv", format!("x,y\n-2,{low}\n-1,{low}\n1,{high}\n2,{high}\n"));
        folder.json(&format!(
            "train mlp:4 --input data.csv --target-column y --out m.onnx --loss {loss} {QUICKLY}"
        ));
        assert_eq!(folder.json("predict m.onnx --input new.csv --out y.csv")["predictions"], want);
        let rows = folder.rows("y.csv");
        assert_eq!(rows[0].join(","), format!("y,p({high}),p({low})"));
        assert!(parsed(&rows[1][1..])[1] > 0.5, "{rows:?}");
    }
}

#[test]
fn a_model_from_elsewhere_gives_its_outputs_as_they_are() {
    let folder = Folder::new();
    folder.write_model(&[2.0, -1.0], &[]);
    let rows = String::from_iter((0..300).map(|at| format!("{at},1\n")));
    folder.write("x.csv", format!("a,b\n{rows}"));
    let want = String::from_iter((0..300).map(|at| format!("{}.0\n", 2 * at - 1)));
    assert_eq!(folder.text("predict model.onnx --input x.csv"), format!("output\n{want}"));
}

#[test]
fn faults_are_named_and_the_output_is_kept() {
    let folder = with_classifier();
    folder.write("y.csv", "earlier");
    folder.write("narrow.csv", "mass,legs\n1,2\n");
    folder.write("huge.csv", "mass,height\n1,1\n1,3e38\n");
    for (words, status, part) in [
        ("m.onnx --input narrow.csv --out y.csv", 1, "no column \"height\""),
        ("m.onnx --input huge.csv --out y.csv", 1, "row 2 of the data"),
        ("m.onnx --input pets.csv --out pets.csv", 1, "one of this run's inputs"),
        ("m.onnx --input pets.csv --out y.txt", 2, ".npy or .csv"),
        ("mlp:8 --input pets.csv", 2, "untrained"),
    ] {
        folder.assert_fails(&format!("predict {words}"), status, &[part]);
        assert_eq!(folder.read("y.csv"), b"earlier");
    }
}
