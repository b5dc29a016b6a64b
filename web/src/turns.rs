//! Calls that take their arguments at once, and do their work in turn.

use std::rc::Rc;

use futures_intrusive::sync::LocalMutex;
use js_sys::Promise;
use wasm_bindgen::JsValue;
use wasm_bindgen_futures::future_to_promise;

use crate::Result;

/// Does `work` on arguments that have been copied already. An `async fn` would read them only after it has
/// returned, when its caller may have filled their arrays again.
pub fn promise<A: 'static>(
    arguments: Result<A>,
    work: impl AsyncFnOnce(A) -> Result<JsValue> + 'static,
) -> Promise {
    future_to_promise(async { work(arguments?).await })
}

/// A device's state. It takes its calls one by one, in the order in which they were made.
pub struct Turns<T>(Rc<LocalMutex<T>>);

impl<T: 'static> Turns<T> {
    pub fn new(state: T) -> Self {
        Self(Rc::new(LocalMutex::new(state, true)))
    }

    pub fn take<A: 'static>(
        &self,
        arguments: Result<A>,
        work: impl AsyncFnOnce(&mut T, A) -> Result<JsValue> + 'static,
    ) -> Promise {
        let state = self.0.clone();
        promise(arguments, async move |arguments| work(&mut *state.lock().await, arguments).await)
    }
}
