//! Turns a decoded image into a row of a model's input.

use anyhow::{Result, bail};
use image::imageops::FilterType;
use image::{DynamicImage, Rgb};

use crate::data::preparation::{ImageFit, Preparation};

/// The shares of red, green and blue in grey, from ITU-R BT.601.
pub(super) const LUMA: [f32; 3] = [0.299, 0.587, 0.114];

/// Where an image's axes lie in a row of the input.
#[derive(Clone, Debug)]
pub(crate) struct PixelAxes {
    pub shape: Vec<usize>,
    /// The axis of the height. That of the width follows it.
    height_axis: usize,
}

impl PixelAxes {
    pub(crate) fn of(shape: &[usize]) -> Result<Self> {
        let height_axis = match shape {
            [1 | 3, _, _] => 1,
            [_, _, 1 | 3] | [_, _] => 0,
            _ => bail!(
                "the model takes rows of shape {shape:?}, which is no image: that has a height, \
                 a width, and 1 or 3 channels before or after them"
            ),
        };
        Ok(Self { shape: shape.to_vec(), height_axis })
    }

    /// The width and the height.
    pub(crate) fn size(&self) -> [usize; 2] {
        [1, 0].map(|step| self.shape[self.height_axis + step])
    }

    pub(crate) fn set_size(&mut self, [width, height]: [usize; 2]) {
        self.shape[self.height_axis..][..2].copy_from_slice(&[height, width]);
    }

    pub(crate) fn channels(&self) -> usize {
        self.shape.iter().product::<usize>() / self.size().iter().product::<usize>()
    }

    /// How far apart in a row the pixels lie, and the channels.
    pub(crate) fn steps(&self) -> [usize; 2] {
        if self.height_axis == 0 { [self.channels(), 1] } else { [1, self.size().iter().product()] }
    }

    /// Writes an opaque `image` of this [size](Self::size) to `row`, which has these axes.
    pub(crate) fn fill(&self, row: &mut [f32], image: &DynamicImage, preparation: &Preparation) {
        let image = image.to_rgb32f();
        let channels = self.channels();
        let [pixel_step, channel_step] = self.steps();
        let of_channel = |values: &[f32], channel: usize| values[channel % values.len()];
        for (at, Rgb(colour)) in image.pixels().enumerate() {
            for channel in 0..channels {
                let value = match channels {
                    1 => colour.iter().zip(LUMA).map(|(value, share)| value * share).sum(),
                    _ => colour[channel],
                };
                row[at * pixel_step + channel * channel_step] =
                    (value - of_channel(&preparation.mean, channel)) / of_channel(&preparation.std, channel);
            }
        }
    }
}

/// Resizes by linear interpolation, averaging over all the pixels that one of the result covers.
pub(super) fn fitted(mut image: DynamicImage, [width, height]: [u32; 2], fit: ImageFit) -> DynamicImage {
    let own_width = image.width();
    let own_height = image.height();
    let scale = (f64::from(own_width) / f64::from(width)).min(f64::from(own_height) / f64::from(height));
    let [kept_width, kept_height] =
        [width, height].map(|len| ((f64::from(len) * scale).round() as u32).max(1));
    if fit == ImageFit::Crop && (kept_width, kept_height) != (own_width, own_height) {
        let left = (own_width - kept_width) / 2;
        let top = (own_height - kept_height) / 2;
        image = image.crop_imm(left, top, kept_width, kept_height);
    }
    image.resize_exact(width, height, FilterType::Triangle)
}
