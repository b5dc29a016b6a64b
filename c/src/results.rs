//! Hands objects to C, and takes them back.

use std::any::Any;

use crate::arguments::required;
use crate::status::{NilgradStatus, Result, call};

/// Runs the body of a function that returns a pointer through `result`, which is null after a failure.
pub fn give<T>(result: Option<&mut *mut T>, make: impl FnOnce() -> Result<*mut T>) -> NilgradStatus {
    call(|| {
        let result = required(result, "result")?;
        *result = std::ptr::null_mut();
        *result = make()?;
        Ok(())
    })
}

/// Gives C an opaque object.
pub fn create<T>(result: Option<&mut *mut T>, make: impl FnOnce() -> Result<T>) -> NilgradStatus {
    give(result, || Ok(Box::into_raw(Box::new(make()?))))
}

/// Runs the body of a function that frees what [`create`] has made.
pub fn free<T>(object: Option<Box<T>>) {
    call(|| {
        drop(object);
        Ok(())
    });
}

/// A struct whose fields C reads, followed by the memory that they point into.
#[repr(C)]
pub struct Backed<View> {
    view: View,
    memory: Box<dyn Any>,
}

impl<View> Backed<View> {
    /// The view must point into allocations that `memory` owns, which stay in place when that is moved.
    pub fn new(view: View, memory: impl Any) -> Self {
        Self { view, memory: Box::new(memory) }
    }

    /// The view's address, for [`free_view`] to take back.
    pub fn into_raw(self) -> *mut View {
        Box::into_raw(Box::new(self)).cast()
    }
}

/// Like [`create`], but C gets the address of the view.
pub fn create_view<View>(
    result: Option<&mut *mut View>,
    make: impl FnOnce() -> Result<Backed<View>>,
) -> NilgradStatus {
    give(result, || Ok(make()?.into_raw()))
}

/// # Safety
///
/// `view` must be null, or come from [`Backed::into_raw`] and not have been freed.
pub unsafe fn free_view<View>(view: *mut View) {
    // SAFETY: the view is the first field of a `Backed` in a box, and so has that box's address.
    free((!view.is_null()).then(|| unsafe { Box::from_raw(view.cast::<Backed<View>>()) }));
}
