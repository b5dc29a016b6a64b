//! The writers, checked by reading their files back.

use super::*;

#[test]
fn written_arrays_read_back_the_same() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    let back = |name| read(&path(name)).unwrap().into_array().unwrap();
    let x = Array::new([2, 2], [0.1, -1e-30, 3e20, 1.234]).unwrap();
    let y = Array::new([], [7.0]).unwrap();

    write_npy(&path("x.npy"), &x).unwrap();
    assert_eq!(back("x.npy"), x);
    write_safetensors(&path("both"), [("onnx::x", &x), ("y", &y)]).unwrap();
    assert_eq!((back("both:onnx::x"), back("both:y")), (x.clone(), y));
    let rows = x.values().chunks(2).map(|row| row.iter().copied().map(Cell::Single));
    std::fs::write(path("x.csv"), csv_text(&["a", "b"], rows).unwrap()).unwrap();
    assert_eq!(back("x.csv"), x);
}

#[test]
fn text_that_looks_like_a_formula_stays_text() {
    let names = ["=1+1", "@a, b", "-1", "cat"];
    let rows = names.map(|name| [Cell::Text(name.to_owned()), Cell::Double(-0.5), Cell::Count(3)]);
    let text = csv_text(&["y", "+p", "n"], rows).unwrap();
    assert_eq!(text, "y,'+p,n\n'=1+1,-0.5,3\n\"'@a, b\",-0.5,3\n-1,-0.5,3\ncat,-0.5,3\n");
    assert_eq!(
        table(text).take_column("y").unwrap().labels(None).unwrap().classes,
        ["-1", "=1+1", "@a, b", "cat"]
    );
}

#[test]
fn a_failed_write_leaves_the_old_file() {
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    std::fs::write(&file, "old").unwrap();
    let x = Array::from_fn([1], |_| 1.0);
    assert_refused(csv_text(&["a", "b"], [[Cell::Count(1)]]), "1 fields");
    assert_refused(write_safetensors(&file, [("x", &x), ("x", &x)]), "\"x\" is already taken");
    let both = [(file.to_path_buf(), "new"), (file.with_extension("missing").join("x"), "new")];
    assert_refused(crate::base::file::write_together(&both), "missing");
    assert_eq!(std::fs::read_to_string(&file).unwrap(), "old");
}
