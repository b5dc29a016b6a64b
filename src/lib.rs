//! Neural-network gradients on any GPU.

mod array;
mod builder;
mod error;
mod file;
mod formula;
mod graph;
mod model;
mod onnx;

pub use array::Array;
pub use builder::{Attribute, Builder, Value};
pub use error::{Error, Result};
#[doc(hidden)]
pub use file::write_atomically;
pub use model::Model;
pub use onnx::summary::{ParameterSummary, Summary, TensorSummary};
