//! Any bytes are refused as a data file, or give finite numbers.
#![no_main]

use nilgrad::data::{Notices, parse_array};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let array = parse_array(bytes, "file", &Notices::new(|_| ()));
    assert!(array.iter().flat_map(nilgrad::Array::values).all(|value| value.is_finite()));
});
