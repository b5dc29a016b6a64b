//! Counters and IDs among a table's columns.

use super::*;

/// A table of 30 rows, with a measurement beside the column of this name.
fn beside(name: &str, value: impl Fn(usize) -> usize) -> String {
    rows(&format!("{name},mass"), 30, |row| format!("{},{}.5", value(row), row % 4))
}

fn columns(text: &str) -> Vec<String> {
    learnt(text).unwrap().0.columns.unwrap()
}

#[test]
fn an_id_is_left_out_under_any_usual_name_and_in_any_order() {
    let counters: [fn(usize) -> usize; 4] =
        [|row| row, |row| row * 7 % 30 + 1, |row| 1000 + row * row, |row| row % 15];
    for name in
        ["Id", "ID", "id", "PassengerId", "customer_id", "userid", "row", "index", "No.", "S. No", "#"]
    {
        for counter in counters {
            assert_eq!(columns(&beside(name, counter)), ["mass"], "{name}");
        }
    }
    let (schema, _) = learnt(&beside("Id", |row| row)).unwrap();
    assert_eq!(applied(&schema, "mass\n2.5\n").unwrap(), [2.5]);
}

#[test]
fn times_and_measurements_stay() {
    for name in ["year", "time_step", "t", "Day"] {
        assert_eq!(columns(&beside(name, |row| row)), [name, "mass"]);
    }
    assert_eq!(columns(&beside("Jahr", |row| 1990 + row)), ["Jahr", "mass"]);
    for name in ["number_of_rooms", "price_index", "paid", "file_size", "product"] {
        assert_eq!(columns(&beside(name, |row| row * 7 % 30 * 13)), [name, "mass"]);
    }
}

#[test]
fn a_counter_with_another_name_needs_a_choice() {
    let text = beside("tick", |row| row);
    assert_refused(learnt(&text), "--ignore-column \"tick\" if it is an ID, or --keep-column \"tick\"");
    for (name, text) in [("tick", text), ("id", beside("id", |row| row))] {
        let files = Files { keep_columns: vec![name.to_owned()], ..Files::new("") };
        assert_eq!(learnt_with(&files, &text).unwrap().1.values()[2..4], [1.0, 1.5]);
    }
}

#[test]
fn an_id_that_recurs_is_a_category() {
    let (schema, _) = learnt(&beside("shop_id", |row| 7 + row % 2)).unwrap();
    assert_eq!(schema.input_names().unwrap(), ["shop_id=7", "shop_id=8", "mass"]);
    assert_eq!(applied(&schema, "shop_id,mass\n8.0,1\n").unwrap(), [0.0, 1.0, 1.0]);
}
