//! Building models in code.

use super::*;
use crate::model::onnx::tests::{counting, operations};

fn perceptron(seed: u64) -> Model {
    let mut b = Builder::new(seed);
    let x = b.input("input", &[100]);
    let h = b.linear("fc1", x, 20);
    let h = b.relu(h);
    let y = b.linear("fc2", h, 3);
    b.finish(y).unwrap()
}

#[test]
fn linear_layers_are_named_shaped_and_drawn_as_in_pytorch() {
    let model = perceptron(1);
    let shapes: Vec<_> =
        model.parameters().map(|(name, values)| format!("{name} {:?}", values.shape())).collect();
    assert_eq!(shapes, ["fc1.weight [20, 100]", "fc1.bias [20]", "fc2.weight [3, 20]", "fc2.bias [3]"]);
    let weights = model.parameter("fc1.weight").unwrap().values();
    assert!(weights.iter().all(|weight| weight.abs() <= 0.1));
    assert!(weights.iter().any(|&weight| weight > 0.099) && weights.iter().any(|&weight| weight < -0.099));
}

#[test]
fn the_seed_decides_the_weights() {
    assert!(perceptron(1).parameters().eq(perceptron(1).parameters()));
    assert!(perceptron(1).parameters().ne(perceptron(2).parameters()));
}

#[test]
fn a_built_model_is_the_same_after_saving() {
    let model = perceptron(1);
    assert_eq!(
        Model::from_onnx(&model.to_onnx().unwrap()).unwrap().graph(5).unwrap(),
        model.graph(5).unwrap()
    );
}

#[test]
fn a_name_used_again_shares_its_weights_at_any_rank() {
    let mut b = Builder::new(0);
    let x = b.input("x", &[12]);
    let h = b.reshape(x, &[-1, 3, 4]);
    assert_eq!(b.shape(h), [1, 3, 4]);
    let h = b.linear("mix", h, 4);
    let y = b.linear("mix", h, 4);
    let model = b.finish(y).unwrap();
    assert_eq!(model.summary().parameters.iter().map(|p| p.uses).collect::<Vec<_>>(), [2, 2]);
    assert_eq!(
        operations(&model.graph(1).unwrap()),
        ["Reshape", "Transpose", "MatMul", "Transpose", "MatMul"]
    );
}

#[test]
fn a_constant_is_no_parameter() {
    let mut b = Builder::new(0);
    let x = b.input("x", &[2]);
    let scale = b.constant(counting(&[2]));
    let shift = b.parameter("shift", counting(&[2]));
    let h = b.mul(x, scale);
    let y = b.sub(h, shift);
    assert_eq!(b.finish(y).unwrap().parameters().map(|(name, _)| name).collect::<Vec<_>>(), ["shift"]);
}

#[test]
fn finish_returns_the_first_error() {
    type Mistake = fn(&mut Builder, Value) -> Value;
    let cases: [(Mistake, &str); 8] = [
        (|b, x| b.reshape(x, &[0, 5]), "cannot reshape"),
        (|b, x| b.softmax(x, 0), "along the batch axis"),
        (|b, x| b.op("Det", &[x], &[]), "unsupported operations: Det"),
        (|b, x| b.op("ReduceMean", &[x], &[("axes", [1].into())]), "axes as an input"),
        (|b, x| b.linear("huge", x, usize::MAX), "limit"),
        (|b, _| b.input("x", &[4]), "\"x\""),
        (|_, _| Builder::new(0).input("x", &[4]), "another Builder"),
        (|b, x| [4, 5].map(|outputs| b.linear("fc", x, outputs))[1], "\"fc.weight\" has shape [4, 4]"),
    ];
    for (mistake, words) in cases {
        let mut b = Builder::new(0);
        let x = b.input("x", &[4]);
        let h = mistake(&mut b, x);
        let y = b.layer_norm("norm", h);
        let message = b.finish(y).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn a_grid_of_one_level_has_its_finest_resolution() {
    let mut b = Builder::new(0);
    let x = b.input("x", &[1]);
    let y = b.hash_grid("grid", x, &HashGrid { levels: 1, ..HashGrid::new(64) });
    assert_eq!(b.finish(y).unwrap().parameter("grid.table").unwrap().shape(), [65, 2]);
}

#[test]
fn an_operator_of_a_later_opset_raises_the_models() {
    let mut b = Builder::new(0);
    let x = b.input("x", &[1]);
    let y = b.op("Swish", &[x], &[]);
    assert_eq!([perceptron(0), b.finish(y).unwrap()].map(|model| model.summary().opset), [20, 24]);
}
