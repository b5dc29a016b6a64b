//! The ways in which weights are stored. The block formats are those of GGUF, as ggml defines them.

mod decode;
mod encode;

use std::fmt;
use std::str::FromStr;

use crate::base::{Error, Result};

/// How the values of an [`Array`](crate::Array) are stored.
///
/// The `Q` formats are GGUF's. They hold whole numbers of so many bits, in blocks that share a scale.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
#[serde(into = "String", try_from = "String")]
#[non_exhaustive]
#[allow(non_camel_case_types, missing_docs)]
pub enum Encoding {
    #[default]
    F32,
    F16,
    Bf16,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q4_K,
    Q5_K,
    Q6_K,
}

/// A block format. Each value is scale · (code − `zero`), plus any offset.
#[derive(Clone, Copy)]
pub(crate) struct Blocks {
    /// The values of a block, and its bytes.
    pub len: usize,
    pub bytes: usize,
    /// A code's low bits, and any above the first four.
    pub low: Bits,
    pub high: Option<Bits>,
    pub zero: u8,
    /// The byte at which the block's scale lies, in f16.
    pub scale_at: usize,
    pub scaling: BlockScale,
}

/// Where some bits of each code lie. The first `span` codes have the lowest bits of as many bytes, the next ones the
/// bits above those, and so on until the bytes are full.
#[derive(Clone, Copy)]
pub(crate) struct Bits {
    pub at: usize,
    pub width: usize,
    pub span: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BlockScale {
    Plain,
    /// An offset in f16 follows the scale.
    Offset,
    /// A negated offset follows the scale, and then six bits of a factor on each of the two, for every 32 values.
    SixBits,
    /// The 16 bytes before the scale are signed factors on it, each for 16 values.
    Bytes,
}

impl Bits {
    /// The byte of a code's bits, and their place in it.
    #[inline(always)]
    pub const fn of(self, code: usize) -> (usize, usize) {
        let codes = self.span * 8 / self.width;
        (self.at + code / codes * self.span + code % self.span, code % codes / self.span * self.width)
    }
}

impl Encoding {
    pub(crate) const ALL: [Self; 11] = {
        use Encoding::*;
        [F32, F16, Bf16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K]
    };

    /// `None` for floats.
    #[inline(always)]
    pub(crate) const fn blocks(self) -> Option<Blocks> {
        use BlockScale::{Bytes, Offset, Plain, SixBits};
        const fn bits(at: usize, width: usize, span: usize) -> Bits {
            Bits { at, width, span }
        }
        let (len, bytes, low, high, zero, scale_at, scaling) = match self {
            Self::F32 | Self::F16 | Self::Bf16 => return None,
            Self::Q8_0 => (32, 34, bits(2, 8, 32), None, 128, 0, Plain),
            Self::Q4_0 => (32, 18, bits(2, 4, 16), None, 8, 0, Plain),
            Self::Q4_1 => (32, 20, bits(4, 4, 16), None, 0, 0, Offset),
            Self::Q5_0 => (32, 22, bits(6, 4, 16), Some(bits(2, 1, 1)), 16, 0, Plain),
            Self::Q5_1 => (32, 24, bits(8, 4, 16), Some(bits(4, 1, 1)), 0, 0, Offset),
            Self::Q4_K => (256, 144, bits(16, 4, 32), None, 0, 0, SixBits),
            Self::Q5_K => (256, 176, bits(48, 4, 32), Some(bits(16, 1, 32)), 0, 0, SixBits),
            Self::Q6_K => (256, 210, bits(0, 4, 64), Some(bits(128, 2, 32)), 32, 208, Bytes),
        };
        Some(Blocks { len, bytes, low, high, zero, scale_at, scaling })
    }

    /// The values that are stored together.
    pub(crate) fn block_len(self) -> usize {
        self.blocks().map_or(1, |blocks| blocks.len)
    }

    /// The bytes that hold so many values.
    pub(crate) fn bytes(self, count: usize) -> usize {
        match self.blocks() {
            Some(blocks) => count.div_ceil(blocks.len).saturating_mul(blocks.bytes),
            None => count.saturating_mul(if self == Self::F32 { 4 } else { 2 }),
        }
    }

    /// The same in words of 32 bits.
    pub(crate) fn words(self, count: usize) -> usize {
        if self == Self::F32 { count } else { self.bytes(count).div_ceil(4) }
    }

    /// A multiple of this many values is whole quads and whole words.
    pub(crate) fn grain(self) -> usize {
        (2 * self.block_len()).max(4)
    }
}

impl Blocks {
    /// What turns a code that is stored with a sign into one without.
    #[inline(always)]
    pub const fn flip(&self) -> u8 {
        if self.low.width == 8 { 0x80 } else { 0 }
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Encoding {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = Self::ALL.into_iter().find(|encoding| encoding.to_string().eq_ignore_ascii_case(text));
        known.ok_or_else(|| Error::Usage(format!("unknown encoding \"{text}\"")))
    }
}

impl From<Encoding> for String {
    fn from(encoding: Encoding) -> Self {
        encoding.to_string()
    }
}

impl TryFrom<String> for Encoding {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}
