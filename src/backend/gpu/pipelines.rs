//! Makes pipelines and their bindings, and dispatches them.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::Gpu;
use super::mirror::{MIRROR_FORMAT, Mirror};
use super::platform::shader;
use crate::backend::plan::{GRID_WIDTH, MIRROR_BINDING, Module};
use crate::base::Result;

/// The shaders that are no part of a plan.
pub(crate) const GATHER: &str =
    concat!(include_str!("../../../shaders/math.wgsl"), include_str!("../../../shaders/gather.wgsl"));
pub(crate) const TALLY: &str = include_str!("../../../shaders/tally.wgsl");

pub(crate) fn counts_source() -> String {
    format!("const GRID_WIDTH = {GRID_WIDTH}u;\n{}", include_str!("../../../shaders/counts.wgsl"))
}

pub(super) fn layout(gpu: &Gpu, module: &Module) -> wgpu::BindGroupLayout {
    let storage =
        module.writable.iter().map(|&writable| wgpu::BufferBindingType::Storage { read_only: !writable });
    let buffers = [wgpu::BufferBindingType::Uniform; 2].into_iter().chain(storage);
    let buffers =
        buffers.map(|ty| wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None });
    let mirror = wgpu::BindingType::StorageTexture {
        access: wgpu::StorageTextureAccess::ReadOnly,
        format: MIRROR_FORMAT,
        view_dimension: wgpu::TextureViewDimension::D2,
    };
    layout_of(gpu, (0..).zip(buffers).chain(module.reads_mirror.then_some((MIRROR_BINDING as u32, mirror))))
}

/// A layout from each binding's number and type.
pub(super) fn layout_of(
    gpu: &Gpu,
    types: impl IntoIterator<Item = (u32, wgpu::BindingType)>,
) -> wgpu::BindGroupLayout {
    let visibility = wgpu::ShaderStages::COMPUTE;
    let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry { binding, visibility, ty, count: None };
    let entries = &Vec::from_iter(types.into_iter().map(entry));
    gpu.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: Some("nilgrad"), entries })
}

/// A bind group from each binding's number and resource.
pub(super) fn entries<'a>(
    gpu: &Gpu,
    layout: &wgpu::BindGroupLayout,
    resources: impl IntoIterator<Item = (u32, wgpu::BindingResource<'a>)>,
) -> wgpu::BindGroup {
    let entry = |(binding, resource)| wgpu::BindGroupEntry { binding, resource };
    let entries = &Vec::from_iter(resources.into_iter().map(entry));
    gpu.device.create_bind_group(&wgpu::BindGroupDescriptor { label: Some("nilgrad"), layout, entries })
}

/// Binds byte ranges of buffers, in order.
pub(super) fn bind_group<'a>(
    gpu: &Gpu,
    layout: &wgpu::BindGroupLayout,
    ranges: impl Iterator<Item = (&'a wgpu::Buffer, Range<usize>)>,
    mirror: Option<&'a Mirror>,
) -> wgpu::BindGroup {
    let mirror = mirror.map(|Mirror(view)| (MIRROR_BINDING as u32, wgpu::BindingResource::TextureView(view)));
    let buffers = ranges.map(|(buffer, range)| {
        let (offset, size) = (range.start as u64, NonZeroU64::new(range.len() as u64));
        wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size })
    });
    entries(gpu, layout, (0..).zip(buffers).chain(mirror))
}

/// One of those that are no part of a plan, with wgpu's own checks and layout.
pub(super) fn compile_plain(gpu: &Gpu, label: &str, source: &str) -> wgpu::ComputePipeline {
    compile_with(gpu, label, source, &[])
}

/// The same with these layouts for its groups, unless there are none.
pub(super) fn compile_with(
    gpu: &Gpu,
    label: &str,
    source: &str,
    groups: &[&wgpu::BindGroupLayout],
) -> wgpu::ComputePipeline {
    let label = Some(label);
    let bind_group_layouts = &Vec::from_iter(groups.iter().copied().map(Some));
    let layout = wgpu::PipelineLayoutDescriptor { label, bind_group_layouts, immediate_size: 0 };
    gpu.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: (!groups.is_empty()).then(|| gpu.device.create_pipeline_layout(&layout)).as_ref(),
        module: &gpu.device.create_shader_module(wgpu::ShaderModuleDescriptor {
            label,
            source: shader(source, gpu.device.features()),
        }),
        entry_point: Some("main"),
        compilation_options: Default::default(),
        cache: None,
    })
}

/// The kernels that a device has compiled, by their source. Many recur in a model's other programs and lengths.
#[derive(Debug, Default)]
pub(crate) struct Pipelines(Mutex<HashMap<(String, bool), wgpu::ComputePipeline>>);

impl Pipelines {
    /// With so many it starts again. A program keeps its own alive.
    const MOST: usize = 1024;

    pub(super) fn get(
        &self,
        gpu: &Gpu,
        module: &Module,
        layout: &wgpu::BindGroupLayout,
    ) -> Result<wgpu::ComputePipeline> {
        let all = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (module.source.clone(), gpu.bounds_checks);
        if let Some(known) = all().get(&key) {
            return Ok(known.clone());
        }
        let pipeline = gpu.guarded(|| compile(gpu, module, layout))?;
        let mut all = all();
        if all.len() >= Self::MOST {
            all.clear();
        }
        Ok(all.entry(key).or_insert(pipeline).clone())
    }
}

fn compile(gpu: &Gpu, module: &Module, layout: &wgpu::BindGroupLayout) -> wgpu::ComputePipeline {
    let label = Some(&module.name[..]);
    let source = &module.source;
    #[cfg(test)]
    let source = &gpu.injected.rewrite.map_or_else(|| source.clone(), |rewrite| rewrite(source));
    let descriptor = wgpu::ShaderModuleDescriptor { label, source: shader(source, gpu.device.features()) };
    let compiled = if gpu.bounds_checks {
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
        module: &compiled,
        entry_point: Some("main"),
        // The kernels fill their workgroup memory before they read it.
        compilation_options: wgpu::PipelineCompilationOptions {
            constants: &[],
            zero_initialize_workgroup_memory: false,
        },
        cache: gpu.compiled.as_ref().map(|compiled| &compiled.cache),
    })
}

/// Dispatches at least `groups` workgroups.
pub(super) fn launch(
    pass: &mut wgpu::ComputePass,
    pipeline: &wgpu::ComputePipeline,
    bindings: &wgpu::BindGroup,
    groups: usize,
) {
    pass.set_pipeline(pipeline);
    pass.set_bind_group(0, bindings, &[]);
    pass.dispatch_workgroups(groups.min(GRID_WIDTH) as u32, groups.div_ceil(GRID_WIDTH) as u32, 1);
}
