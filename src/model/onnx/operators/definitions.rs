//! nilgrad's own operators in terms of standard ones. A saved model carries these for other runtimes.

use super::own::{DOMAIN, GRID};
use crate::model::onnx::attribute::Attribute;
use crate::model::onnx::proto::{AttributeProto, FunctionProto, NodeProto, OperatorSetId};
use crate::model::onnx::tensor::Type;
use crate::program::formula::HASH_FACTORS;

pub(super) fn all(opsets: &[OperatorSetId]) -> [FunctionProto; 4] {
    let names = |list: &str| list.split_whitespace().map(str::to_owned).collect();
    let function = |name: &str, inputs: &str, attributes: &str, node| FunctionProto {
        name: name.to_owned(),
        domain: DOMAIN.to_owned(),
        input: names(inputs),
        output: names("y"),
        attribute: names(attributes),
        node,
        opset_import: opsets.to_vec(),
        ..FunctionProto::default()
    };
    let grid = GRID.join(" ");
    [
        function("Detach", "x", "", vec![node("y Identity x")]),
        function("MaxMin", "x", "", max_min()),
        function(
            "HashGrid",
            "x table",
            &grid,
            [hash_grid(), vec![node("y Reshape by_levels shape")]].concat(),
        ),
        function("MipGrid", "x table mip", &grid, [hash_grid(), one_level()].concat()),
    ]
}

/// A node from "output Operator input…".
fn node(text: &str) -> NodeProto {
    let words: Vec<String> = text.split_whitespace().map(str::to_owned).collect();
    NodeProto {
        output: words[..1].to_vec(),
        op_type: words[1].clone(),
        input: words[2..].to_vec(),
        ..NodeProto::default()
    }
}

fn with(text: &str, attribute: &str, value: impl Into<Attribute>) -> NodeProto {
    NodeProto { attribute: vec![value.into().named(attribute)], ..node(text) }
}

fn integers<const N: usize>(name: &str, values: [i64; N]) -> NodeProto {
    with(&format!("{name} Constant"), "value_ints", values)
}

/// The caller's attribute `name` as a tensor of the same name.
fn given(name: &str, form: &str, r#type: i32) -> NodeProto {
    let reference = AttributeProto {
        name: form.to_owned(),
        ref_attr_name: name.to_owned(),
        r#type,
        ..Default::default()
    };
    NodeProto { attribute: vec![reference], ..node(&format!("{name} Constant")) }
}

fn max_min() -> Vec<NodeProto> {
    vec![
        integers("two", [-1, 2]),
        integers("last", [1]),
        node("pairs Reshape x two"),
        node("larger ReduceMax pairs last"),
        node("smaller ReduceMin pairs last"),
        with("sorted Concat larger smaller", "axis", 1),
        node("shape Shape x"),
        node("y Reshape sorted shape"),
    ]
}

/// Picks each point's level from what [`hash_grid`] has for all.
fn one_level() -> Vec<NodeProto> {
    vec![
        with("levels_list Shape resolution", "end", 1),
        node("levels Squeeze levels_list"),
        node("finest Sub levels one"),
        node("raised Add mip half"),
        node("nearest_mip Floor raised"),
        node("last_mip CastLike finest x"),
        node("known_mip Clip nearest_mip low last_mip"),
        node("whole_mip CastLike known_mip one"),
        node("level Sub finest whole_mip"),
        node("level_column Unsqueeze level last"),
        with("width Shape by_levels", "start", -1),
        node("level_places Expand level_column width"),
        with("picked GatherElements by_levels level_places", "axis", -2),
        node("y Reshape picked shape"),
    ]
}

