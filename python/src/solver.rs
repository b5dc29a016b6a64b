//! Gradients, predictions and the audit.

use std::collections::HashMap;

use nilgrad::{Array, Arrays, Audit, AuditPage, Keywords};
use numpy::PyUntypedArrayMethods;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use rayon::prelude::*;

use crate::arrays::{Named, all_taken, given, in_order, owned, taken};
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
#[pyclass(frozen)]
pub struct Tape(nilgrad::Tape, Parameters);

impl Solver {
    /// Works on a tape, with the parameters of its forward pass.
    fn with_tape<T: Send + 'static>(
        &self,
        py: Python,
        tape: &Tape,
        seeds: Named,
        task: impl FnOnce(&mut nilgrad::Solver, &nilgrad::Tape, &Arrays) -> nilgrad::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let seeds = all_taken(seeds)?;
        let parameters = tape.1.clone();
        let tape = tape.0.clone();
        self.0.work(py, move |solver| send(solver, parameters).and_then(|()| task(solver, &tape, &seeds)))
    }
}

#[pymethods]
impl Solver {
    /// With `inputs`, it is compiled for `forward` and `backward` on those.
    #[new]
    fn new(
        py: Python,
        device: &Device,
        model: &Model,
        options: String,
        inputs: Option<Named>,
    ) -> PyResult<Self> {
        let device = device.0.clone();
        let model = model.0.clone();
        let inputs = inputs.map(all_taken).transpose()?;
        work(py, move || {
            let options = Keywords::new(&options)?.options()?;
            Ok(Self(Shared::new(match inputs {
                Some(inputs) => nilgrad::Solver::for_inputs(&device, &model, &options, &inputs)?,
                None => nilgrad::Solver::new(&device, &model, &options)?,
            })))
        })
    }

    /// Another for `forward` and `backward`, which shares this one's weights.
    fn beside(&self, py: Python, model: &Model, options: String, inputs: Named) -> PyResult<Self> {
        let model = model.0.clone();
        let inputs = all_taken(inputs)?;
        let solver = self
            .0
            .work(py, move |solver| solver.beside(&model, &Keywords::new(&options)?.options()?, &inputs))?;
        Ok(Self(Shared::new(solver)))
    }

    fn gradients<'py>(
        &self,
        py: Python<'py>,
        inputs: Named,
        targets: Named,
    ) -> PyResult<(f32, Bound<'py, PyDict>)> {
        let inputs = all_taken(inputs)?;
        let targets = all_taken(targets)?;
        let gradients = self.0.work(py, move |solver| solver.gradients_named(&inputs, &targets))?;
        Ok((gradients.loss(), given(py, gradients)?))
    }

    fn jacobian_product<'py>(
        &self,
        py: Python<'py>,
        inputs: Named,
        direction: Named,
    ) -> PyResult<Bound<'py, PyDict>> {
        let inputs = all_taken(inputs)?;
        let direction = all_taken(direction)?;
        given(py, owned(self.0.work(py, move |solver| solver.jacobian_product(&inputs, &direction))?))
    }

    fn hessian_product<'py>(
        &self,
        py: Python<'py>,
        inputs: Named,
        targets: Named,
        direction: Named,
    ) -> PyResult<(f32, Bound<'py, PyDict>)> {
        let inputs = all_taken(inputs)?;
        let targets = all_taken(targets)?;
        let direction = all_taken(direction)?;
        let product = self.0.work(py, move |solver| solver.hessian_product(&inputs, &targets, &direction))?;
        Ok((product.loss(), given(py, product)?))
    }

    fn check(&self, py: Python, inputs: Named, targets: Named, direction: Option<Named>) -> PyResult<String> {
        let inputs = all_taken(inputs)?;
        let targets = all_taken(targets)?;
        let direction = direction.map(all_taken).transpose()?;
        self.0.work(py, move |solver| {
            Ok(json(&match direction {
                Some(direction) => solver.check_products(&inputs, &targets, &direction)?,
                None => solver.check_named(&inputs, &targets)?,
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

    fn forward<'py>(
        &self,
        py: Python<'py>,
        inputs: Named,
        step: u64,
    ) -> PyResult<(Bound<'py, PyDict>, Tape)> {
        let inputs = all_taken(inputs)?;
        let ((outputs, tape), held) =
            self.0.work(py, move |solver| Ok((solver.forward_at(&inputs, step)?, parameters_of(solver))))?;
        Ok((given(py, owned(outputs))?, Tape(tape, held)))
    }

    fn backward<'py>(&self, py: Python<'py>, tape: &Tape, seeds: Named) -> PyResult<Bound<'py, PyDict>> {
        given(py, self.with_tape(py, tape, seeds, |solver, tape, seeds| solver.backward(tape, seeds))?)
    }

    fn backward_along<'py>(
        &self,
        py: Python<'py>,
        tape: &Tape,
        seeds: Named,
        directions: Vec<Named>,
    ) -> PyResult<(Bound<'py, PyDict>, Bound<'py, PyDict>)> {
        let directions = directions.into_iter().map(all_taken).collect::<PyResult<Vec<_>>>()?;
        let (tangents, gradients) = self.with_tape(py, tape, seeds, move |solver, tape, seeds| {
            solver.backward_along(tape, seeds, &directions)
        })?;
        Ok((given(py, owned(tangents))?, given(py, gradients)?))
    }
}

#[pyclass(frozen)]
pub struct Predictor(Shared<nilgrad::Predictor>);

#[pymethods]
impl Predictor {
    #[new]
    fn new(py: Python, device: &Device, model: &Model, options: String) -> PyResult<Self> {
        let device = device.0.clone();
        let model = model.0.clone();
        work(py, move || {
            let options = Keywords::new(&options)?.inference()?;
            Ok(Self(Shared::new(nilgrad::Predictor::with_options(&device, &model, &options)?)))
        })
    }

    fn predict<'py>(&self, py: Python<'py>, inputs: Named) -> PyResult<Bound<'py, PyDict>> {
        let inputs = all_taken(inputs)?;
        given(py, owned(self.0.work(py, move |predictor| predictor.predict_named(&inputs))?))
    }

    fn normals<'py>(&self, py: Python<'py>, inputs: Named) -> PyResult<Bound<'py, PyDict>> {
        let inputs = all_taken(inputs)?;
        given(py, [("normals".to_owned(), self.0.work(py, move |predictor| predictor.normals(inputs))?)])
    }
}

/// The report as JSON, and as a page.
#[pyfunction]
pub fn audit(
    py: Python,
    device: &Device,
    model: &Model,
    options: String,
    inputs: Named,
    targets: Named,
) -> PyResult<(String, String)> {
    let device = device.0.clone();
    let model = model.0.clone();
    let inputs = all_taken(inputs)?;
    let targets = all_taken(targets)?;
    work(py, move || {
        let audit =
            Audit::new_named(&device, &model, &Keywords::new(&options)?.options()?, &inputs, &targets)?;
        let model = model.bound_to(&inputs)?;
        let run = [format!("Device: {}", device.info()), format!("Loss: {:?}", audit.loss)];
        Ok((json(&audit), AuditPage::new(&audit, &model, None).html("a model", &run)))
    })
}
