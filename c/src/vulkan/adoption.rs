//! Makes a wgpu device of the app's Vulkan device.

use std::ffi::c_void;
use std::fmt::Display;
use std::sync::{Arc, OnceLock};

use ash::vk::{self, Handle as _};
use nilgrad::wgpu::{self, Features, hal};
use nilgrad::{Device, Error};

use super::Vulkan;
use super::disguise::disguised;
use super::features::Enabled;
use super::names::*;
use super::queue::{self, QueueLock};
use crate::arguments::{items, required};
use crate::device::{Adopted, NilgradDevice};
use crate::results::create;
use crate::status::{Failure, NilgradStatus, Result};

/// The app's device, and the queue that nilgrad may submit to.
#[repr(C)]
pub struct NilgradVulkanDevice {
    /// nilgrad loads every Vulkan function through this one.
    pub get_instance_proc_addr: PFN_vkGetInstanceProcAddr,
    pub instance: VkInstance,
    /// The apiVersion that the instance was created with: 1.1 or later.
    pub api_version: u32,
    pub physical_device: VkPhysicalDevice,
    pub device: VkDevice,
    /// What the device was created with. nilgrad uses no feature that is not enabled in its chain, and reads it
    /// only during the adoption.
    pub create_info: *const VkDeviceCreateInfo,
    /// The family must have graphics and compute.
    pub queue_family_index: u32,
    pub queue_index: u32,
    /// Both NULL, or called before and after each use of the queue, on any thread. They must not call nilgrad.
    pub lock_queue: Option<unsafe extern "C" fn(user_data: *mut c_void)>,
    pub unlock_queue: Option<unsafe extern "C" fn(user_data: *mut c_void)>,
    pub user_data: *mut c_void,
}

/// Runs nilgrad on the app's device. It never destroys the app's objects, which must outlive the result and all that
/// is made from it. Freeing the last of those waits until the queue is idle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nilgrad_vulkan_adopt(
    vulkan: Option<&NilgradVulkanDevice>,
    result: Option<&mut *mut NilgradDevice>,
) -> NilgradStatus {
    create(result, || {
        // SAFETY: by the header's contract, the fields describe a valid device that outlives the result.
        let (device, queue) = unsafe { required(vulkan, "vulkan")?.open() }?;
        let loss = Arc::new(OnceLock::new());
        let reported = loss.clone();
        device.set_device_lost_callback(move |_, cause| drop(reported.set(cause)));
        Ok(NilgradDevice {
            device: Device::from_wgpu(&device, &queue)?,
            adopted: Some(Arc::new(Adopted { device, queue, loss })),
        })
    })
}

fn unsuitable(cause: impl Display) -> Failure {
    Error::NoDevice(format!("the Vulkan device does not suit: {cause}")).into()
}

/// Refuses a version before 1.`minor`.
fn require_version(version: u32, minor: u32, whose: &str) -> Result<()> {
    if version >= vk::make_api_version(0, 1, minor, 0) {
        return Ok(());
    }
    let found = vk::api_version_minor(version);
    Err(unsuitable(format!("{whose} has Vulkan 1.{found}, but 1.{minor} is needed")))
}

/// The instance's functions, if the physical device has Vulkan 1.`minor`.
///
/// # Safety
///
/// Each handle must be null, or valid and from `loader`.
pub(super) unsafe fn load_instance(
    loader: vk::PFN_vkGetInstanceProcAddr,
    instance: vk::Instance,
    physical_device: vk::PhysicalDevice,
    minor: u32,
) -> Result<ash::Instance> {
    required((!instance.is_null()).then_some(()), "instance")?;
    required((!physical_device.is_null()).then_some(()), "physical_device")?;
    // SAFETY: the caller vouches for the handles, and they are not null.
    let (instance, properties) = unsafe {
        let instance = ash::Instance::load(&ash::StaticFn { get_instance_proc_addr: loader }, instance);
        let properties = instance.get_physical_device_properties(physical_device);
        (instance, properties)
    };
    require_version(properties.api_version, minor, "the GPU")?;
    Ok(instance)
}

/// For each method, the fields must be null or as their comments say.
impl NilgradVulkanDevice {
    unsafe fn open(&self) -> Result<(wgpu::Device, wgpu::Queue)> {
        let loader = required(self.get_instance_proc_addr, "get_instance_proc_addr")?;
        required((!self.device.is_null()).then_some(()), "device")?;
        require_version(self.api_version, 1, "the instance")?;
        let lock = self.queue_lock()?;
        // SAFETY: the caller vouches for the fields, and each call has checked what the later ones need.
        unsafe {
            let info = required(self.create_info.as_ref(), "create_info")?;
            let instance = load_instance(loader, self.instance, self.physical_device, 1)?;
            self.require_queue(&instance, info)?;
            let enabled = Enabled::of(info)?;
            let shared =
                queue::share(&instance, self.device, self.queue_family_index, self.queue_index, lock)?;
            disguised(loader, &instance, self.api_version, |entry, instance| {
                self.open_with_hal(entry, instance, shared, &enabled)
            })
        }
    }

