//! Writing files so that a failure loses nothing, and reading them within a limit.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock};

use same_file::Handle;

use crate::base::{Error, Result, drafts, room};

/// Shared by the writes whose temporary files exist.
static WRITING: RwLock<()> = RwLock::new(());

/// Waits for the writes under way, and keeps new ones waiting while the result is held. A process that
/// ends meanwhile leaves no temporary file.
#[cfg_attr(not(feature = "data"), allow(dead_code))]
pub fn hold_writes() -> impl Sized {
    WRITING.write().unwrap_or_else(PoisonError::into_inner)
}

/// Replaces the file at `path` in one step: it holds either what it held before or all of `bytes`. A link is
/// followed. A pipe, a device or an open stream, such as standard output, gets them after what it has.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    write_together(&[(path, bytes)])
}

/// The same for several files, of which none is replaced until all are on the disk.
pub(crate) fn write_together(files: &[(impl AsRef<Path>, impl AsRef<[u8]>)]) -> Result<()> {
    let paths = Vec::from_iter(files.iter().map(|(path, _)| path.as_ref()));
    write_with(&paths, |number, file| file.write_all(files[number].1.as_ref()))
}

/// The same, where `fill` writes the file of each number.
pub(crate) fn write_with(
    paths: &[&Path],
    fill: impl Fn(usize, &mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let mut ordinary = Vec::new();
    for (number, &path) in paths.iter().enumerate() {
        match open_stream(path).map_err(Error::io(path))? {
            Some(mut stream) => fill(number, &mut stream).map_err(Error::io(path))?,
            None => ordinary.push((path, number)),
        }
    }
    let _writing = WRITING.read().unwrap_or_else(PoisonError::into_inner);
    let draft = |path: &Path, number: usize| {
        let real = links(path).last().unwrap_or_default();
        let folder = real.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut file = drafts::create(folder)?;
        if let Ok(old) = real.metadata() {
            file.as_file().set_permissions(old.permissions())?;
        }
        fill(number, file.as_file_mut())?;
        file.as_file().sync_all().map(|()| (file, real))
    };
    let drafts = ordinary.iter().map(|&(path, number)| draft(path, number).map_err(Error::io(path)));
    for (file, real) in drafts.collect::<Result<Vec<_>>>()? {
        file.persist(&real).map_err(|error| Error::io(real)(error.error))?;
    }
    Ok(())
}

/// `path`, and each path that it leads to through links. The last need not exist.
fn links(path: &Path) -> impl Iterator<Item = PathBuf> {
    let next = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), next).take(40)
}

/// Whether `path` is something to write into, and not a file to replace.
pub(crate) fn is_stream(path: &Path) -> bool {
    let is_descriptor = |link: PathBuf| {
        let folder = link.parent().and_then(|folder| folder.canonicalize().ok());
        folder.is_some_and(|folder| {
            folder == Path::new("/dev/fd") || folder.starts_with("/proc") && folder.ends_with("fd")
        })
    };
    path.metadata().is_ok_and(|metadata| !metadata.is_file())
        || links(path).any(is_descriptor)
        || own_stream(path).is_some()
}

/// Opens such a path, so that what is written follows what it has.
pub(crate) fn open_stream(path: &Path) -> io::Result<Option<File>> {
    let open = || own_stream(path).map_or_else(|| File::options().append(true).open(path), Ok);
    is_stream(path).then(open).transpose()
}

/// Standard output or error, if it goes to `path`. A second handle would have a position of its own, and overwrite.
fn own_stream(path: &Path) -> Option<File> {
    // Opening a pipe to compare it would wait for its other end. Nor has a pipe a position.
    let file = Handle::from_path(Some(path).filter(|path| path.is_file())?).ok()?;
    let stream = [Handle::stdout(), Handle::stderr()].into_iter().flatten().find(|stream| *stream == file)?;
    stream.as_file().try_clone().ok()
}

/// Reads a file, unless it is larger than the `limit` for one that starts as it does.
pub(crate) fn read_at_most(path: &Path, limit: impl FnOnce(&[u8]) -> u64) -> Result<Vec<u8>> {
    let mut file = File::open(path).map_err(Error::io(path))?;
    let mut bytes = Vec::new();
    let stated = file.metadata().map_err(Error::io(path))?.len();
    (&mut file).take(16).read_to_end(&mut bytes).map_err(Error::io(path))?;
    let limit = limit(&bytes);
    if stated <= limit {
        room::reserve(&mut bytes, stated as usize)?;
        // A pipe states no length.
        file.take(limit).read_to_end(&mut bytes).map_err(Error::io(path))?;
    }
    match stated.max(bytes.len() as u64) > limit {
        true => Err(Error::Limit(format!(
            "{} is larger than the limit of {limit} bytes for its format",
            path.display()
        ))),
        false => Ok(bytes),
    }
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
