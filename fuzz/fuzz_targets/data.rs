//! Any bytes are refused as a data file, or give finite numbers.
#![no_main]

#[allow(dead_code, unused_imports)]
#[path = "../../src/cli/data/mod.rs"]
mod data;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let array = data::parse(bytes, None, "file").and_then(|data| match data {
        data::Data::Array(array) => Ok(array),
        data::Data::Table(table) => table.numbers(),
    });
    assert!(array.iter().flat_map(nilgrad::Array::values).all(|value| value.is_finite()));
});
