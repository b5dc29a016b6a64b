//! ONNX import and export.
//!
//! `read` decodes a file, and `import` orders its nodes and hands each to `lowering`. The `operators`
//! say what a node means in terms of `rows`, which keeps track of the batch.

pub(crate) mod attribute;
mod call;
mod compose;
pub(crate) mod edit;
pub(crate) mod export;
mod fold;
mod heads;
pub(crate) mod import;
pub(crate) mod initializers;
mod inline;
pub(crate) mod lowering;
mod mask_numbers;
pub(crate) mod modes;
pub(crate) mod operators;
mod order;
pub(crate) mod proto;
pub(crate) mod read;
pub(crate) mod rewrites;
pub(crate) mod rows;
pub(crate) mod signature;
pub(crate) mod summary;
pub(crate) mod tensor;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod tidy;
mod value;
pub(crate) mod weights;
