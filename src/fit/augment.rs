//! Random flips and crops of training images. They follow from the seed, the epoch and the row's number alone.

use anyhow::{Context, Result, ensure};

use super::plan::RunOptions;
use crate::base::{Array, Arrays};
use crate::data::dataset::Dataset;
use crate::data::images::pixels::PixelAxes;
use crate::model::Model;

#[derive(Clone, Debug)]
pub(crate) struct Augmentation {
    flip: bool,
    crop: usize,
    /// The name of the images among the inputs.
    input: String,
    axes: PixelAxes,
    /// For each channel.
    black: Vec<f32>,
}

impl Augmentation {
    pub(super) fn new(model: &Model, data: &Dataset, run: &RunOptions) -> Result<Option<Self>> {
        if !run.flip && run.crop == 0 {
            return Ok(None);
        }
        let row = [data.input.row_shape(), model.input_shape()]
            .into_iter()
            .find(|row| row.len() > 1)
            .unwrap_or(data.input.row_shape());
        let axes = PixelAxes::of(row).context("--flip and --crop need images")?;
        ensure!(
            data.target.shape().len() <= 2,
            "--flip and --crop would not move the targets, which have a shape of their own"
        );
        let [width, height] = axes.size();
        ensure!(
            run.crop < width.min(height),
            "--crop {} could move all of an image of {width}x{height} out of sight",
            run.crop
        );
        let preparation = data.schema.images.clone().unwrap_or_default();
        let black = |channel: usize| {
            -preparation.mean[channel % preparation.mean.len()]
                / preparation.std[channel % preparation.std.len()]
        };
        let black = (0..axes.channels()).map(black).collect();
        let input = data.input.parts[0].0.clone();
        Ok(Some(Self { flip: run.flip, crop: run.crop, input, axes, black }))
    }

    /// Changes a batch that holds these `rows`.
    pub(super) fn apply(&self, inputs: Arrays, rows: &[usize], seed: u64, epoch: usize) -> Result<Arrays> {
        let images = inputs.get(&self.input).context("the batch has no images")?;
        let [width, height] = self.axes.size();
        let [pixel_step, channel_step] = self.axes.steps();
        let len = width * height * self.black.len();
        let mut values = images.values().to_vec();
        let stream = fastrand::Rng::with_seed(seed).fork().u64(..).wrapping_add((epoch as u64) << 32);
        for ((to, from), &row) in values.chunks_mut(len).zip(images.values().chunks(len)).zip(rows) {
            let mut random = fastrand::Rng::with_seed(stream.wrapping_add(row as u64)).fork();
            let [right, down] =
                [(); 2].map(|()| random.u32(..=2 * self.crop as u32) as isize - self.crop as isize);
            let mirrors = self.flip && random.bool();
            for pixel in 0..width * height {
                let x = pixel % width;
                let y = pixel / width;
                let x = (if mirrors { width - 1 - x } else { x })
                    .checked_add_signed(right)
                    .filter(|&x| x < width);
                let source =
                    x.zip(y.checked_add_signed(down).filter(|&y| y < height)).map(|(x, y)| y * width + x);
                for (channel, &black) in self.black.iter().enumerate() {
                    let at = |pixel: usize| pixel * pixel_step + channel * channel_step;
                    to[at(pixel)] = source.map_or(black, |source| from[at(source)]);
                }
            }
        }
        let images = Array::new(images.shape(), values)?;
        Ok(inputs.with(&self.input, images))
    }
}
