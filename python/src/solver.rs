//! Gradients, predictions and the audit.

use std::collections::HashMap;

use nilgrad::{Array, Audit, AuditPage, Keywords};
use numpy::PyUntypedArrayMethods;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use rayon::prelude::*;

use crate::arrays::{Found, Given, Weight, found};
use crate::model::{Device, Model};
use crate::work::{Shared, json, work};

/// The values of parameters, by their names.
type Parameters = HashMap<String, Array>;

fn parameters_of(solver: &nilgrad::Solver) -> Parameters {
    solver.parameters().map(|(name, values)| (name.to_owned(), values)).collect()
}

/// A weight whose name ends so is not copied.
const BORROWED: &str = " (borrowed)";

fn weight(name: &str, array: &Weight) -> PyResult<Array> {
    array.to_array(name.ends_with(BORROWED))
}

/// The solver skips those that it has already.
fn send(solver: &mut nilgrad::Solver, parameters: Parameters) -> nilgrad::Result<()> {
    parameters.into_iter().try_for_each(|(name, values)| solver.set_parameter(&name, values))
}

#[pyclass(frozen)]
pub struct Solver(Shared<nilgrad::Solver>);

/// A forward pass, with the parameters that it had.
#[pyclass(frozen, from_py_object)]
#[derive(Clone)]
pub struct Tape(nilgrad::Tape, Parameters);

#[pymethods]
impl Solver {
    #[new]
    fn new(py: Python, device: Device, model: Model, options: String) -> PyResult<Self> {
        work(py, move || {
            let options = Keywords::new(&options)?.options()?;
            Ok(Self(Shared::new(nilgrad::Solver::new(&device.0, &model.0, &options)?)))
        })
    }

    /// One for `forward` and `backward` on a graph of PyTorch's. It shares the weights that `other` has already.
    #[staticmethod]
    fn for_graph(
        py: Python,
        device: Device,
        graph: PyBackedBytes,
        weights: Vec<(String, Weight)>,
        options: String,
        inputs: Given,
        other: Option<&Self>,
    ) -> PyResult<Self> {
        let names = Vec::from_iter(weights.iter().map(|(name, _)| name.clone()));
        let held = move |other: &mut nilgrad::Solver| {
            Ok(Vec::from_iter(names.iter().map(|name| other.parameter(name))))
        };
        let mut held = other.map(|other| other.0.work(py, held)).transpose()?.unwrap_or_default().into_iter();
        let mut arrays = Vec::new();
        for (name, array) in weights {
            let known = held.next().flatten().filter(|known| known.shape() == array.array().shape());
            let values = known.map_or_else(|| weight(&name, &array), Ok)?;
            arrays.push((name, values));
        }
        let compile = move |other: Option<&mut nilgrad::Solver>| {
            let model = nilgrad::Model::for_framework(&graph, &arrays.into_iter().collect())?;
            let options = Keywords::new(&options)?.options()?;
            Ok(Self(Shared::new(match other {
                Some(other) => other.beside(&model, &options, &inputs.0)?,
                None => nilgrad::Solver::for_inputs(&device.0, &model, &options, &inputs.0)?,
            })))
        };
        match other {
            Some(other) => other.0.work(py, move |other| compile(Some(other))),
            None => work(py, move || compile(None)),
        }
    }

    fn gradients(&self, py: Python, inputs: Given, targets: Given) -> PyResult<(f32, Found)> {
        let gradients = self.0.work(py, move |solver| solver.gradients_named(&inputs.0, &targets.0))?;
        Ok((gradients.loss(), found(gradients)))
    }

    fn jacobian_product(&self, py: Python, inputs: Given, direction: Given) -> PyResult<Found> {
        self.0.work(py, move |solver| solver.jacobian_product(&inputs.0, &direction.0).map(found))
    }

    fn hessian_product(
        &self,
        py: Python,
        inputs: Given,
        targets: Given,
        along: Given,
    ) -> PyResult<(f32, Found)> {
        let product =
            self.0.work(py, move |solver| solver.hessian_product(&inputs.0, &targets.0, &along.0))?;
        Ok((product.loss(), found(product)))
    }

    fn check(&self, py: Python, inputs: Given, targets: Given, direction: Option<Given>) -> PyResult<String> {
        self.0.work(py, move |solver| {
            Ok(json(&match direction {
                Some(direction) => solver.check_products(&inputs.0, &targets.0, &direction.0)?,
                None => solver.check_named(&inputs.0, &targets.0)?,
            }))
        })
    }

