//! Ctrl-C, SIGTERM and SIGHUP. They end a command with a message and no stray file. A run that can save its place is asked to first.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};

use crate::{lock, report};

/// Wrappers such as `timeout` pass one interrupt on twice. Within this time they count as one.
const ECHO: Duration = Duration::from_secs(1);

static WATCHED: AtomicBool = AtomicBool::new(false);
static ASKED: AtomicBool = AtomicBool::new(false);
/// Set by whichever comes first, the command's end or Ctrl-C. Only that one reports.
static ENDED: AtomicBool = AtomicBool::new(false);

// SAFETY: every C library has this function with this signature, and any thread may call it at any time.
unsafe extern "C" {
    /// Unlike `exit`, it does not tear down a driver under the threads that are still using it.
    safe fn _exit(status: std::ffi::c_int) -> !;
}

pub fn exit_at_once() -> ! {
    _exit(report::FAILURE.into())
}

/// Ends the process from any thread, with one message.
pub fn fail(error: &anyhow::Error, json: bool) -> ! {
    lock::release();
    if ENDED.swap(true, Ordering::Relaxed) {
        // Another thread is reporting, and will end the process.
        std::thread::sleep(ECHO);
    } else {
        report::print_failure(error, json);
    }
    exit_at_once()
}

fn catch_signals(handler: impl FnMut() + Send + 'static) -> Result<(), ctrlc::Error> {
    // Under `nohup`, SIGHUP is ignored, and must stay so.
    #[cfg(unix)]
    // SAFETY: ignoring a signal runs no code of ours.
    let ignore_hangups = || unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) } == libc::SIG_IGN;
    #[cfg(not(unix))]
    let ignore_hangups = || false;
    let were_ignored = ignore_hangups();
    ctrlc::set_handler(handler)?;
    if were_ignored {
        ignore_hangups();
    }
    Ok(())
}

/// Runs a command, and returns its outcome unless Ctrl-C has ended the process.
pub fn guard<T>(json: bool, command: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut first = None;
    let handler = move || {
        ASKED.store(true, Ordering::Relaxed);
        if WATCHED.load(Ordering::Relaxed) && first.get_or_insert_with(Instant::now).elapsed() <= ECHO {
            return;
        }
        let _held = nilgrad::data::hold_writes();
        fail(&anyhow!("interrupted"), json);
    };
    catch_signals(handler).context("cannot catch Ctrl-C")?;
    let outcome = command();
    while ENDED.swap(true, Ordering::Relaxed) {
        std::thread::park();
    }
    outcome
}

/// From now on the first Ctrl-C only sets the flag returned, and a later one ends the command.
pub fn watch() -> &'static AtomicBool {
    WATCHED.store(true, Ordering::Relaxed);
    &ASKED
}
