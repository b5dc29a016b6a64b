//! Targets in tables: which cells are classes, and which row of the inputs each belongs to.

use super::*;
use crate::data::reader::DataReader;
use crate::data::{Dataset, LetterCase};
use crate::system::loss::Loss;

/// Reads the files as the training of a recipe does.
fn dataset(inputs: &str, targets: Option<&[u8]>, loss: Loss, choose: impl Fn(&mut Files)) -> Result<Dataset> {
    let folder = tempfile::tempdir()?;
    let mut files = Files::new(folder.path().join("x"));
    std::fs::write(&files.input, inputs)?;
    match targets {
        Some(bytes) => std::fs::write(files.target.insert(folder.path().join("y")), bytes)?,
        None => files.target_column = Some("y".to_owned()),
    }
    choose(&mut files);
    let notices = recorded();
    let reader = DataReader::new(&files, loss, &notices);
    DataReader { freedom: Freedom::All, sizes_model: true, trains: true, ..reader }.read(&Schema::default())
}

/// The classes and the number of rows, where the column `y` has these cells.
fn classes_with(cells: &[&str], choose: impl Fn(&mut Files)) -> Result<(String, usize)> {
    let text = rows("a,y", cells.len(), |row| format!("{row}.5,{}", cells[row]));
    let data = dataset(&text, None, Loss::CrossEntropy, choose)?;
    Ok((data.classes().unwrap_or_default().join(" "), data.rows()))
}

fn classes(cells: &[&str]) -> Result<(String, usize)> {
    classes_with(cells, |_| ())
}

fn missing(word: &str) -> impl Fn(&mut Files) {
    move |files| files.missing_targets = Some(vec![word.to_owned()])
}

fn joined(inputs: &str, targets: &str) -> Result<Vec<f32>> {
    Ok(dataset(inputs, Some(targets.as_bytes()), Loss::Mse, |_| ())?.target.values().to_vec())
}

#[test]
fn a_word_that_is_like_the_other_classes_is_one() {
    for cells in [
        ["APAC", "EU", "NA"],
        ["Ca", "K", "Na"],
        ["Mild", "None", "Severe"],
        ["!", "-", "?"],
        ["-100", "0", "100"],
    ] {
        assert_eq!(classes(&cells).unwrap(), (cells.join(" "), 3));
    }
}

#[test]
fn a_rare_word_for_a_gap_is_one_and_so_is_any_among_numbers() {
    for word in ["", "NA", "N/A", "null", "nan", "?"] {
        assert_eq!(
            classes(&["cat", "dog", "cat", "dog", "cat", "dog", word]).unwrap(),
            ("cat dog".to_owned(), 6)
        );
        assert_eq!(classes(&["1", "2", word]).unwrap(), ("1 2".to_owned(), 2));
    }
    let from_r = dataset("a,y\n1,cat\nNA,dog\n3,NA\n", None, Loss::CrossEntropy, |_| ()).unwrap();
    assert_eq!(from_r.target.values(), [0.0, 1.0]);
}

#[test]
fn a_word_that_could_be_either_needs_a_choice() {
    let countries = ["DE", "US", "DE", "US", "DE", "US", "NA"];
    for cells in [&countries[..], &["high", "low", "N/A"], &["0", "1", "-100"], &["1", "2", "None"]] {
        let word = cells[cells.len() - 1];
        assert_refused(classes(cells), "is either a class or a missing target");
        assert_eq!(classes_with(cells, missing(word)).unwrap().1, cells.len() - 1);
        let (names, rows) = classes_with(cells, missing("")).unwrap();
        assert!(names.contains(word) && rows == cells.len(), "{names}");
    }
}

#[test]
fn an_array_ignores_minus_100_unless_it_is_one_of_a_scale() {
    let labels = |values: [i32; 3]| {
        let array = npy("'<i4'", false, "(3,)", bytemuck::cast_slice(&values));
        dataset("a\n1\n2\n3\n", Some(&array), Loss::CrossEntropy, |_| ())
            .map(|data| data.target.into_values())
    };
    assert_eq!(labels([1, -100, 0]).unwrap(), [1.0, -100.0, 0.0]);
    assert_eq!(labels([812, -100, 5]).unwrap(), [1.0, -100.0, 0.0]);
    assert_eq!(labels([100, -100, 0]).unwrap(), [2.0, 0.0, 1.0]);
    assert_refused(labels([20_000_000, 20_000_001, 5]), "float32 cannot tell labels");
}

