//! `nilgrad fit-image`.

use image::{ColorType, DynamicImage, Rgba, Rgba32FImage};
use serde_json::json;

use crate::harness::{Folder, assert_has, number};

const FIT: &str = "fit-image in.png --out out.png --batch 256";

/// A folder with `in.png`: 20 × 12 pixels, whose channels all differ and which no flip leaves the same.
fn with_picture(convert: fn(DynamicImage) -> DynamicImage) -> Folder {
    let picture = Rgba32FImage::from_fn(20, 12, |x, y| {
        let x = x as f32;
        let y = y as f32;
        Rgba([x / 19.0, y / 11.0, 0.5 + 0.5 * (0.9 * x + 0.05 * y * y).sin(), 1.0 - x * y / 300.0])
    });
    let folder = Folder::new();
    convert(picture.into()).save(folder.path("in.png")).unwrap();
    folder
}

fn rgb(picture: DynamicImage) -> DynamicImage {
    picture.into_rgb8().into()
}

/// The samples of a file, from 0 to 1, with its layout.
fn read(folder: &Folder, name: &str) -> ((u32, u32, ColorType), Vec<f64>) {
    let picture = image::open(folder.path(name)).unwrap();
    let samples = match picture.as_flat_samples_u16() {
        Some(deep) => deep.samples.iter().map(|&sample| f64::from(sample) / 65535.0).collect(),
        None => picture.as_bytes().iter().map(|&sample| f64::from(sample) / 255.0).collect(),
    };
    ((picture.width(), picture.height(), picture.color()), samples)
}

#[test]
fn the_written_image_has_the_inputs_layout_and_the_reported_psnr() {
    for (folder, device) in [
        (with_picture(rgb), "gpu"),
        (with_picture(|picture| picture.into_luma8().into()), "cpu"),
        (with_picture(|picture| picture.into_rgba8().into()), "cpu"),
        (with_picture(|picture| picture.into_luma_alpha16().into()), "cpu"),
    ] {
        let report = folder.json(&format!("{FIT} --steps 200 --device {device}"));
        let [(layout, want), (written, got)] = ["in.png", "out.png"].map(|name| read(&folder, name));
        assert_eq!((written, &report["channels"]), (layout, &json!(layout.2.channel_count())));
        let squares: f64 = got.iter().zip(&want).map(|(a, b)| (a - b).powi(2)).sum();
        let psnr = 10.0 * (want.len() as f64 / squares).log10();
        assert!(psnr > 35.0 && (psnr - number(&report["psnr"])).abs() < 1e-6, "{psnr}: {report}");
    }
}

#[test]
fn the_seed_decides_the_result_and_progress_goes_to_standard_error() {
    let folder = with_picture(rgb);
    let [first, again, other] = [1, 1, 2].map(|seed| {
        let outcome = folder.run(&format!("{FIT} --steps 5 --device cpu --seed {seed}"));
        assert_has(&outcome.stdout, &["20 × 12 pixels", "PSNR: ", "Wrote out.png"]);
        assert_has(&outcome.stderr, &["step 5/5"]);
        folder.read("out.png")
    });
    assert!(first == again && first != other);
}

#[test]
fn a_single_pixel_is_learnt_exactly_and_has_no_finite_psnr() {
    let folder = with_picture(|picture| rgb(picture.crop_imm(7, 5, 1, 1)));
    let report = folder.json("fit-image in.png --out out.png --batch 1 --steps 200 --device cpu");
    assert_eq!((read(&folder, "out.png"), report.get("psnr")), (read(&folder, "in.png"), Some(&json!(null))));
}

/// The first three channels of `call` at the texels' centres `uv`, by `net.wgsl` and its weights. For a picture that is 75
/// wide, `mip` is the level of this size.
fn decode(folder: &Folder, call: &str, [width, height]: [u32; 2]) -> Vec<f32> {
    use wgpu::BufferUsages as Usage;
    use wgpu::util::{BufferInitDescriptor, DeviceExt, DownloadBuffer};

    let source = String::from_utf8(folder.read("net.wgsl")).unwrap()
        + &format!(
            "@group(0) @binding(1) var<storage, read_write> pixels: array<array<f32, 3>>;
             @compute @workgroup_size(1) fn main(@builtin(workgroup_id) at: vec3u, @builtin(num_workgroups) size: vec3u) {{
                 let uv = (vec2f(at.xy) + 0.5) / vec2f(size.xy);
                 let mip = floor(log2(75.0 / f32(size.x)) + 0.01);
                 let colour = {call};
                 pixels[size.x * at.y + at.x] = array(colour[0], colour[1], colour[2]);
             }}"
        );
    let adapter = pollster::block_on(wgpu::Instance::default().request_adapter(&Default::default())).unwrap();
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default())).unwrap();
    let shader =
        wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl(source.into()) };
    // SAFETY: an export's indices are in range and its loops end, and `pixels` has a place for each invocation.
    let module =
        unsafe { device.create_shader_module_trusted(shader, wgpu::ShaderRuntimeChecks::unchecked()) };
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &module,
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });
    let buffers = [folder.read("net.wgsl.bin"), vec![0; (12 * width * height) as usize]].map(|contents| {
        let usage = Usage::STORAGE | Usage::COPY_SRC;
        device.create_buffer_init(&BufferInitDescriptor { label: None, contents: &contents, usage })
    });
    let entries = &[0, 1]
        .map(|at| wgpu::BindGroupEntry { binding: at as u32, resource: buffers[at].as_entire_binding() });
    let layout = &pipeline.get_bind_group_layout(0);
    let mut encoder = device.create_command_encoder(&Default::default());
    let mut pass = encoder.begin_compute_pass(&Default::default());
    pass.set_pipeline(&pipeline);
    let group = device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries });
    pass.set_bind_group(0, &group, &[]);
    pass.dispatch_workgroups(width, height, 1);
    drop(pass);
    queue.submit([encoder.finish()]);
    let (sender, receiver) = std::sync::mpsc::channel();
    DownloadBuffer::read_buffer(&device, &queue, &buffers[1].slice(..), move |bytes| {
        sender.send(bytemuck::pod_collect_to_vec(&bytes.unwrap())).unwrap();
    });
    device.poll(wgpu::PollType::wait_indefinitely()).unwrap();

    receiver.recv().unwrap()
}

