//! Matrices whose rows and columns lie where tables say. That covers strides, transposes and a convolution's
//! windows alike.

use std::marker::PhantomData;
use std::ops::Range;

use wide::f32x4;

use super::places::{Elements, LINE, copy, prefetch};

/// The offsets of some rows, or of some columns.
#[derive(Default)]
pub(super) struct Offsets {
    offsets: Vec<isize>,
    /// None lies outside these.
    bounds: (isize, isize),
    /// The first and the stride, if they go evenly.
    even: Option<(isize, isize)>,
}

impl Offsets {
    /// The offsets of some steps along axes with these lengths and strides, in row-major order.
    pub fn fill(&mut self, axes: &[(usize, isize)], steps: Range<usize>) -> &Self {
        let (run, stride) = axes.last().copied().unwrap_or((1, 0));
        let even = (axes.len() < 2).then_some((steps.start as isize * stride, stride));
        if even.is_some() && (self.even, self.offsets.len()) == (even, steps.len()) {
            return self;
        }
        self.even = even;
        self.offsets.clear();
        self.bounds = (isize::MAX, isize::MIN);
        while self.offsets.len() < steps.len() {
            let step = steps.start + self.offsets.len();
            let first = offset_of(axes, step);
            let count = (steps.end - step).min(run - step % run) as isize;
            let last = first + (count - 1) * stride;
            self.bounds = (self.bounds.0.min(first).min(last), self.bounds.1.max(first).max(last));
            let mut next = first - stride;
            self.offsets.resize_with(self.offsets.len() + count as usize, || {
                next += stride;
                next
            });
        }
        self
    }

    pub fn all(&self) -> &[isize] {
        &self.offsets
    }

    /// Whether they start with neighbours.
    pub fn is_running(&self) -> bool {
        follow::<2>(&self.offsets)
    }

    /// 0, `stride`, 2 · `stride`, …
    pub fn evenly(&mut self, len: usize, stride: usize) -> &Self {
        self.fill(&[(len, stride as isize)], 0..len)
    }
}

