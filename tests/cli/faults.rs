//! A full disk, a closed pipe, Ctrl-C, too little memory and a second run: a clear end, and earlier files whole.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::harness::{Folder, GRAD, Outcome, TRAIN};

/// Every file in the folder, hidden ones included.
fn contents(folder: &Folder) -> BTreeMap<String, Vec<u8>> {
    let names =
        folder.path("").read_dir().unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    names.map(|name| (name.clone(), folder.read(&name))).collect()
}

#[test]
fn a_second_run_with_the_same_output_is_refused_while_the_first_lives() {
    let folder = Folder::with_pets();
    let train = format!("{TRAIN} --batch 1 --device cpu");
    let mut first =
        folder.command(&format!("{train} --epochs 200000")).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(first.stderr.take().unwrap()).lines();
    let started = lines.any(|line| line.unwrap().starts_with("Training"));
    let others = ["", "--force", "--resume"].map(|flag| folder.run(&format!("{train} {flag}")));
    first.kill().unwrap();
    first.wait().unwrap();
    for other in others {
        assert!(started && other.status == Some(1), "{other:?}");
        assert!(other.stderr.contains("another run is writing m.onnx"), "{other:?}");
    }
    folder.text(&format!("{train} --force --epochs 1"));
    assert!(!folder.path("m.onnx.lock").exists());
}

#[test]
fn a_side_file_of_any_name_is_never_overwritten() {
    let folder = Folder::with_case("digits-mlp-external-data");
    let old = "model.onnx.data";
    let new = "all-weights.npy";
    let mut model = folder.read("model.onnx");
    while let Some(at) = model.windows(old.len()).position(|word| word == old.as_bytes()) {
        model[at..at + new.len()].copy_from_slice(new.as_bytes());
    }
    folder.write("model.onnx", model);
    std::fs::rename(folder.path(old), folder.path(new)).unwrap();
    let before = contents(&folder);
    for words in [GRAD, &GRAD.replace("grad", "train"), "predict model.onnx --input input.npy"] {
        folder.assert_fails(&format!("{words} --out {new}"), 1, &[new, "one of this run's inputs"]);
    }
    assert!(contents(&folder) == before);
}

#[test]
fn training_goes_on_when_nobody_reads_its_progress() {
    let folder = Folder::with_pets();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = folder.command(&format!("{TRAIN} --device cpu"));
    assert_eq!(Outcome::of(command.stdout(writer.try_clone().unwrap()).stderr(writer)).status, Some(0));
    assert_eq!(Vec::from_iter(contents(&folder).into_keys()), ["m.onnx", "pets.csv"]);
}

#[cfg(unix)]
mod unix {
    use std::io::Write;
    use std::process::Command;

    use super::*;
    use crate::harness::assert_has;

    /// The error of a run under limits that the shell sets.
    fn outcome_after(setup: &str, folder: &Folder, words: &str) -> Outcome {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("{setup}; exec \"$0\" {words} --json"), env!("CARGO_BIN_EXE_nilgrad")]);
        Outcome::of(command.current_dir(folder.path("")))
    }

    fn error_after(setup: &str, folder: &Folder, words: &str) -> String {
        outcome_after(setup, folder, words).json(1)["error"].as_str().unwrap().to_owned()
    }

    /// Each command that writes a file, with the first file that it writes.
    fn writers() -> (Folder, [(String, &'static str); 3]) {
        let folder = Folder::with_case("digits-mlp");
        ["g", "y.npy", "m.onnx"].iter().for_each(|name| folder.write(name, "earlier"));
        let commands = [
            (format!("{GRAD} --out g"), "g"),
            ("predict model.onnx --input input.npy --out y.npy".to_owned(), "y.npy"),
            (GRAD.replace("grad", "train") + " --epochs 1 --out m.onnx", "m.onnx.checkpoint"),
        ];
        (folder, commands.map(|(words, file)| (words + " --device cpu", file)))
    }

    #[test]
    fn a_write_that_runs_out_of_room_names_the_file_and_leaves_the_folder_as_it_was() {
        let (folder, commands) = writers();
        let before = contents(&folder);
        for (words, file) in commands {
            // With its signal ignored, the limit makes a write fail part of the way, as a full disk does.
            let error = error_after("trap '' XFSZ; ulimit -f 1", &folder, &words);
            assert_has(&error, &[&format!("{file}: File too large")]);
            assert!(contents(&folder) == before, "{words}");
        }
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_report_that_cannot_be_written_is_a_failure() {
        let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
        let outcome = Outcome::of(Folder::new().command("inspect tiny").stdout(full));
        assert_eq!(outcome.status, Some(1));
        assert_has(&outcome.stderr, &["cannot write to standard output: No space left"]);
    }

    #[test]
    fn ctrl_c_ends_any_command_with_a_message_and_leaves_the_folder_as_it_was() {
        let (folder, commands) = writers();
        let before = contents(&folder);
        for (words, _) in commands {
            let mut command = folder.command(&(words.replace("input.npy", "/dev/stdin") + " --json"));
            let mut child =
                command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
            // This is more than a pipe holds, so afterwards the command is reading, and waits for the rest.
            let mut input = child.stdin.take().unwrap();
            input.write_all(&vec![b'1'; 1 << 21]).unwrap();
            assert!(
                Command::new("sh")
                    .args(["-c", &format!("kill -INT {}", child.id())])
                    .status()
                    .unwrap()
                    .success()
            );
            let output = child.wait_with_output().unwrap();
            let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
            assert_eq!((output.status.code(), report["error"].as_str()), (Some(1), Some("interrupted")));
            assert!(contents(&folder) == before, "{words}");
        }
    }

    /// The CPU path takes the process's own memory, which can be limited.
    #[cfg(target_os = "linux")]
    #[test]
    fn a_failed_allocation_tries_a_smaller_plan_and_then_tells_its_remedy() {
        let folder = Folder::new();
        for (name, width) in [("wide.onnx", 1 << 22), ("wider.onnx", 1 << 29)] {
            let mut b = nilgrad::Builder::new(0);
            let x = b.input("x", &[1]);
            let repeats = b.integers(&[1, width]);
            let axes = b.integers(&[1]);
            let h = b.linear("fc", x, 1);
            let wide = b.op("Expand", &[h, repeats], &[]);
            let kept = b.softmax(wide, 1);
            let squares = b.mul(kept, kept);
            let y = b.op("ReduceSum", &[squares, axes], &[]);
            b.finish(y).unwrap().save(folder.path(name)).unwrap();
        }
        folder.write_tensor("x", "x", &[48, 1], &[0.0; 48]);
        let setup = "ulimit -v 500000; export RAYON_NUM_THREADS=1 MALLOC_ARENA_MAX=1";
        let flags = "--input x --target x --loss mse --memory-limit 1000GB --device cpu";
        let report = outcome_after(setup, &folder, &format!("grad wide.onnx {flags}")).json(0);
        assert!(report["rows_at_once"].as_u64().unwrap() < 48, "{report}");
        let error = error_after(setup, &folder, &format!("grad wider.onnx {flags}"));
        assert_has(&error, &["out of memory"]);
    }
}
