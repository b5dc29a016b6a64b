//! Keeps two runs from writing the same output. The system frees the lock of a run that is killed.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};

/// Where Ctrl-C can reach it.
static HELD: Mutex<Option<(File, PathBuf)>> = Mutex::new(None);

/// The process's lock, on the empty file `OUTPUT.lock`.
#[must_use]
pub struct Lock(());

impl Lock {
    pub fn take(output: &Path) -> Result<Self> {
        let path = output.with_added_extension("lock");
        let mut held = HELD.lock().unwrap_or_else(PoisonError::into_inner);
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        // Any other error is that of a file system without locks, which is no reason to refuse the work.
        let is_locked = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        ensure!(
            !is_locked && file.metadata()?.len() == 0,
            "another run is writing {}, as {} shows; wait for it, or choose another --out",
            output.display(),
            path.display()
        );
        *held = Some((file, path));
        Ok(Self(()))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        release();
    }
}

/// Removes the lock's file, if there is one.
pub fn release() {
    let mut held = HELD.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((file, path)) = held.take()
        && path.metadata().is_ok_and(|metadata| metadata.len() == 0)
        && fs::remove_file(path).is_ok()
    {
        // A run that opened the file just before must not take this nameless one for its lock.
        let _ = file.set_len(1);
    }
}
