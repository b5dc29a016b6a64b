//! Training and inference.

use futures_intrusive::sync::LocalMutex;
use wasm_bindgen::prelude::*;

use crate::arrays::{arrays_of, tensors};
use crate::model::Model;
use crate::{Device, Result, json, options_of, plain, settings, thrown};

/// A model being trained on a device. A step is only queued; `progress` waits for the steps.
#[wasm_bindgen]
pub struct Trainer(LocalMutex<nilgrad::Trainer>);

#[wasm_bindgen]
impl Trainer {
    #[wasm_bindgen(constructor)]
    pub fn new(
        device: &Device,
        model: &Model,
        #[wasm_bindgen(unchecked_param_type = "Options")] options: &JsValue,
        #[wasm_bindgen(unchecked_param_type = "Training")] training: &JsValue,
    ) -> Result<Trainer> {
        let training = settings::training(&json(training)?).map_err(thrown)?;
        let trainer = nilgrad::Trainer::new(&device.0, &model.0, &options_of(options)?, &training);
        Ok(Self(LocalMutex::new(trainer.map_err(thrown)?, true)))
    }

    /// Queues a step on this batch.
    pub async fn step(
        &self,
        #[wasm_bindgen(unchecked_param_type = "Data")] inputs: JsValue,
        #[wasm_bindgen(unchecked_param_type = "Data")] targets: JsValue,
    ) -> Result<()> {
        let (inputs, targets) = (arrays_of(&inputs)?, arrays_of(&targets)?);
        self.0.lock().await.step_named(&inputs, &targets).map_err(thrown)
    }

    /// Keeps a data set for `stepOnSample`: on the device, if it fits.
    #[wasm_bindgen(js_name = loadData)]
    pub async fn load_data(
        &self,
        #[wasm_bindgen(unchecked_param_type = "Data")] inputs: JsValue,
        #[wasm_bindgen(unchecked_param_type = "Data")] targets: JsValue,
    ) -> Result<()> {
        let (inputs, targets) = (arrays_of(&inputs)?, arrays_of(&targets)?);
        self.0.lock().await.load_named_data(&inputs, &targets).map_err(thrown)
    }

    /// Queues a step on `count` rows of that data, drawn at random. Give each step a `seed` of its own.
    #[wasm_bindgen(js_name = stepOnSample)]
    pub async fn step_on_sample(&self, count: usize, seed: u32) -> Result<()> {
        self.0.lock().await.step_on_sample(count, seed.into()).map_err(thrown)
    }

    /// Waits for the queued steps, and reports on those since it was last called.
    #[wasm_bindgen(unchecked_return_type = "Progress")]
    pub async fn progress(&self) -> Result<JsValue> {
        plain(&self.0.lock().await.progress_async().await.map_err(thrown)?)
    }

    /// The loss and the accuracy on data of any size.
    #[wasm_bindgen(unchecked_return_type = "Evaluation")]
    pub async fn evaluate(
        &self,
        #[wasm_bindgen(unchecked_param_type = "Data")] inputs: JsValue,
        #[wasm_bindgen(unchecked_param_type = "Data")] targets: JsValue,
    ) -> Result<JsValue> {
        let (inputs, targets) = (arrays_of(&inputs)?, arrays_of(&targets)?);
        plain(&self.0.lock().await.evaluate_async(&inputs, &targets).await.map_err(thrown)?)
    }

    /// A predictor for `batch` rows at once. It reads the weights that this trainer updates.
    pub async fn predictor(&self, batch: usize) -> Result<Predictor> {
        Predictor::of(self.0.lock().await.predictor(batch))
    }

    /// The model with the present weights.
    pub async fn model(&self) -> Result<Model> {
        self.0.lock().await.model_async().await.map(Model).map_err(thrown)
    }
}

/// A model compiled for inference.
#[wasm_bindgen]
pub struct Predictor(LocalMutex<nilgrad::Predictor>);

#[wasm_bindgen]
impl Predictor {
    /// Compiles for `batch` rows at once. More are run in pieces.
    #[wasm_bindgen(constructor)]
    pub fn new(device: &Device, model: &Model, batch: usize) -> Result<Predictor> {
        Self::of(nilgrad::Predictor::new(&device.0, &model.0, batch))
    }

    /// Every output under its name.
    #[wasm_bindgen(unchecked_return_type = "Tensors")]
    pub async fn predict(
        &self,
        #[wasm_bindgen(unchecked_param_type = "Data")] inputs: JsValue,
    ) -> Result<JsValue> {
        let inputs = arrays_of(&inputs)?;
        tensors(self.0.lock().await.predict_async(&inputs).await.map_err(thrown)?.iter())
    }

    fn of(made: nilgrad::Result<nilgrad::Predictor>) -> Result<Self> {
        Ok(Self(LocalMutex::new(made.map_err(thrown)?, true)))
    }
}
