//! Fits a 3-D distance field inside an app: on the app's device, with points from one of its shaders
//! and a loss in another (`distance_field.wgsl`). Only the figures that it prints reach the host.
//!
//! `cargo run --release --example distance_field`

use anyhow::Result;
use nilgrad::{Array, Builder, Device, HashGrid, Loss, Model, Optimizer, Options, Part, Reading};
use nilgrad::{Trainer, Training, wgpu};

const FRAMES: u64 = 400;
const POINTS: usize = 4096;
/// The shaders' workgroup size.
const GROUP: usize = 64;

fn network() -> Result<Model> {
    let mut grid = HashGrid::new(64);
    (grid.levels, grid.coarsest, grid.table_size) = (8, 4, 1 << 14);
    let mut b = Builder::new(0);
    let point = b.input("point", &[3]);
    let h = b.hash_grid("grid", point, &grid);
    let h = b.linear("fc1", h, 32);
    let h = b.relu(h);
    let distance = b.linear("fc2", h, 1);
    Ok(b.finish(distance)?)
}

/// An entry point of the app's shader, with one invocation for each point.
struct Pass(wgpu::ComputePipeline, wgpu::BindGroup);

impl Pass {
    fn new(device: &wgpu::Device, entry_point: &str, bindings: &[(u32, &wgpu::Buffer)]) -> Self {
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(entry_point),
            layout: None,
            module: &device.create_shader_module(wgpu::include_wgsl!("distance_field.wgsl")),
            entry_point: Some(entry_point),
            compilation_options: Default::default(),
            cache: None,
        });
        let entries = &Vec::from_iter(bindings.iter().map(|&(binding, buffer)| wgpu::BindGroupEntry {
            binding,
            resource: buffer.as_entire_binding(),
        }));
        let layout = &pipeline.get_bind_group_layout(0);
        Self(pipeline, device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries }))
    }

    fn record(&self, encoder: &mut wgpu::CommandEncoder) {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&self.0);
        pass.set_bind_group(0, &self.1, &[]);
        pass.dispatch_workgroups((POINTS / GROUP) as u32, 1, 1);
    }
}

/// The mean loss and the mean absolute error.
fn means(errors: &Array) -> [f32; 2] {
    [0, 1].map(|column| errors.values().iter().skip(column).step_by(2).sum::<f32>() / POINTS as f32)
}

fn main() -> Result<()> {
    // The default descriptor asks for `Limits::default()` and no features.
    let adapter = pollster::block_on(wgpu::Instance::default().request_adapter(&Default::default()))?;
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default()))?;
    let [random_states, points, outputs, errors] = [1, 3, 1, 2].map(|numbers| {
        device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: (4 * numbers * POINTS) as u64,
            usage: wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST,
            mapped_at_creation: false,
        })
    });
    let choose_points = Pass::new(&device, "choose_points", &[(0, &random_states), (1, &points)]);
    let loss = Pass::new(&device, "differentiate_loss", &[(1, &points), (2, &outputs), (3, &errors)]);

    let lent = Device::from_wgpu(&device, &queue)?;
    let mut adam = Training::new(Optimizer::Adam, 0.01);
    (adam.cosine_steps, adam.betas, adam.epsilon) = (Some(FRAMES), [0.9, 0.99], 1e-15);
    let mut trainer = Trainer::new(&lent, &network()?, &Options::new(Loss::OutputGradient, POINTS), &adam)?;
    println!("Training on {}", lent.info());

    let mut reading = Reading::new();
    let mut reached = f32::NAN;
    for frame in 1..=FRAMES {
        let mut encoder = device.create_command_encoder(&Default::default());
        choose_points.record(&mut encoder);
        trainer
            .record(&mut encoder)?
            .input(points.slice(..), POINTS)?
            .forward()?
            .copy(Part::Output, outputs.slice(..))?;
        loss.record(&mut encoder);
        let mut recorder = trainer.record(&mut encoder)?;
        recorder.target(outputs.slice(..))?.step()?;
        if frame == 1 || frame % 50 == 0 {
            recorder.read_buffer(errors.slice(..), &mut reading)?;
        }
        queue.submit([encoder.finish()]);

        // Waiting keeps the host from running far ahead. With a screen to set the pace, use `poll`.
        if reading.is_pending() {
            let [loss, error] = means(&pollster::block_on(reading.wait())?);
            println!("frame {frame:>3}  loss {loss:.4}  error {error:.5}");
            reached = error;
        }
    }
    println!("On {POINTS} new points the distance is off by {reached:.5} on average, in a cube of side 1.");
    Ok(())
}
