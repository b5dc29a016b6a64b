//! Arrays that keep their values in another [`Encoding`] than `f32`, and the ways through any array that never hold
//! all of it in `f32`.

use std::sync::{Arc, OnceLock};

use prost::bytes::Bytes;
use rayon::prelude::*;

use super::array::Storage;
use super::shape::{element_count, place_of};
use crate::base::{Array, Encoding, Error, Result, mapped, room};

/// The values that are decoded at a time. It is whole blocks of every format.
const PART: usize = 1 << 14;

pub(super) struct Encoded {
    pub encoding: Encoding,
    pub bytes: Bytes,
    count: usize,
    /// Made when somebody first asks for all the values.
    decoded: OnceLock<Vec<f32>>,
}

impl Encoded {
    pub fn values(&self) -> &[f32] {
        self.decoded.get_or_init(|| {
            let mut values = vec![0.0; self.count];
            self.encoding.decode(&self.bytes, 0, &mut values);
            values
        })
    }
}

impl Array {
    /// An array that reads its values in something else's bytes, in little-endian order and with no copy. Fails unless
    /// they fill the shape, and a block format's blocks fill the last axis.
    pub fn encoded(
        shape: &[usize],
        encoding: Encoding,
        owner: impl AsRef<[u8]> + Send + 'static,
    ) -> Result<Self> {
        Self::of_stored(shape, encoding, Bytes::from_owner(owner)).map_err(Error::Data)
    }

    /// The same, with the reason for a failure. Bytes of `f32` are copied if they are not aligned.
    pub(crate) fn of_stored(shape: &[usize], encoding: Encoding, bytes: Bytes) -> Result<Self, String> {
        let count = element_count(shape).filter(|&count| encoding.bytes(count) == bytes.len());
        let count = count.filter(|_| shape.last().unwrap_or(&1).is_multiple_of(encoding.block_len()));
        let count = count
            .ok_or_else(|| format!("{} bytes of {encoding} do not fill the shape {shape:?}", bytes.len()))?;
        let values = match encoding {
            Encoding::F32 if bytes.as_ptr().cast::<f32>().is_aligned() => Storage::Bytes(bytes),
            Encoding::F32 => Storage::Bytes(room::aligned(&bytes).map_err(|error| error.to_string())?),
            _ => Storage::Encoded(Arc::new(Encoded { encoding, bytes, count, decoded: OnceLock::new() })),
        };
        Ok(Self { shape: shape.to_vec(), values })
    }

    /// How its values are stored. [`values`](Self::values) gives them in `f32` whatever that is.
    pub fn encoding(&self) -> Encoding {
        if let Storage::Encoded(encoded) = &self.values { encoded.encoding } else { Encoding::F32 }
    }

    /// The number of its values.
    pub(crate) fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Its bytes, in that encoding.
    pub fn stored(&self) -> &[u8] {
        if let Storage::Encoded(encoded) = &self.values { &encoded.bytes } else { self.values.as_ref() }
    }

    /// The same, to keep.
    pub(crate) fn stored_bytes(&self) -> Bytes {
        if let Storage::Encoded(encoded) = &self.values { encoded.bytes.clone() } else { self.bytes() }
    }

    /// Fills `out` with the values from number `first` on.
    pub(crate) fn decode(&self, first: usize, out: &mut [f32]) {
        self.encoding().decode(self.stored(), first, out);
    }

    /// What `take` makes of one part of the values.
    fn with_part<T>(&self, first: usize, take: impl FnOnce(&[f32]) -> T) -> T {
        let len = PART.min(self.count() - first);
        if self.encoding() == Encoding::F32 {
            return take(&self.values[first..][..len]);
        }
        let mut values = vec![0.0; len];
        self.decode(first, &mut values);
        take(&values)
    }

    /// Hands the values to `take`, a part at a time.
    pub(crate) fn each_part(&self, mut take: impl FnMut(&[f32])) {
        (0..self.count()).step_by(PART).for_each(|first| self.with_part(first, &mut take));
        mapped::let_go(self.stored());
    }

    /// The first value that `is_it`, with its number.
    pub(crate) fn find(&self, is_it: impl Fn(f32) -> bool + Sync) -> Option<(usize, f32)> {
        let in_part = |part: usize| {
            self.with_part(part * PART, |values| {
                // With no early exit, the usual case runs in SIMD.
                let has_any = values.iter().fold(false, |any, &value| any | is_it(value));
                let at = if has_any { values.iter().position(|&value| is_it(value)) } else { None }?;
                Some((part * PART + at, values[at]))
            })
        };
        let found = (0..self.count().div_ceil(PART)).into_par_iter().with_min_len(64).find_map_first(in_part);
        mapped::let_go(self.stored());
        found
    }

    /// Refuses a NaN or an infinity, giving its place in the array called `what`.
    pub(crate) fn require_finite(&self, what: &str) -> Result<()> {
        let Some((at, value)) = self.find(|value| !value.is_finite()) else { return Ok(()) };
        Err(Error::Data(format!("{what} holds {value} at index {:?}", place_of(at, &self.shape))))
    }

    /// Whether the two have equal values, in whatever encodings.
    pub(super) fn has_values_of(&self, other: &Self) -> bool {
        let is_same = |first| self.with_part(first, |ours| other.with_part(first, |theirs| ours == theirs));
        (0..self.count()).step_by(PART).all(is_same)
    }

    /// The same values in its own encoding, in floats, or quantised to one of [`Encoding::WRITTEN`].
    pub(crate) fn in_encoding(&self, encoding: Encoding, name: &str) -> Result<Self> {
        if encoding == self.encoding() {
            return Ok(self.clone());
        }
        if encoding == Encoding::F32 {
            return Ok(Self { shape: self.shape.clone(), values: Storage::Bytes(self.bytes()) });
        }
        let mut bytes = room::with_room(encoding.bytes(self.count()))?;
        bytes.resize(encoding.bytes(self.count()), 0);
        let parts = bytes.par_chunks_mut(encoding.bytes(PART)).enumerate();
        parts.for_each(|(part, out)| self.with_part(part * PART, |values| encoding.encode(values, out)));
        mapped::let_go(self.stored());
        let quantised = Self::of_stored(&self.shape, encoding, bytes.into()).map_err(Error::Data)?;
        match quantised.find(|value| !value.is_finite()) {
            Some(_) => Err(Error::Data(format!(
                "the weight \"{name}\" has values that are too large for {encoding}"
            ))),
            None => Ok(quantised),
        }
    }
}
