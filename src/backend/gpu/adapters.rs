//! Finds the machine's adapters.

use std::fmt;

use crate::backend::plan::AdapterClass;

/// Describes a device.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The adapter's name.
    pub name: String,
    /// `vulkan`, `metal`, `dx12` or `cpu`.
    pub backend: String,
    /// The driver and its version.
    pub driver: String,
    /// `None` for the CPU path.
    pub class: Option<AdapterClass>,
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.class {
            Some(class) => write!(f, "{} ({}, {class})", self.name, self.backend),
            None => write!(f, "{}", self.name),
        }
    }
}

/// The adapters that can run compute kernels, best first. wgpu's variables, such as
/// `WGPU_BACKEND` and `WGPU_ADAPTER_NAME`, narrow the list.
pub(crate) fn adapters() -> Vec<wgpu::Adapter> {
    if wgpu::Instance::enabled_backend_features().is_empty() {
        return Vec::new();
    }
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.backends = wgpu::Backends::PRIMARY;
    let instance = wgpu::Instance::new(descriptor.with_env());
    let mut adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::all()));
    let name = std::env::var("WGPU_ADAPTER_NAME").unwrap_or_default().to_lowercase();
    adapters.retain(|adapter| {
        adapter.get_downlevel_capabilities().flags.contains(wgpu::DownlevelFlags::COMPUTE_SHADERS)
            && adapter.get_info().name.to_lowercase().contains(&name)
    });
    let saves_power = wgpu::PowerPreference::from_env() == Some(wgpu::PowerPreference::LowPower);
    adapters.sort_by_key(|adapter| match class(&adapter.get_info()) {
        AdapterClass::Discrete => 1,
        AdapterClass::Integrated if saves_power => 0,
        AdapterClass::Integrated => 2,
        AdapterClass::Software => 3,
    });
    adapters
}

pub(super) fn class(info: &wgpu::AdapterInfo) -> AdapterClass {
    match info.device_type {
        wgpu::DeviceType::DiscreteGpu => AdapterClass::Discrete,
        wgpu::DeviceType::Cpu => AdapterClass::Software,
        _ => AdapterClass::Integrated,
    }
}

pub(crate) fn describe(info: &wgpu::AdapterInfo) -> DeviceInfo {
    DeviceInfo {
        name: info.name.clone(),
        backend: info.backend.to_str().to_owned(),
        driver: format!("{} {}", info.driver, info.driver_info).trim().to_owned(),
        class: Some(class(info)),
    }
}
