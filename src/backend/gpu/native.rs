//! What differs on Vulkan, Metal and DX12: wgpu reports an error at once, and a result arrives only while
//! the device is polled. `browser.rs` is the other side.

use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_intrusive::channel::shared::oneshot_channel;
use wgpu::naga;

use super::{Gpu, LOST, lost};
use crate::base::{Error, Result};

pub(super) async fn offered(instance: &wgpu::Instance) -> Vec<wgpu::Adapter> {
    instance.enumerate_adapters(wgpu::Backends::all()).await
}

/// In a debug build wgpu embeds a shader's text in its SPIR-V, under a language number that Debian 12's
/// validation layer rejects. A parsed module has no text. If parsing fails, wgpu is left to say why.
pub(crate) fn shader(source: &str, features: wgpu::Features) -> wgpu::ShaderSource<'_> {
    let source = crate::backend::plan::for_naga(source);
    let Ok(mut parsed) = naga::front::wgsl::parse_str(source) else {
        return wgpu::ShaderSource::Wgsl(source.into());
    };
    // Vulkan promises that a barrier makes a buffer's writes visible only if the buffer is marked so.
    if source.contains("storageBarrier") && features.contains(wgpu::Features::MEMORY_DECORATION_COHERENT) {
        let written =
            naga::AddressSpace::Storage { access: naga::StorageAccess::LOAD | naga::StorageAccess::STORE };
        for (_, buffer) in parsed.global_variables.iter_mut().filter(|(_, global)| global.space == written) {
            buffer.memory_decorations |= naga::MemoryDecorations::COHERENT;
        }
    }
    wgpu::ShaderSource::Naga(std::borrow::Cow::Owned(parsed))
}

/// Calls `then` once the errors of all calls so far are known, which here they are.
pub(super) fn when_answered(then: impl FnOnce()) {
    then();
}

impl Gpu {
    /// Runs `work`, and turns whatever wgpu objects to into an error.
    pub(super) fn guarded<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        let scopes = self.open_scopes();
        let value = work();
        let errors: Vec<_> =
            scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
        match (self.fault.get(), errors.first()) {
            (_, Some(wgpu::Error::OutOfMemory { .. })) => {
                Err(Error::OutOfMemory("its driver has refused an allocation".to_owned()))
            }
            (Some(fault), _) => Err(Error::Device(fault.clone())),
            (_, Some(error)) => Err(self.failure(error)),
            (None, None) if self.lent && self.is_lost() => Err(lost()),
            (None, None) => Ok(value),
        }
    }

    /// The error for `cause`, unless that is only a consequence of the device's loss.
    pub(super) fn failure(&self, cause: impl std::fmt::Display) -> Error {
        if self.is_lost() {
            return Error::Device(self.fault.get_or_init(|| LOST.to_owned()).clone());
        }
        Error::Device(cause.to_string())
    }

    /// A lost device reports no more errors, so a request that is always wrong tells whether it is lost.
    /// Nothing reaches the driver.
    fn is_lost(&self) -> bool {
        let scope = self.device.push_error_scope(wgpu::ErrorFilter::Validation);
        self.buffer("nilgrad probe", 0, wgpu::BufferUsages::empty());
        pollster::block_on(scope.pop()).is_none()
    }

    /// Awaits something that the device will do, while a thread polls it.
    pub(super) async fn until<T>(&self, event: impl Future<Output = T>) -> Result<T> {
        let gpu = Arc::new(self.clone());
        let awaited = Arc::downgrade(&gpu);
        let (sender, failure) = oneshot_channel();
        std::thread::Builder::new()
            .spawn(move || keep_polling(&awaited).map_err(|error| drop(sender.send(error))))
            .map_err(|cause| Error::Device(format!("no thread could be started to poll it: {cause}")))?;
        // On a lost device the event may never come.
        let mut event = pin!(event);
        let mut failure = pin!(failure.receive());
        let either = |context: &mut Context| match event.as_mut().poll(context) {
            Poll::Ready(outcome) => Poll::Ready(Ok(outcome)),
            Poll::Pending => failure.as_mut().poll(context).map(|error| Err(error.unwrap_or_else(lost))),
        };
        std::future::poll_fn(either).await
    }
}

/// Polls until nothing waits any more. A blocking poll would not do, since the encoder may not be submitted yet.
fn keep_polling(awaited: &Weak<Gpu>) -> Result<()> {
    while awaited.upgrade().map(|gpu| gpu.poll(wgpu::PollType::Poll)).transpose()?.is_some() {
        std::thread::sleep(Duration::from_micros(250));
    }
    Ok(())
}
