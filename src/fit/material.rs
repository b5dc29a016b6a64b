//! Learns pictures as a function from a pixel's place to its colours.

use super::picture::Picture;
use super::plan::stretch;
use super::recipe::mlp;
use super::texture::{Extent, halved};
use crate::backend::device::Device;
use crate::base::{Array, Arrays, Error, Result};
use crate::engine::export::{GridStorage, Wgsl, WgslOptions};
use crate::engine::options::Options;
use crate::engine::predictor::Predictor;
use crate::engine::train::trainer::Trainer;
use crate::model::Model;
use crate::model::builder::{Builder, HashGrid};
use crate::optimizer::settings::{Optimizer, ParameterGroup, Training};
use crate::system::loss::Loss;

/// The pixels to predict at once, which bounds the memory that a large picture takes.
const STRIP: usize = 1 << 18;

/// The peak signal-to-noise ratio, from the mean squared error of values from 0 to 1.
fn decibels(mean_square: f64) -> f64 {
    -10.0 * mean_square.log10()
}

/// Pictures of one size that are learnt together, such as a surface's colour, normals and roughness.
#[derive(Clone, Debug)]
pub struct Material {
    /// For each mip level, the pictures.
    levels: Vec<Vec<Picture>>,
}

/// How [`Material::learn`] works. Start from the default.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct MaterialOptions {
    /// The most bits of exported weights for each pixel, of all mip levels. Without it the model is not compressed.
    pub bits: Option<f64>,
    /// The steps of training; by default those of [`Material::steps`].
    pub steps: Option<usize>,
    /// Seeds the weights and the choice of pixels.
    pub seed: u64,
}

/// What [`Material::learn`] gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LearntMaterial {
    /// From a place in the unit square, with (0, 0) at the top left, and with mips from a level too, to the channels of
    /// all pictures, from 0 to 1.
    pub model: Model,
    /// For each mip level, the model's pictures, rounded as the originals are.
    pub levels: Vec<Vec<Picture>>,
    /// The peak signal-to-noise ratio of all those against the originals, in decibels. Infinite if they are equal.
    pub psnr: f64,
    /// The same for each picture's first level.
    pub psnr_each: Vec<f64>,
    is_compressed: bool,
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

impl LearntMaterial {
    /// The model as a shader's function. With a budget, [`Wgsl::bytes`] keeps it, and holds just the values that gave
    /// these pictures.
    pub fn to_wgsl(&self, prefix: &str, group: u32, binding: u32) -> Result<Wgsl> {
        let options = WgslOptions { half: self.is_compressed, grids: GridStorage::Packed, normals: false };
        self.model.to_wgsl_with(prefix, group, binding, options)
    }
}

impl Picture {
    /// Learns this picture alone, with no budget. See [`Material::learn`].
    pub fn learn(
        &self,
        device: &Device,
        options: &Options,
        steps: usize,
        seed: u64,
        report: impl FnMut(usize, f64),
    ) -> Result<LearntPicture> {
        let settings = MaterialOptions { bits: None, steps: Some(steps), seed };
        let LearntMaterial { model, mut levels, psnr, .. } =
            Material::new(vec![self.clone()])?.learn(device, options, &settings, report)?;
        Ok(LearntPicture { model, picture: levels.remove(0).remove(0), psnr })
    }
}

impl Material {
    /// Fails unless the pictures have one size.
    pub fn new(pictures: Vec<Picture>) -> Result<Self> {
        let first =
            pictures.first().ok_or_else(|| Error::Data("a material needs a picture".to_owned()))?.size();
        match pictures.iter().position(|picture| picture.size() != first) {
            Some(other) => {
                let [first, size] =
                    [first, pictures[other].size()].map(|[width, height]| format!("{width} × {height}"));
                Err(Error::Data(format!(
                    "picture {} has {size} pixels, but the first has {first}",
                    other + 1
                )))
            }
            None => Ok(Self { levels: vec![pictures] }),
        }
    }

    /// With mip levels down to one pixel. Each pixel is the mean of the stored values that it covers.
    pub fn with_mips(mut self) -> Self {
        let size = self.levels[0][0].size();
        self.levels.truncate(1);
        for level in 1..=size[0].max(size[1]).ilog2() as usize {
            self.levels
                .push(self.levels[0].iter().map(|picture| picture.shrunk(halved(size, level))).collect());
        }
        self
    }

