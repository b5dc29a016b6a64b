//! Devices and models. Neither changes: a method that would gives a new one.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::arrays::{Found, Given, found};
use crate::work::{json, work};

#[pyclass(frozen, weakref, from_py_object)]
#[derive(Clone)]
pub struct Device(pub nilgrad::Device);

#[pymethods]
impl Device {
    #[new]
    fn new(py: Python, name: String) -> PyResult<Self> {
        work(py, move || Ok(Self(nilgrad::Device::select(&name)?.with_cache())))
    }

    #[staticmethod]
    fn adapters(py: Python) -> PyResult<String> {
        work(py, || Ok(json(&nilgrad::Device::adapters())))
    }

    fn info(&self) -> String {
        json(self.0.info())
    }
}

#[pyclass(frozen, from_py_object)]
#[derive(Clone)]
pub struct Model(pub nilgrad::Model);

impl Model {
    fn work<T: Send + 'static>(
        &self,
        py: Python,
        task: impl FnOnce(nilgrad::Model) -> nilgrad::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let model = self.0.clone();
        work(py, move || task(model))
    }
}

#[pymethods]
impl Model {
    #[staticmethod]
    fn load(py: Python, path: PathBuf) -> PyResult<Self> {
        work(py, move || nilgrad::Model::load(path).map(Self))
    }

    #[staticmethod]
    fn from_onnx(py: Python, bytes: PyBackedBytes) -> PyResult<Self> {
        work(py, move || nilgrad::Model::from_onnx(&bytes).map(Self))
    }

    fn to_onnx(&self, py: Python) -> PyResult<Vec<u8>> {
        self.work(py, |model| model.to_onnx())
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        self.work(py, |model| model.save(path))
    }

    fn save_weights(&self, py: Python, path: PathBuf) -> PyResult<()> {
        self.work(py, |model| model.save_weights(path))
    }

    fn with_weights(&self, py: Python, path: PathBuf) -> PyResult<Self> {
        self.work(py, |mut model| model.load_weights(path).map(|()| Self(model)))
    }

    fn with_parameters(&self, py: Python, parameters: Given) -> PyResult<Self> {
        self.work(py, |mut model| {
            parameters.0.into_iter().try_for_each(|(name, values)| model.set_parameter(&name, values))?;
            Ok(Self(model))
        })
    }

    fn state_dict(&self, py: Python) -> PyResult<Found> {
        self.work(py, |model| model.state_dict().map(found))
    }

    /// The model with low-rank adapters, and their names.
    fn with_adapters(
        &self,
        py: Python,
        patterns: Vec<String>,
        rank: usize,
        alpha: f64,
        seed: u64,
    ) -> PyResult<(Self, Vec<String>)> {
        self.work(py, move |mut model| {
            let patterns = Vec::from_iter(patterns.iter().map(String::as_str));
            model.add_adapters(&patterns, rank, alpha, seed).map(|names| (Self(model), names))
        })
    }

    /// As JSON, and as text.
    fn summary(&self) -> (String, String) {
        (json(&self.0.summary()), self.0.summary().to_string())
    }
}
