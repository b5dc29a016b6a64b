//! Tables as people save them.

use super::*;

const CLEAN: &str = "größe,mass,kind\n1.5,-20,cat\n0.25,1234.5,dog\n3.125,4e-3,cat\n";

fn strings(names: &[&str]) -> Vec<String> {
    names.iter().map(|&name| name.to_owned()).collect()
}

fn target(text: &str) -> Column {
    table(text).take_column("y").unwrap()
}

#[track_caller]
fn assert_reads_as_clean(bytes: impl AsRef<[u8]>, told: &str) {
    let mut table = table(bytes);
    let labels = table.take_column("kind").unwrap().labels(None).unwrap();
    assert_eq!(labels.classes, ["cat", "dog"]);
    assert_eq!(labels.indices.values(), [0.0, 1.0, 0.0]);
    let expected = Array::new([3, 2], [1.5, -20.0, 0.25, 1234.5, 3.125, 4e-3]).unwrap();
    assert_eq!(table.numbers().unwrap(), expected);
    assert_eq!(table.select(&strings(&["größe", "mass"])).unwrap(), expected);
    let notices = notices();
    assert!(notices.contains(told) && notices.is_empty() == told.is_empty(), "{notices:?} for {told:?}");
}

#[test]
fn delimiters_and_decimal_marks_do_not_matter() {
    assert_reads_as_clean(CLEAN, "");
    for delimiter in [";", "\t", "|"] {
        assert_reads_as_clean(CLEAN.replace(',', delimiter), "");
        assert_reads_as_clean(CLEAN.replace(',', delimiter).replace('.', ","), "");
    }
    assert_reads_as_clean(format!("sep=;\n{}", CLEAN.replace(',', ";")), "");
    assert_reads_as_clean(CLEAN.replace("1234.5", "\"1,234.5\"").replace("-20", "−20"), "");
    for grouped in ["1.234,5", "1 234,5", "1\u{a0}234,5", "1'234,5"] {
        assert_reads_as_clean(CLEAN.replace(',', ";").replace('.', ",").replace("1234,5", grouped), "");
    }
}

#[test]
fn encodings_and_line_ends_do_not_matter() {
    assert_reads_as_clean(format!("\u{feff}{CLEAN}"), "");
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_refused(array(utf16("a,b\n1,2\n", order)), "--encoding utf-16le");
        assert_reads_as_clean(utf16(&format!("\u{feff}{CLEAN}"), order), "");
    }
    assert_reads_as_clean(encoding_rs::WINDOWS_1252.encode(CLEAN).0, "Windows-1252");
    assert_reads_as_clean(CLEAN.replace('\n', "\r\n"), "");
    assert_reads_as_clean(CLEAN.replace('\n', "\r"), "");
    assert_reads_as_clean(CLEAN.trim_end(), "");
    assert_eq!(target("x,y\n1,caf\u{e9}\n2,cafe\u{301}\n").labels(None).unwrap().classes, ["café"]);
    assert_reads_as_clean(gzip(CLEAN.as_bytes()), "");
}

#[test]
fn names_keep_their_letters_in_any_encoding() {
    use encoding_rs::{SHIFT_JIS, WINDOWS_1250, WINDOWS_1251, WINDOWS_1252};
    for (encoding, told, [size, kind, first, second]) in [
        (WINDOWS_1251, "Windows-1251", ["масса", "вид", "кошка", "собака"]),
        (SHIFT_JIS, "Shift_JIS", ["からだの重さ", "どうぶつの種類", "いぬ", "ねこ"]),
        (WINDOWS_1252, "Windows-1252", ["größe", "espèce", "bœuf", "pingüino"]),
        (WINDOWS_1250, "Windows-1250", ["wielkość", "miasto", "Gdańsk", "Łódź"]),
        (WINDOWS_1252, "Windows-1252", ["taille", "genre", "cœur brûlé", "fête d’été"]),
        (WINDOWS_1252, "Windows-1252", ["año", "tamaño", "niña", "señor"]),
    ] {
        let text = format!("{size},{kind}\n1.5,{second}\n4,{first}\n");
        let wide = utf16(&format!("\u{feff}{text}"), u16::to_le_bytes);
        for (bytes, told) in [(encoding.encode(&text).0.into_owned(), Some(told)), (wide, None)] {
            let mut table = table(bytes);
            assert_eq!(table.names(), [size, kind]);
            assert_eq!(table.take_column(kind).unwrap().labels(None).unwrap().classes, [first, second]);
            assert_eq!(table.numbers().unwrap().values(), [1.5, 4.0]);
            let told = told.map(|name| {
                format!("file: the text is not UTF-8, so it is read as {name}; --encoding chooses another")
            });
            assert_eq!(notices(), told.unwrap_or_default());
        }
    }
}

