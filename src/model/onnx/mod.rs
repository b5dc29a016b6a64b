//! ONNX import and export.
//!
//! `read` decodes a file, and `import` orders its nodes and hands each to `lowering`. The `operators`
//! say what a node means in terms of `rows`, which keeps track of the batch.

pub(crate) mod attribute;
mod call;
pub(crate) mod edit;
pub(crate) mod export;
mod fold;
pub(crate) mod import;
mod inline;
pub(crate) mod lowering;
pub(crate) mod operators;
mod order;
pub(crate) mod proto;
pub(crate) mod read;
pub(crate) mod rows;
pub(crate) mod summary;
pub(crate) mod tensor;
#[cfg(test)]
pub(crate) mod tests;
mod tidy;
mod value;
pub(crate) mod weights;

/// Lists names in a message: the first few, and how many more there are.
pub(crate) fn quoted<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    const SHOWN: usize = 12;
    let mut names = names.into_iter();
    let shown: Vec<String> = names.by_ref().take(SHOWN).map(|name| format!("\"{name}\"")).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
