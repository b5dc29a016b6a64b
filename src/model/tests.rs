//! Which tensors are parameters, and how they are replaced and saved.

use prost::Message;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::*;
use crate::model::onnx::proto::TensorProto;
use crate::model::onnx::tensor::Type;
use crate::model::onnx::tests::{Sketch, constants, counting};

fn names(model: &Model) -> Vec<&str> {
    model.parameters().map(|(name, _)| name).collect()
}

fn reloaded(model: &Model) -> Model {
    Model::from_onnx(&model.to_onnx().unwrap()).unwrap()
}

fn pair(a: f32, b: f32) -> Array {
    Array::new([2], [a, b]).unwrap()
}

fn batch_norm() -> Sketch {
    let sketch = Sketch::new(&[0, 2]).weight("shift", &[2]).weight("scale", &[2]).weight("mean", &[2]);
    sketch.nodes("variance = Identity scale; y = BatchNormalization x scale shift mean variance")
}

#[test]
fn a_model_can_be_shared_between_threads() {
    let model = batch_norm().load().unwrap();
    assert_eq!(std::thread::scope(|scope| scope.spawn(|| names(&model)).join().unwrap()), ["shift", "scale"]);
}

#[test]
fn parameters_are_the_needed_float_initializers_in_the_files_order() {
    let sketch = Sketch::new(&[0, 2]).weight("b", &[2]).weight("unused", &[2]).weight("scalar", &[]);
    let sketch = sketch.weight("like", &[2]).weight("a", &[2]);
    let model =
        sketch.nodes("c = CastLike x like; h = Mul c a; i = Mul h scalar; y = Add i b").load().unwrap();
    assert_eq!(names(&model), ["b", "a"]);
    assert_eq!(model.parameter("scalar"), Some(&counting(&[])));
}

#[test]
fn an_identity_of_an_initializer_is_saved_as_a_parameter_of_its_own() {
    let sketch = Sketch::new(&[0, 2]).weight("a", &[2]).nodes("b = Identity a; h = Mul x a; y = Add h b");
    let mut model = sketch.load().unwrap();
    assert!(model.summary().notices[0].contains("merged equal weights, among them \"b\""));
    model.set_parameter("b", pair(5.0, 6.0)).unwrap();
    let saved = reloaded(&model);
    assert_eq!(saved.parameters().collect::<Vec<_>>(), [("a", &pair(1.0, 2.0)), ("b", &pair(5.0, 6.0))]);
}

#[test]
fn a_parameter_that_is_also_a_statistic_keeps_both_values() {
    let mut model =
        Sketch::new(&[0, 2]).weight("w", &[2]).nodes("y = BatchNormalization x w w w w").load().unwrap();
    model.set_parameter("w", pair(5.0, 6.0)).unwrap();
    assert_eq!(constants(&model.graph(1).unwrap())[0], [1.0, 2.0]);
    assert_eq!(reloaded(&model).graph(1).unwrap(), model.graph(1).unwrap());
}

#[test]
fn weights_are_converted_and_saved_in_their_own_type() {
    for kind in [Type::F16, Type::Bf16, Type::F64] {
        let mut tensor =
            TensorProto { data_type: kind as i32, ..TensorProto::from_array("w", &counting(&[2])) };
        tensor.store([0.5, -3.0].into_iter()).unwrap();
        let mut model = Sketch::new(&[0, 2]).tensor(tensor).nodes("y = Mul x w").load().unwrap();
        assert_eq!(model.parameter("w"), Some(&pair(0.5, -3.0)));
        model.set_parameter("w", pair(0.25, 8.0)).unwrap();
        let saved =
            ModelProto::decode(&*model.to_onnx().unwrap()).unwrap().graph.unwrap().initializer.remove(0);
        assert_eq!((saved.data_type, saved.to_array().unwrap()), (kind as i32, pair(0.25, 8.0)));
        model.set_parameter("w", pair(1e6, 0.0)).unwrap();
        assert_eq!(model.to_onnx().is_err(), kind == Type::F16);
    }
}

#[test]
fn a_change_reaches_every_batch_size_and_no_clone() {
    let sketch = Sketch::new(&[0, 2]).weight("w", &[2]).nodes("h = Mul x w; y = Softmax h axis=0");
    let original = sketch.load().unwrap();
    let mut model = original.clone();
    model.set_parameter("w", pair(5.0, 6.0)).unwrap();
    assert_eq!(model.graph(9).unwrap().parameters[0].values, pair(5.0, 6.0));
    assert_eq!(original.parameter("w"), Some(&pair(1.0, 2.0)));
}

