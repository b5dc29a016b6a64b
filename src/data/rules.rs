//! The versions of the rules by which files become examples.

/// A saved model keeps the rules that it was trained by, and a resumed run those that it began with. The numbers
/// are the versions of a model's `nilgrad.data` and of a run's notes. What only the old ones do is in
/// [`earlier`](super::earlier).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rules {
    /// Every input column is a number, a label is the number of its output, and no folder is a split.
    One = 1,
    Two = 2,
    #[default]
    Three = 3,
}

impl Rules {
    /// Any later version reads data as the latest rules do.
    pub(crate) fn of_version(version: u64) -> Self {
        match version {
            1 => Self::One,
            2 => Self::Two,
            _ => Self::Three,
        }
    }

    pub(crate) fn are_earlier(self) -> bool {
        self < Self::Three
    }
}
