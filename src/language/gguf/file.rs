//! Reads the container: named notes, and then tensors. A damaged count fails when the bytes run out, before anything of
//! its size is allocated.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use prost::bytes::{Buf, Bytes};
use serde_json::{Map, Value};

use crate::base::limits::{MAX_ELEMENTS, MAX_GGUF_NOTES, MAX_WEIGHT_BYTES};
use crate::base::mapped::{self, Sources};
use crate::base::{Array, Encoding};

pub(super) const MAGIC: &[u8] = b"GGUF";
pub(super) const USUAL_ALIGNMENT: usize = 32;
/// The numbers of some types of notes.
pub(super) const FLOAT: u32 = 6;
pub(super) const TEXT: u32 = 8;
const LIST: u32 = 9;
/// ggml's number for each type of tensor.
pub(super) const TYPES: [(u32, Encoding); 11] = {
    use Encoding::*;
    [
        (0, F32),
        (1, F16),
        (2, Q4_0),
        (3, Q4_1),
        (6, Q5_0),
        (7, Q5_1),
        (8, Q8_0),
        (12, Q4_K),
        (13, Q5_K),
        (14, Q6_K),
        (30, Bf16),
    ]
};

pub(in crate::language) struct GgufFile {
    pub path: PathBuf,
    pub(super) notes: Map<String, Value>,
    /// The same as the file has them, with their number.
    pub(super) stored_notes: (u64, Bytes),
    pub(super) alignment: usize,
    pub(super) tensors: Vec<(String, Array)>,
}

struct GgufReader {
    rest: Bytes,
    /// How many more values the notes may have.
    room: usize,
}

impl GgufReader {
    fn count(&mut self) -> Result<usize> {
        let count = self.rest.try_get_u64_le()?;
        ensure!(
            count <= self.rest.len() as u64,
            "it counts {count} of something, in {} bytes",
            self.rest.len()
        );
        Ok(count as usize)
    }

    fn text(&mut self) -> Result<String> {
        let len = self.count()?;
        ensure!(len <= MAX_GGUF_NOTES, "a text has {len} bytes");
        Ok(String::from_utf8_lossy(&self.rest.split_to(len)).into_owned())
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        let rest = &mut self.rest;
        Ok(match kind {
            0 => rest.try_get_u8()?.into(),
            1 => rest.try_get_i8()?.into(),
            2 => rest.try_get_u16_le()?.into(),
            3 => rest.try_get_i16_le()?.into(),
            4 => rest.try_get_u32_le()?.into(),
            5 => rest.try_get_i32_le()?.into(),
            FLOAT => rest.try_get_f32_le()?.into(),
            7 => (rest.try_get_u8()? != 0).into(),
            TEXT => self.text()?.into(),
            LIST => {
                let kind = rest.try_get_u32_le()?;
                ensure!(kind != LIST, "it has a list of lists");
                let count = self.count()?;
                self.take_room(count)?;
                (0..count).map(|_| self.value(kind)).collect::<Result<_>>()?
            }
            10 => rest.try_get_u64_le()?.into(),
            11 => rest.try_get_i64_le()?.into(),
            12 => rest.try_get_f64_le()?.into(),
            _ => bail!("a note has the unknown type {kind}"),
        })
    }

    fn take_room(&mut self, count: usize) -> Result<()> {
        let room = self.room.checked_sub(count);
        self.room =
            room.with_context(|| format!("its notes have more than the limit of {MAX_GGUF_NOTES} values"))?;
        Ok(())
    }

    fn note(&mut self) -> Result<(String, Value)> {
        let key = self.text()?;
        let kind = self.rest.try_get_u32_le()?;
        Ok((key, self.value(kind)?))
    }

    /// A tensor's name, its shape in row-major order, its type and its offset.
    fn tensor(&mut self) -> Result<(String, Vec<usize>, u32, u64)> {
        let name = self.text()?;
        let rank = self.rest.try_get_u32_le()?;
        ensure!(rank <= 4, "a tensor has {rank} axes");
        let lens = (0..rank).map(|_| Ok(usize::try_from(self.rest.try_get_u64_le()?)?));
        let mut shape = lens.collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok((name, shape, self.rest.try_get_u32_le()?, self.rest.try_get_u64_le()?))
    }
}

impl GgufFile {
    pub fn open(path: &Path) -> Result<Self> {
        let bytes = mapped::read(path, MAX_WEIGHT_BYTES)?;
        ensure!(bytes.starts_with(MAGIC), "it is no GGUF file; of a model in safetensors, give the folder");
        let mut reader = GgufReader { rest: bytes.slice(MAGIC.len()..), room: MAX_GGUF_NOTES };
        let version = reader.rest.try_get_u32_le().unwrap_or(0);
        ensure!((2..=3).contains(&version), "it is version {version} of GGUF, and nilgrad reads 2 and 3");
        let mut header = || -> Result<_> {
            let [tensors, notes] = [reader.count()?, reader.count()?];
            reader.take_room(tensors.saturating_add(notes).saturating_mul(16))?;
            let start = reader.rest.clone();
            let read = (0..notes).map(|_| reader.note()).collect::<Result<Map<_, _>>>()?;
            let stored = (notes as u64, start.slice(..start.len() - reader.rest.len()));
            Ok((read, stored, (0..tensors).map(|_| reader.tensor()).collect::<Result<Vec<_>>>()?))
        };
        let (notes, stored_notes, listed) = header().context("it is damaged or cut off")?;
        let alignment = notes.get("general.alignment").map_or(Some(USUAL_ALIGNMENT as u64), Value::as_u64);
        let alignment = alignment.filter(|&alignment| alignment.is_power_of_two() && alignment <= 1 << 20);
        let alignment = alignment.context("its general.alignment is damaged")? as usize;
        let start = (bytes.len() - reader.rest.len()).next_multiple_of(alignment).min(bytes.len());
        let tensor = |(name, shape, kind, offset): (String, Vec<usize>, u32, u64)| {
            let array = array(&bytes.slice(start..), &shape, kind, offset);
            array.with_context(|| format!("its tensor {name:.80?}")).map(|array| (name, array))
        };
        let tensors = listed.into_iter().map(tensor).collect::<Result<_>>()?;
        Sources::of([&bytes[..]]).require_unchanged()?;
        Ok(Self { path: path.to_owned(), notes, stored_notes, alignment, tensors })
    }
}

fn array(data: &Bytes, shape: &[usize], kind: u32, offset: u64) -> Result<Array> {
    let Some(&(_, encoding)) = TYPES.iter().find(|(number, _)| *number == kind) else {
        let name = match kind {
            10 => "Q2_K".to_owned(),
            11 => "Q3_K".to_owned(),
            16..=23 | 29 => "an IQ format".to_owned(),
            _ => format!("ggml's type {kind}"),
        };
        bail!(
            "it is in {name}, which is not supported; take a file in Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0 or floats"
        );
    };
    let count = shape.iter().fold(1_usize, |count, &len| count.saturating_mul(len));
    ensure!(count <= MAX_ELEMENTS, "its shape {shape:?} has more than the limit of {MAX_ELEMENTS} elements");
    let start = usize::try_from(offset)?;
    let end = start.saturating_add(encoding.bytes(count));
    ensure!(end <= data.len(), "it ends beyond the file, which is cut off");
    Array::of_stored(shape, encoding, data.slice(start..end)).map_err(anyhow::Error::msg)
}
