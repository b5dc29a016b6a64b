//! `nilgrad fit-image`: learns a picture as a function from a pixel's place to its colour.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use image::codecs::png::PngEncoder;
use image::{ColorType, DynamicImage, ImageEncoder};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use nilgrad::__private::write_atomically;
use nilgrad::{Array, Builder, Device, HashGrid, Loss, Model, Optimizer, Options, Trainer, Training};

use crate::device::DeviceFlags;
use crate::report::{Report, Usage, to_stderr};
use crate::text::{counted, figure};
use crate::{data, output, training};

pub const EXAMPLES: &[&str] = &[
    "fit-image photo.jpg --out learnt.png",
    "fit-image texture.png --out learnt.png --steps 2000 --wgsl texture.wgsl",
];

/// The pixels to predict at once, which bounds the memory that a large picture takes.
const STRIP: usize = 1 << 18;

#[derive(Debug, Args)]
pub struct Flags {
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

pub fn run(flags: &Flags) -> Result<Report> {
    let shader = flags.wgsl.as_ref().map(|source| [source.clone(), source.with_added_extension("bin")]);
    require_outputs(flags, shader.iter().flatten())?;
    let picture = Picture::new(data::image::decode(&flags.image)?);
    let device = flags.device.open()?;
    let start = Instant::now();
    let mut trainer = train(flags, &device, &picture)?;
    let learnt = picture.as_learnt_by(&mut trainer)?;
    let (seconds, psnr, model) = (start.elapsed().as_secs_f64(), picture.psnr(&learnt), trainer.model()?);
    let weights: usize = model.parameters().map(|(_, values)| values.values().len()).sum();

    let mut report = Report::default();
    report.set_device(device.info())?;
    report.set_all(serde_json::json!({
        "psnr": psnr, "width": picture.width, "height": picture.height, "channels": picture.channels(),
        "weights": weights, "steps": flags.steps, "batch": flags.batch, "seconds": seconds,
        "out": flags.out.display().to_string(),
    }))?;
    report.line(format_args!(
        "Learnt {} × {} pixels with {weights} weights: {} in {} s on {}",
        picture.width,
        picture.height,
        counted(flags.steps, "step"),
        figure(seconds),
        device.info()
    ));
    report.line(match psnr.is_finite() {
        true => format!("PSNR: {psnr:.2} dB"),
        false => "PSNR: infinite, as every pixel is exact".to_owned(),
    });
    write_atomically(&flags.out, &learnt.to_png()?)?;
    report.line(format_args!("Wrote {}", flags.out.display()));
    if let Some([source, weights]) = &shader {
        write_shader(&model, source, weights)?;
        report.line(format_args!("Wrote {} and its weights, {}", source.display(), weights.display()));
        report.set("wgsl", source.display().to_string())?;
        report.set("wgsl_weights", weights.display().to_string())?;
    }
    Ok(report)
}

fn require_outputs<'a>(flags: &Flags, shader: impl Iterator<Item = &'a PathBuf>) -> Result<()> {
    ensure!(
        flags.out.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("png")),
        Usage(format!("--out {} must end in .png", flags.out.display()))
    );
    output::require_writable(&flags.out, [flags.image.clone()])?;
    for path in shader {
        ensure!(
            !output::is_same(path, &flags.out),
            Usage(format!("--out and --wgsl would both write {}", path.display()))
        );
        output::require_writable(path, [flags.image.clone()])?;
    }
    Ok(())
}

