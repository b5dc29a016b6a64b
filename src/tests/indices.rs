//! Indices at run time: their range, their gradients, and NaN in what selects.

use super::devices;
use crate::model::onnx::proto::Entry;
use crate::model::onnx::tensor::Type;
use crate::model::onnx::tests::{Sketch, counting};
use crate::{
    Array, Audit, Device, Error, Loss, Model, Optimizer, Options, Predictor, Solver, Trainer, Training,
};

fn lookup(element_type: Type, nodes: &str) -> Model {
    Sketch::new(&[0]).input("x", element_type, "n,3").weight("table", &[5, 1]).nodes(nodes).load().unwrap()
}

fn ids(values: [f32; 6]) -> Array {
    Array::new([2, 3], values).unwrap()
}

#[test]
fn an_embedding_is_a_layer_whose_rows_sum_their_tokens_gradients() {
    let model = lookup(Type::I64, "y = Gather table x");
    for device in devices() {
        let mut solver = Solver::new(&device, &model, &Options::new(Loss::OutputGradient, 2)).unwrap();
        // A rare token's gradient keeps its digits beside a common one's.
        let seed = Array::new([2, 3, 1], [1.0, 2.0, 3e-20, 4.0, 1e10, 6.0]).unwrap();
        let gradients = solver.gradients(&ids([4.0, 0.0, 1.0, -1.0, 3.0, 0.0]), &seed).unwrap();
        assert_eq!(gradients.get("table").unwrap().values(), [8.0, 3e-20, 0.0, 1e10, 5.0]);
        assert_eq!(solver.statistics().weight_depth, 1);
    }
}

#[test]
fn the_padding_row_that_pytorch_notes_is_read_and_gets_no_gradient() {
    let mut sketch =
        Sketch::new(&[0]).input("x", Type::I64, "n,3").weight("table", &[5, 1]).nodes("y = Gather table x");
    let value = "%e : [num_users=1] = call_function[target=torch.ops.aten.embedding.default](args = (%p, %x, 1), kwargs = {})";
    sketch.graph().node[0]
        .metadata_props
        .push(Entry { key: "pkg.torch.onnx.fx_node".to_owned(), value: value.to_owned() });
    let mut solver =
        Solver::new(&Device::cpu(), &sketch.load().unwrap(), &Options::new(Loss::OutputGradient, 2)).unwrap();
    let gradients =
        solver.gradients(&ids([0.0, 1.0, 1.0, 2.0, 2.0, 1.0]), &Array::from_fn([2, 3, 1], |_| 1.0)).unwrap();
    assert_eq!(
        (gradients.loss(), gradients.get("table").unwrap().values()),
        (13.0, &[1.0, 0.0, 2.0, 0.0, 0.0][..])
    );
}

/// What each way to run a model says of `x`.
fn refusals(device: &Device, model: &Model, x: &Array) -> Vec<Error> {
    let options = Options::new(Loss::Mse, 2);
    let y = counting(&[&[2], model.output_shape()].concat());
    let mut trainer = Trainer::new(device, model, &options, &Training::new(Optimizer::Sgd, 0.1)).unwrap();
    vec![
        Solver::new(device, model, &options).unwrap().gradients(x, &y).unwrap_err(),
        Predictor::new(device, model, 1).unwrap().predict(x).unwrap_err(),
        trainer.evaluate(x, &y).unwrap_err(),
        Audit::measure_terms(device, model, &options, x, &y).unwrap_err(),
    ]
}

