//! PNG and JPEG files as a model's inputs.

pub(crate) mod decode;
pub(crate) mod folder;
pub(crate) mod pixels;
pub(crate) mod set;
pub(crate) mod splits;
