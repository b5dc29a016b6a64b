//! Shows wgpu-hal a physical device with no optional feature, and with no later version than the app asked for.
//!
//! wgpu-hal takes it that whatever the physical device offers has been enabled, such as timeline semaphores, robust
//! access and the latest SPIR-V, since it usually makes the device itself. So it gets a loader that answers for
//! the driver, and is told apart which features the app has enabled.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::mem::transmute;

use ash::vk;

/// The app's own functions. Vulkan's signatures have no place for them, so they are the thread's for a while.
#[derive(Clone, Copy)]
struct Driver {
    loader: vk::PFN_vkGetInstanceProcAddr,
    properties: vk::PFN_vkGetPhysicalDeviceProperties,
    api_version: u32,
}

thread_local! {
    static DRIVER: Cell<Option<Driver>> = const { Cell::new(None) };
}

/// Runs `open` with a disguised loader and instance. wgpu-hal asks them about the physical device only while it
/// opens an adapter and a device, which `open` must do on this thread.
///
/// # Safety
///
/// `instance` must come from `loader`, and have Vulkan 1.1 or later.
pub unsafe fn disguised<T>(
    loader: vk::PFN_vkGetInstanceProcAddr,
    instance: &ash::Instance,
    api_version: u32,
    open: impl FnOnce(ash::Entry, ash::Instance) -> T,
) -> T {
    DRIVER.set(Some(Driver {
        loader,
        properties: instance.fp_v1_0().get_physical_device_properties,
        api_version,
    }));
    let functions = ash::StaticFn { get_instance_proc_addr };
    // SAFETY: the loader gives the app's own functions, or ones below that have the same signatures.
    let (entry, instance) = unsafe {
        (ash::Entry::from_static_fn(functions.clone()), ash::Instance::load(&functions, instance.handle()))
    };
    let opened = open(entry, instance);
    DRIVER.set(None);
    opened
}

unsafe extern "system" fn get_instance_proc_addr(
    instance: vk::Instance,
    name: *const c_char,
) -> vk::PFN_vkVoidFunction {
    let driver = DRIVER.get()?;
    // SAFETY: the caller gives a string and the app's instance, and casts a function back to the type of its name.
    unsafe {
        match CStr::from_ptr(name).to_bytes() {
            b"vkGetPhysicalDeviceProperties" => {
                transmute::<vk::PFN_vkGetPhysicalDeviceProperties, vk::PFN_vkVoidFunction>(properties)
            }
            b"vkGetPhysicalDeviceFeatures2KHR" => {
                transmute::<vk::PFN_vkGetPhysicalDeviceFeatures2, vk::PFN_vkVoidFunction>(no_features)
            }
            // The app need not enable the extension, which is part of Vulkan 1.1.
            b"vkGetPhysicalDeviceProperties2KHR" => {
                (driver.loader)(instance, c"vkGetPhysicalDeviceProperties2".as_ptr())
            }
            _ => (driver.loader)(instance, name),
        }
    }
}

unsafe extern "system" fn properties(
    device: vk::PhysicalDevice,
    properties: *mut vk::PhysicalDeviceProperties,
) {
    let Some(driver) = DRIVER.get() else { return };
    // SAFETY: these are the arguments of the function that this one stands for.
    unsafe {
        (driver.properties)(device, properties);
        (*properties).api_version = (*properties).api_version.min(driver.api_version);
    }
}

/// Leaves each feature false, as wgpu-hal has set it.
unsafe extern "system" fn no_features(_: vk::PhysicalDevice, _: *mut vk::PhysicalDeviceFeatures2<'_>) {}
