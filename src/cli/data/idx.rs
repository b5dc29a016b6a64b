//! Reads IDX, the format of MNIST: two zero bytes, a type, a rank, then big-endian lengths and elements.

use anyhow::{Context, Result, bail};

use super::elements::{Kind, Storage};

pub fn is_idx(bytes: &[u8]) -> bool {
    matches!(bytes, [0, 0, 0x08..=0x0e, ..])
}

/// What the header claims, and the bytes after it.
pub fn split(bytes: &[u8]) -> Result<(Storage, &[u8])> {
    const CUT_OFF: &str = "the file is cut off inside its IDX header";
    let (&[_, _, code, rank], rest) = bytes.split_first_chunk().context(CUT_OFF)?;
    let (lengths, data) = rest.split_at_checked(4 * usize::from(rank)).context(CUT_OFF)?;
    let (kind, element_bytes) = match code {
        // Bytes along a single axis are labels.
        0x08 if rank >= 2 => (Kind::Pixel, 1),
        0x08 => (Kind::Unsigned, 1),
        0x09 => (Kind::Signed, 1),
        0x0b => (Kind::Signed, 2),
        0x0c => (Kind::Signed, 4),
        0x0d => (Kind::Float, 4),
        0x0e => (Kind::Float, 8),
        _ => bail!("the IDX header has the unknown type {code:#04x}"),
    };
    let shape = lengths.as_chunks().0.iter().map(|&len| u32::from_be_bytes(len) as usize).collect();
    Ok((Storage { shape, kind, element_bytes, big_endian: true, column_major: false }, data))
}
