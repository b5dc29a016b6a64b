//! Writing files so that a failure loses nothing.

use std::io::Write;
use std::path::Path;

use crate::{Error, Result};

/// Replaces the file at `path` in one step: it holds either what it held before or all of `bytes`.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        // Write through a symbolic link, and into a device or pipe, instead of replacing it.
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let existing = path.metadata().ok();
        if existing.as_ref().is_some_and(|metadata| !metadata.is_file()) {
            return std::fs::write(path, bytes);
        }
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut file = tempfile::Builder::new()
            .prefix(".nilgrad-")
            .make_in(folder, |name| std::fs::File::create_new(name))?;
        if let Some(metadata) = existing {
            file.as_file().set_permissions(metadata.permissions())?;
        }
        file.as_file_mut().write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(path).map(drop).map_err(|error| error.error)
    };
    write().map_err(Error::io(path))
}
