//! Writes adapters for llama.cpp's `--lora`, and a model with its adapters merged.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use prost::bytes::BufMut;

use super::family::{Towards, architecture, name_of, reordered};
use super::file::{FLOAT, GgufFile, MAGIC, TEXT, TYPES, USUAL_ALIGNMENT};
use crate::base::file::write_with;
use crate::base::mapped::{self, Sources};
use crate::base::{Array, Encoding};
use crate::language::decoder::Decoder;
use crate::language::merge::merged;
use crate::model::Model;

/// A tensor whose values are made only when they are written.
struct LateTensor<'a> {
    name: String,
    shape: &'a [usize],
    encoding: Encoding,
    values: Box<dyn Fn() -> Result<Array> + 'a>,
}

fn put_text(bytes: &mut Vec<u8>, text: &str) {
    bytes.put_u64_le(text.len() as u64);
    bytes.put_slice(text.as_bytes());
}

fn write(path: &Path, (count, notes): (u64, &[u8]), alignment: usize, tensors: &[LateTensor]) -> Result<()> {
    let mut header = MAGIC.to_vec();
    header.put_u32_le(3);
    header.put_u64_le(tensors.len() as u64);
    header.put_u64_le(count);
    header.put_slice(notes);
    let mut offset = 0;
    for LateTensor { name, shape, encoding, .. } in tensors {
        put_text(&mut header, name);
        header.put_u32_le(shape.len() as u32);
        shape.iter().rev().for_each(|&len| header.put_u64_le(len as u64));
        header.put_u32_le(
            TYPES.iter().find(|(_, known)| known == encoding).context("GGUF lacks an encoding")?.0,
        );
        header.put_u64_le(offset as u64);
        offset += encoding.bytes(shape.iter().product()).next_multiple_of(alignment);
    }
    let sources = Sources::of([notes]);
    Ok(write_with(&[path], |_, file| {
        let mut put = |bytes: &[u8]| {
            file.write_all(bytes)?;
            file.write_all(&vec![0; bytes.len().wrapping_neg() % alignment])
        };
        put(&header)?;
        for tensor in tensors {
            let values = (tensor.values)().map_err(|error| io::Error::other(format!("{error:#}")))?;
            put(values.stored())?;
            mapped::let_go(values.stored());
        }
        sources.require_unchanged().map_err(io::Error::other)
    })?)
}

/// llama.cpp scales each adapter by one alpha over its rank, so B takes whatever differs from that.
pub(in crate::language) fn write_adapters(path: &Path, decoder: &Decoder, model: &Model) -> Result<()> {
    let (first, _) = model.adapters().next().context("the model has no adapters")?;
    let alpha = (first.scale * first.rank as f64) as f32;
    let texts = [
        ("general.architecture", architecture(decoder.family)),
        ("general.type", "adapter"),
        ("adapter.type", "lora"),
    ];
    let mut notes = Vec::new();
    for (key, text) in texts {
        put_text(&mut notes, key);
        notes.put_u32_le(TEXT);
        put_text(&mut notes, text);
    }
    put_text(&mut notes, "adapter.lora.alpha");
    notes.put_u32_le(FLOAT);
    notes.put_f32_le(alpha);

    let mut tensors = Vec::new();
    for (adapter, [a, b]) in model.adapters() {
        let name = name_of(&adapter.weight, decoder.family);
        let factor = (adapter.scale * adapter.rank as f64) as f32 / alpha;
        let scaled = move || {
            let values = Array::from_fn(b.shape(), |at| factor * b.values()[at]);
            reordered(decoder, &adapter.weight, &values, Towards::Gguf)
        };
        let plain = move || Ok(a.in_encoding(Encoding::F32, &adapter.weight)?);
        let pending = |part, shape, values| LateTensor {
            name: format!("{name}.lora_{part}"),
            shape,
            encoding: Encoding::F32,
            values,
        };
        tensors.extend([pending("a", a.shape(), Box::new(plain)), pending("b", b.shape(), Box::new(scaled))]);
    }
    write(path, (texts.len() as u64 + 1, &notes), USUAL_ALIGNMENT, &tensors)
}

/// A merged weight that was in blocks becomes Q8_0, since fewer bits would round most of its adapter away.
pub(in crate::language) fn write_merged(
    path: &Path,
    file: &GgufFile,
    decoder: &Decoder,
    model: &Model,
) -> Result<()> {
    let weights =
        model.adapters().map(|(adapter, _)| (name_of(&adapter.weight, decoder.family), &adapter.weight));
    let weights = HashMap::<_, _>::from_iter(weights);
    let mut tensors = Vec::new();
    for (name, stored) in &file.tensors {
        let mut tensor = LateTensor {
            name: name.clone(),
            shape: stored.shape(),
            encoding: stored.encoding(),
            values: Box::new(|| Ok(stored.clone())),
        };
        if let Some(&weight) = weights.get(name) {
            let encoding =
                if stored.encoding().blocks().is_some() { Encoding::Q8_0 } else { stored.encoding() };
            tensor.encoding = encoding;
            tensor.values = Box::new(move || {
                let values = merged(model, weight).context("an adapter has no weight")?;
                Ok(reordered(decoder, weight, &values, Towards::Gguf)?.in_encoding(encoding, weight)?)
            });
        }
        tensors.push(tensor);
    }
    write(path, (file.stored_notes.0, &file.stored_notes.1), file.alignment, &tensors)
}
