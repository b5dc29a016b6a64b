//! Vulkan's types under the names that they have in C, which the header then uses.
#![allow(non_camel_case_types)]

use ash::vk;

pub type PFN_vkGetInstanceProcAddr = Option<vk::PFN_vkGetInstanceProcAddr>;
pub type VkBuffer = vk::Buffer;
pub type VkBufferUsageFlags = vk::BufferUsageFlags;
pub type VkDevice = vk::Device;
pub type VkDeviceCreateInfo = vk::DeviceCreateInfo<'static>;
pub type VkDeviceSize = vk::DeviceSize;
pub type VkInstance = vk::Instance;
pub type VkPhysicalDevice = vk::PhysicalDevice;
pub type VkPhysicalDeviceVulkan11Features = vk::PhysicalDeviceVulkan11Features<'static>;
pub type VkPhysicalDeviceVulkan12Features = vk::PhysicalDeviceVulkan12Features<'static>;
pub type VkPhysicalDeviceVulkan13Features = vk::PhysicalDeviceVulkan13Features<'static>;
