//! Fills in the template through which a kernel reads a tensor in another encoding than `f32`.

use super::template::Values;
use crate::base::Encoding;
use crate::base::encoding::{Bits, BlockScale};

/// The accessors of tensor `t`, which starts at word `base` of `array` or, with none, of the mirror.
pub(super) fn accessors(encoding: Encoding, t: usize, array: Option<&str>, base: &str) -> String {
    let mut values = Values::default();
    values
        .text("T", t)
        .text("ENCODING", encoding)
        .text("BASE", base)
        .text("MIRRORED", array.is_none())
        .text("ARRAY", array.unwrap_or_default())
        .text("FLOATS", encoding.blocks().is_none())
        .text("BRAIN_FLOATS", encoding == Encoding::Bf16);
    if let Some(layout) = encoding.blocks() {
        values
            .count("LEN", layout.len)
            .count("BYTES", layout.bytes)
            .text("SKEWED", !layout.bytes.is_multiple_of(4))
            .text("ZERO", format!("{}.0", layout.zero))
            .count("FLIP", in_each_byte(layout.flip().into()))
            .count("SCALE_AT", layout.scale_at)
            .text("OFFSET", layout.scaling == BlockScale::Offset)
            .text("SIX_BITS", layout.scaling == BlockScale::SixBits)
            .text("BYTE_FACTORS", layout.scaling == BlockScale::Bytes)
            .text("HAS_HIGH", layout.high.is_some());
        describe(&mut values, layout.low, ["LOW_AT", "LOW_BYTE", "LOW_SHIFT", "LOW_MASK"]);
        if let Some(high) = layout.high {
            describe(&mut values, high, ["HIGH_AT", "HIGH_BYTE", "HIGH_SHIFT", "HIGH_MASK"]);
            values.text("HIGH_IN_ORDER", high.span == 1);
        }
    }
    values.expand(include_str!("../../../../shaders/decode.wgsl"))
}

/// [`Bits::of`] for a quad. Bits that follow each other all lie in one word.
fn describe(values: &mut Values, Bits { at, width, span }: Bits, names: [&'static str; 4]) {
    let codes = span * 8 / width;
    let (byte, shift) = match span {
        1 => (format!("{at}u"), "code".to_owned()),
        _ => (
            format!("{at}u + code / {codes}u * {span}u + (code & {}u)", span - 1),
            format!("(code & {}u) / {span}u * {width}u", codes - 1),
        ),
    };
    values.count(names[0], at).text(names[1], byte).text(names[2], shift);
    values.count(names[3], in_each_byte((1 << width) - 1));
}

fn in_each_byte(bits: usize) -> usize {
    bits * 0x0101_0101
}
