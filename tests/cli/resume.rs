//! Runs of `nilgrad train` that are interrupted, killed or diverge, and how they go on.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use serde_json::json;

use crate::harness::{Folder, TRAIN, assert_has, number};

/// Starts a run, and calls `stop` once it has reported an epoch. Gives its status and what it said after that.
fn broken(folder: &Folder, words: &str, stop: impl Fn(&mut Child)) -> (Option<i32>, String) {
    let mut child = folder.command(words).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.starts_with("epoch")), "{words}");
    stop(&mut child);
    let rest = lines.collect::<Vec<_>>().join("\n");
    (child.wait().unwrap().code(), rest)
}

fn kill(child: &mut Child) {
    child.kill().unwrap();
}

#[test]
fn a_killed_run_resumes_to_the_same_model_and_log() {
    // The runs are long enough to be under way when the signal comes.
    for flags in ["--device cpu --epochs 150", "--device gpu --epochs 20"] {
        let folder = Folder::with_pets();
        let words = format!("{TRAIN} --batch 1 --log log.csv {flags}");
        let outcome = folder.run(&format!("{words} --resume"));
        assert_has(&outcome.stderr, &["no m.onnx.checkpoint, so the run starts from the beginning"]);
        let unbroken = [folder.read("m.onnx"), folder.read("log.csv")];

        folder.write("m.onnx", "earlier");
        broken(&folder, &words, kill);
        assert_eq!(folder.read("m.onnx"), b"earlier");
        folder.write("log.csv", "cut off");
        assert!(number(&folder.json(&format!("{words} --resume"))["first_step"]) >= 60.0);
        assert!([folder.read("m.onnx"), folder.read("log.csv")] == unbroken, "{flags}");
    }
}

#[test]
fn a_killed_run_resumes_to_the_same_bits_with_dropout_augmentation_an_average_and_early_stopping() {
    let folder = Folder::with_stripes();
    let flags = "--flip --crop 1 --ema 0.9 --validation 0.25 --patience 8 --batch 2 --lr 0.03 --label-smoothing 0.1 --epochs 200";
    for device in ["cpu", "gpu"] {
        let words =
            format!("train cnn:4 --input photos --loss cross-entropy --out m.onnx {flags} --device {device}");
        let unbroken = folder.json(&words);
        let model = folder.read("m.onnx");
        assert!(number(&unbroken["epochs"]) < 200.0);
        broken(&folder, &words, kill);
        let resumed = folder.json(&format!("{words} --resume"));
        assert!(number(&resumed["first_step"]) > 0.0 && resumed["history"] == unbroken["history"]);
        assert!(folder.read("m.onnx") == model, "{device}");
    }
}

#[cfg(unix)]
#[test]
fn a_signal_saves_the_step_that_it_stops_at_and_the_model_so_far() {
    // Under `nohup` the runs would inherit an ignored SIGHUP.
    // SAFETY: a signal's default action runs no code of ours.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_DFL) };
    let folder = Folder::with_pets();
    let words = format!("{TRAIN} --batch 1 --epochs 300 --device cpu");
    let unbroken = folder.json(&words);
    let model = folder.read("m.onnx");
    for signal in ["INT", "TERM", "HUP"] {
        std::fs::remove_file(folder.path("m.onnx")).unwrap();
        let (status, said) = broken(&folder, &words, |child| {
            let words = format!("kill -{signal} {}", child.id());
            assert!(std::process::Command::new("sh").args(["-c", &words]).status().unwrap().success());
        });
        assert_eq!(status, Some(1), "{said}");
        assert!(!folder.path("m.onnx").exists());
        assert_eq!(folder.json("predict m.partial.onnx --input pets.csv")["shape"], json!([60, 3]));
        let resumed = folder.json(&format!("{words} --resume"));
        assert_has(
            &said,
            &[&format!("interrupted after step {} of 18000", resumed["first_step"]), "--resume"],
        );
        assert_eq!(unbroken["history"], resumed["history"]);
        assert!(folder.read("m.onnx") == model && !folder.path("m.partial.onnx").exists());
    }
}

#[test]
fn weights_that_are_diverging_do_not_replace_the_checkpoint() {
    let folder = Folder::with_pets();
    let words = "train mlp:8,8 --input pets.csv --target-column mass --loss mse --out m.onnx --optimizer sgd --device cpu";
    folder.assert_fails(&format!("{words} --lr 100"), 1, &["not finite", "a lower --lr"]);
    let report = folder.json(&format!("{words} --lr 0.05 --resume --force"));
    assert!(number(&report["training_r_squared"]) > 0.3, "{report}");
}

#[test]
fn a_checkpoint_is_kept_from_other_runs_until_forced() {
    let folder = Folder::with_pets();
    let words = format!("{TRAIN} --batch 1 --epochs 9000 --device cpu");
    broken(&folder, &words, kill);
    let checkpoint = folder.read("m.onnx.checkpoint");
    folder.write("other.csv", String::from_utf8(folder.read("pets.csv")).unwrap().replacen("bird", "cat", 1));
    folder.assert_fails(&words, 1, &["unfinished run", "--resume", "--force"]);
    for (old, new, part) in [
        ("pets.csv", "other.csv", "the training data changed"),
        ("--batch 1", "--batch 2 --force", "--batch was 1, and is now 2"),
        ("cpu", "cpu --seed 1", "--seed was 0, and is now 1"),
        ("cpu", "cpu --clip 1", "--clip was not given, and is now 1; add --force"),
        ("cpu", "cpu --test-input pets.csv", "the test data changed"),
        ("cpu", "cpu --optimizer sgd", "its optimizer is Adam"),
        ("mlp:8", "mlp:9", "fc1.weight"),
    ] {
        folder.assert_fails(&(words.replace(old, new) + " --resume"), 1, &["another run", part]);
    }
    assert!(folder.read("m.onnx.checkpoint") == checkpoint);

    folder.write("m.onnx.checkpoint", &checkpoint[..checkpoint.len() - 1]);
    folder.assert_fails(&format!("{words} --resume"), 1, &["damaged", "--force"]);
    assert_eq!(folder.json(&format!("{} --force", words.replace("9000", "1")))["first_step"], 0);
}

#[test]
fn a_loss_that_is_not_finite_names_the_step_and_the_layer_and_keeps_a_checkpoint_that_can_go_on() {
    // Adam lowers w by about the rate in each step, from 3.5 to below 0, where the root is NaN.
    let folder = Folder::new();
    folder.write_model(&[3.5], &["Sqrt"]);
    folder.write("m.onnx", "earlier");
    let train = "train model.onnx --input data.csv --target-column y --loss l1 --out m.onnx --batch 1 --epochs 10 \
                 --lr-schedule constant --log log.csv";
    for (device, rows, when, kept) in [("cpu", 2, "after step 4", 2), ("gpu", 3, "at step 5", 3)] {
        folder.write("data.csv", format!("x,y\n{}", "1,-1\n".repeat(rows)));
        let words = format!("{train} --device {device}");
        let parts = [when, "(epoch 2)", "layer affected is \"Sqrt_1\"", &format!("keeps step {kept};")];
        folder.assert_fails(&format!("{words} --lr 1"), 1, &parts);
        assert_eq!((&folder.read("m.onnx")[..], folder.rows("log.csv").len()), (&b"earlier"[..], 2));

        let report = folder.json(&format!("{words} --lr 0.001 --resume --force"));
        assert_eq!((&report["first_step"], &report["epochs"]), (&json!(kept), &json!(10)));
        folder.write("m.onnx", "earlier");
    }
}
