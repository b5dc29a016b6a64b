//! Tests of the readers and writers, and the helpers that they share.

mod arrays;
mod compressed;
mod features;
mod identifiers;
mod mutation;
mod tables;
mod targets;
mod writers;

use std::cell::RefCell;
use std::io::Write;
use std::path::Path;

use anyhow::Result;

use super::arrays::npy;
use super::files::Files;
use super::images::decode as image;
use super::messages::{DataFile, Notices};
use super::read::{self, Data};
use super::schema::Schema;
use super::tables::column::Column;
use super::tables::features::{Freedom, encode};
use super::tables::table::Table;
use super::write::{Cell, csv_text, write_npy, write_safetensors};
use crate::base::Array;
use crate::tests::allocations::allocated;

const TWO_NPZ: &[u8] = include_bytes!("../../../tests/fixtures/arrays/two.npz");
const COMPRESSED_NPZ: &[u8] = include_bytes!("../../../tests/fixtures/arrays/one-compressed.npz");

thread_local! {
    static NOTICES: RefCell<Vec<String>> = RefCell::default();
}

/// The notices since the last call.
fn notices() -> String {
    NOTICES.take().join("\n")
}

fn recorded() -> Notices {
    Notices::new(|notice| NOTICES.with_borrow_mut(|notices| notices.push(notice.to_owned())))
}

fn parse(bytes: &[u8], name: Option<&str>, source: &str) -> Result<Data> {
    read::parse(bytes, name, &DataFile::new(source, &recorded()))
}

fn read(path: &Path) -> Result<Data> {
    Ok(read::read(path, &[], Default::default(), &recorded())?.remove(0).1)
}

fn array(bytes: impl AsRef<[u8]>) -> Result<Array> {
    parse(bytes.as_ref(), None, "file")?.into_array()
}

fn table(bytes: impl AsRef<[u8]>) -> Table {
    match parse(bytes.as_ref(), None, "file").unwrap() {
        Data::Table(table) => table,
        Data::Array(array) => panic!("read as {array:?}"),
    }
}

/// Learns a table's features from all its rows.
fn learnt_with(files: &Files, text: &str) -> Result<(Schema, Array)> {
    let table = table(text);
    let mut schema = Schema::default();
    let inputs = encode(&table, files, &mut schema, Freedom::All, &Vec::from_iter(0..table.rows()))?;
    Ok((schema, inputs))
}

fn learnt(text: &str) -> Result<(Schema, Array)> {
    learnt_with(&Files::new(""), text)
}

/// The inputs that a saved model gets from a table.
fn applied(schema: &Schema, text: &str) -> Result<Vec<f32>> {
    Ok(encode(&table(text), &Files::new(""), &mut schema.clone(), Freedom::None, &[])?.values().to_vec())
}

/// The text of a table with a header and `count` rows.
fn rows(header: &str, count: usize, row: impl Fn(usize) -> String) -> String {
    format!("{header}\n{}", String::from_iter((0..count).map(|at| row(at) + "\n")))
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, impl std::fmt::Display>, cause: &str) {
    let message = format!("{:#}", result.expect_err(cause));
    assert!(message.contains(cause), "{message:?} lacks {cause:?}");
}

fn npy(element: &str, fortran: bool, shape: &str, data: &[u8]) -> Vec<u8> {
    let fortran = if fortran { "True" } else { "False" };
    let header = format!("{{'descr': {element}, 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
    [npy::MAGIC, &[1, 0], &(header.len() as u16).to_le_bytes(), header.as_bytes(), data].concat()
}

fn idx(code: u8, shape: &[u32], data: &[u8]) -> Vec<u8> {
    let lengths: Vec<_> = shape.iter().flat_map(|len| len.to_be_bytes()).collect();
    [&[0, 0, code, shape.len() as u8][..], &lengths, data].concat()
}

fn safetensors(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}
