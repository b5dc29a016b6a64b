//! Training on the device.

use std::sync::MutexGuard;

use nilgrad::Trainer;

use crate::arguments::{TRAINING_DEFAULTS, Text, items, required};
use crate::arrays::{NilgradArray, given_batch, given_parameter};
use crate::bytes::{NilgradBytes, bytes};
use crate::device::NilgradDevice;
use crate::handle::Handle;
use crate::model::{NilgradModel, lock_model};
use crate::predictor::NilgradPredictor;
use crate::results::{create, create_view, free};
use crate::status::{NilgradStatus, Result, call};

/// A model being trained. Its weights and its optimizer stay on the device, and a step is only queued.
pub struct NilgradTrainer(pub(crate) Handle<Trainer>);

/// How far a trainer has come.
#[repr(C)]
pub struct NilgradProgress {
    /// The steps taken, skipped ones included.
    pub steps: u64,
    /// The steps that changed nothing, because their loss or gradient was not finite.
    pub skipped_steps: u64,
    /// The first step whose loss was not finite, counting from 1, or 0 if there is none.
    pub bad_step: u64,
    /// The rows with a finite loss since progress was last asked for.
    pub rows: u64,
    /// Their mean loss, or NaN if there are none.
    pub loss: f64,
    /// The rate of the last step.
    pub learning_rate: f64,
}

/// How well a model does on some data.
#[repr(C)]
pub struct NilgradEvaluation {
    pub loss: f64,
    /// A classifier's share of right answers, or else NaN.
    pub accuracy: f64,
    /// A regression's coefficient of determination, or else NaN.
    pub r_squared: f64,
}

fn lock_trainer(trainer: Option<&NilgradTrainer>) -> Result<MutexGuard<'_, Trainer>> {
    required(trainer, "trainer")?.0.lock()
}

/// Compiles a trainer. `settings` is a JSON object, such as {"loss": "mse", "batch": 256, "lr": 0.01}. With no
/// "loss", a target is the gradient of the app's own loss with respect to the output.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_trainer_new(
    device: Option<&NilgradDevice>,
    model: Option<&NilgradModel>,
    settings: Text,
    result: Option<&mut *mut NilgradTrainer>,
) -> NilgradStatus {
    create(result, || {
        let NilgradDevice { device, adopted } = required(device, "device")?;
        let model = lock_model(model)?.clone();
        let (options, training) = settings.settings()?.or(TRAINING_DEFAULTS)?.options_and_training()?;
        let trainer = Trainer::new(device, &model, &options, &training)?;
        Ok(NilgradTrainer(Handle::new(trainer, adopted.clone())))
    })
}

/// Queues a step on a batch from the host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nilgrad_trainer_step(
    trainer: Option<&NilgradTrainer>,
    inputs: *const NilgradArray,
    input_count: usize,
    targets: *const NilgradArray,
    target_count: usize,
) -> NilgradStatus {
    call(|| {
        // SAFETY: they are arguments from C.
        let (inputs, targets) = unsafe { given_batch(inputs, input_count, targets, target_count) }?;
        Ok(lock_trainer(trainer)?.step_named(&inputs, &targets)?)
    })
}

/// Queues a batch's gradients, which the next step applies with its own. It needs the setting "accumulate".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nilgrad_trainer_accumulate(
    trainer: Option<&NilgradTrainer>,
    inputs: *const NilgradArray,
    input_count: usize,
    targets: *const NilgradArray,
    target_count: usize,
) -> NilgradStatus {
    call(|| {
        // SAFETY: they are arguments from C.
        let (inputs, targets) = unsafe { given_batch(inputs, input_count, targets, target_count) }?;
        Ok(lock_trainer(trainer)?.accumulate(inputs, targets)?)
    })
}

/// Keeps a data set for the next two functions: on the device, if it fits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nilgrad_trainer_load_data(
    trainer: Option<&NilgradTrainer>,
    inputs: *const NilgradArray,
    input_count: usize,
    targets: *const NilgradArray,
    target_count: usize,
) -> NilgradStatus {
    call(|| {
        // SAFETY: they are arguments from C.
        let (inputs, targets) = unsafe { given_batch(inputs, input_count, targets, target_count) }?;
        Ok(lock_trainer(trainer)?.load_named_data(&inputs, &targets)?)
    })
}

/// Queues a step on the rows of the loaded data that have these numbers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nilgrad_trainer_step_on(
    trainer: Option<&NilgradTrainer>,
    rows: *const usize,
    row_count: usize,
) -> NilgradStatus {
    call(|| {
        // SAFETY: by the header's contract, there are `row_count` numbers.
        let rows = unsafe { items(rows, row_count, "rows") }?;
        Ok(lock_trainer(trainer)?.step_on(rows)?)
    })
}

