//! Unpacks compressed data no further than its content calls for, so that a small file cannot fill the memory.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;

use super::elements::StoredArray;
use super::header::array_header;
use super::npy;
use crate::base::limits::MAX_UNPACKED_BYTES;

/// The bytes unpacked between two looks. Any array's header fits.
const STEP: u64 = 1 << 16;
/// Deflate cannot pack more tightly than this.
const DEFLATE_RATIO: u64 = 1032;
/// Data with no header to state its size may pack at most this tightly, once it has passed [`GRACE`] bytes.
const MAX_RATIO: usize = 200;
const GRACE: usize = 32 << 20;

pub(crate) fn gzip(packed: &[u8]) -> Result<Vec<u8>> {
    let mut decoder = MultiGzDecoder::new(packed);
    let mut bytes = Vec::new();
    append(&mut decoder, STEP, &mut bytes)?;
    if let Some((storage, data)) = array_header(&bytes)? {
        let header = bytes.len() - data.len();
        return rest_of_array(decoder, bytes, header, &storage, packed.len());
    }
    while append(&mut decoder, STEP, &mut bytes)? {
        let used = packed.len() - decoder.get_ref().len();
        ensure!(
            bytes.len() <= GRACE.max(used.saturating_mul(MAX_RATIO)),
            "it unpacks to over {MAX_RATIO} times its size; if that is right, unpack it first"
        );
        ensure!(
            bytes.len() as u64 <= MAX_UNPACKED_BYTES,
            "it is over the limit of {MAX_UNPACKED_BYTES} bytes"
        );
    }
    Ok(bytes)
}

/// The `.npy` file that `reader` unpacks from `packed` bytes.
pub(crate) fn npy(mut reader: impl Read, packed: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    append(&mut reader, STEP, &mut bytes)?;
    let (storage, data) = npy::split(&bytes)?;
    let header = bytes.len() - data.len();
    rest_of_array(reader, bytes, header, &storage, packed)
}

/// Goes on from `bytes`, of which the first `header` describe `storage`.
fn rest_of_array(
    reader: impl Read,
    mut bytes: Vec<u8>,
    header: usize,
    storage: &StoredArray,
    packed: usize,
) -> Result<Vec<u8>> {
    let shape = &storage.shape;
    let size = header as u64 + storage.size()? as u64;
    ensure!(size <= MAX_UNPACKED_BYTES, "its {size} bytes are over the limit of {MAX_UNPACKED_BYTES}");
    ensure!(
        size <= packed as u64 * DEFLATE_RATIO,
        "the file is cut off: the shape {shape:?} needs {size} bytes, which {packed} packed ones cannot hold"
    );
    append(reader, (size + 1).saturating_sub(bytes.len() as u64), &mut bytes)?;
    ensure!(bytes.len() as u64 <= size, "the file holds more than its header says: the shape is {shape:?}");
    Ok(bytes)
}

/// Unpacks up to `count` more bytes, and says whether there were any.
fn append(reader: impl Read, count: u64, bytes: &mut Vec<u8>) -> Result<bool> {
    let read = reader.take(count).read_to_end(bytes);
    if read.as_ref().is_err_and(|error| error.kind() == std::io::ErrorKind::OutOfMemory) {
        bail!("not enough memory to unpack it");
    }
    Ok(read.context("the compressed data is damaged or cut off")? > 0)
}
