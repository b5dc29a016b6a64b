//! The MODEL argument: an ONNX file, a recipe or a workload, and the flags that set its weights.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use nilgrad::Model;
use nilgrad::fit::ModelSource;
use nilgrad::language::LanguageModel;

use crate::downloads;

/// For `value_parser`. A path need not be Unicode.
pub fn source_parser() -> impl TypedValueParser<Value = ModelSource> {
    OsStringValueParser::new().try_map(ModelSource::parse)
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// A safetensors file whose tensors replace the model's parameters of the same names, or a file or folder of adapters
    #[arg(long, value_name = "FILE", requires = "model")]
    weights: Option<PathBuf>,
    /// The output that targets, a loss or a table refer to, where the model has several
    #[arg(long, value_name = "NAME", requires = "model")]
    output: Option<String>,
    /// A length that the model leaves open, where no data gives it; can be repeated
    #[arg(long, value_name = "NAME=N", value_parser = parse_length, requires = "model")]
    dim: Vec<(String, usize)>,
    /// Seeds what is random, such as a recipe's weights and the order of training
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

fn parse_length(text: &str) -> Result<(String, usize), &'static str> {
    let length = text
        .rsplit_once('=')
        .and_then(|(name, len)| Some((name.to_owned(), len.parse::<NonZeroUsize>().ok()?.get())));
    length.ok_or("write NAME=N, with a whole number from 1")
}

impl ModelFlags {
    /// A language model's network, with the sizes of its weights.
    pub fn outline(&self, name: &str) -> anyhow::Result<Model> {
        let length = self.dim.iter().rfind(|(name, _)| name == "length").map(|&(_, length)| length);
        let mut model = LanguageModel::outline(name, length, downloads::display())?;
        if self.dim.iter().any(|(name, _)| name != "length") {
            model.set_lengths(self.dim.iter().map(|(name, len)| (&**name, *len)))?;
        }
        self.weights.iter().try_for_each(|adapters| model.load_weights(adapters))?;
        Ok(model)
    }

    /// A language model, with any adapters.
    pub fn language_model(&self, name: &str) -> nilgrad::Result<LanguageModel> {
        let model = LanguageModel::load(name, downloads::display())?;
        Ok(self.weights.iter().fold(model, |model, adapters| model.with_adapters(adapters)))
    }

    /// The model that was named, with the weights, lengths and output that the flags give it.
    pub fn source(&self, named: &ModelSource) -> ModelSource {
        let mut source = named.clone();
        source.weights = self.weights.clone();
        source.seed = self.seed;
        source.lengths = self.dim.clone();
        source.output = self.output.clone();
        source
    }
}
