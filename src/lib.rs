//! Neural-network gradients on any GPU.

mod array;
mod batch;
mod builder;
mod check;
mod cpu;
mod device;
mod error;
mod file;
mod formula;
mod gpu;
mod graph;
mod inspection;
mod lifetimes;
mod machine;
mod model;
mod onnx;
mod operator;
mod options;
mod plan;
mod predictor;
mod profile;
mod program;
mod recorder;
mod schedule;
mod series;
mod solver;
mod system;
#[cfg(test)]
mod tests;
mod train;
mod tuning;
mod wgsl;

pub use array::Array;
pub use builder::{Attribute, Builder, HashGrid, Value};
pub use check::Check;
pub use device::{Device, DeviceInfo};
pub use error::{Error, Result};
#[doc(hidden)]
pub use file::write_atomically;
pub use gpu::Reading;
pub use inspection::Inspection;
pub use model::Model;
pub use onnx::summary::{ParameterSummary, Summary, TensorSummary};
pub use options::Options;
pub use plan::AdapterClass;
pub use predictor::Predictor;
pub use profile::{KernelTime, Profile};
pub use program::Loss;
pub use recorder::{Part, Recorder};
pub use schedule::Schedule;
pub use series::term_norms;
pub use solver::{Gradients, Solver, Statistics};
pub use train::{Evaluation, Optimizer, Progress, Trainer, Training};
pub use tuning::Tuning;
pub use wgpu;
pub use wgsl::Wgsl;
