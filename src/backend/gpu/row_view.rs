//! An app's texture, or its buffer with a stride or in f16, as rows that a recorder reads and writes.

use std::sync::Arc;

use wgpu::{BindingResource, BindingType, BufferSlice, TextureSampleType, TextureUsages};

use super::Gpu;
use super::pipelines::{Pipelines, compile_with, entries, layout_of};
use super::windows::{PortWindow, window_layout};
use crate::backend::device::Device;
use crate::backend::plan::AppLayout;
use crate::base::{Error, Result};

/// Where a [`Recorder`](crate::Recorder) finds some rows, or is to leave them. A call takes either kind as it is.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum AppData<'a> {
    /// `f32`, row after row with no padding.
    Packed(BufferSlice<'a>),
    /// A texture, or a buffer with a stride or in f16.
    View(&'a RowView),
}

impl<'a> From<BufferSlice<'a>> for AppData<'a> {
    fn from(range: BufferSlice<'a>) -> Self {
        Self::Packed(range)
    }
}

impl<'a> From<&'a RowView> for AppData<'a> {
    fn from(view: &'a RowView) -> Self {
        Self::View(view)
    }
}

/// A texture or a buffer of the app's, as rows. A kernel uses it where it lies, so it needs no usage for copies.
///
/// Making one compiles that kernel. Keep it for as long as the texture or the buffer; any recorder on the same [`Device`] can use it.
#[derive(Clone, Debug)]
pub struct RowView {
    /// Tells its [`Device`] from others. wgpu's own comparison holds only within one instance.
    device: Arc<Pipelines>,
    pub(super) layout: AppLayout,
    /// The most values of a row, and the texels or the numbers in all.
    width: usize,
    len: usize,
    /// For reading and for writing, where the usage allows.
    kernels: [Option<(wgpu::ComputePipeline, wgpu::BindGroup)>; 2],
}

impl RowView {
    /// A row for each texel of a 2-D texture, line after line. A row takes the first channels, and a longer one goes on in
    /// the next array layers. Reading needs `TEXTURE_BINDING`, and writing `STORAGE_BINDING`.
    ///
    /// Values are as a shader sees them, so sRGB is read as linear. Spare channels are written as 0, or 1 for alpha.
    pub fn texture(device: &Device, texture: &wgpu::Texture) -> Result<Self> {
        Self::mip(device, texture, 0)
    }

    /// The same for one mip level.
    pub fn mip(device: &Device, texture: &wgpu::Texture, level: u32) -> Result<Self> {
        let gpu = device.require_gpu()?;
        let refuse =
            |why: String| Err(Error::Options(format!("the texture cannot be viewed as rows: {why}")));
        let format = texture.format();
        let aspect =
            if format.has_depth_aspect() { wgpu::TextureAspect::DepthOnly } else { Default::default() };
        let (sample_type, sample) = match format.sample_type(Some(aspect), None) {
            _ if texture.dimension() != wgpu::TextureDimension::D2 || texture.sample_count() > 1 => {
                return refuse("it must have two dimensions and one sample".to_owned());
            }
            _ if level >= texture.mip_level_count() => {
                return refuse(format!("it has no mip level {level}"));
            }
            None => return refuse(format!("a shader cannot read {format:?} whole")),
            Some(TextureSampleType::Uint) => (TextureSampleType::Uint, "u32"),
            Some(TextureSampleType::Sint) => (TextureSampleType::Sint, "i32"),
            Some(_) => (TextureSampleType::Float { filterable: false }, "f32"),
        };
        let view_dimension = wgpu::TextureViewDimension::D2Array;
        let access = wgpu::StorageTextureAccess::WriteOnly;
        let uses = [
            (
                TextureUsages::TEXTURE_BINDING,
                BindingType::Texture { sample_type, view_dimension, multisampled: false },
            ),
            (TextureUsages::STORAGE_BINDING, BindingType::StorageTexture { access, format, view_dimension }),
        ];
        let types = uses.map(|(usage, ty)| texture.usage().contains(usage).then_some(ty));
        if types == [None, None] {
            return refuse("it needs the usage TEXTURE_BINDING or STORAGE_BINDING".to_owned());
        }
        let view = gpu.guarded(|| {
            texture.create_view(&wgpu::TextureViewDescriptor {
                dimension: Some(view_dimension),
                aspect,
                base_mip_level: level,
                mip_level_count: Some(1),
                ..Default::default()
            })
        })?;
        let size = texture.size().mip_level_size(level, texture.dimension());
        let [width, height, layers] =
            [size.width, size.height, size.depth_or_array_layers].map(|len| len as usize);
        let channels = format.components_with_aspect(aspect).into();
        let layout =
            AppLayout::Texture { width, channels, sample, format: format!("{format:?}").to_lowercase() };
        Self::new(
            gpu,
            layout,
            [channels * layers, width * height],
            types,
            &BindingResource::TextureView(&view),
        )
    }

