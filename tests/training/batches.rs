//! The same steps however their rows reach the device, and what a trainer reports of them.

use nilgrad::{Array, Device, Loss, Optimizer, Predictor, Solver, Trainer, Training, wgpu};

use crate::harness::{Task, assert_refused, assert_same_change, devices, gpu, largest, mlp, state};

#[test]
fn the_same_seed_gives_the_same_bits() {
    for device in devices() {
        let run = |seed| state(&mut Task::new(mlp(seed, &[5, 7, 3]), 43).trained(&device, 3));
        let first = run(0);
        assert_eq!(run(0), first);
        assert_ne!(run(1), first);
    }
}

#[test]
fn a_short_batch_is_a_mean_over_its_own_rows() {
    let task = Task::small().with(|task| {
        task.training = Training::new(Optimizer::Sgd, 0.5);
        task.training.momentum = 0.0;
    });
    for device in devices() {
        let mut trainer = task.trained(&device, 1);
        for rows in [&[40, 2, 2][..], &[7]] {
            let start = trainer.model().unwrap();
            let [input, target] = [&task.inputs, &task.targets].map(|all| all.select_rows(rows).unwrap());
            let mut solver = Solver::new(&Device::cpu(), &start, &task.options).unwrap();
            let mut want = start.clone();
            for (name, gradient) in solver.gradients(&input, &target).unwrap().iter() {
                let old = start.parameter(name).unwrap();
                let new = Array::from_fn(old.shape(), |at| old.values()[at] - 0.5 * gradient.values()[at]);
                want.set_parameter(name, new).unwrap();
            }
            trainer.step_on(rows).unwrap();
            assert_same_change(&start, &trainer.model().unwrap(), &want, &device.info().name);
        }
    }
}

/// Trains from loaded data and from the host's batches. Returns the bytes that the data takes on the device.
fn assert_loaded_data_gives_the_same_bits(task: &Task, device: &Device) -> usize {
    let mut fed = Trainer::new(device, &task.model, &task.options, &task.training).unwrap();
    for rows in (0..2).flat_map(|epoch| task.batches(epoch)) {
        fed.step(&task.inputs.select_rows(&rows).unwrap(), &task.targets.select_rows(&rows).unwrap())
            .unwrap();
    }
    let mut loaded = task.trained(device, 2);
    assert_eq!(state(&mut loaded), state(&mut fed));
    assert_eq!(loaded.progress().unwrap(), fed.progress().unwrap());
    loaded.statistics().device_bytes - fed.statistics().device_bytes
}

#[test]
fn loaded_data_gives_the_bits_of_batches_from_the_host() {
    assert_eq!(assert_loaded_data_gives_the_same_bits(&Task::small(), &Device::cpu()), 0);
    assert_eq!(assert_loaded_data_gives_the_same_bits(&Task::small(), gpu()), 4 * 43 * (5 + 1));
}

#[test]
fn data_beyond_one_binding_is_gathered_from_several_buffers() {
    let instance = wgpu::Instance::default();
    let adapter = pollster::block_on(instance.request_adapter(&Default::default())).unwrap();
    // The inputs need six such buffers, and the targets two.
    let required_limits = wgpu::Limits { max_storage_buffer_binding_size: 4096, ..Default::default() };
    let descriptor = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor)).unwrap();
    let task = Task::new(mlp(0, &[5, 7, 3]), 1100).with(|task| task.options.batch = 67);
    let held = assert_loaded_data_gives_the_same_bits(&task, &Device::from_wgpu(&device, &queue).unwrap());
    assert_eq!(held, 4 * 1100 * (5 + 1));
}

#[test]
fn a_memory_limit_is_kept_by_taking_a_batch_in_pieces() {
    let whole = Task::new(mlp(0, &[5, 40, 3]), 1100).with(|task| {
        task.options.batch = 500;
        task.options.memory_limit = Some(1 << 30);
        task.training.clip_norm = Some(0.1);
    });
    for device in devices() {
        let mut want = whole.trained(&device, 2);
        let limit = want.statistics().device_bytes / 3;
        let mut got = whole.with(|task| task.options.memory_limit = Some(limit)).trained(&device, 2);
        let statistics = got.statistics();
        assert!(statistics.device_bytes <= limit && statistics.rows_at_once < 250, "{limit}: {statistics:?}");
        assert_same_change(&whole.model, &got.model().unwrap(), &want.model().unwrap(), &device.info().name);
        let [got, want] = [got, want].map(|mut trainer| trainer.progress().unwrap());
        assert_eq!((got.steps, got.rows), (6, 2200));
        assert!((got.loss.unwrap() / want.loss.unwrap() - 1.0).abs() < 1e-5, "{got:?}, {want:?}");
    }
}

