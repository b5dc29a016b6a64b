//! Plays a plan. Buffers, pipelines and bind groups are made once; a step only records dispatches.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::ops::Range;

use wgpu::BufferUsages as Usage;

use super::Gpu;
use super::readback::Staging;
use crate::cpu::Rows;
use crate::plan::{GRID_WIDTH, Module, Plan};
use crate::program::Home;
use crate::{Array, Result};

/// Uniform bindings start at multiples of this on every device.
const UNIFORM_ALIGNMENT: usize = 256;
/// Windows resets a GPU that one submission keeps busy for two seconds. A slow GPU does this
/// many operations in a fraction of that.
const SUBMISSION_FLOPS: f64 = 2e10;

pub(crate) struct Player {
    gpu: Gpu,
    pub plan: Plan,
    buffers: Vec<wgpu::Buffer>,
    /// The shaders' `Run`.
    run: wgpu::Buffer,
    offsets: wgpu::Buffer,
    pipelines: Vec<wgpu::ComputePipeline>,
    bind_groups: Vec<Vec<wgpu::BindGroup>>,
    /// What `run` holds, where that is known.
    rows: Option<Rows>,
    /// Work that is recorded and not yet submitted, and how much.
    recorded: Option<wgpu::CommandEncoder>,
    recorded_flops: f64,
    staging: Staging,
}

impl Player {
    pub fn new(gpu: &Gpu, plan: Plan, contents: &[(Home, Array)]) -> Result<Self> {
        let mut table: Vec<u8> = Vec::new();
        let mut table_ranges = Vec::new();
        for dispatch in plan.phases.iter().flatten() {
            let start = table.len();
            table.extend_from_slice(bytemuck::cast_slice(&dispatch.offsets));
            table_ranges.push(start..table.len());
            table.resize(table.len().next_multiple_of(UNIFORM_ALIGNMENT), 0);
        }
        let (buffers, run, offsets) = gpu.guarded(|| {
            let storage = Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST;
            let buffers: Vec<_> =
                plan.buffers.iter().map(|&len| gpu.buffer("nilgrad tensors", 4 * len, storage)).collect();
            let uniform = |bytes| gpu.buffer("nilgrad settings", bytes, Usage::UNIFORM | Usage::COPY_DST);
            (buffers, uniform(16), uniform(table.len()))
        })?;

        let (pipelines, bind_groups) = gpu.guarded(|| {
            gpu.queue.write_buffer(&offsets, 0, &table);
            for (home, values) in contents {
                gpu.queue.write_buffer(
                    &buffers[home.slot],
                    4 * home.offset as u64,
                    bytemuck::cast_slice(values.values()),
                );
            }
            let mut layouts = HashMap::new();
            for module in &plan.modules {
                layouts.entry(&module.writable).or_insert_with(|| layout(gpu, &module.writable));
            }
            let pipelines =
                plan.modules.iter().map(|module| compile(gpu, module, &layouts[&module.writable])).collect();
            let mut table_ranges = table_ranges.into_iter();
            let mut bind = |dispatch: &crate::plan::Dispatch| {
                let tensors = dispatch
                    .bindings
                    .iter()
                    .map(|b| (&buffers[b.buffer], 4 * b.range.start..4 * b.range.end));
                let ranges = [(&run, 0..16), (&offsets, table_ranges.next().unwrap_or_default())]
                    .into_iter()
                    .chain(tensors);
                bind_group(gpu, &layouts[&plan.modules[dispatch.module].writable], ranges)
            };
            (pipelines, plan.phases.iter().map(|phase| phase.iter().map(&mut bind).collect()).collect())
        })?;
        let (gpu, staging) = (gpu.clone(), Staging::default());
        Ok(Self {
            gpu,
            plan,
            buffers,
            run,
            offsets,
            pipelines,
            bind_groups,
            rows: None,
            recorded: None,
            recorded_flops: 0.0,
            staging,
        })
    }

    /// The device memory held, without the buffer through which results are read.
    pub fn bytes(&self) -> usize {
        self.buffers.iter().chain([&self.run, &self.offsets]).map(|buffer| buffer.size() as usize).sum()
    }

    pub fn write(&mut self, home: Home, values: &[f32]) -> Result<()> {
        self.submit()?;
        let (gpu, buffer) = (&self.gpu, &self.buffers[home.slot]);
        gpu.guarded(|| gpu.queue.write_buffer(buffer, 4 * home.offset as u64, bytemuck::cast_slice(values)))
    }

    pub fn read(&mut self, home: Home, len: usize) -> Result<Vec<f32>> {
        self.recorded_flops = 0.0;
        let encoder = self.recorded.take().unwrap_or_else(|| self.gpu.encoder());
        self.staging.read(&self.gpu, encoder, &self.buffers[home.slot], home.offset, len)
    }

