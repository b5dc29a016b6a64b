//! What the import computes has the digits that runtimes give it. The values are ONNX Runtime's and PyTorch's.

use super::{Sketch, counting};
use crate::{Array, Device, Predictor};

#[track_caller]
fn run(sketch: &Sketch, x: &Array) -> Vec<f32> {
    let mut predictor = Predictor::new(&Device::cpu(), &sketch.load().unwrap(), 1).unwrap();
    predictor.predict(x).unwrap().values().to_vec()
}

/// The values of the constant `c` that these nodes make.
#[track_caller]
fn folded(nodes: &str) -> Vec<f32> {
    let sketch = Sketch::new(&[0, 1]).nodes(&format!("{nodes}; f = Cast c to=1; y = Add x f"));
    run(&sketch, &Array::from_fn([1, 1], |_| 0.0))
}

#[test]
fn constants_are_folded_in_their_own_type() {
    let floats = "a = Constant value_float=10.0; b = Constant value_float=0.7";
    assert_eq!(folded(&format!("{floats}; m = Mul a b; c = Floor m")), [7.0]);
    assert_eq!(
        folded("a = Constant value_float=0.1; b = Constant value_float=1.1; c = Range a b a").len(),
        10
    );
    assert_eq!(folded("c = Cast [300,-1] to=2"), [44.0, 255.0]);
    assert_eq!(folded("a = Constant value_float=2049.0; c = Cast a to=10"), [2048.0]);
    assert_eq!(folded("c = Pow [2,3,1] [-1,2,-1]"), [0.0, 9.0, 1.0]);
    assert_eq!(folded("c = Div [7,-7] [2,2]"), [3.0, -3.0]);
}

fn resized(len: usize, scale: f32, settings: &str) -> Vec<f32> {
    let sketch = Sketch::new(&[0, 1, len]).floats("s", &[3], &[1.0, 1.0, scale]);
    run(&sketch.nodes(&format!("y = Resize x _ s {settings}")), &counting(&[1, 1, len]))
}

#[test]
fn resize_places_its_pixels_in_f32() {
    let nearest =
        resized(10, 1.6, "mode=nearest coordinate_transformation_mode=asymmetric nearest_mode=floor");
    assert_eq!((nearest.len(), nearest[8]), (16, 6.0));
    assert_eq!(resized(10, 1.05, "mode=linear"), counting(&[10]).values());
}

#[test]
fn a_long_axis_is_resized_without_a_matrix() {
    let doubled = resized(4000, 2.0, "mode=linear");
    assert_eq!((doubled.len(), doubled[0], doubled[1], doubled[7998]), (8000, 1.0, 1.25, 3999.75));
}

#[test]
fn scales_can_be_joined_from_initializers() {
    let sketch = Sketch::new(&[0, 1, 2]).floats("a", &[2], &[1.0, 1.0]).floats("b", &[1], &[2.0]);
    let sketch = sketch.nodes("s = Concat a b axis=0; y = Resize x _ s mode=nearest");
    assert_eq!(run(&sketch, &counting(&[1, 1, 2])), [1.0, 1.0, 2.0, 2.0]);
    assert_eq!(sketch.load().unwrap().parameters().count(), 0);
}

#[test]
fn a_ceil_mode_pool_takes_an_input_shorter_than_its_window() {
    for (pool, want) in [("MaxPool", 2.0), ("AveragePool", 1.5)] {
        let sketch =
            Sketch::new(&[0, 1, 2]).nodes(&format!("y = {pool} x kernel_shape=3, strides=2, ceil_mode=1"));
        assert_eq!(run(&sketch, &counting(&[1, 1, 2])), [want]);
    }
}
