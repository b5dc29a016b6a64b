//! A picture's samples, as a file stores them.

use std::path::Path;

use anyhow::Result;
use image::codecs::png::PngEncoder;
use image::{ColorType, DynamicImage, ImageEncoder};

use crate::base;
use crate::base::file::write_atomically;
use crate::data::images::decode::decode;
use crate::data::messages::typed;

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

    pub(super) fn sample_count(&self) -> usize {
        self.samples.len()
    }

    /// The samples of the pixel with this number, from 0 to 1.
    pub(super) fn pixel(&self, number: usize) -> impl Iterator<Item = f32> {
        self.samples[number * self.channels()..][..self.channels()]
            .iter()
            .map(|&sample| f32::from(sample) / self.white())
    }

    /// One like this with other values, which it rounds.
    pub(super) fn with_values(&self, values: impl Iterator<Item = f32>) -> Self {
        let white = self.white();
        Self {
            samples: values.map(|value| (value.clamp(0.0, 1.0) * white).round() as u16).collect(),
            ..*self
        }
    }

    /// A smaller one, each of whose pixels is the mean of those that it touches.
    pub(super) fn shrunk(&self, [width, height]: [usize; 2]) -> Self {
        let touched = |at: usize, new: usize, old: usize| at * old / new..((at + 1) * old).div_ceil(new);
        let channels = self.channels();
        let mean = |at: usize| {
            let (pixel, channel) = (at / channels, at % channels);
            let columns = touched(pixel % width, width, self.width);
            let lines = touched(pixel / width, height, self.height);
            let count = (lines.len() * columns.len()) as u64;
            let pixels = lines.flat_map(|y| columns.clone().map(move |x| y * self.width + x));
            let sum: u64 = pixels.map(|old| u64::from(self.samples[old * channels + channel])).sum();
            ((sum + count / 2) / count) as u16
        };
        Self { width, height, samples: (0..width * height * channels).map(mean).collect(), ..*self }
    }

    /// The sum over all samples, each from 0 to 1.
    pub(super) fn squared_error(&self, other: &Self) -> f64 {
        let square = |(&a, &b): (&u16, &u16)| (f64::from(a.abs_diff(b)) / f64::from(self.white())).powi(2);
        self.samples.iter().zip(&other.samples).map(square).sum()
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
