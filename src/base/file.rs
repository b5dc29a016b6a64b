//! Writing files so that a failure loses nothing.

use std::io::Write;
use std::path::Path;
use std::sync::{PoisonError, RwLock};

use crate::base::{Error, Result};

/// Shared by the writes whose temporary files exist.
static WRITING: RwLock<()> = RwLock::new(());

/// Waits for the writes under way, and keeps new ones waiting while the result is held. A process that
/// ends meanwhile leaves no temporary file.
#[cfg_attr(not(feature = "data"), allow(dead_code))]
pub fn hold_writes() -> impl Sized {
    WRITING.write().unwrap_or_else(PoisonError::into_inner)
}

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
        let _writing = WRITING.read().unwrap_or_else(PoisonError::into_inner);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn while_writes_are_held_there_is_no_temporary_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        write_atomically(&path, b"").unwrap();
        std::thread::scope(|scope| {
            let writer =
                scope.spawn(|| (0..20).for_each(|_| write_atomically(&path, &[0; 1 << 16]).unwrap()));
            while !writer.is_finished() {
                let held = hold_writes();
                assert_eq!(folder.path().read_dir().unwrap().count(), 1);
                drop(held);
                std::thread::yield_now();
            }
        });
    }
}