    fn queue_lock(&self) -> Result<Option<QueueLock>> {
        match (self.lock_queue, self.unlock_queue) {
            (Some(lock), Some(unlock)) => Ok(Some(QueueLock { lock, unlock, user_data: self.user_data })),
            (None, None) => Ok(None),
            _ => Err(Failure::argument("`lock_queue` and `unlock_queue` go together, and one is NULL")),
        }
    }

    unsafe fn require_queue(&self, instance: &ash::Instance, info: &VkDeviceCreateInfo) -> Result<()> {
        if info.s_type != vk::StructureType::DEVICE_CREATE_INFO {
            return Err(Failure::argument("`create_info` has another sType than a VkDeviceCreateInfo"));
        }
        let family = self.queue_family_index;
        let index = self.queue_index;
        // SAFETY: the caller vouches for the struct that the device was created with, and for the physical device.
        let (created, families) = unsafe {
            (
                items(info.p_queue_create_infos, info.queue_create_info_count as usize, "pQueueCreateInfos")?,
                instance.get_physical_device_queue_family_properties(self.physical_device),
            )
        };
        // `vkGetDeviceQueue` cannot give a queue that has flags.
        let has_queue = |queues: &vk::DeviceQueueCreateInfo| {
            queues.queue_family_index == family && index < queues.queue_count && queues.flags.is_empty()
        };
        if !created.iter().any(has_queue) {
            return Err(Failure::argument(format!(
                "`create_info` has no plain queue {index} in family {family}"
            )));
        }
        // wgpu's barriers name the vertex and fragment stages too.
        let needed = vk::QueueFlags::GRAPHICS | vk::QueueFlags::COMPUTE;
        match families.get(family as usize) {
            Some(properties) if properties.queue_flags.contains(needed) => Ok(()),
            _ => Err(unsuitable(format!("the queue family {family} lacks graphics or compute"))),
        }
    }

    /// `entry` and `instance` must be disguised.
    unsafe fn open_with_hal(
        &self,
        entry: ash::Entry,
        instance: ash::Instance,
        (device, claim): (ash::Device, queue::Claim),
        enabled: &Enabled,
    ) -> Result<(wgpu::Device, wgpu::Queue)> {
        // SAFETY: the disguise has the functions of this extension, and wgpu-hal needs the others only for
        // surfaces. Given a callback, it does not destroy the instance.
        let instance = unsafe {
            hal::vulkan::Instance::from_raw(
                entry,
                instance,
                self.api_version,
                0,
                None,
                vec![ash::khr::get_physical_device_properties2::NAME],
                wgpu::InstanceFlags::empty(),
                wgpu::MemoryBudgetThresholds::default(),
                false,
                Some(Box::new(|| ())),
            )
        }
        .map_err(unsuitable)?;
        let mut exposed = instance.expose_adapter(self.physical_device).ok_or_else(|| {
            unsuitable("its driver is not conformant, or its first queue family has no graphics")
        })?;

        // The first two need nothing of Vulkan's to be enabled.
        let mut usable = Features::PIPELINE_CACHE | Features::MEMORY_DECORATION_COHERENT;
        usable.set(Features::SUBGROUP, enabled.subgroup_size_control);
        exposed.features &= usable;
        exposed.features.set(Features::SHADER_F16, enabled.has_f16());
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("nilgrad"),
            required_features: exposed.features,
            required_limits: exposed.capabilities.limits.clone(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };

        // SAFETY: the disguised adapter counts on no feature but these, which the app has enabled, and uses no
        // extension that is not listed. Given a callback, wgpu-hal does not destroy the device. All three of its
        // objects come from the same instance.
        unsafe {
            let open = exposed.adapter.device_from_raw(
                device,
                Some(Box::new(move || drop(claim))),
                &[],
                descriptor.required_features,
                &descriptor.required_limits,
                &descriptor.memory_hints,
                self.queue_family_index,
                self.queue_index,
            );
            let open = open.map_err(|cause| Error::Device(cause.to_string()))?;
            let adapter = wgpu::Instance::from_hal::<Vulkan>(instance).create_adapter_from_hal(exposed);
            Ok(adapter
                .create_device_from_hal(open, &descriptor)
                .map_err(|cause| Error::Device(cause.to_string()))?)
        }
    }
}