#[test]
fn a_parameter_takes_only_finite_values_of_its_shape() {
    let mut model = batch_norm().load().unwrap();
    assert!(matches!(model.set_parameter("mean", pair(0.0, 0.0)), Err(Error::Options(_))));
    assert!(matches!(model.set_parameter("scale", counting(&[3])), Err(Error::Shape { .. })));
    assert!(matches!(model.set_parameter("scale", pair(f32::INFINITY, 0.0)), Err(Error::Data(_))));
}

#[test]
fn metadata_is_saved() {
    let mut model = batch_norm().load().unwrap();
    model.set_metadata("classes", "a");
    model.set_metadata("classes", "b");
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    model.save(&file).unwrap();
    let saved = Model::load(&file).unwrap();
    assert_eq!((saved.metadata("classes"), saved.metadata("other")), (Some("b"), None));
}

/// Loads lists of float64 into `model` through a safetensors file.
fn load_lists(model: &mut Model, lists: &[(&str, &[f64])]) -> Result<()> {
    let view = |values| TensorView::new(Dtype::F64, vec![<[f64]>::len(values)], bytemuck::cast_slice(values));
    let views = lists.iter().map(|&(name, values)| (name, view(values).unwrap()));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, safetensors::serialize(views, None).unwrap()).unwrap();
    model.load_weights(&file)
}

#[test]
fn a_state_dict_replaces_parameters_and_statistics() {
    let mut model = batch_norm().load().unwrap();
    model.set_parameter("shift", pair(9.0, 9.0)).unwrap();
    load_lists(
        &mut model,
        &[("scale", &[3.0, 4.0]), ("mean", &[7.0, 8.0]), ("bn.num_batches_tracked", &[1.0])],
    )
    .unwrap();
    for model in [reloaded(&model), model] {
        assert_eq!(
            model.parameters().collect::<Vec<_>>(),
            [("shift", &pair(9.0, 9.0)), ("scale", &pair(3.0, 4.0))]
        );
        assert_eq!(constants(&model.graph(1).unwrap())[0], [7.0, 8.0]);
    }
}

#[test]
fn weights_that_do_not_fit_are_all_listed_and_change_nothing() {
    let mut model = batch_norm().load().unwrap();
    let before = model.to_onnx().unwrap();
    let lists: [(_, &[_]); 4] = [("scale", &[3.0, 4.0]), ("a", &[1.0]), ("b", &[1.0]), ("shift", &[1.0])];
    let message = load_lists(&mut model, &lists).unwrap_err().to_string();
    assert!(message.contains("\"a\", \"b\"; \"shift\" has shape [1], but [2] is needed"), "{message}");
    assert!(load_lists(&mut model, &[("scale", &[3.0, 4.0]), ("shift", &[f64::NAN, 0.0])]).is_err());
    assert!(load_lists(&mut model, &[("variance", &[-1.0, 1.0])]).is_err());
    assert_eq!(model.to_onnx().unwrap(), before);
}

#[test]
fn the_summary_counts_uses_and_notices_renamed_weights() {
    let sketch = Sketch::new(&[0, 2]).weight("val_3", &[2, 2]).weight("scalar", &[]);
    let sketch = sketch.nodes("t = Transpose val_3; a = MatMul x t; b = MatMul a t; y = Mul b scalar");
    let summary = sketch.load().unwrap().summary();
    assert_eq!((summary.parameters[0].uses, summary.operations["MatMul"]), (2, 2));
    assert_eq!(summary.constants[0].name, "scalar");
    let text = summary.to_string();
    assert!(text.contains("used 2 times") && text.contains("nilgrad.torch.export"), "{text}");
}

#[test]
fn the_summary_notices_a_folded_batch_norm() {
    let mut sketch = Sketch::new(&[0, 2]).weight("w", &[2, 2]).nodes("y = Gemm x w");
    assert!(sketch.load().unwrap().summary().notices.is_empty());
    let key = "pkg.onnxscript.rewriter.rule_name".to_owned();
    let value = "FuseBatchNormIntoGemm".to_owned();
    sketch.graph().node[0].metadata_props.push(Entry { key, value });
    assert!(sketch.load().unwrap().summary().notices[0].starts_with("batch norm seems to have been folded"));
}

#[test]
fn the_summary_notices_it_in_a_convolution_with_no_bias_and_no_record() {
    let sketch =
        Sketch::new(&[0, 1, 4]).weight("k", &[2, 1, 3]).nodes("getitem_3 = Conv x k; y = Relu getitem_3");
    assert!(sketch.load().unwrap().summary().notices[0].starts_with("batch norm seems to have been folded"));
}
