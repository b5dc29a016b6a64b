//! Learns a picture on an app's device, and draws it from the live weights. It knows nothing of egui.

use anyhow::Result;
use nilgrad::wgpu::{self, BufferUsages as Usage, util::DeviceExt};
use nilgrad::{Builder, Device, HashGrid, Loss, Model, Optimizer, Options, Part, Reading, Trainer, Training};

/// The most pixels in a step.
pub const MOST_PIXELS: usize = 16384;
/// The learning rate falls to 0 over this many steps.
pub const STEPS: u64 = 2000;
/// The workgroup size of `sample.wgsl`.
const GROUP: usize = 64;

/// Rows of red, green, blue and an unused byte, from the top left.
pub struct Picture {
    pub size: [usize; 2],
    pub bytes: Vec<u8>,
}

impl Picture {
    /// A Julia set, which has detail at every scale.
    pub fn fractal(side: usize) -> Self {
        let pixel = |at: usize| {
            let place = |index: usize| 2.0 * (index as f32 + 0.5) / side as f32 - 1.0;
            let mut x = place(at % side);
            let mut y = place(at / side);
            let mut turns = 0.0_f32;
            while x * x + y * y < 4.0 && turns < 250.0 {
                (x, y, turns) = (x * x - y * y - 0.8, 2.0 * x * y + 0.156, turns + 1.0);
            }
            let shade = |phase: f32| (127.5 - 127.5 * (0.35 * turns.sqrt() + phase).cos()) as u8;
            [shade(-0.9), shade(-0.4), shade(0.4), u8::MAX]
        };
        Self { size: [side; 2], bytes: (0..side * side).flat_map(pixel).collect() }
    }
}

/// The network in training, and the shader that feeds it.
pub struct Learner {
    trainer: Trainer,
    sampler: (wgpu::ComputePipeline, wgpu::BindGroup),
    places: wgpu::Buffer,
    colours: wgpu::Buffer,
    reading: Reading,
    pub canvas: Canvas,
    pub steps: u64,
    /// In decibels, on the pixels of a recent step.
    pub psnr: Option<f32>,
}

/// Draws what the network has learnt, by evaluating it in each fragment.
#[derive(Clone)]
pub struct Canvas(wgpu::RenderPipeline, wgpu::BindGroup);

fn network(picture: &Picture) -> Result<Model> {
    let mut b = Builder::new(0);
    let uv = b.input("uv", &[2]);
    let h = b.hash_grid("grid", uv, &HashGrid::new(picture.size[0].max(picture.size[1])));
    // Every pixel on screen runs the network in every frame, so it is kept small.
    let h = b.linear("fc1", h, 32);
    let h = b.relu(h);
    let colour = b.linear("fc2", h, 3);
    Ok(b.finish(colour)?)
}

/// Given the text, a debug build of wgpu would embed it in a way that Debian 12's validation layer rejects.
fn shader(device: &wgpu::Device, text: &str) -> Result<wgpu::ShaderModule> {
    let source = wgpu::ShaderSource::Naga(std::borrow::Cow::Owned(wgpu::naga::front::wgsl::parse_str(text)?));
    Ok(device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }))
}

fn bind(device: &wgpu::Device, layout: &wgpu::BindGroupLayout, buffers: &[&wgpu::Buffer]) -> wgpu::BindGroup {
    let entries = &Vec::from_iter(
        (0..)
            .zip(buffers)
            .map(|(binding, buffer)| wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() }),
    );
    device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries })
}

impl Learner {
    /// Compiles every shader, which takes a while. Any thread can do it.
    pub fn new(
        device: &wgpu::Device,
        queue: &wgpu::Queue,
        target: wgpu::TextureFormat,
        picture: &Picture,
    ) -> Result<Self> {
        let model = network(picture)?;
        let options = Options::new(Loss::Mse, MOST_PIXELS);
        let mut adam = Training::new(Optimizer::Adam, 0.01);
        adam.cosine_steps = Some(STEPS);
        adam.betas = [0.9, 0.99];
        adam.epsilon = 1e-15;
        let trainer = Trainer::new(&Device::from_wgpu(device, queue)?, &model, &options, &adam)?;
        let draw = shader(device, &(model.to_wgsl("net_", 0, 0)?.source + include_str!("draw.wgsl")))?;
        let canvas = Canvas::new(device, target, &draw, trainer.weight_buffer()?);

        let buffer = |contents: &[u8]| {
            let usage = Usage::STORAGE | Usage::COPY_SRC;
            device.create_buffer_init(&wgpu::util::BufferInitDescriptor { label: None, contents, usage })
        };
        let [random_states, places, colours] =
            [1, 2, 3].map(|numbers| buffer(&vec![0; 4 * numbers * MOST_PIXELS]));
        let constants = &[("width", picture.size[0] as f64), ("height", picture.size[1] as f64)];
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some("sample"),
            layout: None,
            module: &shader(device, include_str!("sample.wgsl"))?,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions { constants, ..Default::default() },
            cache: None,
        });
        let buffers = [&buffer(&picture.bytes), &random_states, &places, &colours];
        let group = bind(device, &pipeline.get_bind_group_layout(0), &buffers);
        let sampler = (pipeline, group);
        let reading = Reading::new();
        Ok(Self { trainer, sampler, places, colours, reading, canvas, steps: 0, psnr: None })
    }

    /// Records a training step on this many random pixels, and takes an earlier step's loss if it has arrived.
    pub fn step(&mut self, encoder: &mut wgpu::CommandEncoder, pixels: usize) -> Result<()> {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&self.sampler.0);
        pass.set_bind_group(0, &self.sampler.1, &[]);
        pass.dispatch_workgroups(pixels.div_ceil(GROUP) as u32, 1, 1);
        drop(pass);

        let mut recorder = self.trainer.record(encoder)?;
        recorder.input(self.places.slice(..), pixels)?.target(self.colours.slice(..))?.step()?;
        self.steps += 1;
        if let Some(loss) = self.reading.poll()? {
            self.psnr = Some(-10.0 * loss.values()[0].log10());
        }
        if !self.reading.is_pending() {
            recorder.read(Part::Loss, &mut self.reading)?;
        }
        Ok(())
    }
}

impl Canvas {
    fn new(
        device: &wgpu::Device,
        target: wgpu::TextureFormat,
        module: &wgpu::ShaderModule,
        weights: &wgpu::Buffer,
    ) -> Self {
        let pipeline = device.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
            label: Some("draw"),
            layout: None,
            vertex: wgpu::VertexState {
                module,
                entry_point: None,
                compilation_options: Default::default(),
                buffers: &[],
            },
            fragment: Some(wgpu::FragmentState {
                module,
                entry_point: None,
                compilation_options: Default::default(),
                targets: &[Some(target.into())],
            }),
            primitive: Default::default(),
            depth_stencil: None,
            multisample: Default::default(),
            multiview_mask: None,
            cache: None,
        });
        let group = bind(device, &pipeline.get_bind_group_layout(0), &[weights]);
        Self(pipeline, group)
    }

    /// Fills the pass's viewport.
    pub fn draw(&self, pass: &mut wgpu::RenderPass) {
        pass.set_pipeline(&self.0);
        pass.set_bind_group(0, &self.1, &[]);
        pass.draw(0..3, 0..1);
    }
}
