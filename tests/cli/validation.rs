//! Held-out rows, early stopping, and folders of images that come divided.

use nilgrad::Model;
use serde_json::json;

use crate::harness::{Folder, TRAIN, assert_has, each, number};

#[test]
fn validation_is_stratified_and_the_best_epochs_model_is_kept() {
    let folder = Folder::new();
    let row = |at: usize| {
        format!(
            "{},{},{}\n",
            (at as f32).sin(),
            (1.7 * at as f32).cos(),
            if at * 37 % 100 < 20 { "rare" } else { "common" }
        )
    };
    folder.write("pets.csv", format!("a,b,kind\n{}", String::from_iter((0..100).map(row))));
    let words = TRAIN.replace("mlp:8", "mlp:64,64")
        + " --validation 0.25 --lr 0.02 --lr-schedule constant --device cpu";
    let report = folder.json(&format!("{words} --patience 4 --epochs 500 --html r.html --log log.csv"));
    assert_eq!(each(&report["validation_classes"], "support"), json!([20, 5]));
    let best = number(&report["best_epoch"]);
    let losses = each(&report["history"], "validation_loss");
    assert_eq!(number(&report["epochs"]), best + 4.0);
    assert_eq!(
        number(&report["validation_loss"]),
        losses.as_array().unwrap().iter().map(number).fold(f64::MAX, f64::min)
    );
    assert_eq!(folder.rows("log.csv")[0][7..], ["validation_loss", "validation_accuracy"]);
    assert_has(&String::from_utf8(folder.read("r.html")).unwrap(), &["\"confusion\":[["]);
    let kept = folder.read("m.onnx");
    folder.json(&format!("{words} --epochs {best}"));
    assert!(folder.read("m.onnx") == kept);
    folder.assert_fails(&format!("{TRAIN} --patience 3"), 2, &["--validation"]);
}

#[test]
fn what_is_learnt_of_the_data_comes_from_the_training_rows_alone() {
    // Of two rows, one is held out. The other is then the median and the mean.
    let folder = Folder::new();
    folder.write("t.csv", "a,y\n10,1\n30,3\n");
    folder.json("train mlp:4 --input t.csv --target-column y --loss mse --out m.onnx --validation 0.5 --epochs 300 --lr 0.01 --device cpu");
    let model = Model::load(folder.path("m.onnx")).unwrap();
    let entry: serde_json::Value = serde_json::from_str(model.metadata("nilgrad.data").unwrap()).unwrap();
    let fill = number(&entry["features"][0]["fill"]) as f32;
    let file = folder.read("m.onnx");
    let has = |value: f32| file.windows(4).any(|bytes| bytes == value.to_le_bytes());
    assert!([10.0, 30.0].contains(&fill) && has(fill) && !has(20.0));
}

#[test]
fn precision_and_recall_count_each_class() {
    let folder = Folder::new();
    folder.write_model(&[1.0], &[]);
    folder.write("t.csv", "x,y\n5,1\n5,1\n5,0\n-5,0\n");
    let report = folder.json(
        "train model.onnx --input t.csv --target-column y --loss bce --out m.onnx --epochs 1 --device cpu",
    );
    assert_eq!(each(&report["training_classes"], "precision"), json!([1.0, 2.0 / 3.0]));
    assert_eq!(each(&report["training_classes"], "recall"), json!([0.5, 1.0]));
}

impl Folder {
    /// Images of 8 × 8 pixels in `photos/train` and `photos/test`, with stripes that run `across` or `down`.
    pub fn with_stripes() -> Self {
        let folder = Self::new();
        let mut random = fastrand::Rng::with_seed(0);
        for (part, count) in [("train", 16), ("test", 4)] {
            for (class, step) in [("across", 8), ("down", 1), ("@eaDir", 2)] {
                std::fs::create_dir_all(folder.path(&format!("photos/{part}/{class}"))).unwrap();
                for number in 0..count {
                    let file = std::fs::File::create(
                        folder.path(&format!("photos/{part}/{class}/{class}{number}.png")),
                    );
                    let pixels =
                        Vec::from_iter((0..64).map(|at| (at / step % 2 * 150) as u8 + random.u8(..100)));
                    png::Encoder::new(file.unwrap(), 8, 8)
                        .write_header()
                        .unwrap()
                        .write_image_data(&pixels)
                        .unwrap();
                }
            }
        }
        folder
    }
}

#[test]
fn a_divided_folder_trains_the_convolutional_recipe_with_no_other_flag() {
    let folder = Folder::with_stripes();
    let report = folder.json("train cnn:4 --input photos --loss cross-entropy --out m.onnx --epochs 60 --lr 0.01 --flip --crop 1 --device cpu");
    assert_eq!((&report["classes"], &report["test_accuracy"]), (&json!(["across", "down"]), &json!(1.0)));
    assert_eq!(each(&report["test_classes"], "support"), json!([4, 4]));
    assert_eq!(
        folder.json("predict m.onnx --input photos/test/down")["predictions"],
        json!(["down", "down", "down", "down"])
    );
    folder.json("audit m.onnx --input photos --loss cross-entropy --mode train --html a.html --device cpu");
    assert_has(&String::from_utf8(folder.read("a.html")).unwrap(), &["\"size\":[8,8]"]);
}

#[test]
fn images_with_numbers_for_names_are_matched_by_their_id_and_not_by_a_counter() {
    let folder = Folder::with_stripes();
    let grad = "grad mlp:4 --loss cross-entropy --device cpu";
    let mut rows = String::new();
    let want = folder.json(&format!("{grad} --input photos/test"))["loss"].clone();
    std::fs::create_dir(folder.path("flat")).unwrap();
    for (row, id) in [7, 2, 5, 0, 3, 6, 1, 4].into_iter().enumerate() {
        let class = ["across", "down"][id / 4];
        folder.write(
            &format!("flat/00{id}.png"),
            folder.read(&format!("photos/test/{class}/{class}{}.png", id % 4)),
        );
        rows += &format!("{row},{id},{class}\n");
    }
    folder.write("t.csv", format!("row,image_id,label\n{rows}"));
    assert_eq!(folder.json(&format!("{grad} --input flat --target t.csv"))["loss"], want);
    folder.write("t.csv", format!("a,b,label\n{rows}"));
    folder.assert_fails(&format!("{grad} --input flat --target t.csv"), 1, &["could name the images"]);
}

#[test]
fn a_table_of_labels_can_have_more_columns_and_names_without_extensions() {
    let folder = Folder::with_stripes();
    let row = |at: usize| format!("lab {},{1}{2},{1}\n", at % 3, ["down", "across"][at % 2], at / 2);
    let rows = String::from_iter((0..8).map(row));
    let grad = "grad mlp:4 --input photos/test --loss cross-entropy --device cpu";
    let want = folder.json(grad)["loss"].clone();
    for (header, flag) in [("source,image,label", ""), ("source,image,way", "--target-column way")] {
        folder.write("t.csv", format!("{header}\n{rows}"));
        assert_eq!(folder.json(&format!("{grad} --target t.csv {flag}"))["loss"], want);
    }
    folder.assert_fails(&format!("{grad} --target t.csv"), 1, &["\"source\", \"way\"", "--target-column"]);
}
