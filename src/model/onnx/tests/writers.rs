//! Files as writers other than PyTorch make them give the right numbers.

use std::path::Path;

use super::{Sketch, counting};
use crate::model::onnx::proto::{Dimension, TensorProto, ValueInfo};
use crate::model::onnx::tensor::Type;
use crate::{Array, Device, Loss, Model, Optimizer, Options, Predictor, Solver, Trainer, Training};

#[test]
fn scikit_learns_regressors_predict_as_there_and_take_its_targets() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/sklearn");
    let answers: serde_json::Value =
        serde_json::from_slice(&std::fs::read(folder.join("answers.json")).unwrap()).unwrap();
    let floats = |list: &serde_json::Value| serde_json::from_value::<Vec<f32>>(list.clone()).unwrap();
    let input = Array::new([4, 3], floats(&answers["input"])).unwrap();
    for name in ["relu", "tanh-float64", "two-targets", "scaled"] {
        let model = Model::load(folder.join(name).with_extension("onnx")).unwrap();
        let want = floats(&answers["outputs"][name]);
        let got = Predictor::new(&Device::cpu(), &model, 3).unwrap().predict(&input).unwrap();
        assert_eq!((got.shape(), model.parameters().count()), (&[want.len(), 1][..], 6), "{name}");
        assert!(got.values().iter().zip(&want).all(|(got, want)| (got - want).abs() < 1e-5), "{name}");

        let mut solver = Solver::new(&Device::cpu(), &model, &Options::new(Loss::Mse, 3)).unwrap();
        let shape = if want.len() == 4 { vec![4] } else { vec![4, 2] };
        let target = Array::from_fn(shape, |at| want[at] + 2.0);
        assert!((solver.gradients(&input, &target).unwrap().loss() - 4.0).abs() < 1e-4, "{name}");
    }
}

#[test]
fn gemm_with_every_attribute_is_right_in_each_float_type_with_its_initializers_as_inputs() {
    for kind in [Type::F16, Type::F32, Type::F64] {
        let mut sketch = Sketch::new(&[0, 2])
            .nodes("t = Transpose x; y = Gemm t w b transA=1 transB=1 alpha=2.0 beta=0.5; unneeded = LSTM y");
        let row = vec![Dimension::symbolic("n"), Dimension::fixed(2)];
        sketch.graph().input = vec![ValueInfo::tensor("x", kind as i32, row)];
        for (name, shape) in [("w", [3, 2]), ("b", [1, 3])] {
            let values = counting(&shape);
            let mut tensor = TensorProto { data_type: kind as i32, ..TensorProto::from_array(name, &values) };
            tensor.store(values.values().iter().map(|&value| value.into())).unwrap();
            sketch = sketch.tensor(tensor);
            sketch.graph().input.push(ValueInfo::tensor(
                name,
                kind as i32,
                shape.map(Dimension::fixed).into(),
            ));
        }
        let model = sketch.load().unwrap();
        let x = counting(&[2, 2]);
        let y = Predictor::new(&Device::cpu(), &model, 2).unwrap().predict(&x).unwrap();
        assert_eq!(y.values(), [10.5, 23.0, 35.5, 22.5, 51.0, 79.5], "{kind:?}");
        let mut solver = Solver::new(&Device::cpu(), &model, &Options::new(Loss::OutputGradient, 2)).unwrap();
        let gradients = solver.gradients(&x, &counting(&[2, 3])).unwrap();
        assert_eq!(gradients.get("w").unwrap().values(), [26.0, 36.0, 34.0, 48.0, 42.0, 60.0], "{kind:?}");
        assert_eq!(gradients.get("b").unwrap().values(), [2.5, 3.5, 4.5], "{kind:?}");
    }
}

#[test]
fn a_model_with_a_fixed_batch_trains_on_whole_batches_and_is_evaluated_on_every_row() {
    // y = w · (x − the batch's mean), so each batch of these inputs gives ∓w/2.
    let sketch = Sketch::new(&[2, 1]).weight("w", &[1]);
    let model = sketch.nodes("m = ReduceMean x [0]; c = Sub x m; y = Mul c w").load().unwrap();
    assert_eq!(model.fixed_batch(), Some(2));
    let x = counting(&[6, 1]);
    let y = Array::new([6], [-1.5, 1.5, -0.5, 0.5, -2.5, 2.5]).unwrap();
    for device in crate::tests::devices() {
        let mut training = Training::new(Optimizer::Sgd, 1.0);
        training.momentum = 0.0;
        let mut trainer = Trainer::new(&device, &model, &Options::new(Loss::Mse, 2), &training).unwrap();
        assert_eq!(trainer.evaluate(&x, &y).unwrap().loss, (1.0 + 0.0 + 4.0) / 3.0);
        // The last batch is the rows 3 and 4, of which only the new one counts.
        let last = (0.5_f64 - 0.0).powi(2);
        let y_of_five = Array::new([5], [-1.5, 1.5, -0.5, 0.5, 0.0]).unwrap();
        let loss = trainer.evaluate(&counting(&[5, 1]), &y_of_five).unwrap().loss;
        assert!((loss - (2.0 + last) / 5.0).abs() < 1e-6, "{loss}");

        trainer.load_data(&x, &y).unwrap();
        assert!(trainer.step_on(&[0, 1, 2]).is_err());
        trainer.step_on(&[4, 5]).unwrap();
        assert_eq!(trainer.model().unwrap().parameter("w").unwrap().values(), [3.0]);
        let progress = trainer.progress().unwrap();
        assert_eq!((progress.steps, progress.rows, progress.loss), (1, 2, Some(4.0)));
    }
}
