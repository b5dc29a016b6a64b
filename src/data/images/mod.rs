//! PNG and JPEG files as a model's inputs.

mod backdrop;
pub(crate) mod decode;
pub(crate) mod folder;
mod order;
pub(crate) mod pixels;
pub(crate) mod set;
pub(crate) mod splits;
