//! Memory whose size follows the user's data. A refusal is an error here, where Rust would abort the process.

use crate::base::{Error, Result};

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

pub(crate) fn refused<T>(len: usize) -> Error {
    Error::HostMemory(len.saturating_mul(size_of::<T>()))
}
