//! Arrays on the host.

use std::sync::Arc;

use super::shape::{element_count, place_of};
use crate::base::{Error, Result, room};

/// A row-major array of `f32` in host memory. In a batch, the first axis counts the rows.
///
/// Clones share their values, so they are cheap.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    shape: Vec<usize>,
    values: Arc<Vec<f32>>,
}

impl Array {
    /// An array of this shape. Fails unless there is exactly one value for each element.
    pub fn new(shape: impl Into<Vec<usize>>, values: impl Into<Vec<f32>>) -> Result<Self> {
        let (shape, values) = (shape.into(), values.into());
        if element_count(&shape) != Some(values.len()) {
            return Err(Error::Data(format!("{} values do not fill the shape {shape:?}", values.len())));
        }
        Ok(Self { shape, values: Arc::new(values) })
    }

    /// An array whose element number `i`, in row-major order, is `value(i)`.
    pub fn from_fn(shape: impl Into<Vec<usize>>, value: impl FnMut(usize) -> f32) -> Self {
        let shape = shape.into();
        let values = Arc::new((0..shape.iter().product()).map(value).collect());
        Self { shape, values }
    }

    /// The same, for a size that the host may not have room for.
    pub(crate) fn try_from_fn(shape: Vec<usize>, value: impl FnMut(usize) -> f32) -> Result<Self> {
        let len = shape.iter().product();
        let mut values = room::with_room(len)?;
        values.extend((0..len).map(value));
        Self::new(shape, values)
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements, in row-major order.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// The same, with no copy unless a clone shares them.
    pub fn into_values(self) -> Vec<f32> {
        Arc::unwrap_or_clone(self.values)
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
        if element_count(&shape) != Some(self.values.len()) {
            return Err(Error::Data(format!("cannot reshape {:?} to {shape:?}", self.shape)));
        }
        Ok(Self { shape, values: self.values.clone() })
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

    /// Refuses a NaN or an infinity, giving its place in the array called `what`.
    pub(crate) fn require_finite(&self, what: &str) -> Result<()> {
        // With no early exit, the usual case runs in SIMD.
        let all_finite = self.values.iter().fold(true, |all, value| all & value.is_finite());
        let found = if all_finite { None } else { self.values.iter().position(|value| !value.is_finite()) };
        let Some(found) = found else { return Ok(()) };
        let place = place_of(found, &self.shape);
        Err(Error::Data(format!("{what} holds {} at index {place:?}", self.values[found])))
    }
}
