//! Writes a whole model with its adapters merged, in the form that it came in, one weight at a time.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::folder::{COMPANIONS, SINGLE};
use super::gguf;
use super::model::{Contents, ModelForm};
use crate::base::file::write_with;
use crate::base::limits::MAX_WEIGHT_BYTES;
use crate::base::mapped::{self, Sources};
use crate::base::{Array, safetensors};
use crate::model::Model;
use crate::model::onnx::proto::TensorProto;
use crate::model::onnx::weights;

const GGUF_FILE: &str = "model.gguf";

/// Those in a folder that are parts of some model.
pub(super) fn model_files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let names = COMPANIONS.into_iter().chain([GGUF_FILE, SINGLE]);
    names.map(|name| folder.join(name)).filter(|path| path.exists())
}

/// Each file of the model, with its place in the folder `out`.
pub(super) fn files(form: &ModelForm, out: &Path) -> Vec<(PathBuf, PathBuf)> {
    match form {
        ModelForm::Gguf(file) => vec![(file.path.clone(), out.join(GGUF_FILE))],
        ModelForm::Folder { folder, shards } => {
            let companions = COMPANIONS.iter().map(|name| folder.join(name)).filter(|path| path.exists());
            let placed = |path: PathBuf| (path.clone(), out.join(path.file_name().unwrap_or_default()));
            shards.iter().cloned().chain(companions).map(placed).collect()
        }
    }
}

/// The weight of this name with its adapter, if it has one.
pub(super) fn merged(model: &Model, name: &str) -> Option<Array> {
    let (adapter, factors) = model.adapters().find(|(adapter, _)| adapter.weight == name)?;
    Some(adapter.merged(model.parameter(name)?, factors))
}

/// Returns what to load as the model.
pub(super) fn write(contents: &Contents, model: &Model, out: &Path) -> Result<PathBuf> {
    let files = files(&contents.form, out);
    let shards = match &contents.form {
        ModelForm::Folder { shards, .. } => shards,
        ModelForm::Gguf(file) => {
            return gguf::write_merged(&files[0].1, file, &contents.decoder, model)
                .map(|()| files[0].1.clone());
        }
    };
    let sources = Sources::of(contents.weights.iter().map(|weight| weight.values.stored()));
    let targets = Vec::from_iter(files.iter().map(|(_, target)| &**target));
    write_with(&targets, |number, target| {
        let source = &files[number].0;
        if number >= shards.len() {
            return io::copy(&mut std::fs::File::open(source)?, target).map(drop);
        }
        copy_shard(source, model, target).map_err(|error| io::Error::other(format!("{error:#}")))?;
        sources.require_unchanged().map_err(io::Error::other)
    })?;
    Ok(out.to_owned())
}

/// A merged weight keeps its type, and so its place in the file.
fn copy_shard(path: &Path, model: &Model, target: &mut dyn Write) -> Result<()> {
    let bytes = mapped::read(path, MAX_WEIGHT_BYTES)?;
    let mut arrays = safetensors::arrays(&bytes)?;
    arrays.sort_by_key(|array| array.data.as_ptr());
    let (tensors, _) = weights::read(path)?;
    target.write_all(&bytes[..bytes.len() - arrays.iter().map(|array| array.data.len()).sum::<usize>()])?;
    for array in arrays {
        let stored = tensors.iter().find(|tensor| tensor.name == array.name);
        // The folder may have been given another model since this one was read.
        if let Some((stored, trained_on)) = stored.zip(model.parameter(&array.name)) {
            ensure!(stored.to_array()? == *trained_on, "{} has changed during the run", path.display());
        }
        match merged(model, &array.name) {
            Some(values) => {
                let mut tensor = TensorProto::clone(stored.context("a weight is no tensor")?);
                tensor.store_array(&values)?;
                target.write_all(&tensor.raw_data.unwrap_or_default())?;
            }
            None => target.write_all(array.data)?,
        }
        mapped::let_go(array.data);
    }
    Ok(Sources::of([&bytes[..]]).require_unchanged()?)
}