    /// The count of mip levels, with the first.
    pub fn levels(&self) -> usize {
        self.levels.len()
    }

    /// The pixels of all mip levels.
    pub fn pixels(&self) -> usize {
        self.extent().entries(1)
    }

    /// The pixels in a step that suit these settings.
    pub fn batch(&self, settings: &MaterialOptions) -> usize {
        settings.bits.map_or(1 << 14, |_| (self.pixels() / 24).clamp(1 << 10, 1 << 18))
    }

    /// The steps that it takes with batches of so many pixels. Under a budget those see each pixel about 200 times.
    pub fn steps(&self, settings: &MaterialOptions, batch: usize) -> usize {
        let usual =
            settings.bits.map_or(500, |_| (200 * self.pixels() as u64 / batch.max(1) as u64).max(2000));
        settings.steps.unwrap_or(usual.min(1 << 24) as usize)
    }

    /// Trains grids and a small network on batches of random pixels, under `mse`, with the batch of `options`. `report`
    /// gets the step and the PSNR that its loss implies, every few steps and after each tenth.
    pub fn learn(
        &self,
        device: &Device,
        options: &Options,
        settings: &MaterialOptions,
        mut report: impl FnMut(usize, f64),
    ) -> Result<LearntMaterial> {
        let steps = self.steps(settings, options.batch);
        let (model, adam) = self.recipe(settings, steps)?;
        let adam = Training { cosine_steps: Some(steps as u64), epsilon: 1e-15, ..adam };
        let options = Options { loss: Loss::Mse, ..options.clone() };
        let mut trainer = Trainer::new(device, &model, &options, &adam)?;
        let stretch = stretch(device.info(), &trainer.statistics(), options.batch);
        let channels = self.extent().channels;
        let colours = Array::new(
            [self.pixels(), channels],
            Vec::from_iter(self.levels.iter().flat_map(|level| interleaved(level))),
        )?;
        trainer.load_named_data(&self.places(0, self.pixels()), &(&colours).into())?;
        let mut random = fastrand::Rng::with_seed(settings.seed).fork();
        for step in 1..=steps {
            trainer.step_on_sample(options.batch, random.u64(..))?;
            let ends_tenth = 10 * step / steps > 10 * (step - 1) / steps;
            if ends_tenth || step % stretch == 0 {
                let diverged = || Error::Data(format!("the loss is not finite at step {step}"));
                report(step, decibels(trainer.progress()?.loss.ok_or_else(diverged)?));
            }
        }
        let mut model = trainer.model()?;
        drop(trainer);
        if settings.bits.is_some() {
            round_layers(&mut model)?;
        }
        let levels = self.as_given_by(&mut Predictor::with_options(device, &model, &options)?)?;
        let pairs = || self.levels.iter().flatten().zip(levels.iter().flatten());
        let squares: f64 = pairs().map(|(own, learnt)| own.squared_error(learnt)).sum();
        let each =
            |(own, learnt): (&Picture, _)| decibels(own.squared_error(learnt) / own.sample_count() as f64);
        Ok(LearntMaterial {
            model,
            psnr: decibels(squares / colours.values().len() as f64),
            psnr_each: pairs().take(levels[0].len()).map(each).collect(),
            levels,
            is_compressed: settings.bits.is_some(),
        })
    }

    fn extent(&self) -> Extent {
        let first = &self.levels[0];
        Extent {
            size: first[0].size(),
            levels: self.levels.len(),
            channels: first.iter().map(Picture::channels).sum(),
        }
    }

