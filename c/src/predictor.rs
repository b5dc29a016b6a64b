//! Inference.

use nilgrad::Predictor;

use crate::arguments::{Text, required};
use crate::arrays::{NilgradArray, NilgradArrays, given_arrays, returned_arrays};
use crate::device::NilgradDevice;
use crate::handle::Handle;
use crate::model::{NilgradModel, lock_model};
use crate::results::{create, create_view, free};
use crate::status::NilgradStatus;

/// A model compiled for inference.
pub struct NilgradPredictor(pub(crate) Handle<Predictor>);

/// Compiles a predictor. `settings` is a JSON object, such as {"batch": 256}. Larger inputs are run in pieces.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_predictor_new(
    device: Option<&NilgradDevice>,
    model: Option<&NilgradModel>,
    settings: Text,
    result: Option<&mut *mut NilgradPredictor>,
) -> NilgradStatus {
    create(result, || {
        let NilgradDevice { device, adopted } = required(device, "device")?;
        let model = lock_model(model)?.clone();
        let predictor = Predictor::with_options(device, &model, &settings.settings()?.inference()?)?;
        Ok(NilgradPredictor(Handle::new(predictor, adopted.clone())))
    })
}

/// Every output for these inputs, in the model's order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nilgrad_predictor_predict(
    predictor: Option<&NilgradPredictor>,
    inputs: *const NilgradArray,
    input_count: usize,
    result: Option<&mut *mut NilgradArrays>,
) -> NilgradStatus {
    create_view(result, || {
        let predictor = required(predictor, "predictor")?;
        // SAFETY: they are arguments from C.
        let inputs = unsafe { given_arrays(inputs, input_count, "inputs") }?;
        Ok(returned_arrays(predictor.0.lock()?.predict_named(&inputs)?))
    })
}

/// One array, "normals": for each row, the gradient of its first output value with respect to the input. It needs
/// the setting "normals".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nilgrad_predictor_normals(
    predictor: Option<&NilgradPredictor>,
    inputs: *const NilgradArray,
    input_count: usize,
    result: Option<&mut *mut NilgradArrays>,
) -> NilgradStatus {
    create_view(result, || {
        let predictor = required(predictor, "predictor")?;
        // SAFETY: they are arguments from C.
        let inputs = unsafe { given_arrays(inputs, input_count, "inputs") }?;
        Ok(returned_arrays([("normals", predictor.0.lock()?.normals(inputs)?)]))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_predictor_free(predictor: Option<Box<NilgradPredictor>>) {
    free(predictor);
}
