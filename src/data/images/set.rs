//! Image files as a model's inputs. A run keeps them in memory at the model's size, as far as there is room.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use image::DynamicImage;
use rayon::prelude::*;

use super::backdrop::opaque;
use super::decode::{decode, size_of};
use super::folder::Folder;
use super::pixels::{PixelAxes, fitted};
use crate::base::text::{self, counted};
use crate::base::{Array, Error};
use crate::data::earlier;
use crate::data::files::Files;
use crate::data::messages::Notices;
use crate::data::preparation::{ImageOptions, Preparation};
use crate::data::rules::Rules;
use crate::data::schema::Schema;
use crate::data::spelling::{self, Vocabulary};

/// The most unreadable images that an error lists.
const MOST_LISTED: usize = 20;
/// The most images whose sizes are looked at.
const SIZE_SAMPLE: usize = 255;
/// The most bytes of one folder's pixels to keep in memory. Any further images are decoded for each batch.
const KEPT_BYTES: usize = 2 << 30;

/// The median width and height, so that a thumbnail or a panorama decides nothing.
fn typical_size(files: &[PathBuf]) -> Result<[usize; 2]> {
    let sample = Vec::from_iter(files.iter().step_by(files.len().div_ceil(SIZE_SAMPLE)));
    let sizes: Vec<[usize; 2]> = sample.par_iter().filter_map(|file| size_of(file)).collect();
    if sizes.is_empty() {
        let first = decode(&files[0])?;
        return Ok([first.width(), first.height()].map(|side| side as usize));
    }
    Ok([0, 1].map(|axis| {
        let mut sides = Vec::from_iter(sizes.iter().map(|size| size[axis].max(1)));
        *sides.select_nth_unstable(sizes.len() / 2).1
    }))
}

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
                let deciding = if known.rules.are_earlier() { &folder.files[..1] } else { &folder.files[..] };
                let sides = typical_size(deciding)?;
                let longest = sides[0].max(sides[1]);
                let most = known.longest_side.map_or(longest, |most| most.min(longest));
                let [width, height] = sides.map(|side| (side * most / longest).max(1));
                notices.tell(format_args!(
                    "images get their typical {}, {width}x{height}; see --image-size",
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
            let count = values.len();
            let channels = axes.channels();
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
        let kept = folder.files.iter().map(|_| Arc::default()).collect();
        Ok(Images { folder, axes, preparation, rules: known.rules, kept, room: Arc::new(KEPT_BYTES.into()) })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Images {
    folder: Folder,
    axes: PixelAxes,
    pub preparation: Preparation,
    rules: Rules,
    /// For each file, its image at the model's size, and the bytes that more of those may take. Subsets share both.
    kept: Vec<Arc<OnceLock<DynamicImage>>>,
    room: Arc<AtomicUsize>,
}

impl Images {
    pub(crate) fn files(&self) -> &[PathBuf] {
        &self.folder.files
    }

    pub(crate) fn keep(&mut self, rows: &[usize]) {
        self.folder.files = rows.iter().map(|&row| self.folder.files[row].clone()).collect();
        self.kept = rows.iter().map(|&row| self.kept[row].clone()).collect();
    }

    pub(crate) fn row_shape(&self) -> &[usize] {
        &self.axes.shape
    }

    fn resized(&self, image: DynamicImage) -> DynamicImage {
        fitted(opaque(image, self.rules), self.axes.size().map(|side| side as u32), self.preparation.fit)
    }

    /// The images with these numbers. Those that are not kept are decoded, in parallel.
    pub(crate) fn select(&self, rows: &[usize]) -> Result<Array> {
        let len: usize = self.row_shape().iter().product();
        let mut values = Vec::new();
        let room = values.try_reserve_exact(len.saturating_mul(rows.len()));
        room.with_context(|| format!("not enough memory for {} at once", counted(rows.len(), "image")))?;
        values.resize(len * rows.len(), 0.0);
        let fill = |(row, &number): (&mut [f32], &usize)| {
            match self.kept[number].get() {
                Some(image) => self.axes.fill(row, image, &self.preparation),
                None => {
                    self.axes.fill(row, &self.resized(decode(&self.folder.files[number])?), &self.preparation)
                }
            }
            Ok(())
        };
        all_readable(values.par_chunks_mut(len).zip(rows).map(fill).collect())?;
        Ok(Array::new([&[rows.len()], self.row_shape()].concat(), values)?)
    }

    /// A checksum of each image's pixels. Finding them shows that every file can be read, and keeps what fits.
    pub(crate) fn checksums(&self) -> Result<Vec<u32>> {
        let pixels: usize = self.axes.size().iter().product();
        let checksum = |(file, kept): (&PathBuf, &Arc<OnceLock<DynamicImage>>)| {
            let image = decode(file)?;
            let mut crc = flate2::Crc::new();
            crc.update(image.as_bytes());
            // One with transparency becomes three channels of 16 bits.
            let depth = if image.has_alpha() { 6 } else { image.color().bytes_per_pixel() };
            let take_room = |room: usize| room.checked_sub(pixels * usize::from(depth));
            if kept.get().is_none()
                && self.room.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take_room).is_ok()
            {
                kept.get_or_init(|| self.resized(image));
            }
            Ok(crc.sum())
        };
        all_readable(self.folder.files.par_iter().zip(&self.kept).map(checksum).collect())
    }

    /// Each image's class number, and the names of the classes unless the subfolders only number them.
    pub(crate) fn labels(
        &self,
        files: &Files,
        known: &Schema,
        notices: &Notices,
    ) -> Result<(Array, Option<Vec<String>>)> {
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
        let spellings = names.iter().map(String::as_str);
        let mut classes = match &known.classes {
            Some(classes) => classes.clone(),
            None if files.rules.are_earlier() => earlier::classes(spellings),
            None => spelling::distinct(spellings, files.letter_case)
                .with_context(|| format!("the subfolders of {}", self.folder.root.display()))?,
        };
        if known.classes.is_none() && numbers.is_some() {
            classes.sort_by_key(|name| name.parse::<usize>().ok());
        }
        let vocabulary = Vocabulary::new(&classes);
        let number = |name: &String| {
            vocabulary.find(name).with_context(|| {
                let folder = self.folder.root.join(name);
                format!("{} is none of the model's classes, {}", folder.display(), text::names(&classes))
            })
        };
        let labels = array(&names.iter().map(number).collect::<Result<Vec<_>>>()?);
        Ok((labels, Some(classes)))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn images_are_kept_as_far_as_there_is_room_with_the_values_that_decoding_gives() {
        let root = tempfile::tempdir().unwrap();
        let picture = image::RgbImage::from_fn(9, 7, |x, y| [x as u8 * 20, y as u8 * 30, 7].into());
        ["a.png", "b.png"].iter().for_each(|name| picture.save(root.path().join(name)).unwrap());
        let notices = Notices::new(|_| ());
        let folder = Folder::open(root.path(), Rules::default(), &notices).unwrap().unwrap();
        let options = ImageOptions { size: Some([4, 4]), ..ImageOptions::default() };
        let images = options.prepare(folder, &Schema::default(), &notices).unwrap();
        let decoded = images.select(&[0]).unwrap();

        images.room.store(4 * 4 * 3, Ordering::Relaxed);
        images.checksums().unwrap();
        root.close().unwrap();
        assert_eq!(Vec::from_iter([0, 1].iter().filter_map(|&row| images.select(&[row]).ok())), [decoded]);
    }
}
