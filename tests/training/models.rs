//! The models that training takes and gives: orthogonal ones, imported ones, and stored samples.

use std::collections::HashMap;

use nilgrad::{Array, Builder, Loss, Model, Options, Predictor, Solver};

use crate::harness::{Task, assert_refused, changed, devices, fixture, uniform};

/// The largest entry of |WWᵀ − I|.
fn defect(model: &Model, name: &str) -> f32 {
    let weight = model.parameter(name).unwrap();
    let rows: Vec<&[f32]> = weight.values().chunks(weight.rows()).collect();
    let entry =
        |i: usize, j: usize| rows[i].iter().zip(rows[j]).map(|(a, b)| a * b).sum::<f32>() - f32::from(i == j);
    (0..rows.len().pow(2)).map(|at| entry(at / rows.len(), at % rows.len()).abs()).fold(0.0, f32::max)
}

/// The model in `formats/` has these layers too.
fn orthogonal() -> Model {
    let mut b = Builder::new(0);
    let x = b.input("input", &[6]);
    let mut x = b.linear("stem", x, 6);
    for name in ["block1", "block2"] {
        x = b.orthogonal(name, x);
        x = b.max_min(x);
    }
    let y = b.linear("head", x, 3);
    b.finish(y).unwrap()
}

/// Trains long enough for a free matrix to drift far, and checks that the constrained ones have not.
fn assert_training_keeps_orthogonality(model: &Model, device: &nilgrad::Device) -> Model {
    let task = Task::new(model.clone(), 43).with(|task| task.training.learning_rate = 0.001);
    let end = task.trained(device, 20).model().unwrap();
    for name in ["block1.weight", "block2.weight"] {
        assert!(defect(&end, name) < 1e-4, "\"{name}\" is {} from orthogonal", defect(&end, name));
        let [old, new] = [model, &end].map(|model| model.parameter(name).unwrap().values());
        assert!(old.iter().zip(new).any(|(old, new)| (old - new).abs() > 0.01), "\"{name}\" has not learnt");
    }
    assert!(defect(&end, "stem.weight") > 0.1, "a plain square layer is free");
    end
}

#[test]
fn orthogonal_weights_stay_so_also_after_saving_and_loading() {
    for device in devices() {
        let trained = assert_training_keeps_orthogonality(&orthogonal(), &device);
        assert_training_keeps_orthogonality(&Model::from_onnx(&trained.to_onnx().unwrap()).unwrap(), &device);
    }
}

#[test]
fn a_frozen_orthogonal_weight_keeps_its_bits() {
    let task = Task::new(orthogonal(), 43).with(|task| task.options.last_layers = Some(2));
    for device in devices() {
        let end = task.trained(&device, 1).model().unwrap();
        assert_eq!(changed(&task.model, &end), ["block2.weight", "head.weight", "head.bias"]);
    }
}

#[test]
fn a_wrong_list_of_orthogonal_weights_is_refused() {
    for (list, cause) in [("[\"head.weight\"]", "no square matrix"), ("block1", "no list of names")] {
        let task =
            Task::new(orthogonal(), 43).with(|task| task.model.set_metadata("nilgrad.orthogonal", list));
        let device = nilgrad::Device::cpu();
        assert_refused(nilgrad::Trainer::new(&device, &task.model, &task.options, &task.training), cause);
    }
}

#[test]
fn an_imported_model_changes_in_its_weights_alone() {
    let start = Model::load(fixture("cases/digits-mlp/model.onnx")).unwrap();
    let task = Task::new(start.clone(), 43);
    for device in devices() {
        let mut trainer = task.trained(&device, 1);
        let mut end = Model::from_onnx(&trainer.model().unwrap().to_onnx().unwrap()).unwrap();
        assert!(end.parameters().eq(trainer.model().unwrap().parameters()));
        assert_eq!(changed(&start, &end).len(), start.parameters().count());
        start.parameters().for_each(|(name, values)| end.set_parameter(name, values.clone()).unwrap());
        assert!(end.to_onnx().unwrap() == start.to_onnx().unwrap());
    }
}

