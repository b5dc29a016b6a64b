//! The binary formats: `.npy`, `.npz`, safetensors and IDX, and gzip around any file.

pub(crate) mod archive;
pub(crate) mod elements;
pub(crate) mod header;
pub(crate) mod idx;
pub(crate) mod npy;
pub(crate) mod unpack;
