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
//!
//! | Feature | Adds |
//! |---|---|
//! | `data` | The module `data`: tables, arrays and images. |
//! | `fit` | The module `fit`: recipes, the resumable loop over epochs, and predictions as tables. Implies `data`. |
//! | `cache` | `Device::with_cache`: the kernels that `nilgrad tune` has found. |
//! | `translate` | `Wgsl::translate`: exports in GLSL, HLSL and Metal. |
//! | `language` | The module `language`: fine-tuning language models, and generating with them. Implies `fit`. |
//! | `cli` | The `nilgrad` command, and all the above. It is a default. |
//! | `hub` | Downloads of language models from Hugging Face. It is a default, and needs a C compiler. |
//! | `mpi` | The command's `train` on several processes. It needs an MPI library. |
//!
//! # In a browser
//!
//! The library builds for `wasm32-unknown-unknown` without the feature `cli`, and runs on WebGPU. A page cannot
//! wait for its GPU, so gradients, the check, the audit, prediction and training have calls whose names end in `_async`.
//! There a blocking call that reads a result serves only the CPU path, and on a GPU returns an error. Elsewhere the
//! futures work too, and block while the device does. All but the audit's are `Send`.

mod backend;
mod base;
#[cfg(feature = "data")]
pub mod data;
mod engine;
#[cfg(feature = "fit")]
pub mod fit;
mod graph;
#[cfg(feature = "language")]
pub mod language;
mod model;
mod optimizer;
mod program;
mod system;
#[cfg(test)]
mod tests;

pub use backend::device::Device;
pub use backend::gpu::{AppData, DeviceInfo, Reading, RowView};
pub use backend::plan::AdapterClass;
pub use base::{Array, Arrays, Encoding, Error, Result, text};
pub use engine::audit::page::AuditPage;
pub use engine::audit::page::rows::{RowReport, Suspect};
pub use engine::audit::rows::{RowAudit, RowAuditor};
pub use engine::audit::{
    Amplification, Attributions, Audit, Curvature, Finding, FindingKind, LayerAudit, ParameterAudit,
};
pub use engine::check::Check;
#[cfg(feature = "translate")]
pub use engine::export::translate::ShadingLanguage;
pub use engine::export::{GridStorage, GridTexture, Wgsl, WgslOptions};
pub use engine::inspection::{Inspection, InspectionSetup};
pub use engine::keywords::Keywords;
pub use engine::options::Options;
pub use engine::predictor::Predictor;
pub use engine::profile::{KernelTime, Profile};
pub use engine::recorder::commands::Recorder;
pub use engine::recorder::parts::Part;
pub use engine::solver::{Gradients, Solver};
pub use engine::statistics::Statistics;
pub use engine::tape::Tape;
pub use engine::team::Team;
pub use engine::train::evaluation::Evaluation;
pub use engine::train::scores::ClassScore;
pub use engine::train::trainer::{Progress, Trainer};
pub use engine::tuning::Tuning;
pub use graph::Mode;
pub use graph::grid::Interpolation;
pub use model::Model;
pub use model::builder::{Builder, GridKind, HashGrid, Value};
pub use model::onnx::attribute::Attribute;
pub use model::onnx::summary::{InputSummary, ParameterSummary, Summary, TensorSummary};
pub use optimizer::settings::{Optimizer, ParameterGroup, Training};
pub use program::precision::Precision;
pub use system::loss::Loss;
pub use system::normals::NormalLoss;
pub use system::sweeps::Schedule;
pub use wgpu;

/// The programs in the README and the manual are tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/embedding.md")]
struct Embedding;

#[cfg(all(doctest, feature = "language"))]
#[doc = include_str!("../docs/language.md")]
struct LanguageManual;

#[cfg(all(doctest, feature = "fit"))]
#[doc = include_str!("../docs/data.md")]
struct DataManual;
