//! From a data file's path to its bytes.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::base::Error;
use crate::base::limits::MAX_FILE_BYTES;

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
    let file = File::open(path).map_err(Error::io(path))?;
    let size = file.metadata().map_err(Error::io(path))?.len();
    read_at_most(file, size, MAX_FILE_BYTES).with_context(|| name.to_string())
}

/// Reads to the end. A pipe has no size to trust, so `known_size` may be too low.
pub(super) fn read_at_most(reader: impl Read, known_size: u64, limit: u64) -> Result<Vec<u8>> {
    ensure!(known_size <= limit, "its {known_size} bytes are over the limit of {limit}");
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(known_size.try_into()?).context("not enough memory to read it")?;
    reader.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limit, "it is over the limit of {limit} bytes");
    Ok(bytes)
}
