//! Tables as they are published: text, gaps, dates, spaces between the columns, and numbers as their names.

use super::*;
use crate::data::LetterCase;

/// A table whose column `c` has these cells, beside a constant.
fn with_cells(cells: &[&str]) -> String {
    rows("n,c", cells.len(), |row| format!("0,\"{}\"", cells[row]))
}

/// The first input that each of the cells becomes.
#[track_caller]
fn first_inputs(cells: &[&str]) -> Vec<f32> {
    let (_, inputs) = learnt(&with_cells(cells)).unwrap();
    inputs.values().chunks(inputs.shape()[1]).map(|row| row[1]).collect()
}

fn input_names(text: &str) -> Vec<String> {
    learnt(text).unwrap().0.input_names().unwrap()
}

#[test]
fn text_becomes_categories_and_a_gap_has_an_input_of_its_own() {
    let table = table("mass,coat,tame\n1,fur,True\nNA,fur,FALSE\n5,,true\n3,down,\n99,scales,False\n");
    let mut schema = Schema::default();
    let inputs = encode(&table, &Files::new(""), &mut schema, Freedom::All, &[0, 1, 2, 3]).unwrap();
    let names = ["mass", "mass:missing", "coat=", "coat=down", "coat=fur", "tame", "tame:missing"];
    assert_eq!(schema.input_names().unwrap(), names);
    let rows = [
        [1, 0, 0, 0, 1, 1, 0],
        [3, 1, 0, 0, 1, 0, 0],
        [5, 0, 1, 0, 0, 1, 0],
        [3, 0, 0, 1, 0, 1, 1],
        [99, 0, 0, 0, 0, 0, 0],
    ];
    assert_eq!(inputs.values(), Vec::from_iter(rows.as_flattened().iter().map(|&value| value as f32)));
    assert!(notices().contains("no category \"scales\""));
    assert_eq!(
        applied(&schema, "tame,coat,mass\nfalse,Down.,None\n").unwrap(),
        [3.0, 1.0, 0.0, 1.0, 0.0, 0.0, 0.0]
    );
}

#[test]
fn a_word_for_a_gap_is_a_category_like_any_other() {
    for word in ["", "NA", "Na", "N/A", "null", "None", "nan", "?", "-"] {
        let (_, inputs) = learnt(&with_cells(&["zinc", word, "zinc", word])).unwrap();
        assert_eq!(inputs.values()[..6], [0.0, 0.0, 1.0, 0.0, 1.0, 0.0], "{word}");
    }
    let gap_in = |cells: &[&str]| applied(&learnt(&with_cells(cells)).unwrap().0, "n,c\n0,\n").unwrap();
    assert_eq!(gap_in(&["fur", "down", "fur"]), [0.0, 0.0, 0.0]);
    assert_eq!(gap_in(&["EU", "NA", "EU"]), [0.0, 0.0, 0.0]);
    assert_eq!(gap_in(&["fur", "NA", "fur"]), [0.0, 1.0, 0.0]);
}

#[test]
fn spellings_of_a_category_are_one_and_symbols_need_a_choice() {
    let cells = ["New York", "new  york", "NEW YORK.", "New York", "Ｎｅｗ York", "no", "No"];
    assert_eq!(input_names(&with_cells(&cells)), ["n", "c=New York", "c=no"]);
    for [first, second] in [["A", "a"], ["CO", "Co"], ["AaBb", "aabb"]] {
        let text = with_cells(&[first, second, "z"]);
        assert_refused(learnt(&text), "--letter-case keep");
        for (letter_case, width) in [(LetterCase::Keep, 4), (LetterCase::Ignore, 3)] {
            let files = Files { letter_case: Some(letter_case), ..Files::new("") };
            assert_eq!(learnt_with(&files, &text).unwrap().1.shape(), [3, width]);
        }
    }
}

#[test]
fn every_one_of_many_categories_has_an_input() {
    let (schema, inputs) = learnt(&rows("shop", 1200, |row| format!("s{:03}", row % 400))).unwrap();
    assert_eq!(inputs.shape(), [1200, 400]);
    assert_eq!(applied(&schema, "shop\ns399\n").unwrap().iter().position(|&input| input == 1.0), Some(399));
}

#[test]
fn a_column_that_is_mostly_unknown_is_refused() {
    let (schema, _) = learnt(&with_cells(&["Łódź", "Gdańsk", "Łódź"])).unwrap();
    let result = applied(&schema, &with_cells(&["£ódŸ", "Gdañsk", "Łódź"]));
    assert_refused(result, "2 of its 3 values are unknown to the model, such as \"Gdañsk\", \"£ódŸ\"");
    assert_eq!(applied(&schema, &with_cells(&["Opole", "Łódź"])).unwrap(), [0.0, 0.0, 0.0, 0.0, 0.0, 1.0]);
}

