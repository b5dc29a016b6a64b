//! Quantises weights by the rules that llama.cpp has for Q8_0 and Q4_0.

use half::{bf16, f16};

use super::Encoding;

impl Encoding {
    /// The block formats that [`encode`](Self::encode) writes.
    pub(crate) const WRITTEN: [Self; 2] = [Self::Q8_0, Self::Q4_0];

    /// Fills `out` with the blocks, or the floats of 16 bits, that hold `values`.
    pub(crate) fn encode(self, values: &[f32], out: &mut [u8]) {
        if matches!(self, Self::F16 | Self::Bf16) {
            let bits = |value| {
                if self == Self::F16 {
                    f16::from_f32(value).to_bits()
                } else {
                    bf16::from_f32(value).to_bits()
                }
            };
            return out
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(values)
                .for_each(|(out, &value)| *out = bits(value).to_le_bytes());
        }
        let layout =
            self.blocks().filter(|_| Self::WRITTEN.contains(&self)).expect("the options were checked");
        for (values, block) in values.chunks_exact(layout.len).zip(out.chunks_exact_mut(layout.bytes)) {
            let extreme =
                values.iter().fold(0.0, |most: f32, &next| if next.abs() > most.abs() { next } else { most });
            // Four bits have more codes below zero than above, so the extreme value is put there.
            let scale = if self == Self::Q8_0 { extreme.abs() / 127.0 } else { extreme / -8.0 };
            let inverse = if scale == 0.0 { 0.0 } else { scale.recip() };
            block.fill(0);
            block[layout.scale_at..][..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
            for (number, value) in values.iter().enumerate() {
                let code = match self {
                    Self::Q8_0 => (value * inverse).round() as i8 as u8,
                    _ => ((value * inverse + 8.5) as u8).min(15),
                };
                let (at, shift) = layout.low.of(number);
                block[at] |= code << shift;
            }
        }
    }
}
