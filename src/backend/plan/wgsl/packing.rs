//! The buffer of an exported function's weights, each of which has so many bits a value.

use super::body::Needs;
use crate::base::bits::BitDepth;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum WeightForm {
    /// In `f32`, or in f16 if the buffer has halves.
    Floats,
    /// The numbers of a grid's steps, from a word's lowest bits up.
    Codes(BitDepth),
}

/// An element of the buffer has four floats, and each weight starts at one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WeightBuffer {
    pub has_halves: bool,
    /// A driver may change bits that it loads as floats, so with codes the elements are whole numbers.
    pub has_codes: bool,
}

impl WeightBuffer {
    pub fn words_an_element(self) -> usize {
        if self.has_halves { 2 } else { 4 }
    }

    /// The elements for so many values.
    pub fn elements(self, form: WeightForm, len: usize) -> usize {
        match form {
            WeightForm::Floats => len.div_ceil(4),
            WeightForm::Codes(bits) => len.div_ceil(32 / bits.count() as usize * self.words_an_element()),
        }
    }

    pub(super) fn declarations(self, (group, binding): (u32, u32)) -> [String; 2] {
        let (element, quad) = match (self.has_halves, self.has_codes) {
            (true, _) => ("vec2u", "vec4f(unpack2x16float(bits.x), unpack2x16float(bits.y))"),
            (false, true) => ("vec4u", "bitcast<vec4f>(bits)"),
            (false, false) => ("vec4f", "bits"),
        };
        [
            format!("@group({group}) @binding({binding}) var<storage, read> weights: array<{element}>;"),
            format!("fn weight_quad(i: u32) -> vec4f {{ let bits = weights[i]; return {quad}; }}"),
        ]
    }

    /// Those that are needed for tensor `t`, which starts at element `first`.
    pub(super) fn accessors(self, t: usize, form: WeightForm, first: usize, needs: &Needs) -> Vec<String> {
        let (one, four) = match form {
            WeightForm::Floats => {
                let quad = format!("weight_quad({first}u + (i >> 2u))");
                (format!("{quad}[i & 3u]"), quad)
            }
            WeightForm::Codes(bits) => {
                let (count, words) = (bits.count(), self.words_an_element() as u32);
                let each = 32 / count;
                let word = format!(
                    "weights[{first}u + (i >> {}u)][(i >> {}u) & {}u]",
                    (each * words).ilog2(),
                    each.ilog2(),
                    words - 1
                );
                let shift = format!("(i & {}u) * {count}u", each - 1);
                let (mask, step, least) = ((1 << count) - 1, bits.steps().recip(), bits.value(0));
                let lanes = format!("vec4u({shift}) + vec4u(0u, 1u, 2u, 3u) * {count}u");
                (
                    format!("f32(({word} >> ({shift})) & {mask}u) * {step:?} + {least:?}"),
                    format!("vec4f((vec4u({word}) >> ({lanes})) & vec4u({mask}u)) * {step:?} + {least:?}"),
                )
            }
        };
        let one =
            needs.scalars.contains(&t).then(|| format!("fn get_{t}(i: u32) -> f32 {{ return {one}; }}"));
        let four =
            needs.vectors.contains(&t).then(|| format!("fn get4_{t}(i: u32) -> vec4f {{ return {four}; }}"));
        one.into_iter().chain(four).collect()
    }
}
