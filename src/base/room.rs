//! Memory whose size follows the user's data. A refusal is an error here, where Rust would abort the process.

use prost::bytes::Bytes;

use crate::base::{Error, Result};

/// The bytes of a cache line, which is also the widest SIMD vector.
const LINE_BYTES: usize = 64;

/// Makes room for `len` elements in all.
pub(crate) fn reserve<T>(values: &mut Vec<T>, len: usize) -> Result<()> {
    values.try_reserve_exact(len.saturating_sub(values.len())).map_err(|_| refused::<T>(len))
}

/// An empty list with room for `len` elements.
pub(crate) fn with_room<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    reserve(&mut values, len)?;
    Ok(values)
}

pub(crate) fn copied<T: Copy>(values: &[T]) -> Result<Vec<T>> {
    let mut copy = with_room(values.len())?;
    copy.extend_from_slice(values);
    Ok(copy)
}

/// A copy that starts on a cache line, so that the CPU path can read weights where they lie.
pub(crate) fn aligned(bytes: &[u8]) -> Result<Bytes> {
    let mut copy: Vec<u8> = with_room(bytes.len() + LINE_BYTES)?;
    let start = copy.as_ptr().addr().wrapping_neg() % LINE_BYTES;
    copy.resize(start, 0);
    copy.extend_from_slice(bytes);
    Ok(Bytes::from(copy).slice(start..))
}

pub(crate) fn refused<T>(len: usize) -> Error {
    Error::HostMemory(len.saturating_mul(size_of::<T>()))
}
