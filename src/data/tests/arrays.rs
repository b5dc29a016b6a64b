//! The binary formats.

use half::f16;

use super::*;

fn counting() -> Array {
    Array::from_fn([2, 3], |at| at as f32)
}

#[test]
fn npy_of_every_number_type_reads_in_either_byte_order() {
    macro_rules! check {
        ($($code:literal: $values:expr),*) => {$(
            let little: Vec<_> = $values.iter().flat_map(|value| value.to_le_bytes()).collect();
            let big: Vec<_> = $values.iter().flat_map(|value| value.to_be_bytes()).collect();
            let first = if $code.starts_with('u') { 200.0 } else { -3.0 };
            for (order, data) in [('<', little), ('>', big)] {
                let read = array(npy(&format!("'{order}{}'", $code), false, "(2,)", &data)).unwrap();
                assert_eq!(read.values(), [first, 7.0], "{order}{}", $code);
            }
        )*};
    }
    check!("i1": [-3_i8, 7], "i2": [-3_i16, 7], "i4": [-3_i32, 7], "i8": [-3_i64, 7]);
    check!("u1": [200_u8, 7], "u2": [200_u16, 7], "u4": [200_u32, 7], "u8": [200_u64, 7]);
    check!("f2": [-3.0, 7.0].map(f16::from_f32), "f4": [-3_f32, 7.0], "f8": [-3_f64, 7.0]);
    assert_eq!(array(npy("'|b1'", false, "(2,)", &[1, 0])).unwrap().values(), [1.0, 0.0]);
    assert_eq!(array(npy("'|u1'", false, "()", &[9])).unwrap(), Array::new([], [9.0]).unwrap());
}

#[test]
fn fortran_order_gives_the_same_array() {
    let data: Vec<_> = (0..24).map(|at| at % 2 * 12 + at / 2 % 3 * 4 + at / 6).collect();
    let read = array(npy("'|u1'", true, "(2, 3, 4)", &data)).unwrap();
    assert_eq!(read, Array::from_fn([2, 3, 4], |at| at as f32));
}

#[test]
fn a_value_that_float32_cannot_hold_is_refused_with_its_place() {
    let with = |bad: f64, fortran| {
        array(npy("'<f8'", fortran, "(2, 2)", [0.0, bad, 0.0, 0.0].map(f64::to_le_bytes).as_flattened()))
    };
    assert_refused(with(1e300, false), "1e300 at index [0, 1] is too large for float32");
    assert_refused(with(f64::NAN, true), "NaN at index [1, 0] is not finite");
    assert_refused(with(f64::NEG_INFINITY, false), "-inf at index [0, 1] is not finite");
}

#[test]
fn rounding_large_whole_numbers_is_told() {
    array(npy("'<i8'", false, "(1,)", &16_777_217_i64.to_le_bytes())).unwrap();
    assert!(notices().contains("rounded to float32, the first at index [0]"));
    array("id\n16777217\n").unwrap();
    assert!(notices().contains("\"id\": whole numbers beyond 16777216 are rounded to float32"));
}

#[test]
fn npy_of_other_things_than_real_numbers_is_refused() {
    assert_refused(array(npy("'<c8'", false, "(1,)", &[0; 8])), "no real number");
    assert_refused(array(npy("'<U1'", false, "(1,)", &[0; 4])), "no real number");
    assert_refused(array(npy("'|O'", false, "(1,)", &[])), "no real number");
    assert_refused(array(npy("[('a', '<f4')]", false, "(1,)", &[0; 4])), "records");
}

#[test]
fn headers_that_claim_too_much_are_refused() {
    let claiming = |shape| array(npy("'<f4'", false, shape, &[0; 8]));
    assert_refused(claiming("(1000000000,)"), "cut off");
    assert_refused(claiming("(1,)"), "holds more than its header says");
    assert_refused(claiming("(4294967296, 4294967296, 2)"), "over the limit");
    assert_refused(claiming("(1, 1, 1, 1, 1, 1, 1, 1, 2)"), "9 axes");
    assert_refused(claiming("(0, 3)"), "empty");
    assert_refused(claiming(&"(".repeat(5000)), "damaged");
    assert_refused(array(b"\x93NUMPY\x02\0\xff\xff\xff\xff"), "claims 4294967295 bytes");
    assert_refused(array(idx(8, &[u32::MAX; 3], &[])), "over the limit");
    assert_refused(array(idx(8, &[60_000, 28, 28], &[0; 9])), "cut off");
    let header = r#"{"x":{"dtype":"F32","shape":[1000000000],"data_offsets":[0,4000000000]}}"#;
    assert_refused(array(safetensors(header, &[])), "cut off");
}

#[test]
fn reading_stops_at_the_limit() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(3 << 29).unwrap();
    assert_refused(crate::data::bytes::load(file.path()), "limit of 1073741824 bytes");
}

#[test]
fn idx_images_are_scaled_and_labels_are_not() {
    let images = idx(8, &[1, 1, 3], &[0, 51, 255]);
    assert_eq!(array(&images).unwrap(), Array::new([1, 1, 3], [0.0, 0.2, 1.0]).unwrap());
    assert_eq!(array(gzip(&images)).unwrap(), array(&images).unwrap());
    assert_eq!(array(idx(8, &[2], &[9, 255])).unwrap().values(), [9.0, 255.0]);
    assert_eq!(array(idx(0x0b, &[1, 1], &(-300_i16).to_be_bytes())).unwrap().values(), [-300.0]);
    assert_refused(array(&gzip(&images)[..20]), "cannot unpack");
}

#[test]
fn an_archive_gives_its_only_array_or_the_one_named() {
    assert_eq!(array(COMPRESSED_NPZ).unwrap(), counting());
    assert_eq!(parse(TWO_NPZ, Some("x"), "file").unwrap().into_array().unwrap(), counting());
    let mut flipped = TWO_NPZ.to_vec();
    flipped[190] ^= 1;
    assert_refused(parse(&flipped, Some("x"), "file"), "damaged or cut off");
    assert_refused(array(TWO_NPZ), r#"FILE:NAME: "x", "y""#);
    assert_refused(parse(TWO_NPZ, Some("z"), "file"), r#"called "z"; the file holds "x", "y""#);
    assert_refused(parse(b"1,2", Some("z"), "file"), "only .npz and safetensors");
    let header = r#"{"x":{"dtype":"BF16","shape":[1],"data_offsets":[0,2]}}"#;
    assert_eq!(array(safetensors(header, &[0xc0, 0x3f])).unwrap().values(), [1.5]);
}

#[test]
fn files_are_known_by_content_and_errors_name_them() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    std::fs::write(path("data.csv"), TWO_NPZ).unwrap();
    assert_eq!(read(&path("data.csv:x")).unwrap().into_array().unwrap(), counting());
    assert_refused(read(&path("data.csv")), "data.csv: the file holds several arrays");
    assert_refused(read(&path("absent.npy")), "absent.npy: ");
    assert_refused(array(b"\x89PNG\r\n\x1a\n\0\0\0\r"), "this is no .npy");
    assert_refused(array(""), "the file is empty");
}

#[test]
fn headers_with_the_native_order_or_python_2s_lengths_are_refused() {
    let header = "{'descr': '=f4', 'fortran_order': False, 'shape': (2L, 3L), }\n";
    let values = counting();
    let bytes = [
        b"\x93NUMPY\x01\x00",
        &[header.len() as u8, 0][..],
        header.as_bytes(),
        bytemuck::cast_slice(values.values()),
    ]
    .concat();
    assert_refused(array(bytes), "a form that today's NumPy does not write");
}
