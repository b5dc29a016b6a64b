//! The innermost loop of a product: a tile of results in SIMD registers.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

use super::matrix::{Matrix, MatrixMut};
use super::places::prefetch;
use super::relay::{OPERANDS, Relay, for_each_row};

/// What the processor's SIMD unit has.
#[derive(Clone, Copy)]
pub(super) struct Unit {
    pub lanes: usize,
    registers: usize,
}

/// Some columns of B, with a row every `pitch` elements.
#[derive(Clone, Copy)]
pub(super) struct Panel<'a> {
    pub values: &'a [f32],
    pub width: usize,
    pub pitch: usize,
}

/// What becomes of a tile's sums before they are stored.
#[derive(Clone, Copy)]
pub(super) struct Ending<'a> {
    /// Whether what C holds is added.
    pub adds: bool,
    /// A relay that then starts from them, and its other operands, each with the rows of C, or with one for them all.
    pub finish: Option<(&'a Relay, &'a [Matrix<'a>])>,
}

impl Unit {
    pub fn here() -> Self {
        struct Ask;
        impl WithSimd for Ask {
            type Output = Unit;

            fn with_simd<S: Simd>(self, _: S) -> Unit {
                Unit { lanes: S::F32_LANES, registers: S::REGISTER_COUNT }
            }
        }
        Arch::new().dispatch(Ask)
    }

    /// The most vectors in a row of a tile.
    pub fn vectors(self) -> usize {
        if self.registers >= 32 { 4 } else { 2 }
    }

    /// The most terms of a block. Processors with 32 registers also have the larger second caches.
    pub fn depth(self) -> usize {
        if self.registers >= 32 { 1024 } else { 384 }
    }

    /// The rows of a tile of so many columns, unless each column has an A of its own.
    pub fn height(self, width: usize) -> usize {
        height(width / self.lanes, self.vectors())
    }

    /// C = A · B, with this ending. `c` has one column as wide as B. If A is as wide too, each
    /// column of B has an A of its own, as each channel has in a depthwise convolution.
    pub fn multiply(self, c: MatrixMut, a: Matrix, b: Panel, ending: Ending) {
        let a_width = a.parts().3;
        let vectors = b.width / self.lanes;
        let arch = Arch::new();
        macro_rules! tiles {
            ($rows:expr, $vectors:literal, $lanewise:literal) => {
                arch.dispatch(Tiles::<$rows, $vectors, $lanewise> { c, a, b, ending })
            };
        }
        match (a_width > 1, vectors) {
            (false, 4) => tiles!({ height(4, 4) }, 4, false),
            (false, 3) => tiles!({ height(3, 4) }, 3, false),
            (false, 2) if self.vectors() == 4 => tiles!({ height(2, 4) }, 2, false),
            (false, 2) => tiles!({ height(2, 2) }, 2, false),
            (false, _) => tiles!({ height(1, 2) }, 1, false),
            (true, 4) => tiles!(3, 4, true),
            (true, 3) => tiles!(3, 3, true),
            (true, 2) => tiles!(5, 2, true),
            (true, _) => tiles!(9, 1, true),
        }
    }
}

/// The rows of a tile that is so many vectors wide. The widest leaves registers for fewer.
const fn height(vectors: usize, most_vectors: usize) -> usize {
    if vectors == most_vectors { 6 } else { 8 }
}

struct Tiles<'a, const ROWS: usize, const VECTORS: usize, const LANEWISE: bool> {
    c: MatrixMut<'a>,
    a: Matrix<'a>,
    b: Panel<'a>,
    ending: Ending<'a>,
}

impl<const ROWS: usize, const VECTORS: usize, const LANEWISE: bool> WithSimd
    for Tiles<'_, ROWS, VECTORS, LANEWISE>
{
    type Output = ();

    /// Up to two tiles of four rows at the end let the rows come out even.
    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let len = self.a.parts().1.len();
        let tall = |short: usize| len.saturating_sub(4 * short).div_ceil(ROWS) * ROWS;
        let short = (0..=2).min_by_key(|&short| tall(short) + 4 * short).unwrap_or(0);
        let split = if LANEWISE { len } else { tall(short).min(len) };
        if split > 0 {
            self.of_height::<S, ROWS>(simd, 0..split);
        }
        if split < len {
            self.of_height::<S, 4>(simd, split..len);
        }
    }
}

