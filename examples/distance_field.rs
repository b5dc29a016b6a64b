//! Fits a distance field to points on a surface, with the eikonal loss, and draws it by sphere tracing. All of that
//! runs on an app's own device: `distance_field.wgsl` makes the points, and draws from the live weights.
//!
//! `cargo run --release --example distance_field -- [PICTURE.png]`

use anyhow::{Result, ensure};
use nilgrad::{Array, Builder, Device, Loss, Model, NormalLoss, Optimizer, Options, Part, Reading};
use nilgrad::{Trainer, Training, WgslOptions, wgpu};

const FRAMES: u64 = 2000;
const POINTS: usize = 2048;
/// The picture's side, and the steps of a ray.
const SIDE: usize = 384;
const MARCHES: usize = 48;
/// The shaders' workgroup size.
const GROUP: usize = 64;

/// The distance to a sphere, which settles inside and outside, plus what the network learns.
fn network() -> Result<Model> {
    let mut b = Builder::new(0);
    let point = b.input("point", &[3]);
    let waves = b.frequencies(point, 1);
    let mut h = b.concat(&[point, waves], -1);
    for name in ["fc1", "fc2", "fc3"] {
        h = b.linear(name, h, 64);
        h = b.gelu(h);
    }
    let correction = b.linear("fc4", h, 1);
    let last = b.integers(&[-1]);
    let length = b.op("ReduceL2", &[point, last], &[]);
    let radius = b.constant(Array::new([1], [0.5])?);
    let sphere = b.sub(length, radius);
    let distance = b.add(sphere, correction);
    Ok(b.finish(distance)?)
}

/// An entry point of the app's shader, and its count of invocations.
struct Pass(wgpu::ComputePipeline, wgpu::BindGroup, usize);

impl Pass {
    fn new(
        device: &wgpu::Device,
        module: &wgpu::ShaderModule,
        name: &str,
        count: usize,
        bindings: &[(u32, &wgpu::Buffer)],
    ) -> Self {
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(name),
            layout: None,
            module,
            entry_point: Some(name),
            compilation_options: Default::default(),
            cache: None,
        });
        let entries = &Vec::from_iter(bindings.iter().map(|&(binding, buffer)| wgpu::BindGroupEntry {
            binding,
            resource: buffer.as_entire_binding(),
        }));
        let layout = &pipeline.get_bind_group_layout(0);
        Self(
            pipeline,
            device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries }),
            count,
        )
    }

    fn record(&self, encoder: &mut wgpu::CommandEncoder) {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&self.0);
        pass.set_bind_group(0, &self.1, &[]);
        pass.dispatch_workgroups((self.2 / GROUP) as u32, 1, 1);
    }
}

