//! The audit of rows, against a solver that is given one row at a time.
#![cfg(feature = "data")]

use std::path::Path;

use nilgrad::data::{Notices, parse_arrays};
use nilgrad::{
    Array, Arrays, Builder, Device, HashGrid, Loss, Mode, Model, Options, Predictor, RowAuditor, Solver,
};

fn some(arrays: &Arrays, rows: &[usize]) -> Arrays {
    arrays.iter().map(|(name, array)| (name, array.select_rows(rows).unwrap())).collect()
}

fn waves(shape: &[usize], seed: f32) -> Array {
    Array::from_fn(shape, |at| (1.3 * at as f32 + seed).sin())
}

/// The test set is the same rows, but for the first, in two batches.
fn assert_agrees(
    device: &Device,
    (name, model): (&str, &Model),
    options: &Options,
    [inputs, targets]: [&Arrays; 2],
) {
    let rows = inputs.iter().next().unwrap().1.rows();
    let all = Vec::from_iter(0..rows);
    let mut solver = Solver::for_batch(&Device::cpu(), model, options, inputs, targets).unwrap();
    let mut solve =
        |rows: &[usize]| solver.gradients_named(&some(inputs, rows), &some(targets, rows)).unwrap();
    let test = solve(&all[1..]);
    let mut want = [const { Vec::new() }; 3];
    for own in all.chunks(1).map(solve) {
        let dot = |other: &nilgrad::Gradients| -> f64 {
            let pairs =
                own.iter().flat_map(|(name, own)| own.values().iter().zip(other.get(name).unwrap().values()));
            pairs.map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
        };
        want.iter_mut()
            .zip([own.loss().into(), dot(&own).sqrt(), dot(&test)])
            .for_each(|(all, one)| all.push(one));
    }

    let mut auditor = RowAuditor::new(device, model, options).unwrap();
    for part in [&all[1..2], &all[2..]].into_iter().filter(|part| !part.is_empty()) {
        auditor.add_test(&some(inputs, part), &some(targets, part)).unwrap();
    }
    let got = auditor.rows(inputs, targets).unwrap();
    for (got, want) in [got.loss, got.gradient_norm, got.influence.unwrap()].iter().zip(want) {
        let error: f64 = got.iter().zip(&want).map(|(&got, want)| (f64::from(got) - want).powi(2)).sum();
        let size: f64 = want.iter().map(|want| want * want).sum();
        assert!(
            got.len() == rows && error <= 1e-8 * size,
            "{name} on {}: {got:?}, not {want:?}",
            device.info()
        );
    }
}

#[test]
fn real_architectures_give_each_rows_own_gradient() {
    let gpu = Device::gpu().unwrap();
    let names = "bert convnext diffusion-unet dlrm gpt2 llama lstm-tagger nerf opset-7-convnet t5 text-cnn vit whisper";
    for name in names.split(' ') {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/models").join(name);
        let model = Model::load(folder.join("model.onnx")).unwrap();
        let bytes = std::fs::read(folder.join("inputs.safetensors")).unwrap();
        let inputs = parse_arrays(&bytes, name, &Notices::new(|_| ())).unwrap();
        let outputs = Predictor::new(&Device::cpu(), &model, 2).unwrap().predict_named(&inputs).unwrap();
        let targets = outputs.iter().map(|(name, output)| (name, waves(output.shape(), 0.0))).collect();
        let device = if ["gpt2", "opset-7-convnet"].contains(&name) { &gpu } else { &Device::cpu() };
        assert_agrees(device, (name, &model), &Options::new(Loss::Mse, 2), [&inputs, &targets]);
    }
}

/// Each kind of layer, with weights wide enough for Gram matrices to be the cheaper way, and shared in several ways.
fn with_shared_weights() -> Model {
    let mut b = Builder::new(0);
    let (ids, image) = (b.integer_input("ids", &[3]), b.input("image", &[16, 2, 2]));
    let table = b.parameter("table", waves(&[40, 32], 0.0));
    let tokens = b.op("Gather", &[table, ids], &[]);
    let tokens = (0..2).fold(tokens, |tokens, _| b.residual("twice", tokens));
    let filters = b.parameter("filters", Array::from_fn([32, 16, 3, 3], |at| 0.1 * (at as f32).sin()));
    let padded = [("pads", [1; 4].into())];
    let up = b.op("Conv", &[image, filters], &padded);
    let up = b.tanh(up);
    let down = b.op("ConvTranspose", &[up, filters], &padded);
    let points = b.reshape(down, &[0, 32, 2]);
    let points = b.sigmoid(points);
    let mut grid = HashGrid::new(200);
    (grid.levels, grid.features) = (1, 1);
    let found = b.hash_grid("grid", points, &grid);
    let mixer = b.parameter("mixer", waves(&[32, 32], 1.0));
    let found = b.matmul(mixer, found);
    let found = b.reshape(found, &[0, 1, 32]);
    let h = b.add(tokens, found);
    let h = b.layer_norm("norm", h);
    let head = b.op("Transpose", &[table], &[]);
    let logits = b.matmul(h, head);
    let small = b.linear("fc", h, 2);
    let mut model = b.finish_named(&[("logits", logits), ("small", small)]).unwrap();
    let values =
        Array::from_fn(model.parameter("grid.table").unwrap().shape(), |at| 1e-3 * (at % 201) as f32);
    model.set_parameter("grid.table", values).unwrap();
    model
}

#[test]
fn shared_weights_and_ignored_labels_count_as_in_a_batch_of_one() {
    let model = with_shared_weights();
    let ids = Array::from_fn([5, 3], |at| (at * at % 7) as f32);
    let inputs = Arrays::new().with("ids", ids).with("image", waves(&[5, 16, 2, 2], 2.0));
    let labels = |classes: usize, gap: usize| {
        Array::from_fn([5, 3], |at| if at % gap == 1 { -100.0 } else { (at % classes) as f32 })
    };
    let targets = Arrays::new().with("logits", labels(7, 4)).with("small", labels(2, 5));
    let mut options = Options::new(Loss::CrossEntropy, 3);
    options.class_axis = Some(-1);
    for device in [Device::cpu(), Device::gpu().unwrap()] {
        assert_agrees(&device, ("all", &model), &options, [&inputs, &targets]);
    }
    // A large norm must not hide a wrong small one.
    for name in ["table", "twice.*", "filters", "grid.table", "mixer", "norm.*"] {
        options.parameters = vec![name.to_owned()];
        assert_agrees(&Device::cpu(), (name, &model), &options, [&inputs, &targets]);
    }
}

#[test]
fn batch_norm_in_training_mode_is_refused() {
    let mut b = Builder::new(0);
    let x = b.input("x", &[4]);
    let y = b.batch_norm("norm", x);
    let mut options = Options::new(Loss::Mse, 4);
    options.mode = Mode::Train;
    let refusal = RowAuditor::new(&Device::cpu(), &b.finish(y).unwrap(), &options).unwrap_err();
    assert!(refusal.to_string().contains("use the mode eval"), "{refusal}");
}
