//! Records work on the app's buffers, and submits it.

use std::sync::{Arc, MutexGuard};

use nilgrad::{Part, Predictor, Recorder, Solver, Trainer, wgpu};

use super::adopted;
use super::barriers::between_barriers;
use super::buffer::NilgradRange;
use super::reading::NilgradReading;
use crate::arguments::{Text, required};
use crate::device::{Adopted, NilgradDevice};
use crate::handle::Handle;
use crate::predictor::NilgradPredictor;
use crate::results::{create, free};
use crate::solver::NilgradSolver;
use crate::status::{Failure, NilgradStatus, Result, call};
use crate::trainer::NilgradTrainer;

/// Collects commands for one submission to the app's queue. They take effect in order, and a call that fails records
/// nothing. Recording never waits, and reads nothing back.
pub struct NilgradFrame(Handle<Frame>);

struct Frame {
    encoder: Option<wgpu::CommandEncoder>,
    bound: Option<Bound>,
    adopted: Arc<Adopted>,
}

/// What the commands are for.
enum Bound {
    Trainer(Handle<Trainer>),
    Solver(Handle<Solver>),
    Predictor(Handle<Predictor>),
}

/// A result on the device. Some kinds take a name, which is otherwise NULL.
pub type NilgradPart = u32;
/// The first output or, with a name, that output of a predictor.
pub const NILGRAD_PART_OUTPUT: NilgradPart = 0;
/// One float.
pub const NILGRAD_PART_LOSS: NilgradPart = 1;
/// The gradient of the named parameter or input.
pub const NILGRAD_PART_GRADIENT: NilgradPart = 2;
/// The first input's gradient, with the setting "input_gradient".
pub const NILGRAD_PART_INPUT_GRADIENT: NilgradPart = 3;
/// The named parameter.
pub const NILGRAD_PART_PARAMETER: NilgradPart = 4;
/// All parameters, as a function from nilgrad_model_to_wgsl reads them in f32.
pub const NILGRAD_PART_WEIGHTS: NilgradPart = 5;
/// For each row, the gradient of its first output value with respect to the input.
pub const NILGRAD_PART_NORMALS: NilgradPart = 6;

fn part_of(part: NilgradPart, name: &Text) -> Result<Part<'_>> {
    match (part, name.optional("name")?) {
        (NILGRAD_PART_OUTPUT, None) => Ok(Part::Output),
        (NILGRAD_PART_OUTPUT, Some(name)) => Ok(Part::NamedOutput(name)),
        (NILGRAD_PART_LOSS, None) => Ok(Part::Loss),
        (NILGRAD_PART_GRADIENT, name) => Ok(Part::Gradient(required(name, "name")?)),
        (NILGRAD_PART_INPUT_GRADIENT, None) => Ok(Part::InputGradient),
        (NILGRAD_PART_PARAMETER, name) => Ok(Part::Parameter(required(name, "name")?)),
        (NILGRAD_PART_WEIGHTS, None) => Ok(Part::Weights),
        (NILGRAD_PART_NORMALS, None) => Ok(Part::Normals),
        (..=NILGRAD_PART_NORMALS, Some(name)) => {
            Err(Failure::argument(format!("the part {part} takes no name, but has \"{name}\"")))
        }
        _ => Err(Failure::argument(format!("`part` is {part}, which is no NILGRAD_PART"))),
    }
}

fn lock_frame(frame: Option<&NilgradFrame>) -> Result<MutexGuard<'_, Frame>> {
    required(frame, "frame")?.0.lock()
}

fn new_encoder(device: &wgpu::Device) -> wgpu::CommandEncoder {
    device.create_command_encoder(&wgpu::CommandEncoderDescriptor { label: Some("nilgrad frame") })
}

fn bind<T>(
    frame: Option<&NilgradFrame>,
    handle: Option<&Handle<T>>,
    name: &str,
    bound: fn(Handle<T>) -> Bound,
) -> NilgradStatus {
    call(|| {
        let mut frame = lock_frame(frame)?;
        let handle = required(handle, name)?;
        frame.adopted.require_own(handle.adopted.as_ref(), name)?;
        frame.bound = Some(bound(handle.clone()));
        Ok(())
    })
}

/// Gives `command` a recorder for what is bound. Each goes on where the last one stopped.
fn record(
    frame: Option<&NilgradFrame>,
    command: impl FnOnce(&mut Recorder, &Adopted) -> Result<()>,
) -> NilgradStatus {
    call(|| {
        let Frame { encoder, bound, adopted } = &mut *lock_frame(frame)?;
        let encoder = encoder.get_or_insert_with(|| new_encoder(&adopted.device));
        match bound {
            Some(Bound::Trainer(trainer)) => command(&mut trainer.lock()?.record(encoder)?, adopted),
            Some(Bound::Solver(solver)) => command(&mut solver.lock()?.record(encoder)?, adopted),
            Some(Bound::Predictor(predictor)) => command(&mut predictor.lock()?.record(encoder)?, adopted),
            None => Err(Failure::argument("no trainer, solver or predictor is bound to the frame")),
        }
    })
}

/// The outcome of a recorder's call.
fn recorded(outcome: nilgrad::Result<&mut Recorder>) -> Result<()> {
    Ok(outcome.map(drop)?)
}

/// An empty frame for an adopted device.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_frame_new(
    device: Option<&NilgradDevice>,
    result: Option<&mut *mut NilgradFrame>,
) -> NilgradStatus {
    create(result, || {
        let frame = Frame { encoder: None, bound: None, adopted: adopted(device)?.clone() };
        Ok(NilgradFrame(Handle::new(frame, None)))
    })
}

