//! Gradients, and their check.

use nilgrad::Solver;

use crate::arguments::{Text, required};
use crate::arrays::{NilgradArray, NilgradArrays, given_batch, given_parameter, returned_arrays};
use crate::bytes::{NilgradBytes, json};
use crate::device::NilgradDevice;
use crate::handle::Handle;
use crate::model::{NilgradModel, lock_model};
use crate::results::{create, create_view, free};
use crate::status::{NilgradStatus, call};

/// A model compiled for its gradients.
pub struct NilgradSolver(pub(crate) Handle<Solver>);

/// Compiles a solver. `settings` is a JSON object, such as {"loss": "mse", "input_gradient": true}. With no "loss",
/// a target is the gradient of the app's own loss with respect to the output.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_solver_new(
    device: Option<&NilgradDevice>,
    model: Option<&NilgradModel>,
    settings: Text,
    result: Option<&mut *mut NilgradSolver>,
) -> NilgradStatus {
    create(result, || {
        let NilgradDevice { device, adopted } = required(device, "device")?;
        let model = lock_model(model)?.clone();
        let solver = Solver::new(device, &model, &settings.settings()?.options()?)?;
        Ok(NilgradSolver(Handle::new(solver, adopted.clone())))
    })
}

/// A batch's loss, and each gradient under the name of its parameter or input.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nilgrad_solver_gradients(
    solver: Option<&NilgradSolver>,
    inputs: *const NilgradArray,
    input_count: usize,
    targets: *const NilgradArray,
    target_count: usize,
    loss: Option<&mut f32>,
    result: Option<&mut *mut NilgradArrays>,
) -> NilgradStatus {
    create_view(result, || {
        let solver = required(solver, "solver")?;
        let loss = required(loss, "loss")?;
        // SAFETY: they are arguments from C.
        let (inputs, targets) = unsafe { given_batch(inputs, input_count, targets, target_count) }?;
        let gradients = solver.0.lock()?.gradients_named(&inputs, &targets)?;
        *loss = gradients.loss();
        Ok(returned_arrays(gradients))
    })
}

/// Compares a batch's loss and gradients with the CPU's in f64. The result has the errors, as a JSON object.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nilgrad_solver_check(
    solver: Option<&NilgradSolver>,
    inputs: *const NilgradArray,
    input_count: usize,
    targets: *const NilgradArray,
    target_count: usize,
    passed: Option<&mut bool>,
    result: Option<&mut *mut NilgradBytes>,
) -> NilgradStatus {
    create_view(result, || {
        let solver = required(solver, "solver")?;
        let passed = required(passed, "passed")?;
        // SAFETY: they are arguments from C.
        let (inputs, targets) = unsafe { given_batch(inputs, input_count, targets, target_count) }?;
        let check = solver.0.lock()?.check_named(&inputs, &targets)?;
        *passed = check.passed;
        Ok(json(&check))
    })
}

/// Gives the parameter that has the array's name new values, for this solver alone.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_solver_set_parameter(
    solver: Option<&NilgradSolver>,
    parameter: Option<&NilgradArray>,
) -> NilgradStatus {
    call(|| {
        let (name, values) = given_parameter(parameter)?;
        Ok(required(solver, "solver")?.0.lock()?.set_parameter(name, values)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_solver_free(solver: Option<Box<NilgradSolver>>) {
    free(solver);
}
