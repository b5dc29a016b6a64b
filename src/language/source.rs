//! Where a language model's files come from.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

#[cfg(feature = "hub")]
use super::hub::Repository;

/// How far a file has come from Hugging Face.
#[derive(Clone, Copy, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Download<'a> {
    /// Its name.
    pub file: &'a str,
    /// Its bytes so far.
    pub done: u64,
    /// All its bytes, if the server tells.
    pub size: Option<u64>,
}

pub(super) enum Located<'a> {
    Gguf(PathBuf),
    Folder(ModelFiles<'a>),
}

/// The files of a folder as transformers saves it, which may still be on Hugging Face.
pub(super) struct ModelFiles<'a> {
    pub folder: PathBuf,
    fetch: Fetch<'a>,
}

/// Makes a file appear in the folder, if the model has it.
type Fetch<'a> = Box<dyn FnMut(&str) -> Result<()> + 'a>;

impl ModelFiles<'_> {
    pub fn find(&mut self, name: &str) -> Result<Option<PathBuf>> {
        (self.fetch)(name)?;
        Ok(Some(self.folder.join(name)).filter(|path| path.exists()))
    }

    pub fn require(&mut self, name: &str) -> Result<PathBuf> {
        self.find(name)?.with_context(|| format!("it has no {name}"))
    }
}

/// The repository of `OWNER/NAME`, and the file of `OWNER/NAME/FILE.gguf`. The owner must not be a folder here, or a
/// mistyped path would go to the network.
pub(super) fn hub_name(name: &OsStr) -> Option<(String, Option<&str>)> {
    let is_plain = |part: &&str| {
        part.starts_with(char::is_alphanumeric)
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let parts = Some(Vec::from_iter(name.to_str()?.split('/'))).filter(|parts| parts.iter().all(is_plain))?;
    let is_file = |part: &str| [".onnx", ".gguf", ".safetensors"].iter().any(|ending| part.ends_with(ending));
    match parts[..] {
        [owner, ..] if Path::new(owner).exists() => None,
        [owner, model] if !is_file(model) => Some((format!("{owner}/{model}"), None)),
        [owner, model, file] if crate::data::has_extension(Path::new(file), "gguf") => {
            Some((format!("{owner}/{model}"), Some(file)))
        }
        _ => None,
    }
}

pub(super) fn locate<'a>(name: &OsStr, report: impl FnMut(Download) + 'a) -> Result<Located<'a>> {
    let path = Path::new(name);
    match hub_name(name) {
        Some((repository, file)) => on_hub(&repository, file, report),
        None if path.is_dir() => {
            Ok(Located::Folder(ModelFiles { folder: path.to_owned(), fetch: Box::new(|_| Ok(())) }))
        }
        None if path.exists() => Ok(Located::Gguf(path.to_owned())),
        None => bail!("there is no such folder or GGUF file, and a name on Hugging Face is OWNER/NAME"),
    }
}

#[cfg(feature = "hub")]
fn on_hub<'a>(name: &str, file: Option<&str>, mut report: impl FnMut(Download) + 'a) -> Result<Located<'a>> {
    let repository = Repository::open(name, file.unwrap_or("config.json"))?;
    let folder = repository.snapshot();
    let mut files = ModelFiles { folder, fetch: Box::new(move |name| repository.fetch(name, &mut report)) };
    Ok(match file {
        Some(file) => Located::Gguf(files.require(file)?),
        None => Located::Folder(files),
    })
}

#[cfg(not(feature = "hub"))]
fn on_hub<'a>(_: &str, _: Option<&str>, _: impl FnMut(Download)) -> Result<Located<'a>> {
    bail!("there is no such folder, and this nilgrad was built without the feature hub, which downloads")
}