/// Chooses what the following commands are for, in this and later submissions.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_frame_bind_trainer(
    frame: Option<&NilgradFrame>,
    trainer: Option<&NilgradTrainer>,
) -> NilgradStatus {
    bind(frame, trainer.map(|trainer| &trainer.0), "trainer", Bound::Trainer)
}

/// Likewise.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_frame_bind_solver(
    frame: Option<&NilgradFrame>,
    solver: Option<&NilgradSolver>,
) -> NilgradStatus {
    bind(frame, solver.map(|solver| &solver.0), "solver", Bound::Solver)
}

/// Likewise.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_frame_bind_predictor(
    frame: Option<&NilgradFrame>,
    predictor: Option<&NilgradPredictor>,
) -> NilgradStatus {
    bind(frame, predictor.map(|predictor| &predictor.0), "predictor", Bound::Predictor)
}

/// Starts a batch of up to "batch" rows, with the main input. The batch stays in place until the next one.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_frame_input(
    frame: Option<&NilgradFrame>,
    range: NilgradRange,
    rows: usize,
) -> NilgradStatus {
    record(frame, |recorder, device| recorded(recorder.input(range.slice(device)?, rows)))
}

/// Gives one of the batch's further inputs.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_frame_named_input(
    frame: Option<&NilgradFrame>,
    name: Text,
    range: NilgradRange,
) -> NilgradStatus {
    record(frame, |recorder, device| {
        recorded(recorder.named_input(name.required("name")?, range.slice(device)?))
    })
}

/// Uses only as many of the batch's rows as the uint32_t in the range says, which a shader may have written.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_frame_valid_rows(
    frame: Option<&NilgradFrame>,
    range: NilgradRange,
) -> NilgradStatus {
    record(frame, |recorder, device| recorded(recorder.valid_rows(range.slice(device)?)))
}

/// Gives the first output's targets or, with no "loss", the gradient of the app's loss with respect to it.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_frame_target(frame: Option<&NilgradFrame>, range: NilgradRange) -> NilgradStatus {
    record(frame, |recorder, device| recorded(recorder.target(range.slice(device)?)))
}

/// Gives each row's weight, with the setting "row_weights".
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_frame_row_weights(
    frame: Option<&NilgradFrame>,
    range: NilgradRange,
) -> NilgradStatus {
    record(frame, |recorder, device| recorded(recorder.row_weights(range.slice(device)?)))
}

/// Gives the gradient of the app's loss with respect to the normals.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_frame_normal_gradient(
    frame: Option<&NilgradFrame>,
    range: NilgradRange,
) -> NilgradStatus {
    record(frame, |recorder, device| recorded(recorder.normal_gradient(range.slice(device)?)))
}

/// Computes the output, and any normals.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_frame_forward(frame: Option<&NilgradFrame>) -> NilgradStatus {
    record(frame, |recorder, _| recorded(recorder.forward()))
}

/// Computes the loss and the gradients.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_frame_gradients(frame: Option<&NilgradFrame>) -> NilgradStatus {
    record(frame, |recorder, _| recorded(recorder.gradients()))
}

/// Updates a trainer's weights, and first computes the gradients if necessary.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_frame_step(frame: Option<&NilgradFrame>) -> NilgradStatus {
    record(frame, |recorder, _| recorded(recorder.step()))
}

/// Clears a trainer's momentum or Adam's means.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_frame_reset_optimizer(frame: Option<&NilgradFrame>) -> NilgradStatus {
    record(frame, |recorder, _| recorded(recorder.reset_optimizer()))
}

/// Replaces a parameter, or all weights, by the floats in the range.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_frame_write(
    frame: Option<&NilgradFrame>,
    part: NilgradPart,
    name: Text,
    range: NilgradRange,
) -> NilgradStatus {
    record(frame, |recorder, device| recorded(recorder.write(part_of(part, &name)?, range.slice(device)?)))
}

/// Copies a result into the range.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_frame_copy(
    frame: Option<&NilgradFrame>,
    part: NilgradPart,
    name: Text,
    range: NilgradRange,
) -> NilgradStatus {
    record(frame, |recorder, device| recorded(recorder.copy(part_of(part, &name)?, range.slice(device)?)))
}

/// Sends a result to the host. The reading's last result must have been taken.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_frame_read(
    frame: Option<&NilgradFrame>,
    part: NilgradPart,
    name: Text,
    reading: Option<&NilgradReading>,
) -> NilgradStatus {
    record(frame, |recorder, device| {
        let reading = &required(reading, "reading")?.0;
        device.require_own(reading.adopted.as_ref(), "reading")?;
        recorded(recorder.read(part_of(part, &name)?, &mut *reading.lock()?))
    })
}

/// Submits the commands without waiting for them, and leaves the frame empty. They run after all that the app has
/// submitted to the queue, and before all that it submits later: barriers on both sides are included.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_frame_submit(frame: Option<&NilgradFrame>) -> NilgradStatus {
    call(|| {
        let Frame { encoder, adopted, .. } = &mut *lock_frame(frame)?;
        let Adopted { device, queue, .. } = &**adopted;
        let encoder = encoder.take().unwrap_or_else(|| new_encoder(device));
        let commands = adopted.guarded(|| between_barriers(device, encoder.finish()))?;
        adopted.guarded(|| queue.submit(commands)).map(drop)
    })
}

/// Commands that have not been submitted are dropped.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_frame_free(frame: Option<Box<NilgradFrame>>) {
    free(frame);
}
