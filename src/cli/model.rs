//! The MODEL argument: an ONNX file, a recipe or a workload, and the flags that set its weights.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use nilgrad::fit::ModelSource;

/// For `value_parser`. A path need not be Unicode.
pub fn source_parser() -> impl TypedValueParser<Value = ModelSource> {
    OsStringValueParser::new().try_map(ModelSource::parse)
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// A safetensors file whose tensors replace the model's parameters of the same names
    #[arg(long, value_name = "FILE", requires = "model")]
    weights: Option<PathBuf>,
    /// Seeds what is random, such as a recipe's weights and the order of training
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

impl ModelFlags {
    /// The model that was named, with the weights that the flags give it.
    pub fn source(&self, named: &ModelSource) -> ModelSource {
        let mut source = named.clone();
        (source.weights, source.seed) = (self.weights.clone(), self.seed);
        source
    }
}
