//! Matrices whose rows and columns lie where tables say. That covers strides, transposes and a convolution's
//! windows alike.

use std::marker::PhantomData;
use std::ops::Range;

use wide::f32x4;

use super::places::Source;

/// The offsets of some rows, or of some columns.
#[derive(Default)]
pub(super) struct Table {
    offsets: Vec<isize>,
    /// None lies outside these.
    bounds: (isize, isize),
}

impl Table {
    /// The offsets of some steps along axes with these lengths and strides, in row-major order.
    pub fn fill(&mut self, axes: &[(usize, isize)], steps: Range<usize>) -> &Self {
        let (run, stride) = axes.last().copied().unwrap_or((1, 0));
        self.offsets.clear();
        self.bounds = (isize::MAX, isize::MIN);
        while self.offsets.len() < steps.len() {
            let step = steps.start + self.offsets.len();
            let (first, count) = (offset_of(axes, step), (steps.end - step).min(run - step % run) as isize);
            let last = first + (count - 1) * stride;
            self.bounds = (self.bounds.0.min(first).min(last), self.bounds.1.max(first).max(last));
            self.offsets.extend((0..count).map(|step| first + step * stride));
        }
        self
    }

    /// 0, `stride`, 2 · `stride`, …
    pub fn evenly(&mut self, len: usize, stride: usize) -> &Self {
        self.fill(&[(len, stride as isize)], 0..len)
    }

    pub fn is_contiguous(&self) -> bool {
        run_at(&self.offsets, 0) == self.offsets.len()
    }
}

pub(super) fn offset_of(axes: &[(usize, isize)], step: usize) -> isize {
    let along = |(offset, step): (isize, usize), &(len, stride): &(usize, isize)| {
        (offset + (step % len) as isize * stride, step / len)
    };
    axes.iter().rev().fold((0, step), along).0
}

/// How many offsets from this one on follow each other.
#[inline(always)]
fn run_at(offsets: &[isize], at: usize) -> usize {
    1 + offsets[at..].windows(2).take_while(|pair| pair[1] == pair[0] + 1).count()
}

/// Every `start` + row + column, with the `width` − 1 elements after it, lies in a slice that is borrowed for `'a`.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    start: *const f32,
    rows: &'a [isize],
    columns: &'a [isize],
    width: usize,
}

impl<'a> Matrix<'a> {
    pub fn new(source: Source<'a>, offset: isize, tables: [&'a Table; 2], width: usize) -> Self {
        Self::within(source.values, offset - source.first as isize, tables, width)
    }

    fn within(slice: *const [f32], offset: isize, [rows, columns]: [&'a Table; 2], width: usize) -> Self {
        assert!(!rows.offsets.is_empty() && !columns.offsets.is_empty() && width > 0);
        let (low, high) = (rows.bounds.0 + columns.bounds.0, rows.bounds.1 + columns.bounds.1);
        assert!(
            offset + low >= 0 && (offset + high) as usize + width <= slice.len(),
            "a matrix leaves its tensor"
        );
        Self {
            start: slice.cast::<f32>().wrapping_offset(offset),
            rows: &rows.offsets,
            columns: &columns.offsets,
            width,
        }
    }

    /// The start, the rows, the columns and the width.
    pub fn parts(self) -> (*const f32, &'a [isize], &'a [isize], usize) {
        (self.start, self.rows, self.columns, self.width)
    }

    fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, ..self }
    }
}

/// A [`Matrix`] whose elements nothing else reads or writes.
pub(super) struct MatrixMut<'a>(Matrix<'a>);

impl<'a> MatrixMut<'a> {
    pub fn parts(self) -> (*mut f32, &'a [isize], &'a [isize], usize) {
        let (start, rows, columns, width) = self.0.parts();
        (start.cast_mut(), rows, columns, width)
    }

    /// Copies a matrix of the same shape, or adds it.
    pub fn take(self, from: Matrix, add: bool) {
        let to = self.0;
        assert!(to.rows.len() == from.rows.len() && to.columns.len() == from.columns.len());
        let runs = |offsets: &[isize]| offsets.len() > 1 && offsets[1] == offsets[0] + 1;
        let (to, from) = if runs(to.columns) { (to, from) } else { (to.transposed(), from.transposed()) };
        pulp::Arch::new().dispatch(Transfer { to, from, add, straight: runs(from.columns) });
    }
}

