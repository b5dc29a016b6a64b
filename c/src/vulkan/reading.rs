//! A result on its way from a frame to the host.

use nilgrad::Reading;

use super::adopted;
use crate::arguments::required;
use crate::arrays::{NilgradArrays, returned_arrays};
use crate::device::NilgradDevice;
use crate::handle::Handle;
use crate::results::{create, free, give};
use crate::status::NilgradStatus;

/// Carries one result at a time from a frame to the host, with no waiting. Reuse it: it keeps its buffer.
pub struct NilgradReading(pub(super) Handle<Reading>);

#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_reading_new(
    device: Option<&NilgradDevice>,
    result: Option<&mut *mut NilgradReading>,
) -> NilgradStatus {
    create(result, || Ok(NilgradReading(Handle::new(Reading::new(), Some(adopted(device)?.clone())))))
}

/// Takes the result, as one array, if its frame has run. Otherwise the result is NULL. It never waits.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_reading_poll(
    reading: Option<&NilgradReading>,
    result: Option<&mut *mut NilgradArrays>,
) -> NilgradStatus {
    give(result, || {
        let arrived = required(reading, "reading")?.0.lock()?.poll()?;
        Ok(arrived.map_or(std::ptr::null_mut(), |array| returned_arrays([("", array)]).into_raw()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_reading_free(reading: Option<Box<NilgradReading>>) {
    free(reading);
}
