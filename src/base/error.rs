//! The library's error type.

use std::path::PathBuf;

/// A result whose error is nilgrad's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The message names the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read or written.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file.
        path: PathBuf,
        /// What the operating system said.
        cause: std::io::Error,
    },
    /// A file is damaged, or is not in the format expected.
    #[error("{0}")]
    Format(String),
    /// A model is not a valid graph.
    #[error("{0}")]
    Model(String),
    /// A model uses operations that nilgrad lacks. Each entry gives one, with its nodes.
    #[error("the model uses unsupported operations: {}", .0.join("; "))]
    Unsupported(Vec<String>),
    /// An array has the wrong shape.
    #[error("{what} has shape {found:?}, but {expected:?} is needed")]
    #[non_exhaustive]
    Shape {
        /// Which array.
        what: String,
        /// The shape that would fit.
        expected: Vec<usize>,
        /// The shape it has.
        found: Vec<usize>,
    },
    /// An array holds a value that makes no sense, such as a class number out of range.
    #[error("{0}")]
    Data(String),
    /// An app's buffer lacks a usage flag.
    #[error("the buffer for {what} needs the usage {needed}")]
    #[non_exhaustive]
    BufferUsage {
        /// What the buffer is for.
        what: String,
        /// The flag's name.
        needed: &'static str,
    },
    /// A range of an app's buffer is too short.
    #[error("the buffer range for {what} has {found} bytes, but {needed} are needed")]
    #[non_exhaustive]
    BufferSize {
        /// What the range is for.
        what: String,
        /// The least length in bytes.
        needed: u64,
        /// Its length.
        found: u64,
    },
    /// A range of an app's buffer does not start at a multiple of four bytes.
    #[error("the buffer range for {what} starts at byte {offset}, which is no multiple of 4")]
    #[non_exhaustive]
    BufferAlignment {
        /// What the range is for.
        what: String,
        /// Its start.
        offset: u64,
    },
    /// The options contradict each other or the model.
    #[error("{0}")]
    Options(String),
    /// The request itself is wrong, whatever the files hold: a setting is missing, malformed or out of place.
    #[error("{0}")]
    Usage(String),
    /// A run was asked to stop, and did. The message says where.
    #[error("{0}")]
    Interrupted(String),
    /// Something is larger than nilgrad or the device allows.
    #[error("{0}")]
    Limit(String),
    /// A batch that cannot run in pieces does not fit the device, or the memory limit.
    #[error("{what} needs its whole batch on the device at once, and only {most} rows fit")]
    #[non_exhaustive]
    TooManyRows {
        /// What needs the whole batch.
        what: &'static str,
        /// The largest batch that fits.
        most: usize,
    },
    /// No device matches the choice.
    #[error("{0}")]
    NoDevice(String),
    /// The device ran out of memory.
    #[error("the device is out of memory: {0}")]
    OutOfMemory(String),
    /// The host refused this many bytes for data or results.
    #[error("the host is out of memory: it refused {0} bytes")]
    HostMemory(usize),
    /// The device failed, or was lost.
    #[error("the device failed: {0}")]
    Device(String),
}

impl Error {
    /// For `map_err`: an I/O error on `path`.
    pub(crate) fn io(path: impl Into<PathBuf>) -> impl FnOnce(std::io::Error) -> Self {
        let path = path.into();
        |cause| Self::Io { path, cause }
    }
}