impl<const ROWS: usize, const VECTORS: usize, const LANEWISE: bool> Tiles<'_, ROWS, VECTORS, LANEWISE> {
    #[inline(always)]
    fn of_height<S: Simd, const HEIGHT: usize>(&mut self, simd: S, rows: Range<usize>) {
        let (a, a_rows, depth, a_width) = self.a.parts();
        let (c, c_rows, &[c_column], c_width) = self.c.parts() else { panic!("C has one wide column") };
        let Panel { values, pitch, .. } = self.b;
        let width = VECTORS * S::F32_LANES;
        assert!(c_width == width && (!LANEWISE || a_width == width));
        assert!(a_rows.len() == c_rows.len() && (depth.len() - 1) * pitch + width <= values.len());
        let (relay, matrices) = self.ending.finish.unzip();
        let matrices = matrices.unwrap_or_default();
        // Where each of those starts, and a mask that keeps a row's offset in C, or clears it if there is only one row.
        let mut others = [(a, 0); OPERANDS];
        for (other, matrix) in others.iter_mut().zip(matrices) {
            let (start, rows, columns, other_width) = matrix.parts();
            let has_rows = std::ptr::eq(rows, c_rows);
            assert!((has_rows || rows == [0]) && columns == [0] && other_width == width);
            *other = (start, -isize::from(has_rows));
        }
        let others = &others[..matrices.len()];
        // A last tile repeats its last row, and so stores the same values there several times.
        let last = rows.end - 1;
        let mut short = [[0; HEIGHT]; 2];
        for first in rows.clone().step_by(HEIGHT) {
            let (a_rows, c_rows) =
                match (a_rows[first..=last].first_chunk(), c_rows[first..=last].first_chunk()) {
                    (Some(a_rows), Some(c_rows)) => (a_rows, c_rows),
                    _ => {
                        for row in 0..HEIGHT {
                            short[0][row] = a_rows[last.min(first + row)];
                            short[1][row] = c_rows[last.min(first + row)];
                        }
                        (&short[0], &short[1])
                    }
                };
            let starts: [_; HEIGHT] = std::array::from_fn(|row| a.wrapping_offset(a_rows[row]));
            let mut sums = [[simd.splat_f32s(0.0); VECTORS]; HEIGHT];
            let c = c.wrapping_offset(c_column);
            for &row in c_rows {
                prefetch(c.wrapping_offset(row), width);
            }
            for (start, _) in others.iter().filter(|(_, mask)| *mask != 0) {
                for &row in c_rows {
                    prefetch(start.wrapping_offset(row), width);
                }
            }
            for (step, &k) in depth.iter().enumerate() {
                prefetch(values.as_ptr().wrapping_add((step + 8) * pitch), width);
                // SAFETY: the assertion shows that this row lies in the panel.
                let b = unsafe {
                    values.as_ptr().add(step * pitch).cast::<[S::f32s; VECTORS]>().read_unaligned()
                };
                for row in 0..HEIGHT {
                    let at = starts[row].wrapping_offset(k);
                    for vector in 0..VECTORS {
                        // SAFETY: a row and a column of `self.a` lead to `a_width` elements that can be read.
                        let a = unsafe {
                            match LANEWISE {
                                true => at.cast::<S::f32s>().add(vector).read_unaligned(),
                                false => simd.splat_f32s(*at),
                            }
                        };
                        // Without SIMD there may be no instruction for the fused form.
                        sums[row][vector] = match S::F32_LANES {
                            1 => simd.add_f32s(simd.mul_f32s(a, b[vector]), sums[row][vector]),
                            _ => simd.mul_add_f32s(a, b[vector], sums[row][vector]),
                        };
                    }
                }
            }
            let places = *c_rows;
            let place = |row: usize| c.wrapping_offset(places[row]).cast::<[S::f32s; VECTORS]>();
            if self.ending.adds {
                for_each_row!(row in HEIGHT, {
                    // SAFETY: a row and the column of `self.c` lead to `width` elements that are ours alone.
                    let held = unsafe { place(row).read_unaligned() };
                    for vector in 0..VECTORS {
                        sums[row][vector] = simd.add_f32s(held[vector], sums[row][vector]);
                    }
                });
            }
            if let Some(relay) = relay {
                relay.apply(
                    simd,
                    &mut sums,
                    #[inline(always)]
                    |other| {
                        let (start, mask) = others[other];
                        move |row: usize, vector: usize| {
                            let row = start.wrapping_offset(c_rows[row] & mask);
                            // SAFETY: by the assertion, each row of this matrix leads to `width` elements that can be read.
                            unsafe { row.cast::<S::f32s>().add(vector).read_unaligned() }
                        }
                    },
                );
            }
            for_each_row!(row in HEIGHT, {
                // SAFETY: a row and the column of `self.c` lead to `width` elements that are ours alone.
                unsafe { place(row).write_unaligned(sums[row]) };
            });
        }
    }
}
