//! A data set that stays on the device, from which batches are gathered there.

use wgpu::BufferUsages as Usage;

use super::Gpu;
use super::pipelines::{GATHER, bind_group, compile_plain, launch};
use crate::backend::selection::ChosenRows;
use crate::base::Result;

pub(super) struct Resident {
    pipeline: wgpu::ComputePipeline,
    /// Which rows to gather.
    chosen: wgpu::Buffer,
    /// For each buffer of data, its bindings and the length of its rows.
    parts: Vec<(wgpu::BindGroup, usize)>,
    pub bytes: usize,
}

impl Resident {
    /// Each table is the buffer that its batches go to, the length of a row, and all the rows.
    pub fn new(gpu: &Gpu, capacity: usize, tables: &[(&wgpu::Buffer, usize, &[f32])]) -> Result<Self> {
        let (pipeline, chosen) = gpu.guarded(|| {
            let chosen = gpu.buffer("nilgrad rows", 4 * (capacity + 4), Usage::STORAGE | Usage::COPY_DST);
            (compile_plain(gpu, "nilgrad gather", GATHER), chosen)
        })?;
        let mut resident = Self { pipeline, chosen, parts: Vec::new(), bytes: 0 };
        for &(batch, row_len, values) in tables {
            let rows = gpu.target().binding_limit.min(1 << 24).max(row_len) / row_len;
            for (number, part) in values.chunks(rows * row_len).enumerate() {
                let [settings, table] = gpu.guarded(|| {
                    [(16, Usage::UNIFORM), (4 * part.len(), Usage::STORAGE)]
                        .map(|(bytes, usage)| gpu.buffer("nilgrad data", bytes, usage | Usage::COPY_DST))
                })?;
                let words = [number * rows, part.len() / row_len, row_len].map(|count| count as u32);
                gpu.upload([(&table, 0, part)])?;
                let group = gpu.guarded(|| {
                    gpu.queue.write_buffer(&settings, 0, bytemuck::cast_slice(&words));
                    let buffers = [&settings, &resident.chosen, &table, batch]
                        .map(|buffer| (buffer, 0..buffer.size() as usize));
                    bind_group(gpu, &resident.pipeline.get_bind_group_layout(0), buffers.into_iter(), None)
                })?;
                resident.parts.push((group, row_len));
                resident.bytes += 4 * part.len();
            }
        }
        Ok(resident)
    }

    /// Sends the selection, and records their gathering. Earlier work must have been submitted.
    pub fn gather(&self, gpu: &Gpu, rows: ChosenRows) -> Result<wgpu::CommandEncoder> {
        let words = rows.words();
        gpu.guarded(|| {
            gpu.queue.write_buffer(&self.chosen, 0, bytemuck::cast_slice(&words));
            let mut encoder = gpu.encoder();
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for (group, row_len) in &self.parts {
                launch(&mut pass, &self.pipeline, group, (words[0] as usize * row_len).div_ceil(256));
            }
            drop(pass);
            encoder
        })
    }
}