#[test]
fn an_index_out_of_range_names_its_input_and_place() {
    let x = ids([0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    for (element_type, nodes, cause) in [
        (
            Type::I64,
            "s = Slice x [2] [3] [1]; y = Gather table s",
            "\"x\" holds 5 at index [1, 2], but node \"y\" indexes 5",
        ),
        (Type::I64, "s = Mul x #2; y = Gather table s", "gets 6 at index [1, 0"),
        (Type::F32, "s = Cast x to=7; y = Gather table s", "computed from the input \"x\""),
    ] {
        let model = lookup(element_type, nodes);
        for error in devices()
            .iter()
            .take(if element_type == Type::F32 { 2 } else { 1 })
            .flat_map(|device| refusals(device, &model, &x))
        {
            assert!(error.to_string().contains(cause), "{nodes}: {error}");
        }
    }
}

#[test]
fn an_integer_that_outgrows_its_type_is_an_error_whatever_computes_it() {
    for (element_type, node, fits, result, too_large) in [
        (Type::U8, "s = Add x x", 127.0, 254.0, 128.0),
        (Type::I32, "s = PRelu x x", -4095.0, 16_769_025.0, -4097.0),
        (Type::I64, "i = Mul x #0; s = ScatterElements x i x axis=1 reduction=add", 4e6, 16e6, 5e6),
    ] {
        let model = lookup(element_type, &format!("{node}; y = Cast s to=1"));
        for device in devices().iter() {
            let mut predictor = Predictor::new(device, &model, 2).unwrap();
            assert_eq!(predictor.predict(&ids([fits; 6])).unwrap().values()[0], result, "{node}");
            let error = predictor.predict(&ids([too_large; 6])).unwrap_err().to_string();
            assert!(error.contains("node \"s\""), "{node}: {error}");
        }
    }
}

#[test]
fn a_trainer_refuses_a_bad_token_before_it_steps() {
    let model = lookup(Type::I64, "y = Gather table x");
    let options = Options::new(Loss::Mse, 2);
    let mut trainer =
        Trainer::new(&Device::cpu(), &model, &options, &Training::new(Optimizer::Sgd, 0.1)).unwrap();
    for (bad, cause) in
        [(-6.0, "holds -6 at index [0, 1]"), (0.5, "takes whole numbers"), (16_777_216.0, "to 16777215")]
    {
        let x = ids([0.0, bad, 0.0, 0.0, 0.0, 0.0]);
        let y = counting(&[2, 3, 1]);
        for error in [trainer.step(&x, &y).unwrap_err(), trainer.load_data(&x, &y).unwrap_err()] {
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
    assert_eq!(trainer.progress().unwrap().steps, 0);
}

#[test]
fn no_selection_or_reduction_swallows_a_nan() {
    let all = [
        "MaxPool l kernel_shape=2, strides=2,",
        "GlobalMaxPool l",
        "ReduceMax l [2]",
        "ReduceMin l [2]",
        "ReduceLogSumExp l [2]",
        "TopK l [1]",
        "Relu l",
        "Max l x",
        "Max x l",
        "Min l x",
        "Min x l",
        "Clip l",
        "HardSigmoid l",
        "Sign l",
        "ThresholdedRelu l",
        "Softmax l",
    ];
    let names = Vec::from_iter((0..all.len()).map(|number| format!("y{number}")));
    let nodes = Vec::from_iter(names.iter().zip(all).map(|(name, node)| format!("{name} = {node}")));
    let sketch = Sketch::new(&[0, 1, 4]).nodes(&format!("l = Log x; y = Neg l; {}", nodes.join("; ")));
    let model = names.iter().fold(sketch, |sketch, name| sketch.output(name)).load().unwrap();
    for device in devices() {
        let mut predictor = Predictor::new(&device, &model, 1).unwrap();
        for x in [[-1.0, 4.0, 2.0, 3.0], [4.0, -1.0, 2.0, 3.0]] {
            let outputs = predictor.predict_named(&Array::new([1, 1, 4], x).unwrap().into()).unwrap();
            for (name, node) in names.iter().zip(all) {
                let values = outputs.get(name).unwrap().values();
                assert!(
                    values.iter().any(|value| value.is_nan()),
                    "{node} of {x:?} on {} is {values:?}",
                    device.info()
                );
            }
        }
    }
}