pub(super) fn offset_of(axes: &[(usize, isize)], step: usize) -> isize {
    let along = |(offset, step): (isize, usize), &(len, stride): &(usize, isize)| match step < len {
        true => (offset + step as isize * stride, 0),
        false => (offset + (step % len) as isize * stride, step / len),
    };
    axes.iter().rev().fold((0, step), along).0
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
    pub fn new(source: Elements<'a>, offset: isize, tables: [&'a Offsets; 2], width: usize) -> Self {
        Self::within(source.values, offset - source.first as isize, tables, width)
    }

    fn within(slice: *const [f32], offset: isize, [rows, columns]: [&'a Offsets; 2], width: usize) -> Self {
        assert!(!rows.offsets.is_empty() && !columns.offsets.is_empty() && width > 0);
        let low = rows.bounds.0 + columns.bounds.0;
        let high = rows.bounds.1 + columns.bounds.1;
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
    pub fn parts(&mut self) -> (*mut f32, &'a [isize], &'a [isize], usize) {
        let (start, rows, columns, width) = self.0.parts();
        (start.cast_mut(), rows, columns, width)
    }

    /// Copies a matrix of the same shape, or adds it.
    pub fn take(self, from: Matrix, add: bool) {
        let to = self.0;
        assert!(to.rows.len() == from.rows.len() && to.columns.len() == from.columns.len());
        let runs = follow::<2>;
        let (to, from) = if runs(to.columns) { (to, from) } else { (to.transposed(), from.transposed()) };
        pulp::Arch::new().dispatch(Transfer { to, from, add, straight: runs(from.columns) });
    }
}

/// A tensor's elements from number `first` on, of which a product writes some.
pub(super) struct Destination<'a> {
    values: *mut [f32],
    first: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: through a shared reference, only the unsafe `Destination::share` reaches the elements.
unsafe impl Sync for Destination<'_> {}

impl<'a> Destination<'a> {
    pub fn new(values: &'a mut [f32], first: usize) -> Self {
        Self { values, first, borrow: PhantomData }
    }

    /// # Safety
    ///
    /// No element may lie in the matrices of two targets at once.
    pub unsafe fn share(&self) -> Self {
        Self { ..*self }
    }

    pub fn matrix<'b>(&'b mut self, offset: isize, tables: [&'b Offsets; 2], width: usize) -> MatrixMut<'b> {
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
    /// As many elements of `to` as there are `values` must follow each other from this offset on.
    #[inline(always)]
    unsafe fn put(&self, offset: isize, values: &[f32]) {
        // SAFETY: by the caller's promise.
        let to = unsafe {
            std::slice::from_raw_parts_mut(self.to.start.wrapping_offset(offset).cast_mut(), values.len())
        };
        match self.add {
            true => to.iter_mut().zip(values).for_each(|(to, value)| *to += value),
            false => copy(values, to),
        }
    }

    /// # Safety
    ///
    /// `len` elements of `from` must follow each other from this offset on.
    #[inline(always)]
    unsafe fn get(&self, offset: isize, len: usize) -> &[f32] {
        // SAFETY: by the caller's promise.
        unsafe { std::slice::from_raw_parts(self.from.start.wrapping_offset(offset), len) }
    }

    /// Some runs of a row at a time, so that memory is read in long stretches.
    #[inline(always)]
    fn by_runs(&self) {
        let Self { to, from, .. } = self;
        let mut column = 0;
        while column < to.columns.len() {
            let mut runs = [(0, 0, 0); 16];
            let mut count = 0;
            while count < runs.len() && column < to.columns.len() {
                let pairs = to.columns[column..].iter().zip(&from.columns[column..]);
                let (to_first, from_first) = (to.columns[column], from.columns[column]);
                let len = pairs
                    .zip(0..)
                    .take_while(|&(pair, step)| pair == (&(to_first + step), &(from_first + step)))
                    .count();
                runs[count] = (to_first, from_first, len);
                count += 1;
                column += len;
            }
            // These lengths are those of strips and panels, and get loops of their own.
            let runs = &runs[..count];
            // SAFETY: each run was found to follow the columns of both.
            unsafe {
                match runs.iter().all(|run| run.2 == runs[0].2).then_some(runs[0].2) {
                    Some(6) => self.move_runs(runs, Some(6)),
                    Some(8) => self.move_runs(runs, Some(8)),
                    Some(LINE) => self.move_runs(runs, Some(LINE)),
                    _ => self.move_runs(runs, None),
                }
            }
        }
    }

    /// Each run has its first column in `to` and in `from`, and its length. Any `common_len` is that of all.
    ///
    /// # Safety
    ///
    /// Each run must lie among the columns of both.
    #[inline(always)]
    unsafe fn move_runs(&self, runs: &[(isize, isize, usize)], common_len: Option<usize>) {
        let Self { to, from, .. } = self;
        let ahead = (32 * LINE / runs.iter().map(|run| run.2).sum::<usize>()).clamp(2, 16);
        for (row, (to_row, from_row)) in to.rows.iter().zip(from.rows).enumerate() {
            let later_row = from.rows.get(row + ahead).unwrap_or(from_row);
            for &(to_column, from_column, len) in runs {
                let len = common_len.unwrap_or(len);
                prefetch(from.start.wrapping_offset(later_row + from_column), len.max(LINE));
                // SAFETY: by the caller's promise.
                unsafe { self.put(to_row + to_column, self.get(from_row + from_column, len)) };
            }
        }
    }

    /// In squares of a cache line's side, wherever the tables allow it.
    #[inline(always)]
    fn by_blocks(&self) {
        let Self { to, from, .. } = self;
        for columns in to.columns.chunks(LINE).zip(from.columns.chunks(LINE)) {
            let mut row = 0;
            while row < from.rows.len() {
                // SAFETY: so many rows follow each other in `from`.
                row += unsafe {
                    match &from.rows[row..] {
                        rows if follow::<LINE>(rows) => self.transpose::<LINE>(row, columns),
                        rows if follow::<4>(rows) => self.transpose::<4>(row, columns),
                        _ => self.transpose::<1>(row, columns),
                    }
                };
            }
        }
    }

    /// Moves some columns of `ROWS` rows, by 4 × 4 blocks where it can. Returns `ROWS`.
    ///
    /// # Safety
    ///
    /// Those rows must follow each other in `from`, and the columns be matching ones of `to` and `from`.
    #[inline(always)]
    unsafe fn transpose<const ROWS: usize>(
        &self,
        row: usize,
        (mut to, mut from): (&[isize], &[isize]),
    ) -> usize {
        let (from_row, to_rows) = (self.from.rows[row], &self.to.rows[row..][..ROWS]);
        while !to.is_empty() {
            let is_block = ROWS >= 4 && follow::<4>(to);
            if let (true, &[a, b, c, d, ..]) = (is_block, from) {
                for column in [a, b, c, d] {
                    prefetch(self.from.start.wrapping_offset(from_row + column).wrapping_add(2 * ROWS), ROWS);
                }
                for (first, to_rows) in (from_row..).step_by(4).zip(to_rows.as_chunks::<4>().0) {
                    // SAFETY: four rows follow each other in `from`, and four columns in `to`.
                    unsafe {
                        let line = |column: isize| {
                            bytemuck::pod_read_unaligned(bytemuck::cast_slice(self.get(first + column, 4)))
                        };
                        for (row, line) in
                            to_rows.iter().zip(f32x4::transpose([line(a), line(b), line(c), line(d)]))
                        {
                            self.put(row + to[0], line.as_array());
                        }
                    }
                }
            } else {
                for (from_row, to_row) in (from_row..).zip(to_rows) {
                    // SAFETY: these are single elements.
                    unsafe { self.put(to_row + to[0], self.get(from_row + from[0], 1)) };
                }
            }
            let done = if is_block { 4 } else { 1 };
            (to, from) = (&to[done..], &from[done..]);
        }
        ROWS
    }
}

/// Whether the first so many offsets follow each other.
#[inline(always)]
fn follow<const COUNT: usize>(offsets: &[isize]) -> bool {
    offsets.first_chunk::<COUNT>().is_some_and(|first| {
        (0..COUNT).fold(0, |differences, step| differences | (first[step] - first[0] - step as isize)) == 0
    })
}

impl pulp::WithSimd for Transfer<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, _: S) {
        match (self.straight, self.add) {
            (true, true) => Self { add: true, ..self }.by_runs(),
            (true, false) => Self { add: false, ..self }.by_runs(),
            (false, true) => Self { add: true, ..self }.by_blocks(),
            (false, false) => Self { add: false, ..self }.by_blocks(),
        }
    }
}
