//! Runs the frames of the examples `window` and `radiance_cache` with no window, under Vulkan's validation layer, and listens to wgpu's log.
//!
//! The log reports each object as it is made, so it also shows one that is dropped again within the
//! frame, which a count of live objects would miss.
#![cfg(target_os = "linux")]

#[path = "../examples/radiance_cache/cache.rs"]
mod cache;
#[path = "../examples/window/src/learner.rs"]
mod learner;

use std::sync::Mutex;

use learner::{Learner, Picture};
use nilgrad::wgpu;

const FRAMES: usize = 1000;
const FORMAT: wgpu::TextureFormat = wgpu::TextureFormat::Rgba8Unorm;

#[derive(Debug)]
struct Heard {
    /// Warnings and errors, from the validation layer or from wgpu.
    complaints: Vec<String>,
    objects: Vec<String>,
}

impl Heard {
    const NOTHING: Self = Self { complaints: Vec::new(), objects: Vec::new() };

    fn since_last_time() -> Self {
        std::mem::replace(&mut LISTENER.0.lock().unwrap(), Self::NOTHING)
    }
}

struct Listener(Mutex<Heard>);

static LISTENER: Listener = Listener(Mutex::new(Heard::NOTHING));

impl log::Log for Listener {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        if record.level() <= log::Level::Warn {
            self.0.lock().unwrap().complaints.push(record.args().to_string());
        } else if record.target().starts_with("wgpu_core") {
            let text = record.args().to_string();
            // A write to the queue makes a staging buffer.
            if ["::create_", "Queue::write_"].iter().any(|sign| text.contains(sign)) {
                self.0.lock().unwrap().objects.push(text);
            }
        }
    }

    fn flush(&self) {}
}

/// A device with `Limits::default()` and no features.
fn open(adapter: &wgpu::Adapter) -> (wgpu::Device, wgpu::Queue) {
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default())).unwrap();
    assert_eq!((device.limits(), device.features()), (wgpu::Limits::default(), wgpu::Features::empty()));
    (device, queue)
}

/// Commits both faults on purpose, to show that they would be heard.
fn assert_faults_are_heard(adapter: &wgpu::Adapter) {
    let (device, queue) = open(adapter);
    Heard::since_last_time();
    let usage = wgpu::BufferUsages::COPY_DST;
    let descriptor = wgpu::BufferDescriptor { label: None, size: 4, usage, mapped_at_creation: false };
    queue.write_buffer(&device.create_buffer(&descriptor), 0, &[0; 4]);
    assert_eq!(Heard::since_last_time().objects.len(), 2, "a buffer or a write went unnoticed");

    // SAFETY: the fence is never used, and nothing of wgpu's is changed or destroyed.
    unsafe {
        let vulkan = device.as_hal::<wgpu::hal::api::Vulkan>().unwrap();
        vulkan.raw_device().create_fence(&Default::default(), None).unwrap();
    }
    drop((device, queue));
    assert!(
        Heard::since_last_time().complaints.iter().any(|text| text.contains("VUID-vkDestroyDevice")),
        "a leaked fence went unnoticed; is the validation layer installed (vulkan-validationlayers)?"
    );
}

/// Trains and draws, and returns the PSNR reached.
fn run_frames(device: wgpu::Device, queue: wgpu::Queue) -> f32 {
    let mut learner = Learner::new(&device, &queue, FORMAT, &Picture::fractal(16)).unwrap();
    let screen = device.create_texture(&wgpu::TextureDescriptor {
        label: None,
        size: wgpu::Extent3d { width: 4, height: 4, depth_or_array_layers: 1 },
        mip_level_count: 1,
        sample_count: 1,
        dimension: wgpu::TextureDimension::D2,
        format: FORMAT,
        usage: wgpu::TextureUsages::RENDER_ATTACHMENT,
        view_formats: &[],
    });
    let view = &screen.create_view(&Default::default());
    for frame in 0..FRAMES {
        let mut encoder = device.create_command_encoder(&Default::default());
        learner.step(&mut encoder, 32 + frame * 37 % 100).unwrap();
        let target = wgpu::RenderPassColorAttachment {
            view,
            depth_slice: None,
            resolve_target: None,
            ops: Default::default(),
        };
        let descriptor =
            wgpu::RenderPassDescriptor { color_attachments: &[Some(target)], ..Default::default() };
        learner.canvas.draw(&mut encoder.begin_render_pass(&descriptor));
        end_frame(&device, &queue, encoder, frame);
    }
    learner.psnr.unwrap()
}

/// The textures have no usage for copies. Returns the cache's error, and that of one path.
fn run_cache(device: wgpu::Device, queue: wgpu::Queue) -> [f32; 2] {
    let mut cache = cache::Cache::new(&device, &queue, 16, 512).unwrap();
    for frame in 0..200 {
        let mut encoder = device.create_command_encoder(&Default::default());
        cache.render(&mut encoder);
        cache.update(&mut encoder).unwrap();
        end_frame(&device, &queue, encoder, frame);
    }
    let mut encoder = device.create_command_encoder(&Default::default());
    let mut reading = nilgrad::Reading::new();
    cache.finish(&mut encoder, &mut reading).unwrap();
    queue.submit([encoder.finish()]);
    cache::errors(pollster::block_on(reading.wait()).unwrap().values())
}

fn end_frame(device: &wgpu::Device, queue: &wgpu::Queue, encoder: wgpu::CommandEncoder, frame: usize) {
    queue.submit([encoder.finish()]);
    device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
    let Heard { complaints, objects } = Heard::since_last_time();
    assert!(complaints.is_empty(), "frame {frame}: {complaints:#?}");
    let only_own_encoder = matches!(&objects[..], [only] if only.contains("create_command_encoder"));
    assert!(frame == 0 || only_own_encoder, "frame {frame} made {objects:#?}");
}

#[test]
#[ignore = "needs Vulkan's validation layer"]
fn a_thousand_frames_draw_no_validation_message_and_make_no_object_after_the_first() {
    log::set_logger(&LISTENER).unwrap();
    log::set_max_level(log::LevelFilter::Trace);
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: wgpu::Backends::VULKAN,
        flags: wgpu::InstanceFlags::debugging(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let adapter = pollster::block_on(instance.request_adapter(&Default::default())).unwrap();
    assert_faults_are_heard(&adapter);

    let (device, queue) = open(&adapter);
    let psnr = run_frames(device, queue);
    println!("{FRAMES} frames reached {psnr:.1} dB on {}", adapter.get_info().name);
    assert!(psnr > 40.0, "the picture was not learnt: {psnr} dB");
    let (device, queue) = open(&adapter);
    let [learnt, one_path] = run_cache(device, queue);
    assert!(learnt < one_path / 4.0, "the light was not learnt: {learnt} against {one_path}");
    assert_eq!(Heard::since_last_time().complaints, [""; 0], "on closing the device");
}
