//! Arrays between JavaScript, the library and files.

use js_sys::{Float32Array, Function, Map, Reflect};
use nilgrad::data::{self, Notices};
use nilgrad::{Array, Arrays};
use wasm_bindgen::prelude::*;

use crate::{Result, object, plain, thrown};

fn array_of(tensor: &JsValue) -> Result<Array> {
    let field = |key: &str| Reflect::get(tensor, &key.into()).ok();
    let shape =
        field("shape").and_then(|shape| serde_json::from_str::<Vec<usize>>(&crate::json(&shape).ok()?).ok());
    let values = field("values").and_then(|values| values.dyn_into::<Float32Array>().ok());
    let (Some(shape), Some(values)) = (shape, values) else {
        return Err(JsError::new("data must be a tensor, which is { shape: whole numbers, values: a Float32Array }, or a Map of tensors by name").into());
    };
    Array::new(shape, values.to_vec()).map_err(thrown)
}

/// From a `Data`.
pub fn arrays_of(given: &JsValue) -> Result<Arrays> {
    let Some(map) = given.dyn_ref::<Map>() else { return array_of(given).map(Arrays::from) };
    let entry = |key: Result<JsValue>| {
        let key = key?;
        Ok((
            key.as_string().ok_or_else(|| JsError::new("a tensor's name must be a string"))?,
            array_of(&map.get(&key))?,
        ))
    };
    map.keys().into_iter().map(entry).collect()
}

/// From the `Data` of the inputs and of the targets.
pub fn batch_of(inputs: &JsValue, targets: &JsValue) -> Result<(Arrays, Arrays)> {
    Ok((arrays_of(inputs)?, arrays_of(targets)?))
}

/// To `Tensors`.
pub fn tensors<'a>(arrays: impl Iterator<Item = (&'a str, &'a Array)>) -> Result<JsValue> {
    let map = Map::new();
    for (name, array) in arrays {
        let values = Float32Array::from(array.values());
        map.set(&name.into(), &object([("shape", plain(&array.shape())?), ("values", values.into())])?);
    }
    Ok(map.into())
}

/// Reads a data file: `.npy`, `.npz`, safetensors, IDX or a table of numbers, gzipped or not. Messages call it `name`.
/// An array that has no name in the file gets the empty one. `notice` is told what was skipped or assumed.
#[wasm_bindgen(js_name = readTensors, unchecked_return_type = "Tensors")]
pub fn read_tensors(
    bytes: &[u8],
    name: &str,
    #[wasm_bindgen(unchecked_optional_param_type = "(text: string) => void")] notice: Option<Function>,
) -> Result<JsValue> {
    let tell = move |text: &str| {
        notice.iter().for_each(|notice| drop(notice.call1(&JsValue::UNDEFINED, &text.into())))
    };
    tensors(data::parse_arrays(bytes, name, &Notices::new(tell)).map_err(thrown)?.iter())
}

/// The bytes of a safetensors file.
#[wasm_bindgen(js_name = toSafetensors, unchecked_return_type = "Uint8Array<ArrayBuffer>")]
pub fn to_safetensors(
    #[wasm_bindgen(unchecked_param_type = "Tensors")] tensors: &JsValue,
) -> Result<Vec<u8>> {
    data::to_safetensors(arrays_of(tensors)?.iter()).map_err(thrown)
}
