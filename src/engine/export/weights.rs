//! What the buffer of an exported function holds.

use std::ops::Range;

use half::f16;

use super::textures::Sampled;
use super::{GridStorage, WgslOptions, layout};
use crate::backend::plan::{WeightBuffer, WeightForm};
use crate::base::{Error, Result};
use crate::graph::{Graph, NodeId, Op};
use crate::program::Location;
use crate::system::weights::Weights;

/// The largest storage binding that wgpu's default limits allow.
const MOST_BYTES: usize = 1 << 27;

#[derive(Clone, Debug)]
pub(super) struct BufferContents {
    pub buffer: WeightBuffer,
    parts: Vec<StoredWeight>,
    bytes: usize,
}

#[derive(Clone, Debug)]
struct StoredWeight {
    node: NodeId,
    /// Its place in [`Wgsl::weights`](crate::Wgsl::weights), and its first element in the buffer.
    values: Range<usize>,
    first: usize,
    form: WeightForm,
}

impl BufferContents {
    pub fn new(graph: &Graph, options: WgslOptions, sampled: &[Sampled]) -> Result<Self> {
        let mut quantised = graph.quantised_tables();
        quantised.retain(|_, _| options.grids != GridStorage::Floats);
        let buffer = WeightBuffer { has_halves: options.half, has_codes: !quantised.is_empty() };
        let is_in_textures = |node: NodeId| {
            sampled.iter().any(|grid| grid.table == node)
                && graph.nodes.iter().all(|user| !user.operands.contains(&node))
        };
        let mut parts = Vec::new();
        let mut end = 0;
        for (node, start) in layout(graph).0.into_iter().filter(|&(node, _)| !is_in_textures(node)) {
            let len: usize = graph.nodes[node].shape.iter().product();
            let form = quantised.get(&node).map_or(WeightForm::Floats, |&bits| WeightForm::Codes(bits));
            parts.push(StoredWeight { node, values: start..start + len, first: end, form });
            end += buffer.elements(form, len);
        }
        let bytes = 4 * buffer.words_an_element() * end.max(1);
        if bytes > MOST_BYTES {
            return Err(Error::Limit(format!(
                "the weights take {bytes} bytes, and an exported function can read 128 MiB; quantise its grids, or store it in f16"
            )));
        }
        Ok(Self { buffer, parts, bytes })
    }

    /// Each weight's place in a program, and in the buffer.
    pub fn places(&self, stored: &Weights) -> Vec<(Location, WeightForm, usize)> {
        self.parts
            .iter()
            .filter_map(|part| Some((stored.locations[part.node]?, part.form, part.first)))
            .collect()
    }

    /// The parameters as [`layout`] places them, with the values that the buffer will give.
    pub fn values(&self, graph: &Graph) -> Result<Vec<f32>> {
        let mut all = vec![0.0; layout(graph).1];
        for part in &self.parts {
            let Op::Parameter(number) = graph.nodes[part.node].op else {
                unreachable!("a weight is a parameter")
            };
            let parameter = &graph.parameters[number];
            let rounded = |value: f32| match part.form {
                WeightForm::Codes(bits) => bits.value(bits.code(value)),
                WeightForm::Floats if self.buffer.has_halves => f16::from_f32(value).into(),
                WeightForm::Floats => value,
            };
            let values = &mut all[part.values.clone()];
            values
                .iter_mut()
                .zip(parameter.values.values())
                .for_each(|(stored, &value)| *stored = rounded(value));
            if self.buffer.has_halves && values.iter().any(|value| value.is_infinite()) {
                return Err(Error::Limit(format!(
                    "\"{}\" has values beyond 65,504, the largest in f16",
                    parameter.name
                )));
            }
        }
        Ok(all)
    }

    /// The buffer's bytes, from those values.
    pub fn encode(&self, values: &[f32]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.bytes);
        for part in &self.parts {
            bytes.resize(4 * self.buffer.words_an_element() * part.first, 0);
            let values = values.get(part.values.clone()).unwrap_or_default();
            match part.form {
                WeightForm::Codes(bits) => {
                    bytes.extend(values.chunks(8 / bits.count() as usize).map(|some| {
                        some.iter()
                            .rev()
                            .fold(0_u16, |byte, &value| byte << bits.count() | u16::from(bits.code(value)))
                            as u8
                    }))
                }
                WeightForm::Floats if self.buffer.has_halves => {
                    bytes.extend(values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()));
                }
                WeightForm::Floats => bytes.extend(values.iter().flat_map(|value| value.to_le_bytes())),
            }
        }
        bytes.resize(self.bytes, 0);
        bytes
    }
}
