//! A language model, whichever form it came in.

use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::decoder::Decoder;
use super::source::{Download, Located, hub_name, locate};
use super::vocabulary::TextCodec;
use super::{folder, gguf, network};
use crate::base::{self, Error};
use crate::data::messages::typed;
use crate::graph::Parameter;
use crate::model::Model;

/// The length that an [outline](LanguageModel::outline) has by default.
const USUAL_LENGTH: usize = 2048;

/// A decoder with its weights, its tokenizer and its chat template. It displays as its name.
///
/// Clones share their data, so they are cheap.
#[derive(Clone)]
pub struct LanguageModel {
    name: String,
    pub(super) contents: Arc<Contents>,
    adapters: Option<PathBuf>,
}

pub(super) struct Contents {
    pub decoder: Decoder,
    pub weights: Vec<Parameter>,
    pub codec: TextCodec,
    pub form: ModelForm,
}

pub(super) enum ModelForm {
    Folder { folder: PathBuf, shards: Vec<PathBuf> },
    Gguf(gguf::GgufFile),
}

impl LanguageModel {
    /// Whether `name` is meant for one: a folder, a GGUF file, or `OWNER/NAME` on Hugging Face.
    pub fn is_named_by(name: impl AsRef<OsStr>) -> bool {
        let path = Path::new(&name);
        path.is_dir() || crate::data::has_extension(path, "gguf") || hub_name(name.as_ref()).is_some()
    }

    /// Reads one by such a name, or as `OWNER/NAME/FILE.gguf`. `report` follows any downloads.
    pub fn load(name: impl AsRef<OsStr>, report: impl FnMut(Download)) -> base::Result<Self> {
        let read = || {
            let contents = match locate(name.as_ref(), report)? {
                Located::Gguf(path) => gguf::read(&path)?,
                Located::Folder(mut files) => folder::read(&mut files)?,
            };
            let Contents { decoder, weights, codec, .. } = &contents;
            for Parameter { name, values } in weights {
                values.require_finite(&format!("the weight \"{name}\""))?;
            }
            // Some tokenizers have a few tokens more than their model, which no text of it holds.
            ensure!(
                codec.plain_count() <= decoder.vocabulary,
                "its tokenizer has {} tokens, but its embedding only {}",
                codec.plain_count(),
                decoder.vocabulary
            );
            Ok(contents)
        };
        let name = name.as_ref().to_string_lossy().into_owned();
        let contents = read().with_context(|| name.clone()).map_err(typed)?;
        Ok(Self { name, contents: Arc::new(contents), adapters: None })
    }

    /// For an [`Inspection`](crate::Inspection): the network of the model of this name, for rows of `length` tokens or
    /// else of 2,048. Of a folder it reads only `config.json`, so the weights have their sizes, but not their values.
    pub fn outline(
        name: impl AsRef<OsStr>,
        length: Option<usize>,
        report: impl FnMut(Download),
    ) -> base::Result<Model> {
        let read = || -> Result<_> {
            match locate(name.as_ref(), report)? {
                Located::Gguf(path) => gguf::network(&gguf::GgufFile::open(&path)?),
                Located::Folder(mut files) => folder::outline(&mut files),
            }
        };
        let (decoder, weights) =
            read().with_context(|| name.as_ref().display().to_string()).map_err(typed)?;
        let length = length.unwrap_or(USUAL_LENGTH.min(decoder.context));
        if length > decoder.context {
            return Err(Error::Options(format!("the model takes {} tokens, not {length}", decoder.context)));
        }
        let mut model = network::build(&decoder, &weights, length, false)?;
        model.set_lengths([(network::LENGTH, length)])?;
        Ok(model)
    }

    /// The same model with the adapters in this folder or file, from peft or from a [`ChatTask`](super::ChatTask).
    /// They are read when it is used.
    pub fn with_adapters(&self, path: impl Into<PathBuf>) -> Self {
        Self { adapters: Some(path.into()), ..self.clone() }
    }

    /// The files that it is read from.
    pub fn paths(&self) -> Vec<PathBuf> {
        match &self.contents.form {
            ModelForm::Gguf(file) => vec![file.path.clone()],
            ModelForm::Folder { folder, shards } => {
                [&folder::COMPANIONS.map(|name| folder.join(name))[..], shards].concat()
            }
        }
    }

    /// See [`network::build`].
    pub(super) fn network(&self, longest: usize, is_cached: bool) -> base::Result<Model> {
        let mut model = network::build(&self.contents.decoder, &self.contents.weights, longest, is_cached)?;
        if let Some(path) = &self.adapters {
            model.load_weights(path)?;
            if model.adapters().next().is_none() {
                return Err(Error::Data(format!("{} holds no adapters", path.display())));
            }
        }
        Ok(model)
    }
}

impl fmt::Display for LanguageModel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.name.fmt(f)
    }
}

impl fmt::Debug for LanguageModel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("LanguageModel").field("name", &self.name).finish_non_exhaustive()
    }
}
