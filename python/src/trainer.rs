//! Training on the device.

use std::path::PathBuf;

use nilgrad::Keywords;
use pyo3::prelude::*;

use crate::arrays::Given;
use crate::model::{Device, Model};
use crate::work::{Shared, json, work};

#[pyclass(frozen)]
pub struct Trainer(Shared<nilgrad::Trainer>);

#[pymethods]
impl Trainer {
    #[new]
    fn new(py: Python, device: Device, model: Model, settings: String) -> PyResult<Self> {
        work(py, move || {
            let (options, training) = Keywords::new(&settings)?.options_and_training()?;
            Ok(Self(Shared::new(nilgrad::Trainer::new(&device.0, &model.0, &options, &training)?)))
        })
    }

    fn step(&self, py: Python, inputs: Given, targets: Given) -> PyResult<()> {
        self.0.work(py, move |trainer| trainer.step_named(&inputs.0, &targets.0))
    }

    fn accumulate(&self, py: Python, inputs: Given, targets: Given) -> PyResult<()> {
        self.0.work(py, move |trainer| trainer.accumulate(inputs.0, targets.0))
    }

    fn load_data(&self, py: Python, inputs: Given, targets: Given) -> PyResult<()> {
        self.0.work(py, move |trainer| trainer.load_named_data(&inputs.0, &targets.0))
    }

    fn step_on(&self, py: Python, rows: Vec<usize>) -> PyResult<()> {
        self.0.work(py, move |trainer| trainer.step_on(&rows))
    }

    fn progress(&self, py: Python) -> PyResult<String> {
        self.0.work(py, |trainer| Ok(json(&trainer.progress()?)))
    }

    fn set_learning_rate(&self, py: Python, rate: f64) -> PyResult<()> {
        self.0.work(py, move |trainer| trainer.set_learning_rate(rate))
    }

    /// The evaluation, and its classes.
    fn evaluate(&self, py: Python, inputs: Given, targets: Given) -> PyResult<(String, String)> {
        let evaluation = self.0.work(py, move |trainer| trainer.evaluate_named(&inputs.0, &targets.0))?;
        Ok((json(&evaluation), json(&evaluation.classes())))
    }

    fn model(&self, py: Python) -> PyResult<Model> {
        self.0.work(py, |trainer| trainer.model().map(Model))
    }

    fn save_checkpoint(&self, py: Python, path: PathBuf, notes: String) -> PyResult<()> {
        self.0.work(py, move |trainer| trainer.save_checkpoint(path, &notes))
    }

    fn load_checkpoint(&self, py: Python, path: PathBuf) -> PyResult<String> {
        self.0.work(py, |trainer| trainer.load_checkpoint(path))
    }
}
