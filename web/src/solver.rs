//! Gradients, their check and their audit.

use futures_intrusive::sync::LocalMutex;
use nilgrad::{Audit, AuditPage};
use wasm_bindgen::prelude::*;

use crate::arrays::{arrays_of, tensors};
use crate::model::Model;
use crate::{Device, Result, object, options_of, plain, thrown};

/// A model compiled for a device. It takes its own copy of the weights.
#[wasm_bindgen]
pub struct Solver(LocalMutex<nilgrad::Solver>);

#[wasm_bindgen]
impl Solver {
    /// With a batch, it compiles for data like that, and not for the model's own lengths.
    #[wasm_bindgen(constructor)]
    pub fn new(
        device: &Device,
        model: &Model,
        #[wasm_bindgen(unchecked_param_type = "Options")] options: &JsValue,
        #[wasm_bindgen(unchecked_optional_param_type = "Data")] inputs: &JsValue,
        #[wasm_bindgen(unchecked_optional_param_type = "Data")] targets: &JsValue,
    ) -> Result<Solver> {
        let options = options_of(options)?;
        let solver = match inputs.is_undefined() {
            true => nilgrad::Solver::new(&device.0, &model.0, &options),
            false => nilgrad::Solver::for_batch(
                &device.0,
                &model.0,
                &options,
                &arrays_of(inputs)?,
                &arrays_of(targets)?,
            ),
        };
        Ok(Self(LocalMutex::new(solver.map_err(thrown)?, true)))
    }

    /// The loss, and each gradient under its parameter's name.
    #[wasm_bindgen(unchecked_return_type = "{ loss: number; gradients: Tensors }")]
    pub async fn gradients(
        &self,
        #[wasm_bindgen(unchecked_param_type = "Data")] inputs: JsValue,
        #[wasm_bindgen(unchecked_param_type = "Data")] targets: JsValue,
    ) -> Result<JsValue> {
        let (inputs, targets) = (arrays_of(&inputs)?, arrays_of(&targets)?);
        let found = self.0.lock().await.gradients_async(&inputs, &targets).await.map_err(thrown)?;
        object([("loss", found.loss().into()), ("gradients", tensors(found.iter())?)])
    }

    /// Compares the loss and every gradient with the same sweeps on the CPU in f64.
    #[wasm_bindgen(unchecked_return_type = "Check")]
    pub async fn check(
        &self,
        #[wasm_bindgen(unchecked_param_type = "Data")] inputs: JsValue,
        #[wasm_bindgen(unchecked_param_type = "Data")] targets: JsValue,
    ) -> Result<JsValue> {
        let (inputs, targets) = (arrays_of(&inputs)?, arrays_of(&targets)?);
        plain(&self.0.lock().await.check_async(&inputs, &targets).await.map_err(thrown)?)
    }

    /// Runs the last batch again, and reads back the loss alone. This is the step to time.
    pub async fn repeat(&self) -> Result<f32> {
        self.0.lock().await.repeat_async().await.map_err(thrown)
    }
}

/// Where a model's gradient goes for one batch: the figures, and a page of charts whose heading is `title`.
#[wasm_bindgen(unchecked_return_type = "{ figures: Audit; html: string }")]
pub async fn audit(
    device: &Device,
    model: &Model,
    #[wasm_bindgen(unchecked_param_type = "Options")] options: JsValue,
    #[wasm_bindgen(unchecked_param_type = "Data")] inputs: JsValue,
    #[wasm_bindgen(unchecked_param_type = "Data")] targets: JsValue,
    title: Option<String>,
) -> Result<JsValue> {
    let (options, inputs, targets) = (options_of(&options)?, arrays_of(&inputs)?, arrays_of(&targets)?);
    let model = model.0.bound_to(&inputs).map_err(thrown)?;
    let audit = Audit::new_async(&device.0, &model, &options, &inputs, &targets).await.map_err(thrown)?;
    let run = [format!("Device: {}", device.0.info()), format!("Loss: {:?} ({})", audit.loss, options.loss)];
    let html = AuditPage::new(&audit, &model, None).html(title.as_deref().unwrap_or("a model"), &run);
    object([("figures", plain(&audit)?), ("html", html.into())])
}
