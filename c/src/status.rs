//! Turns errors and panics into a status and a message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use nilgrad::Error;

/// How a call ended. After a failure, nilgrad_last_error names the cause.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types)]
pub enum NilgradStatus {
    NILGRAD_OK = 0,
    /// A null pointer, a wrong size, shape or setting, bad data, or a call out of order.
    NILGRAD_ERROR_ARGUMENT = 1,
    /// A file could not be read or written.
    NILGRAD_ERROR_IO = 2,
    /// A model or a file is damaged, or uses something that nilgrad lacks.
    NILGRAD_ERROR_FORMAT = 3,
    /// Something is larger than nilgrad or the device allows.
    NILGRAD_ERROR_LIMIT = 4,
    /// The host or the device is out of memory.
    NILGRAD_ERROR_MEMORY = 5,
    /// No device matches the choice, or the app's does not suit.
    NILGRAD_ERROR_NO_DEVICE = 6,
    /// The device failed, or was lost.
    NILGRAD_ERROR_DEVICE = 7,
    /// A bug in nilgrad. The object that the call worked on can then only be freed.
    NILGRAD_ERROR_INTERNAL = 8,
}

#[derive(Debug)]
pub(crate) struct Failure {
    pub status: NilgradStatus,
    pub message: String,
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub fn argument(message: impl Into<String>) -> Self {
        Self { status: NilgradStatus::NILGRAD_ERROR_ARGUMENT, message: message.into() }
    }

    pub fn internal(cause: &str) -> Self {
        let message = format!("internal error, which is a bug in nilgrad: {cause}");
        Self { status: NilgradStatus::NILGRAD_ERROR_INTERNAL, message }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        use NilgradStatus::*;
        let status = match error {
            Error::Io { .. } => NILGRAD_ERROR_IO,
            Error::Format(_) | Error::Model(_) | Error::Unsupported(_) => NILGRAD_ERROR_FORMAT,
            Error::Limit(_) | Error::TooManyRows { .. } => NILGRAD_ERROR_LIMIT,
            Error::OutOfMemory(_) | Error::HostMemory(_) => NILGRAD_ERROR_MEMORY,
            Error::NoDevice(_) => NILGRAD_ERROR_NO_DEVICE,
            Error::Device(_) => NILGRAD_ERROR_DEVICE,
            _ => NILGRAD_ERROR_ARGUMENT,
        };
        Self { status, message: error.to_string() }
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of an exported function.
pub(crate) fn call(work: impl FnOnce() -> Result<()>) -> NilgradStatus {
    // A panic poisons the lock of whatever it has left half changed.
    let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let cause = panic.downcast_ref::<String>().map(String::as_str);
        Err(Failure::internal(cause.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")))
    });
    let Err(Failure { status, message }) = outcome else { return NilgradStatus::NILGRAD_OK };
    // A thread that is ending may have no place for the message any more.
    LAST_ERROR.try_with(|last| last.replace(c_string(&message))).ok();
    status
}

/// A text for C. A NUL, which a name in a file may have, would cut it short, and is spelt out.
pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// Why this thread's last failed call failed, or "" if none has. The text is valid until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version. NILGRAD_VERSION is the header's, and the two must be the same.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::handle::Handle;

    fn last_error() -> String {
        LAST_ERROR.with_borrow(|last| last.to_string_lossy().into_owned())
    }

    #[test]
    fn a_panic_becomes_a_status_and_its_object_refuses_further_calls() {
        let handle = Handle::new(0, None);
        let status = call(|| {
            let state = handle.lock()?;
            panic!("state {state}")
        });
        assert_eq!(status, NilgradStatus::NILGRAD_ERROR_INTERNAL);
        assert!(last_error().ends_with("a bug in nilgrad: state 0"), "{}", last_error());

        assert_eq!(call(|| handle.lock().map(drop)), NilgradStatus::NILGRAD_ERROR_INTERNAL);
        assert!(last_error().contains("unusable"), "{}", last_error());
    }

    #[test]
    fn each_thread_keeps_its_own_last_error() {
        call(|| Err(Failure::argument("first\0name")));
        std::thread::spawn(|| call(|| Err(Failure::argument("second")))).join().unwrap();
        call(|| Ok(()));
        assert_eq!(last_error(), "first\\0name");
    }
}
