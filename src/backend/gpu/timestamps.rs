//! Times dispatches by the device's own clock.

use std::ops::Range;

use super::Player;
use super::readback::Staging;
use crate::base::wait::blocking;
use crate::base::{Error, Result};
use crate::program::Rows;

/// Dispatches timed in one submission.
const AT_ONCE: usize = 32;

impl Player {
    /// Runs some phases, and returns each dispatch's seconds, with its repeats. Each has a pass to itself.
    pub fn time(&mut self, phases: Range<usize>, rows: Rows) -> Result<Vec<f64>> {
        if !self.gpu.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            return Err(Error::Options(
                "timing kernels needs a device with the feature TIMESTAMP_QUERY".to_owned(),
            ));
        }
        self.run(0..0, rows)?;
        self.submit()?;
        let gpu = &self.gpu;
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
            let mut encoder = gpu.encoder();
            for (first, &(phase, number)) in (0..).step_by(2).zip(some) {
                let writes = wgpu::ComputePassTimestampWrites {
                    query_set: &stamps,
                    beginning_of_pass_write_index: Some(first),
                    end_of_pass_write_index: Some(first + 1),
                };
                let descriptor = wgpu::ComputePassDescriptor { label: None, timestamp_writes: Some(writes) };
                self.dispatch(
                    &mut encoder.begin_compute_pass(&descriptor),
                    phase,
                    number..number + 1,
                    rows.here,
                );
            }
            encoder.resolve_query_set(&stamps, 0..2 * some.len() as u32, &resolved, 0);
            let ticks: Vec<u64> = bytemuck::pod_collect_to_vec(&blocking(staging.read(
                gpu,
                encoder,
                &resolved,
                0,
                4 * some.len(),
            ))?);
            let tick = f64::from(gpu.queue.get_timestamp_period()) * 1e-9;
            let times = some.iter().map(|&(phase, _)| self.plan.cycle.times_of(phase) as f64);
            seconds.extend(
                ticks
                    .chunks(2)
                    .zip(times)
                    .map(|(pair, times)| pair[1].saturating_sub(pair[0]) as f64 * tick * times),
            );
        }
        Ok(seconds)
    }
}
