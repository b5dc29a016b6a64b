//! Sends work and data to the device.
//!
//! On Metal a submission that fails counts as completed, and a read then gives old values. So each one raises a
//! counter on the device, which every read compares with the host's.

use std::borrow::Cow;
use std::sync::{Mutex, PoisonError};

use wgpu::{Buffer, BufferUsages as Usage, CommandEncoder, SubmissionIndex};

use super::Gpu;
use super::pipelines::{TALLY, bind_group, compile_plain, launch};
use crate::base::{Result, mapped};

/// The bytes that wait to be copied to the device, at most. wgpu loses the device if it finds no room for them.
const STAGED: usize = 1 << 25;

#[derive(Debug)]
pub(super) struct SubmissionCount {
    on_host: Mutex<u32>,
    on_device: Buffer,
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
}

impl SubmissionCount {
    fn new(gpu: &Gpu) -> Self {
        let on_device = gpu.buffer("nilgrad tally", 4, Usage::STORAGE | Usage::COPY_SRC);
        let pipeline = compile_plain(gpu, "nilgrad tally", TALLY);
        let bindings =
            bind_group(gpu, &pipeline.get_bind_group_layout(0), [(&on_device, 0..4)].into_iter(), None);
        Self { on_host: Mutex::new(0), on_device, pipeline, bindings }
    }
}

impl Gpu {
    /// Also returns the count that the device should then have. That is copied to the start of `stamped`.
    pub(super) fn submit(
        &self,
        mut encoder: CommandEncoder,
        stamped: Option<&Buffer>,
    ) -> Result<(SubmissionIndex, u32)> {
        let tally = match self.tally.get() {
            Some(tally) => tally,
            None => {
                let new = self.guarded(|| SubmissionCount::new(self))?;
                self.tally.get_or_init(|| new)
            }
        };
        launch(&mut encoder.begin_compute_pass(&Default::default()), &tally.pipeline, &tally.bindings, 1);
        if let Some(stamped) = stamped {
            encoder.copy_buffer_to_buffer(&tally.on_device, 0, stamped, 0, 4);
        }
        #[cfg(test)]
        let encoder = if self.injected.drops_work() { self.encoder() } else { encoder };

        let commands = self.guarded(|| encoder.finish())?;
        let mut count = tally.on_host.lock().unwrap_or_else(PoisonError::into_inner);
        let submission = self.guarded(|| self.queue.submit([commands]))?;
        *count = count.wrapping_add(1);
        Ok((submission, *count))
    }

    /// Writes bytes, each run to a buffer at an offset in words. It waits for the device only if they are many.
    pub(super) fn upload<'a, T: bytemuck::Pod>(
        &self,
        arrays: impl IntoIterator<Item = (&'a Buffer, usize, &'a [T])>,
    ) -> Result<()> {
        let mut staged = 0;
        for (buffer, offset, values) in arrays {
            let parts = bytemuck::cast_slice::<T, u8>(values).chunks(STAGED);
            for (start, part) in (4 * offset as u64..).step_by(STAGED).zip(parts) {
                if staged + part.len() > STAGED {
                    self.finish_uploads()?;
                    staged = 0;
                }
                // A buffer takes only whole words.
                let mut words = Cow::from(part);
                if !part.len().is_multiple_of(4) {
                    words.to_mut().resize(part.len().next_multiple_of(4), 0);
                }
                self.guarded(|| self.queue.write_buffer(buffer, start, &words))?;
                mapped::let_go(part);
                staged += part.len();
            }
        }
        // Many uploads of middling size must not add up either.
        if staged > STAGED / 2 { self.finish_uploads() } else { Ok(()) }
    }

    /// Runs dispatches of no workgroups. Drivers such as lavapipe finish compiling a kernel only at its first dispatch,
    /// and wgpu clears a buffer at its first use. Neither should fall into an app's frame.
    pub(super) fn rehearse(&self, encoder: CommandEncoder) -> Result<()> {
        self.wait(self.submit(encoder, None)?.0)
    }

    /// Frees the copies through which arrays were sent.
    fn finish_uploads(&self) -> Result<()> {
        self.wait(self.submit(self.encoder(), None)?.0)
    }
}
