//! What each operator is lowered to.

use super::{Sketch, constants, operations};
use crate::graph::Op;
use crate::graph::functions::FUNCTIONS;
use crate::model::onnx::proto::TensorProto;
use crate::program::attending::Band;
use crate::{Array, Device, Model, Predictor};

/// The constant "c" that `nodes` compute. They can read "m", the matrix [[1, 2, 3], [4, 5, 6]].
#[track_caller]
fn folded(nodes: &str) -> Vec<f32> {
    let sketch = Sketch::new(&[0, 1]).nodes("m = Reshape [1,2,3,4,5,6] [2,3]").nodes(nodes);
    let graph = sketch.nodes("flat = Reshape c [-1]; f = CastLike flat x; y = Add x f").lowered();
    assert_eq!(operations(&graph), ["Add"]);
    constants(&graph)[0].to_vec()
}

#[test]
fn constants_fold_to_the_values_that_onnx_defines() {
    let cases: &[(&str, &[u8])] = &[
        ("c = Transpose m", &[1, 4, 2, 5, 3, 6]),
        ("c = Slice m [1] [9223372036854775807] [-1]", &[2, 3, 5, 6]),
        ("c = Slice m [-1,9] [-9223372036854775808,-9] [0,1] [-1,-2]", &[6, 4, 3, 1]),
        ("e = Slice m [2] [1] [1]; c = Concat e m axis=1", &[1, 2, 3, 4, 5, 6]),
        ("c = Concat m m axis=1", &[1, 2, 3, 1, 2, 3, 4, 5, 6, 4, 5, 6]),
        ("c = Gather m [2,0,0,-2,2] axis=1", &[3, 1, 1, 2, 3, 6, 4, 4, 5, 6]),
        ("i = Reshape [1,0,0,-1] [2,2]; c = GatherND m i", &[4, 3]),
        ("a c = Split m axis=1 num_outputs=2", &[3, 6]),
        ("a c = Split m [1,2] axis=-1", &[2, 3, 5, 6]),
        ("s = SplitToSequence m #2 axis=1; c = SequenceAt s #-1", &[3, 6]),
        ("s = SplitToSequence m keepdims=0; p = SequenceAt s #1; c = Shape p", &[3]),
        ("c = Tile [1,2] [2]", &[1, 2, 1, 2]),
        ("u = Unsqueeze [1,2] [-1]; c = Expand u [2]", &[1, 1, 2, 2]),
        ("c = Trilu m #1", &[0, 2, 3, 0, 0, 6]),
        ("c = Trilu m upper=0", &[1, 0, 0, 4, 5, 0]),
        ("c = Range #7 #2 #-2", &[7, 5, 3]),
        ("c = Mod [-7,7] [3]", &[2, 1]),
        ("q = Div [-7,-9] [2]; c = Neg q", &[3, 4]),
        ("e = Equal m [1,5,3]; c = Where e [0] m", &[0, 2, 0, 4, 0, 6]),
        ("b = Cast [0,5] to=9; c = Cast b to=7", &[0, 1]),
        ("h = Constant value_float=2.9; c = Cast h to=7", &[2]),
        ("c = Size m", &[6]),
        ("g = Flatten m axis=0; q = Squeeze g; c = Shape q", &[6]),
    ];
    for (nodes, expected) in cases {
        assert_eq!(folded(nodes), expected.iter().map(|&n| f32::from(n)).collect::<Vec<_>>(), "{nodes}");
    }
}

#[test]
fn every_row_of_the_function_table_is_an_operator() {
    for function in FUNCTIONS.iter().filter(|function| !function.internal) {
        let nodes = format!("y = {}{}", function.name, " x".repeat(function.arity()));
        assert_eq!(operations(&Sketch::new(&[0, 2]).nodes(&nodes).lowered()), [function.name]);
    }
}

#[test]
fn operators_become_the_expected_operations() {
    let cases: &[(&str, &[&str], &[usize])] = &[
        ("y = Gemm x w b transB=1", &["Transpose", "MatMul"], &[3]),
        (
            "t = Transpose x; y = Gemm t w b transA=1 transB=1 alpha=2.0 beta=0.5",
            &["Transpose", "Transpose", "Transpose", "MatMul", "Mul", "Mul", "Add"],
            &[3],
        ),
        ("t = Transpose w; p = MatMul x t; y = Add b p", &["Transpose", "MatMul"], &[3]),
        (
            "t = Transpose w; p = MatMul x t; h = Add p b; y = Mul h p",
            &["Transpose", "MatMul", "Add", "Mul"],
            &[3],
        ),
        ("y = MatMul x v", &["Reshape", "MatMul", "Reshape"], &[]),
        ("y = Gelu x approximate=tanh", &["GeluTanh"], &[4]),
        ("two = Constant value_float=2.0; y = Pow x two", &["Mul"], &[4]),
        ("y = Mean x x v", &["Add", "Add", "Div"], &[4]),
        ("y = ReduceMean x axes=-1, keepdims=0", &["Sum", "Mul", "Reshape"], &[]),
        ("y = ReduceSum x noop_with_empty_axes=1", &[], &[4]),
        ("y = LayerNormalization x v v", &["Normalize", "Mul", "Add"], &[4]),
        ("y = RMSNormalization x v", &["Mul", "Sum", "Mul", "Add", "Sqrt", "Div", "Mul"], &[4]),
        ("y = BatchNormalization x v v v v", &["Sub", "Mul", "Mul", "Add"], &[4]),
        ("y = BatchNormalization x v v v v training_mode=1", &["Sub", "Mul", "Mul", "Add"], &[4]),
        ("d mask = Dropout x; g = Greater d v; y = Cast g to=10", &["Greater"], &[4]),
        ("a y = Split x [1,3] axis=1", &["Slice"], &[3]),
        ("y = Gather x [0,2,3,2,1] axis=1", &["Slice", "Slice", "Concat"], &[5]),
    ];
    for (nodes, expected, shape) in cases {
        let sketch =
            Sketch::new(&[0, 4]).weight("w", &[3, 4]).weight("b", &[3]).weight("v", &[4]).nodes(nodes);
        let graph = sketch.lowered();
        assert_eq!(operations(&graph), *expected, "{nodes}");
        assert_eq!((graph.fixed_batch, &graph.nodes[graph.output()].shape[1..]), (None, *shape), "{nodes}");
    }
}

