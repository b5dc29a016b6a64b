//! Times dispatches by the device's own clock.

use std::ops::Range;

use super::readback::Staging;
use super::{Player, Timestamps};
use crate::base::wait::blocking;
use crate::base::{Error, Result};
use crate::program::Rows;

/// Dispatches whose times are read together.
const AT_ONCE: usize = 32;

impl Player {
    /// Runs some phases, and returns each dispatch's seconds, with its repeats. That is NaN where the clock has failed.
    pub fn time(&mut self, phases: Range<usize>, rows: Rows) -> Result<Vec<f64>> {
        if !self.gpu.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            return Err(Error::Options(
                "timing kernels needs a device with the feature TIMESTAMP_QUERY".to_owned(),
            ));
        }
        self.run(0..0, rows)?;
        self.submit()?;
        let gpu = &self.gpu.clone();
        let (stamps, resolved) = gpu.guarded(|| {
            let descriptor = wgpu::QuerySetDescriptor {
                label: Some("nilgrad"),
                ty: wgpu::QueryType::Timestamp,
                count: 2 * AT_ONCE as u32,
            };
            let usage = wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC;
            (gpu.device.create_query_set(&descriptor), gpu.buffer("nilgrad timestamps", 16 * AT_ONCE, usage))
        })?;
        let all: Vec<_> = phases
            .flat_map(|phase| (0..self.plan.phases[phase].len()).map(move |number| (phase, number)))
            .collect();
        let mut seconds = Vec::new();
        let mut staging = Staging::default();
        for some in all.chunks(AT_ONCE) {
            for (first, &(phase, number)) in (0..).step_by(2).zip(some) {
                self.queue_alone(phase, number, rows, Some(Timestamps::new(&stamps, [first, first + 1])?))?;
            }
            // On Metal, stamps are there only once their submission has ended.
            self.submit()?;
            gpu.poll(wgpu::PollType::wait_indefinitely())?;
            let mut encoder = gpu.encoder();
            encoder.resolve_query_set(&stamps, 0..2 * some.len() as u32, &resolved, 0);
            let ticks: Vec<u64> = bytemuck::pod_collect_to_vec(&blocking(staging.read(
                gpu,
                encoder,
                &resolved,
                0,
                4 * some.len(),
            ))?);
            let tick = f64::from(gpu.queue.get_timestamp_period()) * 1e-9;
            let times = some.iter().map(|&(phase, _)| self.plan.cycles.times_of(phase) as f64);
            seconds.extend(
                ticks
                    .chunks(2)
                    .zip(times)
                    .map(|(pair, times)| ticks_between(pair[0], pair[1]) * tick * times),
            );
        }
        Ok(seconds)
    }
}

fn ticks_between(start: u64, end: u64) -> f64 {
    if start == 0 || end < start { f64::NAN } else { (end - start) as f64 }
}

#[cfg(test)]
mod tests {
    use super::ticks_between;

    #[test]
    fn stamps_that_are_missing_or_out_of_order_never_give_the_least_time() {
        let pairs = [(0, 0), (0, 5), (90, 0), (90, 80), (100, 170)];
        assert_eq!(
            pairs.map(|(start, end)| ticks_between(start, end)).into_iter().reduce(f64::min),
            Some(70.0)
        );
    }
}
