//! The structure of files: order, functions, and side files.

use prost::Message;

use super::{Sketch, counting, node, operations};
use crate::graph::Op;
use crate::model::onnx::proto::{AttributeProto, Entry, FunctionProto, TensorProto, ValueInfo};
use crate::{Array, Error, Model};

#[test]
fn unsorted_nodes_are_sorted_and_unneeded_ones_ignored() {
    let sketch = Sketch::new(&[0, 2]).nodes("y = Add b a; z = Einsum x; a = Relu x; b = Tanh x");
    assert_eq!(operations(&sketch.lowered()), ["Relu", "Tanh", "Add"]);
}

#[test]
fn a_broken_graph_is_refused() {
    let refused = |nodes, words| Sketch::new(&[0, 2]).nodes(nodes).assert_refused(words);
    refused("y = Relu a; a = Add x a", "cycle through node \"a\"");
    refused("y = Add x ghost", "\"ghost\", which nothing defines");
    refused("y = Relu x; y = Tanh x", "defines \"y\" twice");
    refused("z = Relu x", "no node makes the output");
}

#[test]
fn all_unsupported_operations_are_listed_with_their_nodes() {
    let error = Sketch::new(&[0, 2]).nodes("a = NonZero x; b = Det a; y = NonZero b").load().unwrap_err();
    let Error::Unsupported(list) = error else { panic!("{error}") };
    let (named, advice): (Vec<&str>, Vec<&str>) =
        list.iter().filter_map(|entry| entry.split_once(": ")).unzip();
    assert_eq!(named, ["Det (node \"b\")", "NonZero (nodes \"a\", \"y\")"]);
    assert!(advice[0].contains("docs/models.md") && advice[1].contains("shape"), "{advice:?}");
}

#[test]
fn an_initializer_is_no_input_and_each_input_and_output_must_be_whole() {
    let mut sketch = Sketch::new(&[0, 2]).weight("w", &[2]).nodes("y = Mul x w");
    let named = |name: &str| ValueInfo { name: name.to_owned(), ..ValueInfo::default() };
    sketch.graph().input.insert(0, named("w"));
    assert_eq!(sketch.load().unwrap().input_name(), "x");
    sketch.graph().output.push(named("z"));
    sketch.assert_refused("no node makes the output \"z\"");
    sketch.graph().input.push(named("mask"));
    sketch.assert_refused("the input \"mask\" is not a tensor");
}

#[test]
fn an_old_opset_is_refused() {
    let mut sketch = Sketch::new(&[0, 2]).nodes("y = Softmax x");
    sketch.0.opset_import[0].version = 5;
    sketch.assert_refused("opset 5");
}

pub(super) fn function(name: &str, body: &[&str]) -> FunctionProto {
    let input = vec!["a".to_owned()];
    let output = vec!["b".to_owned()];
    let node = body.iter().map(|text| node(text)).collect();
    FunctionProto { name: name.to_owned(), input, output, node, ..FunctionProto::default() }
}

#[test]
fn local_functions_are_inlined_with_their_attributes() {
    let mut leaky = function("Leaky", &["t = Neg a", "b = LeakyRelu t"]);
    let name = "alpha".to_owned();
    let ref_attr_name = "slope".to_owned();
    leaky.node[1].attribute.push(AttributeProto { name, ref_attr_name, ..AttributeProto::default() });
    leaky.attribute_proto.push(crate::Attribute::Float(0.5).named("slope"));
    let mut sketch = Sketch::new(&[0, 2]).nodes("y = Twice x");
    sketch.0.functions = vec![function("Twice", &["t = Leaky a slope=0.25", "b = Leaky t"]), leaky];
    let graph = sketch.lowered();
    let slopes = graph.nodes.iter().filter_map(|node| match node.op {
        Op::Elementwise(function, [slope, _]) if function.name == "LeakyRelu" => Some(slope),
        _ => None,
    });
    assert_eq!(slopes.collect::<Vec<_>>(), [0.25, 0.5]);
}

#[test]
fn a_function_that_calls_itself_is_refused() {
    let mut sketch = Sketch::new(&[0, 2]).nodes("y = Again x");
    sketch.0.functions.push(function("Again", &["t = Again a", "b = Again t"]));
    sketch.assert_refused("calls itself");
}

