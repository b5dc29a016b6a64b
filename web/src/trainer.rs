//! Training and inference.

use js_sys::Promise;
use wasm_bindgen::prelude::*;

use crate::arrays::{arrays_of, batch_of, tensors};
use crate::model::Model;
use crate::turns::Turns;
use crate::{Data, Device, Options, Result, Training, keywords_of, options_of, plain, thrown};

/// A model being trained on a device. A step is only queued; `progress` waits for the steps.
#[wasm_bindgen]
pub struct Trainer(Turns<nilgrad::Trainer>);

#[wasm_bindgen]
impl Trainer {
    #[wasm_bindgen(constructor)]
    pub fn new(device: &Device, model: &Model, options: &Options, training: &Training) -> Result<Trainer> {
        let training = keywords_of(training)?.training().map_err(thrown)?;
        let trainer = nilgrad::Trainer::new(&device.0, &model.0, &options_of(options)?, &training);
        Ok(Self(Turns::new(trainer.map_err(thrown)?)))
    }

    /// Queues a step on this batch.
    #[wasm_bindgen(unchecked_return_type = "Promise<void>")]
    pub fn step(&self, inputs: &Data, targets: &Data) -> Promise {
        self.0.take(batch_of(inputs, targets), async |trainer, (inputs, targets)| {
            done(trainer.step_named(&inputs, &targets))
        })
    }

    /// Queues a batch's gradients, which the next step applies with its own. It needs the setting `accumulate`.
    #[wasm_bindgen(unchecked_return_type = "Promise<void>")]
    pub fn accumulate(&self, inputs: &Data, targets: &Data) -> Promise {
        self.0.take(batch_of(inputs, targets), async |trainer, (inputs, targets)| {
            done(trainer.accumulate(inputs, targets))
        })
    }

    /// Keeps a data set for `stepOnSample`: on the device, if it fits.
    #[wasm_bindgen(js_name = loadData, unchecked_return_type = "Promise<void>")]
    pub fn load_data(&self, inputs: &Data, targets: &Data) -> Promise {
        self.0.take(batch_of(inputs, targets), async |trainer, (inputs, targets)| {
            done(trainer.load_named_data(&inputs, &targets))
        })
    }

    /// Queues a step on `count` rows of that data, drawn at random. Give each step a `seed` of its own.
    #[wasm_bindgen(js_name = stepOnSample, unchecked_return_type = "Promise<void>")]
    pub fn step_on_sample(&self, count: usize, seed: u32) -> Promise {
        self.0.take(Ok((count, seed)), async |trainer, (count, seed)| {
            done(trainer.step_on_sample(count, seed.into()))
        })
    }

    /// Waits for the queued steps, and reports on those since it was last called.
    #[wasm_bindgen(unchecked_return_type = "Promise<Progress>")]
    pub fn progress(&self) -> Promise {
        self.0.take(Ok(()), async |trainer, ()| plain(&trainer.progress_async().await.map_err(thrown)?))
    }

    /// The loss and the accuracy on data of any size.
    #[wasm_bindgen(unchecked_return_type = "Promise<Evaluation>")]
    pub fn evaluate(&self, inputs: &Data, targets: &Data) -> Promise {
        self.0.take(batch_of(inputs, targets), async |trainer, (inputs, targets)| {
            plain(&trainer.evaluate_async(&inputs, &targets).await.map_err(thrown)?)
        })
    }

    /// A predictor for `batch` rows at once. It reads the weights that this trainer updates.
    #[wasm_bindgen(unchecked_return_type = "Promise<Predictor>")]
    pub fn predictor(&self, batch: usize) -> Promise {
        self.0.take(Ok(batch), async |trainer, batch| Ok(Predictor::of(trainer.predictor(batch))?.into()))
    }

    /// The model with the present weights.
    #[wasm_bindgen(unchecked_return_type = "Promise<Model>")]
    pub fn model(&self) -> Promise {
        self.0
            .take(Ok(()), async |trainer, ()| Ok(Model(trainer.model_async().await.map_err(thrown)?).into()))
    }
}

fn done(outcome: nilgrad::Result<()>) -> Result<JsValue> {
    outcome.map(|()| JsValue::UNDEFINED).map_err(thrown)
}

/// A model compiled for inference.
#[wasm_bindgen]
pub struct Predictor(Turns<nilgrad::Predictor>);

#[wasm_bindgen]
impl Predictor {
    /// Compiles for `batch` rows at once. More are run in pieces.
    #[wasm_bindgen(constructor)]
    pub fn new(device: &Device, model: &Model, batch: usize) -> Result<Predictor> {
        Self::of(nilgrad::Predictor::new(&device.0, &model.0, batch))
    }

    /// Every output under its name.
    #[wasm_bindgen(unchecked_return_type = "Promise<Tensors>")]
    pub fn predict(&self, inputs: &Data) -> Promise {
        self.0.take(arrays_of(inputs), async |predictor, inputs| {
            tensors(predictor.predict_async(&inputs).await.map_err(thrown)?.iter())
        })
    }

    fn of(made: nilgrad::Result<nilgrad::Predictor>) -> Result<Self> {
        Ok(Self(Turns::new(made.map_err(thrown)?)))
    }
}
