//! How a classifier's output is read: its logits before a softmax or a sigmoid, and the axis of its classes.

use super::case::assert_close;
use super::devices;
use crate::model::onnx::tensor::Type;
use crate::model::onnx::tests::Sketch;
use crate::{
    Array, Device, Gradients, Loss, Model, Optimizer, Options, Predictor, Result, Solver, Trainer, Training,
};

fn waves(shape: &[usize]) -> Array {
    Array::from_fn(shape, |at| (1.7 * at as f32).sin())
}

/// `z` is the layer's result, with `classes` features on the last axis.
fn ending_in(nodes: &str, row: &str, classes: usize) -> Model {
    let sketch = Sketch::new(&[0]).input("x", Type::F32, &format!("n,{row}"));
    let sketch = sketch.floats("w", &[3, classes], waves(&[3, classes]).values());
    let numbers = [("one", 1.0), ("half", 0.5), ("small", 1e-7)];
    let sketch = numbers.into_iter().fold(sketch, |sketch, (name, value)| sketch.floats(name, &[], &[value]));
    sketch.nodes(&format!("z = MatMul x w; {nodes}")).load().unwrap()
}

fn solve(model: &Model, options: &Options, x: &Array, y: &Array) -> Result<Gradients> {
    Solver::new(&Device::cpu(), model, options)?.gradients(x, y)
}

#[track_caller]
fn assert_same(got: &Gradients, want: &Gradients, what: &str) {
    let values = |found: &Gradients| {
        Vec::from_iter(
            found.get("w").unwrap().values().iter().chain(&[found.loss()]).map(|&value| f64::from(value)),
        )
    };
    assert_close(&values(got), &values(want), 1e-6, what);
}

#[track_caller]
fn assert_refused(result: Result<Gradients>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "{message}");
}

/// Some rows saturate any softmax, whose logarithm would then be −∞.
fn steep_rows() -> Array {
    Array::from_fn([4, 3], |at| [1.0, 300.0][at / 6] * (at as f32).cos())
}

#[test]
fn cross_entropy_takes_the_logits_of_a_softmax_however_it_is_written() {
    let options = Options::new(Loss::CrossEntropy, 4);
    let labels = Array::new([4], [0.0, 3.0, 1.0, 2.0]).unwrap();
    let want = solve(&ending_in("y = Identity z", "3", 4), &options, &steep_rows(), &labels).unwrap();
    for nodes in [
        "y = Softmax z",
        "y = LogSoftmax z",
        "l = LogSoftmax z; y = Exp l",
        "p = Softmax z; y = Mul p one",
        "p = Softmax z; y = Clip p small one",
        "p = Softmax z; h = Cast p to=10; y = Cast h to=1",
        "u = Unsqueeze z [2]; p = Softmax u axis=1; y = Flatten p",
        "e = Exp z; s = ReduceSum e [1]; y = Div e s",
        "e = Exp z; s = ReduceSum e [1] keepdims=0; u = Unsqueeze s [1]; r = Reciprocal u; y = Mul r e",
    ] {
        let got = solve(&ending_in(nodes, "3", 4), &options, &steep_rows(), &labels);
        assert_same(&got.unwrap(), &want, nodes);
    }
}

#[test]
fn bce_takes_the_logits_of_a_sigmoid_and_two_classes_from_one_get_the_same_loss() {
    let bce = Options::new(Loss::Bce, 4);
    let labels = Array::new([4, 1], [0.0, 1.0, 1.0, 0.0]).unwrap();
    let want = solve(&ending_in("y = Identity z", "3", 1), &bce, &steep_rows(), &labels).unwrap();
    for (nodes, loss) in [
        ("y = Sigmoid z", Loss::Bce),
        ("p = Sigmoid z; y = Squeeze p [1]", Loss::Bce),
        ("m = Neg z; e = Exp m; d = Add one e; y = Div one d", Loss::Bce),
        ("m = Neg z; p = Sigmoid m; y = Sub one p", Loss::Bce),
        ("p = Sigmoid z; q = Sub one p; y = Concat q p axis=1", Loss::CrossEntropy),
    ] {
        let got = solve(&ending_in(nodes, "3", 1), &Options::new(loss, 4), &steep_rows(), &labels);
        assert_same(&got.unwrap(), &want, nodes);
    }
}

#[test]
fn probabilities_with_no_logits_for_the_loss_are_refused() {
    let x = waves(&[4, 3]);
    let labels = Array::from_fn([4, 4], |at| f32::from(at % 5 == 0));
    for (nodes, loss, cause) in [
        ("y = Sigmoid z", Loss::CrossEntropy, "ends in a sigmoid, which goes with bce"),
        ("y = Softmax z", Loss::Bce, "ends in a softmax, which goes with cross-entropy"),
        ("y = HardSigmoid z", Loss::Bce, "holds probabilities"),
        ("p = Softmax z; m = Neg z; q = Softmax m; y = Mean p q", Loss::CrossEntropy, "holds probabilities"),
        ("t = Tanh z; u = Add t one; y = Mul u half", Loss::Bce, "holds probabilities"),
    ] {
        assert_refused(solve(&ending_in(nodes, "3", 4), &Options::new(loss, 4), &x, &labels), cause);
    }
    let scaled = ending_in("p = Sigmoid z; q = Sub p half; y = Div q small", "3", 4);
    assert!(solve(&scaled, &Options::new(Loss::Bce, 4), &x, &labels).is_ok(), "these are logits");
}

