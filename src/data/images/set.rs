//! Image files as a model's inputs. They stay on disk, and each batch is decoded when it is needed.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;

use super::decode::decode;
use super::folder::Folder;
use super::pixels::PixelAxes;
use crate::base::text::{self, counted};
use crate::base::{Array, Error};
use crate::data::messages::Notices;
use crate::data::preparation::{ImageOptions, Preparation};
use crate::data::schema::Schema;

/// The most unreadable images that an error lists.
const MOST_LISTED: usize = 20;

impl ImageOptions {
    /// For data that are no images, on which these would have no effect.
    pub(crate) fn require_unused(&self) -> Result<()> {
        let Self { size: None, fit: None, mean: None, std: None } = self else {
            bail!(Error::Usage("the --image flags need PNG or JPEG files as --input".to_owned()));
        };
        Ok(())
    }

    /// The images of `folder`, prepared as these options say, or else as the model has it.
    pub(crate) fn prepare(&self, folder: Folder, known: &Schema, notices: &Notices) -> Result<Images> {
        ensure!(
            self.size.iter().flatten().all(|side| (1..=Self::MAX_SIDE).contains(side)),
            Error::Usage(format!("the sides of --image-size must be from 1 to {}", Self::MAX_SIDE))
        );
        let mut axes = match (&known.input_shape, self.size) {
            (Some(shape), _) => PixelAxes::of(shape)?,
            (None, Some([width, height])) => PixelAxes::of(&[3, height, width])?,
            (None, None) => {
                let first = decode(&folder.files[0])?;
                let sides = [first.width(), first.height()].map(|side| side as usize);
                let longest = sides[0].max(sides[1]);
                let most = known.longest_side.map_or(longest, |most| most.min(longest));
                let [width, height] = sides.map(|side| (side * most / longest).max(1));
                notices.tell(format_args!(
                    "images get the first one's {}, {width}x{height}; see --image-size",
                    if most < longest { "proportions" } else { "size" }
                ));
                PixelAxes::of(&[3, height, width])?
            }
        };
        self.size.into_iter().for_each(|size| axes.set_size(size));
        let saved = known.images.clone().unwrap_or_default();
        let preparation = Preparation {
            fit: self.fit.unwrap_or(saved.fit),
            mean: self.mean.clone().unwrap_or(saved.mean),
            std: self.std.clone().unwrap_or(saved.std),
        };
        let Preparation { mean, std, .. } = &preparation;
        for (flag, values) in [("--image-mean", mean), ("--image-std", std)] {
            let (count, channels) = (values.len(), axes.channels());
            ensure!(
                count == 1 || count == channels,
                Error::Usage(format!(
                    "{flag} has {count} numbers, but the model takes {}",
                    counted(channels, "channel")
                ))
            );
        }
        ensure!(
            mean.iter().all(|mean| mean.is_finite()) && std.iter().all(|std| std.is_normal() && *std > 0.0),
            Error::Usage("--image-mean must be finite, and --image-std above 0".to_owned())
        );
        if known.images.is_none() && self.mean.is_none() && self.std.is_none() && known.input_shape.is_some()
        {
            notices.tell("pixels run from 0 to 1; a pretrained model may need --image-mean and --image-std");
        }
        Ok(Images { folder, axes, preparation })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Images {
    folder: Folder,
    axes: PixelAxes,
    pub preparation: Preparation,
}

impl Images {
    pub(crate) fn files(&self) -> &[PathBuf] {
        &self.folder.files
    }

    pub(crate) fn keep(&mut self, rows: &[usize]) {
        self.folder.files = rows.iter().map(|&row| self.folder.files[row].clone()).collect();
    }

    pub(crate) fn row_shape(&self) -> &[usize] {
        &self.axes.shape
    }

    /// Decodes the images with these numbers, in parallel.
    pub(crate) fn select(&self, rows: &[usize]) -> Result<Array> {
        let len: usize = self.row_shape().iter().product();
        let mut values = Vec::new();
        let room = values.try_reserve_exact(len.saturating_mul(rows.len()));
        room.with_context(|| format!("not enough memory for {} at once", counted(rows.len(), "image")))?;
        values.resize(len * rows.len(), 0.0);
        let fill = |(row, &number): (&mut [f32], &usize)| {
            self.axes.fill(row, decode(&self.folder.files[number])?, &self.preparation);
            Ok(())
        };
        all_readable(values.par_chunks_mut(len).zip(rows).map(fill).collect())?;
        Ok(Array::new([&[rows.len()], self.row_shape()].concat(), values)?)
    }

    /// A checksum of each image's pixels. Finding them shows that every file can be read.
    pub(crate) fn checksums(&self) -> Result<Vec<u32>> {
        let checksum = |file: &PathBuf| {
            let mut crc = flate2::Crc::new();
            crc.update(decode(file)?.as_bytes());
            Ok(crc.sum())
        };
        all_readable(self.folder.files.par_iter().map(checksum).collect())
    }

    /// Each image's class number, and the names of the classes unless the subfolders only number them.
    pub(crate) fn labels(&self, known: &Schema, notices: &Notices) -> Result<(Array, Option<Vec<String>>)> {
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
            notices
                .tell(format_args!("the subfolders of {root} are read as the model's class numbers, from 0"));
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
        let mut lines = Vec::from_iter(faults.iter().take(MOST_LISTED).map(|fault| format!("{fault:#}")));
        lines.extend((faults.len() > MOST_LISTED).then(|| format!("… {} more", faults.len() - MOST_LISTED)));
        bail!("{} images cannot be read:\n  {}", faults.len(), lines.join("\n  "));
    }
    results.into_iter().collect()
}
