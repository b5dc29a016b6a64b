//! Puts an image with transparent parts on a ground against which it can be seen.

use image::{DynamicImage, ImageBuffer, Rgb, Rgba};

use super::pixels::LUMA;
use crate::data::rules::Rules;

type DeepImage = ImageBuffer<Rgba<u16>, Vec<u16>>;

const FULL: u16 = u16::MAX;
/// White, black and grey, in the order of preference.
const GROUNDS: [u16; 3] = [FULL, 0, FULL / 2];
/// A pixel whose brightness is this near to the ground's is lost in it.
const FAINT: f32 = 0.2;
/// The share of the outline that a ground may hide.
const HIDDEN_SHARE: f64 = 0.1;

/// The first ground that hides little of the outline, or else the one that hides least.
fn ground_for(image: &DeepImage) -> u16 {
    let shows_ground = |x: u32, y: u32| image.get_pixel_checked(x, y).is_some_and(|pixel| pixel[3] < FULL);
    let mut outline = 0.0;
    let mut hidden = [0.0; GROUNDS.len()];
    for (x, y, pixel) in image.enumerate_pixels().filter(|(_, _, pixel)| pixel[3] > 0) {
        let around = [(x, y), (x + 1, y), (x.wrapping_sub(1), y), (x, y + 1), (x, y.wrapping_sub(1))];
        if around.into_iter().any(|(x, y)| shows_ground(x, y)) {
            let brightness: f32 =
                LUMA.iter().zip(pixel.0).map(|(share, value)| share * f32::from(value)).sum();
            outline += f64::from(pixel[3]);
            for (sum, ground) in hidden.iter_mut().zip(GROUNDS) {
                if (brightness - f32::from(ground)).abs() < FAINT * f32::from(FULL) {
                    *sum += f64::from(pixel[3]);
                }
            }
        }
    }
    let losses = GROUNDS.into_iter().zip(hidden.map(|sum| sum.max(HIDDEN_SHARE * outline)));
    losses.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(FULL, |(ground, _)| ground)
}

/// The image with no transparency. A transparent pixel's own colour is arbitrary.
pub(super) fn opaque(image: DynamicImage, rules: Rules) -> DynamicImage {
    if !image.has_alpha() {
        return image;
    }
    let image = image.into_rgba16();
    let ground = u32::from(if rules.are_earlier() { FULL } else { ground_for(&image) });
    let full = u32::from(FULL);
    let blended = ImageBuffer::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
        Rgb([red, green, blue]
            .map(|value| ((value * alpha + ground * (full - alpha) + full / 2) / full) as u16))
    });
    DynamicImage::ImageRgb16(blended)
}
