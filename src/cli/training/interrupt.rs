//! Ctrl-C: the first asks the run to save a checkpoint and stop, and a later one ends it at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::report::FAILURE;

/// Wrappers such as `timeout` pass one interrupt on twice. Within this time they count as one.
const ECHO: Duration = Duration::from_secs(1);

/// Catches Ctrl-C from now on, and returns the flag that it sets.
pub fn watch() -> Result<&'static AtomicBool> {
    static ASKED: AtomicBool = AtomicBool::new(false);
    let mut first = None;
    let handler = move || {
        ASKED.store(true, Ordering::Relaxed);
        if first.get_or_insert_with(Instant::now).elapsed() > ECHO {
            std::process::exit(FAILURE.into());
        }
    };
    ctrlc::set_handler(handler).context("cannot catch Ctrl-C")?;
    Ok(&ASKED)
}
