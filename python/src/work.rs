//! Runs the library's work without the GIL, and turns its errors and panics into exceptions.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nilgrad::Error;
use pyo3::exceptions::{PyMemoryError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

/// How often a caller that waits looks for Ctrl-C.
const PATIENCE: Duration = Duration::from_millis(50);

pub fn raised(error: Error) -> PyErr {
    match &error {
        // With its number, Python picks the subclass, such as `FileNotFoundError`.
        Error::Io { path, cause, .. } => {
            PyOSError::new_err((cause.raw_os_error(), cause.to_string(), path.clone().into_os_string()))
        }
        Error::OutOfMemory(_) | Error::HostMemory(_) => PyMemoryError::new_err(error.to_string()),
        Error::NoDevice(_) | Error::Device(_) => PyRuntimeError::new_err(error.to_string()),
        _ => PyValueError::new_err(error.to_string()),
    }
}

pub fn json(report: &impl serde::Serialize) -> String {
    serde_json::json!(report).to_string()
}

/// Runs `task` on a thread of its own. After Ctrl-C it goes on to its end, and its result is dropped.
pub fn work<T: Send + 'static>(
    py: Python,
    task: impl FnOnce() -> nilgrad::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, mut receiver) = channel();
    std::thread::Builder::new()
        .stack_size(8 << 20)
        .spawn(move || sender.send(catch_unwind(AssertUnwindSafe(task))))
        .map_err(|cause| PyMemoryError::new_err(format!("the host has no room for a thread: {cause}")))?;
    loop {
        let outcome;
        (outcome, receiver) = py.detach(move || (receiver.recv_timeout(PATIENCE), receiver));
        match outcome {
            Ok(Ok(result)) => return result.map_err(raised),
            Ok(Err(panic)) => {
                let message = panic
                    .downcast_ref::<String>()
                    .map(String::as_str)
                    .or(panic.downcast_ref::<&str>().copied());
                let message = message.unwrap_or("no message");
                return Err(PyRuntimeError::new_err(format!(
                    "internal error, which is a bug in nilgrad: {message}"
                )));
            }
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(lost) => return Err(PyRuntimeError::new_err(lost.to_string())),
        }
    }
}

/// Something that one call works on at a time.
pub struct Shared<T>(Arc<Mutex<T>>);

impl<T: Send + 'static> Shared<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(Mutex::new(value)))
    }

    pub fn work<R: Send + 'static>(
        &self,
        py: Python,
        task: impl FnOnce(&mut T) -> nilgrad::Result<R> + Send + 'static,
    ) -> PyResult<R> {
        let shared = self.0.clone();
        work(py, move || {
            let broken = |_| {
                Error::Usage("an internal error has left this object unusable; make a new one".to_owned())
            };
            task(&mut *shared.lock().map_err(broken)?)
        })
    }
}
