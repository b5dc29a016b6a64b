//! `nilgrad train`: what it learns, what it saves, and what it refuses.

use nilgrad::{Array, Builder, Model};
use serde_json::json;

use crate::harness::{Folder, TRAIN, assert_has, each, number};

fn model(folder: &Folder, name: &str) -> Model {
    Model::load(folder.path(name)).unwrap()
}

#[test]
fn a_recipe_learns_a_table_whose_columns_differ_in_scale_on_both_devices() {
    let folder = Folder::with_pets();
    // The test table has its columns in another order, and lacks the first class.
    folder.write("test.csv", "kind,height,mass\ndog,0.61,20500\ncat,0.24,4100\n");
    let losses = ["cpu", "gpu"].map(|device| {
        let words = "--epochs 20 --batch 16 --lr 0.05 --test-input test.csv --log log.csv --json --device";
        let outcome = folder.run(&format!("{TRAIN} {words} {device}"));
        let report = outcome.json(0);
        assert_eq!((&report["test_accuracy"], &report["steps"]), (&json!(1.0), &json!(80)));
        assert_eq!(report["classes"], json!(["bird", "cat", "dog"]));
        assert_eq!(report["backend"] == "cpu", device == "cpu");
        assert!(number(&report["loss"]) < 0.3 * number(&report["history"][0]["loss"]));
        assert_has(&outcome.stderr, &["epoch  1/20  loss ", "epoch 20/20", "test accuracy 100.00%"]);
        assert!(!outcome.stderr.contains(['\r', '\x1b']), "{outcome:#?}");
        assert!(!folder.path("m.onnx.checkpoint").exists());

        let log = folder.rows("log.csv");
        assert_eq!(log[0].join(","), "epoch,steps,skipped_steps,learning_rate,loss,test_loss,test_accuracy");
        assert_eq!((log.len(), &log[20][..3]), (21, &["20", "80", "0"].map(String::from)[..]));
        assert_eq!(log[20][5].parse::<f64>().unwrap(), number(&report["test_loss"]));
        number(&report["loss"])
    });
    assert!((losses[0] - losses[1]).abs() < 1e-3 * losses[0], "{losses:?}");
    let trained = model(&folder, "m.onnx");
    let names = Vec::from_iter(trained.parameters().map(|(name, _)| name));
    assert_eq!(names, ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"], "the scaling is no parameter");
}

#[test]
fn the_optimizer_flags_give_the_steps_worked_out_by_hand() {
    // The loss is (w − 1)², from w = 3, and an epoch is one step.
    let folder = Folder::new();
    folder.write_model(&[3.0], &[]);
    folder.write("data.csv", "x,y\n1,1\n");
    let train = "train model.onnx --input data.csv --target-column y --loss mse --out m.onnx --device cpu";
    for (flags, want) in [
        ("--epochs 1", 2.999),
        ("--epochs 2 --lr 0.1 --optimizer sgd --momentum 0", 2.6 - 0.05 * 3.2),
        ("--epochs 2 --lr 0.1 --optimizer sgd --momentum 0 --lr-schedule constant", 2.6 - 0.1 * 3.2),
        ("--epochs 2 --lr 0.1 --optimizer sgd --lr-schedule constant", 2.6 - 0.1 * (0.9 * 4.0 + 3.2)),
        ("--epochs 1 --lr 0.1 --optimizer sgd --clip 0.5", 2.95),
        ("--epochs 1 --lr 0.1 --optimizer sgd --weight-decay 1", 3.0 - 0.1 * 7.0),
        ("--epochs 1 --lr 0.1 --optimizer adamw --weight-decay 1", 3.0 * 0.9 - 0.1),
    ] {
        folder.json(&format!("{train} {flags}"));
        let got = model(&folder, "m.onnx").parameter("w").unwrap().values()[0];
        assert!((got - want).abs() < 1e-5, "{flags}: {got}, not {want}");
    }
}

#[test]
fn a_column_can_be_left_out() {
    let folder = Folder::new();
    folder.write("pets.csv", "id,mass,name,kind\n7,4,Tom,cat\n8,30,Rex,dog\n");
    assert_has(&folder.run(TRAIN).stderr, &["column \"name\": left out"]);
    folder.assert_fails(&format!("{TRAIN} --ignore-column age"), 1, &["no column \"age\""]);
    folder.json(&format!("{TRAIN} --ignore-column name --ignore-column id --test-input pets.csv"));
    assert!(model(&folder, "m.onnx").metadata("nilgrad.data").unwrap().contains(r#""columns":["mass"]"#));
}

#[test]
fn the_seed_decides_the_order_of_training() {
    let folder = Folder::with_case("digits-mlp");
    let train = "train model.onnx --input input.npy --target target.npy --loss cross-entropy --out m.onnx";
    let [first, again, other] = [1, 1, 2].map(|seed| {
        folder.json(&format!("{train} --epochs 1 --batch 32 --device cpu --seed {seed}"));
        folder.read("m.onnx")
    });
    assert!(first == again && first != other);
}

#[test]
fn truncation_changes_only_the_chosen_parameters_and_keeps_the_names() {
    let folder = Folder::with_case("digits-mlp");
    let before = model(&folder, "model.onnx");
    let train = "train model.onnx --input input.npy --target target.npy --loss cross-entropy --out m.onnx";
    for (flags, changed) in [
        ("--terms 1", &["4.weight", "4.bias"][..]),
        ("--train-last 2", &["2.weight", "2.bias", "4.weight", "4.bias"]),
        ("--params *.bias", &["0.bias", "2.bias", "4.bias"]),
    ] {
        folder.json(&format!("{train} --epochs 1 --optimizer adamw --device cpu {flags}"));
        let after = model(&folder, "m.onnx");
        let differs = |&(name, values): &(&str, &Array)| after.parameter(name).unwrap() != values;
        assert_eq!(Vec::from_iter(before.parameters().filter(differs).map(|(name, _)| name)), changed);
        assert_eq!(after.summary().operations, before.summary().operations);
    }
}

#[test]
fn the_orthogonal_recipe_stays_orthogonal() {
    let folder = Folder::with_pets();
    let train = TRAIN.replace("mlp:8", "orthogonal:width=4,depth=3");
    let report = folder.json(&format!("{train} --batch 8 --epochs 5 --lr 0.01 --device cpu"));
    assert!(number(&report["loss"]) < number(&report["history"][0]["loss"]));
    let trained = model(&folder, "m.onnx");
    for block in 1..=3 {
        let w = trained.parameter(&format!("block{block}.weight")).unwrap().values();
        for (i, j) in (0..16).map(|at| (at / 4, at % 4)) {
            let dot: f32 = (0..4).map(|k| w[4 * i + k] * w[4 * j + k]).sum();
            assert!((dot - f32::from(i == j)).abs() < 1e-4, "block {block}: {dot}");
        }
    }
}

#[test]
fn a_model_that_mixes_rows_trains_on_whole_batches_only() {
    let folder = Folder::with_pets();
    let mut b = Builder::new(0);
    let x = b.input("x", &[2]);
    let h = b.softmax(x, 1);
    let y = b.linear("fc", h, 3);
    let mut bytes = b.finish(y).unwrap().to_onnx().unwrap();
    // The builder refuses a softmax across the batch. In the file, the axis follows its name and a tag.
    let axis = bytes.windows(4).position(|word| word == b"axis").unwrap() + 5;
    bytes[axis] = 0;
    folder.write("mixer.onnx", bytes);
    let train = TRAIN.replace("mlp:8", "mixer.onnx");
    let outcome =
        folder.run(&format!("{train} --epochs 2 --batch 16 --test-input pets.csv --device cpu --json"));
    assert_eq!(each(&outcome.json(0)["history"], "steps"), json!([3, 6]));
    assert_has(&outcome.stderr, &["leaves out 12 training rows"]);
    assert_eq!(folder.json("predict m.onnx --input pets.csv --device cpu")["shape"], json!([60, 3]));
}

#[test]
fn steps_without_a_finite_gradient_are_counted_and_a_whole_epoch_of_them_fails() {
    let folder = Folder::new();
    folder.write_model(&[1.0], &["Sqrt"]);
    let train =
        "train model.onnx --input data.csv --target-column y --loss mse --out m.onnx --batch 1 --device cpu";
    folder.write("data.csv", "x,y\n0,1\n");
    folder.assert_fails(train, 1, &["no step of epoch 1 had a finite gradient"]);
    folder.write("data.csv", "x,y\n0,1\n1,2\n");
    assert_eq!(folder.json(&format!("{train} --epochs 3"))["skipped_steps"], 3);
}

#[test]
fn faults_are_found_before_the_first_step() {
    let folder = Folder::with_pets();
    folder.write("m.onnx", "earlier");
    folder.write("fish.csv", "mass,height,kind\n1,1,fish\n");
    folder.write("narrow.csv", "mass,kind\n1,cat\n");
    folder.write("seven.csv", "mass,height,kind\n1,1,7\n");
    folder.write("x.csv", "mass,height\n1,1\n2,2\n");
    for (old, new, status, part) in [
        ("m.onnx", "absent/m.onnx", 1, "cannot write absent/m.onnx"),
        ("m.onnx", "pets.csv", 1, "one of this run's inputs"),
        ("m.onnx", "m.onnx --log absent/log.csv", 1, "cannot write absent/log.csv"),
        ("m.onnx", "m.onnx --log ./m.onnx", 2, "also the model's file"),
        ("m.onnx", "m.onnx --test-input fish.csv", 1, "\"fish\" is none of the classes"),
        ("m.onnx", "m.onnx --test-input narrow.csv", 1, "no column \"height\""),
        ("m.onnx", "m.onnx --test-input seven.csv", 1, "the test data: the target holds 7"),
        ("m.onnx", "m.onnx --train-last 3", 1, "the model has 2"),
        ("m.onnx", "m.onnx --momentum 0.5", 2, "--optimizer sgd"),
        ("m.onnx", "m.onnx --lr -1", 2, "above 0"),
        ("m.onnx", "m.onnx --epochs 99999999", 1, "the limit is"),
        ("cross-entropy", "bce", 1, "use cross-entropy"),
        ("cross-entropy", "mse", 1, "\"bird\" is no number"),
        ("mlp:8", "orthogonal:width=3,depth=2", 2, "even"),
        ("pets.csv --target-column kind", "x.csv --target seven.csv", 1, "lacks 1 row of the inputs"),
        ("--target-column kind", "--target x.csv --test-input x.csv", 2, "--test-target"),
    ] {
        folder.assert_fails(&(TRAIN.replace(old, new) + " --device cpu"), status, &[part]);
        assert_eq!(folder.read("m.onnx"), b"earlier");
        assert!(!folder.path("m.onnx.checkpoint").exists(), "{new}");
    }
}

#[test]
fn accumulated_batches_train_as_one_batch_of_their_rows_does() {
    let folder = Folder::with_pets();
    let [whole, accumulated] = ["--batch 24", "--batch 8 --accumulate 3"]
        .map(|flags| folder.json(&format!("{TRAIN} --epochs 4 --lr 0.05 --device cpu {flags}")));
    assert_eq!((&whole["steps"], &accumulated["steps"]), (&json!(12), &json!(12)));
    assert!((number(&whole["loss"]) - number(&accumulated["loss"])).abs() < 1e-5);
}
