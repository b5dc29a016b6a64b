//! nilgrad for JavaScript. Each call converts its arguments, and makes one call into the library.

mod arrays;
mod model;
mod solver;
mod trainer;
mod turns;

use js_sys::{JSON, JsString, Object, Reflect};
use wasm_bindgen::prelude::*;

type Result<T> = std::result::Result<T, JsValue>;

#[wasm_bindgen(typescript_custom_section)]
const TYPES: &str = include_str!("types.d.ts");

/// Arguments, which `types.d.ts` describes.
#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(typescript_type = "Data")]
    pub type Data;
    #[wasm_bindgen(typescript_type = "Options")]
    pub type Options;
    #[wasm_bindgen(typescript_type = "Training")]
    pub type Training;
}

/// A panic would otherwise say only "unreachable".
#[wasm_bindgen(start, private)]
fn start() {
    std::panic::set_hook(Box::new(|panic| wasm_bindgen::throw_str(&format!("nilgrad {panic}"))));
}

/// nilgrad's version, such as `1.2.3`.
#[wasm_bindgen]
pub fn version() -> String {
    env!("CARGO_PKG_VERSION").to_owned()
}

/// Where gradients are computed.
#[wasm_bindgen]
pub struct Device(nilgrad::Device);

#[wasm_bindgen]
impl Device {
    /// The browser's WebGPU adapter. It fails if there is none.
    pub async fn gpu() -> Result<Device> {
        nilgrad::Device::gpu_async().await.map(Self).map_err(thrown)
    }

    /// The CPU path, on the caller's thread.
    pub fn cpu() -> Device {
        Self(nilgrad::Device::cpu())
    }

    #[wasm_bindgen(getter, unchecked_return_type = "DeviceInfo")]
    pub fn info(&self) -> Result<JsValue> {
        plain(self.0.info())
    }
}

/// An `Error` with the library's message.
fn thrown(error: impl std::error::Error) -> JsValue {
    JsError::from(error).into()
}

/// A value as JSON would give it.
fn plain(value: &impl serde::Serialize) -> Result<JsValue> {
    JSON::parse(&serde_json::to_string(value).map_err(thrown)?)
}

fn object<const N: usize>(fields: [(&str, JsValue); N]) -> Result<JsValue> {
    let object = Object::new();
    for (key, value) in fields {
        Reflect::set(&object, &key.into(), &value)?;
    }
    Ok(object.into())
}

/// The JSON of some settings. It has no NaN or infinity, and would make them `null`, which means a default.
fn json(given: &JsValue) -> Result<String> {
    let mut finite = |key: JsString, value: JsValue| match value.as_f64() {
        Some(number) if !number.is_finite() => Err(JsError::new(&format!("the setting {key} is {number}"))),
        _ => Ok(Some(value)),
    };
    Ok(JSON::stringify_with_replacer_func(given, &mut finite, None)?
        .as_string()
        .unwrap_or_else(|| "{}".to_owned()))
}

fn keywords_of(given: &JsValue) -> Result<nilgrad::Keywords> {
    nilgrad::Keywords::new(&json(given)?).map_err(thrown)
}

fn options_of(given: &JsValue) -> Result<nilgrad::Options> {
    keywords_of(given)?.options().map_err(thrown)
}
