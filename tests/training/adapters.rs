//! Low-rank adapters, on each way that a weight can be used.

use nilgrad::{Array, Builder, Device, Model, Predictor};

use crate::harness::*;

/// A convolution, a linear layer, a weight that lies the other way round and is tied to its transpose, and a sliced one.
fn network() -> Model {
    let mut b = Builder::new(0);
    let x = b.input("input", &[2, 4, 4]);
    let filters = b.parameter("conv.weight", uniform(2, &[3, 2, 3, 3]));
    let x = b.op("Conv", &[x, filters], &[("pads", [1; 4].into()), ("strides", [2, 2].into())]);
    let x = b.reshape(x, &[0, -1]);
    let x = b.linear("fc", x, 6);
    let tied = b.parameter("tied", uniform(3, &[6, 5]));
    let x = b.matmul(x, tied);
    let back = b.op("Transpose", &[tied], &[]);
    let x = b.tanh(x);
    let x = b.matmul(x, back);
    let wide = b.parameter("wide", uniform(4, &[6, 8]));
    let [start, end, axis] = [2, 5, 1].map(|value| b.integers(&[value]));
    let part = b.op("Slice", &[wide, start, end, axis], &[]);
    let y = b.matmul(x, part);
    b.finish(y).unwrap()
}

#[track_caller]
fn assert_near(got: &Array, want: &Array) {
    assert!(got.values().iter().zip(want.values()).all(|(a, b)| (a - b).abs() < 1e-4), "{got:?} {want:?}");
}

#[test]
fn only_the_adapters_learn_and_they_act_alike_merged_or_apart() {
    let base = network();
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let task = Task::new(base.clone(), 43)
        .with(|task| task.options.parameters = task.model.add_adapters(&[], 2, 4.0, 0).unwrap());
    assert_eq!(task.options.parameters.len(), 8);
    let outputs =
        |model: &Model| Predictor::new(&Device::cpu(), model, 43).unwrap().predict(&task.inputs).unwrap();
    assert_near(&outputs(&task.model), &outputs(&base));
    for device in devices() {
        let before = task.trainer(&device).evaluate(&task.inputs, &task.targets).unwrap().loss;
        let mut trainer = task.trained(&device, 5);
        assert!(trainer.evaluate(&task.inputs, &task.targets).unwrap().loss < 0.7 * before);
        assert!(state(&mut trainer).keys().all(|name| name.contains(".lora_")));
        let tuned = trainer.model().unwrap();
        let want = trainer.predict(&task.inputs).unwrap();
        let merged = Model::from_onnx(&tuned.to_onnx().unwrap()).unwrap();
        assert_eq!(changed(&base, &merged), ["conv.weight", "fc.weight", "tied", "wide"]);
        assert_eq!(merged.summary().operations, base.summary().operations);
        assert_near(&outputs(&merged), &want);
        tuned.save_adapters(&file).unwrap();
        let mut apart = base.clone();
        apart.load_weights(&file).unwrap();
        assert_near(&outputs(&apart), &want);
    }
}

#[test]
fn an_adapter_that_cannot_be_made_is_refused() {
    let mut model = network();
    assert_refused(model.add_adapters(&["fc.bias"], 2, 2.0, 0), "none can have an adapter");
    assert_refused(model.add_adapters(&["tied"], 7, 2.0, 0), "the rank 7 is more than");
    model.add_adapters(&["fc.*"], 2, 2.0, 0).unwrap();
    assert_refused(model.add_adapters(&["fc.*"], 3, 2.0, 0), "has an adapter of rank 2, not 3");
}

#[test]
fn the_stored_adapters_of_each_version_give_the_model_that_they_were_merged_into() {
    for (version, rest) in [(1, ".safetensors"), (2, ""), (2, "/adapter_model.safetensors")] {
        let merged = Model::load(fixture(&format!("formats/adapters-{version}-merged.onnx"))).unwrap();
        let mut model = Model::load(fixture("formats/runs-2/softmax-start.onnx")).unwrap();
        assert!(!changed(&model, &merged).is_empty());
        model.load_weights(fixture(&format!("formats/adapters-{version}{rest}"))).unwrap();
        let state = model.state_dict().unwrap();
        merged.parameters().for_each(|(name, want)| assert_near(state.get(name).unwrap(), want));
    }
}

#[test]
fn a_folder_that_peft_would_compute_otherwise_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let mut model = network();
    model.add_adapters(&[], 2, 2.0, 0).unwrap();
    assert_refused(model.save_adapters(folder.path()), "peft would drop the adapter of \"tied\"");

    let mut model = network();
    model.add_adapters(&["fc.*"], 2, 2.0, 0).unwrap();
    model.save_adapters(folder.path()).unwrap();
    network().load_weights(folder.path()).unwrap();
    let config = folder.path().join("adapter_config.json");
    let text = std::fs::read_to_string(&config).unwrap();
    let changes = [
        (text.replacen('{', "{\"use_dora\": true,", 1), "use_dora = true is not supported"),
        (text.replace("lora_alpha", "alpha"), "has no lora_alpha"),
        (text[..20].to_owned(), "adapter_config.json is damaged"),
    ];
    for (changed, cause) in changes {
        std::fs::write(&config, changed).unwrap();
        assert_refused(network().load_weights(folder.path()), cause);
    }
}
