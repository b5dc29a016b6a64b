//! Single rows with their attributions, for the page to draw: as heat maps over images, or token by token.

use serde_json::{Value, json};

use super::AuditPage;
use crate::engine::audit::report::Example;

/// What reads a row of two axes as a sequence, and not as a grey image.
const OF_SEQUENCES: [&str; 5] = ["LSTM", "GRU", "RNN", "Attention", "LayerNormalization"];

impl AuditPage<'_> {
    /// None where a row is a plain list of numbers.
    pub(super) fn examples(&self) -> Vec<Value> {
        let summary = self.model.summary();
        let shape = self.model.input_shape();
        let has_tokens = summary
            .inputs
            .iter()
            .any(|input| input.name == self.model.input_name() && input.element_type != "float");
        let is_sequence = OF_SEQUENCES.iter().any(|name| summary.operations.contains_key(*name));
        let show = |example: &Example| match *shape {
            _ if has_tokens => {
                let tokens = Vec::from_iter(example.input.iter().map(f32::to_string));
                Some(json!({ "tokens": tokens, "heats": heats(example.integrated.clone()) }))
            }
            [_, features] if is_sequence => {
                let sums =
                    Vec::from_iter(example.integrated.chunks(features).map(|token| token.iter().sum()));
                Some(
                    json!({ "tokens": Vec::from_iter((0..sums.len()).map(|at| format!("#{at}"))), "heats": heats(sums) }),
                )
            }
            [height, width] => image(example, [height, width], 1, true),
            [height @ (5..), width, channels @ ..=4] => image(example, [height, width], channels, false),
            [channels, height, width] => image(example, [height, width], channels, true),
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

/// Up to three channels as bytes, and each pixel's attribution over all its channels.
fn image(example: &Example, size: [usize; 2], channels: usize, channels_first: bool) -> Option<Value> {
    let Example { input, integrated } = example;
    let pixels = size[0] * size[1];
    let at = |pixel: usize, channel: usize| {
        if channels_first { channel * pixels + pixel } else { pixel * channels + channel }
    };
    let (low, high) =
        input.iter().fold((f32::MAX, f32::MIN), |(low, high), &value| (low.min(value), high.max(value)));
    let plane = |channel| {
        Vec::from_iter(
            (0..pixels).map(|pixel| (255.0 * (input[at(pixel, channel)] - low) / (high - low)) as u8),
        )
    };
    (input.len() == pixels * channels).then(|| {
        let sums = (0..pixels).map(|pixel| (0..channels).map(|channel| integrated[at(pixel, channel)]).sum());
        json!({ "size": size, "values": Vec::from_iter((0..channels.min(3)).map(plane)), "heats": heats(sums.collect()) })
    })
}
