//! A network and its weights.

use js_sys::{Map, Uint8Array};
use nilgrad::fit::ModelSource;
use nilgrad::{Builder, HashGrid, Inspection};
use wasm_bindgen::prelude::*;

use crate::arrays::{arrays_of, tensors};
use crate::{Data, Options, Result, options_of, plain, thrown};

/// A network and its weights.
#[wasm_bindgen]
pub struct Model(pub(crate) nilgrad::Model);

#[wasm_bindgen]
impl Model {
    /// Reads an ONNX file, with any side files of weights under their names.
    #[wasm_bindgen(js_name = fromOnnx)]
    pub fn from_onnx(
        bytes: &[u8],
        #[wasm_bindgen(js_name = sideFiles, unchecked_optional_param_type = "Map<string, Uint8Array>")]
        side_files: Option<Map>,
    ) -> Result<Model> {
        let mut files = Vec::new();
        side_files.unwrap_or_default().for_each(&mut |bytes, name| {
            files.push((name.as_string().unwrap_or_default(), Uint8Array::new(&bytes).to_vec()));
        });
        let files = Vec::from_iter(files.iter().map(|(name, bytes)| (&name[..], &bytes[..])));
        nilgrad::Model::from_onnx_with(bytes, &files).map(Self).map_err(thrown)
    }

    /// Builds a recipe such as `mlp:64,64,inputs=2,outputs=3`, or a workload such as `tiny`.
    #[wasm_bindgen(js_name = fromRecipe)]
    pub fn from_recipe(recipe: &str) -> Result<Model> {
        let source = ModelSource::parse(recipe).map_err(thrown)?;
        if source.is_file() {
            return Err(JsError::new(&format!(
                "\"{recipe}\" is no recipe or workload; see Model.fromOnnx for a file"
            ))
            .into());
        }
        source.load().map(Self).map_err(thrown)
    }

    /// A function on the unit square or cube: a hash grid with up to `resolution` cells a side, and two layers of 64.
    pub fn field(inputs: usize, outputs: usize, resolution: usize) -> Result<Model> {
        let mut b = Builder::new(0);
        let place = b.input("input", &[inputs]);
        let mut x = b.hash_grid("grid", place, &HashGrid::new(resolution));
        for name in ["fc1", "fc2"] {
            x = b.linear(name, x, 64);
            x = b.relu(x);
        }
        let y = b.linear("fc3", x, outputs);
        b.finish(y).map(Self).map_err(thrown)
    }

    /// One self-contained ONNX file.
    #[wasm_bindgen(js_name = toOnnx, unchecked_return_type = "Uint8Array<ArrayBuffer>")]
    pub fn to_onnx(&self) -> Result<Vec<u8>> {
        self.0.to_onnx().map_err(thrown)
    }

    #[wasm_bindgen(unchecked_return_type = "Summary")]
    pub fn summary(&self) -> Result<JsValue> {
        plain(&self.0.summary())
    }

    #[wasm_bindgen(unchecked_return_type = "Tensors")]
    pub fn parameters(&self) -> Result<JsValue> {
        tensors(self.0.parameters())
    }

    /// The same model, with the other outputs left out of all that is computed.
    #[wasm_bindgen(js_name = withOutputs)]
    pub fn with_outputs(&self, names: Vec<String>) -> Result<Model> {
        let mut model = self.0.clone();
        model.keep_outputs(&Vec::from_iter(names.iter().map(String::as_str))).map_err(thrown)?;
        Ok(Self(model))
    }

    /// The sweeps that a solver would run, for inputs like these if there are any. It needs no device.
    /// Of several outputs, it follows the first that suits the loss; `withOutputs` chooses another.
    #[wasm_bindgen(unchecked_return_type = "Inspection")]
    pub fn inspect(&self, options: &Options, inputs: Option<Data>) -> Result<JsValue> {
        let model = match inputs {
            None => self.0.clone(),
            Some(inputs) => self.0.bound_to(&arrays_of(&inputs)?).map_err(thrown)?,
        };
        plain(&Inspection::new(&model, &options_of(options)?).map_err(thrown)?)
    }
}
