//! A program's side of a [`RowView`](super::RowView): its ports' buffers, bound in parts that the device allows.

use wgpu::{BindingType, Buffer, BufferBindingType, BufferUsages as Usage, CommandEncoder};

use super::Gpu;
use super::pipelines::{bind_group, launch, layout_of};
use crate::backend::plan::VIEW_THREADS;
use crate::program::SlotId;

/// A part starts at a multiple of so many rows, and so at an offset that every device can bind.
const ROWS_A_GRAIN: usize = 64;

/// A slot that the app fills or reads, as the array that it stands for.
#[derive(Clone, Copy)]
pub(crate) struct PortShape {
    pub slot: SlotId,
    /// The array's rows for one of the graph's, and the values in each.
    pub rows_each: usize,
    pub width: usize,
    pub batched: bool,
}

impl PortShape {
    /// The graph's rows that it has values for, in a batch of so many.
    pub fn graph_rows(self, rows: usize) -> usize {
        if self.batched { rows } else { 1 }
    }

    pub fn len(self) -> usize {
        self.rows_each * self.width
    }
}

/// Some rows of a port.
pub(super) struct PortWindow {
    pub first: usize,
    pub rows: usize,
    bindings: wgpu::BindGroup,
}

pub(super) fn window_layout(gpu: &Gpu) -> wgpu::BindGroupLayout {
    let types = [
        BufferBindingType::Uniform,
        BufferBindingType::Uniform,
        BufferBindingType::Storage { read_only: false },
    ];
    layout_of(
        gpu,
        (0..).zip(types.map(|ty| BindingType::Buffer {
            ty,
            has_dynamic_offset: false,
            min_binding_size: None,
        })),
    )
}

impl PortWindow {
    /// Those that cover `values`, which has room for `most` rows of the graph. `count` is to hold the batch's.
    pub fn all(gpu: &Gpu, port: PortShape, most: usize, values: &Buffer, count: &Buffer) -> Vec<Self> {
        let PortShape { rows_each, width, .. } = port;
        let total = port.graph_rows(most) * rows_each;
        let fitting = gpu.target().binding_limit / width.max(1);
        let step = if total <= fitting { total } else { fitting / ROWS_A_GRAIN * ROWS_A_GRAIN };
        let layout = window_layout(gpu);
        let window = |first: usize| {
            let rows = step.min(total - first);
            let shape = gpu.buffer("nilgrad window", 16, Usage::UNIFORM | Usage::COPY_DST);
            gpu.queue.write_buffer(
                &shape,
                0,
                bytemuck::cast_slice(&[width, first, rows, rows_each].map(|len| len as u32)),
            );
            let ranges =
                [(&shape, 0..16), (count, 0..16), (values, 4 * first * width..4 * (first + rows) * width)];
            Self { first, rows, bindings: bind_group(gpu, &layout, ranges.into_iter(), None) }
        };
        if step == 0 || width == 0 { Vec::new() } else { (0..total).step_by(step).map(window).collect() }
    }

    /// One with no rows, for a dispatch that does nothing.
    pub fn empty(gpu: &Gpu) -> Self {
        let [zeros, values] =
            [Usage::UNIFORM, Usage::STORAGE].map(|usage| gpu.buffer("nilgrad window", 16, usage));
        let ranges = [&zeros, &zeros, &values].map(|buffer| (buffer, 0..16));
        Self { first: 0, rows: 0, bindings: bind_group(gpu, &window_layout(gpu), ranges.into_iter(), None) }
    }

    pub fn launch(
        &self,
        encoder: &mut CommandEncoder,
        (pipeline, view): (&wgpu::ComputePipeline, &wgpu::BindGroup),
        invocations: usize,
    ) {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_bind_group(1, &self.bindings, &[]);
        launch(&mut pass, pipeline, view, invocations.div_ceil(VIEW_THREADS));
    }
}
