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

/// The memory of a NumPy array, which it keeps alive.
struct NumpyMemory {
    _owner: Py<PyAny>,
    address: usize,
    len: usize,
}

impl AsRef<[u8]> for NumpyMemory {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the owner keeps these bytes in place. The library reads them only during a call on their
        // module, and Python may change them between such calls alone, as it may for PyTorch's own kernels.
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.address), self.len) }
    }
}

/// An array that the library reads where it lies, and so sees all changes of.
pub fn borrowed(array: &PyReadonlyArrayDyn<f32>) -> PyResult<Array> {
    let Some(values) = in_order(array) else { return taken(array) };
    let memory = NumpyMemory {
        _owner: array.as_any().clone().unbind(),
        address: values.as_ptr().expose_provenance(),
        len: size_of_val(values),
    };
    Array::of_bytes(array.shape(), memory).map_err(raised)
}

/// An argument: a list of names with their arrays.
pub struct Given(pub Arrays);

impl FromPyObject<'_, '_> for Given {
    type Error = PyErr;

    fn extract(list: Borrowed<PyAny>) -> PyResult<Self> {
        let arrays = list.extract::<Named>()?.into_iter().map(|(name, array)| Ok((name, taken(&array)?)));
        arrays.collect::<PyResult<_>>().map(Self)
    }
}

/// A result: a dict of arrays.
pub struct Found(Vec<(String, Array)>);

pub fn found(arrays: impl IntoIterator<Item = (String, Array)>) -> Found {
    Found(arrays.into_iter().collect())
}

impl<'py> IntoPyObject<'py> for Found {
    type Target = PyDict;
    type Output = Bound<'py, PyDict>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let dict = PyDict::new(py);
        for (name, array) in self.0 {
            let shape = array.shape().to_vec();
            dict.set_item(name, PyArray1::from_vec(py, array.into_values()).reshape(shape)?)?;
        }
        Ok(dict)
    }
}
