//! Output paths, as the commands check and prepare them before the work starts.

use std::path::Path;

use anyhow::{Context, Result};

/// Whether two output paths lead to the same file, which need not exist yet.
pub fn is_same(a: &Path, b: &Path) -> bool {
    let real = |path: &Path| {
        let in_folder =
            || Some(std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?.join(path.file_name()?));
        path.canonicalize().ok().or_else(in_folder)
    };
    real(a).is_some_and(|a| Some(a) == real(b))
}

pub fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

pub fn make_folder(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))
}
