//! Folders of images that come divided already, as `train/` and `test/`.

use std::path::{Path, PathBuf};

use super::folder::is_hidden;
use crate::data::files::Files;
use crate::data::messages::Notices;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Subset {
    Training,
    Validation,
    Test,
}

impl Subset {
    fn of(folder: &Path) -> Option<Self> {
        match &*folder.file_name()?.to_str()?.to_lowercase() {
            "train" | "training" => Some(Self::Training),
            "val" | "valid" | "validation" | "dev" => Some(Self::Validation),
            "test" | "testing" => Some(Self::Test),
            _ => None,
        }
    }
}

fn subfolders(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let shown = entries.filter(|entry| !is_hidden(&entry.file_name().to_string_lossy()));
    let mut folders = Vec::from_iter(shown.map(|entry| entry.path()).filter(|path| path.is_dir()));
    folders.sort();
    folders
}

impl Files {
    /// These files with one part of such a folder as the input. Beside `bus/`, `train/` is a class.
    pub(crate) fn part(&self, split: Subset, notices: &Notices) -> Option<Self> {
        let folders = subfolders(&self.input);
        let find = |split: Subset| folders.iter().find(|folder| Subset::of(folder) == Some(split));
        let has_classes = |folder: &PathBuf| !subfolders(folder).is_empty();
        let has_rest = find(Subset::Test).or(find(Subset::Validation)).is_some();
        find(Subset::Training).filter(|&training| has_rest || folders.len() == 1 && has_classes(training))?;
        let input = find(split)?;
        if split != Subset::Training && (!has_classes(input) || self.target.is_some()) {
            notices
                .tell(format_args!("{} is not used, since no subfolders give its classes", input.display()));
            return None;
        }
        let name = ["training", "validation", "test"][split as usize];
        notices.tell(format_args!("the {name} images are those in {}", input.display()));
        let others = Vec::from_iter(
            folders.iter().filter(|folder| Subset::of(folder).is_none()).map(|own| own.display().to_string()),
        );
        if split == Subset::Training && !others.is_empty() {
            notices
                .tell(format_args!("skipped the folders beside it: {}", crate::base::text::names(&others)));
        }
        Some(Self { input: input.clone(), ..self.clone() })
    }
}
