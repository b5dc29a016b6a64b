//! The state behind an opaque pointer.

use std::sync::{Arc, Mutex, MutexGuard};

use crate::device::Adopted;
use crate::status::{Failure, Result};

/// Calls on it take turns. A frame holds a clone, so the app may free its own at any time.
pub struct Handle<T> {
    state: Arc<Mutex<T>>,
    /// The app's device, if it is on one.
    pub adopted: Option<Arc<Adopted>>,
}

impl<T> Handle<T> {
    pub fn new(state: T, adopted: Option<Arc<Adopted>>) -> Self {
        Self { state: Arc::new(Mutex::new(state)), adopted }
    }

    pub fn lock(&self) -> Result<MutexGuard<'_, T>> {
        self.state.lock().map_err(|_| Failure::internal("an earlier one has left this object unusable"))
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        Self { state: self.state.clone(), adopted: self.adopted.clone() }
    }
}