    /// Rows of `f32` that start every `stride` bytes of a range, such as 16 for an `array<vec3f>`. What lies between them
    /// is left alone. The buffer needs `STORAGE`.
    pub fn f32(device: &Device, range: BufferSlice, stride: u64) -> Result<Self> {
        Self::buffer(device.require_gpu()?, range, stride, 4)
    }

    /// The same for f16, for which the device needs no feature.
    pub fn f16(device: &Device, range: BufferSlice, stride: u64) -> Result<Self> {
        Self::buffer(device.require_gpu()?, range, stride, 2)
    }

    fn buffer(gpu: &Gpu, range: BufferSlice, stride: u64, size: u64) -> Result<Self> {
        let (buffer, offset) = (range.buffer(), range.offset());
        if !buffer.usage().contains(wgpu::BufferUsages::STORAGE) {
            return Err(Error::BufferUsage { what: "a RowView".to_owned(), needed: "STORAGE" });
        }
        if stride == 0
            || stride > u32::MAX.into()
            || !stride.is_multiple_of(size)
            || !offset.is_multiple_of(size)
        {
            return Err(Error::Options(format!(
                "rows that start at byte {offset} and then every {stride} bytes do not hold numbers of {size} bytes"
            )));
        }
        let limits = gpu.device.limits();
        let start = offset - offset % u64::from(limits.min_storage_buffer_offset_alignment);
        let bytes = (offset + range.size() - start).next_multiple_of(4);
        if bytes > limits.max_storage_buffer_binding_size {
            return Err(Error::Limit(format!(
                "a RowView of {bytes} bytes is more than the device binds, {}",
                limits.max_storage_buffer_binding_size
            )));
        }
        let [first, pitch, len] = [offset - start, stride, range.size()].map(|bytes| (bytes / size) as usize);
        let types = [true, false].map(|read_only| {
            let ty = wgpu::BufferBindingType::Storage { read_only };
            Some(BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None })
        });
        let binding = wgpu::BufferBinding { buffer, offset: start, size: wgpu::BufferSize::new(bytes) };
        let layout = AppLayout::Buffer { first, pitch, halves: size == 2 };
        Self::new(gpu, layout, [pitch, len], types, &BindingResource::Buffer(binding))
    }

    fn new(
        gpu: &Gpu,
        layout: AppLayout,
        [width, len]: [usize; 2],
        [reading, writing]: [Option<BindingType>; 2],
        resource: &BindingResource,
    ) -> Result<Self> {
        let kernel = |ty: BindingType, writes: bool| {
            let (pipeline, bindings, encoder) = gpu.guarded(|| {
                let own = layout_of(gpu, [(0, ty)]);
                let pipeline =
                    compile_with(gpu, "nilgrad view", &layout.source(writes), &[&own, &window_layout(gpu)]);
                let bindings = entries(gpu, &own, [(0, resource.clone())]);
                let mut encoder = gpu.encoder();
                PortWindow::empty(gpu).launch(&mut encoder, (&pipeline, &bindings), 0);
                (pipeline, bindings, encoder)
            })?;
            gpu.rehearse(encoder).map(|()| (pipeline, bindings))
        };
        let kernels = [
            reading.map(|ty| kernel(ty, false)).transpose()?,
            writing.map(|ty| kernel(ty, true)).transpose()?,
        ];
        Ok(Self { device: gpu.pipelines.clone(), layout, width, len, kernels })
    }

    /// The kernel that moves so many rows of this width, if they fit.
    pub(super) fn kernel(
        &self,
        gpu: &Gpu,
        what: &str,
        [rows, width]: [usize; 2],
        writes: bool,
    ) -> Result<(&wgpu::ComputePipeline, &wgpu::BindGroup)> {
        let held = match self.layout {
            AppLayout::Texture { .. } => self.len,
            AppLayout::Buffer { pitch, .. } => self.len.checked_sub(width).map_or(0, |rest| rest / pitch + 1),
        };
        let why = match &self.kernels[usize::from(writes)] {
            _ if !Arc::ptr_eq(&self.device, &gpu.pipelines) => "was made for another Device".to_owned(),
            _ if width > self.width => {
                format!("has room for {} values in a row, but {width} are needed", self.width)
            }
            _ if rows > held => format!("has {held} rows, but {rows} are needed"),
            None => format!("needs the usage {}", if writes { "STORAGE_BINDING" } else { "TEXTURE_BINDING" }),
            Some((pipeline, bindings)) => return Ok((pipeline, bindings)),
        };
        Err(Error::Options(format!("the view for {what} {why}")))
    }
}