#[test]
fn progress_and_evaluation_agree_with_the_predictions() {
    let task = Task::small();
    for device in devices() {
        let mut trainer = task.trained(&device, 5);
        let logits = trainer.predict(&task.inputs).unwrap();
        let mut predictor = Predictor::new(&device, &trainer.model().unwrap(), 10).unwrap();
        let again = predictor.predict(&task.inputs).unwrap();
        assert_eq!((logits.shape(), again.shape()), (&[43, 3][..], &[43, 3][..]));
        assert!(logits.values().iter().zip(again.values()).all(|(a, b)| (a - b).abs() < 1e-5));

        let mut loss = 0.0;
        let mut right = 0.0;
        for (row, &class) in logits.values().chunks(3).zip(task.targets.values()) {
            loss +=
                f64::from(row.iter().map(|logit| logit.exp()).sum::<f32>().ln() - row[class as usize]) / 43.0;
            right += f64::from(largest(row) == class as usize);
        }
        let evaluation = trainer.evaluate(&task.inputs, &task.targets).unwrap();
        assert!((evaluation.loss - loss).abs() < 1e-5, "{evaluation:?}, not {loss}");
        assert_eq!(evaluation.accuracy, Some(right / 43.0));

        // With the weights at rest, an epoch's loss is the whole data's, though its batches differ in size.
        assert_eq!(trainer.progress().unwrap().rows, 5 * 43);
        trainer.set_learning_rate(0.0).unwrap();
        task.run(&mut trainer, 0..1);
        let progress = trainer.progress().unwrap();
        assert_eq!((progress.steps, progress.rows, progress.learning_rate), (18, 43, 0.0));
        assert!((progress.loss.unwrap() - loss).abs() < 1e-5, "{progress:?}, not {loss}");
    }
}

#[test]
fn bce_counts_the_right_signs_and_other_losses_have_no_accuracy() {
    let task = Task::small().with(|task| task.targets = Array::from_fn([43, 3], |at| (at % 2) as f32));
    let trainer = |loss| task.with(|task| task.options.loss = loss).trainer(&Device::cpu());
    let logits = trainer(Loss::Bce).predict(&task.inputs).unwrap();
    let right =
        logits.values().iter().enumerate().filter(|&(at, &logit)| (logit > 0.0) == (at % 2 == 1)).count();
    let accuracy = |loss| trainer(loss).evaluate(&task.inputs, &task.targets).unwrap().accuracy;
    assert_eq!([Loss::Bce, Loss::Mse].map(accuracy), [Some(right as f64 / 129.0), None]);
}

#[test]
fn the_cosine_ends_at_zero_and_stays_there() {
    let task = Task::small().with(|task| task.training.cosine_steps = Some(3));
    for device in devices() {
        let mut trainer = task.trained(&device, 1);
        assert!((trainer.progress().unwrap().learning_rate - 0.0025).abs() < 1e-8);
        let end = trainer.model().unwrap();
        task.run(&mut trainer, 1..2);
        assert_eq!(trainer.progress().unwrap().learning_rate, 0.0);
        assert!(end.parameters().eq(trainer.model().unwrap().parameters()));
    }
}

#[test]
fn a_batch_that_is_refused_takes_no_step() {
    let task = Task::small();
    for device in devices() {
        let mut trainer = Trainer::new(&device, &task.model, &task.options, &task.training).unwrap();
        assert_refused(trainer.step_on(&[0]), "no data has been loaded");
        assert_refused(trainer.load_data(&task.inputs, &Array::from_fn([43], |_| 3.0)), "numbered 0 to 2");
        trainer.load_data(&task.inputs, &task.targets).unwrap();
        assert_refused(trainer.step_on(&[]), "empty");
        assert_refused(trainer.step_on(&[1, 43]), "no row 43");
        assert_refused(trainer.step_on(&[0; 17]), "a batch of 16");
        assert_refused(trainer.set_learning_rate(-1.0), "the learning rate is -1");
        assert_eq!(trainer.progress().unwrap().steps, 0);
    }
}
