//! How readers and runs reach their caller: notices, and errors in the library's own type.

use std::fmt::{self, Display};
use std::sync::Arc;

use super::tables::records::TableFormat;
use crate::base::Error;

/// Where notices go: sentences on what was skipped, assumed or changed. Each is handed over as it
/// arises, so those that explain a later failure are not lost.
#[derive(Clone)]
pub struct Notices(Arc<dyn Fn(&str) + Send + Sync>);

impl Notices {
    /// Hands each notice to `receive`.
    pub fn new(receive: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self(Arc::new(receive))
    }

    pub(crate) fn tell(&self, message: impl Display) {
        (self.0)(&message.to_string());
    }
}

impl fmt::Debug for Notices {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Notices").finish_non_exhaustive()
    }
}

/// A file or folder that is being read. It displays as its name.
#[derive(Clone, Debug)]
pub(crate) struct DataFile {
    name: String,
    notices: Notices,
    /// How to read it, if it is a table.
    pub format: TableFormat,
}

impl DataFile {
    pub(crate) fn new(name: impl Display, notices: &Notices) -> Self {
        Self { name: name.to_string(), notices: notices.clone(), format: TableFormat::default() }
    }

    pub(crate) fn in_format(self, format: TableFormat) -> Self {
        Self { format, ..self }
    }

    /// Tells of something in the file that was skipped or interpreted.
    pub(crate) fn notice(&self, message: impl Display) {
        self.notices.tell(format_args!("{self}: {message}"));
    }
}

impl Display for DataFile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.name.fmt(f)
    }
}

/// For `map_err` in a public function. Inside, an error gathers its context as a chain, which here becomes
/// one message. An [`Error`] that gained no context stays as it is, and so does a device's, which callers act on.
pub(crate) fn typed(error: anyhow::Error) -> Error {
    let message = format!("{error:#}");
    let is_bare = error.chain().len() == 1;
    match error.downcast() {
        Ok(typed_error) if is_bare => typed_error,
        Ok(typed_error @ (Error::OutOfMemory(_) | Error::Device(_))) => typed_error,
        _ => Error::Data(message),
    }
}

/// Text from a file, quoted and cut to a length that suits a message.
pub(crate) fn quoted(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// Names for a message: the first few, and how many more there are.
pub(super) fn listed(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut names = names.into_iter();
    let shown = names.by_ref().take(40).map(|name| quoted(name.as_ref())).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
