//! Runs on an app's own Vulkan device, and in its buffers.

mod adoption;
mod barriers;
mod buffer;
mod disguise;
mod features;
mod frame;
mod names;
mod queue;
mod reading;

use std::sync::Arc;

use nilgrad::{Error, wgpu};

use crate::arguments::required;
use crate::device::{Adopted, NilgradDevice};
use crate::status::{Failure, Result};

type Vulkan = wgpu::hal::api::Vulkan;

fn adopted(device: Option<&NilgradDevice>) -> Result<&Arc<Adopted>> {
    let adopted = required(device, "device")?.adopted.as_ref();
    adopted.ok_or_else(|| Failure::argument("`device` is not the app's own; see nilgrad_vulkan_adopt"))
}

impl Adopted {
    /// Refuses an object of another device, which wgpu would mistake for one of this device's.
    fn require_own(&self, owner: Option<&Arc<Self>>, name: &str) -> Result<()> {
        match owner {
            Some(owner) if std::ptr::eq(&**owner, self) => Ok(()),
            _ => Err(Failure::argument(format!("`{name}` belongs to another device than the frame"))),
        }
    }

    /// Runs `work`, and turns whatever wgpu objects to into an error.
    fn guarded<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let scopes = [Internal, Validation, OutOfMemory].map(|filter| self.device.push_error_scope(filter));
        let value = work();
        let errors =
            Vec::from_iter(scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())));
        let error = match (self.loss.get(), errors.first()) {
            (None, None) => return Ok(value),
            (Some(cause), _) => Error::Device(format!("it was lost: {cause}")),
            (_, Some(wgpu::Error::OutOfMemory { .. })) => {
                Error::OutOfMemory("its driver has refused an allocation".to_owned())
            }
            (_, Some(error)) => Error::Device(error.to_string()),
        };
        Err(error.into())
    }
}
