//! Cross-entropy with soft labels, with ignored ones, and with its classes on the last axis.

use super::case::{Case, SINGLE, assert_close};
use super::devices;
use super::net::Net;
use crate::model::onnx::tests::Sketch;
use crate::{Array, Device, Loss, Optimizer, Options, Trainer, Training};

/// Three rows of two places with three classes, whose logits are the input. Its softmax is 1 : 2 : 5 everywhere.
fn logits(target: Array) -> Case {
    let (net, x) = Net::new(0, &[1, 2, 3]);
    let input = Array::from_fn([3, 2, 3], |at| [1_f32, 2.0, 5.0][at % 3].ln());
    // Two rows at a time, so that the mean spans pieces.
    Case { input, target, ..net.case("logits", x, Loss::CrossEntropy, 2) }
}

const SOFTMAX: [f64; 3] = [0.125, 0.25, 0.625];

/// `shares` has a label for each place, or none where that is ignored.
fn assert_cross_entropy(target: Array, shares: [Option<[f64; 3]>; 6]) {
    let count = shares.iter().flatten().count() as f64;
    let loss = -shares
        .iter()
        .flatten()
        .flat_map(|label| label.iter().zip(SOFTMAX))
        .map(|(t, p)| t * p.ln())
        .sum::<f64>()
        / count;
    let gradient = shares.map(|label| {
        [0, 1, 2].map(|class| label.map_or(0.0, |label| (SOFTMAX[class] - label[class]) / count))
    });
    for device in devices() {
        let got = logits(target.clone()).on(&device);
        assert_close(got.get("loss"), &[loss], SINGLE, "the loss");
        assert_close(got.get("input"), gradient.as_flattened(), SINGLE, "its gradient");
    }
}

#[test]
fn an_ignored_label_counts_neither_in_the_sum_nor_in_the_mean() {
    let classes = [2.0, -100.0, -100.0, -100.0, 0.0, 1.0];
    let one_hot = classes.map(|class: f32| {
        (class >= 0.0).then(|| [0.0, 1.0, 2.0].map(|candidate| f64::from(candidate == class)))
    });
    assert_cross_entropy(Array::new([3, 2], classes).unwrap(), one_hot);
}

#[test]
fn soft_labels_weigh_each_class() {
    let labels = [[0.5, 0.5, 0.0], [0.0, 0.25, 0.75]];
    assert_cross_entropy(
        Array::from_fn([3, 2, 3], |at| labels[at / 3 % 2][at % 3] as f32),
        [0, 1, 0, 1, 0, 1].map(|at| Some(labels[at])),
    );
}

#[test]
fn labels_that_mean_nothing_are_refused() {
    for (target, cause) in [
        (Array::from_fn([3, 2], |_| -100.0), "every label is -100"),
        (Array::from_fn([3, 2], |_| -1.0), "numbered 0 to 2"),
        (Array::from_fn([3, 2, 3], |_| 2.0), "nor shares that sum to 1"),
        (
            Array::from_fn([3, 4], |_| 0.0),
            "[3, 3] is needed for classes on axis 1, or [3, 2] for classes on the last",
        ),
    ] {
        let case = logits(target);
        let error = case.solver(&Device::cpu()).gradients(&case.input, &case.target).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn accuracy_leaves_ignored_labels_out() {
    let model = Sketch::new(&[0, 2, 3]).floats("w", &[1], &[1.0]).nodes("y = Mul x w").load().unwrap();
    let options = Options::new(Loss::CrossEntropy, 2);
    let training = Training::new(Optimizer::Sgd, 0.1);
    let case = logits(Array::new([3, 2], [2.0, -100.0, -100.0, 2.0, 2.0, 1.0]).unwrap());
    let evaluation = Trainer::new(&Device::cpu(), &model, &options, &training)
        .unwrap()
        .evaluate(&case.input, &case.target)
        .unwrap();
    assert_eq!(evaluation.accuracy, Some(0.75));
    assert_close(&[evaluation.loss], &[-(3.0 * SOFTMAX[2].ln() + SOFTMAX[1].ln()) / 4.0], SINGLE, "the loss");
}
