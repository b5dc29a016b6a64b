//! The texture that is a plan's mirror, and the copies into it.

use super::Gpu;
use crate::backend::plan::{MIRROR_WIDTH, Mirrored};

pub(super) const MIRROR_FORMAT: wgpu::TextureFormat = wgpu::TextureFormat::Rgba32Uint;

pub(super) struct Mirror(pub wgpu::TextureView);

fn extent(elements: usize, lines: usize) -> wgpu::Extent3d {
    wgpu::Extent3d { width: elements as u32 / 4, height: lines as u32, depth_or_array_layers: 1 }
}

impl Mirror {
    pub fn new(gpu: &Gpu, lines: usize) -> Self {
        let texture = gpu.device.create_texture(&wgpu::TextureDescriptor {
            label: Some("nilgrad mirror"),
            size: extent(MIRROR_WIDTH, lines),
            mip_level_count: 1,
            sample_count: 1,
            dimension: wgpu::TextureDimension::D2,
            format: MIRROR_FORMAT,
            usage: wgpu::TextureUsages::STORAGE_BINDING | wgpu::TextureUsages::COPY_DST,
            view_formats: &[],
        });
        Self(texture.create_view(&Default::default()))
    }

    /// Copies so many rows of a tensor: its whole lines, and then what is left.
    pub fn fill(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        buffer: &wgpu::Buffer,
        tensor: &Mirrored,
        rows: usize,
    ) {
        let range = tensor.range(rows);
        let whole = range.len() / MIRROR_WIDTH;
        for (first, elements, lines) in [(0, MIRROR_WIDTH, whole), (whole, range.len() % MIRROR_WIDTH, 1)] {
            if elements * lines == 0 {
                continue;
            }
            let layout = wgpu::TexelCopyBufferLayout {
                offset: 4 * (range.start + first * MIRROR_WIDTH) as u64,
                bytes_per_row: Some(4 * MIRROR_WIDTH as u32),
                rows_per_image: None,
            };
            let origin = wgpu::Origin3d { x: 0, y: (tensor.first_line + first) as u32, z: 0 };
            encoder.copy_buffer_to_texture(
                wgpu::TexelCopyBufferInfo { buffer, layout },
                wgpu::TexelCopyTextureInfo { origin, ..self.0.texture().as_image_copy() },
                extent(elements, lines),
            );
        }
    }
}
