//! A result on its way from an app's encoder to the host.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use futures_intrusive::channel::shared::OneshotReceiver;
use wgpu::{BufferSlice, CommandEncoder};

use super::lent::require_fit;
use super::readback::{Mapped, STAMP, mapped_values, mapping};
use super::{Gpu, Player, Stretch};
use crate::base::{Array, Error, Result};

/// Carries a result to the host without blocking. [`Recorder::read`](crate::Recorder::read) starts
/// it, and it arrives some time after the encoder is submitted. Use one again and again: it keeps its buffer.
#[derive(Default)]
pub struct Reading {
    carrier: Option<StampedBuffer>,
    pending: Option<Pending>,
}

/// The buffer that a result arrives in. Its stamp is 1 and 2 by turns, so that the last result is not taken for
/// the next.
struct StampedBuffer {
    device: wgpu::Device,
    buffer: wgpu::Buffer,
    /// The numbers 1 and 2.
    stamps: wgpu::Buffer,
    stamp: u32,
}

impl StampedBuffer {
    fn new(gpu: &Gpu, bytes: u64) -> Result<Self> {
        gpu.guarded(|| {
            let usage = wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST;
            let stamps = gpu.buffer("nilgrad stamps", 8, usage);
            gpu.queue.write_buffer(&stamps, 0, bytemuck::cast_slice(&[1_u32, 2]));
            let buffer = gpu.readable_buffer((STAMP + bytes) as usize);
            Self { device: gpu.device.clone(), buffer, stamps, stamp: 2 }
        })
    }

    fn record_next_stamp(&mut self, encoder: &mut CommandEncoder) {
        self.stamp = 3 - self.stamp;
        encoder.copy_buffer_to_buffer(&self.stamps, 4 * u64::from(self.stamp - 1), &self.buffer, 0, 4);
    }
}

struct Pending {
    gpu: Gpu,
    shape: Vec<usize>,
    mapped: OneshotReceiver<Mapped>,
}

impl Reading {
    /// A reading with nothing on its way.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether a result has been asked for and not yet taken.
    pub fn is_pending(&self) -> bool {
        self.pending.is_some()
    }

    /// Takes the result if it has arrived. It polls the device once, and never waits.
    pub fn poll(&mut self) -> Result<Option<Array>> {
        let Some(pending) = &self.pending else { return Ok(None) };
        pending.gpu.poll(wgpu::PollType::Poll)?;
        let state = pin!(pending.mapped.receive()).poll(&mut Context::from_waker(Waker::noop()));
        match state {
            Poll::Ready(outcome) => self.take(outcome).map(Some),
            Poll::Pending => Ok(None),
        }
    }

    /// Resolves to the result. Outside a browser a thread polls the device meanwhile, so that this needs no event loop.
    pub async fn wait(&mut self) -> Result<Array> {
        if let Some(arrived) = self.poll()? {
            return Ok(arrived);
        }
        let pending =
            self.pending.as_ref().ok_or_else(|| Error::Options("nothing is being read".to_owned()))?;
        let outcome = pending.gpu.until(pending.mapped.receive()).await?;
        self.take(outcome)
    }

    /// Sends off what `fill` copies into the buffer. If that must be new, it has at least `room` bytes.
    fn start(
        &mut self,
        gpu: &Gpu,
        encoder: &mut CommandEncoder,
        shape: Vec<usize>,
        room: u64,
        fill: impl FnOnce(&mut CommandEncoder, BufferSlice) -> Result<()>,
    ) -> Result<()> {
        if self.is_pending() {
            return Err(Error::Options(
                "the reading's last result has not been taken yet; see Reading::is_pending".to_owned(),
            ));
        }
        let bytes = 4 * shape.iter().product::<usize>() as u64;
        let serves = |old: &StampedBuffer| old.buffer.size() >= STAMP + bytes && old.device == gpu.device;
        let mut carrier = self
            .carrier
            .take()
            .filter(serves)
            .map_or_else(|| StampedBuffer::new(gpu, bytes.max(room)), Ok)?;
        #[cfg(test)]
        let mut dropped = gpu.injected.drops_work().then(|| gpu.encoder());
        let copies = &mut *encoder;
        #[cfg(test)]
        let copies = dropped.as_mut().unwrap_or(copies);
        fill(copies, carrier.buffer.slice(STAMP..))?;
        carrier.record_next_stamp(copies);
        let (tell, mapped) = mapping();
        encoder.map_buffer_on_submit(&carrier.buffer, wgpu::MapMode::Read, ..STAMP + bytes, tell);
        *self = Self { carrier: Some(carrier), pending: Some(Pending { gpu: gpu.clone(), shape, mapped }) };
        Ok(())
    }

    fn take(&mut self, outcome: Option<Mapped>) -> Result<Array> {
        let (Some(pending), Some(carrier)) = (self.pending.take(), self.carrier.take()) else {
            unreachable!("a pending reading has a buffer")
        };
        let unsubmitted =
            || Error::Options("the encoder of this reading was dropped, not submitted".to_owned());
        let values = mapped_values(
            &pending.gpu,
            &carrier.buffer,
            carrier.stamp,
            pending.shape.iter().product(),
            outcome.ok_or_else(unsubmitted)?,
        )?;
        self.carrier = Some(carrier);
        Array::new(pending.shape, values)
    }
}

impl Player {
    pub fn record_reading(
        &self,
        encoder: &mut CommandEncoder,
        stretches: &[Stretch],
        shape: Vec<usize>,
        reading: &mut Reading,
    ) -> Result<()> {
        // A row count that changes from frame to frame must not make new buffers.
        let room = match stretches {
            [only] => self.whole(only.from.slot).size(),
            _ => 0,
        };
        reading.start(&self.gpu, encoder, shape, room, |encoder, into| {
            self.record_copy_out(encoder, stretches, "the reading", into)
        })
    }

    pub fn record_buffer_reading(
        &self,
        encoder: &mut CommandEncoder,
        values: BufferSlice,
        reading: &mut Reading,
    ) -> Result<()> {
        let len = values.size().div_ceil(4).max(1);
        require_fit(&values, "the reading", len as usize, wgpu::BufferUsages::COPY_SRC)?;
        reading.start(&self.gpu, encoder, vec![len as usize], 0, |encoder, into| {
            encoder.copy_buffer_to_buffer(
                values.buffer(),
                values.offset(),
                into.buffer(),
                into.offset(),
                4 * len,
            );
            Ok(())
        })
    }
}

impl std::fmt::Debug for Reading {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Reading").field("is_pending", &self.is_pending()).finish_non_exhaustive()
    }
}
