//! Several trainers as a team, here on threads. `scripts/check-processes` does the same on MPI.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use nilgrad::{
    Array, Builder, Device, Loss, Mode, Model, Optimizer, Options, Progress, Team, Trainer, Training,
};

use crate::harness::*;
use crate::modes::network;

/// A thread that panics closes its channels, so the others fail too and don't wait.
#[derive(Default)]
struct Thread {
    rank: usize,
    to: Vec<Sender<Vec<f32>>>,
    from: Mutex<Vec<Receiver<Vec<f32>>>>,
}

impl Team for Thread {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.to.len()
    }

    fn sum(&self, values: &mut [f32]) -> nilgrad::Result<()> {
        self.to.iter().for_each(|other| other.send(values.to_vec()).unwrap());
        let all = Vec::from_iter(self.from.lock().unwrap().iter().map(|other| other.recv().unwrap()));
        assert!(all.iter().all(|part| part.len() == values.len()));
        values.iter_mut().enumerate().for_each(|(at, value)| *value = all.iter().map(|part| part[at]).sum());
        Ok(())
    }
}

/// What each of so many threads makes of its place in a team.
fn in_team<T: Send>(size: usize, work: impl Fn(Arc<Thread>) -> T + Sync) -> Vec<T> {
    let mut teams = Vec::from_iter((0..size).map(|rank| Thread { rank, ..Thread::default() }));
    for pair in 0..size * size {
        let (sender, receiver) = channel();
        teams[pair / size].to.push(sender);
        teams[pair % size].from.get_mut().unwrap().push(receiver);
    }
    let work = &work;
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(teams.into_iter().map(|team| scope.spawn(move || work(Arc::new(team)))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// An epoch on three threads, of which the second takes the GPU. The shares are uneven, and some are empty.
fn trained(task: &Task) -> Vec<(Model, Progress)> {
    in_team(3, |team| {
        let rank = team.rank;
        let device = devices()[team.rank % 2].clone();
        let mut trainer =
            Trainer::in_team(&device, &task.model, &task.options, &task.training, team).unwrap();
        trainer.load_data(&task.inputs, &task.targets).unwrap();
        for (step, rows) in task.batches(0).iter().enumerate() {
            let edges = [0, [0, 2, 7][step], [5, 9, 7][step], rows.len()];
            match &rows[edges[rank]..edges[rank + 1]] {
                [] => trainer.step_without_rows().unwrap(),
                share => trainer.step_on(share).unwrap(),
            }
        }
        (trainer.model().unwrap(), trainer.progress().unwrap())
    })
}

fn wide_head() -> Task {
    let mut b = Builder::new(0);
    let x = b.input("x", &[40, 3]);
    let x = (0..3).fold(x, |x, block| b.residual(&format!("block{block}"), x));
    let y = b.linear("head", x, 1030);
    let targets = Array::from_fn([43, 40], |at| if at % 7 == 0 { -100.0 } else { (at % 1030) as f32 });
    Task { targets, ..Task::new(b.finish(y).unwrap(), 43) }
}

#[test]
fn shares_of_different_lengths_count_by_their_terms() {
    let model = Model::load(fixture("models/lstm-tagger/model.onnx")).unwrap();
    for loss in [Loss::CrossEntropy, Loss::Mse] {
        let shares = [[2, 3], [1, 9]].map(|[rows, length]| {
            let labels = Array::from_fn([rows, length], |at| if at == 1 { -100.0 } else { (at % 4) as f32 });
            let target = if loss == Loss::Mse { uniform(0, &[rows, length, 4]) } else { labels };
            (Array::from_fn([rows, length], |at| (1 + at % 5) as f32), target)
        });
        let options = Options::new(loss, 2);
        let mut training = Training::new(Optimizer::Sgd, 0.5);
        let got = in_team(2, |team| {
            let (input, target) = &shares[team.rank];
            // The first process's device gathers its rows, where it can.
            let device = if team.rank == 0 { gpu().clone() } else { Device::cpu() };
            let mut trainer = Trainer::in_team(&device, &model, &options, &training, team).unwrap();
            trainer.load_data(input, target).unwrap();
            trainer.step_on(&Vec::from_iter(0..input.rows())).unwrap();
            trainer.model().unwrap()
        });
        training.accumulate = true;
        let mut alone = Trainer::new(&Device::cpu(), &model, &options, &training).unwrap();
        alone.accumulate(&shares[0].0, &shares[0].1).unwrap();
        alone.step(&shares[1].0, &shares[1].1).unwrap();
        assert_same_change(&model, &got[0], &alone.model().unwrap(), &loss.to_string());
    }
}

#[test]
fn uneven_shares_on_different_devices_give_one_trainers_weights_and_progress() {
    let sgd = |task: Task| task.with(|task| task.training = Training::new(Optimizer::Sgd, 0.1));
    let plain = sgd(Task::small());
    let tasks = [
        (
            "clipped and averaged",
            plain.with(|task| (task.training.clip_norm, task.training.average) = (Some(0.1), Some(0.5))),
        ),
        ("dropout", plain.with(|task| (task.model, task.options.mode) = (network(false, 0.4), Mode::Train))),
        ("class weights", plain.with(|task| task.options.class_weights = vec![0.5, 2.0, 1.0])),
        (
            "ignored labels",
            plain.with(|task| {
                task.targets = Array::from_fn([43], |at| if at % 9 == 0 { -100.0 } else { (at % 3) as f32 })
            }),
        ),
        (
            "pieces",
            sgd(Task::new(mlp(0, &[5, 300, 3]), 43)).with(|task| task.options.memory_limit = Some(80_000)),
        ),
        (
            "a wide head, with few activations",
            sgd(wide_head()).with(|task| task.options.checkpointing = true),
        ),
        ("three buckets", sgd(Task::new(mlp(0, &[5, 730, 730, 730, 3]), 43))),
    ];
    for (name, task) in tasks {
        let mut alone = task.trained(&Device::cpu(), 1);
        assert_eq!(alone.statistics().rows_at_once < 9, name == "pieces");
        let want = alone.model().unwrap();
        let progress = alone.progress().unwrap();
        for (got, team_progress) in trained(&task) {
            assert_same_change(&task.model, &got, &want, name);
            assert_eq!((team_progress.steps, team_progress.rows), (progress.steps, progress.rows));
            assert!((team_progress.loss.unwrap() / progress.loss.unwrap() - 1.0).abs() < 1e-5, "{name}");
        }
    }
}

#[test]
fn all_skip_a_step_that_is_bad_in_one_and_all_keep_the_same_statistics() {
    let mut task = Task::new(network(true, 0.0), 43).with(|task| task.options.mode = Mode::Train);
    let spoilt = task.batches(0)[1][0];
    task.inputs =
        Array::from_fn([43, 5], |at| if at / 5 == spoilt { 3e38 } else { task.inputs.values()[at] });
    let all = trained(&task);
    assert!(all.iter().all(|(_, progress)| (progress.steps, progress.skipped_steps) == (3, 1)));
    let [first, third] = [0, 2].map(|rank| all[rank].0.to_onnx().unwrap());
    assert!(first == third && first != task.model.to_onnx().unwrap());
}

#[test]
fn trainers_that_differ_do_not_start() {
    let task = Task::small();
    for (other, cause) in [
        (task.with(|task| task.model = mlp(1, &[5, 7, 3])), "process 1 has other weights"),
        (task.with(|task| task.training.learning_rate = 0.5), "process 1 has other settings"),
    ] {
        in_team(2, |team| {
            let Task { model, options, training, .. } = [&task, &other][team.rank];
            assert_refused(Trainer::in_team(&Device::cpu(), model, options, training, team), cause);
        });
    }
    assert_refused(task.trainer(&Device::cpu()).step_without_rows(), "in a team");
}
