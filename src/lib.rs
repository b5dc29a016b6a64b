//! Neural-network gradients on any GPU.

mod array;
mod error;
mod file;
mod formula;
mod graph;

pub use array::Array;
pub use error::{Error, Result};
#[doc(hidden)]
pub use file::write_atomically;
