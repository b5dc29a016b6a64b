//! Products of plain matrices, by the `gemm` crate.

use crate::program::Linear;
use crate::program::real::Real;

/// Below this many multiplications, waking other threads costs more than it saves.
pub(super) const PARALLEL_WORK: usize = 1 << 21;

/// A matrix within a slice.
#[derive(Clone, Copy)]
pub(crate) struct MatrixStrides {
    pub offset: isize,
    pub strides: [isize; 2],
}

impl MatrixStrides {
    pub fn dense(columns: usize) -> Self {
        Self { offset: 0, strides: [columns as isize, 1] }
    }

    fn fits(self, dims: [usize; 2], len: usize) -> bool {
        let (low, high) = Linear { offset: self.offset, strides: self.strides.to_vec() }.bounds(&dims);
        low >= 0 && high < len as isize
    }
}

/// C = A·B, or C += A·B, for sizes [m, n, k].
pub(crate) fn multiply<T: Real>(
    [m, n, k]: [usize; 3],
    c: (&mut [T], MatrixStrides),
    a: (&[T], MatrixStrides),
    b: (&[T], MatrixStrides),
    add: bool,
    threads: bool,
) {
    assert!(c.1.fits([m, n], c.0.len()) && a.1.fits([m, k], a.0.len()) && b.1.fits([k, n], b.0.len()));
    let parallelism = if threads && m * n * k >= PARALLEL_WORK {
        gemm::Parallelism::Rayon(0)
    } else {
        gemm::Parallelism::None
    };
    // SAFETY: the assertion shows that each matrix lies inside its slice. C's slice is borrowed
    // mutably, so it overlaps neither of the others, and its strides are those of a row-major
    // tensor, so its elements are distinct. `T` is `f32` or `f64`, which `gemm` supports.
    unsafe {
        gemm::gemm(
            m,
            n,
            k,
            c.0.as_mut_ptr().offset(c.1.offset),
            c.1.strides[1],
            c.1.strides[0],
            add,
            a.0.as_ptr().offset(a.1.offset),
            a.1.strides[1],
            a.1.strides[0],
            b.0.as_ptr().offset(b.1.offset),
            b.1.strides[1],
            b.1.strides[0],
            T::ONE,
            T::ONE,
            false,
            false,
            false,
            parallelism,
        );
    }
}
