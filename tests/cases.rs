//! Models exported from PyTorch, against the gradients that it gives in float64.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use nilgrad::{
    Array, Arrays, Audit, Device, Loss, Model, Optimizer, Options, Predictor, Schedule, Solver, Trainer,
    Training, data,
};

const TOLERANCE: f64 = 1e-4;

static GPU: LazyLock<Device> = LazyLock::new(|| Device::gpu().expect("the tests need a wgpu adapter"));

/// What `case.json` says.
#[derive(serde::Deserialize)]
struct Facts {
    loss: String,
    loss_value: f64,
    weight_depth: usize,
}

fn cases() -> Vec<(PathBuf, Facts)> {
    let folders = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/cases")).unwrap();
    let mut cases: Vec<(PathBuf, Facts)> = Vec::new();
    for folder in folders.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()) {
        let facts = serde_json::from_slice(&fs::read(folder.join("case.json")).unwrap()).unwrap();
        cases.push((folder, facts));
    }

    cases.sort_by(|a, b| a.0.cmp(&b.0));
    assert!(!cases.is_empty());
    cases
}

/// Reads floats, or class numbers.
fn read_npy(path: &Path) -> Array {
    let bytes = fs::read(path).unwrap();
    let file = npyz::NpyFile::new(&bytes[..]).unwrap();
    assert_eq!(file.order(), npyz::Order::C);
    let shape: Vec<usize> = file.shape().iter().map(|&len| len as usize).collect();
    let values: Vec<f32> = match file.try_data::<f32>() {
        Ok(floats) => floats.map(Result::unwrap).collect(),
        Err(file) => file.into_vec::<i64>().unwrap().into_iter().map(|class| class as f32).collect(),
    };
    Array::new(shape, values).unwrap()
}

fn read_gradients(path: &Path) -> BTreeMap<String, (Vec<usize>, Vec<f64>)> {
    let bytes = fs::read(path).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    let read = |(name, tensor): (String, safetensors::tensor::TensorView)| {
        let values = match tensor.dtype() {
            safetensors::Dtype::F64 => bytemuck::pod_collect_to_vec(tensor.data()),
            safetensors::Dtype::F32 => {
                bytemuck::pod_collect_to_vec::<u8, f32>(tensor.data()).into_iter().map(f64::from).collect()
            }
            other => panic!("\"{name}\" holds {other:?}"),
        };
        (name, (tensor.shape().to_vec(), values))
    };
    tensors.map(read).collect()
}

fn assert_close(got: &[f32], want: &[f64], what: &str) {
    let error = got.iter().zip(want).map(|(&got, want)| (f64::from(got) - want).powi(2)).sum::<f64>().sqrt();
    let size = want.iter().map(|want| want * want).sum::<f64>().sqrt();
    assert!(error <= TOLERANCE * size, "{what} is off by {error:e}, of {size:e}");
}

/// With `two_terms`, the answers are for the parameters alone.
fn assert_cases_match(schedule: Schedule, two_terms: bool) {
    for (folder, facts) in cases() {
        let model = Model::load(folder.join("model.onnx")).unwrap();
        let [input, target] = ["input.npy", "target.npy"].map(|name| read_npy(&folder.join(name)));
        let truncated = two_terms && facts.weight_depth > 2;
        let mut want = read_gradients(
            &folder
                .join(if truncated { "gradients-2-terms" } else { "gradients" })
                .with_extension("safetensors"),
        );
        want.retain(|name, _| !two_terms || name != model.input_name());

        let mut options = Options::new(facts.loss.parse().unwrap(), input.rows());
        options.schedule = Some(schedule);
        options.terms = two_terms.then_some(2);
        options.input_gradient = !two_terms;
        for device in [&Device::cpu(), &GPU] {
            let what = format!("{} on {}", folder.file_name().unwrap().display(), device.info());
            let mut solver = Solver::new(device, &model, &options).unwrap();
            assert_eq!(solver.statistics().weight_depth, facts.weight_depth, "{what}");
            let got = solver.gradients(&input, &target).unwrap();
            assert_close(&[got.loss()], &[facts.loss_value], &format!("{what}: the loss"));
            assert_eq!(got.iter().count(), want.len(), "{what}");
            for (name, (shape, values)) in &want {
                let gradient = got.get(name).unwrap_or_else(|| panic!("{what}: \"{name}\" is missing"));
                assert_eq!(gradient.shape(), shape, "{what}: \"{name}\"");
                assert_close(gradient.values(), values, &format!("{what}: \"{name}\""));
            }
        }
    }
}

