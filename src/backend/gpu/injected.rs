//! Faults that the tests give a device, since the software adapters lack them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

#[derive(Clone, Debug, Default)]
pub(crate) struct Injected {
    /// Changes each kernel before it is compiled.
    pub rewrite: Option<fn(&str) -> String>,
    /// So many of the next submissions do nothing, and report no error.
    pub to_drop: Arc<AtomicUsize>,
}

impl Injected {
    pub(super) fn drops_work(&self) -> bool {
        self.to_drop.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1)).is_ok()
    }
}