#[test]
fn attributes_become_settings() {
    let graph = Sketch::new(&[0, 2]).nodes("y = LeakyRelu x alpha=0.25").lowered();
    assert!(matches!(graph.nodes[graph.output()].op, Op::Elementwise(_, [0.25, _])));
}

#[test]
fn missing_bounds_of_clip_are_the_largest_floats() {
    let graph = Sketch::new(&[0, 2]).nodes("top = Constant value_float=6.0; y = Clip x _ top").lowered();
    assert_eq!(constants(&graph), [[f32::MIN], [6.0]]);
}

#[test]
fn an_initializer_of_zeros_and_minus_infinity_is_a_mask() {
    let mask = Array::new([2, 2], [0.0, f32::NEG_INFINITY, 0.0, 0.0]).unwrap();
    let graph = Sketch::new(&[0, 2, 2])
        .tensor(TensorProto::from_array("mask", &mask))
        .nodes("y = Add x mask")
        .lowered();
    assert_eq!((graph.parameters.len(), constants(&graph)), (0, vec![mask.values()]));
}

/// As PyTorch exports `scaled_dot_product_attention` with `is_causal`. The same zero is also a bias.
fn causal_attention() -> Sketch {
    Sketch::new(&[0, 300, 4])
        .floats("one", &[], &[1.0])
        .floats("zero", &[], &[0.0])
        .floats("lowest", &[], &[f32::MIN])
        .nodes("ones = Expand one [300,300]; open = Trilu ones upper=0; shut = Equal open zero")
        .nodes("mask = Where shut lowest zero; keys = Transpose x perm=0,2,1; raw = MatMul x keys")
        .nodes(
            "scores = Add raw mask; weights = Softmax scores; mixed = MatMul weights x; y = Add mixed zero",
        )
}

#[test]
fn a_causal_mask_of_scalar_initializers_narrows_the_band() {
    let graph = causal_attention().lowered();
    let band = graph.nodes.iter().find_map(|node| match &node.op {
        Op::Attention(attention) => Some(attention.band),
        _ => None,
    });
    assert_eq!(band, Some(Band(-4, 0)));
}

#[test]
fn a_mask_keeps_its_scalar_when_another_use_changes_it() {
    let x = Array::from_fn([1, 300, 4], |at| (at as f32).sin());
    let predict = |model: &Model| Predictor::new(&Device::cpu(), model, 1).unwrap().predict(&x).unwrap();
    let mut model = causal_attention().load().unwrap();
    let before = predict(&model);
    model.set_parameter("zero", Array::new([], [2.0]).unwrap()).unwrap();
    let saved = Model::from_onnx(&model.to_onnx().unwrap()).unwrap();
    let shifted = Vec::from_iter(before.values().iter().map(|value| value + 2.0));
    assert_eq!([predict(&model).values(), predict(&saved).values()], [&shifted; 2]);
}

#[test]
fn a_scalar_beside_a_very_low_number_stays_a_parameter_unless_only_a_softmax_sees_it() {
    let has_parameter = |rest: &str| {
        let sketch = Sketch::new(&[0, 4]).floats("open", &[], &[1.0]).floats("lowest", &[], &[f32::MIN]);
        let sketch = sketch.nodes("shut = IsNaN x; mask = Where shut lowest open; scores = Add x mask");
        sketch.nodes(rest).load().unwrap().parameter("open").is_some()
    };
    assert!(!has_parameter("y = Softmax scores"));
    assert!(has_parameter("y = Sigmoid scores"));
    assert!(has_parameter("weights = Softmax scores; y = Mul weights mask"));
}

