//! Waiting for a device is a future. The library's blocking calls wrap those futures here.

use super::Result;

#[cfg(not(target_family = "wasm"))]
pub(crate) fn blocking<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    pollster::block_on(future)
}

/// A browser answers only once the caller has returned. So this serves the CPU path alone, which never waits.
#[cfg(target_family = "wasm")]
pub(crate) fn blocking<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    use std::task::{Context, Poll, Waker};
    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => Err(super::Error::Options(
            "this call waits for the GPU, which a browser does not allow; use one whose name ends in _async, \
             or the CPU path"
                .to_owned(),
        )),
    }
}