    fn release_memory(&self, py: Python) -> PyResult<()> {
        self.0.work(py, |solver| {
            solver.release_memory();
            Ok(())
        })
    }

    fn repeat(&self, py: Python) -> PyResult<f32> {
        self.0.work(py, |solver| solver.repeat())
    }

    fn statistics(&self, py: Python) -> PyResult<String> {
        self.0.work(py, |solver| Ok(json(&solver.statistics())))
    }

    /// Sends the parameters whose bits differ from those on the device, and returns how many those were.
    fn set_parameters(&self, py: Python, parameters: Vec<(String, Weight)>) -> PyResult<usize> {
        let held = self.0.work(py, |solver| Ok(parameters_of(solver)))?;
        let pairs = Vec::from_iter(parameters.iter().map(|(name, array)| {
            held.get(name)
                .filter(|held| held.shape() == array.array().shape())
                .zip(array.stored())
                .filter(|(held, (encoding, _))| held.encoding() == *encoding)
                .map(|(held, (_, given))| (held.stored(), given, name.ends_with(BORROWED)))
        }));
        let are_held: Vec<bool> = pairs
            .par_iter()
            .map(|pair| {
                pair.is_some_and(|(held, given, is_borrowed)| match is_borrowed {
                    true => std::ptr::eq(held, given),
                    false => held == given,
                })
            })
            .collect();
        let changed = parameters.iter().zip(are_held).filter(|(_, is_held)| !is_held);
        let changed = changed
            .map(|((name, array), _)| Ok((name.clone(), weight(name, array)?)))
            .collect::<PyResult<Parameters>>()?;
        let count = changed.len();
        self.0.work(py, move |solver| send(solver, changed).map(|()| count))
    }

    fn forward(&self, py: Python, inputs: Given, step: u64) -> PyResult<(Found, Tape)> {
        self.0.work(py, move |solver| {
            let (outputs, tape) = solver.forward_at(&inputs.0, step)?;
            Ok((found(outputs), Tape(tape, parameters_of(solver))))
        })
    }

    /// The seeds can be as large as logits, and are read only during the call.
    fn backward(&self, py: Python, tape: Tape, seeds: Vec<(String, Weight)>) -> PyResult<Found> {
        let seeds = seeds.into_iter().map(|(name, array)| Ok((name, array.to_array(true)?)));
        let seeds = seeds.collect::<PyResult<nilgrad::Arrays>>()?;
        self.0.work(py, move |solver| {
            send(solver, tape.1)?;
            solver.backward(&tape.0, &seeds).map(found)
        })
    }

    fn backward_along(
        &self,
        py: Python,
        tape: Tape,
        seeds: Given,
        along: Vec<Given>,
    ) -> PyResult<(Found, Found)> {
        let directions = Vec::from_iter(along.into_iter().map(|direction| direction.0));
        self.0.work(py, move |solver| {
            send(solver, tape.1)?;
            let (tangents, gradients) = solver.backward_along(&tape.0, &seeds.0, &directions)?;
            Ok((found(tangents), found(gradients)))
        })
    }
}

#[pyclass(frozen)]
pub struct Predictor(Shared<nilgrad::Predictor>);

#[pymethods]
impl Predictor {
    #[new]
    fn new(py: Python, device: Device, model: Model, options: String) -> PyResult<Self> {
        work(py, move || {
            let options = Keywords::new(&options)?.inference()?;
            Ok(Self(Shared::new(nilgrad::Predictor::with_options(&device.0, &model.0, &options)?)))
        })
    }

    fn predict(&self, py: Python, inputs: Given) -> PyResult<Found> {
        self.0.work(py, move |predictor| predictor.predict_named(&inputs.0).map(found))
    }

    fn normals(&self, py: Python, inputs: Given) -> PyResult<Found> {
        self.0.work(py, move |predictor| Ok(found([("normals".to_owned(), predictor.normals(inputs.0)?)])))
    }
}

/// The report as JSON, and as a page.
#[pyfunction]
pub fn audit(
    py: Python,
    device: Device,
    model: Model,
    options: String,
    inputs: Given,
    targets: Given,
) -> PyResult<(String, String)> {
    work(py, move || {
        let options = Keywords::new(&options)?.options()?;
        let audit = Audit::new_named(&device.0, &model.0, &options, &inputs.0, &targets.0)?;
        let model = model.0.bound_to(&inputs.0)?;
        let run = [format!("Device: {}", device.0.info()), format!("Loss: {:?}", audit.loss)];
        Ok((json(&audit), AuditPage::new(&audit, &model, None).html("a model", &run)))
    })
}
