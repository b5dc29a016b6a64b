//! Decodes one PNG or JPEG file, the right way up.

use std::io::Cursor;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use image::metadata::Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
use image::{DynamicImage, GrayImage, ImageDecoder, ImageFormat, ImageReader, RgbImage};
use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::base::limits::MAX_PIXELS;
use crate::data::bytes::load;

/// Reads a PNG or JPEG file, whatever its name says, and turns it as its EXIF data asks.
pub(crate) fn decode(path: &Path) -> Result<DynamicImage> {
    decode_bytes(&load(path)?).with_context(|| path.display().to_string())
}

/// The width and the height that [`decode`] gives, from the file's header alone.
pub(super) fn size_of(path: &Path) -> Option<[usize; 2]> {
    let bytes = load(path).ok()?;
    let mut decoder = ImageReader::new(Cursor::new(bytes)).with_guessed_format().ok()?.into_decoder().ok()?;
    let (width, height) = decoder.dimensions();
    let is_turned =
        matches!(decoder.orientation().ok()?, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
    Some(if is_turned { [height, width] } else { [width, height] }.map(|side| side as usize))
}

pub(crate) fn decode_bytes(bytes: &[u8]) -> Result<DynamicImage> {
    let format = match image::guess_format(bytes) {
        Ok(format @ (ImageFormat::Png | ImageFormat::Jpeg)) => format,
        Ok(other) => bail!("it is a {other:?} image; convert it to PNG or JPEG"),
        Err(_) => bail!("it is not a PNG or JPEG image"),
    };
    let mut decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    ensure!(
        (1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))),
        "it has {width}×{height} pixels; an image can have from 1 to {MAX_PIXELS}"
    );
    // Deflate packs at most 1,032 bytes into one, and a JPEG spends at least a bit on 8 × 8 pixels.
    let densest = if format == ImageFormat::Png { 1032 * 8 } else { 64 * 8 };
    ensure!(
        u64::from(width) * u64::from(height) <= densest * bytes.len() as u64,
        "it claims {width}×{height} pixels, which its {} bytes cannot hold",
        bytes.len()
    );
    let orientation = decoder.orientation().map_err(damaged)?;
    let mut image = match format {
        ImageFormat::Jpeg => jpeg_pixels(bytes, width, height, decoder.color_type().has_color())?,
        _ => DynamicImage::from_decoder(decoder).map_err(damaged)?,
    };
    image.apply_orientation(orientation);
    Ok(image)
}

/// The decoder's errors repeat their causes, so only the outermost is kept.
fn damaged(error: image::ImageError) -> anyhow::Error {
    anyhow::anyhow!("the image is damaged: {}", error.to_string().trim_end())
}

/// `image` uses the same decoder, but has it fill whatever is missing with grey.
fn jpeg_pixels(bytes: &[u8], width: u32, height: u32, has_colour: bool) -> Result<DynamicImage> {
    let colours = if has_colour { ColorSpace::RGB } else { ColorSpace::Luma };
    let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
    let options = options.set_strict_mode(false).jpeg_set_out_colorspace(colours);
    let mut decoder = JpegDecoder::new_with_options(Cursor::new(bytes), options);
    // Cameras leave stray bytes between the headers, so only the pixels are read strictly.
    let headers = decoder.decode_headers();
    decoder.set_options(options.set_strict_mode(true));
    let pixels = match headers.and_then(|()| decoder.decode()) {
        Err(DecodeErrors::ExhaustedData) => bail!("the image is cut off"),
        Err(cause) => bail!("the image is damaged: {}", cause.to_string().trim_end()),
        Ok(pixels) => pixels,
    };
    let image = match has_colour {
        true => RgbImage::from_raw(width, height, pixels).map(DynamicImage::from),
        false => GrayImage::from_raw(width, height, pixels).map(DynamicImage::from),
    };
    image.context("the image is damaged: its pixels do not fill it")
}
