//! A network and its weights.

use std::ffi::{c_char, c_void};
use std::sync::MutexGuard;

use nilgrad::fit::ModelSource;
use nilgrad::{Model, WgslOptions};

use crate::arguments::{Text, items, required};
use crate::arrays::{NilgradArray, NilgradArrays, given_parameter, returned_arrays};
use crate::bytes::{NilgradBytes, bytes, json};
use crate::handle::Handle;
use crate::results::{Backed, create, create_view, free, free_view};
use crate::status::{Failure, NilgradStatus, Result, c_string, call};

/// A network and its weights. Changing it does not change what has been made from it.
pub struct NilgradModel(Handle<Model>);

impl From<Model> for NilgradModel {
    fn from(model: Model) -> Self {
        Self(Handle::new(model, None))
    }
}

pub(crate) fn lock_model(model: Option<&NilgradModel>) -> Result<MutexGuard<'_, Model>> {
    required(model, "model")?.0.lock()
}

/// Reads an ONNX file, and any side files of weights in its folder.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_model_load(path: Text, result: Option<&mut *mut NilgradModel>) -> NilgradStatus {
    create(result, || Ok(Model::load(path.path()?)?.into()))
}

/// Reads the `size` bytes of an ONNX file that has no side files.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nilgrad_model_from_onnx(
    data: *const c_void,
    size: usize,
    result: Option<&mut *mut NilgradModel>,
) -> NilgradStatus {
    create(result, || {
        // SAFETY: by the header's contract, there are `size` bytes.
        let data = unsafe { items(data.cast::<u8>(), size, "data") }?;
        Ok(Model::from_onnx(data)?.into())
    })
}

/// Builds a recipe such as "mlp:64,64,inputs=2,outputs=3", with weights drawn from `seed`.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_model_from_recipe(
    recipe: Text,
    seed: u64,
    result: Option<&mut *mut NilgradModel>,
) -> NilgradStatus {
    create(result, || {
        let recipe = recipe.required("recipe")?;
        let mut source = ModelSource::parse(recipe)?;
        if source.is_file() {
            return Err(Failure::argument(format!(
                "\"{recipe}\" is no recipe; nilgrad_model_load reads a file"
            )));
        }
        source.seed = seed;
        Ok(source.load()?.into())
    })
}

/// Writes an ONNX file. A failure leaves an existing file as it was.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_model_save(model: Option<&NilgradModel>, path: Text) -> NilgradStatus {
    call(|| Ok(lock_model(model)?.save(path.path()?)?))
}

/// The bytes of a self-contained ONNX file.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_model_to_onnx(
    model: Option<&NilgradModel>,
    result: Option<&mut *mut NilgradBytes>,
) -> NilgradStatus {
    create_view(result, || Ok(bytes(lock_model(model)?.to_onnx()?)))
}

/// Writes the parameters and batch norm's statistics as safetensors.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_model_save_weights(model: Option<&NilgradModel>, path: Text) -> NilgradStatus {
    call(|| Ok(lock_model(model)?.save_weights(path.path()?)?))
}

/// Replaces weights by those of such a file, or adds adapters from peft. A failure leaves the model as it was.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_model_load_weights(model: Option<&NilgradModel>, path: Text) -> NilgradStatus {
    call(|| Ok(lock_model(model)?.load_weights(path.path()?)?))
}

/// What the model is made of, as a JSON object.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_model_summary(
    model: Option<&NilgradModel>,
    result: Option<&mut *mut NilgradBytes>,
) -> NilgradStatus {
    create_view(result, || Ok(json(&lock_model(model)?.summary())))
}

/// The parameters, in the file's order.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_model_parameters(
    model: Option<&NilgradModel>,
    result: Option<&mut *mut NilgradArrays>,
) -> NilgradStatus {
    create_view(result, || {
        Ok(returned_arrays(lock_model(model)?.parameters().map(|(name, array)| (name, array.clone()))))
    })
}

/// Replaces the parameter that has the array's name, by finite values of the same shape.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_model_set_parameter(
    model: Option<&NilgradModel>,
    parameter: Option<&NilgradArray>,
) -> NilgradStatus {
    call(|| {
        let (name, values) = given_parameter(parameter)?;
        Ok(lock_model(model)?.set_parameter(name, values)?)
    })
}

/// Sets a length that the file leaves open, such as a sequence's. A frame takes data of that length. Host arrays of
/// other lengths still work, and are compiled for when they come.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_model_set_length(
    model: Option<&NilgradModel>,
    name: Text,
    length: usize,
) -> NilgradStatus {
    call(|| Ok(lock_model(model)?.set_lengths([(name.required("name")?, length)])?))
}

/// A model's forward pass as shader code.
#[repr(C)]
pub struct NilgradWgsl {
    /// Declarations to put before or after the app's own.
    pub source: *const c_char,
    /// What the function's storage buffer must hold.
    pub weights: *const c_void,
    /// In bytes.
    pub weights_size: usize,
}

/// Exports the forward pass for one row as the WGSL function PREFIXforward, which reads its weights at `group` and
/// `binding`. `normals` adds PREFIXnormal, and `half_weights` stores the weights in f16.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_model_to_wgsl(
    model: Option<&NilgradModel>,
    prefix: Text,
    group: u32,
    binding: u32,
    normals: bool,
    half_weights: bool,
    result: Option<&mut *mut NilgradWgsl>,
) -> NilgradStatus {
    create_view(result, || {
        let mut options = WgslOptions::default();
        options.normals = normals;
        options.half = half_weights;
        let wgsl = lock_model(model)?.to_wgsl_with(prefix.required("prefix")?, group, binding, options)?;
        let source = c_string(&wgsl.source);
        let weights = wgsl.bytes();
        let view = NilgradWgsl {
            source: source.as_ptr(),
            weights: weights.as_ptr().cast(),
            weights_size: weights.len(),
        };
        Ok(Backed::new(view, (source, weights)))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nilgrad_wgsl_free(wgsl: *mut NilgradWgsl) {
    // SAFETY: by the header's contract, the app frees only what nilgrad has returned, and only once.
    unsafe { free_view(wgsl) }
}

#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_model_free(model: Option<Box<NilgradModel>>) {
    free(model);
}
