//! Which of the features that nilgrad can use a GPU offers, and which the app has enabled.

use ash::vk::{self, StructureType as Type};
use nilgrad::Error;

use super::adoption::load_instance;
use super::names::*;
use crate::arguments::required;
use crate::status::{NilgradStatus, Result, call};

/// What a `VkDeviceCreateInfo` enables, in the structs of a version or in those of the extensions.
#[derive(Default)]
pub(super) struct Enabled {
    pub subgroup_size_control: bool,
    float16: bool,
    storage_16_bit: bool,
    memory_model: bool,
    memory_model_device_scope: bool,
}

impl Enabled {
    /// # Safety
    ///
    /// The chain of `info` must be valid, as it was for `vkCreateDevice`.
    pub unsafe fn of(info: &VkDeviceCreateInfo) -> Result<Self> {
        let mut enabled = Self::default();
        let mut next = info.p_next.cast::<vk::BaseInStructure>();
        while !next.is_null() {
            // SAFETY: each link of a valid chain starts as a `VkBaseInStructure` does.
            unsafe {
                enabled.add(next);
                next = (*next).p_next;
            }
        }
        if enabled.memory_model && !enabled.memory_model_device_scope {
            let cause = "with vulkanMemoryModel, nilgrad's atomics also need vulkanMemoryModelDeviceScope";
            return Err(Error::NoDevice(cause.to_owned()).into());
        }
        Ok(enabled)
    }

    pub fn has_f16(&self) -> bool {
        self.float16 && self.storage_16_bit
    }

    /// # Safety
    ///
    /// `link` must point to the struct that its type names.
    unsafe fn add(&mut self, link: *const vk::BaseInStructure) {
        let on = |flag: vk::Bool32| flag != vk::FALSE;
        // SAFETY: each cast is to the struct of that type.
        unsafe {
            match (*link).s_type {
                Type::PHYSICAL_DEVICE_VULKAN_1_1_FEATURES => {
                    let features = &*link.cast::<vk::PhysicalDeviceVulkan11Features>();
                    self.storage_16_bit = on(features.storage_buffer16_bit_access)
                        && on(features.uniform_and_storage_buffer16_bit_access);
                }
                Type::PHYSICAL_DEVICE_16BIT_STORAGE_FEATURES => {
                    let features = &*link.cast::<vk::PhysicalDevice16BitStorageFeatures>();
                    self.storage_16_bit = on(features.storage_buffer16_bit_access)
                        && on(features.uniform_and_storage_buffer16_bit_access);
                }
                Type::PHYSICAL_DEVICE_VULKAN_1_2_FEATURES => {
                    let features = &*link.cast::<vk::PhysicalDeviceVulkan12Features>();
                    self.float16 = on(features.shader_float16);
                    self.memory_model = on(features.vulkan_memory_model);
                    self.memory_model_device_scope = on(features.vulkan_memory_model_device_scope);
                }
                Type::PHYSICAL_DEVICE_SHADER_FLOAT16_INT8_FEATURES => {
                    let features = &*link.cast::<vk::PhysicalDeviceShaderFloat16Int8Features>();
                    self.float16 = on(features.shader_float16);
                }
                Type::PHYSICAL_DEVICE_VULKAN_MEMORY_MODEL_FEATURES => {
                    let features = &*link.cast::<vk::PhysicalDeviceVulkanMemoryModelFeatures>();
                    self.memory_model = on(features.vulkan_memory_model);
                    self.memory_model_device_scope = on(features.vulkan_memory_model_device_scope);
                }
                Type::PHYSICAL_DEVICE_VULKAN_1_3_FEATURES => {
                    let features = &*link.cast::<vk::PhysicalDeviceVulkan13Features>();
                    self.subgroup_size_control = on(features.subgroup_size_control);
                }
                Type::PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES => {
                    let features = &*link.cast::<vk::PhysicalDeviceSubgroupSizeControlFeatures>();
                    self.subgroup_size_control = on(features.subgroup_size_control);
                }
                _ => {}
            }
        }
    }
}

/// Turns on, in the app's structs for vkCreateDevice, the features that nilgrad can use and the GPU has. It leaves
/// all other fields alone. nilgrad needs none of them: subgroups are for speed, and f16 for mixed precision.
/// The instance and the GPU must have Vulkan 1.3.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nilgrad_vulkan_choose_features(
    get_instance_proc_addr: PFN_vkGetInstanceProcAddr,
    instance: VkInstance,
    physical_device: VkPhysicalDevice,
    features11: Option<&mut VkPhysicalDeviceVulkan11Features>,
    features12: Option<&mut VkPhysicalDeviceVulkan12Features>,
    features13: Option<&mut VkPhysicalDeviceVulkan13Features>,
) -> NilgradStatus {
    call(|| {
        let features11 = required(features11, "features11")?;
        let features12 = required(features12, "features12")?;
        let features13 = required(features13, "features13")?;
        let loader = required(get_instance_proc_addr, "get_instance_proc_addr")?;
        // SAFETY: by the header's contract, the handles are valid and come from this loader.
        let instance = unsafe { load_instance(loader, instance, physical_device, 3) }?;

        let mut offered11 = vk::PhysicalDeviceVulkan11Features::default();
        let mut offered12 = vk::PhysicalDeviceVulkan12Features::default();
        let mut offered13 = vk::PhysicalDeviceVulkan13Features::default();
        let mut offered = vk::PhysicalDeviceFeatures2::default()
            .push_next(&mut offered11)
            .push_next(&mut offered12)
            .push_next(&mut offered13);
        // SAFETY: the physical device has Vulkan 1.3, and so knows these structs.
        unsafe { instance.get_physical_device_features2(physical_device, &mut offered) };

        features11.storage_buffer16_bit_access |= offered11.storage_buffer16_bit_access;
        features11.uniform_and_storage_buffer16_bit_access |=
            offered11.uniform_and_storage_buffer16_bit_access;
        features12.shader_float16 |= offered12.shader_float16;
        features13.subgroup_size_control |= offered13.subgroup_size_control;
        Ok(())
    })
}
