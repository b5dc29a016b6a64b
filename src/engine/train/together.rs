//! A step in a team. Each process solves for its own rows, and all update by the mean of their results.

use std::hash::Hasher;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::{Trainer, Training, TrainingProgram};
use crate::backend::device::Device;
use crate::backend::executable::Executable;
use crate::base::wait::blocking;
use crate::base::{Error, Result};
use crate::engine::options::Options;
use crate::engine::team::{Team, gather_json};
use crate::engine::variants::{Key, Variant};
use crate::model::Model;
use crate::program::{Location, Rows};
use crate::system::batch::Batch;
use crate::system::loss::Loss;
use crate::system::ports::Piece;

/// A trainer's place in a team.
pub(crate) struct Membership {
    pub team: Arc<dyn Team>,
    /// The time that its steps have taken, and the part of that spent waiting for the others.
    stepping: Duration,
    waiting: Duration,
    /// The last step's sums, for their memory: fresh pages cost more than the sums do.
    spare: Vec<Vec<f32>>,
}

impl Membership {
    pub(super) fn new(team: Arc<dyn Team>) -> Self {
        Self { team, stepping: Duration::ZERO, waiting: Duration::ZERO, spare: Vec::new() }
    }

    #[cfg_attr(not(feature = "fit"), allow(dead_code))]
    pub fn waiting_share(&self) -> Option<f64> {
        (!self.stepping.is_zero()).then(|| self.waiting.div_duration_f64(self.stepping))
    }
}

/// What the processes tell each other before a step.
struct Census {
    /// The rows of those before this one, and of all.
    first: usize,
    rows: usize,
    /// For each of the model's outputs, what turns the mean over all labels into the right one.
    scales: Vec<f32>,
}

impl Census {
    fn take(
        team: &dyn Team,
        code: &TrainingProgram,
        outputs: usize,
        rows: usize,
        batch: Option<&Batch>,
    ) -> Result<Self> {
        let mut counts = vec![0.0; team.size() + 2 * outputs];
        counts[team.rank()] = rows as f32;
        for (goal, target) in batch.into_iter().flat_map(|batch| batch.goals.iter().zip(&batch.targets)) {
            let labels = [
                goal.form.terms(target.shape()) as f32,
                code.system.ports.criterion.mass(goal.form, target) as f32,
            ];
            counts[team.size() + 2 * goal.output..][..2].copy_from_slice(&labels);
        }
        team.sum(&mut counts)?;
        let (shares, labels) = counts.split_at(team.size());
        let [first, rows] =
            [&shares[..team.rank()], shares].map(|shares| shares.iter().map(|&rows| rows as usize).sum());
        let scales =
            labels.chunks(2).map(|pair| if pair[1] > 0.0 { pair[0] / pair[1] } else { 0.0 }).collect();
        Ok(Self { first, rows, scales })
    }
}

impl Trainer {
    /// One of a team's trainers, which all start from the same model with the same settings.
    ///
    /// Each step then takes this process's share of a batch, of up to `options.batch` rows, and the shares follow each
    /// other by rank. The result is that of one step on the whole batch, but that batch norm in training mode uses each
    /// share's own statistics. Everything else, such as an evaluation or a checkpoint, is each process's own affair.
    pub fn in_team(
        device: &Device,
        model: &Model,
        options: &Options,
        training: &Training,
        team: Arc<dyn Team>,
    ) -> Result<Self> {
        let model = &options.training_form(model)?;
        let mut print = fnv::FnvHasher::default();
        model.parameters().for_each(|(_, values)| print.write(bytemuck::cast_slice(values.values())));
        let trainer =
            Self::for_key(device, model, options, training, Key::usual(model, options)?, Some(team.clone()))?;
        let trained = Vec::from_iter(trainer.variants.current().code.trained_names());
        let all = gather_json(
            &*team,
            &[print.finish().to_string(), format!("{trained:?} {} {training:?}", options.loss)],
        )?;
        let differences = [0, 1].map(|part| all.iter().position(|own| own[part] != all[0][part]));
        match differences
            .into_iter()
            .zip(["other weights", "other settings"])
            .find_map(|(rank, what)| Some((rank?, what)))
        {
            Some((rank, what)) => Err(Error::Options(format!("process {rank} has {what} than process 0"))),
            None => Ok(trainer),
        }
    }

