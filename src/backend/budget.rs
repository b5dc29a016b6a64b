//! The memory that a plan may count on by default.
//!
//! It follows from all that a device has, and not from what is free. So a run is cut alike each time, and gives the
//! same bits.

use std::sync::OnceLock;

use crate::backend::plan::AdapterClass;

/// An eighth is left for the system, the display and the data.
fn usable(bytes: u64) -> Option<usize> {
    usize::try_from(bytes / 8 * 7).ok().filter(|&bytes| bytes > 0)
}

/// That of the host, or of the container that this process is in.
pub(crate) fn of_host() -> Option<usize> {
    static TOTAL: OnceLock<u64> = OnceLock::new();
    usable(*TOTAL.get_or_init(host_memory))
}

#[cfg(not(target_family = "wasm"))]
fn host_memory() -> u64 {
    let Ok(mut system) = sysinfo::System::new() else { return 0 };
    system.refresh_memory_specifics(sysinfo::MemoryRefreshKind::nothing().with_ram());
    system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory)
}

/// A browser does not tell.
#[cfg(target_family = "wasm")]
fn host_memory() -> u64 {
    0
}

/// Only a graphics card has memory of its own.
pub(crate) fn of_adapter(adapter: &wgpu::Adapter, class: AdapterClass) -> Option<usize> {
    if class == AdapterClass::Discrete { usable(card_memory(adapter)?) } else { of_host() }
}

#[cfg(any(windows, target_os = "linux"))]
fn card_memory(adapter: &wgpu::Adapter) -> Option<u64> {
    const DEVICE_LOCAL: u32 = 1;
    // SAFETY: it only asks a live adapter for its description, and destroys nothing.
    unsafe {
        #[cfg(windows)]
        if let Some(dx12) = adapter.as_hal::<wgpu::hal::api::Dx12>() {
            return Some(dx12.raw_adapter().GetDesc1().ok()?.DedicatedVideoMemory as u64);
        }
        let vulkan = adapter.as_hal::<wgpu::hal::api::Vulkan>()?;
        let instance = vulkan.shared_instance().raw_instance();
        let memory = instance.get_physical_device_memory_properties(vulkan.raw_physical_device());
        let own =
            memory.memory_heaps_as_slice().iter().filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0);
        own.map(|heap| heap.size).max()
    }
}

#[cfg(not(any(windows, target_os = "linux")))]
fn card_memory(_: &wgpu::Adapter) -> Option<u64> {
    None
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn vulkan_and_the_host_tell_their_memory() {
        let adapter = &crate::backend::gpu::adapters()[0];
        for budget in [of_adapter(adapter, AdapterClass::Discrete), of_host()] {
            assert!(budget.is_some_and(|bytes| (1 << 28..1 << 44).contains(&bytes)), "{budget:?}");
        }
    }
}
