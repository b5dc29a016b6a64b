//! What a run leaves behind, wherever its output goes.
#![cfg(target_os = "linux")]

use std::os::unix::fs::symlink;
use std::process::Command;

use crate::harness::{Folder, Outcome, TRAIN, assert_has};

/// Runs a line of shell in which `nilgrad` is the command.
fn shell(folder: &Folder, line: &str) -> Outcome {
    let line = line.replace("nilgrad", env!("CARGO_BIN_EXE_nilgrad"));
    Outcome::of(Command::new("sh").args(["-c", &line]).current_dir(folder.path("")))
}

#[test]
fn a_log_is_appended_to_a_stream_and_its_link_stays() {
    let folder = Folder::with_pets();
    let words = format!("nilgrad {TRAIN} --device cpu --epochs 3");
    let firsts =
        |text: &str| Vec::from_iter(text.lines().filter_map(|line| Some(line.split_once(',')?.0.to_owned())));
    for (link, descriptor) in [("out", 1), ("other", 3)] {
        symlink(format!("/proc/self/fd/{descriptor}"), folder.path(link)).unwrap();
        folder.write("run.log", "earlier,\n");
        assert_eq!(shell(&folder, &format!("{words} --log {link} {descriptor}>> run.log")).status, Some(0));
        assert_eq!(
            firsts(&String::from_utf8(folder.read("run.log")).unwrap()),
            ["earlier", "epoch", "1", "2", "3"]
        );
        assert!(folder.path(link).is_symlink());
    }
    assert_eq!(firsts(&shell(&folder, &format!("{words} --log out")).stdout), ["epoch", "1", "2", "3"]);
    symlink("new.csv", folder.path("ahead")).unwrap();
    shell(&folder, &format!("{words} --log ahead"));
    assert!(folder.path("ahead").is_symlink() && folder.rows("new.csv").len() == 4);
}

#[test]
fn weights_alone_go_to_a_safetensors_file_unless_they_would_lack_their_scaling() {
    let folder = Folder::with_pets();
    let words = format!("{} --device cpu --epochs 1", TRAIN.replace("m.onnx", "w.safetensors"));
    folder.assert_fails(&words, 2, &["the model scales this data", "end --out in .onnx"]);
    assert!(!folder.path("w.safetensors").exists());

    folder.json(&format!("{TRAIN} --device cpu --epochs 1"));
    folder.json(&words.replace("mlp:8", "m.onnx"));
    assert_eq!(
        Vec::from_iter(folder.tensors("w.safetensors").into_keys()),
        ["fc1.bias", "fc1.weight", "fc2.bias", "fc2.weight"]
    );
}

#[test]
fn running_out_of_memory_is_an_error_like_any_other() {
    let folder = Folder::with_pets();
    let words = TRAIN.replace("mlp:8", "mlp:12000,12000");
    let outcome = shell(
        &folder,
        &format!("ulimit -v 1000000; RAYON_NUM_THREADS=2 nilgrad {words} --device cpu --json"),
    );
    assert_has(outcome.json(1)["error"].as_str().unwrap(), &["not enough memory"]);
    assert!(!folder.path("m.onnx.lock").exists());
}

#[test]
fn escape_codes_in_names_do_not_reach_the_terminal() {
    let folder = Folder::with_stripes();
    let name = "\u{1b}[2J\u{9b}x";
    std::fs::rename(folder.path("photos/test/down"), folder.path(&format!("photos/test/{name}"))).unwrap();
    let train = "train mlp:4 --input photos/test --loss cross-entropy --out m.onnx --device cpu";
    for words in [train, "predict m.onnx --input photos/test", "predict m.onnx --input photos/test --json"] {
        let Outcome { stdout, stderr, .. } = folder.run(words);
        assert!(
            stdout.contains("\\u001b[2J\\u009bx") && !(stdout + &stderr).contains(['\u{1b}', '\u{9b}']),
            "{words}"
        );
    }
    assert_eq!(folder.json(train)["classes"][0], name);
}