/// Queues a step on rows of the loaded data that are drawn at random. Give each step a seed of its own.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_trainer_step_on_sample(
    trainer: Option<&NilgradTrainer>,
    row_count: usize,
    seed: u64,
) -> NilgradStatus {
    call(|| Ok(lock_trainer(trainer)?.step_on_sample(row_count, seed)?))
}

/// Waits for the queued steps, and reports on them.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_trainer_progress(
    trainer: Option<&NilgradTrainer>,
    result: Option<&mut NilgradProgress>,
) -> NilgradStatus {
    call(|| {
        let result = required(result, "result")?;
        let progress = lock_trainer(trainer)?.progress()?;
        *result = NilgradProgress {
            steps: progress.steps,
            skipped_steps: progress.skipped_steps,
            bad_step: progress.bad_step.unwrap_or(0),
            rows: progress.rows,
            loss: progress.loss.unwrap_or(f64::NAN),
            learning_rate: progress.learning_rate,
        };
        Ok(())
    })
}

/// Measures the present weights on data of any size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nilgrad_trainer_evaluate(
    trainer: Option<&NilgradTrainer>,
    inputs: *const NilgradArray,
    input_count: usize,
    targets: *const NilgradArray,
    target_count: usize,
    result: Option<&mut NilgradEvaluation>,
) -> NilgradStatus {
    call(|| {
        let result = required(result, "result")?;
        // SAFETY: they are arguments from C.
        let (inputs, targets) = unsafe { given_batch(inputs, input_count, targets, target_count) }?;
        let evaluation = lock_trainer(trainer)?.evaluate_named(&inputs, &targets)?;
        *result = NilgradEvaluation {
            loss: evaluation.loss,
            accuracy: evaluation.accuracy.unwrap_or(f64::NAN),
            r_squared: evaluation.r_squared.unwrap_or(f64::NAN),
        };
        Ok(())
    })
}

/// Replaces the rate for the steps that are queued or recorded from now on.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_trainer_set_learning_rate(
    trainer: Option<&NilgradTrainer>,
    learning_rate: f64,
) -> NilgradStatus {
    call(|| Ok(lock_trainer(trainer)?.set_learning_rate(learning_rate)?))
}

/// Gives the trained parameter that has the array's name, and its average, new values.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_trainer_set_parameter(
    trainer: Option<&NilgradTrainer>,
    parameter: Option<&NilgradArray>,
) -> NilgradStatus {
    call(|| {
        let (name, values) = given_parameter(parameter)?;
        Ok(lock_trainer(trainer)?.set_parameter(name, values)?)
    })
}

/// Forgets the momentum, Adam's means and any gradients that have been added up.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_trainer_reset_optimizer(trainer: Option<&NilgradTrainer>) -> NilgradStatus {
    call(|| Ok(lock_trainer(trainer)?.reset_optimizer()?))
}

/// A predictor for `batch` rows at once, which reads the weights that this trainer updates, with no copy. With
/// `averaged` it reads their average, which needs the setting "average".
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_trainer_predictor(
    trainer: Option<&NilgradTrainer>,
    batch: usize,
    averaged: bool,
    result: Option<&mut *mut NilgradPredictor>,
) -> NilgradStatus {
    create(result, || {
        let handle = &required(trainer, "trainer")?.0;
        let trainer = handle.lock()?;
        let predictor = if averaged { trainer.averaged_predictor(batch) } else { trainer.predictor(batch) }?;
        Ok(NilgradPredictor(Handle::new(predictor, handle.adopted.clone())))
    })
}

/// The model with the present weights, or with their average if one is kept.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_trainer_model(
    trainer: Option<&NilgradTrainer>,
    result: Option<&mut *mut NilgradModel>,
) -> NilgradStatus {
    create(result, || Ok(lock_trainer(trainer)?.model()?.into()))
}

/// Saves the trained weights, the optimizer's state and the count of steps, with a text of the app's own.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_trainer_save_checkpoint(
    trainer: Option<&NilgradTrainer>,
    path: Text,
    notes: Text,
) -> NilgradStatus {
    call(|| Ok(lock_trainer(trainer)?.save_checkpoint(path.path()?, notes.required("notes")?)?))
}

/// Goes back to a checkpoint of the same model and settings. The result is its notes. A failure leaves the trainer
/// as it was.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_trainer_load_checkpoint(
    trainer: Option<&NilgradTrainer>,
    path: Text,
    result: Option<&mut *mut NilgradBytes>,
) -> NilgradStatus {
    create_view(result, || Ok(bytes(lock_trainer(trainer)?.load_checkpoint(path.path()?)?)))
}

#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_trainer_free(trainer: Option<Box<NilgradTrainer>>) {
    free(trainer);
}
