//! A neural radiance cache (Müller et al. 2021) in a small path tracer. It trains from the renderer's array of structures,
//! and answers from and into its textures.
//!
//! `cargo run --release --example radiance_cache -- [PICTURE.png]`

mod cache;

use std::time::Instant;

use anyhow::Result;
use nilgrad::{Reading, wgpu};

const FRAMES: usize = 300;
const SIDE: u32 = 256;
const PATHS: usize = 8192;

fn main() -> Result<()> {
    let path = std::env::args().nth(1).unwrap_or("radiance-cache.png".to_owned());
    let adapter = pollster::block_on(wgpu::Instance::default().request_adapter(&Default::default()))?;
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default()))?;
    let start = Instant::now();
    let mut cache = cache::Cache::new(&device, &queue, SIDE, PATHS)?;
    println!("Ready on {} after {:.1?}", adapter.get_info().name, start.elapsed());

    // An app would record both shares into one encoder, and not wait. Here the cache's is timed by itself.
    let run = |record: &mut dyn FnMut(&mut wgpu::CommandEncoder) -> Result<()>| -> Result<_> {
        let start = Instant::now();
        let mut encoder = device.create_command_encoder(&Default::default());
        record(&mut encoder)?;
        queue.submit([encoder.finish()]);
        device.poll(wgpu::PollType::wait_indefinitely())?;
        Ok(start.elapsed())
    };
    let mut times = Vec::new();
    for _ in 0..FRAMES {
        run(&mut |encoder| {
            cache.render(encoder);
            Ok(())
        })?;
        times.push(run(&mut |encoder| cache.update(encoder))?);
    }
    let first = times[0];
    times.sort();
    println!(
        "The cache took {first:.1?} of the first frame, and {:.1?} of the median one.",
        times[FRAMES / 2]
    );

    let mut reading = Reading::new();
    run(&mut |encoder| cache.finish(encoder, &mut reading))?;
    let pixels = pollster::block_on(reading.wait())?;
    let [learnt, one] = cache::errors(pixels.values()).map(|share| 100.0 * share);
    println!("Its light is {learnt:.1}% off the mean of 512 paths, and one path is {one:.0}% off.");

    let colours = pixels.values().chunks(12).flat_map(|pixel| &pixel[..3]);
    let bytes = Vec::from_iter(colours.map(|value| (255.0 * value.max(0.0).powf(1.0 / 2.2)).round() as u8));
    let mut png = png::Encoder::new(std::fs::File::create(&path)?, SIDE, SIDE);
    png.set_color(png::ColorType::Rgb);
    png.write_header()?.write_image_data(&bytes)?;
    println!("Wrote {path}");
    Ok(())
}
