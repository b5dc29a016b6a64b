//! `nilgrad fit-image`: learns pictures as a function from a pixel's place to its colours.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use nilgrad::Error::Usage;
use nilgrad::data::{has_extension, is_same_path, require_writable};
use nilgrad::fit::{LearntMaterial, Material, MaterialOptions, Picture};
use nilgrad::{Device, Loss, Options};

use crate::device::DeviceFlags;
use crate::report::{Report, to_stderr};
use crate::shader;
use crate::text::{counted, figure};

pub const EXAMPLES: &[&str] = &[
    "fit-image photo.jpg --out learnt.png",
    "fit-image texture.png --bits 4 --out learnt.png --wgsl texture.wgsl",
    "fit-image colour.png normal.png --bits 8 --mips --out c.png --out n.png --shader brick.hlsl",
];

#[derive(Debug, Args)]
pub struct FitImageFlags {
    /// A PNG or JPEG file, or the several of one material
    #[arg(value_name = "IMAGE", required = true)]
    images: Vec<PathBuf>,
    /// The PNG file for what the network has learnt, with the image's size, channels and depth; one for each image
    #[arg(long, value_name = "OUT.png", required = true)]
    out: Vec<PathBuf>,
    /// Compress: the shader's weights take at most N bits for each pixel, of all images together
    #[arg(long, value_name = "N", value_parser = parse_bits)]
    bits: Option<f64>,
    /// Learn every mip level too, and write those as OUT.1.png and so on
    #[arg(long, requires = "bits")]
    mips: bool,
    /// The training steps [default: 500, or with --bits enough to see each pixel 200 times]
    #[arg(long, value_name = "N", value_parser = count())]
    steps: Option<usize>,
    /// The random pixels in a step [default: 16384, or with --bits a 24th of the pixels]
    #[arg(long, value_name = "N", value_parser = count())]
    batch: Option<usize>,
    /// Write the network as a function to FILE, and its weights to FILE.bin; in WGSL unless FILE ends in .glsl, .hlsl or .metal
    #[arg(long, visible_alias = "shader", value_name = "FILE")]
    wgsl: Option<PathBuf>,
    /// Seeds the weights and the choice of pixels
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    device: DeviceFlags,
}

/// The device counts steps and rows exactly up to 2²⁴.
fn count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=1 << 24)
}

fn parse_bits(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|bits| *bits > 0.0 && *bits <= 256.0)
        .ok_or("write a number above 0 and up to 256")
}

pub fn run(flags: &FitImageFlags) -> Result<Report> {
    ensure!(
        flags.out.len() == flags.images.len(),
        Usage(format!("there are {}, so give --out as many times", counted(flags.images.len(), "image")))
    );
    require_outputs(flags, 1)?;
    let pictures = flags.images.iter().map(Picture::read).collect::<Result<Vec<_>, _>>()?;
    let [width, height] = pictures[0].size();
    let channels: usize = pictures.iter().map(Picture::channels).sum();
    let mut material = Material::new(pictures).context("the images are not one material")?;
    if flags.mips {
        material = material.with_mips();
        require_outputs(flags, material.levels())?;
    }
    let mut settings = MaterialOptions::default();
    (settings.bits, settings.steps, settings.seed) = (flags.bits, flags.steps, flags.seed);
    let batch = flags.batch.unwrap_or(material.batch(&settings));
    let steps = material.steps(&settings, batch);
    let device = flags.device.open()?;
    let start = Instant::now();
    let learnt = learn(&device, &flags.device.plan.options(Loss::Mse, batch), &material, &settings)?;
    let seconds = start.elapsed().as_secs_f64();
    let weights: usize = learnt.model.parameters().map(|(_, values)| values.values().len()).sum();

    let mut report = Report::default();
    report.set_device(device.info())?;
    report.set_all(serde_json::json!({
        "psnr": learnt.psnr, "psnr_each": learnt.psnr_each, "width": width, "height": height, "channels": channels,
        "levels": material.levels(), "weights": weights, "steps": steps, "batch": batch, "seconds": seconds,
        "out": flags.out[0].display().to_string(),
    }))?;
    report.line(format_args!(
        "Learnt {width} × {height} pixels with {weights} weights: {} in {} s on {}",
        counted(steps, "step"),
        figure(seconds),
        device.info()
    ));
    report.line(format_args!("PSNR: {}", quality(learnt.psnr)));
    for (level, pictures) in learnt.levels.iter().enumerate() {
        flags.out.iter().zip(pictures).try_for_each(|(out, picture)| picture.save(level_path(out, level)))?;
    }
    for (out, &psnr) in flags.out.iter().zip(&learnt.psnr_each) {
        let own =
            if flags.mips || flags.out.len() > 1 { format!(" ({})", quality(psnr)) } else { String::new() };
        let mips = if flags.mips {
            format!(", and {}", counted(material.levels() - 1, "mip level"))
        } else {
            String::new()
        };
        report.line(format_args!("Wrote {}{own}{mips}", out.display()));
    }
    if flags.bits.is_some() || flags.wgsl.is_some() {
        export(flags, &learnt, material.pixels(), &mut report)?;
    }
    Ok(report)
}

