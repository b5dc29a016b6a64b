//! When the batch stays symbolic, and what happens when it can't.

use super::{Sketch, constants, operations};

#[track_caller]
fn assert_any_batch(sketch: &Sketch, output: &[usize]) {
    let model = sketch.load().unwrap();
    assert_eq!(model.summary().batch_reason, None);
    assert_eq!((model.fixed_batch(), model.graph(77).unwrap().fixed_batch), (None, None));
    assert_eq!(model.output_shape(), output);
}

#[test]
fn attention_with_the_batch_merged_into_other_axes_takes_any_batch() {
    for n in [1, 2, 3, 6] {
        let sketch = Sketch::new(&[n, 3, 4]).weight("w", &[4, 4]).nodes(&format!(
            "t = Transpose x perm=1,0,2; flat = Reshape t [{},4]; p = Gemm flat w; split = Reshape p [3,{},2]; \
             q = Transpose split perm=1,0,2; k = Transpose split perm=1,2,0; s = MatMul q k; a = Softmax s; \
             h = MatMul a q; u = Transpose h perm=1,0,2; v = Reshape u [3,{n},4]; y = Transpose v perm=1,0,2",
            3 * n,
            2 * n
        ));
        assert_any_batch(&sketch, &[3, 4]);
    }
}

#[test]
fn shape_arithmetic_leaves_only_the_reshape() {
    let sketch = Sketch::new(&[0, 3, 4]).nodes(
        "s = Shape x; n = Gather s #0; t = Gather s #-2; m = Mul n t; rows = Unsqueeze m [0]; \
         to = Concat rows [-1] axis=0; h = Reshape x to; first = Shape x end=1; \
         back = Concat first [12] axis=0; y = Reshape h back",
    );
    assert_any_batch(&sketch, &[12]);
    assert_eq!(operations(&sketch.lowered()), ["Reshape", "Reshape"]);
}

#[test]
fn a_class_token_is_shared_by_the_rows() {
    let join = "tokens = Expand token to; all = Concat tokens x axis=1; y = Gather all #0 axis=1";
    let dynamic = Sketch::new(&[0, 3, 4]).nodes("n = Shape x end=1; to = Concat n [1,1] axis=0");
    for sketch in [dynamic, Sketch::new(&[4, 3, 4]).nodes("to = Identity [4,1,4]")] {
        let sketch = sketch.weight("token", &[1, 1, 4]).nodes(join);
        assert_any_batch(&sketch, &[4]);
        assert_eq!(operations(&sketch.lowered()), ["Concat", "Slice", "Reshape"]);
    }
}

#[test]
fn an_expansion_that_only_happens_to_match_a_baked_batch_is_kept() {
    let sketch = Sketch::new(&[3, 3, 4]).weight("w", &[1, 4]).nodes("e = Expand w [3,4]; y = Mul x e");
    assert_any_batch(&sketch, &[3, 4]);
    assert_eq!(operations(&sketch.lowered()), ["Expand", "Mul"]);
}

#[test]
fn a_constant_of_the_inputs_shape_has_one_row() {
    let sketch = Sketch::new(&[0, 2]).nodes("s = Shape x; zeros = ConstantOfShape s; y = Max x zeros");
    assert_any_batch(&sketch, &[2]);
    assert_eq!(constants(&sketch.lowered()), [[0.0, 0.0]]);
}

#[test]
fn a_batch_sized_constant_fixes_the_batch_unless_its_rows_are_equal() {
    let with = |values: &str| {
        Sketch::new(&[3, 2]).nodes(&format!("c = Reshape {values} [3,2]; f = Cast c to=1; y = Add x f"))
    };
    assert_any_batch(&with("[5,7,5,7,5,7]"), &[2]);
    assert_eq!(with("[5,7,5,7,5,8]").load().unwrap().fixed_batch(), Some(3));
}

const MIXERS: &[&str] = &[
    "m = ReduceMean x [0]; y = Sub x m",
    "m = Softmax x axis=0; y = Relu m",
    "m = Concat x x axis=0; y = Relu m",
    "m = Gather x #0; y = Add x m",
    "t = Transpose x; m = MatMul t x; y = MatMul x m",
    "s = Shape x end=1; n = Cast s to=1; m = Div x n; y = Relu m",
];

#[test]
fn a_fixed_file_that_mixes_rows_takes_only_its_batch_and_names_the_node() {
    for (nodes, rows) in MIXERS.iter().flat_map(|nodes| [(nodes, 1), (nodes, 5)]) {
        let model = Sketch::new(&[rows, 4]).nodes(nodes).load().unwrap();
        assert_eq!(model.fixed_batch(), Some(rows), "{nodes}");
        assert_eq!(model.graph(rows).unwrap().fixed_batch, Some(rows));
        let message = model.graph(3).unwrap_err().to_string();
        assert!(
            message.contains(&format!("exactly {rows} rows, not 3")) && message.contains("\"m\""),
            "{message}"
        );
    }
}

#[test]
fn a_dynamic_file_that_mixes_rows_is_lowered_for_each_batch() {
    let others = [
        "t = Transpose x; y = MatMul x t",
        "y = Slice x [0] [5000]",
        "y = Slice x [-1] [-9999999999] [0] [-1]",
        "y = Reshape x [-1,8]",
        "y = Transpose x",
        "y = ReduceSum x keepdims=0",
        "s = Shape x end=1; few = Min s [10]; n = Cast few to=1; y = Div x n",
    ];
    for nodes in MIXERS.iter().chain(&others) {
        let model = Sketch::new(&[0, 4]).nodes(nodes).load().unwrap();
        let graph = model.graph(6).unwrap();
        assert_eq!((model.fixed_batch(), graph.fixed_batch), (None, Some(6)), "{nodes}");
        assert_eq!(graph.nodes[graph.inputs[0].node].shape, [6, 4]);
        assert!(model.summary().batch_reason.is_some());
    }
}

#[test]
fn a_length_other_than_the_batch_can_be_a_value() {
    let sketch =
        Sketch::new(&[0, 9]).nodes("s = Shape x; d = Gather s #1; f = Cast d to=1; r = Sqrt f; y = Div x r");
    assert_any_batch(&sketch, &[9]);
    assert_eq!(constants(&sketch.lowered()), [[3.0]]);
}

#[test]
fn an_open_length_has_a_trial_value_until_it_is_set() {
    let mut model =
        Sketch::new(&[0]).input("x", super::Type::F32, "n,4,length").nodes("y = Relu x").load().unwrap();
    assert_eq!(model.output_shape(), [4, 16]);
    model.set_lengths([("length", 5)]).unwrap();
    assert_eq!((model.output_shape(), model.summary().lengths["length"]), (&[4, 5][..], 5));
}
