//! Files past each stated limit are refused by its name, before memory is taken for them.

use prost::Message;

use super::files::function;
use super::{Sketch, counting};
use crate::Model;
use crate::model::onnx::proto::TensorProto;
use crate::tests::allocations::allocated;

#[track_caller]
fn assert_refused_cheaply(sketch: Sketch, words: &str) {
    let bytes = sketch.0.encode_to_vec();
    let (loaded, requested) = allocated(|| Model::from_onnx(&bytes));
    let message = loaded.unwrap_err().to_string();
    assert!(message.contains(words) && requested < 1 << 20, "{message}, after {requested} bytes");
}

/// Functions `F0` to `F{depth - 1}`, each of which calls the next so many times.
fn nested(depth: usize, calls: usize, nodes: &str) -> Sketch {
    let mut sketch = Sketch::new(&[0, 2]).nodes(nodes);
    for level in 0..depth {
        let next = if level + 1 < depth { format!("F{}", level + 1) } else { "Neg".to_owned() };
        let body = [format!("b = {next} a"), format!("unused = {next} a")];
        sketch.0.functions.push(function(&format!("F{level}"), &[&*body[0], &*body[1]][..calls]));
    }
    sketch
}

#[test]
fn functions_are_measured_before_they_are_inlined() {
    assert!(nested(64, 1, "y = F0 x").load().is_ok());
    assert_refused_cheaply(nested(65, 1, "y = F0 x"), "more than 64 deep");
    assert_refused_cheaply(nested(65, 1, "h = F30 x; y = F0 h"), "more than 64 deep");
    assert_refused_cheaply(nested(19, 2, "y = F0 x"), "limit of 1000000 nodes");
    assert_refused_cheaply(nested(64, 2, "y = F0 x"), "limit of 1000000 nodes");
}

#[test]
fn sizes_past_the_limits_are_refused() {
    let image = || Sketch::new(&[0, 1, 4, 4]).weight("w", &[1, 1, 3, 3]);
    let claiming = TensorProto { dims: vec![1 << 30], ..TensorProto::from_array("w", &counting(&[2])) };
    let cases = [
        (Sketch::new(&[1; 17]).nodes("y = Relu x"), "16"),
        (Sketch::new(&[0, 1 << 16, 1 << 15]).nodes("y = Relu x"), "1073741824"),
        (Sketch::new(&[0, 1 << 40, 1 << 40]).nodes("y = Relu x"), "1073741824"),
        (Sketch::new(&[0, 1]).tensor(claiming).nodes("y = Mul x w"), "8 bytes of f32 do not fill"),
        (image().nodes("y = Tile x [1,1,100000,100000]"), "1073741824"),
        (image().nodes("y = Pad x [0,0,0,0,0,0,0,4000000000]"), "1073741824"),
        (image().nodes("y = Conv x w pads=0,0,0,4000000000"), "268435456"),
        (image().nodes("y = MaxPool x kernel_shape=5000,5000 pads=2499,2499,2499,2499"), "16777216"),
        (image().nodes("y = Resize x _ _ [9000001] axes=3,"), "1048576"),
        (image().nodes("r = Range #0 #1000000000000 #1; y = Gather x r axis=2"), "limit"),
    ];
    for (sketch, words) in cases {
        assert_refused_cheaply(sketch, words);
    }
}

// Elsewhere the empty file would take its size on the disk.
#[cfg(target_os = "linux")]
#[test]
fn a_file_past_the_limit_is_not_read() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut model = Sketch::new(&[0, 2]).nodes("y = Relu x").load().unwrap();
    for (len, of_weights) in [(1 << 31, "is not a safetensors file"), (1 << 41, "limit of 1099511627776")] {
        file.as_file().set_len(len).unwrap();
        let (errors, requested) = allocated(|| {
            [Model::load(file.path()).unwrap_err(), model.load_weights(file.path()).unwrap_err()]
        });
        let [model, weights] = errors.map(|error| error.to_string());
        assert!(model.contains("limit of 2147483647") && weights.contains(of_weights), "{model}; {weights}");
        assert!(requested < 1 << 20);
    }
}