#[test]
fn sentences_are_read_by_their_words_and_names_are_left_out() {
    let row = |row: usize| {
        format!("Ann Lee{row},a {} day {row},{}", ["good", "bad"][row % 2], ["", &format!("C{row}")][row % 2])
    };
    let (schema, inputs) = learnt(&rows("who,review,cabin", 30, row)).unwrap();
    assert_eq!(schema.input_names().unwrap(), ["review:bad", "review:good", "cabin="]);
    assert_eq!(inputs.values()[..6], [0.0, 1.0, 1.0, 1.0, 0.0, 0.0]);
    assert_eq!(applied(&schema, "review,cabin\nNot BAD!,Z9\n").unwrap(), [1.0, 0.0, 0.0]);
}

#[test]
fn numbers_can_have_one_unit() {
    for cells in [
        ["1200 kg", "-3.5kg", "0"],
        ["$1,200", "-$3.50", "$0"],
        ["$1,200.00", "($3.50)", "$0.00"],
        ["1.200,00 €", "-3,50 €", "0 €"],
        ["1200%", "−3.5 %", "0%"],
        ["１２００", "3.5-", "0"],
    ] {
        assert_eq!(first_inputs(&cells), [1200.0, -3.5, 0.0], "{cells:?}");
    }
    assert_refused(learnt(&with_cells(&["1.200 €", "950 €"])), "either a decimal mark");
    let (kilos, _) = learnt(&with_cells(&["1 kg", "2 kg"])).unwrap();
    assert_eq!(applied(&kilos, &with_cells(&["3 kg", "4"])).unwrap(), [0.0, 3.0, 0.0, 4.0]);
    assert_refused(applied(&kilos, &with_cells(&["3 lb"])), "\"3 lb\" is no number");
    let (shares, _) = learnt(&with_cells(&["1%", "2%"])).unwrap();
    assert_refused(applied(&shares, &with_cells(&["0.02"])), "either a share or a percentage");
}

#[test]
fn times_and_durations_count_days() {
    for cells in [
        ["00:30", "12:00", "18:00"],
        ["0:30:00", "12:00:00.0", "18:00:00Z"],
        ["12:30 AM", "12:00 PM", "6 p.m."],
        ["30m", "12h", "17h 60m"],
        ["30 min", "0.5 days", "18h00"],
        ["PT30M", "0 days 12:00:00", "P0DT18H"],
    ] {
        assert_eq!(first_inputs(&cells), [1.0 / 48.0, 0.5, 0.75], "{cells:?}");
    }
    assert_eq!(first_inputs(&["45:00", "1:30:00"]), [1.0 / 32.0, 1.0 / 16.0]);
    assert_eq!(input_names(&with_cells(&["01:00", "23:00"])), ["n", "c", "c:sin day", "c:cos day"]);
}

#[test]
fn a_spreadsheets_numbers_for_dates_are_dates() {
    let [serials, dates] = ["43861\n43900\n43999", "2020-01-31\n2020-03-10\n2020-06-17"]
        .map(|cells| learnt(&format!("date\n{cells}\n")).unwrap());
    assert_eq!(serials, dates);
}

#[test]
fn a_text_that_never_changes_is_left_out() {
    assert_eq!(input_names(&with_cells(&["checked", "Checked", "checked"])), ["n"]);
}

#[test]
fn numbers_far_from_zero_keep_their_differences() {
    assert_eq!(first_inputs(&["1700000001", "1700000002", "1700000005"]), [-1.0, 0.0, 3.0]);
}

#[test]
fn a_row_of_totals_is_no_example() {
    assert_eq!(table("shop,sold\na,1\nb,2\nc,4\nTotal,7\n").rows(), 3);
    assert_eq!(table("shop,sold\na,1\nb,2\nc,4\nTotal,8\n").rows(), 4);
    assert_eq!(table("shop,sold\na,1\nb,2\nc,4\nd,7\n").rows(), 4);
}

#[test]
fn a_stray_word_or_mixed_units_are_an_error_but_a_choice_is_a_category() {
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
    assert_refused(column(|row| format!("{row} {}", ["kg", "lb"][row % 2])), "several units, \"kg\", \"lb\"");
    assert_refused(column(|row| format!("{}/80", 100 + row)), "no single number, date or time");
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
        ["Thursday, February 27th, 2020", "1-Mar-20", "Mon Mar 2 00:00:00 2020"],
        ["20200227", "20200301", "20200302"],
        ["20-02-27", "20-03-01", "20-03-02"],
        ["2020年2月27日", "2020/3/1 12:00 AM", "2020-03-02 00:00:00 UTC"],
        ["2020-02-27T01:00:00+01:00", "2020-03-01 00:00", "2020-03-02T00:00:00Z"],
    ] {
        let (schema, inputs) = learnt(&rows("n,day", 3, |row| format!("0,\"{}\"", dates[row]))).unwrap();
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