/// What [`orthogonal`] computes for one row.
fn by_hand(model: &Model, row: &[f32]) -> Vec<f32> {
    let layer = |name: &str, x: &[f32]| -> Vec<f32> {
        let bias = |at: usize| model.parameter(&format!("{name}.bias")).map_or(0.0, |bias| bias.values()[at]);
        let rows = model.parameter(&format!("{name}.weight")).unwrap().values().chunks(x.len()).enumerate();
        rows.map(|(at, row)| bias(at) + row.iter().zip(x).map(|(w, x)| w * x).sum::<f32>()).collect()
    };
    let mut x = layer("stem", row);
    for name in ["block1", "block2"] {
        x = layer(name, &x).chunks(2).flat_map(|pair| [pair[0].max(pair[1]), pair[0].min(pair[1])]).collect();
    }
    layer("head", &x)
}

#[test]
fn a_model_with_version_1_of_our_operators_runs_and_trains() {
    let model = Model::load(fixture("formats/operators-1.onnx")).unwrap();
    let input: Array = uniform(2, &[5, 6]);
    let want: Vec<f32> = input.values().chunks(6).flat_map(|row| by_hand(&model, row)).collect();
    for device in devices() {
        let got = Predictor::new(&device, &model, 5).unwrap().predict(&input).unwrap();
        assert_eq!(got.shape(), [5, 3]);
        assert!(got.values().iter().zip(&want).all(|(got, want)| (got - want).abs() < 1e-5), "{got:?}");
    }
    assert_training_keeps_orthogonality(&model, &nilgrad::Device::cpu());
}

#[test]
fn a_model_with_version_2_of_our_operators_keeps_its_modules_gradient() {
    let model = Model::load(fixture("formats/operators-2.onnx")).unwrap();
    let [x, ones] = [[1.0, 2.0], [1.0, 1.0]].map(|row| Array::new([1, 2], row).unwrap());
    for device in devices() {
        let mut solver = Solver::new(&device, &model, &Options::new(Loss::OutputGradient, 1)).unwrap();
        let gradients = solver.gradients(&x, &ones).unwrap();
        // Σ x · h · frozen, with a scale of 2 and (3, 4) frozen. Without Detach it would be twice that.
        assert_eq!(
            Vec::from_iter(gradients.iter().map(|(name, gradient)| (name, gradient.values()))),
            [("scale", &[38.0][..])]
        );
    }
}

#[test]
fn a_model_with_each_version_of_the_hash_grid_gives_what_onnx_runtime_gave() {
    for name in ["formats/hash-grid-1", "formats/hash-grid-3", "formats/hash-grid-4"] {
        let model = Model::load(fixture(&format!("{name}.onnx"))).unwrap();
        let sample: HashMap<String, Vec<Vec<f32>>> =
            serde_json::from_slice(&std::fs::read(fixture(&format!("{name}.json"))).unwrap()).unwrap();
        let input = Array::new([6, 5], sample["input"].concat()).unwrap();
        let want = sample["output"].concat();
        for device in devices() {
            let got = Predictor::new(&device, &model, 6).unwrap().predict(&input).unwrap();
            assert_eq!(got.shape(), [6, sample["output"][0].len()]);
            assert!(got.values().iter().zip(&want).all(|(got, want)| (got - want).abs() < 1e-5), "{got:?}");
        }
    }
}

#[test]
fn a_model_with_a_later_version_of_our_operators_is_refused() {
    let mut bytes = std::fs::read(fixture("formats/operators-1.onnx")).unwrap();
    // In the list of opsets, the domain's name is followed by field 2, the version.
    let at = bytes.windows(9).position(|window| window == b"nilgrad\x10\x01").unwrap();
    bytes[at + 8] = 99;
    assert_refused(Model::from_onnx(&bytes), "version 99 of nilgrad's own operators");
}
