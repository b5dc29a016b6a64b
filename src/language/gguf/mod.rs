//! GGUF, the format of llama.cpp, as its specification in the repository ggml-org/ggml has it.

mod family;
mod file;
mod tokenizer;
mod write;

use std::path::Path;

use anyhow::Result;

use super::model::{Contents, ModelForm};
pub(super) use family::network;
pub(super) use file::GgufFile;
pub(super) use write::{write_adapters, write_merged};

pub(super) fn read(path: &Path) -> Result<Contents> {
    let file = GgufFile::open(path)?;
    let (decoder, weights) = network(&file)?;
    let codec = tokenizer::codec(&file.notes)?;
    Ok(Contents { decoder, weights, codec, form: ModelForm::Gguf(file) })
}