    /// Takes part in a team's step of which this process has no rows.
    pub fn step_without_rows(&mut self) -> Result<()> {
        if self.membership.is_none() {
            return Err(Error::Options("only a trainer in a team can step without rows".to_owned()));
        }
        self.step_in_pieces(0, None, |_, _, _| Ok(()))
    }

    /// `batch` is this share, if the host has it.
    pub(super) fn step_together(
        &mut self,
        rows: usize,
        batch: Option<&Batch>,
        feed: impl Fn(&mut Executable, &TrainingProgram, &Piece) -> Result<()>,
    ) -> Result<()> {
        let Membership { team, stepping, waiting, spare } =
            self.membership.as_mut().expect("the trainer is in a team");
        let (Variant { key, code, executable, .. }, started) = (self.variants.current_mut(), Instant::now());
        let census = Census::take(&**team, code, key.graph.outputs.len(), rows, batch)?;
        *waiting += started.elapsed();
        let ports = &code.system.ports;
        let feed = |executable: &mut Executable, code: &TrainingProgram, piece: &Piece| {
            feed(executable, code, piece)?;
            executable.write_all(ports.place(&Piece { first: census.first + piece.first, ..*piece }))?;
            let scales = Vec::from_iter(key.goals.iter().map(|goal| census.scales[goal.output]));
            ports.scales.iter().try_for_each(|&slot| executable.write(Location::start(slot), &scales))
        };
        // A mean counts by its rows. A loss of the caller's own is a sum already.
        let share = rows as f32 / census.rows.max(1) as f32;
        let gradient_share = if ports.criterion.loss == Loss::OutputGradient { 1.0 } else { share };

        let sums = std::thread::scope(|scope| {
            let (sender, filled) = mpsc::channel::<Vec<f32>>();
            let sum = |mut values: Vec<f32>| team.sum(&mut values).map(|()| values);
            let summing = scope.spawn(move || filled.into_iter().map(sum).collect::<Result<Vec<_>>>());
            let mut done = code.buckets[0].ready.unwrap_or(code.piece.end);
            let piece = code.run_pieces(executable, rows, done, feed)?;
            let mut lists = std::mem::take(spare).into_iter();
            for bucket in &code.buckets {
                let mut values = lists.next().unwrap_or_default();
                values.clear();
                if rows > 0 {
                    let ready = bucket.ready.unwrap_or(code.piece.end);
                    executable.run(std::mem::replace(&mut done, ready)..ready, piece)?;
                    for &(location, len) in &bucket.places {
                        let factor =
                            if code.observed.contains(&(location, len)) { share } else { gradient_share };
                        blocking(executable.read_with(location, len, |own| {
                            values.extend(own.iter().map(|value| value * factor))
                        }))?;
                    }
                }
                values.resize(bucket.len(), 0.0);
                // The other thread ends early only by an error, which it then returns.
                let _ = sender.send(values);
            }
            drop(sender);
            let solved = Instant::now();
            let sums = summing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            *waiting += solved.elapsed();
            sums
        })?;
        for (bucket, values) in code.buckets.iter().zip(&sums) {
            let mut rest = &values[..];
            for &(location, len) in &bucket.places {
                executable.write(location, rest.split_off(..len).expect("the bucket has them all"))?;
            }
        }
        *spare = sums;
        executable.run(code.finish.clone(), Rows { here: 1, batch: census.rows })?;
        executable.submit()?;
        *stepping += started.elapsed();
        Ok(())
    }
}
