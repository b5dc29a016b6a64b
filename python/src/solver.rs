//! Gradients, predictions and the audit.

use std::collections::HashMap;

use nilgrad::{Array, Audit, AuditPage, Keywords};
use numpy::PyUntypedArrayMethods;
use pyo3::prelude::*;
use rayon::prelude::*;

use crate::arrays::{Found, Given, Named, found, in_order, taken};
use crate::model::{Device, Model};
use crate::work::{Shared, json, work};

/// The values of parameters, by their names.
type Parameters = HashMap<String, Array>;

fn parameters_of(solver: &nilgrad::Solver) -> Parameters {
    solver.parameters().map(|(name, values)| (name.to_owned(), values)).collect()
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
    /// With `inputs`, it is compiled for `forward` and `backward` on those.
    #[new]
    fn new(
        py: Python,
        device: Device,
        model: Model,
        options: String,
        inputs: Option<Given>,
    ) -> PyResult<Self> {
        work(py, move || {
            let options = Keywords::new(&options)?.options()?;
            Ok(Self(Shared::new(match inputs {
                Some(inputs) => nilgrad::Solver::for_inputs(&device.0, &model.0, &options, &inputs.0)?,
                None => nilgrad::Solver::new(&device.0, &model.0, &options)?,
            })))
        })
    }

    /// Another for `forward` and `backward`, which shares this one's weights.
    fn beside(&self, py: Python, model: Model, options: String, inputs: Given) -> PyResult<Self> {
        self.0.work(py, move |solver| {
            let options = Keywords::new(&options)?.options()?;
            Ok(Self(Shared::new(solver.beside(&model.0, &options, &inputs.0)?)))
        })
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

    fn repeat(&self, py: Python) -> PyResult<f32> {
        self.0.work(py, |solver| solver.repeat())
    }

    fn statistics(&self, py: Python) -> PyResult<String> {
        self.0.work(py, |solver| Ok(json(&solver.statistics())))
    }

    /// Sends the parameters whose bits differ from those on the device, and returns how many those were.
    fn set_parameters(&self, py: Python, parameters: Named) -> PyResult<usize> {
        let held = self.0.work(py, |solver| Ok(parameters_of(solver)))?;
        let pairs = Vec::from_iter(parameters.iter().map(|(name, array)| {
            held.get(name)
                .filter(|held| held.shape() == array.shape())
                .map(Array::values)
                .zip(in_order(array))
        }));
        let bytes = bytemuck::cast_slice::<f32, u8>;
        let are_held: Vec<bool> = pairs
            .par_iter()
            .map(|pair| pair.is_some_and(|(held, given)| bytes(held) == bytes(given)))
            .collect();
        let changed = parameters.iter().zip(are_held).filter(|(_, is_held)| !is_held);
        let changed = changed
            .map(|((name, array), _)| Ok((name.clone(), taken(array)?)))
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

    fn backward(&self, py: Python, tape: Tape, seeds: Given) -> PyResult<Found> {
        self.0.work(py, move |solver| {
            send(solver, tape.1)?;
            solver.backward(&tape.0, &seeds.0).map(found)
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
