//! Brings values back from the device.

use futures_intrusive::channel::shared::oneshot_channel;

use super::Gpu;
use crate::{Error, Result};

/// A buffer that the host can map. It grows as needed, and is used again and again.
#[derive(Default)]
pub(super) struct Staging(Option<wgpu::Buffer>);

impl Staging {
    /// Submits `encoder`, waits for it, and returns `len` elements of `source` from `offset`.
    pub fn read(
        &mut self,
        gpu: &Gpu,
        mut encoder: wgpu::CommandEncoder,
        source: &wgpu::Buffer,
        offset: usize,
        len: usize,
    ) -> Result<Vec<f32>> {
        let bytes = 4 * len as u64;
        let (sender, receiver) = oneshot_channel();
        let (staging, submission) = gpu.guarded(|| {
            let usage = wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST;
            let fitting = self.0.take().filter(|staging| staging.size() >= bytes);
            let staging = fitting.unwrap_or_else(|| gpu.buffer("nilgrad read-back", 4 * len, usage));
            encoder.copy_buffer_to_buffer(source, 4 * offset as u64, &staging, 0, bytes);
            let submission = gpu.queue.submit([encoder.finish()]);
            staging.map_async(wgpu::MapMode::Read, ..bytes, move |outcome| drop(sender.send(outcome)));
            (staging, submission)
        })?;
        gpu.wait(submission)?;
        let failed =
            |cause: &dyn std::fmt::Display| Error::Device(format!("the result could not be read: {cause}"));
        pollster::block_on(receiver.receive())
            .ok_or_else(|| failed(&"the device is gone"))?
            .map_err(|cause| failed(&cause))?;
        let values =
            bytemuck::pod_collect_to_vec(&staging.get_mapped_range(..bytes).map_err(|cause| failed(&cause))?);
        staging.unmap();
        self.0 = Some(staging);
        Ok(values)
    }
}

impl Gpu {
    pub(super) fn wait(&self, submission: wgpu::SubmissionIndex) -> Result<()> {
        let wait = wgpu::PollType::Wait { submission_index: Some(submission), timeout: None };
        // wgpu panics here when the device has been lost.
        let polled = self
            .guarded(|| std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.device.poll(wait))))?;
        polled
            .map_err(|_| Error::Device("it was lost".to_owned()))?
            .map(drop)
            .map_err(|cause| Error::Device(cause.to_string()))
    }
}
