//! The innermost loop of a product: a tile of results in SIMD registers.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

use super::matrix::{Matrix, MatrixMut};
use super::places::prefetch;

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

    /// C = A · B, or C += A · B. `c` has one column as wide as B. If A is as wide too, each
    /// column of B has an A of its own, as each channel has in a depthwise convolution.
    pub fn multiply(self, c: MatrixMut, a: Matrix, b: Panel, add: bool) {
        let a_width = a.parts().3;
        let vectors = b.width / self.lanes;
        let arch = Arch::new();
        macro_rules! tiles {
            ($rows:literal, $vectors:literal, $lanewise:literal) => {
                arch.dispatch(Tiles::<$rows, $vectors, $lanewise> { c, a, b, add })
            };
        }
        match (a_width > 1, vectors) {
            (false, 4) => tiles!(6, 4, false),
            (false, 3) => tiles!(8, 3, false),
            (false, 2) if self.registers >= 32 => tiles!(8, 2, false),
            (false, 2) => tiles!(6, 2, false),
            (false, _) => tiles!(8, 1, false),
            (true, 4) => tiles!(3, 4, true),
            (true, 3) => tiles!(3, 3, true),
            (true, 2) => tiles!(5, 2, true),
            (true, _) => tiles!(9, 1, true),
        }
    }
}

struct Tiles<'a, const ROWS: usize, const VECTORS: usize, const LANEWISE: bool> {
    c: MatrixMut<'a>,
    a: Matrix<'a>,
    b: Panel<'a>,
    add: bool,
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
        self.of_height::<S, ROWS>(simd, 0..split);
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
        for (a_rows, c_rows) in a_rows[rows.clone()].chunks(HEIGHT).zip(c_rows[rows].chunks(HEIGHT)) {
            // A last tile repeats its last row.
            let starts: [_; HEIGHT] =
                std::array::from_fn(|row| a.wrapping_offset(a_rows[row.min(a_rows.len() - 1)]));
            let mut sums = [[simd.splat_f32s(0.0); VECTORS]; HEIGHT];
            for offset in c_rows {
                prefetch(c.wrapping_offset(offset + c_column), width);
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
            for (row, sums) in sums.into_iter().enumerate() {
                let Some(offset) = c_rows.get(row) else { break };
                let to = c.wrapping_offset(offset + c_column).cast::<S::f32s>();
                for (vector, sum) in sums.into_iter().enumerate() {
                    // SAFETY: a row and the column of `self.c` lead to `width` elements that are ours alone.
                    unsafe {
                        let to = to.add(vector);
                        to.write_unaligned(if self.add {
                            simd.add_f32s(to.read_unaligned(), sum)
                        } else {
                            sum
                        });
                    }
                }
            }
        }
    }
}
