//! Checks the pointers, texts and counts that come from C.

use std::ffi::{CStr, c_char};
use std::path::Path;

use nilgrad::Keywords;

use crate::status::{Failure, Result};

/// The settings that may be left out, with the values that they have in Python.
pub const OPTION_DEFAULTS: &str = r#"{"batch": 128}"#;
pub const TRAINING_DEFAULTS: &str = r#"{"optimizer": "adam", "lr": 0.001}"#;

/// Refuses a null pointer for the parameter `name`.
pub fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| Failure::argument(format!("`{name}` is NULL")))
}

/// A `const char *`. Only C makes one, so it is null or a string that outlives the call.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    fn c_str(&self) -> Option<&CStr> {
        // SAFETY: by the header's contract, a text that is not null ends in a NUL and is valid during the call.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })
    }

    pub fn optional(&self, name: &str) -> Result<Option<&str>> {
        let text = self.c_str().map(CStr::to_str).transpose();
        text.map_err(|_| Failure::argument(format!("`{name}` is not UTF-8")))
    }

    pub fn required(&self, name: &str) -> Result<&str> {
        required(self.optional(name)?, name)
    }

    #[cfg(unix)]
    pub fn path(&self) -> Result<&Path> {
        use std::os::unix::ffi::OsStrExt;
        Ok(Path::new(std::ffi::OsStr::from_bytes(required(self.c_str(), "path")?.to_bytes())))
    }

    #[cfg(not(unix))]
    pub fn path(&self) -> Result<&Path> {
        self.required("path").map(Path::new)
    }

    pub fn settings(&self) -> Result<Keywords> {
        Ok(Keywords::new(self.required("settings")?)?.or(OPTION_DEFAULTS)?)
    }
}

/// The `count` items at `first`, which may be null if there are none.
///
/// # Safety
///
/// If `first` is not null, that many items must be there, and stay unchanged for `'a`.
pub unsafe fn items<'a, T>(first: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    required((!first.is_null()).then_some(()), name)?;
    if !first.is_aligned() {
        return Err(Failure::argument(format!("`{name}` is not aligned to {} bytes", align_of::<T>())));
    }
    if std::alloc::Layout::array::<T>(count).is_err() {
        return Err(Failure::argument(format!("`{name}` cannot have {count} items")));
    }
    // SAFETY: the pointer is aligned and not null, the size is possible, and the caller vouches for the items.
    Ok(unsafe { std::slice::from_raw_parts(first, count) })
}
