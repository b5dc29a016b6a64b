//! Single rows with their attributions, for the page to draw: as heat maps over images, or token by token.

use serde_json::{Value, json};

use super::AuditPage;
use crate::engine::audit::report::Example;
use crate::model::Model;
use crate::model::onnx::summary::Summary;

/// What reads a row of two axes as a sequence, and not as a grey image.
const OF_SEQUENCES: [&str; 5] = ["LSTM", "GRU", "RNN", "Attention", "LayerNormalization"];

/// Where a row has its pixels.
struct Pixels {
    size: [usize; 2],
    channels: usize,
    channels_first: bool,
}

fn has_tokens(summary: &Summary, model: &Model) -> bool {
    summary.inputs.iter().any(|input| input.name == model.input_name() && input.element_type != "float")
}

impl Pixels {
    /// `None` if rows of this shape are no images.
    fn of(model: &Model, shape: &[usize]) -> Option<Self> {
        let summary = model.summary();
        let is_sequence = OF_SEQUENCES.iter().any(|name| summary.operations.contains_key(*name));
        let (size, channels, channels_first) = match *shape {
            _ if has_tokens(&summary, model) => return None,
            [height, width] if !is_sequence => ([height, width], 1, true),
            [height @ (5..), width, channels @ ..=4] => ([height, width], channels, false),
            [channels, height, width] => ([height, width], channels, true),
            _ => return None,
        };
        Some(Self { size, channels, channels_first })
    }

    fn count(&self) -> usize {
        self.size[0] * self.size[1]
    }

    fn at(&self, pixel: usize, channel: usize) -> usize {
        if self.channels_first { channel * self.count() + pixel } else { pixel * self.channels + channel }
    }

    /// Up to three channels as bytes.
    fn picture(&self, row: &[f32]) -> Option<Value> {
        let (low, high) =
            row.iter().fold((f32::MAX, f32::MIN), |(low, high), &value| (low.min(value), high.max(value)));
        let byte = |pixel, channel| (255.0 * (row[self.at(pixel, channel)] - low) / (high - low)) as u8;
        let plane = |channel| Vec::from_iter((0..self.count()).map(|pixel| byte(pixel, channel)));
        let planes = || Vec::from_iter((0..self.channels.min(3)).map(plane));
        (row.len() == self.count() * self.channels).then(|| json!({ "size": self.size, "values": planes() }))
    }
}

/// A row of this shape for the page's script, if it is an image.
#[cfg(feature = "fit")]
pub(crate) fn picture(model: &Model, shape: &[usize], row: &[f32]) -> Option<Value> {
    Pixels::of(model, shape)?.picture(row)
}

impl AuditPage<'_> {
    /// None where a row is a plain list of numbers.
    pub(super) fn examples(&self) -> Vec<Value> {
        let shape = self.model.input_shape();
        let has_tokens = has_tokens(&self.model.summary(), self.model);
        let pixels = Pixels::of(self.model, shape);
        let show = |Example { input, integrated }: &Example| match (&pixels, shape) {
            (Some(pixels), _) => {
                let mut picture = pixels.picture(input)?;
                let sum =
                    |pixel| (0..pixels.channels).map(|channel| integrated[pixels.at(pixel, channel)]).sum();
                picture["heats"] = json!(heats((0..pixels.count()).map(sum).collect()));
                Some(picture)
            }
            _ if has_tokens => {
                let tokens = Vec::from_iter(input.iter().map(f32::to_string));
                Some(json!({ "tokens": tokens, "heats": heats(integrated.clone()) }))
            }
            (_, &[_, features]) => {
                let sums = Vec::from_iter(integrated.chunks(features).map(|token| token.iter().sum()));
                Some(
                    json!({ "tokens": Vec::from_iter((0..sums.len()).map(|at| format!("#{at}"))), "heats": heats(sums) }),
                )
            }
            _ => None,
        };
        self.audit.attributions.iter().flat_map(|all| &all.examples).filter_map(show).collect()
    }
}

/// Each as a whole percentage of the largest.
fn heats(values: Vec<f64>) -> Vec<i32> {
    let peak = values.iter().fold(f64::MIN_POSITIVE, |peak, value| value.abs().max(peak));
    values.iter().map(|value| (100.0 * value / peak).round() as i32).collect()
}
