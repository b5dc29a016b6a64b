//! Texts and files' contents, on their way to C.

use std::ffi::c_char;

use crate::results::{Backed, free_view};

/// A text, or the contents of a file.
#[repr(C)]
pub struct NilgradBytes {
    /// The bytes, and a NUL after them, so that a text is a C string.
    pub data: *const c_char,
    /// Their number, without that NUL.
    pub size: usize,
}

pub(crate) fn bytes(contents: impl Into<Vec<u8>>) -> Backed<NilgradBytes> {
    let mut contents = contents.into();
    let size = contents.len();
    contents.reserve_exact(1);
    contents.push(0);
    Backed::new(NilgradBytes { data: contents.as_ptr().cast(), size }, contents)
}

pub(crate) fn json(report: &impl serde::Serialize) -> Backed<NilgradBytes> {
    bytes(serde_json::json!(report).to_string())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nilgrad_bytes_free(bytes: *mut NilgradBytes) {
    // SAFETY: by the header's contract, the app frees only what nilgrad has returned, and only once.
    unsafe { free_view(bytes) }
}
