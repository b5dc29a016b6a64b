//! Gradients, predictions and the audit.

use std::collections::HashMap;

use nilgrad::{Array, Audit, AuditPage};
use numpy::PyUntypedArrayMethods;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use rayon::prelude::*;

use crate::arrays::{Named, all_taken, given, in_order, owned, taken};
use crate::model::{Device, Model};
use crate::settings;
use crate::work::{Shared, json, work};

/// The values that parameters have been given, by their names.
type Sent = HashMap<String, Array>;

struct Solving {
    solver: nilgrad::Solver,
    on_device: Sent,
}

impl Solving {
    /// Sends those that the device does not hold already.
    fn send(&mut self, parameters: &Sent) -> nilgrad::Result<()> {
        for (name, values) in parameters {
            if !self.on_device.get(name).is_some_and(|held| std::ptr::eq(held.values(), values.values())) {
                self.solver.set_parameter(name, values.clone())?;
                self.on_device.insert(name.clone(), values.clone());
            }
        }
        Ok(())
    }
}

#[pyclass(frozen)]
pub struct Solver(Shared<Solving>);

/// A forward pass, with the parameters that it had.
#[pyclass(frozen)]
pub struct Tape(nilgrad::Tape, Sent);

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
        let (device, model, inputs) = (device.0.clone(), model.0.clone(), inputs.map(all_taken).transpose()?);
        work(py, move || {
            let options = settings::options(&options)?;
            let solver = match inputs {
                Some(inputs) => nilgrad::Solver::for_inputs(&device, &model, &options, &inputs)?,
                None => nilgrad::Solver::new(&device, &model, &options)?,
            };
            let on_device =
                model.parameters().map(|(name, values)| (name.to_owned(), values.clone())).collect();
            Ok(Self(Shared::new(Solving { solver, on_device })))
        })
    }

    fn gradients<'py>(
        &self,
        py: Python<'py>,
        inputs: Named,
        targets: Named,
    ) -> PyResult<(f32, Bound<'py, PyDict>)> {
        let (inputs, targets) = (all_taken(inputs)?, all_taken(targets)?);
        let gradients = self.0.work(py, move |own| own.solver.gradients_named(&inputs, &targets))?;
        Ok((gradients.loss(), given(py, gradients)?))
    }

    fn jacobian_product<'py>(
        &self,
        py: Python<'py>,
        inputs: Named,
        direction: Named,
    ) -> PyResult<Bound<'py, PyDict>> {
        let (inputs, direction) = (all_taken(inputs)?, all_taken(direction)?);
        given(py, owned(self.0.work(py, move |own| own.solver.jacobian_product(&inputs, &direction))?))
    }

    fn hessian_product<'py>(
        &self,
        py: Python<'py>,
        inputs: Named,
        targets: Named,
        direction: Named,
    ) -> PyResult<(f32, Bound<'py, PyDict>)> {
        let (inputs, targets, direction) = (all_taken(inputs)?, all_taken(targets)?, all_taken(direction)?);
        let product =
            self.0.work(py, move |own| own.solver.hessian_product(&inputs, &targets, &direction))?;
        Ok((product.loss(), given(py, product)?))
    }

    fn check(&self, py: Python, inputs: Named, targets: Named, direction: Option<Named>) -> PyResult<String> {
        let (inputs, targets, direction) =
            (all_taken(inputs)?, all_taken(targets)?, direction.map(all_taken).transpose()?);
        self.0.work(py, move |own| {
            Ok(json(&match direction {
                Some(direction) => own.solver.check_products(&inputs, &targets, &direction)?,
                None => own.solver.check_named(&inputs, &targets)?,
            }))
        })
    }

    fn repeat(&self, py: Python) -> PyResult<f32> {
        self.0.work(py, |own| own.solver.repeat())
    }

    fn statistics(&self, py: Python) -> PyResult<String> {
        self.0.work(py, |own| Ok(json(&own.solver.statistics())))
    }

    /// Sends the parameters whose bits differ from those on the device, and returns how many those were.
    fn set_parameters(&self, py: Python, parameters: Named) -> PyResult<usize> {
        let held = self.0.work(py, |own| Ok(own.on_device.clone()))?;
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
            .collect::<PyResult<Sent>>()?;
        self.0.work(py, move |own| own.send(&changed).map(|()| changed.len()))
    }

    fn forward<'py>(
        &self,
        py: Python<'py>,
        inputs: Named,
        step: u64,
    ) -> PyResult<(Bound<'py, PyDict>, Tape)> {
        let inputs = all_taken(inputs)?;
        let ((outputs, tape), held) =
            self.0.work(py, move |own| Ok((own.solver.forward_at(&inputs, step)?, own.on_device.clone())))?;
        Ok((given(py, owned(outputs))?, Tape(tape, held)))
    }

    fn backward<'py>(&self, py: Python<'py>, tape: &Tape, seeds: Named) -> PyResult<Bound<'py, PyDict>> {
        let (tape, parameters, seeds) = (tape.0.clone(), tape.1.clone(), all_taken(seeds)?);
        let gradients = self.0.work(py, move |own| {
            own.send(&parameters)?;
            own.solver.backward(&tape, &seeds)
        });
        given(py, gradients?)
    }

    fn backward_along<'py>(
        &self,
        py: Python<'py>,
        tape: &Tape,
        seeds: Named,
        directions: Vec<Named>,
    ) -> PyResult<(Bound<'py, PyDict>, Bound<'py, PyDict>)> {
        let (tape, parameters, seeds) = (tape.0.clone(), tape.1.clone(), all_taken(seeds)?);
        let directions = directions.into_iter().map(all_taken).collect::<PyResult<Vec<_>>>()?;
        let (tangents, gradients) = self.0.work(py, move |own| {
            own.send(&parameters)?;
            own.solver.backward_along(&tape, &seeds, &directions)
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
        let (device, model) = (device.0.clone(), model.0.clone());
        work(py, move || {
            Ok(Self(Shared::new(nilgrad::Predictor::with_options(
                &device,
                &model,
                &settings::options(&options)?,
            )?)))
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
    let (device, model, inputs, targets) =
        (device.0.clone(), model.0.clone(), all_taken(inputs)?, all_taken(targets)?);
    work(py, move || {
        let audit = Audit::new_named(&device, &model, &settings::options(&options)?, &inputs, &targets)?;
        let model = model.bound_to(&inputs)?;
        let run = [format!("Device: {}", device.info()), format!("Loss: {:?}", audit.loss)];
        Ok((json(&audit), AuditPage::new(&audit, &model, None).html("a model", &run)))
    })
}
