//! Turns kernels into complete WGSL modules, from the templates in `shaders/`.

pub(super) mod access;
mod attention;
mod body;
pub(super) mod chain;
mod decode;
pub(super) mod export;
mod index;
mod numbers;
mod operand;
pub(super) mod packing;
pub(super) mod printer;
mod product;
pub(super) mod template;
pub(super) mod view;
