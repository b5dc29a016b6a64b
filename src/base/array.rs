//! Arrays on the host.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use prost::bytes::Bytes;

use super::encoded::Encoded;
use super::shape::element_count;
use crate::base::{Error, Result, room};

/// A row-major array of `f32` in host memory. In a batch, the first axis counts the rows. Weights may be stored in
/// another [`Encoding`](crate::Encoding).
///
/// Clones share their values, so they are cheap.
#[derive(Clone, Debug)]
pub struct Array {
    pub(super) shape: Vec<usize>,
    pub(super) values: Storage,
}

#[derive(Clone)]
pub(super) enum Storage {
    List(Arc<Vec<f32>>),
    /// A view of bytes that something else has too, such as a tensor of a model's file. They are aligned for `f32`.
    Bytes(Bytes),
    Encoded(Arc<Encoded>),
}

impl Deref for Storage {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        match self {
            Self::List(values) => values,
            Self::Bytes(bytes) => bytemuck::cast_slice(bytes),
            Self::Encoded(encoded) => encoded.values(),
        }
    }
}

impl AsRef<[u8]> for Storage {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

impl PartialEq for Array {
    fn eq(&self, other: &Self) -> bool {
        self.shape == other.shape && self.has_values_of(other)
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl Array {
    /// An array of this shape. Fails unless there is exactly one value for each element.
    pub fn new(shape: impl Into<Vec<usize>>, values: impl Into<Vec<f32>>) -> Result<Self> {
        let shape = shape.into();
        let values = values.into();
        if element_count(&shape) != Some(values.len()) {
            return Err(Error::Data(format!("{} values do not fill the shape {shape:?}", values.len())));
        }
        Ok(Self { shape, values: Storage::List(Arc::new(values)) })
    }

    /// An array whose element number `i`, in row-major order, is `value(i)`.
    pub fn from_fn(shape: impl Into<Vec<usize>>, value: impl FnMut(usize) -> f32) -> Self {
        let shape = shape.into();
        let values = Storage::List(Arc::new((0..shape.iter().product()).map(value).collect()));
        Self { shape, values }
    }

    /// The same, for a size that the host may not have room for.
    pub(crate) fn try_from_fn(shape: Vec<usize>, value: impl FnMut(usize) -> f32) -> Result<Self> {
        let len = shape.iter().product();
        let mut values = room::with_room(len)?;
        values.extend((0..len).map(value));
        Self::new(shape, values)
    }

    /// An array that reads the `f32` values in something else's bytes, with no copy. Fails unless those are aligned and
    /// fill the shape.
    pub fn of_bytes(shape: &[usize], owner: impl AsRef<[u8]> + Send + 'static) -> Result<Self> {
        Self::viewing(shape, &Bytes::from_owner(owner)).ok_or_else(|| {
            Error::Data(format!("the bytes are not aligned, or do not fill the shape {shape:?}"))
        })
    }

    /// A view of an array's little-endian bytes; `None` unless they are aligned and fill the shape.
    pub(crate) fn viewing(shape: &[usize], bytes: &Bytes) -> Option<Self> {
        let len = bytemuck::try_cast_slice::<u8, f32>(bytes).ok()?.len();
        (element_count(shape) == Some(len))
            .then(|| Self { shape: shape.to_vec(), values: Storage::Bytes(bytes.clone()) })
    }

    /// Whether the two are clones of one array.
    pub(crate) fn is(&self, other: &Self) -> bool {
        self.shape == other.shape
            && self.encoding() == other.encoding()
            && std::ptr::eq(self.stored(), other.stored())
    }

    /// The bytes of its values in `f32`, with no copy.
    pub(crate) fn bytes(&self) -> Bytes {
        Bytes::from_owner(self.values.clone())
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements, in row-major order. Those in another encoding are decoded once, and then kept.
    #[inline]
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// The same, with no copy unless a clone shares them.
    pub fn into_values(self) -> Vec<f32> {
        match self.values {
            Storage::List(values) => Arc::unwrap_or_clone(values),
            view => view.to_vec(),
        }
    }

    /// The length of the first axis; 1 for a scalar.
    pub fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// The Euclidean norm of all the elements, summed in `f64`.
    pub fn norm(&self) -> f64 {
        // The square of an `f32` is exact in `f64`, and needs no rescaling.
        self.values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
    }

    /// The same values in another shape with as many elements.
    pub fn reshape(&self, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let shape = shape.into();
        if element_count(&shape) != Some(self.count()) {
            return Err(Error::Data(format!("cannot reshape {:?} to {shape:?}", self.shape)));
        }
        // Blocks must not span the lines of the last axis.
        let keeps_blocks = shape.last().unwrap_or(&1).is_multiple_of(self.encoding().block_len());
        Ok(Self {
            shape,
            values: if keeps_blocks { self.values.clone() } else { Storage::Bytes(self.bytes()) },
        })
    }

    /// The rows with these numbers, in this order.
    pub fn select_rows(&self, rows: &[usize]) -> Result<Self> {
        if let Some(row) = rows.iter().find(|&&row| row >= self.rows()) {
            return Err(Error::Data(format!("there is no row {row} among {} rows", self.rows())));
        }
        let inner = self.shape.get(1..).unwrap_or_default();
        let len: usize = inner.iter().product();
        let mut values = room::with_room(len.saturating_mul(rows.len()))?;
        rows.iter().for_each(|&row| values.extend_from_slice(&self.values[row * len..][..len]));
        Self::new([&[rows.len()], inner].concat(), values)
    }
}
