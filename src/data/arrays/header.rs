//! Recognises the formats whose header states one array's size.

use anyhow::Result;

use super::elements::StoredArray;
use super::{idx, npy};

/// For an `.npy` or IDX file: what its header claims, and the bytes after that.
pub(crate) fn array_header(bytes: &[u8]) -> Result<Option<(StoredArray, &[u8])>> {
    if bytes.starts_with(npy::MAGIC) {
        npy::split(bytes).map(Some)
    } else {
        idx::is_idx(bytes).then(|| idx::split(bytes)).transpose()
    }
}
