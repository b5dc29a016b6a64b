//! Any bytes are refused as a model, or give one that can be saved and loaded again.
#![no_main]

use nilgrad::Model;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(model) = Model::from_onnx(bytes) {
        Model::from_onnx(&model.to_onnx().unwrap()).unwrap();
    }
});