/// A tensor's elements from number `first` on, of which a product writes some.
pub(super) struct Target<'a> {
    values: *mut [f32],
    first: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: through a shared reference, only the unsafe `Target::share` reaches the elements.
unsafe impl Sync for Target<'_> {}

impl<'a> Target<'a> {
    pub fn new(values: &'a mut [f32], first: usize) -> Self {
        Self { values, first, borrow: PhantomData }
    }

    /// # Safety
    ///
    /// No element may lie in the matrices of two targets at once.
    pub unsafe fn share(&self) -> Self {
        Self { ..*self }
    }

    pub fn matrix<'b>(&'b mut self, offset: isize, tables: [&'b Table; 2], width: usize) -> MatrixMut<'b> {
        MatrixMut(Matrix::within(self.values, offset - self.first as isize, tables, width))
    }
}

/// Comes from [`MatrixMut::take`] alone, so `to` may be written and has the shape of `from`.
struct Transfer<'a> {
    to: Matrix<'a>,
    from: Matrix<'a>,
    add: bool,
    /// Whether both run along their columns.
    straight: bool,
}

impl Transfer<'_> {
    /// # Safety
    ///
    /// The offsets of `len` columns from this one on must follow each other in `to`.
    #[inline(always)]
    unsafe fn put(&self, row: usize, column: usize, values: &[f32]) {
        let start = self.to.start.wrapping_offset(self.to.rows[row] + self.to.columns[column]);
        // SAFETY: these are elements of `to`, by the caller's promise.
        let to = unsafe { std::slice::from_raw_parts_mut(start.cast_mut(), values.len()) };
        match self.add {
            true => to.iter_mut().zip(values).for_each(|(to, value)| *to += value),
            false => to.copy_from_slice(values),
        }
    }

    /// # Safety
    ///
    /// `len` elements of `from` must follow each other from this one on.
    #[inline(always)]
    unsafe fn get(&self, row: usize, column: usize, len: usize) -> &[f32] {
        let start = self.from.start.wrapping_offset(self.from.rows[row] + self.from.columns[column]);
        // SAFETY: by the caller's promise.
        unsafe { std::slice::from_raw_parts(start, len) }
    }

    #[inline(always)]
    fn by_runs(&self) {
        let mut column = 0;
        while column < self.to.columns.len() {
            let len = run_at(self.to.columns, column).min(run_at(self.from.columns, column));
            for row in 0..self.to.rows.len() {
                // SAFETY: the run lies in both.
                unsafe { self.put(row, column, self.get(row, column, len)) };
            }
            column += len;
        }
    }

    /// In squares of a cache line's side, and within those by 4 × 4 blocks wherever the tables allow it.
    #[inline(always)]
    fn by_blocks(&self) {
        let (rows, columns) = (quads(self.from.rows), quads(self.to.columns));
        for columns in columns.chunks(4) {
            for rows in rows.chunks(4) {
                for &(column, across) in columns {
                    for &(row, down) in rows {
                        if across == 4 && down == 4 {
                            // SAFETY: four rows follow each other in `from`, and four columns in `to`.
                            unsafe {
                                let line = |step| {
                                    f32x4::from_array(
                                        self.get(row, column + step, 4).try_into().unwrap_or_default(),
                                    )
                                };
                                let block = f32x4::transpose([line(0), line(1), line(2), line(3)]);
                                (0..4).for_each(|step| self.put(row + step, column, block[step].as_array()));
                            }
                            continue;
                        }
                        for row in row..row + down {
                            // SAFETY: these are single elements.
                            (column..column + across)
                                .for_each(|at| unsafe { self.put(row, at, self.get(row, at, 1)) });
                        }
                    }
                }
            }
        }
    }
}

/// Cuts a table into runs of four and single offsets, as starts and lengths.
fn quads(offsets: &[isize]) -> Vec<(usize, usize)> {
    let (mut quads, mut at) = (Vec::with_capacity(offsets.len()), 0);
    while at < offsets.len() {
        let len = if run_at(&offsets[..offsets.len().min(at + 4)], at) == 4 { 4 } else { 1 };
        quads.push((at, len));
        at += len;
    }
    quads
}

impl pulp::WithSimd for Transfer<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, _: S) {
        match (self.straight, self.add) {
            (true, _) => self.by_runs(),
            (false, true) => Self { add: true, ..self }.by_blocks(),
            (false, false) => Self { add: false, ..self }.by_blocks(),
        }
    }
}
