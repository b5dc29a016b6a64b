//! Where a step's time goes, kernel by kernel.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::backend::gpu::Player;
use crate::backend::plan::peaks;
use crate::base::{Error, Result};
use crate::engine::solver::Solver;
use crate::program::{Rows, Stages};

/// A step's kernels by the device's own clock, beside what the device can do at best.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Profile {
    /// In the order in which they first run.
    pub kernels: Vec<KernelTime>,
    /// The rate of a kernel that only multiplies and adds.
    pub peak_gflops: f64,
    /// The rate of a kernel that only copies, in GB read and written each second.
    pub peak_gbps: f64,
}

/// The dispatches of one kernel in a step.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct KernelTime {
    /// The kernel's name in the plan.
    pub name: String,
    /// What its first dispatch computes.
    pub description: String,
    /// How often it runs.
    pub dispatches: usize,
    /// The time of them all.
    pub ms: f64,
    /// The rate of its matrix products; 0 if it has none.
    pub gflops: f64,
    /// The GB of the tensors that it reads and writes, each second.
    pub gbps: f64,
}

/// Each dispatch's least time in seconds, over a few runs. Noise only ever adds to a time.
fn least_times(player: &mut Player, phases: Range<usize>, rows: Rows) -> Result<Vec<f64>> {
    let mut least = player.time(phases.clone(), rows)?;
    let start = Instant::now();
    for _ in (0..20).take_while(|&run| run < 1 || start.elapsed() < Duration::from_millis(500)) {
        least
            .iter_mut()
            .zip(player.time(phases.clone(), rows)?)
            .for_each(|(least, time)| *least = least.min(time));
    }
    if least.iter().any(|time| time.is_nan()) {
        return Err(Error::Device("its timestamps are missing or out of order".to_owned()));
    }
    Ok(least)
}

/// Thousands of millions each second; 0 where the clock was too coarse to tell.
fn rate(amount: f64, seconds: f64) -> f64 {
    if seconds > 0.0 { amount / seconds / 1e9 } else { 0.0 }
}

impl Solver {
    /// Times a step's dispatches on the rows of the last batch that are still on the GPU. Also returns their count.
    pub(super) fn time_dispatches(&mut self) -> Result<(&Player, Vec<f64>, usize)> {
        let executable = &mut self.variants.current_mut().executable;
        executable.follow_weights()?;
        let phases = executable.stages.phases(Stages::STEP);
        let Some(player) = executable.player_mut() else {
            return Err(Error::Options("the CPU path has no kernels to time; choose a GPU".to_owned()));
        };
        let batch =
            self.last.as_ref().ok_or_else(|| Error::Options("there is no batch to time yet".to_owned()))?;
        let rows = Rows { here: batch.rows.min(player.plan.target.capacity), ..Rows::all(batch.rows) };
        let times = least_times(player, phases, rows)?;
        Ok((player, times, rows.here))
    }

    /// Times each kernel on the last batch, or on one piece of it. The device needs timestamp queries.
    pub fn profile(&mut self) -> Result<Profile> {
        let (player, times, rows) = self.time_dispatches()?;
        let plan = &player.plan;
        let filled = rows as f64 / plan.target.capacity as f64;
        let mut by_module = vec![Vec::new(); plan.modules.len()];
        let all = plan
            .phases
            .iter()
            .enumerate()
            .flat_map(|(phase, all)| all.iter().map(move |dispatch| (dispatch, phase)));
        for ((dispatch, phase), time) in all.zip(times) {
            let repeats = plan.cycles.times_of(phase);
            by_module[dispatch.module]
                .extend(std::iter::repeat_n((dispatch, time / repeats as f64), repeats));
        }
        let kernels = plan.modules.iter().zip(by_module).map(|(module, runs)| {
            let seconds = runs.iter().map(|run| run.1).sum();
            KernelTime {
                name: module.name.clone(),
                description: runs[0].0.label.clone(),
                dispatches: runs.len(),
                ms: 1e3 * seconds,
                gflops: rate(filled * runs.iter().map(|run| run.0.flops).sum::<f64>(), seconds),
                gbps: rate(filled * runs.iter().map(|run| run.0.bytes as f64).sum::<f64>(), seconds),
            }
        });
        let kernels = kernels.collect();

        let mut probe = Player::new(
            &player.gpu,
            peaks::plan(player.gpu.target()),
            &[],
            &Default::default(),
            Default::default(),
        )?;
        let times = least_times(&mut probe, 0..1, Rows::all(1))?;
        let [arithmetic, copy] = [0, 1].map(|number| &probe.plan.phases[0][number]);
        Ok(Profile {
            kernels,
            peak_gflops: rate(arithmetic.flops, times[0]),
            peak_gbps: rate(copy.bytes as f64, times[1]),
        })
    }
}