fn quality(psnr: f64) -> String {
    if psnr.is_finite() { format!("{psnr:.2} dB") } else { "infinite, as every pixel is exact".to_owned() }
}

fn level_path(out: &Path, level: usize) -> PathBuf {
    if level == 0 { out.to_owned() } else { out.with_extension(format!("{level}.png")) }
}

fn require_outputs(flags: &FitImageFlags, levels: usize) -> Result<()> {
    for out in &flags.out {
        ensure!(has_extension(out, "png"), Usage(format!("--out {} must end in .png", out.display())));
    }
    let pictures = flags.out.iter().flat_map(|out| (0..levels).map(|level| level_path(out, level)));
    let shader = flags.wgsl.iter().flat_map(|source| [source.clone(), shader::weights_path(source)]);
    let paths = Vec::from_iter(pictures.chain(shader));
    for (number, path) in paths.iter().enumerate() {
        let is_taken = paths[..number].iter().any(|earlier| is_same_path(path, earlier));
        ensure!(!is_taken, Usage(format!("two outputs would both write {}", path.display())));
        require_writable(path, &flags.images)?;
    }
    Ok(())
}

/// Shows a bar on a terminal, and elsewhere a line for each tenth of the steps.
fn learn(
    device: &Device,
    options: &Options,
    material: &Material,
    settings: &MaterialOptions,
) -> Result<LearntMaterial> {
    let steps = material.steps(settings, options.batch);
    let style = ProgressStyle::with_template("step {pos}/{len} {wide_bar} {msg}  {eta} left")?;
    let bar = ProgressBar::new(steps as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    let show = |step: usize, psnr: f64| {
        let quality = format!("about {psnr:.1} dB");
        if bar.is_hidden() && 10 * step / steps > 10 * (step - 1) / steps {
            to_stderr(format_args!("step {step}/{steps}  {quality}"));
        }
        bar.set_position(step as u64);
        bar.set_message(quality);
    };
    Ok(material.learn(device, options, settings, show)?)
}

/// Reports the weights' size, and writes the shader if that is asked for.
fn export(flags: &FitImageFlags, learnt: &LearntMaterial, pixels: usize, report: &mut Report) -> Result<()> {
    let wgsl = learnt.to_wgsl("image_", 0, 0)?;
    let bytes = wgsl.bytes().len();
    let bits = 8.0 * bytes as f64 / pixels as f64;
    report.set_all(serde_json::json!({ "bytes": bytes, "bits": bits }))?;
    report.line(format_args!("The weights take {bytes} bytes, or {} bits for each pixel", figure(bits)));
    let Some(source) = &flags.wgsl else { return Ok(()) };
    let arguments = if learnt.levels.len() > 1 { "uv, mip" } else { "uv" };
    let values =
        if flags.images.len() > 1 { "the images' channels, in their order," } else { "the picture's colour" };
    let manual = [
        format!("image_forward({arguments}) is {values} at uv, from (0, 0) at the top left to (1, 1)."),
        "It can lie a little outside 0 to 1. Bind the weights' file as image_weights.".to_owned(),
    ];
    shader::write(&wgsl, source, &manual)?;
    let weights = shader::weights_path(source);
    report.line(format_args!("Wrote {} and its weights, {}", source.display(), weights.display()));
    report.set_all(serde_json::json!({ "wgsl": source.display().to_string(), "wgsl_weights": weights.display().to_string() }))
}