#[test]
fn substitution_gives_pytorchs_gradients() {
    assert_cases_match(Schedule::Substitution, false);
}

#[test]
fn the_series_gives_pytorchs_gradients() {
    assert_cases_match(Schedule::Neumann, false);
}

#[test]
fn two_terms_give_the_paths_that_cross_at_most_one_layer() {
    assert_cases_match(Schedule::Neumann, true);
}

/// The calls that a page makes, which has no files and cannot block. Elsewhere all but the audit can move between threads.
#[test]
fn bytes_and_futures_give_the_same_gradients() {
    fn sendable<T>(future: impl Future<Output = T> + Send) -> T {
        pollster::block_on(future)
    }
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/cases/digits-mlp-external-data");
    let bytes = |name: &str| fs::read(folder.join(name)).unwrap();
    let parse = |bytes: &[u8]| data::parse_arrays(bytes, "data", &data::Notices::new(|_| ())).unwrap();
    let onnx = bytes("model.onnx");
    let weights = bytes("model.onnx.data");
    let missing = Model::from_onnx_with(&onnx, &[("other.data", &weights)]).err().unwrap();
    assert!(missing.to_string().contains("side file \"model.onnx.data\""), "{missing}");
    assert!(Model::from_onnx_with(&onnx, &[("model.onnx.data", &weights[..100])]).is_err());

    let model = Model::from_onnx_with(&onnx, &[("model.onnx.data", &weights)]).unwrap();
    let [inputs, targets] = ["input.npy", "target.npy"].map(|name| parse(&bytes(name)));
    let device = sendable(Device::gpu_async()).unwrap();
    let options = Options::new(Loss::CrossEntropy, 64);
    let mut solver = Solver::new(&device, &model, &options).unwrap();
    let got = sendable(solver.gradients_async(&inputs, &targets)).unwrap();
    assert!(sendable(solver.check_async(&inputs, &targets)).unwrap().passed);

    assert_eq!(sendable(solver.repeat_async()).unwrap(), got.loss());
    let direction = Arrays::from_iter(got.iter().map(|(name, array)| (name.to_owned(), array.clone())));
    sendable(solver.jacobian_product_async(&inputs, &direction)).unwrap();
    sendable(solver.hessian_product_async(&inputs, &targets, &direction)).unwrap();
    pollster::block_on(Audit::new_async(&device, &model, &options, &inputs, &targets)).unwrap();
    let mut trainer = Trainer::new(&device, &model, &options, &Training::new(Optimizer::Sgd, 0.1)).unwrap();
    trainer.step_named(&inputs, &targets).unwrap();
    sendable(trainer.progress_async()).unwrap();
    assert!(sendable(trainer.evaluate_async(&inputs, &targets)).unwrap().loss < got.loss().into());
    let trained = sendable(trainer.model_async()).unwrap();
    sendable(Predictor::new(&device, &trained, 64).unwrap().predict_async(&inputs)).unwrap();

    let saved = parse(&data::to_safetensors(got.iter()).unwrap());
    let want = read_gradients(&folder.join("gradients.safetensors"));
    assert_eq!(saved.iter().count(), 4);
    for (name, gradient) in saved.iter() {
        assert_close(gradient.values(), &want[name].1, name);
    }
}
