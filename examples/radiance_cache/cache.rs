//! A network that learns a scene's indirect light from a few paths a frame, and gives it for every pixel.

use anyhow::Result;
use nilgrad::wgpu::{self, BindingResource, TextureFormat};
use nilgrad::{Builder, Device, HashGrid, Loss, Model, Optimizer, Options, Part, Predictor, Reading};
use nilgrad::{RowView, Trainer, Training};

/// The bytes of the shader's `Sample`, whose members start every 16.
const SAMPLE: u64 = 48;
/// The shader's workgroup size.
const GROUP: usize = 64;

fn network() -> Result<Model> {
    let mut b = Builder::new(0);
    let (place, normal) = (b.input("place", &[3]), b.input("normal", &[3]));
    let mut grid = HashGrid::new(16);
    (grid.levels, grid.coarsest) = (4, 2);
    let parts = [b.hash_grid("grid", place, &grid), b.spherical_harmonics(normal, 2)];
    let mut h = b.concat(&parts, -1);
    for name in ["fc1", "fc2"] {
        h = b.linear(name, h, 32);
        h = b.relu(h);
    }
    let light = b.linear("fc3", h, 3);
    Ok(b.finish(light)?)
}

/// An entry point of `scene.wgsl`, and its count of invocations.
struct Pass(wgpu::ComputePipeline, wgpu::BindGroup, usize);

impl Pass {
    fn record(&self, encoder: &mut wgpu::CommandEncoder) {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&self.0);
        pass.set_bind_group(0, &self.1, &[]);
        pass.dispatch_workgroups((self.2 / GROUP) as u32, 1, 1);
    }
}

pub struct Cache {
    trainer: Trainer,
    predictor: Predictor,
    sample: Pass,
    look: Pass,
    shade: Pass,
    /// The samples' places, normals and light, and the same for the pixels.
    samples: [RowView; 3],
    screen: [RowView; 3],
    pixels: wgpu::Buffer,
}

impl Cache {
    /// For a square picture, whose side is a multiple of 8, and so many `paths` a frame.
    pub fn new(device: &wgpu::Device, queue: &wgpu::Queue, side: u32, paths: usize) -> Result<Self> {
        let count = (side * side) as usize;
        let [samples, pixels] = [paths, count].map(|len| {
            let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC;
            let size = SAMPLE * len as u64;
            device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size,
                usage,
                mapped_at_creation: false,
            })
        });
        let textures = [TextureFormat::Rgba32Float, TextureFormat::Rgba8Snorm, TextureFormat::Rgba16Float]
            .map(|format| {
                device.create_texture(&wgpu::TextureDescriptor {
                    label: None,
                    size: wgpu::Extent3d { width: side, height: side, depth_or_array_layers: 1 },
                    mip_level_count: 1,
                    sample_count: 1,
                    dimension: wgpu::TextureDimension::D2,
                    format,
                    usage: wgpu::TextureUsages::TEXTURE_BINDING | wgpu::TextureUsages::STORAGE_BINDING,
                    view_formats: &[],
                })
            });
        let source = format!("const SIDE = {side}u;\n{}", include_str!("scene.wgsl"));
        // Parsed here, it has no text that a debug build would embed, and an old validation layer refuse.
        let source =
            wgpu::ShaderSource::Naga(std::borrow::Cow::Owned(wgpu::naga::front::wgsl::parse_str(&source)?));
        let module = &device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source });
        let views = textures.each_ref().map(|texture| texture.create_view(&Default::default()));
        let [places, normals, cached] = views.each_ref().map(BindingResource::TextureView);
        let resources = [samples.as_entire_binding(), places, normals, cached, pixels.as_entire_binding()];
        let pass = |name: &str, bindings: &[u32], invocations: usize| {
            let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some(name),
                layout: None,
                module,
                entry_point: Some(name),
                compilation_options: Default::default(),
                cache: None,
            });
            let entry = |&binding: &u32| wgpu::BindGroupEntry {
                binding,
                resource: resources[binding as usize].clone(),
            };
            let (layout, entries) =
                (&pipeline.get_bind_group_layout(0), &Vec::from_iter(bindings.iter().map(entry)));
            let group = device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries });
            Pass(pipeline, group, invocations)
        };

        let lent = Device::from_wgpu(device, queue)?;
        let mut adam = Training::new(Optimizer::Adam, 0.01);
        // One path is a noisy target, so the picture comes from the weights' running average.
        adam.average = Some(0.95);
        let trainer = Trainer::new(&lent, &network()?, &Options::new(Loss::Mse, paths), &adam)?;
        let member = |offset: u64| RowView::f32(&lent, samples.slice(offset..), SAMPLE);
        let texture = |number: usize| RowView::texture(&lent, &textures[number]);
        Ok(Self {
            predictor: trainer.averaged_predictor(count)?,
            trainer,
            sample: pass("sample", &[0], paths),
            look: pass("look", &[1, 2], count),
            shade: pass("shade", &[3, 4], count),
            samples: [member(0)?, member(16)?, member(32)?],
            screen: [texture(0)?, texture(1)?, texture(2)?],
            pixels: pixels.clone(),
        })
    }

    /// The renderer's share of a frame: new paths, and what each pixel sees.
    pub fn render(&self, encoder: &mut wgpu::CommandEncoder) {
        self.sample.record(encoder);
        self.look.record(encoder);
    }

    /// The cache's share: a step on those paths, and the light for those pixels.
    pub fn update(&mut self, encoder: &mut wgpu::CommandEncoder) -> Result<()> {
        let [places, normals, light] = &self.samples;
        let mut recorder = self.trainer.record(encoder)?;
        recorder.input(places, self.sample.2)?.named_input("normal", normals)?.target(light)?.step()?;
        let [places, normals, light] = &self.screen;
        let mut recorder = self.predictor.record(encoder)?;
        recorder
            .input(places, self.look.2)?
            .named_input("normal", normals)?
            .forward()?
            .copy(Part::Output, light)?;
        Ok(())
    }

    /// Shades the picture, and sends the shader's `pixels` to the host.
    pub fn finish(&mut self, encoder: &mut wgpu::CommandEncoder, reading: &mut Reading) -> Result<()> {
        self.shade.record(encoder);
        self.predictor.record(encoder)?.read_buffer(self.pixels.slice(..), reading)?;
        Ok(())
    }
}

/// From those `pixels`: how far the cache is from the mean of many paths, and how far one path is, as shares of that light.
pub fn errors(pixels: &[f32]) -> [f32; 2] {
    let sum = |term: &dyn Fn(&[f32], usize) -> f32| -> f32 {
        pixels.chunks(12).flat_map(|pixel| (0..3).map(move |channel| term(pixel, channel).powi(2))).sum()
    };
    let light = sum(&|pixel, channel| pixel[6 + channel]);
    [3, 9].map(|first| (sum(&|pixel, channel| pixel[first + channel] - pixel[6 + channel]) / light).sqrt())
}
