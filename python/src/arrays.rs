//! NumPy's arrays and the library's. One that comes in is copied once, and one that goes out not at all.

use nilgrad::{Array, Arrays, Encoding, Error};
use numpy::{PyArray1, PyArrayMethods, PyReadonlyArrayDyn, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::work::raised;

type Named<'py> = Vec<(String, PyReadonlyArrayDyn<'py, f32>)>;

/// The values in row-major order, if they lie so.
fn in_order<'a, T: numpy::Element>(array: &'a PyReadonlyArrayDyn<T>) -> Option<&'a [T]> {
    array.as_slice().ok().filter(|_| array.is_c_contiguous())
}

fn taken(array: &PyReadonlyArrayDyn<f32>) -> PyResult<Array> {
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

/// A weight of a module: in `f32`, or the bits of one in bf16 or f16.
#[derive(FromPyObject)]
pub enum Weight<'py> {
    Single(PyReadonlyArrayDyn<'py, f32>),
    Brain(PyReadonlyArrayDyn<'py, u16>),
    Half(PyReadonlyArrayDyn<'py, i16>),
}

impl Weight<'_> {
    pub fn array(&self) -> &Bound<'_, PyUntypedArray> {
        match self {
            Self::Single(array) => array.as_untyped(),
            Self::Brain(array) => array.as_untyped(),
            Self::Half(array) => array.as_untyped(),
        }
    }

    /// Its encoding and its bytes, if those lie in row-major order.
    pub fn stored(&self) -> Option<(Encoding, &[u8])> {
        Some(match self {
            Self::Single(array) => (Encoding::F32, bytemuck::cast_slice(in_order(array)?)),
            Self::Brain(array) => (Encoding::Bf16, bytemuck::cast_slice(in_order(array)?)),
            Self::Half(array) => (Encoding::F16, bytemuck::cast_slice(in_order(array)?)),
        })
    }

    /// A borrowed array is read where it lies, so the library sees all changes of it.
    pub fn to_array(&self, is_borrowed: bool) -> PyResult<Array> {
        let shape = self.array().shape();
        let made = match (self, self.stored()) {
            (_, Some((encoding, bytes))) if is_borrowed => {
                let _owner = self.array().as_any().clone().unbind();
                let address = bytes.as_ptr().expose_provenance();
                Array::encoded(shape, encoding, NumpyMemory { _owner, address, len: bytes.len() })
            }
            (Self::Single(array), _) => return taken(array),
            (_, Some((encoding, bytes))) => Array::encoded(shape, encoding, bytes.to_vec()),
            (_, None) => Err(Error::Data("a weight of 16 bits must lie in row-major order".to_owned())),
        };
        made.map_err(raised)
    }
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
