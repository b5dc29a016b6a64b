//! Orders a frame among the app's own submissions. wgpu knows nothing of those, so its barriers leave them out.

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};
use nilgrad::wgpu;

use super::Vulkan;

/// The frame's commands between two barriers, so that it sees what was submitted before it, and whatever comes
/// after it, the host included, sees its results.
pub fn between_barriers(device: &wgpu::Device, frame: wgpu::CommandBuffer) -> [wgpu::CommandBuffer; 3] {
    let any = Access::MEMORY_READ | Access::MEMORY_WRITE;
    let before = barrier(device, Stage::ALL_COMMANDS, any);
    let after = barrier(device, Stage::ALL_COMMANDS | Stage::HOST, any | Access::HOST_READ);
    [before, frame, after]
}

/// Makes all earlier commands finish, and their writes visible to these accesses. wgpu allows no commands of its own
/// in an encoder that has raw ones.
fn barrier(device: &wgpu::Device, stages: Stage, accesses: Access) -> wgpu::CommandBuffer {
    let mut encoder =
        device.create_command_encoder(&wgpu::CommandEncoderDescriptor { label: Some("barrier") });
    let memory = vk::MemoryBarrier::default().src_access_mask(Access::MEMORY_WRITE).dst_access_mask(accesses);
    // SAFETY: the command buffer is being recorded, and is neither ended nor destroyed here. A barrier changes no
    // state that wgpu tracks.
    unsafe {
        let vulkan = device.as_hal::<Vulkan>().expect("an adopted device is Vulkan's");
        encoder.as_hal_mut::<Vulkan, _, _>(|raw| {
            // There is none only after a failure of the device, which the submission reports.
            let Some(raw) = raw else { return };
            vulkan.raw_device().cmd_pipeline_barrier(
                raw.raw_handle(),
                Stage::ALL_COMMANDS,
                stages,
                vk::DependencyFlags::empty(),
                &[memory],
                &[],
                &[],
            );
        });
    }
    encoder.finish()
}
