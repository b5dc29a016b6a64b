//! Neural-network gradients on any GPU. Backpropagation is solved as one nilpotent linear system,
//! (I − B) X\* = G, by WGSL kernels on wgpu, and the CPU can check the result in `f64`.
//!
//! ```
//! use nilgrad::{Array, Builder, Device, Loss, Options, Solver};
//!
//! let mut b = Builder::new(0);
//! let x = b.input("x", &[3]);
//! let y = b.linear("fc", x, 1);
//! let mut solver = Solver::new(&Device::auto()?, &b.finish(y)?, &Options::new(Loss::Mse, 1))?;
//!
//! let (x, y) = (Array::new([1, 3], [1.0, 2.0, 3.0])?, Array::new([1, 1], [0.5])?);
//! let gradients = solver.gradients(&x, &y)?;
//! assert_eq!(gradients.get("fc.weight").map(Array::shape), Some(&[1, 3][..]));
//! assert!(solver.check(&x, &y)?.passed);
//! # Ok::<(), nilgrad::Error>(())
//! ```
//!
//! A [`Model`] comes from an ONNX file or from a [`Builder`]. It is compiled for a [`Device`] as a
//! [`Solver`] for gradients, a [`Trainer`] or a [`Predictor`]. Each of those can also work in an
//! app's own encoder and buffers, through a [`Recorder`].

mod array;
mod audit;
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
mod overflow;
mod plan;
mod predictor;
mod profile;
mod program;
mod recorder;
mod schedule;
mod solver;
mod system;
#[cfg(test)]
mod tests;
mod train;
mod tuning;
mod wgsl;

pub use array::Array;
pub use audit::{Amplification, Attributions, Audit, Finding, FindingKind, LayerAudit, ParameterAudit};
pub use builder::{Attribute, Builder, HashGrid, Value};
pub use check::Check;
pub use device::{Device, DeviceInfo};
pub use error::{Error, Result};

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
pub use solver::{Gradients, Solver, Statistics};
pub use train::{Evaluation, Optimizer, Progress, Trainer, Training};
pub use tuning::Tuning;
pub use wgpu;
pub use wgsl::Wgsl;

/// What the `nilgrad` command shares with the library. It is no part of the API, and can change in any release.
#[doc(hidden)]
pub mod __private {
    pub use crate::audit::term_norms;
    pub use crate::file::{hold_writes, write_atomically};
    pub use crate::onnx::read::side_files;
}

/// The programs in the README and the manual are tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/embedding.md")]
struct Embedding;
