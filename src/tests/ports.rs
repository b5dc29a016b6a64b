//! Several inputs and outputs, inputs without rows, and lengths that come from the data.

use super::case::{Results, SINGLE};
use super::{devices, gpu};
use crate::base::limits::MAX_VARIANTS;
use crate::model::onnx::tensor::Type;
use crate::model::onnx::tests::{Sketch, counting};
use crate::{Array, Arrays, Device, Loss, Model, Optimizer, Options, Predictor, Solver, Trainer, Training};

fn wave(shape: &[usize]) -> Array {
    Array::from_fn(shape, |at| (at as f32).sin())
}

/// y = Σ over the length of tanh(x · w).
fn summing() -> Model {
    let sketch = Sketch::new(&[0]).input("x", Type::F32, "n,length,2").floats("w", &[2, 1], &[0.5, -0.25]);
    sketch.nodes("h = MatMul x w; t = Tanh h; y = ReduceSum t [1] keepdims=0").load().unwrap()
}

/// y = x · w + shift and z = x · v, where all rows share the shift.
fn two_heads() -> Model {
    let sketch =
        Sketch::new(&[0, 2]).input("shift", Type::F32, "1").weight("w", &[2, 1]).weight("v", &[2, 1]);
    sketch.output("z").nodes("h = MatMul x w; y = Add h shift; z = MatMul x v").load().unwrap()
}

fn heads_inputs() -> Arrays {
    Arrays::new().with("x", counting(&[3, 2])).with("shift", counting(&[1]))
}

#[test]
fn each_output_adds_its_own_loss_and_a_shared_input_gets_the_sum_of_its_rows() {
    for device in devices() {
        // One row at a time.
        let options = Options { input_gradient: true, ..Options::new(Loss::OutputGradient, 1) };
        let mut solver = Solver::new(&device, &two_heads(), &options).unwrap();
        let seeds = Arrays::new().with("y", counting(&[3, 1]));
        let one = Results::of(&solver.gradients_named(&heads_inputs(), &seeds).unwrap());
        assert_eq!(
            ["loss", "w", "v", "shift"].map(|name| one.get(name)),
            [&[84.0][..], &[22.0, 28.0], &[0.0; 2], &[6.0]]
        );
        let seeds = seeds.with("z", Array::from_fn([3, 1], |_| 1.0));
        let both = Results::of(&solver.gradients_named(&heads_inputs(), &seeds).unwrap());
        assert_eq!(
            ["loss", "v", "x"].map(|name| both.get(name)),
            [&[117.0][..], &[9.0, 12.0], &[2.0, 4.0, 3.0, 6.0, 4.0, 8.0]]
        );
        let outputs =
            Predictor::new(&device, &two_heads(), 2).unwrap().predict_named(&heads_inputs()).unwrap();
        assert_eq!(
            ["y", "z"].map(|name| outputs.get(name).unwrap().values()),
            [[6.0, 12.0, 18.0], [5.0, 11.0, 17.0]]
        );
    }
}

