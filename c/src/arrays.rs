//! Arrays between C and the library.

use std::ffi::{CStr, c_char};

use nilgrad::{Array, Arrays, Error};

use crate::arguments::{Text, items, required};
use crate::results::{Backed, free_view};
use crate::status::{Failure, NilgradStatus, Result, c_string, call};

/// Floats in row-major order. Class numbers and other integers are floats too. nilgrad copies the arrays that it is
/// given, so they can be reused when the call returns.
#[repr(C)]
pub struct NilgradArray {
    /// The input, output or parameter that it is for. It may be NULL if the model has only one such input or output.
    pub name: *const c_char,
    pub values: *const f32,
    /// The number of values, which must be the product of the shape.
    pub count: usize,
    /// The length of each axis. In a batch, the first counts the rows.
    pub shape: *const usize,
    /// The number of axes.
    pub rank: usize,
}

/// Arrays that nilgrad has returned, each with its name.
#[repr(C)]
pub struct NilgradArrays {
    pub items: *const NilgradArray,
    pub count: usize,
}

// Rust never makes a reference to either struct but from C's pointer, so the header's contract holds for their fields.
impl NilgradArray {
    fn name(&self) -> Result<&str> {
        // SAFETY: by that contract, a name that is not null is a string.
        let name = if self.name.is_null() { c"" } else { unsafe { CStr::from_ptr(self.name) } };
        name.to_str().map_err(|_| Failure::argument("an array's name is not UTF-8"))
    }

    /// `place` is the array as the caller would write it, such as `inputs[1]`.
    fn copied(&self, place: &str) -> Result<Array> {
        // SAFETY: by that contract, the shape has `rank` lengths.
        let shape = unsafe { items(self.shape, self.rank, &format!("{place}.shape")) }?;
        let count = self.count;
        if shape.iter().try_fold(1_usize, |product, &len| product.checked_mul(len)) != Some(count) {
            return Err(Failure::argument(format!(
                "`{place}` has {count} values, which is not the product of its shape {shape:?}"
            )));
        }
        // SAFETY: by that contract, there are `count` values.
        let values = unsafe { items(self.values, count, &format!("{place}.values")) }?;
        let mut copy = Vec::new();
        copy.try_reserve_exact(count).map_err(|_| Error::HostMemory(size_of_val(values)))?;
        copy.extend_from_slice(values);
        Ok(Array::new(shape, copy)?)
    }
}

/// The name and a copy of the values of the argument `parameter`.
pub(crate) fn given_parameter(parameter: Option<&NilgradArray>) -> Result<(&str, Array)> {
    let parameter = required(parameter, "parameter")?;
    required((!parameter.name.is_null()).then_some(()), "parameter.name")?;
    Ok((parameter.name()?, parameter.copied("parameter")?))
}

/// Copies the arrays of the argument `name`.
///
/// # Safety
///
/// `first` and `count` must be arguments from C.
pub(crate) unsafe fn given_arrays(first: *const NilgradArray, count: usize, name: &str) -> Result<Arrays> {
    let mut arrays = Arrays::new();
    // SAFETY: by the header's contract, there are `count` arrays.
    for (number, array) in unsafe { items(first, count, name) }?.iter().enumerate() {
        let key = array.name()?;
        if arrays.get(key).is_some() {
            return Err(Failure::argument(match key {
                "" => format!("two of the `{name}` have no name"),
                _ => format!("two of the `{name}` have the name \"{key}\""),
            }));
        }
        arrays = arrays.with(key, array.copied(&format!("{name}[{number}]"))?);
    }
    Ok(arrays)
}

/// Copies a batch's inputs and targets.
///
/// # Safety
///
/// All four must be arguments from C.
pub(crate) unsafe fn given_batch(
    inputs: *const NilgradArray,
    input_count: usize,
    targets: *const NilgradArray,
    target_count: usize,
) -> Result<(Arrays, Arrays)> {
    // SAFETY: the caller vouches for both pairs.
    unsafe {
        Ok((given_arrays(inputs, input_count, "inputs")?, given_arrays(targets, target_count, "targets")?))
    }
}

pub(crate) fn returned_arrays<Name: AsRef<str>>(
    arrays: impl IntoIterator<Item = (Name, Array)>,
) -> Backed<NilgradArrays> {
    let owned = Vec::from_iter(arrays.into_iter().map(|(name, array)| (c_string(name.as_ref()), array)));
    let views = Vec::from_iter(owned.iter().map(|(name, array)| NilgradArray {
        name: name.as_ptr(),
        values: array.values().as_ptr(),
        count: array.values().len(),
        shape: array.shape().as_ptr(),
        rank: array.shape().len(),
    }));
    Backed::new(NilgradArrays { items: views.as_ptr(), count: views.len() }, (owned, views))
}

/// Finds the array of this name. It is part of `arrays`, and is not freed by itself.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_arrays_find(
    arrays: Option<&NilgradArrays>,
    name: Text,
    result: Option<&mut *const NilgradArray>,
) -> NilgradStatus {
    call(|| {
        let result = required(result, "result")?;
        *result = std::ptr::null();
        let arrays = required(arrays, "arrays")?;
        let name = name.required("name")?;
        // SAFETY: by the header's contract, there are `count` arrays.
        let all = unsafe { items(arrays.items, arrays.count, "arrays.items") }?;
        let found = all.iter().find(|array| array.name().is_ok_and(|known| known == name));
        *result = found.ok_or_else(|| Failure::argument(format!("no array has the name \"{name}\"")))?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nilgrad_arrays_free(arrays: *mut NilgradArrays) {
    // SAFETY: by the header's contract, the app frees only what nilgrad has returned, and only once.
    unsafe { free_view(arrays) }
}