#[test]
fn a_trainer_scores_the_logits_and_predicts_the_probabilities() {
    let x = waves(&[4, 3]);
    let labels = Array::new([4, 1], [0.0, 1.0, 1.0, 0.0]).unwrap();
    let [plain, squashed] = ["y = Identity z", "y = Sigmoid z"].map(|nodes| ending_in(nodes, "3", 1));
    let options = Options::new(Loss::Bce, 4);
    let sgd = Training::new(Optimizer::Sgd, 0.5);
    for device in devices() {
        let [want, got] = [&plain, &squashed].map(|model| {
            let mut trainer = Trainer::new(&device, model, &options, &sgd).unwrap();
            trainer.step(&x, &labels).unwrap();
            (trainer.evaluate(&x, &labels).unwrap(), trainer.predict(&x).unwrap(), trainer.model().unwrap())
        });
        assert_eq!((got.0.loss, got.0.accuracy), (want.0.loss, want.0.accuracy));
        let saved = Predictor::new(&Device::cpu(), &got.2, 4).unwrap().predict(&x).unwrap();
        let sigmoids = Vec::from_iter(want.1.values().iter().map(|&z| 1.0 / (1.0 + f64::from(-z).exp())));
        for probabilities in [got.1, saved] {
            assert_close(
                &Vec::from_iter(probabilities.values().iter().map(|&p| p.into())),
                &sigmoids,
                1e-6,
                "p",
            );
        }
    }
}

#[test]
fn the_model_tells_the_axis_of_the_classes_at_every_length() {
    let options = Options::new(Loss::CrossEntropy, 2);
    for length in [3, 4, 5] {
        let x = waves(&[2, length, 3]);
        let labels = Array::from_fn([2, length], |at| (at * 7 % 4) as f32);
        let rows = x.reshape([2 * length, 3]).unwrap();
        let list = labels.reshape([2 * length]).unwrap();
        let want = solve(&ending_in("y = Identity z", "3", 4), &options, &rows, &list).unwrap();
        for nodes in [
            "y = Identity z",
            "y = Transpose z perm=0,2,1",
            "p = Softmax z; y = Transpose p perm=0,2,1",
            "s = Shape z; f = Reshape z [-1,4]; g = Mul f one; y = Reshape g s",
        ] {
            let model = ending_in(nodes, "length,3", 4);
            assert_same(&solve(&model, &options, &x, &labels).unwrap(), &want, nodes);
        }
    }
}

#[test]
fn an_axis_that_the_model_does_not_tell_must_be_named() {
    let by_default = Options::new(Loss::CrossEntropy, 2);
    let along = |axis| Options { class_axis: Some(axis), ..by_default.clone() };
    let labels = Array::from_fn([2, 4], |at| (at % 3) as f32);

    let square = ending_in("y = Reshape z [0,4,4]", "3", 16);
    let x = waves(&[2, 3]);
    assert_refused(solve(&square, &by_default, &x, &labels), "set the class axis");
    assert_refused(solve(&square, &along(3), &x, &labels), "the class axis 3 is none");
    let turned = ending_in("r = Reshape z [0,4,4]; y = Transpose r perm=0,2,1", "3", 16);
    let want = solve(&turned, &along(1), &x, &labels).unwrap();
    assert_same(&solve(&square, &along(-1), &x, &labels).unwrap(), &want, "the last axis");

    // Places are the classes here. At a length of 4 the same target would mean the features.
    let pointer = ending_in("y = Identity z", "length,3", 4);
    let x = waves(&[2, 5, 3]);
    assert_refused(solve(&pointer, &by_default, &x, &labels), "set the class axis");
    let want = solve(&pointer, &along(1), &x, &labels).unwrap();
    let fixed = ending_in("y = Identity z", "5,3", 4);
    assert_same(&solve(&fixed, &by_default, &x, &labels).unwrap(), &want, "fixed lengths");
}

#[test]
fn a_model_that_takes_whole_batches_is_evaluated_on_every_row_once() {
    // The last term mixes the rows, and changes nothing.
    let mixing = ending_in("m = ReduceMean z [0]; d = Sub m m; y = Add z d", "3", 4);
    let x = waves(&[7, 3]);
    let labels = Array::new([7], [0.0, 1.0, -100.0, 3.0, 2.0, 2.0, 1.0]).unwrap();
    let options = Options::new(Loss::CrossEntropy, 4);
    let sgd = Training::new(Optimizer::Sgd, 0.5);
    let [got, want] = [mixing, ending_in("y = Identity z", "3", 4)].map(|model| {
        Trainer::new(&Device::cpu(), &model, &options, &sgd).unwrap().evaluate(&x, &labels).unwrap()
    });
    assert_eq!(got.classes(), want.classes());
    assert_close(&[got.loss], &[want.loss], 1e-6, "the loss");
}