#[test]
fn a_tensor_that_disagrees_with_its_shape_is_refused() {
    for (dims, words) in [(vec![3], "do not fill"), (vec![-2], "negative"), (vec![1 << 40, 1 << 40], "limit")]
    {
        let tensor = TensorProto { dims, ..TensorProto::from_array("w", &counting(&[2])) };
        Sketch::new(&[0, 1]).tensor(tensor).nodes("y = Mul x w").assert_refused(words);
    }
}

#[test]
fn a_weight_that_is_not_finite_is_refused_with_its_place() {
    let tensor = TensorProto::from_array("w", &Array::new([2], [1.0, f32::NAN]).unwrap());
    Sketch::new(&[0, 2]).tensor(tensor).nodes("y = Mul x w").assert_refused("\"w\" holds NaN at index [1]");
}

#[test]
fn side_files_are_read_only_inside_the_folder_and_within_their_length() {
    let outer = tempfile::tempdir().unwrap();
    let folder = outer.path().join("model");
    std::fs::create_dir(&folder).unwrap();
    let data = TensorProto::from_array("", &counting(&[3])).raw_data.unwrap();
    for place in [&folder, outer.path()] {
        std::fs::write(place.join("data"), &data).unwrap();
    }
    let load = |location: &str, offset: &str| {
        let entries = [("location", location), ("offset", offset), ("length", "8")];
        let external_data = entries.map(|(key, value)| Entry { key: key.into(), value: value.into() }).into();
        let inline = TensorProto::from_array("w", &counting(&[2]));
        let tensor = TensorProto { raw_data: None, data_location: 1, external_data, ..inline };
        let sketch = Sketch::new(&[0, 2]).tensor(tensor).nodes("y = Mul x w");
        sketch.assert_refused("load the model by its path");
        std::fs::write(folder.join("model.onnx"), sketch.0.encode_to_vec()).unwrap();
        Model::load(folder.join("model.onnx")).map_err(|error| error.to_string())
    };

    let alone = Model::from_onnx(&load("data", "4").unwrap().to_onnx().unwrap()).unwrap();
    assert_eq!(alone.parameter("w").unwrap().values(), [2.0, 3.0]);
    assert!(load("data", "8").unwrap_err().contains("has only 12 bytes"));
    #[cfg_attr(not(unix), allow(unused_mut))]
    let mut outside = vec!["../data".to_owned(), outer.path().join("data").display().to_string()];
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("../data", folder.join("link")).unwrap();
        outside.push("link".to_owned());
    }
    for location in outside {
        assert!(load(&location, "0").unwrap_err().contains("inside the model's folder"));
    }
}

#[test]
fn tensors_that_share_a_side_file_need_no_length() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(
        folder.path().join("data"),
        TensorProto::from_array("", &counting(&[4])).raw_data.unwrap(),
    )
    .unwrap();
    let external = |name: &str, offset: &str| {
        let entries = [("location", "data"), ("offset", offset)];
        let external_data = entries.map(|(key, value)| Entry { key: key.into(), value: value.into() }).into();
        TensorProto {
            raw_data: None,
            data_location: 1,
            external_data,
            ..TensorProto::from_array(name, &counting(&[2]))
        }
    };
    let sketch = Sketch::new(&[0, 2])
        .tensor(external("w", "0"))
        .tensor(external("b", "8"))
        .nodes("h = Mul x w; y = Add h b");
    std::fs::write(folder.path().join("model.onnx"), sketch.0.encode_to_vec()).unwrap();
    let model = Model::load(folder.path().join("model.onnx")).unwrap();
    assert_eq!(["w", "b"].map(|name| model.parameter(name).unwrap().values()), [[1.0, 2.0], [3.0, 4.0]]);
}

/// The command builds no hash grid for `python/tests/test_onnxruntime.py`, so that runs the sample.
#[test]
fn a_saved_hash_grid_has_the_definition_that_is_checked_against_onnx_runtime() {
    let mut b = crate::Builder::new(0);
    let x = b.input("x", &[2]);
    let y = b.hash_grid("grid", x, &crate::HashGrid::new(2));
    let mip = b.columns(x, 0..1);
    let z = b.mip_grid("mips", x, mip, &crate::HashGrid::new(2));
    let saved = b.finish_named(&[("y", y), ("z", z)]).unwrap().to_onnx().unwrap();
    let sample = include_bytes!("../../../../tests/fixtures/formats/hash-grid-4.onnx");
    let [saved, sample] = [&saved[..], sample].map(|bytes| super::ModelProto::decode(bytes).unwrap());
    assert!(saved.functions == sample.functions && saved.opset_import == sample.opset_import);
}
