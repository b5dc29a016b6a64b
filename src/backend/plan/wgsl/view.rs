//! The kernels that read and write rows in an app's own layout.

use super::template::Values;
use crate::backend::plan::GRID_WIDTH;

pub(crate) const VIEW_THREADS: usize = 64;

/// How an app keeps its rows.
#[derive(Clone, Debug)]
pub(crate) enum AppLayout {
    /// A row for each texel, with `channels` values in each layer. The `sample` type and the `format` are WGSL's.
    Texture { width: usize, channels: usize, sample: &'static str, format: String },
    /// Counted in numbers: where the first row starts, and how far it is to the next.
    Buffer { first: usize, pitch: usize, halves: bool },
}

impl AppLayout {
    /// The values that one invocation moves.
    pub fn channels(&self) -> usize {
        if let Self::Texture { channels, .. } = self { *channels } else { 1 }
    }

    pub fn source(&self, writes: bool) -> String {
        let mut values = Values::default();
        values
            .count("THREADS", VIEW_THREADS)
            .count("GRID_WIDTH", GRID_WIDTH)
            .count("CHANNELS", self.channels());
        values.text("WRITES", writes).text("TEXTURE", matches!(self, Self::Texture { .. }));
        let declaration = match *self {
            Self::Texture { width, sample, ref format, .. } => {
                values.count("PITCH", width).text("SAMPLE", sample);
                values.text("ROUNDED", if sample == "f32" { "" } else { "round" });
                match writes {
                    true => format!("var app: texture_storage_2d_array<{format}, write>"),
                    false => format!("var app: texture_2d_array<{sample}>"),
                }
            }
            Self::Buffer { first, pitch, halves } => {
                values.count("FIRST", first).count("PITCH", pitch).text("HALVES", halves);
                let element = match (halves, writes) {
                    (false, _) => "f32",
                    (true, false) => "u32",
                    (true, true) => "atomic<u32>",
                };
                format!("var<storage, {}> app: array<{element}>", if writes { "read_write" } else { "read" })
            }
        };
        values.text("DECLARATION", declaration).expand(include_str!("../../../../shaders/view.wgsl"))
    }
}