    /// Queues some phases. They are submitted by the next read or write at the latest.
    pub fn run(&mut self, phases: Range<usize>, rows: Rows) -> Result<()> {
        if self.rows != Some(rows) {
            // A write to the queue overtakes commands that are not yet submitted.
            self.submit()?;
            let words =
                [rows.here, rows.batch, self.plan.target.capacity, rows.batch].map(|count| count as u32);
            self.gpu.guarded(|| self.gpu.queue.write_buffer(&self.run, 0, bytemuck::cast_slice(&words)))?;
            self.rows = Some(rows);
        }
        for phase in phases {
            let mut next = 0;
            while next < self.plan.phases[phase].len() {
                let first = next;
                while next < self.plan.phases[phase].len() && self.recorded_flops < SUBMISSION_FLOPS {
                    // Moving a byte is counted as ten operations, and a dispatch as ten million.
                    let dispatch = &self.plan.phases[phase][next];
                    self.recorded_flops += dispatch.flops.max(10.0 * dispatch.bytes as f64).max(1e7);
                    next += 1;
                }
                let mut encoder = self.recorded.take().unwrap_or_else(|| self.gpu.encoder());
                self.dispatch(
                    &mut encoder.begin_compute_pass(&Default::default()),
                    phase,
                    first..next,
                    rows.here,
                );
                self.recorded = Some(encoder);
                if self.recorded_flops >= SUBMISSION_FLOPS {
                    self.submit()?;
                }
            }
        }
        Ok(())
    }

    /// Records some of a phase's dispatches, with enough workgroups for `rows`.
    fn dispatch(&self, pass: &mut wgpu::ComputePass, phase: usize, range: Range<usize>, rows: usize) {
        for (dispatch, bind_group) in
            self.plan.phases[phase][range.clone()].iter().zip(&self.bind_groups[phase][range])
        {
            let groups = dispatch.grid.workgroups(rows);
            pass.set_pipeline(&self.pipelines[dispatch.module]);
            pass.set_bind_group(0, bind_group, &[]);
            pass.dispatch_workgroups(
                groups.min(GRID_WIDTH) as u32,
                groups.div_ceil(GRID_WIDTH) as u32,
                dispatch.offsets.len() as u32,
            );
        }
    }

    fn submit(&mut self) -> Result<()> {
        self.recorded_flops = 0.0;
        let Some(encoder) = self.recorded.take() else { return Ok(()) };
        self.gpu.guarded(|| self.gpu.queue.submit([encoder.finish()])).map(drop)
    }
}

fn layout(gpu: &Gpu, writable: &[bool]) -> wgpu::BindGroupLayout {
    let storage = writable.iter().map(|&writable| wgpu::BufferBindingType::Storage { read_only: !writable });
    let entries: Vec<_> = (0..)
        .zip([wgpu::BufferBindingType::Uniform; 2].into_iter().chain(storage))
        .map(|(binding, ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        })
        .collect();
    gpu.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: Some("nilgrad"),
        entries: &entries,
    })
}

/// Binds byte ranges of buffers, in order.
fn bind_group<'a>(
    gpu: &Gpu,
    layout: &wgpu::BindGroupLayout,
    ranges: impl Iterator<Item = (&'a wgpu::Buffer, Range<usize>)>,
) -> wgpu::BindGroup {
    let entries: Vec<_> = (0..)
        .zip(ranges)
        .map(|(binding, (buffer, range))| {
            let (offset, size) = (range.start as u64, NonZeroU64::new(range.len() as u64));
            wgpu::BindGroupEntry {
                binding,
                resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size }),
            }
        })
        .collect();
    gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: Some("nilgrad"),
        layout,
        entries: &entries,
    })
}

fn compile(gpu: &Gpu, module: &Module, layout: &wgpu::BindGroupLayout) -> wgpu::ComputePipeline {
    let label = Some(&module.name[..]);
    let descriptor = wgpu::ShaderModuleDescriptor {
        label,
        source: wgpu::ShaderSource::Wgsl(module.source.as_str().into()),
    };
    let shader = if gpu.bounds_checks {
        gpu.device.create_shader_module(descriptor)
    } else {
        // SAFETY: the source comes from our templates alone. Their loops end at sizes fixed by the
        // plan or at the row count, which the shader clamps to the capacity. The program's writer
        // proves each plain read to lie inside its tensor; padded and indexed reads are clamped;
        // each store is preceded by a test of its index; and no divisor can be zero.
        unsafe { gpu.device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked()) }
    };
    let layout =
        wgpu::PipelineLayoutDescriptor { label, bind_group_layouts: &[Some(layout)], immediate_size: 0 };
    gpu.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: Some(&gpu.device.create_pipeline_layout(&layout)),
        module: &shader,
        entry_point: Some("main"),
        // The kernels fill their workgroup memory before they read it.
        compilation_options: wgpu::PipelineCompilationOptions {
            constants: &[],
            zero_initialize_workgroup_memory: false,
        },
        cache: None,
    })
}
