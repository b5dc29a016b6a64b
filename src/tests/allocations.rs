//! Counts the memory that a thread asks for.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    static REQUESTED: Cell<usize> = const { Cell::new(0) };
    static FREED: Cell<usize> = const { Cell::new(0) };
}

/// The result of `work`, and all the bytes that it has asked for on this thread, freed ones included.
pub fn allocated<T>(work: impl FnOnce() -> T) -> (T, usize) {
    REQUESTED.set(0);
    (work(), REQUESTED.get())
}

/// The same, less the bytes that it has freed.
pub fn retained<T>(work: impl FnOnce() -> T) -> (T, usize) {
    FREED.set(0);
    let (result, requested) = allocated(work);
    (result, requested.saturating_sub(FREED.get()))
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: usize) {
    REQUESTED.set(REQUESTED.get().saturating_add(bytes));
}

// SAFETY: every request goes unchanged to the system's allocator, and the counter allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size());
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size.saturating_sub(layout.size()));
        FREED.set(FREED.get().saturating_add(layout.size().saturating_sub(size)));
        // SAFETY: the pointer came from `System`, and the caller keeps the same contract.
        unsafe { System.realloc(pointer, layout, size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        FREED.set(FREED.get().saturating_add(layout.size()));
        // SAFETY: the pointer came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}
