//! Ends the command with a message when the host's memory runs out. Rust itself would abort.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::anyhow;

use crate::interrupt;

static JSON: AtomicBool = AtomicBool::new(false);

#[global_allocator]
static ALLOCATOR: Reporting = Reporting;

struct Reporting;

pub fn report_as_json(json: bool) {
    JSON.store(json, Ordering::Relaxed);
}

fn checked(place: *mut u8, bytes: usize) -> *mut u8 {
    thread_local!(static REPORTING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });
    if !place.is_null() {
        return place;
    }
    // If the message finds no memory either, the status must do.
    if REPORTING.replace(true) {
        interrupt::exit_at_once();
    }
    let error = anyhow!(
        "the host is out of memory: not enough memory for {bytes} more bytes; use a smaller model, less data, or a lower --batch or --memory-limit"
    );
    interrupt::fail(&error, JSON.load(Ordering::Relaxed))
}

// SAFETY: each method hands its arguments to the system's allocator, and returns that result or not at all.
unsafe impl GlobalAlloc for Reporting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        checked(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: likewise.
        checked(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, place: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: likewise.
        checked(unsafe { System.realloc(place, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, place: *mut u8, layout: Layout) {
        // SAFETY: likewise.
        unsafe { System.dealloc(place, layout) }
    }
}
