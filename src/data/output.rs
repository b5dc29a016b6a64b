//! Checks and prepares an output path before the work starts, so that a long run does not end in a failed write.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::images::folder::is_image;
use super::messages::typed;
use crate::base;

/// Fails if `path` cannot be written or is one of `inputs` or an image in a folder among them. An existing
/// file is left as it is.
pub fn require_writable(path: &Path, inputs: &[PathBuf]) -> base::Result<()> {
    probe(path, inputs).with_context(|| format!("cannot write {}", path.display())).map_err(typed)
}

/// Whether two output paths lead to the same file, which need not exist yet.
pub fn is_same_path(a: &Path, b: &Path) -> bool {
    let real = |path: &Path| {
        let in_folder =
            || Some(std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?.join(path.file_name()?));
        path.canonicalize().ok().or_else(in_folder)
    };
    real(a).is_some_and(|a| Some(a) == real(b))
}

/// Whether a path ends in this extension, in any case.
pub fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

/// Makes a folder and those above it, unless they exist.
pub fn make_folder(folder: &Path) -> base::Result<()> {
    fs::create_dir_all(folder)
        .with_context(|| format!("cannot make the folder {}", folder.display()))
        .map_err(typed)
}

fn probe(path: &Path, inputs: &[PathBuf]) -> Result<()> {
    let names_folder = path.to_string_lossy().ends_with(std::path::is_separator);
    ensure!(!path.is_dir() && !names_folder, "it is a folder");
    let real = match fs::metadata(path) {
        // A device or a pipe is written in place, and opening it early would signal its end.
        Ok(metadata) if !metadata.is_file() => return Ok(()),
        Ok(_) => {
            let real = path.canonicalize()?;
            let holds = |input: PathBuf| input == real || real.starts_with(input) && is_image(&real);
            if inputs.iter().any(|input| input.canonicalize().is_ok_and(holds)) {
                bail!("it is one of this run's inputs");
            }
            if base::file::is_stream(path) {
                return Ok(());
            }
            File::options().write(true).open(&real)?;
            real
        }
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => std::path::absolute(path)?,
        Err(error) => return Err(error.into()),
    };
    // The new file is made beside the old one, and then takes its place.
    let folder = real.parent().context("it is not in a folder")?;
    ensure!(folder.is_dir(), "the folder {} does not exist", folder.display());
    tempfile::tempfile_in(folder)?;
    Ok(())
}