/// Works on the axes [points…, level, corner, coordinate], and gives `by_levels` on [points…, level, value].
fn hash_grid() -> Vec<NodeProto> {
    let whole = |name: &str, value: i64| with(&format!("{name} Constant"), "value_int", value);
    let settings = GRID[1..].iter().map(|name| given(name, "value_int", AttributeProto::INT));
    let rest = vec![
        given("resolutions", "value_ints", AttributeProto::INTS),
        whole("zero", 0),
        whole("one", 1),
        whole("two", 2),
        whole("three", 3),
        integers("last", [-1]),
        integers("corner_axis", [-2]),
        integers("new_axes", [-3, -2]),
        integers("by_level", [-1, 1]),
        integers("factors", HASH_FACTORS.map(i64::from)),
        integers("axis_0", [0]),
        // Each corner's 0 or 1 along each coordinate.
        with("dims_list Shape x", "start", -1),
        node("dims Squeeze dims_list"),
        node("coordinates Range zero dims one"),
        node("corner_count Pow two dims"),
        node("corner_list Range zero corner_count one"),
        node("corner_column Unsqueeze corner_list last"),
        node("last_coordinate Sub dims one"),
        node("reversed Sub last_coordinate coordinates"),
        node("bit_values Pow two reversed"),
        node("shifted Div corner_column bit_values"),
        node("corners Mod shifted two"),
        // The cell, and each corner's weight.
        node("is_per_axis Greater per_axis zero"),
        node("given_axes Where is_per_axis dims_list one"),
        with("level_shape Concat by_level given_axes", "axis", 0),
        node("given_cells Reshape resolutions level_shape"),
        node("resolution Expand given_cells dims_list"),
        node("scale CastLike resolution x"),
        node("low CastLike zero x"),
        node("high CastLike one x"),
        node("double Add high high"),
        node("half Div high double"),
        node("is_wrapped Greater wraps zero"),
        node("is_centred Greater centred zero"),
        node("clipped Clip x low high"),
        node("turns Floor x"),
        node("turned Sub x turns"),
        node("inside Where is_wrapped turned clipped"),
        node("points Unsqueeze inside new_axes"),
        node("scaled Mul points scale"),
        node("shift Where is_centred half low"),
        node("position Sub scaled shift"),
        node("floor Floor position"),
        node("last_cell Sub scale high"),
        node("cell Min floor last_cell"),
        node("linear Sub position cell"),
        node("three_ CastLike three x"),
        node("twice Add linear linear"),
        node("falling Sub three_ twice"),
        node("square Mul linear linear"),
        node("smooth Mul square falling"),
        node("is_nearer GreaterOrEqual twice high"),
        node("nearest CastLike is_nearer x"),
        node("is_linear Equal interpolation zero"),
        node("is_smooth Equal interpolation one"),
        node("curved Where is_smooth smooth nearest"),
        node("within Where is_linear linear curved"),
        node("rest Sub high within"),
        node("is_far Equal corners one"),
        node("shares Where is_far within rest"),
        node("weight ReduceProd shares last"),
        // Each corner's entry, counted in a coarse level, and hashed or tiled in a fine one.
        with("whole_cell Cast cell", "to", Type::I64 as i64),
        node("corner Add whole_cell corners"),
        node("has_no_spare Or is_wrapped is_centred"),
        node("spare Where has_no_spare zero one"),
        node("side Add resolution spare"),
        node("last_vertex Sub side one"),
        node("from_first Max corner zero"),
        node("held Min from_first last_vertex"),
        node("wrapped Mod corner side"),
        node("vertex Where is_wrapped wrapped held"),
        // An axis's pitch is the product of the sides before it. Only the levels that fit need theirs.
        with("long_side Cast side", "to", Type::F64 as i64),
        node("volume ReduceProd long_side last"),
        node("room CastLike table_size volume"),
        node("fits LessOrEqual volume room"),
        node("small_side Where fits side one"),
        node("side_rows Unsqueeze small_side corner_axis"),
        node("coordinate_column Unsqueeze coordinates last"),
        node("is_before Less coordinates coordinate_column"),
        node("sides_before Where is_before side_rows one"),
        with("pitches ReduceProd sides_before last", "keepdims", 0),
        node("steps Mul vertex pitches"),
        node("dense ReduceSum steps last"),
        node("own_factors Gather factors coordinates"),
        node("terms Mul vertex own_factors"),
        integers("padding", [0, 3]),
        node("padded Pad terms padding zero last"),
        integers("axis_1", [1]),
        integers("axis_2", [2]),
        integers("axis_3", [3]),
        with("term_0 Gather padded axis_0", "axis", -1),
        with("term_1 Gather padded axis_1", "axis", -1),
        with("term_2 Gather padded axis_2", "axis", -1),
        with("term_3 Gather padded axis_3", "axis", -1),
        node("two_terms BitwiseXor term_0 term_1"),
        node("three_terms BitwiseXor two_terms term_2"),
        node("hash BitwiseXor three_terms term_3"),
        node("hashed Mod hash table_size"),
        node("tile_side Max tile one"),
        node("in_tile Mod vertex tile_side"),
        node("tile_pitches Pow tile_side coordinates"),
        node("tile_steps Mul in_tile tile_pitches"),
        node("tiled ReduceSum tile_steps last"),
        node("tile_size Pow tile_side dims"),
        node("is_hashed Equal tile zero"),
        node("folded Where is_hashed hashed tiled"),
        node("folded_size Where is_hashed table_size tile_size"),
        node("vertices ReduceProd small_side last"),
        node("sizes Where fits vertices folded_size"),
        with("first_entry CumSum sizes zero", "exclusive", 1),
        node("in_level Where fits dense folded"),
        node("entry_column Add in_level first_entry"),
        node("entry Squeeze entry_column last"),
        // The entries' values, in their steps if they have any.
        node("stored Gather table entry"),
        node("is_quantised Greater bits zero"),
        node("codes Pow double bits"),
        node("unit Mul codes half"),
        node("stretched Mul stored unit"),
        node("step Floor stretched"),
        node("first_step Neg unit"),
        node("last_step Sub unit high"),
        node("known_step Clip step first_step last_step"),
        node("middle Add known_step half"),
        node("rounded Div middle unit"),
        node("values Where is_quantised rounded stored"),
        // Their weighted sum in place of the first corner, or else all corners.
        node("weighted Mul values weight"),
        node("sums ReduceSum weighted corner_axis"),
        node("keeps_corners Equal interpolation three"),
        node("either Where keeps_corners values sums"),
        node("kept_count Where keeps_corners corner_count one"),
        node("kept_corners Range zero kept_count one"),
        with("kept Gather either kept_corners", "axis", -2),
        with("levels_shape Shape kept", "end", -2),
        with("by_levels_shape Concat levels_shape last", "axis", 0),
        node("by_levels Reshape kept by_levels_shape"),
        with("leading Shape x", "end", -1),
        with("shape Concat leading last", "axis", 0),
    ];
    settings.chain(rest).collect()
}