fn main() -> Result<()> {
    let path = std::env::args().nth(1).unwrap_or("distance-field.png".to_owned());
    // The default descriptor asks for `Limits::default()` and no features.
    let adapter = pollster::block_on(wgpu::Instance::default().request_adapter(&Default::default()))?;
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default()))?;
    let lent = Device::from_wgpu(&device, &queue)?;

    let mut options = Options::new(Loss::L1, POINTS);
    options.row_weights = true;
    options.normal_loss = Some(NormalLoss::Eikonal(1.0));
    options.normals = true;
    let mut adam = Training::new(Optimizer::Adam, 0.02);
    adam.cosine_steps = Some(FRAMES);
    adam.betas = [0.9, 0.99];
    let model = network()?;
    let mut trainer = Trainer::new(&lent, &model, &options, &adam)?;
    let mut exported = WgslOptions::default();
    exported.normals = true;
    let source = model.to_wgsl_with("net_", 0, 0, exported)?.source
        + &format!("const SIDE = {SIDE}u;\n")
        + include_str!("distance_field.wgsl");
    let module = device.create_shader_module(wgpu::ShaderModuleDescriptor {
        label: None,
        source: wgpu::ShaderSource::Wgsl(source.into()),
    });

    let lens = [POINTS, 3 * POINTS, POINTS, POINTS, 3 * POINTS, SIDE * SIDE, 3 * SIDE * SIDE];
    let [states, points, distances, known, normals, depths, colours] = lens.map(|len| {
        let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC;
        device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: 4 * len as u64,
            usage,
            mapped_at_creation: false,
        })
    });
    let weights = &trainer.weight_buffer()?.clone();
    let scan = Pass::new(
        &device,
        &module,
        "scan",
        POINTS,
        &[(1, &states), (2, &points), (3, &distances), (4, &known)],
    );
    let probe = Pass::new(
        &device,
        &module,
        "probe",
        POINTS,
        &[(0, weights), (1, &states), (2, &points), (5, &normals)],
    );
    let march = Pass::new(&device, &module, "march", SIDE * SIDE, &[(0, weights), (6, &depths)]);
    let shade =
        Pass::new(&device, &module, "shade", SIDE * SIDE, &[(0, weights), (6, &depths), (7, &colours)]);

    println!("Training on {}", lent.info());
    let mut loss = Reading::new();
    for frame in 1..=FRAMES {
        let mut encoder = device.create_command_encoder(&Default::default());
        scan.record(&mut encoder);
        let mut recorder = trainer.record(&mut encoder)?;
        recorder
            .input(points.slice(..), POINTS)?
            .target(distances.slice(..))?
            .row_weights(known.slice(..))?
            .step()?;
        if frame == 1 || frame % 200 == 0 {
            recorder.read(Part::Loss, &mut loss)?;
        }
        queue.submit([encoder.finish()]);
        // Waiting keeps the host from running far ahead. With a screen to set the pace, use `poll`.
        if loss.is_pending() {
            println!("frame {frame:>4}  loss {:.5}", pollster::block_on(loss.wait())?.values()[0]);
        }
    }

    // A submission for each step of the rays, since a long one can make the system reset the GPU.
    for pass in std::iter::repeat_n(&march, MARCHES).chain([&shade, &probe]) {
        let mut encoder = device.create_command_encoder(&Default::default());
        pass.record(&mut encoder);
        queue.submit([encoder.finish()]);
    }
    let mut predictor = trainer.predictor(POINTS)?;
    let mut readings = [(); 3].map(|()| Reading::new());
    let mut encoder = device.create_command_encoder(&Default::default());
    let mut recorder = predictor.record(&mut encoder)?;
    recorder.input(points.slice(..), POINTS)?.forward()?.read(Part::Normals, &mut readings[0])?;
    recorder
        .read_buffer(normals.slice(..), &mut readings[1])?
        .read_buffer(colours.slice(..), &mut readings[2])?;
    queue.submit([encoder.finish()]);
    let [library_normals, shaders, colours] = readings.map(|mut reading| pollster::block_on(reading.wait()));
    save(&path, &colours?)?;
    report(&library_normals?, &shaders?)
}

fn save(path: &str, colours: &Array) -> Result<()> {
    let mut png = png::Encoder::new(std::fs::File::create(path)?, SIDE as u32, SIDE as u32);
    png.set_color(png::ColorType::Rgb);
    let bytes = Vec::from_iter(colours.values().iter().map(|value| (255.0 * value).round() as u8));
    png.write_header()?.write_image_data(&bytes)?;
    println!("Wrote {path}");
    Ok(())
}

/// Judges the library's normals at fresh points, and the exported shader's at the same.
fn report(library_normals: &Array, shaders: &Array) -> Result<()> {
    let lengths = library_normals
        .values()
        .chunks(3)
        .map(|normal| normal.iter().map(|part| part * part).sum::<f32>().sqrt());
    let deviation = lengths.map(|length| (length - 1.0).abs()).sum::<f32>() / POINTS as f32;
    let gap = library_normals
        .values()
        .iter()
        .zip(shaders.values())
        .map(|(a, b)| (a - b).abs())
        .max_by(f32::total_cmp)
        .unwrap_or(0.0);
    println!("At {POINTS} fresh points, the gradient's length is off 1 by {deviation:.4} on average.");
    println!("The exported shader's normals differ from the library's by at most {gap:.1e}.");
    ensure!(deviation <= 0.05 && gap <= 1e-4, "the field is no distance, or the shader is wrong");
    Ok(())
}
