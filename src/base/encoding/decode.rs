//! Turns stored weights into `f32` on the host. `shaders/decode.wgsl` does the same on a GPU.
//!
//! Every product here is exact, so the bits don't depend on how it is computed.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{Bits, BlockScale, Blocks, Encoding};

/// So many values share their scale and the places of their bits, in every format.
const RUN: usize = 16;
/// The values of the longest block.
const LONGEST: usize = 256;

impl Encoding {
    /// Fills `out` with the values from number `first` on.
    pub(crate) fn decode(self, bytes: &[u8], first: usize, out: &mut [f32]) {
        pulp::Arch::new().dispatch(Decoding { encoding: self, bytes, first, out });
    }
}

struct Decoding<'a> {
    encoding: Encoding,
    bytes: &'a [u8],
    first: usize,
    out: &'a mut [f32],
}

impl pulp::WithSimd for Decoding<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, _: S) {
        // Each format gets code of its own, in which its layout is a constant.
        macro_rules! by_format {
            ($($name:ident),*) => {
                match self.encoding {
                    Encoding::F32 => self.floats(f32::from_le_bytes),
                    Encoding::Bf16 => self.floats(|bits| f32::from_bits(u32::from(u16::from_le_bytes(bits)) << 16)),
                    Encoding::F16 => self.halves(),
                    $(Encoding::$name => self.blocks(const { Encoding::$name.blocks().unwrap() }),)*
                }
            };
        }
        by_format!(Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K);
    }
}

impl Decoding<'_> {
    #[inline(always)]
    fn floats<const BYTES: usize>(self, value: impl Fn([u8; BYTES]) -> f32) {
        let stored = &self.bytes.as_chunks::<BYTES>().0[self.first..][..self.out.len()];
        self.out.iter_mut().zip(stored).for_each(|(out, &bits)| *out = value(bits));
    }

    /// The bytes may not be aligned, so they go through a buffer that is.
    #[inline(always)]
    fn halves(self) {
        let mut buffer = [f16::ZERO; LONGEST];
        let stored = self.bytes.as_chunks::<2>().0[self.first..].chunks(LONGEST);
        for (out, stored) in self.out.chunks_mut(LONGEST).zip(stored) {
            let halves = &mut buffer[..out.len()];
            halves.iter_mut().zip(stored).for_each(|(half, &bits)| *half = f16::from_le_bytes(bits));
            halves.convert_to_f32_slice(out);
        }
    }

    #[inline(always)]
    fn blocks(self, layout: Blocks) {
        let mut rest = self.out;
        let mut skipped = self.first % layout.len;
        for block in self.bytes[self.first / layout.len * layout.bytes..].chunks_exact(layout.bytes) {
            if rest.is_empty() {
                break;
            }
            let part;
            (part, rest) = rest.split_at_mut(rest.len().min(layout.len - skipped));
            if part.len() == layout.len {
                layout.decode(block, part);
            } else {
                let mut whole = [0.0; LONGEST];
                layout.decode(block, &mut whole);
                part.copy_from_slice(&whole[skipped..][..part.len()]);
            }
            skipped = 0;
        }
    }
}

impl Blocks {
    #[inline(always)]
    fn decode(self, block: &[u8], out: &mut [f32]) {
        let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32_const();
        let whole_scale = half(self.scale_at);
        let whole_offset = match self.scaling {
            BlockScale::Offset | BlockScale::SixBits => half(self.scale_at + 2),
            BlockScale::Plain | BlockScale::Bytes => 0.0,
        };
        for (number, out) in out[..self.len].as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
            // Adding −0 changes nothing, not even the sign of a zero.
            let (scale, offset) = match self.scaling {
                BlockScale::Plain => (whole_scale, -0.0),
                BlockScale::Offset => (whole_scale, whole_offset),
                BlockScale::SixBits => {
                    let [on_scale, on_offset] = six_bits(&block[self.scale_at + 4..], number / 2);
                    (whole_scale * f32::from(on_scale), -(whole_offset * f32::from(on_offset)))
                }
                BlockScale::Bytes => {
                    (whole_scale * f32::from(block[self.scale_at - 16 + number] as i8), -0.0)
                }
            };
            let low = self.low.run(block, number * RUN);
            // A closure here might not be inlined, and would then lack the layout and the SIMD instructions.
            let high = if let Some(high) = self.high { high.run(block, number * RUN) } else { [0; RUN] };
            for lane in 0..RUN {
                let code = (low[lane] | high[lane] << 4) ^ u32::from(self.flip());
                out[lane] = scale * (code as i32 - i32::from(self.zero)) as f32 + offset;
            }
        }
    }
}

impl Bits {
    /// Those of the codes from `first` on.
    #[inline(always)]
    fn run(self, block: &[u8], first: usize) -> [u32; RUN] {
        let (at, shift) = self.of(first);
        let mask = (1 << self.width) - 1;
        let mut bits = [0; RUN];
        if self.span == 1 {
            let all = u32::from(u16::from_le_bytes([block[at], block[at + 1]]));
            for (lane, bits) in bits.iter_mut().enumerate() {
                *bits = all >> lane & mask;
            }
        } else {
            let bytes = &block[at..][..RUN];
            for lane in 0..RUN {
                bits[lane] = u32::from(bytes[lane]) >> shift & mask;
            }
        }
        bits
    }
}

/// The factors on the scale and on the offset, for one of eight groups. The first four groups have the low six bits
/// of a byte each. The others have a half of one of the last four bytes, under the two bits that those leave over.
#[inline(always)]
fn six_bits(packed: &[u8], group: usize) -> [u8; 2] {
    let place = group % 4;
    [0, 1].map(|kind| match packed[4 * kind + place] {
        byte if group < 4 => byte & 63,
        byte => packed[8 + place] >> (4 * kind) & 15 | byte >> 6 << 4,
    })
}
