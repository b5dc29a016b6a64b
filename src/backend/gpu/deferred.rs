//! Keeps a setting from the host, such as a new learning rate, behind the commands that an app has recorded.
//!
//! A write to the queue overtakes every encoder that is not submitted yet. So while there may be one, the write waits
//! here, and goes into the next recording or before the host's next work.

use std::sync::{Arc, MutexGuard, PoisonError, Weak};

use wgpu::{Buffer, BufferUsages as Usage, CommandEncoder};

use super::{Gpu, Player};
use crate::base::Result;
use crate::program::Location;

/// A staging buffer has at least this many bytes, and one of just that size is used again.
const SMALL: usize = 256;

/// It is alive until the encoder of a recording has run, or has been dropped.
type Recording = Weak<()>;

/// All players of one store share it.
#[derive(Default)]
pub(crate) struct DeferredWrites {
    recordings: Vec<Recording>,
    writes: Vec<Write>,
    /// Each with the recording that last copied from it.
    staging: Vec<(Buffer, Recording)>,
}

struct Write {
    buffer: Buffer,
    offset: u64,
    values: Vec<f32>,
}

impl DeferredWrites {
    fn has_unfinished_recordings(&mut self) -> bool {
        self.recordings.retain(|recording| recording.strong_count() > 0);
        !self.recordings.is_empty()
    }

    fn write_to_queue(&mut self, gpu: &Gpu) -> Result<()> {
        gpu.guarded(|| {
            for Write { buffer, offset, values } in self.writes.drain(..) {
                gpu.queue.write_buffer(&buffer, offset, bytemuck::cast_slice(&values));
            }
        })
    }

    fn write_to_encoder(
        &mut self,
        gpu: &Gpu,
        encoder: &mut CommandEncoder,
        recording: &Recording,
    ) -> Result<()> {
        for Write { buffer, offset, values } in std::mem::take(&mut self.writes) {
            let bytes: &[u8] = bytemuck::cast_slice(&values);
            let is_free = |(_, user): &(Buffer, Recording)| bytes.len() <= SMALL && user.strong_count() == 0;
            let spare = self.staging.iter().position(is_free).map(|at| self.staging.swap_remove(at).0);
            let staging = gpu.guarded(|| {
                let usage = Usage::COPY_SRC | Usage::COPY_DST;
                let staging =
                    spare.unwrap_or_else(|| gpu.buffer("nilgrad setting", bytes.len().max(SMALL), usage));
                gpu.queue.write_buffer(&staging, 0, bytes);
                staging
            })?;
            encoder.copy_buffer_to_buffer(&staging, 0, &buffer, offset, bytes.len() as u64);
            if bytes.len() <= SMALL {
                self.staging.push((staging, recording.clone()));
            }
        }
        Ok(())
    }
}

impl Player {
    fn deferred(&self) -> MutexGuard<'_, DeferredWrites> {
        self.deferred.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writes values that are to hold after all that has been queued or recorded so far. It never waits.
    pub fn set(&mut self, location: Location, values: &[f32]) -> Result<()> {
        if !self.deferred().has_unfinished_recordings() {
            return self.write(location, values);
        }
        self.recorded_for_app.outdate();
        self.submit()?;
        let buffer = self.buffers[location.slot].clone();
        let offset = 4 * location.offset as u64;
        let mut deferred = self.deferred();
        let is_replaced =
            |old: &Write| old.buffer == buffer && old.offset == offset && old.values.len() == values.len();
        deferred.writes.retain(|old| !is_replaced(old));
        deferred.writes.push(Write { buffer, offset, values: values.to_vec() });
        Ok(())
    }

    /// Sends the writes that wait, unless the app still has a recording to submit. It may wait for the device.
    pub fn settle(&mut self) -> Result<()> {
        if self.deferred().writes.is_empty() {
            return Ok(());
        }
        self.submit()?;
        // Once the queue is idle, only a recording that was never submitted is unfinished. A page cannot wait for that.
        if self.deferred().has_unfinished_recordings() && !cfg!(target_family = "wasm") {
            self.gpu.poll(wgpu::PollType::wait_indefinitely())?;
            if self.deferred().has_unfinished_recordings() {
                return Ok(());
            }
        }
        self.deferred().write_to_queue(&self.gpu)
    }

    /// Puts the writes that wait before what an app is about to record.
    pub fn begin_recording(&self, encoder: &mut CommandEncoder) -> Result<()> {
        let alive = Arc::new(());
        let recording = Arc::downgrade(&alive);
        let mut deferred = self.deferred();
        if deferred.has_unfinished_recordings() {
            deferred.write_to_encoder(&self.gpu, encoder, &recording)?;
        } else if !deferred.writes.is_empty() {
            deferred.write_to_queue(&self.gpu)?;
        }
        deferred.recordings.push(recording);
        encoder.on_submitted_work_done(move || drop(alive));
        Ok(())
    }
}
