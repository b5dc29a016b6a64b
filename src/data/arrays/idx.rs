//! Reads IDX, the format of MNIST: two zero bytes, a type, a rank, then big-endian lengths and elements.

use anyhow::{Context, Result, bail};

use super::elements::StoredArray;
use crate::base::safetensors::ElementKind;

pub(crate) fn is_idx(bytes: &[u8]) -> bool {
    matches!(bytes, [0, 0, 0x08..=0x0e, ..])
}

/// What the header claims, and the bytes after it.
pub(crate) fn split(bytes: &[u8]) -> Result<(StoredArray, &[u8])> {
    const CUT_OFF: &str = "the file is cut off inside its IDX header";
    let (&[_, _, code, rank], rest) = bytes.split_first_chunk().context(CUT_OFF)?;
    let (lengths, data) = rest.split_at_checked(4 * usize::from(rank)).context(CUT_OFF)?;
    let (kind, element_bytes) = match code {
        0x08 => (ElementKind::Unsigned, 1),
        0x09 => (ElementKind::Signed, 1),
        0x0b => (ElementKind::Signed, 2),
        0x0c => (ElementKind::Signed, 4),
        0x0d => (ElementKind::Float, 4),
        0x0e => (ElementKind::Float, 8),
        _ => bail!("the IDX header has the unknown type {code:#04x}"),
    };
    let shape = lengths.as_chunks().0.iter().map(|&len| u32::from_be_bytes(len) as usize).collect();
    // Bytes along a single axis are labels.
    let holds_pixels = code == 0x08 && rank >= 2;
    Ok((StoredArray { big_endian: true, holds_pixels, ..StoredArray::new(shape, kind, element_bytes) }, data))
}
