//! Reads NumPy's `.npy` format.

use anyhow::{Context, Result, bail, ensure};
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};

use super::elements::StoredArray;
use crate::base::limits::MAX_HEADER_BYTES;
use crate::base::safetensors::ElementKind;

pub(crate) const MAGIC: &[u8] = b"\x93NUMPY";

/// What the header claims, and the bytes after it.
pub(crate) fn split(bytes: &[u8]) -> Result<(StoredArray, &[u8])> {
    let (text, data) = header_text(bytes)?;
    let plain = [MAGIC, &[2, 0], &(text.len() as u32).to_le_bytes(), &respelt(text)].concat();
    let header = NpyHeader::from_reader(&plain[..]).context("the .npy header is damaged")?;
    let DType::Plain(element) = header.dtype() else { bail!("the array holds records, not numbers") };
    let kind = match element.type_char() {
        TypeChar::Bool => ElementKind::Bool,
        TypeChar::Int => ElementKind::Signed,
        TypeChar::Uint => ElementKind::Unsigned,
        TypeChar::Float => ElementKind::Float,
        _ => bail!("the array's type is '{element}', which is no real number: save it as float32"),
    };
    let storage = StoredArray {
        shape: header.shape().iter().map(|&len| len.try_into()).collect::<Result<_, _>>()?,
        kind,
        element_bytes: element.size_field().try_into()?,
        big_endian: element.endianness() == Endianness::Big,
        column_major: header.order() == Order::Fortran,
        holds_pixels: false,
    };
    Ok((storage, data))
}

/// `npyz` allocates whatever length a header claims, and its parser takes exponential time over nested
/// brackets. So both are bounded here first.
fn header_text(bytes: &[u8]) -> Result<(&[u8], &[u8])> {
    let (length, rest) = match *bytes.get(MAGIC.len()..).unwrap_or_default() {
        [1, _, a, b, ref rest @ ..] => (usize::from(u16::from_le_bytes([a, b])), rest),
        [_, _, a, b, c, d, ref rest @ ..] => (u32::from_le_bytes([a, b, c, d]) as usize, rest),
        _ => bail!("the file is cut off inside its .npy header"),
    };
    ensure!(
        length <= MAX_HEADER_BYTES,
        "the .npy header claims {length} bytes, over the limit of {MAX_HEADER_BYTES}"
    );
    let (text, data) = rest.split_at_checked(length).context("the file is cut off inside its .npy header")?;
    // A plain array's header has two brackets: the dictionary's and the shape's.
    let brackets = text.iter().filter(|byte| b"{[(".contains(byte)).count();
    ensure!(brackets <= 2, "the array holds records, or its .npy header is damaged: save plain numbers");
    Ok((text, data))
}

/// NumPy reads two spellings that `npyz` does not: `=` for the machine's byte order, and Python 2's `2L`.
fn respelt(text: &[u8]) -> Vec<u8> {
    let native = if cfg!(target_endian = "big") { b'>' } else { b'<' };
    let before = std::iter::once(&b' ').chain(text);
    let respell = |(before, &byte): (&u8, &u8)| match byte {
        b'=' => native,
        b'L' if before.is_ascii_digit() => b' ',
        _ => byte,
    };
    before.zip(text).map(respell).collect()
}
