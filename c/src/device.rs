//! Choosing where to run.

use std::sync::{Arc, OnceLock};

use nilgrad::{Device, wgpu};

use crate::arguments::{Text, required};
use crate::bytes::{NilgradBytes, json};
use crate::results::{create, create_view, free};
use crate::status::NilgradStatus;

/// Where gradients are computed: a GPU, or the CPU path.
pub struct NilgradDevice {
    pub(crate) device: Device,
    pub(crate) adopted: Option<Arc<Adopted>>,
}

/// An app's own device, as wgpu sees it.
pub(crate) struct Adopted {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    /// Why it was lost, once it is.
    pub loss: Arc<OnceLock<String>>,
}

/// Opens a device. `name` is "auto" (a hardware GPU, or else the CPU path), "cpu", "gpu" (even a software one),
/// "hardware", or an adapter's number or a part of its name.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_device_open(name: Text, result: Option<&mut *mut NilgradDevice>) -> NilgradStatus {
    create(result, || Ok(NilgradDevice { device: Device::select(name.required("name")?)?, adopted: None }))
}

/// The same device, but that it uses the kernels that `nilgrad tune` has found, and keeps compiled ones in the
/// user's cache folder. Both are to be freed.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_device_with_cache(
    device: Option<&NilgradDevice>,
    result: Option<&mut *mut NilgradDevice>,
) -> NilgradStatus {
    create(result, || {
        let NilgradDevice { device, adopted } = required(device, "device")?;
        Ok(NilgradDevice { device: device.clone().with_cache(), adopted: adopted.clone() })
    })
}

/// A JSON object with the device's "name", "backend", "driver" and "class".
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_device_info(
    device: Option<&NilgradDevice>,
    result: Option<&mut *mut NilgradBytes>,
) -> NilgradStatus {
    create_view(result, || Ok(json(required(device, "device")?.device.info())))
}

/// A JSON array with such an object for each of the machine's adapters, best first.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_adapters(result: Option<&mut *mut NilgradBytes>) -> NilgradStatus {
    create_view(result, || Ok(json(&Device::adapters())))
}

#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_device_free(device: Option<Box<NilgradDevice>>) {
    free(device);
}
