//! `nilgrad fit-image`: learns a picture as a function from a pixel's place to its colour.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use nilgrad::Error::Usage;
use nilgrad::data::is_same_path;
use nilgrad::data::{require_writable, write_atomically};
use nilgrad::fit::{LearntPicture, Picture};
use nilgrad::{Device, Loss, Model};

use crate::device::DeviceFlags;
use crate::output;
use crate::report::{Report, to_stderr};
use crate::text::{counted, figure};

pub const EXAMPLES: &[&str] = &[
    "fit-image photo.jpg --out learnt.png",
    "fit-image texture.png --out learnt.png --steps 2000 --wgsl texture.wgsl",
];

#[derive(Debug, Args)]
pub struct FitImageFlags {
    /// A PNG or JPEG file
    image: PathBuf,
    /// The PNG file for what the network has learnt, with the image's size, channels and depth
    #[arg(long, value_name = "OUT.png")]
    out: PathBuf,
    /// The training steps
    #[arg(long, value_name = "N", default_value_t = 500, value_parser = count())]
    steps: usize,
    /// The random pixels in a step
    #[arg(long, value_name = "N", default_value_t = 16384, value_parser = count())]
    batch: usize,
    /// Write the network as a WGSL function to FILE, and its weights to FILE.bin
    #[arg(long, value_name = "FILE")]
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

pub fn run(flags: &FitImageFlags) -> Result<Report> {
    let shader = flags.wgsl.as_ref().map(|source| [source.clone(), source.with_added_extension("bin")]);
    require_outputs(flags, shader.iter().flatten())?;
    let picture = Picture::read(&flags.image)?;
    let device = flags.device.open()?;
    let start = Instant::now();
    let LearntPicture { model, picture: learnt, psnr, .. } = learn(flags, &device, &picture)?;
    let seconds = start.elapsed().as_secs_f64();
    let [width, height] = picture.size();
    let weights: usize = model.parameters().map(|(_, values)| values.values().len()).sum();

    let mut report = Report::default();
    report.set_device(device.info())?;
    report.set_all(serde_json::json!({
        "psnr": psnr, "width": width, "height": height, "channels": picture.channels(),
        "weights": weights, "steps": flags.steps, "batch": flags.batch, "seconds": seconds,
        "out": flags.out.display().to_string(),
    }))?;
    report.line(format_args!(
        "Learnt {width} × {height} pixels with {weights} weights: {} in {} s on {}",
        counted(flags.steps, "step"),
        figure(seconds),
        device.info()
    ));
    report.line(match psnr.is_finite() {
        true => format!("PSNR: {psnr:.2} dB"),
        false => "PSNR: infinite, as every pixel is exact".to_owned(),
    });
    learnt.save(&flags.out)?;
    report.line(format_args!("Wrote {}", flags.out.display()));
    if let Some([source, weights]) = &shader {
        write_shader(&model, source, weights)?;
        report.line(format_args!("Wrote {} and its weights, {}", source.display(), weights.display()));
        report.set("wgsl", source.display().to_string())?;
        report.set("wgsl_weights", weights.display().to_string())?;
    }
    Ok(report)
}

fn require_outputs<'a>(flags: &FitImageFlags, shader: impl Iterator<Item = &'a PathBuf>) -> Result<()> {
    ensure!(
        output::has_extension(&flags.out, "png"),
        Usage(format!("--out {} must end in .png", flags.out.display()))
    );
    require_writable(&flags.out, std::slice::from_ref(&flags.image))?;
    for path in shader {
        ensure!(
            !is_same_path(path, &flags.out),
            Usage(format!("--out and --wgsl would both write {}", path.display()))
        );
        require_writable(path, std::slice::from_ref(&flags.image))?;
    }
    Ok(())
}

/// Shows a bar on a terminal, and elsewhere a line for each tenth of the steps.
fn learn(flags: &FitImageFlags, device: &Device, picture: &Picture) -> Result<LearntPicture> {
    let style = ProgressStyle::with_template("step {pos}/{len} {wide_bar} {msg}  {eta} left")?;
    let bar = ProgressBar::new(flags.steps as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    let show = |step: usize, psnr: f64| {
        let quality = format!("about {psnr:.1} dB");
        if bar.is_hidden() && 10 * step / flags.steps > 10 * (step - 1) / flags.steps {
            to_stderr(format_args!("step {step}/{}  {quality}", flags.steps));
        }
        bar.set_position(step as u64);
        bar.set_message(quality);
    };
    let options = flags.device.plan.options(Loss::Mse, flags.batch);
    Ok(picture.learn(device, &options, flags.steps, flags.seed, show)?)
}

fn write_shader(model: &Model, source: &Path, weights: &Path) -> Result<()> {
    let wgsl = model.to_wgsl("image_", 0, 0)?;
    let manual = "// image_forward(uv) is the picture's colour at uv, from (0, 0) at the top left to (1, 1).\n\
                  // It can lie a little outside 0 to 1. Bind the weights' file as image_weights.\n";
    write_atomically(weights, &Vec::from_iter(wgsl.weights.iter().flat_map(|value| value.to_le_bytes())))?;
    Ok(write_atomically(source, format!("{manual}{}", wgsl.source).as_bytes())?)
}
