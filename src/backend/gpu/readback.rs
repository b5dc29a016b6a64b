//! Brings values back from the device.

use futures_intrusive::channel::shared::{OneshotReceiver, oneshot_channel};

use super::platform::when_answered;
use super::{Gpu, LOST};
use crate::base::{Error, Result, room};

/// The bytes before the values in a buffer that is read. They start with a number that shows the values to be new.
pub(super) const STAMP: u64 = 64;

/// A buffer that the host can map. It grows as needed, and is used again and again.
#[derive(Default)]
pub(super) struct Staging(Option<wgpu::Buffer>);

impl Staging {
    /// Submits `encoder`, waits for it, and returns `len` elements of `source` from `offset`.
    pub async fn read(
        &mut self,
        gpu: &Gpu,
        mut encoder: wgpu::CommandEncoder,
        source: &wgpu::Buffer,
        offset: usize,
        len: usize,
    ) -> Result<Vec<f32>> {
        let bytes = STAMP + 4 * len as u64;
        let staging = match self.0.take().filter(|staging| staging.size() >= bytes) {
            Some(fitting) => fitting,
            None => gpu.guarded(|| gpu.readable_buffer(bytes as usize))?,
        };
        encoder.copy_buffer_to_buffer(source, 4 * offset as u64, &staging, STAMP, 4 * len as u64);
        let (submission, count) = gpu.submit(encoder, Some(&staging))?;
        let (tell, receiver) = mapping();
        gpu.guarded(|| staging.map_async(wgpu::MapMode::Read, ..bytes, tell))?;
        gpu.wait(submission)?;
        let outcome = receiver.receive().await.unwrap_or(Err(wgpu::BufferAsyncError));
        let values = mapped_values(gpu, &staging, count, len, outcome)?;
        self.0 = Some(staging);
        Ok(values)
    }
}

pub(super) type Mapped = Result<(), wgpu::BufferAsyncError>;

/// The callback for a buffer's mapping, and where its outcome arrives.
pub(super) fn mapping() -> (impl FnOnce(Mapped) + Send + 'static, OneshotReceiver<Mapped>) {
    let (sender, receiver) = oneshot_channel();
    (|outcome| when_answered(move || drop(sender.send(outcome))), receiver)
}

/// Copies `len` elements out of a buffer whose mapping has ended in `outcome`, and unmaps it. It must have this `stamp`.
pub(super) fn mapped_values(
    gpu: &Gpu,
    buffer: &wgpu::Buffer,
    stamp: u32,
    len: usize,
    outcome: Mapped,
) -> Result<Vec<f32>> {
    let failed =
        |cause: &dyn std::fmt::Display| gpu.failure(format_args!("the result could not be read: {cause}"));
    outcome.map_err(|cause| failed(&cause))?;
    gpu.known_fault().map_or(Ok(()), Err)?;
    let mapped = buffer.get_mapped_range(..STAMP + 4 * len as u64).map_err(|cause| failed(&cause))?;
    if mapped[..4] != stamp.to_le_bytes() {
        // Weights on the device may have missed a step, so nothing on it can be used any more.
        let fault = gpu.fault.get_or_init(|| format!("{LOST}: its driver has dropped some work"));
        return Err(Error::Device(fault.clone()));
    }
    let values = room::copied(bytemuck::cast_slice(&mapped[STAMP as usize..]));
    drop(mapped);
    buffer.unmap();
    values
}

impl Gpu {
    pub(super) fn readable_buffer(&self, bytes: usize) -> wgpu::Buffer {
        self.buffer("nilgrad read-back", bytes, wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST)
    }

    /// In a browser this returns at once.
    pub(super) fn wait(&self, submission: wgpu::SubmissionIndex) -> Result<()> {
        self.poll(wgpu::PollType::Wait { submission_index: Some(submission), timeout: None })
    }

    pub(super) fn poll(&self, how: wgpu::PollType) -> Result<()> {
        // wgpu panics here when the device has been lost.
        let polled = self
            .guarded(|| std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.device.poll(how))))?;
        polled.map_err(|_| super::lost())?.map(drop).map_err(|cause| self.failure(cause))
    }
}
