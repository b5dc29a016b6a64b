//! From a data file's path to its bytes.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::arrays::{archive, idx, npy};
use crate::base::file::read_at_most;
use crate::base::limits::{MAX_FILE_BYTES, MAX_TABLE_BYTES};

pub(super) const GZIP: &[u8] = b"\x1f\x8b";

/// The file that is opened for this path.
pub(crate) fn file_of(path: &Path) -> PathBuf {
    split_name(split_port(path).1).0.to_owned()
}

/// Splits `NAME=FILE` at the sign that starts an existing file's path, unless the whole text is one.
pub(super) fn split_port(path: &Path) -> (Option<&str>, &Path) {
    let exists = |path: &Path| split_name(path).0.exists();
    let text = path.to_str().filter(|_| !exists(path)).unwrap_or_default();
    let mut splits =
        text.match_indices('=').map(|(sign, _)| (Some(&text[..sign]), Path::new(&text[sign + 1..])));
    splits.find(|(_, file)| exists(file)).unwrap_or((None, path))
}

/// Splits `FILE:NAME` at the colon that ends an existing file's path. Either part may hold more colons.
pub(super) fn split_name(path: &Path) -> (&Path, Option<&str>) {
    let text = path.to_str().filter(|_| !path.exists()).unwrap_or_default();
    text.rmatch_indices(':')
        .map(|(colon, _)| (Path::new(&text[..colon]), Some(&text[colon + 1..])))
        .find(|(file, _)| file.is_file())
        .unwrap_or((path, None))
}

pub(super) fn load(path: &Path) -> Result<Vec<u8>> {
    let name = path.display();
    ensure!(!path.is_dir(), "{name}: it is a folder, and only --input and --test-input can be one");
    let is_array = |start: &[u8]| {
        start.starts_with(GZIP)
            || start.starts_with(npy::MAGIC)
            || idx::is_idx(start)
            || archive::is_npz(start)
            || archive::is_safetensors(start)
    };
    Ok(read_at_most(path, |start| if is_array(start) { MAX_FILE_BYTES } else { MAX_TABLE_BYTES as u64 })?)
}
