//! Tables as they are published: text, gaps, dates, spaces between the columns, and numbers as their names.

use super::*;
use crate::data::schema::Schema;
use crate::data::tables::features::{Freedom, encode};

/// Learns from all rows.
fn learnt(text: &str) -> Result<(Schema, Array)> {
    let (table, mut schema) = (table(text), Schema::default());
    let inputs = encode(&table, &mut schema, Freedom::All, &Vec::from_iter(0..table.rows()))?;
    Ok((schema, inputs))
}

fn applied(schema: &Schema, text: &str) -> Result<Vec<f32>> {
    Ok(encode(&table(text), &mut schema.clone(), Freedom::None, &[])?.values().to_vec())
}

#[test]
fn text_becomes_categories_and_gaps_are_filled_from_the_training_rows() {
    let (table, mut schema) = (
        table("mass,coat,tame\n1,fur,True\nNA,fur,FALSE\n5,,true\n3,down,\n99,scales,False\n"),
        Schema::default(),
    );
    let inputs = encode(&table, &mut schema, Freedom::All, &[0, 1, 2, 3]).unwrap();
    assert_eq!(schema.input_names().unwrap(), ["mass", "coat=down", "coat=fur", "tame"]);
    let rows = [[1, 0, 1, 1], [3, 0, 1, 0], [5, 0, 1, 1], [3, 1, 0, 1], [99, 0, 0, 0]];
    assert_eq!(inputs.values(), Vec::from_iter(rows.as_flattened().iter().map(|&value| value as f32)));
    let told = notices();
    for part in [
        "\"mass\": filled 1 missing cell with the median, 3",
        "the commonest, \"fur\"",
        "no category \"scales\"",
    ] {
        assert!(told.contains(part), "{told}");
    }
    assert_eq!(applied(&schema, "tame,coat,mass\nfalse,Down,?\n").unwrap(), [3.0, 1.0, 0.0, 0.0]);
}

#[test]
fn names_are_left_out_and_a_counter_is_told_of() {
    let rows = String::from_iter(
        (0..30).map(|row| format!("{},pet {},T{}x,{}\n", row + 1, row * 7, row / 2 * 2 + row % 3, row % 4)),
    );
    let (schema, _) = learnt(&format!("id,name,ticket,legs\n{rows}")).unwrap();
    assert_eq!(schema.columns.unwrap(), ["id", "legs"]);
    let told = notices();
    assert!(told.contains("\"name\": left out") && told.contains("--ignore-column \"id\""), "{told}");
}

#[test]
fn a_stray_word_or_a_unit_among_numbers_stays_an_error_but_a_choice_is_a_category() {
    let column = |cell: fn(usize) -> String| {
        learnt(&format!("a,b\n{}", String::from_iter((0..30).map(|row| format!("0,{}\n", cell(row))))))
    };
    assert_refused(
        column(|row| if row == 4 { "oops".into() } else { (row % 3).to_string() }),
        "row 6, column 2 (\"b\"): \"oops\" is no number",
    );
    assert_refused(
        column(|row| if row % 5 == 4 { "unknown".into() } else { row.to_string() }),
        "row 6, column 2",
    );
    assert_refused(
        column(|row| if row % 2 == 0 || row == 1 { "missing".into() } else { row.to_string() }),
        "is no number",
    );
    assert_refused(column(|row| format!("{row} kg")), "\"0 kg\" is no number");
    let (schema, _) = column(|row| ["2", "4", "more"][row % 3].into()).unwrap();
    assert_eq!(schema.input_names().unwrap(), ["a", "b=2", "b=4", "b=more"]);
}

#[test]
fn dates_count_days_in_any_usual_form() {
    for dates in [
        ["2020-02-27", "2020-03-01", "2020-03-02"],
        ["27.02.2020", "1.3.2020", "02.03.2020"],
        ["2/27/2020", "3/1/2020", "3/2/2020"],
        ["27/02/20", "01/03/20", "02/03/20"],
        ["Feb 27 2020", "Mar 1 2020", "March 2 2020"],
        ["2020-02-27T01:00:00+01:00", "2020-03-01 00:00", "2020-03-02T00:00:00Z"],
    ] {
        let (schema, inputs) = learnt(&format!("n,day\n0,{}\n", dates.join("\n0,"))).unwrap();
        assert_eq!(inputs.values(), [0.0, -3.0, 0.0, 0.0, 0.0, 1.0], "{dates:?}");
        // By itself, the second would have two readings.
        assert_eq!(
            applied(&schema, &format!("n,day\n0,{}\n0,2020-03-01 12:00\n", dates[2])).unwrap(),
            [0.0, 1.0, 0.0, 0.5]
        );
    }
    assert_refused(
        learnt("n,day\n0,01/02/2020\n0,03/04/2020\n"),
        "row 2, column 2 (\"day\"): \"01/02/2020\" has either",
    );
    assert_refused(
        learnt("n,day\n0,2020-01-01\n0,soon\n0,2020-01-03\n"),
        "row 3, column 2 (\"day\"): \"soon\" is no date",
    );
    let (schema, _) = learnt("n,day\n0,2020-01-01\n0,2020-01-10\n0,2020-01-23\n").unwrap();
    assert_eq!(schema.input_names().unwrap(), ["n", "day", "day:sin week", "day:cos week"]);
}

#[test]
fn runs_of_spaces_part_columns_but_not_names_or_thousands() {
    for text in [
        "1.500000000000000000e+00 -2.000000000000000000e+00\n3.000000000000000000e+00 4.000000000000000000e+00\n",
        "# a b\n1.5 -2\n3 4\n",
        "# made in May 2020\n  a     b\n  1.5  -2\n  3     4 \n",
        "1,5 -2,0\n3,0 4,0\n",
    ] {
        assert_eq!(array(text).unwrap(), Array::new([2, 2], [1.5, -2.0, 3.0, 4.0]).unwrap(), "{text}");
    }
    assert_eq!(array("1\t2\t3\n4\t\t5\t6\n7\t8\t9\n").unwrap().shape(), [3, 3]);
    assert_eq!(table("18.0   8   307.0\t\"a b\"\n15.0   6   350.5\t\"c d\"\n").names().len(), 4);
    assert_eq!(table("a\tage\n1\t0 to 9\n2\t10 to 19\n3\t0 to 9\n").names(), ["a", "age"]);
    assert_eq!(table("label\nclass 1\nclass 2\n").names(), ["label"]);
    assert_eq!(table("a,b\nflat 1 2,3\nflat 4 5,6\n").names(), ["a", "b"]);
    assert_eq!(array("1 234\n5 678\n").unwrap().values(), [1234.0, 5678.0]);
}

#[test]
fn rising_numbers_are_a_header_only_where_they_stand_out() {
    for below in ["1,2,3,a\n4,1,6,b\n", "1.5,2,3,0\n4,1,6,1\n"] {
        assert_eq!(
            table(format!("2019,2020,2021,label\n{below}")).names(),
            ["2019", "2020", "2021", "label"]
        );
    }
    assert!(table("400,410,425,kind\n.1,.2,.3,a\n.2,.1,.3,a\n").has_header());
    for data in ["1,2,3,cat\n4,5,6,dog\n7,8,9,dog\n", "2019,2020,a\n2018,2021,b\n2001,2002,b\n"] {
        assert!(!table(data).has_header(), "{data}");
    }
}
