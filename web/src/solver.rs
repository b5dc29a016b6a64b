//! Gradients, their check and their audit.

use js_sys::Promise;
use nilgrad::{Audit, AuditPage};
use wasm_bindgen::prelude::*;

use crate::arrays::{batch_of, tensors};
use crate::model::Model;
use crate::turns::{Turns, promise};
use crate::{Data, Device, Options, Result, object, options_of, plain, thrown};

/// A model compiled for a device.
#[wasm_bindgen]
pub struct Solver(Turns<nilgrad::Solver>);

#[wasm_bindgen]
impl Solver {
    /// With a batch, it compiles for data like that, and not for the model's own lengths.
    #[wasm_bindgen(constructor)]
    pub fn new(
        device: &Device,
        model: &Model,
        options: &Options,
        #[wasm_bindgen(unchecked_optional_param_type = "Data")] inputs: &JsValue,
        #[wasm_bindgen(unchecked_optional_param_type = "Data")] targets: &JsValue,
    ) -> Result<Solver> {
        let options = options_of(options)?;
        let solver = match inputs.is_undefined() {
            true => nilgrad::Solver::new(&device.0, &model.0, &options),
            false => {
                let (inputs, targets) = batch_of(inputs, targets)?;
                nilgrad::Solver::for_batch(&device.0, &model.0, &options, &inputs, &targets)
            }
        };
        Ok(Self(Turns::new(solver.map_err(thrown)?)))
    }

    /// The loss, and each gradient under its parameter's name.
    #[wasm_bindgen(unchecked_return_type = "Promise<{ loss: number; gradients: Tensors }>")]
    pub fn gradients(&self, inputs: &Data, targets: &Data) -> Promise {
        self.0.take(batch_of(inputs, targets), async |solver, (inputs, targets)| {
            let found = solver.gradients_async(&inputs, &targets).await.map_err(thrown)?;
            object([("loss", found.loss().into()), ("gradients", tensors(found.iter())?)])
        })
    }

    /// Compares the loss and every gradient with the same sweeps on the CPU in f64.
    #[wasm_bindgen(unchecked_return_type = "Promise<Check>")]
    pub fn check(&self, inputs: &Data, targets: &Data) -> Promise {
        self.0.take(batch_of(inputs, targets), async |solver, (inputs, targets)| {
            plain(&solver.check_async(&inputs, &targets).await.map_err(thrown)?)
        })
    }

    /// The schedule in use, for the last batch.
    #[wasm_bindgen(unchecked_return_type = "Promise<Schedule>")]
    pub fn schedule(&self) -> Promise {
        self.0.take(Ok(()), async |solver, ()| plain(&solver.statistics().schedule))
    }

    /// Runs the last batch again, and reads back the loss alone. This is the step to time.
    #[wasm_bindgen(unchecked_return_type = "Promise<number>")]
    pub fn repeat(&self) -> Promise {
        self.0.take(Ok(()), async |solver, ()| Ok(solver.repeat_async().await.map_err(thrown)?.into()))
    }
}

/// Where a model's gradient goes for one batch: the figures, and a page of charts whose heading is `title`.
#[wasm_bindgen(unchecked_return_type = "Promise<{ figures: Audit; html: string }>")]
pub fn audit(
    device: &Device,
    model: &Model,
    options: &Options,
    inputs: &Data,
    targets: &Data,
    title: Option<String>,
) -> Promise {
    let arguments = options_of(options).and_then(|options| Ok((options, batch_of(inputs, targets)?)));
    let device = device.0.clone();
    let model = model.0.clone();
    promise(arguments, async move |(options, (inputs, targets))| {
        let model = model.bound_to(&inputs).map_err(thrown)?;
        let audit = Audit::new_async(&device, &model, &options, &inputs, &targets).await.map_err(thrown)?;
        let run =
            [format!("Device: {}", device.info()), format!("Loss: {:?} ({})", audit.loss, options.loss)];
        let html = AuditPage::new(&audit, &model, None).html(title.as_deref().unwrap_or("a model"), &run);
        object([("figures", plain(&audit)?), ("html", html.into())])
    })
}
