//! Turns the raw elements of any binary format into an array of finite `f32`.

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};

use crate::base::Array;
use crate::base::limits::{MAX_ARRAY_ELEMENTS, MAX_ARRAY_RANK};
use crate::base::safetensors::ElementKind;
use crate::data::messages::DataFile;

/// `f32` holds every whole number up to this one, and only some beyond it.
pub(crate) const EXACT_INTEGERS: f64 = (1 << f32::MANTISSA_DIGITS) as f64;

/// How a file stores an array, as its header claims.
pub(crate) struct StoredArray {
    pub shape: Vec<usize>,
    pub kind: ElementKind,
    pub element_bytes: usize,
    pub big_endian: bool,
    /// Whether the first axis varies fastest, as in Fortran.
    pub column_major: bool,
    /// Whether a byte stands for a value from 0 to 1.
    pub holds_pixels: bool,
}

impl StoredArray {
    /// Plain numbers, little-endian and in row-major order.
    pub(crate) fn new(shape: Vec<usize>, kind: ElementKind, element_bytes: usize) -> Self {
        Self { shape, kind, element_bytes, big_endian: false, column_major: false, holds_pixels: false }
    }

    /// The array in `data`. The header's claims are checked before anything is allocated for it.
    pub(crate) fn decode(&self, data: &[u8], source: &DataFile) -> Result<Array> {
        self.check_size(data.len())?;
        macro_rules! widen {
            ($type:ty, $wide:expr) => {
                self.convert(data, source, |bytes| ($wide)(<$type>::from_le_bytes(bytes)))
            };
        }
        let values = match (self.kind, self.element_bytes) {
            (ElementKind::Bool, 1) => widen!(u8, |byte| f64::from(byte != 0)),
            (ElementKind::Unsigned, 1) if self.holds_pixels => widen!(u8, |byte| f64::from(byte) / 255.0),
            (ElementKind::Signed, 1) => widen!(i8, f64::from),
            (ElementKind::Signed, 2) => widen!(i16, f64::from),
            (ElementKind::Signed, 4) => widen!(i32, f64::from),
            (ElementKind::Signed, 8) => widen!(i64, |value| value as f64),
            (ElementKind::Unsigned, 1) => widen!(u8, f64::from),
            (ElementKind::Unsigned, 2) => widen!(u16, f64::from),
            (ElementKind::Unsigned, 4) => widen!(u32, f64::from),
            (ElementKind::Unsigned, 8) => widen!(u64, |value| value as f64),
            (ElementKind::BrainFloat, 2) => widen!(bf16, f64::from),
            (ElementKind::Float, 2) => widen!(f16, f64::from),
            (ElementKind::Float, 4) => widen!(f32, f64::from),
            (ElementKind::Float, 8) => widen!(f64, f64::from),
            (_, size) => bail!("numbers of {size} bytes are not supported: save them as float32"),
        }?;
        let values = if self.column_major { to_row_major(&values, &self.shape)? } else { values };
        Ok(Array::new(self.shape.clone(), values)?)
    }

    /// The bytes of all the elements, if the shape is within the limits.
    pub(crate) fn size(&self) -> Result<usize> {
        let shape = &self.shape;
        ensure!(
            shape.len() <= MAX_ARRAY_RANK,
            "the array has {} axes, over the limit of {MAX_ARRAY_RANK}",
            shape.len()
        );
        ensure!(!shape.contains(&0), "the array is empty: its shape is {shape:?}");
        (shape.iter().try_fold(1_usize, |count, &len| count.checked_mul(len)))
            .filter(|&count| count <= MAX_ARRAY_ELEMENTS)
            .and_then(|count| count.checked_mul(self.element_bytes))
            .with_context(|| {
                format!("the shape {shape:?} is over the limit of {MAX_ARRAY_ELEMENTS} elements")
            })
    }

    fn check_size(&self, available: usize) -> Result<()> {
        let shape = &self.shape;
        let needed = self.size()?;
        let fault = if available < needed { "is cut off" } else { "holds more than its header says" };
        ensure!(
            available == needed,
            "the file {fault}: the shape {shape:?} needs {needed} bytes of data, and there are {available}"
        );
        Ok(())
    }

    /// The elements in the file's order. `widen` takes one element's little-endian bytes.
    fn convert<const N: usize>(
        &self,
        data: &[u8],
        source: &DataFile,
        widen: impl Fn([u8; N]) -> f64,
    ) -> Result<Vec<f32>> {
        let (elements, _) = data.as_chunks::<N>();
        let wide = |mut bytes: [u8; N]| {
            if self.big_endian {
                bytes.reverse();
            }
            widen(bytes)
        };
        let mut values = with_room(elements.len())?;
        values.extend(elements.iter().map(|&bytes| wide(bytes) as f32));
        if let Some(at) = values.iter().position(|value| !value.is_finite()) {
            let value = wide(elements[at]);
            let cause = if value.is_finite() { "too large for float32" } else { "not finite" };
            bail!("the value {value:e} at index {:?} is {cause}", self.index(at));
        }
        if N > 2 && matches!(self.kind, ElementKind::Signed | ElementKind::Unsigned) {
            let large = elements.iter().position(|&bytes| wide(bytes).abs() > EXACT_INTEGERS);
            if let Some(index) = large.map(|at| self.index(at)) {
                let message = "are rounded to float32, the first at index";
                source.notice(format_args!("whole numbers beyond {EXACT_INTEGERS} {message} {index:?}"));
            }
        }
        Ok(values)
    }

    /// The index along each axis of the file's element number `at`.
    fn index(&self, mut at: usize) -> Vec<usize> {
        let rank = self.shape.len();
        let mut index = vec![0; rank];
        for step in 0..rank {
            let axis = if self.column_major { step } else { rank - 1 - step };
            index[axis] = at % self.shape[axis];
            at /= self.shape[axis];
        }
        index
    }
}

/// An empty vector with room for `count` values, or an error where `with_capacity` would abort.
pub(crate) fn with_room(count: usize) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    values.try_reserve_exact(count).with_context(|| format!("not enough memory for {count} values"))?;
    Ok(values)
}

/// Reorders values whose first axis varies fastest so that the last one does.
pub(crate) fn to_row_major(values: &[f32], shape: &[usize]) -> Result<Vec<f32>> {
    fn gather(values: &[f32], shape: &[usize], stride: usize, ordered: &mut Vec<f32>) {
        match *shape {
            [] => ordered.push(values[0]),
            [len] => ordered.extend(values.iter().step_by(stride).take(len)),
            [len, ref rest @ ..] => {
                (0..len).for_each(|index| gather(&values[index * stride..], rest, stride * len, ordered));
            }
        }
    }
    let mut ordered = with_room(values.len())?;
    gather(values, shape, 1, &mut ordered);
    Ok(ordered)
}
