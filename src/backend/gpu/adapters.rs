//! Finds the machine's adapters.

use std::fmt;

use crate::backend::plan::AdapterClass;
use crate::backend::plan::Matrices;
use crate::base::wait::blocking;

/// Describes a device.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The adapter's name.
    pub name: String,
    /// `vulkan`, `metal`, `dx12`, `webgpu` or `cpu`.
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
pub(crate) async fn find_adapters() -> Vec<wgpu::Adapter> {
    if wgpu::Instance::enabled_backend_features().is_empty() {
        return Vec::new();
    }
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.backends = wgpu::Backends::PRIMARY;
    let instance = wgpu::Instance::new(descriptor.with_env());
    let mut adapters = super::platform::offered(&instance).await;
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

/// The same, at once. A browser has none to give that way.
pub(crate) fn adapters() -> Vec<wgpu::Adapter> {
    blocking(async { Ok(find_adapters().await) }).unwrap_or_default()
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
        // A browser may keep the name to itself.
        name: if info.name.is_empty() { "WebGPU adapter".to_owned() } else { info.name.clone() },
        backend: info.backend.to_str().to_owned(),
        driver: format!("{} {}", info.driver, info.driver_info).trim().to_owned(),
        class: Some(class(info)),
    }
}

/// The adapter's cooperative matrices, if they suit `shaders/multiply_matrices.wgsl`.
pub(super) fn matrices(adapter: &wgpu::Adapter) -> Option<Matrices> {
    use wgpu::{CooperativeScalarType as Scalar, Features};
    let needed = Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SUBGROUP | Features::SHADER_F16;
    let info = adapter.get_info();
    // For Metal wgpu always reports 64, but Apple's GPUs, which alone have such matrices there, run 32.
    let lanes = if info.backend == wgpu::Backend::Metal { 32 } else { info.subgroup_max_size.max(1) };
    let units = (256 / lanes as usize).min(8);
    let offered = adapter.cooperative_matrix_properties();
    let is_offered = |&side: &u32| {
        let wanted = ([side; 3], Scalar::F16, Scalar::F32);
        offered
            .iter()
            .any(|offer| ([offer.m_size, offer.n_size, offer.k_size], offer.ab_type, offer.cr_type) == wanted)
    };
    // They take 25 KiB of workgroup memory, and a fold in their dispatch 4 more.
    let fits = units >= 4 && adapter.limits().max_compute_workgroup_storage_size >= 29 << 10;
    let side =
        [16, 8].into_iter().find(is_offered).filter(|_| fits && adapter.features().contains(needed))?;
    Some(Matrices { side: side as usize, units })
}
