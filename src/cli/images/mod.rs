//! Image files as a model's inputs. They stay on disk, and each batch is decoded when it is needed.

mod pixels;

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use nilgrad::Array;
use rayon::prelude::*;

use crate::data::{Folder, image};
use crate::report::{Usage, notice};
use crate::schema::Schema;
use crate::text::{self, counted};
pub use pixels::Preparation;
use pixels::{Fit, Layout};

/// The longest side of a model's input.
const MAX_SIDE: usize = 1 << 14;
/// The most unreadable images that an error lists.
const MOST_LISTED: usize = 20;

#[derive(Debug, Args)]
#[command(next_help_heading = "Images")]
pub struct ImageFlags {
    /// The size that images are brought to: N, or WIDTHxHEIGHT [default: the model's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    image_size: Option<[usize; 2]>,
    /// How an image gets those proportions [default: the model's, or crop]
    #[arg(long, value_name = "HOW")]
    image_fit: Option<Fit>,
    /// Subtracted from values of 0 to 1: one number, or one for each channel [default: the model's, or 0]
    #[arg(long, value_name = "F,F,F", value_delimiter = ',', allow_hyphen_values = true)]
    image_mean: Option<Vec<f32>>,
    /// Then divides them [default: the model's, or 1]
    #[arg(long, value_name = "F,F,F", value_delimiter = ',')]
    image_std: Option<Vec<f32>>,
}

fn parse_size(text: &str) -> Result<[usize; 2], String> {
    let (width, height) = text.split_once(['x', '×']).unwrap_or((text, text));
    let side = |text: &str| text.trim().parse().ok().filter(|side| (1..=MAX_SIDE).contains(side));
    let size = side(width).zip(side(height)).map(<[usize; 2]>::from);
    size.ok_or_else(|| format!("write N or WIDTHxHEIGHT, with whole numbers from 1 to {MAX_SIDE}"))
}

impl ImageFlags {
    /// For data that are no images, on which the flags would have no effect.
    pub fn require_unused(&self) -> Result<()> {
        let Self { image_size: None, image_fit: None, image_mean: None, image_std: None } = self else {
            bail!(Usage("the --image flags need PNG or JPEG files as --input".to_owned()));
        };
        Ok(())
    }

    /// The images of `folder`, prepared as the flags say, or else as the model has it.
    pub fn prepare(&self, folder: Folder, known: &Schema) -> Result<Images> {
        let mut layout = match (&known.input_shape, self.image_size) {
            (Some(shape), _) => Layout::of(shape)?,
            (None, Some([width, height])) => Layout::of(&[3, height, width])?,
            (None, None) => {
                let first = image::decode(&folder.files[0])?;
                let (width, height) = (first.width() as usize, first.height() as usize);
                notice(format_args!("images get the first one's size, {width}x{height}; see --image-size"));
                Layout::of(&[3, height, width])?
            }
        };
        self.image_size.into_iter().for_each(|size| layout.set_size(size));
        let saved = known.images.clone().unwrap_or_default();
        let preparation = Preparation {
            fit: self.image_fit.unwrap_or(saved.fit),
            mean: self.image_mean.clone().unwrap_or(saved.mean),
            std: self.image_std.clone().unwrap_or(saved.std),
        };
        let Preparation { mean, std, .. } = &preparation;
        for (flag, values) in [("--image-mean", mean), ("--image-std", std)] {
            let (count, channels) = (values.len(), layout.channels());
            ensure!(
                count == 1 || count == channels,
                Usage(format!(
                    "{flag} has {count} numbers, but the model takes {}",
                    counted(channels, "channel")
                ))
            );
        }
        ensure!(
            mean.iter().all(|mean| mean.is_finite()) && std.iter().all(|std| std.is_normal() && *std > 0.0),
            Usage("--image-mean must be finite, and --image-std above 0".to_owned())
        );
        if known.images.is_none()
            && self.image_mean.is_none()
            && self.image_std.is_none()
            && known.input_shape.is_some()
        {
            notice("pixels run from 0 to 1; a pretrained model may need --image-mean and --image-std");
        }
        Ok(Images { folder, layout, preparation })
    }
}

#[derive(Debug)]
pub struct Images {
    folder: Folder,
    layout: Layout,
    pub preparation: Preparation,
}

impl Images {
    pub fn files(&self) -> &[PathBuf] {
        &self.folder.files
    }

    pub fn row_shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// Decodes the images with these numbers, in parallel.
    pub fn select(&self, rows: &[usize]) -> Result<Array> {
        let len: usize = self.row_shape().iter().product();
        let mut values = Vec::new();
        let room = values.try_reserve_exact(len.saturating_mul(rows.len()));
        room.with_context(|| format!("not enough memory for {} at once", counted(rows.len(), "image")))?;
        values.resize(len * rows.len(), 0.0);
        let fill = |(row, &number): (&mut [f32], &usize)| {
            self.layout.fill(row, image::decode(&self.folder.files[number])?, &self.preparation);
            Ok(())
        };
        all_readable(values.par_chunks_mut(len).zip(rows).map(fill).collect())?;
        Ok(Array::new([&[rows.len()], self.row_shape()].concat(), values)?)
    }

    /// A checksum of each image's pixels. Finding them shows that every file can be read.
    pub fn checksums(&self) -> Result<Vec<u32>> {
        let checksum = |file: &PathBuf| {
            let mut crc = flate2::Crc::new();
            crc.update(image::decode(file)?.as_bytes());
            Ok(crc.sum())
        };
        all_readable(self.folder.files.par_iter().map(checksum).collect())
    }

    /// Each image's class number, and the names of the classes unless the subfolders only number them.
    pub fn labels(&self, known: &Schema) -> Result<(Array, Option<Vec<String>>)> {
        let names = self.folder.classes()?;
        let numbers: Option<Vec<usize>> = names.iter().map(|name| name.parse().ok()).collect();
        let array = |numbers: &[usize]| Array::from_fn([numbers.len()], |at| numbers[at] as f32);
        if let (None, Some(count), Some(numbers)) = (&known.classes, known.class_count, &numbers) {
            let root = self.folder.root.display();
            if let Some(number) = numbers.iter().find(|&&number| number >= count) {
                bail!(
                    "{root} has a subfolder {number}, but the model's classes are 0 to {}; see train --new-head",
                    count - 1
                );
            }
            notice(format_args!("the subfolders of {root} are read as the model's class numbers, from 0"));
            return Ok((array(numbers), None));
        }
        let classes = known.classes.clone().unwrap_or_else(|| {
            let mut classes = Vec::from_iter(BTreeSet::from_iter(names.iter().cloned()));
            classes.sort_by_key(|name| name.parse::<usize>().ok().filter(|_| numbers.is_some()));
            classes
        });
        let number = |name: &String| {
            classes.iter().position(|class| class == name).with_context(|| {
                let folder = self.folder.root.join(name);
                format!("{} is none of the model's classes, {}", folder.display(), text::names(&classes))
            })
        };
        Ok((array(&names.iter().map(number).collect::<Result<Vec<_>>>()?), Some(classes)))
    }
}

/// The results, or one error that names the files that failed.
fn all_readable<T>(results: Vec<Result<T>>) -> Result<Vec<T>> {
    let faults = Vec::from_iter(results.iter().filter_map(|result| result.as_ref().err()));
    if faults.len() > 1 {
        let lines = text::abridged(faults.iter().map(|fault| format!("{fault:#}")), MOST_LISTED);
        bail!("{} images cannot be read:\n  {}", faults.len(), lines.join("\n  "));
    }
    results.into_iter().collect()
}