#[test]
fn spellings_of_a_class_are_one_and_symbols_need_a_choice() {
    assert_eq!(classes(&["Setosa", "setosa", "setosa.", "SETOSA", "other"]).unwrap().0, "other setosa");
    assert_refused(classes(&["a", "A", "b"]), "\"A\", \"a\" differ only in letter case");
    for (letter_case, names) in [(LetterCase::Keep, "A a b"), (LetterCase::Ignore, "a b")] {
        assert_eq!(
            classes_with(&["a", "A", "b"], |files| files.letter_case = Some(letter_case)).unwrap().0,
            names
        );
    }
    let letters = ["A", "a", "b"].map(str::to_owned);
    assert_refused(
        table("x,y\n1,B\n").take_column("y").unwrap().labels_among(&letters),
        "none of the classes",
    );
}

#[test]
fn tables_are_joined_by_the_key_that_they_share() {
    for (inputs, targets) in [
        ("id,a\n1,.1\n2,.2\n3,.3\n", "id,y\n3,30\n1,10\n2,20\n"),
        ("id,a\n1,.1\n2,.2\n3,.3\n", "id,y\n1,10\n2,20\n3,30\n"),
        ("a,Probe\n.1,p\n.2,q\n.3,r\n", "y,probe\n30,R\n99,s\n10,p\n20,q\n20,q\n"),
        ("tag,a\n007,.1\n080,.2\n900,.3\n", "tag,y\n900.0,30\n7.0,10\n80.0,20\n"),
        (",a\n0,.1\n1,.2\n2,.3\n", ",y\n2,30\n0,10\n1,20\n"),
        (",a\n7,.1\n1,.2\n2,.3\n", ",y\n0,10\n1,20\n2,30\n"),
        ("PassengerId,a\n1,.1\n2,.2\n3,.3\n", "id,y\n3,30\n1,10\n2,20\n"),
        ("1,.1\n2,.2\n3,.3\n", "3,30\n1,10\n2,20\n"),
        ("shop,week,a\np,1,.1\np,2,.2\nq,1,.3\n", "shop,week,y\nq,1,30\np,1,10\np,2,20\n"),
        ("a\n.1\n.2\n.3\n", "id,y\n1,10\n2,20\n3,30\n"),
    ] {
        assert_eq!(joined(inputs, targets).unwrap(), [10.0, 20.0, 30.0], "{targets}");
    }
    let ignoring = |files: &mut Files| files.ignore_columns = vec!["id".to_owned()];
    let data = dataset("id,a\n1,.1\n2,.2\n", Some(b"id,y\n2,20\n1,10\n"), Loss::Mse, ignoring).unwrap();
    assert_eq!(data.target.values(), [10.0, 20.0]);
}

#[test]
fn a_key_that_is_missing_or_repeated_is_refused() {
    let inputs = "id,a\n1,.1\n2,.2\n3,.3\n";
    assert_refused(joined(inputs, "id,y\n3,30\n1,10\n4,20\n"), "lacks 1 row of the inputs, such as \"2\"");
    assert_refused(
        joined(inputs, "id,y\n3,30\n1,10\n1,20\n"),
        "row 4, column 1 (\"id\"): \"1\" is on several rows",
    );
}

#[test]
fn new_values_for_the_same_columns_go_by_their_order() {
    assert_eq!(
        joined("u,v\n1,2\n2,3\n3,1\n", "u,v\n2,3\n3,1\n1,2\n").unwrap(),
        [2.0, 3.0, 3.0, 1.0, 1.0, 2.0]
    );
}

#[test]
fn a_copy_of_the_targets_is_no_input() {
    let text = "a,y\n.1,1\n.2,5\n";
    let data =
        dataset(text, Some(text.as_bytes()), Loss::Mse, |files| files.target_column = Some("y".to_owned()));
    assert_eq!(data.unwrap().columns().unwrap(), ["a"]);
}
