//! Learns a picture as a function from a pixel's place to its colour.

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use image::codecs::png::PngEncoder;
use image::{ColorType, DynamicImage, ImageEncoder};

use super::plan::stretch;
use super::recipe::mlp;
use crate::backend::device::Device;
use crate::base::file::write_atomically;
use crate::base::{self, Array, Error};
use crate::data::images::decode::decode;
use crate::data::messages::typed;
use crate::engine::options::Options;
use crate::engine::train::trainer::Trainer;
use crate::model::Model;
use crate::model::builder::{Builder, HashGrid};
use crate::optimizer::settings::{Optimizer, Training};
use crate::system::loss::Loss;

/// The pixels to predict at once, which bounds the memory that a large picture takes.
const STRIP: usize = 1 << 18;

/// The peak signal-to-noise ratio, from the mean squared error of values from 0 to 1.
fn decibels(mean_square: f64) -> f64 {
    -10.0 * mean_square.log10()
}

/// What [`Picture::learn`] gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LearntPicture {
    /// From a place in the unit square, with (0, 0) at the top left, to its colour from 0 to 1.
    pub model: Model,
    /// The model's colour for every pixel, rounded as the original is.
    pub picture: Picture,
    /// The peak signal-to-noise ratio of that against the original, in decibels. Infinite if they are equal.
    pub psnr: f64,
}

/// An image's samples as it stores them, pixel after pixel from the top left.
#[derive(Clone, Debug)]
pub struct Picture {
    width: usize,
    height: usize,
    colour: ColorType,
    samples: Vec<u16>,
}

impl Picture {
    /// Reads a PNG or JPEG file.
    pub fn read(path: impl AsRef<Path>) -> base::Result<Self> {
        decode(path.as_ref()).map(Self::new).map_err(typed)
    }

    /// Writes a PNG file with the picture's own channels and depth.
    pub fn save(&self, path: impl AsRef<Path>) -> base::Result<()> {
        write_atomically(path.as_ref(), &self.to_png().map_err(typed)?)
    }

    /// The width and the height, in pixels.
    pub fn size(&self) -> [usize; 2] {
        [self.width, self.height]
    }

    /// Trains a hash grid and a small network on `steps` batches of random pixels, under `mse`, with the batch of
    /// `options`. `report` gets the step and the PSNR that its loss implies, every few steps and after each tenth.
    pub fn learn(
        &self,
        device: &Device,
        options: &Options,
        steps: usize,
        seed: u64,
        mut report: impl FnMut(usize, f64),
    ) -> base::Result<LearntPicture> {
        // The network and the optimizer's settings are those of Müller et al. 2022, with a smaller table.
        let mut b = Builder::new(seed);
        let uv = b.input("uv", &[2]);
        let grid = b.hash_grid("grid", uv, &HashGrid::new(self.width.max(self.height)));
        let colour = mlp(&mut b, grid, &[64, 64], self.channels());
        let mut adam = Training::new(Optimizer::Adam, 0.01);
        adam.cosine_steps = Some(steps as u64);
        adam.betas = [0.9, 0.99];
        adam.epsilon = 1e-15;
        adam.sparse = true;
        let mut trainer =
            Trainer::new(device, &b.finish(colour)?, &Options { loss: Loss::Mse, ..options.clone() }, &adam)?;

        let stretch = stretch(device.info(), &trainer.statistics(), options.batch);
        trainer.load_data(&self.places(self.pixels()), &self.colours())?;
        let mut random = fastrand::Rng::with_seed(seed).fork();
        for step in 1..=steps {
            trainer.step_on_sample(options.batch, random.u64(..))?;
            let ends_tenth = 10 * step / steps > 10 * (step - 1) / steps;
            if ends_tenth || step % stretch == 0 {
                let diverged = || Error::Data(format!("the loss is not finite at step {step}"));
                report(step, decibels(trainer.progress()?.loss.ok_or_else(diverged)?));
            }
        }
        let picture = self.as_learnt_by(&mut trainer).map_err(typed)?;
        Ok(LearntPicture { model: trainer.model()?, psnr: self.psnr(&picture), picture })
    }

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

    /// The samples of a pixel: 1 for grey or 3 for colour, and one more for transparency.
    pub fn channels(&self) -> usize {
        self.colour.channel_count().into()
    }

    fn is_deep(&self) -> bool {
        self.colour.bytes_per_pixel() > self.colour.channel_count()
    }

    fn white(&self) -> f32 {
        if self.is_deep() { u16::MAX.into() } else { u8::MAX.into() }
    }

    /// The centres of these pixels, within the unit square.
    fn places(&self, pixels: Range<usize>) -> Array {
        Array::from_fn([pixels.len(), 2], |at| match at % 2 {
            0 => (((pixels.start + at / 2) % self.width) as f32 + 0.5) / self.width as f32,
            _ => (((pixels.start + at / 2) / self.width) as f32 + 0.5) / self.height as f32,
        })
    }

    /// The samples of all pixels, from 0 to 1.
    fn colours(&self) -> Array {
        let white = self.white();
        Array::from_fn([self.pixels().len(), self.channels()], |at| f32::from(self.samples[at]) / white)
    }

    /// The network's colour for every pixel, rounded as this picture is.
    fn as_learnt_by(&self, trainer: &mut Trainer) -> Result<Self> {
        let mut samples = Vec::with_capacity(self.samples.len());
        let white = self.white();
        for first in self.pixels().step_by(STRIP) {
            let colours = trainer.predict(&self.places(first..self.pixels().end.min(first + STRIP)))?;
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
        let mut png = Vec::new();
        let [width, height] = [self.width, self.height].map(|side| side as u32);
        PngEncoder::new(&mut png).write_image(&bytes, width, height, self.colour.into())?;
        Ok(png)
    }
}
