//! Tables, arrays and images: reads them as a model's inputs and targets, and writes results.
//!
//! [`Files`] names the data, and a [`Dataset`] or [`Inputs`] holds it. A file is known by its content, and
//! `docs/data.md` gives the formats. Nothing is printed: what is skipped or assumed goes to [`Notices`].
//! Messages call a setting by the command's flag, such as `--target-column` for [`Files::target_column`].

// Part of what is here serves only `fit`.
#![cfg_attr(not(feature = "fit"), allow(dead_code))]

mod arrays;
mod audit_tables;
mod bytes;
pub(crate) mod dataset;
mod earlier;
pub(crate) mod files;
pub(crate) mod images;
pub(crate) mod inputs;
pub(crate) mod messages;
mod output;
mod preparation;
mod read;
pub(crate) mod reader;
pub(crate) mod rules;
pub(crate) mod schema;
mod spelling;
pub(crate) mod split;
pub(crate) mod tables;
pub(crate) mod targets;
#[cfg(test)]
mod tests;
pub(crate) mod versioned;
pub(crate) mod write;

pub use dataset::Dataset;
pub use files::Files;
pub use inputs::Inputs;
pub use messages::Notices;
pub use output::{has_extension, is_same_path, make_folder, require_writable};
pub use preparation::{ImageFit, ImageOptions};
pub use read::{parse_array, parse_arrays, read_arrays};
pub use spelling::LetterCase;
pub use write::{Cell, to_safetensors, write_npy, write_npz, write_safetensors};

pub use crate::base::file::{hold_writes, write_atomically};
