//! NumPy's arrays and the library's. One that comes in is copied once, and one that goes out not at all.

use nilgrad::{Array, Arrays, Error};
use numpy::{PyArray1, PyArrayMethods, PyReadonlyArrayDyn, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::work::raised;

pub type Named<'py> = Vec<(String, PyReadonlyArrayDyn<'py, f32>)>;

/// The values in row-major order, if they lie so.
pub fn in_order<'a>(array: &'a PyReadonlyArrayDyn<f32>) -> Option<&'a [f32]> {
    array.as_slice().ok().filter(|_| array.is_c_contiguous())
}

pub fn taken(array: &PyReadonlyArrayDyn<f32>) -> PyResult<Array> {
    let mut values = Vec::new();
    values.try_reserve_exact(array.len()).map_err(|_| raised(Error::HostMemory(4 * array.len())))?;
    match in_order(array) {
        Some(all) => values.extend_from_slice(all),
        None => values.extend(array.as_array()),
    }
    Array::new(array.shape(), values).map_err(raised)
}

pub fn all_taken(arrays: Named) -> PyResult<Arrays> {
    arrays.into_iter().map(|(name, array)| Ok((name, taken(&array)?))).collect()
}

pub fn given(
    py: Python<'_>,
    arrays: impl IntoIterator<Item = (String, Array)>,
) -> PyResult<Bound<'_, PyDict>> {
    let dict = PyDict::new(py);
    for (name, array) in arrays {
        let shape = array.shape().to_vec();
        dict.set_item(name, PyArray1::from_vec(py, array.into_values()).reshape(shape)?)?;
    }
    Ok(dict)
}

/// The arrays as their only owners.
pub fn owned(arrays: Arrays) -> Vec<(String, Array)> {
    arrays.iter().map(|(name, array)| (name.to_owned(), array.clone())).collect()
}