#[test]
fn a_scalar_in_a_masks_condition_stays_a_parameter_if_its_triangle_is_also_used_as_numbers() {
    let has_parameter = |rest: &str| {
        let sketch = Sketch::new(&[0, 4, 4])
            .floats("gain", &[], &[1.0])
            .floats("zero", &[], &[0.0])
            .floats("lowest", &[], &[f32::MIN])
            .nodes("ones = Expand gain [4,4]; open = Trilu ones; shut = Equal open zero")
            .nodes("mask = Where shut lowest zero; scores = Add x mask");
        sketch.nodes(rest).load().unwrap().parameter("gain").is_some()
    };
    assert!(!has_parameter("y = Softmax scores"));
    assert!(!has_parameter("weights = Softmax scores; y = Where shut x weights"));
    assert!(has_parameter("weights = Softmax scores; y = Mul weights open"));
    assert!(has_parameter("biased = Add scores open; y = Softmax biased"));
}

#[test]
fn a_short_mask_of_scalar_initializers_is_not_worked_out() {
    let sketch = Sketch::new(&[0, 8, 8]).floats("zero", &[], &[0.0]).floats("lowest", &[], &[f32::MIN]);
    let graph =
        sketch.nodes("zeros = Expand zero [8,8]; shut = Equal zeros zero; mask = Where shut lowest zero");
    let graph = graph.nodes("scores = Add x mask; y = Softmax scores").lowered();
    assert!(constants(&graph).iter().all(|values| values.len() == 1));
}

#[test]
fn a_faulty_node_is_named_with_its_fault() {
    let cases = [
        ("y = MatMul x w", "node \"y\": shapes [2, 4] and [3, 4] cannot be multiplied"),
        ("y = LeakyRelu x alhpa=0.2", "no attribute \"alhpa\""),
        ("y = Softmax x axis=1.5", "\"axis\" must be an integer"),
        ("y = Softmax x axis=2", "no axis 2"),
        ("y = Add x", "cannot take 1 operands"),
        ("y = Mul x [2]", "needs a Cast"),
        ("y = Gelu x approximate=fast", "no approximation \"fast\""),
        ("y = Reshape x [0,3]", "cannot reshape"),
        ("y = Reshape x [-1,-1]", "cannot reshape"),
        ("y = Gather x [4] axis=1", "index 4 is outside"),
        ("y = Gather w x", "must be integers"),
        ("y = Slice x [0] [1] [1] [0]", "step of 0"),
        ("a y = Split x [1,2] axis=1", "do not add up"),
        ("s = Cast x to=7; y = Reshape x s", "known at import"),
        ("u = Unsqueeze x [1]; a y = MaxPool u kernel_shape=2,", "only the first output"),
        ("s = SplitToSequence x axis=1; y = Relu s", "cannot take a sequence"),
        ("y = Relu v", "does not depend on the input"),
        ("c = Div [1] [0]; y = Reshape x c", "divides by zero"),
        ("c = Range #0 #1000000000 #1; y = Gather x c axis=1", "limit"),
        ("c = ConstantOfShape [99999999999,99999999999]; y = Add x c", "limit"),
        ("y = Tile x [1,9223372036854775807]", "limit"),
    ];
    for (nodes, words) in cases {
        Sketch::new(&[0, 4]).weight("w", &[3, 4]).weight("v", &[4]).nodes(nodes).assert_refused(words);
    }
}

/// PyTorch's `rms_norm` of [1, −2, 4], with the weight [1, 2, 3] and ε = 0.5.
#[test]
fn rms_normalization_has_pytorchs_values() {
    let model =
        Sketch::new(&[0, 3]).weight("w", &[3]).nodes("y = RMSNormalization x w epsilon=0.5").load().unwrap();
    let x = crate::Array::new([1, 3], [1.0, -2.0, 4.0]).unwrap();
    for device in crate::tests::devices() {
        let y = crate::Predictor::new(&device, &model, 1).unwrap().predict(&x).unwrap();
        for (got, want) in y.values().iter().zip([0.365_148_37, -1.460_593_5, 4.381_780_6]) {
            assert!((got - want).abs() < 1e-5, "{y:?}");
        }
    }
}

#[test]
fn causal_attention_puts_its_queries_at_the_end_of_each_rows_keys() {
    use crate::model::onnx::tensor::Type;
    // With equal scores, a query gets the mean of the values 1, 2, … that it may see.
    let sketch = Sketch::new(&[0, 1, 2, 1]).input("v", Type::F32, "n,1,4,1").input("lens", Type::I64, "n");
    let model = sketch.nodes("y = Attention x v v _ _ _ lens is_causal=1").load().unwrap();
    let inputs = crate::Arrays::new()
        .with("x", Array::from_fn([3, 1, 2, 1], |_| 0.0))
        .with("v", Array::from_fn([3, 1, 4, 1], |at| (at % 4 + 1) as f32))
        .with("lens", Array::new([3], [4.0, 3.0, 1.0]).unwrap());
    let outputs =
        crate::Predictor::new(&crate::Device::cpu(), &model, 3).unwrap().predict_named(&inputs).unwrap();
    let pairs = outputs.get("y").unwrap().values().iter().zip([2.0, 2.5, 1.5, 2.0, 0.0, 1.0]);
    assert!(pairs.into_iter().all(|(got, want)| (got - want).abs() < 1e-6), "{outputs:?}");
}