#[test]
fn quotes_spaces_and_letter_case_do_not_matter() {
    let in_quotes: String =
        CLEAN.lines().map(|line| format!("\"{}\"\n", line.replace(',', "\",\""))).collect();
    assert_reads_as_clean(&in_quotes, "");
    assert_reads_as_clean(in_quotes.replace(',', ", "), "");
    assert_reads_as_clean(in_quotes.replace('.', ","), "");
    assert_reads_as_clean(CLEAN.replace(',', " , ").replace("größe", " GRÖSSE").replace("kind", "Kind "), "");
    assert_reads_as_clean(format!("# {CLEAN}"), "");
}

#[test]
fn whatever_is_skipped_is_told() {
    for title in ["Pets\n", "Pets,,\n,,\n", "Pets, by size\n", "Pets; all\nMay\n\n", "Pets, May, 2020\n\n"] {
        assert_reads_as_clean(format!("{title}{CLEAN}"), "skipped row 1, a title: \"Pets");
    }
    assert_reads_as_clean(CLEAN.replace("dog\n", "dog\n\n,,\n"), "the first being row 4");
    assert_reads_as_clean(CLEAN.replace('\n', ",\n"), "column 4, which is empty");
    for name in ["", "Unnamed: 0"] {
        let rows = [name, "0", "7", "2"].into_iter().zip(CLEAN.lines());
        let indexed: String = rows.map(|(index, line)| format!("{index},{line}\n")).collect();
        assert_reads_as_clean(indexed, "skipped column 1, an index");
    }
}

#[test]
fn a_table_without_a_header_keeps_its_first_row() {
    let mut pets = table(CLEAN.split_once('\n').unwrap().1);
    assert!(!pets.has_header());
    assert_eq!(pets.take_column("3").unwrap().labels(None).unwrap().indices.rows(), 3);
    assert_eq!(pets.select(&strings(&["a", "b"])).unwrap().values()[..2], [1.5, -20.0]);
    assert_eq!(table("cat\ndog\ncat\n").take_column("1").unwrap().labels(None).unwrap().indices.rows(), 3);
    assert_eq!(array("1,5;2,5\n3,5;4\n").unwrap().values(), [1.5, 2.5, 3.5, 4.0]);
    assert_eq!(array("0,1\n1,0\n").unwrap().shape(), [2, 2]);
}

#[test]
fn column_numbers_from_pandas_are_a_header() {
    assert_eq!(array("0,1,2\n.5,1,2\n").unwrap().values(), [0.5, 1.0, 2.0]);
    assert_eq!(array(",0,1\n0,5,6\n").unwrap().values(), [5.0, 6.0]);
    assert_refused(
        array(rows("0,1", 8, |row| format!("0.{row},1.5"))),
        "either data or the numbers of the columns",
    );
    assert_eq!(table("0,1,y\n5,6,7\n").names(), ["0", "1", "y"]);
}

