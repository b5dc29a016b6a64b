//! Folders of images that come divided already, as `train/` and `test/`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::folder::{is_hidden, is_image};
use crate::base::text::names;
use crate::data::earlier;
use crate::data::files::Files;
use crate::data::messages::Notices;
use crate::data::rules::Rules;
use crate::data::spelling::words;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Subset {
    Training,
    Validation,
    Test,
}

const SUBSETS: [(Subset, &[&str]); 3] = [
    (Subset::Training, &["train", "training", "trn", "trainval"]),
    (Subset::Validation, &["val", "valid", "validation", "validate", "validating", "dev"]),
    (Subset::Test, &["test", "testing", "tst", "eval", "evaluation", "holdout"]),
];
/// Words that any of these folders can have in its name.
const FILLERS: [&str; 11] =
    ["dataset", "data", "sets", "set", "images", "image", "imgs", "img", "split", "files", "photos"];

/// The subset that a folder's name tells of, and the name's other words: `seg` for `seg_train`.
fn named_subset(folder: &Path) -> Option<(Subset, Vec<String>)> {
    let without_filler =
        |word: &str| FILLERS.iter().find_map(|filler| word.strip_suffix(filler)).unwrap_or(word).to_owned();
    let mut words =
        Vec::from_iter(words(folder.file_name()?.to_str()?).iter().map(|word| without_filler(word)));
    words.retain(|word| !word.is_empty());
    let subset_of =
        |word: &str| SUBSETS.iter().find(|(_, names)| names.contains(&word)).map(|&(subset, _)| subset);
    let (at, subset) = words.iter().enumerate().find_map(|(at, word)| Some((at, subset_of(word)?)))?;
    words.remove(at);
    Some((subset, words))
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.filter(|entry| !is_hidden(&entry.file_name().to_string_lossy())).map(|entry| entry.path())
}

fn subfolders(folder: &Path) -> Vec<PathBuf> {
    let mut folders = Vec::from_iter(entries(folder).filter(|path| path.is_dir()));
    folders.sort();
    folders
}

fn has_classes(folder: &Path) -> bool {
    !subfolders(folder).is_empty()
}

fn share_classes(first: &Path, second: &Path) -> bool {
    subfolders(first).iter().filter_map(|class| class.file_name()).any(|class| second.join(class).is_dir())
}

/// The one folder in a `folder` with no images of its own, as unpacking an archive leaves it.
fn wrapped(folder: &Path) -> Option<PathBuf> {
    let [inner] = <[_; 1]>::try_from(subfolders(folder)).ok()?;
    (!inner.is_symlink() && !entries(folder).any(|path| is_image(&path))).then_some(inner)
}

/// The subfolders of a divided folder, each with the subset that it holds.
struct Division(Vec<(PathBuf, Option<Subset>)>);

impl Division {
    fn folders_of(&self, subset: Option<Subset>) -> Vec<&PathBuf> {
        self.0.iter().filter(|(_, held)| *held == subset).map(|(folder, _)| folder).collect()
    }

    /// Beside `bus/`, `train/` is a class, unless both have the same classes inside.
    fn if_divided(self, rules: Rules) -> Option<Self> {
        let training = *self.folders_of(Some(Subset::Training)).first()?;
        let has_rest = self.0.iter().any(|(_, held)| matches!(held, Some(Subset::Test | Subset::Validation)));
        let has_twin = || self.0.iter().any(|(other, _)| other != training && share_classes(training, other));
        let is_alone = self.0.len() == 1 && has_classes(training);
        (has_rest || is_alone || !rules.are_earlier() && self.0.len() <= 3 && has_twin()).then_some(self)
    }

    /// `train_station/` and `test_tube/` are classes: the subsets' names must be alike, or their classes.
    fn by_names(folders: Vec<PathBuf>) -> Option<Self> {
        let named = Vec::from_iter(folders.iter().filter_map(|folder| Some((folder, named_subset(folder)?))));
        let trainings = named.iter().filter(|(_, (subset, _))| *subset == Subset::Training);
        let (training, (_, stem)) = trainings.min_by_key(|(_, (_, rest))| rest.len())?;
        let has_alike =
            |wanted: Subset| named.iter().any(|(_, (subset, rest))| *subset == wanted && rest == stem);
        let subset_of = |folder: &PathBuf| {
            let (subset, rest) = named_subset(folder)?;
            let is_second_training = subset == Subset::Training && rest.len() == stem.len();
            let may_differ = !has_alike(subset) || is_second_training;
            (rest == *stem || may_differ && share_classes(training, folder)).then_some(subset)
        };
        Self(folders.iter().map(|folder| (folder.clone(), subset_of(folder))).collect())
            .if_divided(Rules::Three)
    }

    fn of(root: &Path, rules: Rules) -> Option<Self> {
        match rules {
            Rules::One => None,
            Rules::Two => {
                let named = |folder: PathBuf| (folder.clone(), earlier::subset_of(&folder));
                Self(subfolders(root).into_iter().map(named).collect()).if_divided(rules)
            }
            Rules::Three => {
                let inner = wrapped(root).and_then(|inner| Self::of(&inner, rules));
                inner.or_else(|| Self::by_names(subfolders(root)))
            }
        }
    }
}

impl Files {
    /// These files with one part of such a folder as the input.
    pub(crate) fn part(&self, split: Subset, notices: &Notices) -> Result<Option<Self>> {
        let Some(division) = Division::of(&self.input, self.rules) else { return Ok(None) };
        let shown = |folders: &[&PathBuf]| {
            names(&Vec::from_iter(folders.iter().map(|path| path.display().to_string())))
        };
        let name = ["training", "validation", "test"][split as usize];
        let folders = division.folders_of(Some(split));
        let Some(mut input) = folders.first().map(|&folder| folder.clone()) else { return Ok(None) };
        if !self.rules.are_earlier() {
            ensure!(
                folders.len() == 1,
                "each of {} could hold the {name} images: merge them, or name one with --input or --test-input",
                shown(&folders)
            );
            // As in seg_train/seg_train/ and train/images/.
            let repeats = |inner: &PathBuf| {
                let is_filler = inner
                    .file_name()
                    .is_some_and(|name| FILLERS.iter().any(|word| name.eq_ignore_ascii_case(word)));
                is_filler
                    || named_subset(inner).is_some_and(|(subset, _)| subset == split)
                        && inner.file_name() == input.file_name()
            };
            input = wrapped(&input).filter(repeats).unwrap_or(input);
        }
        if split != Subset::Training && (!has_classes(&input) || self.target.is_some()) {
            notices
                .tell(format_args!("{} is not used, since no subfolders give its classes", input.display()));
            return Ok(None);
        }
        notices.tell(format_args!("the {name} images are those in {}", input.display()));
        let others = division.folders_of(None);
        if split == Subset::Training && !others.is_empty() {
            notices.tell(format_args!("skipped the folders beside it: {}", shown(&others)));
        }
        Ok(Some(Self { input, ..self.clone() }))
    }
}
