//! Checkpoints: going on from one, and refusing a wrong one.

use std::fs;

use nilgrad::{Device, Model, Optimizer, Training};

use crate::harness::{Task, assert_refused, assert_same_change, devices, fixture, gpu, mlp, state, tensors};

fn task(optimizer: Optimizer) -> Task {
    Task::small().with(|task| {
        task.training = Training::new(optimizer, 0.01);
        task.training.cosine_steps = Some(12);
    })
}

#[test]
fn a_resumed_run_ends_in_the_bits_of_an_unbroken_one() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    for device in devices() {
        for task in [Optimizer::Sgd, Optimizer::AdamW].map(task) {
            let mut unbroken = task.trained(&device, 2);
            unbroken.save_checkpoint(&path, "epoch 2 → \"3\"").unwrap();
            task.run(&mut unbroken, 2..4);
            let want = state(&mut unbroken);
            // A new trainer, and one that has gone further.
            for mut resumed in [task.trainer(&device), unbroken] {
                assert_eq!(resumed.load_checkpoint(&path).unwrap(), "epoch 2 → \"3\"");
                task.run(&mut resumed, 2..4);
                assert_eq!(state(&mut resumed), want);
                let progress = resumed.progress().unwrap();
                assert_eq!((progress.steps, progress.rows), (12, 2 * 43));
            }
        }
    }
}

#[test]
fn a_checkpoint_moves_between_devices() {
    let task = task(Optimizer::Adam);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    for (from, to) in [(&Device::cpu(), gpu()), (gpu(), &Device::cpu())] {
        let mut stayed = task.trained(from, 2);
        let mut moved = task.trainer(to);
        stayed.save_checkpoint(&path, "").unwrap();
        moved.load_checkpoint(&path).unwrap();
        assert_eq!(state(&mut moved), state(&mut stayed));
        let start = stayed.model().unwrap();
        let [got, want] = [moved, stayed].map(|mut trainer| {
            task.run(&mut trainer, 2..4);
            trainer.model().unwrap()
        });
        assert_same_change(&start, &got, &want, &to.info().name);
    }
}

#[test]
fn a_wrong_file_is_refused_and_leaves_the_trainer_as_it_was() {
    let task = task(Optimizer::Adam);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    let saved = |task: &Task| {
        task.trained(&Device::cpu(), 1).save_checkpoint(&path, "epoch 1").unwrap();
        fs::read(&path).unwrap()
    };
    let good = saved(&task);
    let replaced = |old: &str, new: &str| {
        let at = good.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
        [&good[..at], new.as_bytes(), &good[at + old.len()..]].concat()
    };
    let mut flipped = good.clone();
    flipped[good.len() - 4] ^= 1;
    let files = [
        (Vec::new(), "damaged"),
        (good[..100].to_vec(), "damaged"),
        (good[..good.len() - 1].to_vec(), "damaged"),
        (flipped, "checksum"),
        (replaced(r#"steps\":3"#, r#"steps\":7"#), "checksum"),
        (replaced("epoch 1", "epoch 5"), "checksum"),
        (replaced(r#"version\":3"#, r#"version\":4"#), "version 4"),
        (task.model.to_onnx().unwrap(), "no checkpoint"),
        (fs::read(fixture("cases/gated/gradients.safetensors")).unwrap(), "no nilgrad checkpoint"),
        (saved(&self::task(Optimizer::AdamW)), "its optimizer is AdamW, not Adam"),
        (saved(&task.with(|task| task.model = mlp(0, &[5, 7, 4]))), "\"weights/fc2.weight\" is F32 [4, 7]"),
        (saved(&task.with(|task| task.model = mlp(0, &[5, 7, 3, 3]))), "it has 18 tensors"),
        (saved(&task.with(|task| task.options.last_layers = Some(1))), "it lacks \"weights/fc1.weight\""),
    ];
    for device in devices() {
        let mut trainer = task.trained(&device, 2);
        let before = state(&mut trainer);
        assert_refused(trainer.load_checkpoint(folder.path().join("absent")), "absent");
        for (bytes, cause) in &files {
            fs::write(&path, bytes).unwrap();
            assert_refused(trainer.load_checkpoint(&path), cause);
            assert_eq!(state(&mut trainer), before, "{cause}");
        }
        let progress = trainer.progress().unwrap();
        assert_eq!((progress.steps, progress.rows), (6, 2 * 43));
    }
}

#[test]
fn a_change_of_any_byte_is_noticed() {
    let task = Task::new(mlp(0, &[3, 3]), 43);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    let mut trainer = task.trained(&Device::cpu(), 1);
    trainer.save_checkpoint(&path, "epoch 1").unwrap();
    let good = fs::read(&path).unwrap();
    for at in 0..good.len() {
        let mut bytes = good.clone();
        bytes[at] ^= 1;
        fs::write(&path, bytes).unwrap();
        assert!(trainer.load_checkpoint(&path).is_err(), "a change of byte {at} goes unnoticed");
    }
}

#[test]
fn a_checkpoint_of_version_1_loads() {
    let sample = fixture("formats/checkpoint-1.safetensors");
    let task = Task::new(Model::load(fixture("formats/operators-1.onnx")).unwrap(), 43);
    for device in devices() {
        let mut trainer = task.trainer(&device);
        assert_eq!(trainer.load_checkpoint(&sample).unwrap(), "epoch 2");
        let progress = trainer.progress().unwrap();
        assert_eq!((progress.steps, progress.skipped_steps), (7, 1));
        assert_eq!(state(&mut trainer), tensors(&sample));
    }
}
