//! Bad files and bad values: one message that names the cause, status 1, and no file harmed.

use crate::harness::{Folder, GRAD};

const TABLE: &str = "grad model.onnx --input data.csv --target-column y --loss mse";

/// The case's model and target with another input, or the reverse.
fn grad_with(input: &str, target: &str) -> String {
    format!("grad model.onnx --input {input} --target {target} --loss cross-entropy")
}

#[test]
fn all_unsupported_operations_are_listed_at_once_with_their_nodes() {
    let folder = Folder::new();
    folder.write_model(&[1.0], &["Tanh", "Relu"]);
    // Names of the same length keep the file well formed. The outputs' names change with them.
    let mut bytes = folder.read("model.onnx");
    for at in 0..bytes.len() - 3 {
        match &bytes[at..at + 4] {
            b"Tanh" => bytes[at..at + 4].copy_from_slice(b"Warp"),
            b"Relu" => bytes[at..at + 4].copy_from_slice(b"Weft"),
            _ => {}
        }
    }
    folder.write("model.onnx", bytes);
    folder.assert_fails("inspect model.onnx", 1, &["unsupported", "Warp_1", "Weft_2"]);
}

#[test]
fn a_wrong_shape_gives_both_shapes() {
    let folder = Folder::with_case("digits-mlp");
    folder.write_tensor("narrow", "x", &[100, 63], &[0.0; 6300]);
    folder.assert_fails(&grad_with("narrow", "target.npy"), 1, &["input", "[100, 63]", "[100, 64]"]);
    folder.write_tensor("short", "y", &[99], &[0.0; 99]);
    folder.assert_fails(&grad_with("input.npy", "short"), 1, &["target", "[99]", "[100]"]);
    folder.write_tensor("weights", "4.bias", &[9], &[0.0; 9]);
    folder.assert_fails(&format!("{GRAD} --weights weights"), 1, &["4.bias", "[9]", "[10]"]);
}

#[test]
fn a_class_number_out_of_range_gives_its_row_and_the_range() {
    let folder = Folder::with_case("digits-mlp");
    let mut classes = [0.0; 100];
    classes[42] = 10.0;
    folder.write_tensor("y", "y", &[100], &classes);
    folder.assert_fails(&grad_with("input.npy", "y"), 1, &["holds 10 in row 42", "0 to 9"]);
}

#[test]
fn fewer_class_names_than_the_model_has_are_not_numbered_by_guess() {
    let folder = Folder::with_case("digits-mlp");
    folder.write("y.csv", format!("digit\n{}", "one\ntwo\n".repeat(50)));
    folder.assert_fails(&grad_with("input.npy", "y.csv"), 1, &["10 classes", "name 2 (one, two)"]);
}

#[test]
fn a_cut_off_or_missing_file_is_named_and_the_output_is_kept() {
    for file in ["model.onnx", "model.onnx.data", "input.npy", "target.npy"] {
        let folder = Folder::with_case("digits-mlp-external-data");
        folder.write("g", "earlier");
        let bytes = folder.read(file);
        folder.write(file, &bytes[..bytes.len() / 2]);
        folder.assert_fails(&format!("{GRAD} --out g"), 1, &[file]);
        std::fs::remove_file(folder.path(file)).unwrap();
        folder.assert_fails(&format!("{GRAD} --out g"), 1, &[file]);
        assert_eq!(folder.read("g"), b"earlier");
    }
}

#[test]
fn a_result_that_is_not_finite_is_named_and_not_written() {
    let folder = Folder::new();
    folder.write_model(&[1.0], &["Sqrt"]);
    folder.write("g", "earlier");
    for (x, message) in [(-1, "the loss is not finite"), (0, "the gradient is not finite for w")] {
        folder.write("data.csv", format!("x,y\n{x},1\n"));
        folder.assert_fails(&format!("{TABLE} --device cpu --out g"), 1, &[message]);
        assert_eq!(folder.read("g"), b"earlier");
    }
}

#[test]
fn an_output_that_cannot_be_written_fails_before_anything_is_read() {
    let folder = Folder::new();
    folder.assert_fails(&format!("{GRAD} --out absent/g"), 1, &["cannot write absent/g", "does not exist"]);
    folder.assert_fails(&format!("{GRAD} --out ."), 1, &["it is a folder"]);
}

#[test]
fn an_input_is_never_overwritten() {
    let folder = Folder::with_case("digits-mlp-external-data");
    let grad = grad_with("input.npy", "gradients.safetensors:input");
    for file in ["model.onnx", "model.onnx.data", "./input.npy", "gradients.safetensors"] {
        let before = folder.read(file);
        folder.assert_fails(&format!("{grad} --out {file}"), 1, &[file, "one of this run's inputs"]);
        assert_eq!(folder.read(file), before);
    }
}

#[test]
fn a_name_that_matches_nothing_gets_the_names_that_exist() {
    let folder = Folder::with_case("digits-mlp");
    folder.assert_fails(&format!("{GRAD} --params head.*"), 1, &["head.*", "0.weight"]);
    folder.assert_fails(&format!("{GRAD} --device abacus"), 1, &["abacus", "the adapters are 0: "]);
    folder.write("data.csv", "mass,legs\n1,2\n");
    folder.assert_fails(TABLE, 1, &["\"y\"", "mass", "legs"]);
}

#[test]
fn a_target_column_needs_a_table() {
    let grad = "grad model.onnx --input input.npy --target-column y --loss mse";
    Folder::with_case("digits-mlp").assert_fails(grad, 1, &["input.npy is no table", "--target"]);
}

#[test]
fn sizes_beyond_memory_are_refused() {
    let folder = Folder::new();
    folder.assert_fails("inspect mlp:1000000,1000000", 1, &["over the limit"]);
    folder.assert_fails(&format!("bench mlp:4 --batch {}", usize::MAX), 1, &["not enough memory"]);
}
