//! The largest things that nilgrad takes. `docs/limits.md` lists them for users.

// Some serve only optional features.
#![cfg_attr(not(feature = "language"), allow(dead_code))]

use std::ops::RangeInclusive;

// A model.

/// The most axes that a tensor can have.
pub(crate) const MAX_RANK: usize = 16;
/// The most elements of one tensor in one row. Kernels index with 32 bits.
pub(crate) const MAX_ELEMENTS: usize = 1 << 30;
/// The largest integer that a model computes with. `f32` holds the next, but also rounds 2²⁴ + 1 to it.
pub(crate) const MAX_WHOLE: usize = (1 << 24) - 1;
/// The versions of the standard operator set.
pub(crate) const OPSETS: RangeInclusive<i64> = 6..=29;
/// The most bindings of lengths that one solver, trainer or predictor keeps compiled.
pub(crate) const MAX_VARIANTS: usize = 8;
/// The most bytes of an ONNX file. It is protobuf's own limit.
pub(crate) const MAX_BYTES: usize = i32::MAX as usize;

/// The most bytes of a file of weights.
pub(crate) const MAX_WEIGHT_BYTES: u64 = 1 << 40;
/// The most nodes of a model with its functions inlined, and of the graph made from it.
pub(crate) const MAX_NODES: usize = 1_000_000;
/// The most bytes of the nodes that inlining makes, and of the names of the graph's nodes.
pub(crate) const MAX_EXPANSION_BYTES: usize = 1 << 28;
/// How deeply local functions can call each other.
pub(crate) const MAX_CALL_DEPTH: usize = 64;
/// The most elements of a constant computed at import. Larger ones are left to the device.
pub(crate) const MAX_FOLDED: usize = 1 << 16;
/// The same where a setting or a cast to integers needs the constant.
pub(crate) const MAX_EVALUATED: usize = 1 << 22;
/// The most elements of all the constants computed at import.
pub(crate) const MAX_FOLDED_IN_ALL: usize = 1 << 24;
/// The greatest `depth` of a recipe.
pub(crate) const MAX_RECIPE_DEPTH: usize = 10_000;
/// The most weights of a recipe, in all: the 2 GiB that an ONNX file can hold.
pub(crate) const MAX_RECIPE_WEIGHTS: usize = 1 << 29;
/// The most layers of a language model.
pub(crate) const MAX_DECODER_LAYERS: usize = 1024;
/// The most values in a GGUF file's notes, and the most bytes of one.
pub(crate) const MAX_GGUF_NOTES: usize = 1 << 22;

// Data.

/// The largest file.
pub(crate) const MAX_FILE_BYTES: u64 = 8 << 30;
/// The most that a gzipped file or a member of an `.npz` may unpack to.
pub(crate) const MAX_UNPACKED_BYTES: u64 = 4 << 30;
/// The largest table or image file. Text takes several times its size in memory.
pub(crate) const MAX_TABLE_BYTES: usize = 1 << 30;
/// The most columns in a table.
pub(crate) const MAX_COLUMNS: usize = 1 << 20;
/// The most numbers that a column of text becomes, over all its rows.
pub(crate) const MAX_CATEGORY_CELLS: usize = 1 << 29;
/// The most elements in an array, over all its rows.
pub(crate) const MAX_ARRAY_ELEMENTS: usize = 1 << 31;
/// The most axes of an array.
pub(crate) const MAX_ARRAY_RANK: usize = 8;
/// The longest `.npy` header, which is NumPy's own limit too.
pub(crate) const MAX_HEADER_BYTES: usize = 10_000;
/// The most pixels in an image.
pub(crate) const MAX_PIXELS: u64 = 1 << 27;
/// The longest side that an image can be brought to.
pub(crate) const MAX_IMAGE_SIDE: usize = 1 << 14;