    fn recipe(
        &self,
        &MaterialOptions { bits, seed, .. }: &MaterialOptions,
        steps: usize,
    ) -> Result<(Model, Training)> {
        let extent = self.extent();
        match bits {
            Some(bits @ ..=256.0) if bits > 0.0 => {
                let model = extent.network((bits * self.pixels() as f64 / 8.0) as usize, seed)?;
                // With more momentum, values swing across their steps, and the network may give the finest grid up.
                // A rate of 0.05 with β₂ = 0.999 gains a little on most pictures, and diverges on some.
                let warmup_steps = (steps as u64 / 20).min(50);
                let groups = vec![ParameterGroup { rate_factor: 2.0, ..ParameterGroup::new("*.table") }];
                Ok((
                    model,
                    Training {
                        betas: [0.7, 0.99],
                        warmup_steps,
                        groups,
                        ..Training::new(Optimizer::Adam, 0.02)
                    },
                ))
            }
            Some(bits) => Err(Error::Options(format!(
                "the bits for a pixel are {bits}, but must be above 0 and up to 256"
            ))),
            None if extent.levels > 1 => Err(Error::Options("mip levels need a budget of bits".to_owned())),
            None => {
                // The network and the optimizer's settings are those of Müller et al. 2022, with a smaller table.
                let mut b = Builder::new(seed);
                let uv = b.input("uv", &[2]);
                let grid = b.hash_grid("grid", uv, &HashGrid::new(extent.size[0].max(extent.size[1])));
                let colour = mlp(&mut b, grid, &[64, 64], extent.channels);
                Ok((
                    b.finish(colour)?,
                    Training { sparse: true, betas: [0.9, 0.99], ..Training::new(Optimizer::Adam, 0.01) },
                ))
            }
        }
    }

    /// The model's inputs for some pixels, which are counted through all levels: their centres, and their levels.
    fn places(&self, first: usize, count: usize) -> Arrays {
        let centre = |at: usize, len: usize| (at as f32 + 0.5) / len as f32;
        let mut rows = Vec::new();
        let mut skipped = first;
        for (level, pictures) in self.levels.iter().enumerate() {
            let [width, height] = pictures[0].size();
            let pixels = (skipped..width * height).take(count - rows.len());
            rows.extend(
                pixels.map(|at| [centre(at % width, width), centre(at / width, height), level as f32]),
            );
            skipped = skipped.saturating_sub(width * height);
        }
        let mips =
            (self.levels.len() > 1).then(|| ("mip", Array::from_fn([rows.len(), 1], |at| rows[at][2])));
        [("uv", Array::from_fn([rows.len(), 2], |at| rows[at / 2][at % 2]))].into_iter().chain(mips).collect()
    }

    /// Each level's pictures with the network's colours.
    fn as_given_by(&self, predictor: &mut Predictor) -> Result<Vec<Vec<Picture>>> {
        let channels = self.extent().channels;
        let mut colours = Vec::with_capacity(self.pixels() * channels);
        for first in (0..self.pixels()).step_by(STRIP) {
            predictor
                .predict_named(&self.places(first, STRIP))?
                .iter()
                .for_each(|(_, some)| colours.extend(some.values()));
        }
        if !colours.iter().all(|value: &f32| value.is_finite()) {
            return Err(Error::Data("a learnt colour is not finite".to_owned()));
        }
        let mut pixels = colours.chunks(channels);
        let level = |pictures: &Vec<Picture>| {
            let own = Vec::from_iter(pixels.by_ref().take(pictures[0].size().iter().product()));
            let mut end = 0;
            let picture = |picture: &Picture| {
                end += picture.channels();
                picture
                    .with_values(own.iter().flat_map(|pixel| &pixel[end - picture.channels()..end]).copied())
            };
            pictures.iter().map(picture).collect()
        };
        Ok(self.levels.iter().map(level).collect())
    }
}

/// For each pixel, the channels of all these pictures.
fn interleaved(pictures: &[Picture]) -> impl Iterator<Item = f32> {
    let pixels = 0..pictures[0].size().iter().product();
    pixels.flat_map(|pixel| pictures.iter().flat_map(move |picture| picture.pixel(pixel)))
}

/// Gives the layers the values that their export in f16 has. A grid rounds its own.
fn round_layers(model: &mut Model) -> Result<()> {
    let layers = model.parameters().filter(|(name, _)| !name.ends_with(".table"));
    let rounded =
        |values: &Array| Array::from_fn(values.shape(), |at| half::f16::from_f32(values.values()[at]).into());
    let all = Vec::from_iter(layers.map(|(name, values)| (name.to_owned(), rounded(values))));
    all.into_iter().try_for_each(|(name, values)| model.set_parameter(&name, values))
}
