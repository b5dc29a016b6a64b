//! The app's buffers as wgpu's, and a trainer's weights as Vulkan's.

use std::sync::Arc;

use ash::vk::{self, Handle as _};
use nilgrad::wgpu::{self, BufferUsages, hal};

use super::names::*;
use super::{Vulkan, adopted};
use crate::arguments::required;
use crate::device::{Adopted, NilgradDevice};
use crate::results::{create, free};
use crate::status::{Failure, NilgradStatus, Result, call};
use crate::trainer::NilgradTrainer;

/// One of the app's buffers, which frames can copy from and to.
pub struct NilgradBuffer {
    buffer: wgpu::Buffer,
    adopted: Arc<Adopted>,
}

/// Bytes of a NilgradBuffer, which hold the data of a call: floats, row after row with no padding.
#[repr(C)]
pub struct NilgradRange {
    pub buffer: *const NilgradBuffer,
    /// A multiple of 4.
    pub offset: VkDeviceSize,
    pub size: VkDeviceSize,
}

impl NilgradRange {
    pub(super) fn slice(&self, device: &Adopted) -> Result<wgpu::BufferSlice<'_>> {
        let Self { buffer, offset, size } = *self;
        // SAFETY: only C makes a range, and by the header's contract its buffer is null or valid during the call.
        let NilgradBuffer { buffer, adopted } = required(unsafe { buffer.as_ref() }, "range.buffer")?;
        device.require_own(Some(adopted), "range.buffer")?;
        match offset.checked_add(size) {
            _ if size == 0 => Err(Failure::argument("`range.size` is 0")),
            Some(end) if end <= buffer.size() => Ok(buffer.slice(offset..end)),
            _ => Err(Failure::argument(format!(
                "a range of {size} bytes from byte {offset} does not fit its buffer of {}",
                buffer.size()
            ))),
        }
    }
}

/// Lets frames use a buffer of the adopted device, which has its memory bound. `size` and `usage` are those that it
/// was created with. A source needs TRANSFER_SRC, and a destination TRANSFER_DST. nilgrad never clears, maps or
/// destroys it. It must live until the frames that use it have run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nilgrad_vulkan_adopt_buffer(
    device: Option<&NilgradDevice>,
    buffer: VkBuffer,
    size: VkDeviceSize,
    usage: VkBufferUsageFlags,
    result: Option<&mut *mut NilgradBuffer>,
) -> NilgradStatus {
    create(result, || {
        let adopted = adopted(device)?;
        required((!buffer.is_null()).then_some(()), "buffer")?;
        let mut copies = BufferUsages::empty();
        copies.set(BufferUsages::COPY_SRC, usage.contains(vk::BufferUsageFlags::TRANSFER_SRC));
        copies.set(BufferUsages::COPY_DST, usage.contains(vk::BufferUsageFlags::TRANSFER_DST));
        if copies.is_empty() {
            return Err(Failure::argument("`usage` has neither TRANSFER_SRC nor TRANSFER_DST"));
        }
        // SAFETY: by the header's contract, the buffer is this device's. Nothing is changed.
        let most = unsafe {
            let vulkan = adopted.device.as_hal::<Vulkan>().expect("an adopted device is Vulkan's");
            vulkan.raw_device().get_buffer_memory_requirements(buffer).size
        };
        if !(1..=most).contains(&size) {
            return Err(Failure::argument(format!("`size` is {size}, but the buffer has 1 to {most} bytes")));
        }
        let descriptor = wgpu::BufferDescriptor {
            label: Some("the app's"),
            size,
            usage: copies,
            mapped_at_creation: false,
        };
        // SAFETY: by that contract, the buffer has this size and usage, and outlives its use. wgpu counts such a
        // buffer as initialised, and leaves one that is externally owned undestroyed.
        let buffer = adopted.guarded(|| unsafe {
            let borrowed = hal::vulkan::Buffer::from_raw_externally_owned(buffer, Box::new(|| ()));
            adopted.device.create_buffer_from_hal::<Vulkan>(borrowed, &descriptor)
        })?;
        Ok(NilgradBuffer { buffer, adopted: adopted.clone() })
    })
}

/// Frees nilgrad's record of the buffer, and leaves the VkBuffer to the app.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_buffer_free(buffer: Option<Box<NilgradBuffer>>) {
    free(buffer);
}

/// The storage buffer that training updates, and its size in bytes, for a function from nilgrad_model_to_wgsl to
/// read. It is the trainer's, and only to be read. Commands see the weights as of the last frame submitted before them.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_vulkan_weight_buffer(
    trainer: Option<&NilgradTrainer>,
    buffer: Option<&mut VkBuffer>,
    size: Option<&mut VkDeviceSize>,
) -> NilgradStatus {
    call(|| {
        let buffer = required(buffer, "buffer")?;
        let size = required(size, "size")?;
        let handle = &required(trainer, "trainer")?.0;
        if handle.adopted.is_none() {
            return Err(Failure::argument("`trainer` is not on the app's device; see nilgrad_vulkan_adopt"));
        }
        let trainer = handle.lock()?;
        let weights = trainer.weight_buffer()?;
        // SAFETY: the header tells the app that the buffer is not its own to destroy.
        let raw = unsafe { weights.as_hal::<Vulkan>().map(|weights| weights.raw_handle()) };
        *buffer = raw.ok_or_else(|| nilgrad::Error::Device("it was lost".to_owned()))?;
        *size = weights.size();
        Ok(())
    })
}
