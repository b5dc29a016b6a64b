//! The temporary files that become a destination in one step. The system frees the lock of a process that is killed,
//! so a later write can tell an abandoned draft from one under way.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use tempfile::NamedTempFile;

const PREFIX: &str = ".nilgrad-";
const RANDOM_CHARACTERS: usize = 6;
/// An empty draft may be one that its writer is about to lock.
const GRACE: Duration = Duration::from_secs(1);

/// A new draft in `folder`, from which it removes the abandoned ones.
pub(super) fn create(folder: &Path) -> io::Result<NamedTempFile> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let drafts = entries.filter(|entry| is_draft(&entry.file_name()));
    for draft in drafts.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file())) {
        // One that cannot be removed, such as another user's, is no reason to fail this write.
        let _ = remove_if_abandoned(&draft.path());
    }
    let mut builder = tempfile::Builder::new();
    let draft = builder
        .prefix(PREFIX)
        .rand_bytes(RANDOM_CHARACTERS)
        .make_in(folder, |name| File::create_new(name))?;
    // Where the file system has no locks, no draft counts as abandoned either.
    let _ = draft.as_file().lock();
    Ok(draft)
}

fn is_draft(name: &OsStr) -> bool {
    let random = name.to_str().and_then(|name| name.strip_prefix(PREFIX));
    random.is_some_and(|text| {
        text.len() == RANDOM_CHARACTERS && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
    })
}

fn remove_if_abandoned(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let is_begun = metadata.len() > 0 || metadata.modified()?.elapsed().is_ok_and(|age| age > GRACE);
    if is_begun && file.try_lock().is_ok() {
        std::fs::remove_file(path)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_new_draft_removes_abandoned_ones_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let mut under_way = create(folder.path()).unwrap();
        under_way.write_all(b"half").unwrap();
        let [abandoned, users] =
            [".nilgrad-Ab3xYz", ".nilgrad-notes.txt"].map(|name| folder.path().join(name));
        for path in [&abandoned, &users] {
            std::fs::write(path, b"text").unwrap();
        }
        create(folder.path()).unwrap();
        assert_eq!([under_way.path(), &abandoned, &users].map(Path::exists), [true, false, true]);
    }
}