#[test]
fn a_missing_or_unknown_name_is_refused() {
    let mut solver = Solver::new(&Device::cpu(), &two_heads(), &Options::new(Loss::Mse, 3)).unwrap();
    let target = counting(&[3, 1]);
    for (inputs, targets, cause) in [
        (
            Arrays::new().with("x", counting(&[3, 2])),
            Arrays::new().with("y", target.clone()),
            "\"shift\" is missing",
        ),
        (heads_inputs(), Arrays::new().with("u", target.clone()), "no output \"u\"; it has \"y\", \"z\""),
        (heads_inputs(), target.clone().into(), "say which"),
        (heads_inputs(), Arrays::new(), "no output has a target"),
        (
            heads_inputs().with("shift", counting(&[2])),
            Arrays::new().with("y", target),
            "\"shift\" has shape [2]",
        ),
    ] {
        let error = solver.gradients_named(&inputs, &targets).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_step_on_one_output_leaves_the_other_heads_weights_alone() {
    let training = Training::new(Optimizer::AdamW, 0.1);
    let mut trainer =
        Trainer::new(&Device::cpu(), &two_heads(), &Options::new(Loss::Mse, 3), &training).unwrap();
    let mut step = |output: &str| {
        trainer.step_named(&heads_inputs(), &Arrays::new().with(output, wave(&[3, 1]))).unwrap();
        let model = trainer.model().unwrap();
        ["w", "v"].map(|name| model.parameter(name).unwrap().clone())
    };
    let first = step("z");
    let second = step("y");
    assert!(first[0] == counting(&[2, 1]) && first[1] != counting(&[2, 1]));
    assert!(second[0] != first[0] && second[1] == first[1]);
}

#[test]
fn a_new_length_uses_the_weights_on_the_device() {
    let options = Options::new(Loss::Mse, 3);
    let new = Array::new([2, 1], [0.1, 0.9]).unwrap();
    let mut solver = Solver::new(gpu(), &summing(), &options).unwrap();
    solver.set_parameter("w", new.clone()).unwrap();
    let weights = |solver: &Solver| {
        let variant = solver.variants.current();
        let system = &variant.code.system;
        let (_, location) = system.weights.parameter(&system.graph, "w").unwrap();
        variant.executable.player().unwrap().buffers[location.slot].clone()
    };
    let buffer = weights(&solver);
    let mut model = summing();
    model.set_parameter("w", new).unwrap();
    for len in [5, 2, 5] {
        let x = wave(&[3, len, 2]);
        let y = wave(&[3, 1]);
        let want = Solver::for_batch(&Device::cpu(), &model, &options, &(&x).into(), &(&y).into())
            .unwrap()
            .gradients(&x, &y)
            .unwrap();
        Results::of(&solver.gradients(&x, &y).unwrap()).assert_close(
            &Results::of(&want),
            SINGLE,
            "a new length",
        );
        assert!(solver.check(&x, &y).unwrap().passed && weights(&solver) == buffer);
    }
    assert_eq!(solver.variants.all().len(), 3);
}

#[test]
fn training_goes_on_across_lengths_and_keeps_only_some_programs() {
    let options = Options::new(Loss::Mse, 3);
    let training = Training::new(Optimizer::Adam, 0.05);
    let [mut padded, mut exact] =
        [(); 2].map(|()| Trainer::new(&Device::cpu(), &summing(), &options, &training).unwrap());
    for len in (1..14).chain([2, 13]) {
        let x = wave(&[3, len, 2]);
        let y = wave(&[3, 1]);
        exact.step(&x, &y).unwrap();
        // Zeros add nothing to the sum.
        let value = |at: usize| if at % 32 < 2 * len { x.values()[at / 32 * 2 * len + at % 32] } else { 0.0 };
        padded.step(&Array::from_fn([3, 16, 2], value), &y).unwrap();
    }
    assert_eq!((exact.variants.all().len(), padded.variants.all().len()), (MAX_VARIANTS, 1));
    assert_eq!(exact.progress().unwrap().steps, 15);
    let [got, want] =
        [exact, padded].map(|mut trainer| trainer.model().unwrap().parameter("w").unwrap().values().to_vec());
    assert!(got.iter().zip(&want).all(|(a, b)| (a - b).abs() < 1e-5), "{got:?}, not {want:?}");
}

#[test]
fn a_model_that_suits_no_trial_gets_its_lengths_from_data_or_by_name() {
    let sketch = Sketch::new(&[0]).input("x", Type::F32, "n,length").weight("w", &[7, 1]);
    let mut model = sketch.nodes("y = MatMul x w").load().unwrap();
    let options = Options::new(Loss::Mse, 1);
    assert!(Solver::new(&Device::cpu(), &model, &options).unwrap_err().to_string().contains("--dim"));
    let x = counting(&[1, 7]);
    let y = Array::from_fn([1, 1], |_| 139.0);
    let mut solver = Solver::for_batch(&Device::cpu(), &model, &options, &(&x).into(), &(&y).into()).unwrap();
    assert_eq!(solver.gradients(&x, &y).unwrap().loss(), 1.0);
    model.set_lengths([("length", 7)]).unwrap();
    assert_eq!((model.input_shape(), model.parameters().count()), (&[7][..], 1));
    assert!(model.set_lengths([("n", 7)]).unwrap_err().to_string().contains("batch size"));
}

#[test]
fn a_recorder_takes_each_input_and_gives_each_output_by_name() {
    use wgpu::util::{BufferInitDescriptor, DeviceExt};

    use crate::{Part, Reading};
    let context = gpu().gpu.as_ref().unwrap();
    let [x, shift] = [&[3, 2][..], &[1]].map(counting).map(|array| {
        let contents = bytemuck::cast_slice(array.values());
        let usage = wgpu::BufferUsages::COPY_SRC;
        context.device.create_buffer_init(&BufferInitDescriptor { label: None, contents, usage })
    });
    let mut predictor = Predictor::new(gpu(), &two_heads(), 3).unwrap();
    let mut readings = [Reading::new(), Reading::new()];
    let mut encoder = context.device.create_command_encoder(&Default::default());
    let mut recorder = predictor.record(&mut encoder).unwrap();
    let early = recorder.input(x.slice(..), 3).unwrap().forward().unwrap_err().to_string();
    assert!(early.contains("lacks \"shift\""), "{early}");
    recorder.named_input("shift", shift.slice(..)).unwrap().forward().unwrap();
    recorder
        .read(Part::Output, &mut readings[0])
        .unwrap()
        .read(Part::NamedOutput("z"), &mut readings[1])
        .unwrap();
    context.queue.submit([encoder.finish()]);
    let got = readings.map(|mut reading| pollster::block_on(reading.wait()).unwrap().values().to_vec());
    assert_eq!(got, [[6.0, 12.0, 18.0], [5.0, 11.0, 17.0]]);
}

#[test]
fn leaving_out_an_output_that_mixes_rows_frees_the_batch_and_keeps_the_file() {
    let sketch = Sketch::new(&[0, 2]).weight("w", &[2, 1]).weight("v", &[1]).output("z");
    let mut model = sketch.nodes("y = MatMul x w; s = ReduceSum y; z = Mul s v").load().unwrap();
    assert!(model.mixes_rows());
    model.keep_outputs(&["y"]).unwrap();
    model.set_parameter("v", wave(&[1])).unwrap();
    assert!(!model.mixes_rows() && model.summary().outputs.len() == 1);
    let saved = Model::from_onnx(&model.to_onnx().unwrap()).unwrap();
    assert_eq!((saved.summary().outputs.len(), saved.parameter("v")), (2, Some(&wave(&[1]))));
}
