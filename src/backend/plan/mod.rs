//! The planner: turns a program into dispatches of WGSL kernels on a few buffers. It needs no device.

mod assemble;
mod bias;
mod bundle;
mod chain;
pub(crate) mod choices;
mod dispatch;
mod family;
mod fuse;
mod kernel;
mod layout;
mod lines;
mod merge;
mod method;
mod mirror;
mod passes;
pub(crate) mod peaks;
mod siblings;
mod strides;
mod target;
pub(crate) mod tiles;
mod wgsl;
mod work;

pub(crate) use choices::Choices;
#[cfg(test)]
pub(crate) use dispatch::Binding;
pub(crate) use dispatch::{Dispatch, GRID_WIDTH, Module, Plan};
pub(crate) use family::{KernelFamilies, KernelFamily};
pub(crate) use mirror::{MIRROR_BINDING, MIRROR_WIDTH, Mirrored};
pub use target::AdapterClass;
pub(crate) use target::{Matrices, Target};
pub(crate) use wgsl::export::{Export, ExportedFunction, MOST_TURNS, export};
pub(crate) use wgsl::packing::{WeightBuffer, WeightForm};
#[cfg(not(target_family = "wasm"))]
pub(crate) use wgsl::printer::for_naga;
#[cfg(feature = "translate")]
pub(crate) use wgsl::template::renamed;
pub(crate) use wgsl::view::{AppLayout, VIEW_THREADS};