/// The network and the optimizer's settings are those of Müller et al. 2022, with a smaller table.
fn train(flags: &Flags, device: &Device, picture: &Picture) -> Result<Trainer> {
    let mut b = Builder::new(flags.seed);
    let uv = b.input("uv", &[2]);
    let mut h = b.hash_grid("grid", uv, &HashGrid::new(picture.width.max(picture.height)));
    for name in ["fc1", "fc2"] {
        h = b.linear(name, h, 64);
        h = b.relu(h);
    }
    let colour = b.linear("fc3", h, picture.channels());
    let mut options = Options::new(Loss::Mse, flags.batch);
    flags.device.plan.apply(&mut options);
    let mut adam = Training::new(Optimizer::Adam, 0.01);
    (adam.cosine_steps, adam.betas, adam.epsilon) = (Some(flags.steps as u64), [0.9, 0.99], 1e-15);
    let mut trainer = Trainer::new(device, &b.finish(colour)?, &options, &adam)?;

    let style = ProgressStyle::with_template("step {pos}/{len} {wide_bar} {msg}  {eta} left")?;
    let bar = ProgressBar::new(flags.steps as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    let stretch = training::stretch(device.info(), &trainer.statistics(), flags.batch);
    let mut random = fastrand::Rng::with_seed(flags.seed).fork();
    for step in 1..=flags.steps {
        let pixels = Vec::from_iter((0..flags.batch).map(|_| random.usize(picture.pixels())));
        trainer.step(&picture.places(&pixels), &picture.colours(&pixels))?;
        let ends_tenth = 10 * step / flags.steps > 10 * (step - 1) / flags.steps;
        if ends_tenth || step % stretch == 0 {
            let Some(loss) = trainer.progress()?.loss else { bail!("the loss is not finite at step {step}") };
            let quality = format!("about {:.1} dB", decibels(loss));
            if ends_tenth && bar.is_hidden() {
                to_stderr(format_args!("step {step}/{}  {quality}", flags.steps));
            }
            bar.set_position(step as u64);
            bar.set_message(quality);
        }
    }
    Ok(trainer)
}

fn write_shader(model: &Model, source: &Path, weights: &Path) -> Result<()> {
    let wgsl = model.to_wgsl("image_", 0, 0)?;
    let manual = "// image_forward(uv) is the picture's colour at uv, from (0, 0) at the top left to (1, 1).\n\
                  // It can lie a little outside 0 to 1. Bind the weights' file as image_weights.\n";
    write_atomically(weights, &Vec::from_iter(wgsl.weights.iter().flat_map(|value| value.to_le_bytes())))?;
    Ok(write_atomically(source, format!("{manual}{}", wgsl.source).as_bytes())?)
}

/// The peak signal-to-noise ratio, from the mean squared error of values from 0 to 1.
fn decibels(mean_square: f64) -> f64 {
    -10.0 * mean_square.log10()
}

/// An image's samples as it stores them, pixel after pixel from the top left.
struct Picture {
    width: usize,
    height: usize,
    colour: ColorType,
    samples: Vec<u16>,
}

impl Picture {
    /// PNG and JPEG have samples of 8 or 16 bits.
    fn new(image: DynamicImage) -> Self {
        let samples = match image.as_flat_samples_u16() {
            Some(deep) => deep.samples.to_vec(),
            None => image.as_bytes().iter().copied().map(u16::from).collect(),
        };
        Self {
            width: image.width() as usize,
            height: image.height() as usize,
            colour: image.color(),
            samples,
        }
    }

    fn pixels(&self) -> Range<usize> {
        0..self.width * self.height
    }

    fn channels(&self) -> usize {
        self.colour.channel_count().into()
    }

    fn is_deep(&self) -> bool {
        self.colour.bytes_per_pixel() > self.colour.channel_count()
    }

    fn white(&self) -> f32 {
        if self.is_deep() { u16::MAX.into() } else { u8::MAX.into() }
    }

    /// The centres of these pixels, within the unit square.
    fn places(&self, pixels: &[usize]) -> Array {
        Array::from_fn([pixels.len(), 2], |at| match at % 2 {
            0 => ((pixels[at / 2] % self.width) as f32 + 0.5) / self.width as f32,
            _ => ((pixels[at / 2] / self.width) as f32 + 0.5) / self.height as f32,
        })
    }

    /// The samples of these pixels, from 0 to 1.
    fn colours(&self, pixels: &[usize]) -> Array {
        let (channels, white) = (self.channels(), self.white());
        Array::from_fn([pixels.len(), channels], |at| {
            f32::from(self.samples[pixels[at / channels] * channels + at % channels]) / white
        })
    }

    /// The network's colour for every pixel, rounded as this picture is.
    fn as_learnt_by(&self, trainer: &mut Trainer) -> Result<Self> {
        let (mut samples, white) = (Vec::with_capacity(self.samples.len()), self.white());
        for first in self.pixels().step_by(STRIP) {
            let strip = Vec::from_iter(self.pixels().skip(first).take(STRIP));
            let colours = trainer.predict(&self.places(&strip))?;
            ensure!(colours.values().iter().all(|value| value.is_finite()), "a learnt colour is not finite");
            samples
                .extend(colours.values().iter().map(|value| (value.clamp(0.0, 1.0) * white).round() as u16));
        }
        Ok(Self { samples, ..*self })
    }

    fn psnr(&self, other: &Self) -> f64 {
        let square = |(&a, &b): (&u16, &u16)| (f64::from(a.abs_diff(b)) / f64::from(self.white())).powi(2);
        decibels(self.samples.iter().zip(&other.samples).map(square).sum::<f64>() / self.samples.len() as f64)
    }

    fn to_png(&self) -> Result<Vec<u8>> {
        let bytes: Vec<u8> = match self.is_deep() {
            true => bytemuck::pod_collect_to_vec(&self.samples),
            false => self.samples.iter().map(|&sample| sample as u8).collect(),
        };
        let (mut png, [width, height]) = (Vec::new(), [self.width, self.height].map(|side| side as u32));
        PngEncoder::new(&mut png).write_image(&bytes, width, height, self.colour.into())?;
        Ok(png)
    }
}
