//! A result on its way from an app's encoder to the host.

use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_intrusive::channel::shared::{OneshotReceiver, oneshot_channel};

use super::{Gpu, Player, Stretch};
use crate::{Array, Error, Result};

/// Carries a result to the host without blocking. [`Recorder::read`](crate::Recorder::read) starts
/// it, and it arrives some time after the encoder is submitted. Use one again and again: it keeps its buffer.
#[derive(Default)]
pub struct Reading {
    /// The device that `buffer` belongs to.
    device: Option<wgpu::Device>,
    buffer: Option<wgpu::Buffer>,
    pending: Option<Pending>,
}

struct Pending {
    gpu: Gpu,
    shape: Vec<usize>,
    mapped: OneshotReceiver<Result<(), wgpu::BufferAsyncError>>,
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

    /// Resolves to the result. Meanwhile a thread polls the device, so that this needs no event loop.
    pub async fn wait(&mut self) -> Result<Array> {
        if let Some(arrived) = self.poll()? {
            return Ok(arrived);
        }
        let pending =
            self.pending.as_ref().ok_or_else(|| Error::Options("nothing is being read".to_owned()))?;
        let gpu = Arc::new(pending.gpu.clone());
        let awaited = Arc::downgrade(&gpu);
        let (sender, failure) = oneshot_channel();
        std::thread::Builder::new()
            .spawn(move || keep_polling(&awaited).map_err(|error| drop(sender.send(error))))
            .map_err(|cause| Error::Device(format!("no thread could be started to poll it: {cause}")))?;
        // On a lost device the mapping may never end.
        let outcome = {
            let (mut mapped, mut failure) = (pin!(pending.mapped.receive()), pin!(failure.receive()));
            let either = |context: &mut Context| match mapped.as_mut().poll(context) {
                Poll::Ready(outcome) => Poll::Ready(Ok(outcome)),
                Poll::Pending => {
                    failure.as_mut().poll(context).map(|error| Err(error.unwrap_or_else(super::lost)))
                }
            };
            std::future::poll_fn(either).await?
        };
        self.take(outcome)
    }

    fn take(&mut self, outcome: Option<Result<(), wgpu::BufferAsyncError>>) -> Result<Array> {
        let (Some(pending), Some(buffer)) = (self.pending.take(), self.buffer.take()) else {
            unreachable!("a pending reading has a buffer")
        };
        let unsubmitted =
            || Error::Options("the encoder of this reading was dropped, not submitted".to_owned());
        let values = super::readback::mapped_values(
            &pending.gpu,
            &buffer,
            pending.shape.iter().product(),
            outcome.ok_or_else(unsubmitted)?,
        )?;
        self.buffer = Some(buffer);
        Array::new(pending.shape, values)
    }
}

/// Polls until nothing waits any more. A blocking poll would not do, since the encoder may not be submitted yet.
fn keep_polling(awaited: &Weak<Gpu>) -> Result<()> {
    while awaited.upgrade().map(|gpu| gpu.poll(wgpu::PollType::Poll)).transpose()?.is_some() {
        std::thread::sleep(Duration::from_micros(250));
    }
    Ok(())
}

impl Player {
    pub fn record_reading(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        stretches: &[Stretch],
        shape: Vec<usize>,
        reading: &mut Reading,
    ) -> Result<()> {
        if reading.is_pending() {
            return Err(Error::Options(
                "the reading's last result has not been taken yet; see Reading::is_pending".to_owned(),
            ));
        }
        let bytes = 4 * shape.iter().product::<usize>();
        // A row count that changes from frame to frame must not make new buffers.
        let most = stretches
            .iter()
            .map(|stretch| self.buffers[stretch.from.slot].size() as usize)
            .filter(|_| stretches.len() == 1);
        let buffer = match reading.buffer.take().filter(|buffer| {
            buffer.size() >= bytes as u64 && reading.device.as_ref() == Some(&self.gpu.device)
        }) {
            Some(buffer) => buffer,
            None => self.gpu.guarded(|| self.gpu.readable_buffer(most.fold(bytes, usize::max)))?,
        };
        self.record_copy_out(encoder, stretches, "the reading", buffer.slice(..))?;
        let (sender, mapped) = oneshot_channel();
        encoder.map_buffer_on_submit(&buffer, wgpu::MapMode::Read, ..bytes as u64, move |outcome| {
            drop(sender.send(outcome))
        });
        let pending = Some(Pending { gpu: self.gpu.clone(), shape, mapped });
        *reading = Reading { device: Some(self.gpu.device.clone()), buffer: Some(buffer), pending };
        Ok(())
    }
}
