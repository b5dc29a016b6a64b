//! The forward pass alone.

use crate::backend::device::Device;
use crate::backend::executable::Executable;
use crate::backend::store::Store;
use crate::base::wait::blocking;
use crate::base::{Array, Arrays, Error, Result};
use crate::engine::inference::{Inference, InferenceExtras};
use crate::engine::key::Key;
use crate::engine::options::Options;
use crate::engine::variants::{Compile, Variant, Variants};
use crate::model::Model;
use crate::program::banks::Placement;
use crate::system::batch::accept_inputs;
use crate::system::loss::Loss;

/// A model compiled for inference. It keeps no activations, and so takes little memory.
pub struct Predictor {
    pub(crate) variants: Variants<Inference>,
}

impl Compile for Inference {
    /// For a predictor that follows a trainer: the weights that it reads elsewhere than the trainer's steps do.
    type Setup = Option<Placement>;

    fn compile(
        Variants { store, setup, .. }: &Variants<Self>,
        options: &Options,
        key: &Key,
    ) -> Result<(Self, Executable)> {
        let extras = InferenceExtras { normals: options.normals, replaced: setup.as_ref() };
        Self::compile(store, &key.graph, key.graph.rows_for(options.batch), options.constraints(), extras)
    }
}

impl Predictor {
    /// Compiles for up to `batch` rows at once. Larger inputs are run in pieces.
    pub fn new(device: &Device, model: &Model, batch: usize) -> Result<Self> {
        Self::with_options(device, model, &Options::new(Loss::Mse, batch))
    }

    /// Like [`Predictor::new`], with the options' `batch`, `kernels_for`, `fusion`, `specialize`, `precision`,
    /// `quantize`, `memory_limit` and `normals`.
    pub fn with_options(device: &Device, model: &Model, options: &Options) -> Result<Self> {
        Self::bound_to(&Store::new(device), model, options, None)
    }

    /// One that `follows` a trainer finds all its weights in that trainer's store.
    pub(super) fn bound_to(
        store: &Store,
        model: &Model,
        options: &Options,
        follows: Option<Placement>,
    ) -> Result<Self> {
        options.validate()?;
        let key = Key::new(model.graph(options.batch)?, Vec::new());
        let frozen = Options {
            parameter_gradients: false,
            parameters: Vec::new(),
            last_layers: None,
            ..options.clone()
        };
        key.hold(store, &frozen, |_| follows.is_none())?;
        Ok(Self { variants: Variants::new(Some(model.clone()), store.clone(), options, follows, key)? })
    }

    /// The model's output for each row of `input`; of several outputs, the first.
    pub fn predict(&mut self, input: &Array) -> Result<Array> {
        Ok(blocking(self.outputs(&input.into()))?.swap_remove(0))
    }

    /// Every output under its name, for a model with any number of inputs.
    pub fn predict_named(&mut self, inputs: &Arrays) -> Result<Arrays> {
        blocking(self.predict_async(inputs))
    }

    /// [`predict_named`](Self::predict_named) as a future, for [a browser](crate#in-a-browser).
    pub async fn predict_async(&mut self, inputs: &Arrays) -> Result<Arrays> {
        let outputs = self.outputs(inputs).await?;
        Ok(self.variants.current().key.graph.output_names().into_iter().zip(outputs).collect())
    }

    /// The normals: for each row, the gradient of its first output value with respect to that row of the input. They
    /// need [`Options::normals`].
    pub fn normals(&mut self, inputs: impl Into<Arrays>) -> Result<Array> {
        if !self.variants.options.normals {
            return Err(Error::Options("the normals need Options::normals".to_owned()));
        }
        Ok(blocking(self.outputs(&inputs.into()))?.pop().expect("they follow the outputs"))
    }

    async fn outputs(&mut self, inputs: &Arrays) -> Result<Vec<Array>> {
        let (graph, inputs) = self.variants.graph_for(inputs)?;
        let rows = accept_inputs(&graph, &inputs)?;
        let Variant { code, executable, .. } =
            self.variants.select(Key::new(graph, Vec::new()), &inputs, rows)?;
        let outputs = code.run(executable, &inputs, rows).await?;
        self.variants.explain_nan(&outputs, &inputs, rows).await?;
        Ok(outputs)
    }
}

impl std::fmt::Debug for Predictor {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Predictor").finish_non_exhaustive()
    }
}