fn assert_is_written(folder: &Folder, name: &str, call: &str) {
    let ((width, height, _), written) = read(folder, name);
    for (drawn, written) in decode(folder, call, [width, height]).into_iter().zip(written) {
        let drawn = f64::from(drawn.clamp(0.0, 1.0));
        assert!((drawn - written).abs() < 0.51 / 255.0, "{name}: {drawn} is written as {written}");
    }
}

#[test]
fn the_shader_with_the_weights_beside_it_gives_the_written_image() {
    let folder = with_picture(rgb);
    let report = folder.json(&format!("{FIT} --steps 20 --device cpu --wgsl net.wgsl"));
    assert_eq!((&report["wgsl"], &report["wgsl_weights"]), (&json!("net.wgsl"), &json!("net.wgsl.bin")));
    assert_is_written(&folder, "out.png", "image_forward(uv)");
}

/// `in.png` with 75 × 50 pixels, which no grid divides evenly.
fn with_larger_picture() -> Folder {
    with_picture(|picture| rgb(picture.resize_exact(75, 50, image::imageops::FilterType::Triangle)))
}

#[test]
fn a_budget_is_kept_and_used_and_its_file_gives_the_written_image() {
    let folder = with_larger_picture();
    let qualities = [1.5, 4.0, 12.0].map(|bits| {
        let report = folder.json(&format!("{FIT} --steps 600 --device cpu --wgsl net.wgsl --bits {bits}"));
        let taken = 8.0 * folder.read("net.wgsl.bin").len() as f64 / (75.0 * 50.0);
        assert!(taken <= bits && taken > 0.9 * bits && taken == number(&report["bits"]), "{report}");
        assert_is_written(&folder, "out.png", "image_forward(uv)");
        number(&report["psnr"])
    });
    assert!(qualities.is_sorted() && qualities[1] > 28.0, "{qualities:?}");
}

#[test]
fn a_material_with_mips_gives_each_picture_at_each_level() {
    let folder = with_larger_picture();
    image::open(folder.path("in.png")).unwrap().fliph().into_luma16().save(folder.path("grey.png")).unwrap();
    let words =
        "fit-image in.png grey.png --out out.png --out rough.png --batch 512 --steps 600 --bits 8 --mips";
    let report = folder.json(&format!("{words} --device cpu --wgsl net.wgsl"));
    let pixels = [75 * 50, 37 * 25, 18 * 12, 9 * 6, 4 * 3, 2, 1];
    assert!(
        folder.read("net.wgsl.bin").len() <= pixels.iter().sum() && number(&report["psnr"]) > 28.0,
        "{report}"
    );
    assert_eq!(read(&folder, "rough.3.png").0, (9, 6, ColorType::L16));
    for name in ["out.png", "out.2.png", "out.6.png"] {
        assert_is_written(&folder, name, "image_forward(uv, mip)");
    }
    let mean = |name: &str| {
        let (_, samples) = read(&folder, name);
        samples.iter().sum::<f64>() / samples.len() as f64
    };
    assert!((mean("rough.2.png") - mean("grey.png")).abs() < 0.02);
}

#[test]
fn too_small_a_budget_and_images_of_two_sizes_are_refused() {
    let folder = with_picture(rgb);
    folder.assert_fails(&format!("{FIT} --bits 1 --device cpu"), 1, &["30 bytes", "too few"]);
    image::RgbImage::new(3, 2).save(folder.path("small.png")).unwrap();
    folder.assert_fails("fit-image in.png small.png --out a.png --out b.png", 1, &["3 × 2", "20 × 12"]);
}

#[test]
fn a_bad_image_flag_or_output_fails_before_training_and_loses_nothing() {
    let folder = with_picture(rgb);
    let picture = folder.read("in.png");
    folder.write("cut.png", &picture[..picture.len() / 2]);
    folder.write("out.png", "an earlier result");
    std::fs::create_dir(folder.path("taken.wgsl.bin")).unwrap();
    for (words, status, part) in [
        ("absent.png --out out.png", 1, "absent.png"),
        ("cut.png --out out.png", 1, "cut.png"),
        ("in.png --out in.png", 1, "inputs"),
        ("in.png --out nowhere/out.png", 1, "does not exist"),
        ("in.png --out out.png --wgsl in.png", 1, "inputs"),
        ("in.png --out out.png --wgsl taken.wgsl", 1, "taken.wgsl.bin"),
        ("in.png --out out.png --wgsl ./out.png", 2, "both"),
        ("in.png in.png --out out.png", 2, "--out"),
        ("in.png in.png --out out.png --out out.png", 2, "both"),
        ("in.png --out out.png --bits nan", 2, "--bits"),
        ("in.png --out out.png --mips", 2, "--bits"),
        ("in.png --out out.jpg", 2, ".png"),
        ("in.png --out out.png --steps 0", 2, "--steps"),
        ("in.png --out out.png --batch 99999999999", 2, "--batch"),
    ] {
        // Training would fail for want of this device.
        folder.assert_fails(&format!("fit-image {words} --device abacus"), status, &[part]);
    }
    assert_eq!((folder.read("in.png"), folder.read("out.png")), (picture, b"an earlier result".to_vec()));
}
