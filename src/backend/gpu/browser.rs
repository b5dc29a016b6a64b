//! What differs on WebGPU: the browser polls the device, and reports an error only later. `native.rs` is the other side.
//!
//! Work that has failed leaves its results as they were, and they can still be read. So no result is handed on
//! before the browser has answered for every call so far. By then it is not known whose call failed, and so an
//! error ends the use of the whole device.

use std::cell::RefCell;

use wasm_bindgen_futures::js_sys::Promise;
use wasm_bindgen_futures::wasm_bindgen::JsValue;
use wasm_bindgen_futures::{JsFuture, future_to_promise, spawn_local};

use super::Gpu;
use crate::base::{Error, Result};

thread_local! {
    /// Resolves once the errors of all calls so far are in their devices' `fault`.
    static ANSWERED: RefCell<Promise> = RefCell::new(Promise::resolve(&JsValue::UNDEFINED));
}

/// A browser offers one adapter for each request.
pub(super) async fn offered(instance: &wgpu::Instance) -> Vec<wgpu::Adapter> {
    let power_preference = wgpu::PowerPreference::HighPerformance;
    Vec::from_iter(
        instance
            .request_adapter(&wgpu::RequestAdapterOptions { power_preference, ..Default::default() })
            .await,
    )
}

pub(super) fn shader(source: &str, _: wgpu::Features) -> wgpu::ShaderSource<'_> {
    wgpu::ShaderSource::Wgsl(source.into())
}

/// Calls `then` once the errors of all calls so far are known.
pub(super) fn when_answered(then: impl FnOnce() + 'static) {
    let earlier = answered();
    spawn_local(async move { drop(earlier.await.map(|_| then())) });
}

impl Gpu {
    /// Runs `work`, and puts whatever the browser later objects to in `fault`.
    pub(super) fn guarded<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        let [internal, validation, memory] = self.open_scopes();
        let value = work();
        // wgpu panics on reading an internal error, which a browser raises when its compiler fails. So that scope
        // is left unread. The pipeline is then invalid, and its first use is an error of validation.
        let answers = [memory.pop(), validation.pop()];
        drop(internal);
        let earlier = answered();
        let fault = self.fault.clone();
        ANSWERED.set(future_to_promise(async move {
            earlier.await?;
            for answer in answers {
                if let Some(error) = answer.await {
                    fault.get_or_init(|| error.to_string());
                }
            }
            Ok(JsValue::UNDEFINED)
        }));
        self.known_fault().map_or(Ok(value), Err)
    }

    /// The error for `cause`, unless that is only a consequence of an earlier one.
    pub(super) fn failure(&self, cause: impl std::fmt::Display) -> Error {
        self.known_fault().unwrap_or_else(|| Error::Device(cause.to_string()))
    }

    /// Awaits something that the device will do.
    pub(super) async fn until<T>(&self, event: impl Future<Output = T>) -> Result<T> {
        Ok(event.await)
    }
}

fn answered() -> JsFuture {
    ANSWERED.with_borrow(|promise| promise.clone().into())
}
