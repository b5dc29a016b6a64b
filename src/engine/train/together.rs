//! A step in a team. Each process solves for its own rows, and all update by the mean of their results.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::program::TrainingProgram;
use crate::backend::executable::Executable;
use crate::base::wait::blocking;
use crate::base::{Error, Result};
use crate::engine::key::Key;
use crate::engine::runner::{self, Job};
use crate::engine::team::Team;
use crate::optimizer::buckets::Bucket;
use crate::program::{Location, Rows, Stage, Stages};
use crate::system::batch::Batch;
use crate::system::loss::Loss;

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
    /// What this process's mean counts for: its part of the terms.
    share: f32,
    /// For each of the model's outputs, what turns the mean over all labels into the right one.
    scales: Vec<f32>,
}

impl Census {
    fn take(
        team: &dyn Team,
        key: &Key,
        code: &TrainingProgram,
        rows: usize,
        batch: Option<&Batch>,
    ) -> Result<Self> {
        // Each process has a line: its rows, and for each output its loss's terms and their labels' weight.
        let ports = &code.system.ports;
        let width = 1 + 2 * key.graph.outputs.len();
        let mut counts = vec![0.0; team.size() * width];
        let own = &mut counts[team.rank() * width..];
        own[0] = rows as f32;
        for (number, (goal, port)) in key.goals.iter().zip(&ports.targets).enumerate().filter(|_| rows > 0) {
            let terms = goal.form.terms(&port.shape(rows)) as f32;
            let mass =
                batch.map_or(terms, |batch| ports.criterion.mass(goal.form, &batch.targets[number]) as f32);
            own[1 + 2 * goal.output..][..2].copy_from_slice(&[terms, mass]);
        }
        team.sum(&mut counts)?;
        let column = |column: usize| counts.iter().skip(column).step_by(width).map(|&count| f64::from(count));
        let total = |at: usize| column(at).sum::<f64>();
        let shares = |at: usize| Vec::from_iter(column(at).map(|count| count / total(at).max(1.0)));

        // The processes' rows may have different lengths. A loss on the normals is a mean over rows.
        let mut means = Vec::from_iter((1..width).step_by(2).filter(|&terms| total(terms) > 0.0));
        means.extend((means.is_empty() || code.system.normals.is_some()).then_some(0));
        let usual = shares(means[0]);
        let differs = |&other: &usize| shares(other).iter().zip(&usual).any(|(a, b)| (a - b).abs() > 1e-6);
        if code.system.has_several_means() && means.iter().any(differs) {
            return Err(Error::Data(
                "the loss has several terms, and the processes' rows have different lengths; pad them to one"
                    .to_owned(),
            ));
        }
        let scale = |terms: usize| {
            if total(terms + 1) > 0.0 { (total(terms) / total(terms + 1)) as f32 } else { 0.0 }
        };
        Ok(Self {
            first: column(0).take(team.rank()).sum::<f64>() as usize,
            rows: total(0) as usize,
            share: usual[team.rank()] as f32,
            scales: (1..width).step_by(2).map(scale).collect(),
        })
    }
}

impl Membership {
    /// Takes a step on this process's share of a batch, which `job` feeds. `batch` is that share, if the host has it.
    pub(super) fn step(
        &mut self,
        key: &Key,
        code: &TrainingProgram,
        executable: &mut Executable,
        mut job: Job,
        batch: Option<&Batch>,
    ) -> Result<()> {
        let started = Instant::now();
        let census = Census::take(&*self.team, key, code, job.rows.here, batch)?;
        self.waiting += started.elapsed();
        let ports = &code.system.ports;
        job.first_rows.extend(ports.noise.map(|noise| (noise.first_row, census.first)));
        let scales = Vec::from_iter(key.goals.iter().map(|goal| census.scales[goal.output]));
        let job = job.setting(ports.scales.map(Location::start), scales);

        let sums = self.solve_and_sum(code, executable, job, census.share)?;
        for (bucket, values) in code.buckets.iter().zip(&sums) {
            let mut rest = &values[..];
            for &(location, len) in &bucket.places {
                executable.write(location, rest.split_off(..len).expect("the bucket has them all"))?;
            }
        }
        self.spare = sums;
        let update = Job { rows: Rows { here: 1, ..Rows::all(census.rows) }, ..Job::new(Stage::Update, 1) };
        blocking(runner::queue(executable, &update))?;
        executable.submit()?;
        self.stepping += started.elapsed();
        Ok(())
    }

    /// Fills one bucket after another, and has a second thread sum each across the team meanwhile.
    fn solve_and_sum(
        &mut self,
        code: &TrainingProgram,
        executable: &mut Executable,
        job: Job,
        share: f32,
    ) -> Result<Vec<Vec<f32>>> {
        let team = &*self.team;
        let rows = job.rows.here;
        let mut fed = Some(job);
        let mut lists = std::mem::take(&mut self.spare).into_iter();
        std::thread::scope(|scope| {
            let (sender, filled) = mpsc::channel::<Vec<f32>>();
            let sum = |mut values: Vec<f32>| team.sum(&mut values).map(|()| values);
            let summing = scope.spawn(move || filled.into_iter().map(sum).collect::<Result<Vec<_>>>());
            for (number, bucket) in code.buckets.iter().enumerate() {
                if let Some(stages) = stages_that_fill(code, number) {
                    let job = fed.take().unwrap_or_else(|| Job::new(stages, rows));
                    blocking(runner::queue(executable, &Job { stages, ..job }))?;
                }
                let mut values = lists.next().unwrap_or_default();
                values.clear();
                if rows > 0 {
                    read_share(code, executable, bucket, share, &mut values)?;
                }
                values.resize(bucket.len(), 0.0);
                // The other thread ends early only by an error, which it then returns.
                let _ = sender.send(values);
            }
            drop(sender);
            let solved = Instant::now();
            let sums = summing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            self.waiting += solved.elapsed();
            sums
        })
    }
}

/// What must run, after those of the buckets before it, for this bucket to be full.
fn stages_that_fill(code: &TrainingProgram, bucket: usize) -> Option<Stages> {
    if !code.arrangement.overlaps {
        return (bucket == 0).then_some(Stages::SUMMED_STEP);
    }
    let first = if bucket == 0 { Stage::Forward } else { Stage::Sweeps(bucket) };
    Some(first.to(if bucket + 1 == code.buckets.len() { Stage::Sum } else { Stage::Sweeps(bucket) }))
}

/// Appends a bucket's values. A mean counts by its `share`. A loss of the caller's own is a sum already.
fn read_share(
    code: &TrainingProgram,
    executable: &mut Executable,
    bucket: &Bucket,
    share: f32,
    values: &mut Vec<f32>,
) -> Result<()> {
    for place @ &(location, len) in &bucket.places {
        let is_mean =
            code.system.ports.criterion.loss != Loss::OutputGradient || code.observed.contains(place);
        let factor = if is_mean { share } else { 1.0 };
        blocking(
            executable
                .read_with(location, len, |part| values.extend(part.iter().map(|value| value * factor))),
        )?;
    }
    Ok(())
}