#[test]
fn a_bad_cell_is_refused_with_its_row_and_column() {
    let with = |cell| array(format!("Title\r\n\r\na,b\r\n1,2\r\n\r\n3,{cell}\r\n"));
    assert_refused(with(""), "file: row 6, column 2 (\"b\"): the cell is empty");
    assert_refused(with("12 kg"), "row 6, column 2 (\"b\"): \"12 kg\" is no number");
    assert_refused(with("NaN"), "\"NaN\" is not finite");
    assert_refused(with("-inf"), "\"-inf\" is not finite");
    assert_refused(with("1e39"), "\"1e39\" is too large for float32");
    assert_refused(with("1.2.3"), "is no number");
    assert_refused(array("y\n1\n\"\"\n2\n"), "row 3, column 1 (\"y\"): the cell is empty");
    assert_refused(array("NaN\n1\n2\n"), "row 1, column 1: \"NaN\" is not finite");
}

#[test]
fn a_broken_layout_is_refused() {
    assert_refused(array("a,b\n1,2\n3\n4,5\n"), "row 3 has 1 cells, but row 1 has 2");
    assert_refused(array("a,b\n1,2\n3,4,5\n4,5\n"), "row 3 has 3 cells");
    assert_refused(array("a,b\n1,2,3\n4,5,6\n"), "row 2 has 3 cells");
    assert_refused(array("a,y\n1,\"cat\n2,dog\n"), "row 2: a quote is opened and never closed");
    assert_refused(array("a,a\n1,2\n"), "column 2 repeats the name \"a\"");
    assert_refused(array("a,b\n1,\0\n"), "control character 0x00 in row 2");
    assert_refused(array("a,b\n"), "no rows of data");
}

#[test]
fn what_is_ambiguous_is_refused() {
    assert_refused(array("a,b\n\"1,234\",2\n"), "row 2, column 1 (\"a\"): \"1,234\" has either a decimal");
    assert_refused(array("a;b\n1.234;2,5\n"), "\"1.234\" has either");
    assert_refused(array("y\n1,5\n2,25\n"), "row 2: \"1,5\" is either two cells or one number");
    assert_refused(array("1,oops\n2,3\n4,5\n"), "row 1, column 2: \"oops\" is no number");
    assert_refused(array(",b\n0.5,2\n"), "column 1 has no name");
}

#[test]
fn other_cells_settle_a_mark_before_three_digits() {
    assert_eq!(array("a;b\n1,234;2,5\n").unwrap().values(), [1.234, 2.5]);
    assert_eq!(array("a;b\n1.234;1\n2.000,5;1\n").unwrap().values(), [1234.0, 1.0, 2000.5, 1.0]);
    assert_eq!(array("a,b\n-1.234,2\n").unwrap().values(), [-1.234, 2.0]);
}

#[test]
fn a_stray_word_or_gap_does_not_turn_numbers_into_classes() {
    for (cell, cause) in [("oops", "row 3, column 2 (\"y\"): \"oops\" is no number"), ("", "is empty")] {
        let column = target(&format!("x,y\n1,0\n1,{cell}\n1,2\n"));
        assert!(column.is_numeric());
        assert_refused(column.numbers(), cause);
    }
    assert_refused(target("x,y\n1,cat\n1,\n").labels(None), "row 3, column 2 (\"y\"): the cell is empty");
}

#[test]
fn labels_map_to_known_classes() {
    let column = target("x,y\n1,Cat\n2,dog\n");
    assert!(!column.is_numeric());
    assert_eq!(column.labels_among(&strings(&["eel", "dog", "cat"])).unwrap().values(), [2.0, 1.0]);
    assert_refused(column.labels_among(&strings(&["cat"])), "row 3, column 2 (\"y\"): \"dog\" is none of");
}

#[test]
fn columns_are_chosen_by_name() {
    let mut table = table("a,b,note\n1,2,fine\n");
    assert_eq!(table.select(&strings(&["B", "a"])).unwrap().values(), [2.0, 1.0]);
    assert!(notices().contains("not needed: \"note\""));
    assert_refused(table.select(&strings(&["a", "c", "d"])), r#"no column "c", "d""#);
    assert_refused(table.select(&strings(&["a", "A"])), "matches two");
    assert_refused(table.take_column("z"), r#"no column "z"; its columns are "a", "b", "note""#);
}
