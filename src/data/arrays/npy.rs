//! Reads NumPy's `.npy` format.

use anyhow::{Context, Result, bail, ensure};
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};

use super::elements::StoredArray;
use crate::base::limits::MAX_HEADER_BYTES;
use crate::base::safetensors::ElementKind;

pub(crate) const MAGIC: &[u8] = b"\x93NUMPY";

/// What the header claims, and the bytes after it.
pub(crate) fn split(bytes: &[u8]) -> Result<(StoredArray, &[u8])> {
    require_plain_header(bytes)?;
    let mut data = bytes;
    let header = NpyHeader::from_reader(&mut data)
        .context("the .npy header is damaged, or in a form that today's NumPy does not write")?;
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
fn require_plain_header(bytes: &[u8]) -> Result<()> {
    let (length, rest) = match *bytes.get(MAGIC.len()..).unwrap_or_default() {
        [1, _, a, b, ref rest @ ..] => (usize::from(u16::from_le_bytes([a, b])), rest),
        [_, _, a, b, c, d, ref rest @ ..] => (u32::from_le_bytes([a, b, c, d]) as usize, rest),
        _ => bail!("the file is cut off inside its .npy header"),
    };
    ensure!(
        length <= MAX_HEADER_BYTES,
        "the .npy header claims {length} bytes, over the limit of {MAX_HEADER_BYTES}"
    );
    let text = rest.get(..length).context("the file is cut off inside its .npy header")?;
    // A plain array's header has two brackets: the dictionary's and the shape's.
    let brackets = text.iter().filter(|byte| b"{[(".contains(byte)).count();
    ensure!(brackets <= 2, "the array holds records, or its .npy header is damaged: save plain numbers");
    Ok(())
}
