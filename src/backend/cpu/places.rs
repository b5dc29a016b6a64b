//! The memory that jobs work on, and the parts of tensors that they see.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;

use super::decode::Coded;
use crate::base::{Array, Encoding, Error, Result};
use crate::program::{Location, Size};

/// The elements of a cache line, which is also the widest SIMD vector.
pub(in crate::backend) const LINE: usize = 16;

/// Elements that start on a cache line.
#[derive(Default)]
pub(in crate::backend) struct Aligned(Vec<f32>);

impl Aligned {
    pub fn zeros(len: usize) -> Result<Self> {
        let refused = |()| Error::OutOfMemory(format!("{len} numbers were refused"));
        // A program's allocator may end it on a refusal, where a smaller plan would do. So the system is asked first.
        if len > 1 << 22 && !cfg!(target_family = "wasm") {
            memmap2::MmapMut::map_anon(len.saturating_mul(4)).map_err(drop).map_err(refused)?;
        }
        bytemuck::try_zeroed_vec(len.saturating_add(LINE)).map(Self).map_err(refused)
    }

    /// Room for `len` elements, with whatever values they had.
    pub fn room(&mut self, len: usize) -> &mut [f32] {
        if self.0.len() < len + LINE {
            self.0 = vec![0.0; len + LINE];
        }
        &mut self[..len]
    }

    fn range(&self) -> Range<usize> {
        let start = (self.0.as_ptr().addr().wrapping_neg() / 4 % LINE).min(self.0.len());
        start..start + self.0.len().saturating_sub(LINE)
    }
}

impl Deref for Aligned {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.0[self.range()]
    }
}

impl DerefMut for Aligned {
    fn deref_mut(&mut self) -> &mut [f32] {
        let range = self.range();
        &mut self.0[range]
    }
}

/// Asks for some elements to be brought into the first cache.
#[inline(always)]
pub(super) fn prefetch(start: *const f32, len: usize) {
    for line in 0..len / LINE {
        let _at = start.wrapping_add(line * LINE);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 has the instruction, and it is only a hint, which any address may be given to.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_at.cast());
        }
    }
}

/// For short runs, where a call of `memcpy` would take longer than the copy.
#[inline(always)]
pub(super) fn copy(from: &[f32], to: &mut [f32]) {
    let (lines, rest) = from.as_chunks::<LINE>();
    let (to_lines, to_rest) = to.as_chunks_mut::<LINE>();
    for (to, from) in to_lines.iter_mut().zip(lines) {
        *to = *std::hint::black_box(from);
    }
    match rest.len() {
        0 => {}
        1 => to_rest[0] = rest[0],
        2..4 => copy_ends::<2>(rest, to_rest),
        4..8 => copy_ends::<4>(rest, to_rest),
        _ => copy_ends::<8>(rest, to_rest),
    }
}

/// Copies the first and the last `N` elements, which may overlap.
#[inline(always)]
fn copy_ends<const N: usize>(from: &[f32], to: &mut [f32]) {
    let last = from.len() - N;
    to[..N].copy_from_slice(&from[..N]);
    to[last..][..N].copy_from_slice(&from[last..][..N]);
}

/// A tensor in [`Memory`].
#[derive(Clone, Copy)]
pub(super) struct Home {
    pub location: Location,
    pub size: Size,
}

/// A tensor's elements from number `first` on.
#[derive(Clone, Copy, Default)]
pub(super) struct Elements<'a> {
    pub values: &'a [f32],
    pub first: usize,
    /// In the place of those, for a tensor that is not in `f32`.
    pub coded: Option<Coded<'a>>,
}

impl<'a> Elements<'a> {
    pub fn of(values: &'a [f32]) -> Self {
        Self { values, first: 0, coded: None }
    }

    #[inline(always)]
    pub fn get(self, at: isize, len: usize) -> &'a [f32] {
        &self.values[at as usize - self.first..][..len]
    }
}

/// Buffers of which several threads take parts at once.
#[derive(Default)]
pub(super) struct Memory<'a> {
    /// Each with the array that it stands for, unless it may be written.
    buffers: Vec<(NonNull<[f32]>, Option<&'a Array>)>,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: the buffers are reached only through the unsafe methods, whose callers keep their parts apart.
unsafe impl Sync for Memory<'_> {}

impl<'a> Memory<'a> {
    pub fn new(buffers: impl IntoIterator<Item = &'a mut [f32]>) -> Self {
        let mut memory = Self::default();
        buffers.into_iter().for_each(|buffer| memory.add(buffer));
        memory
    }

    pub fn add(&mut self, buffer: &'a mut [f32]) {
        self.buffers.push((NonNull::from(buffer), None));
    }

    pub fn add_read_only(&mut self, array: &'a Array) {
        let values = if array.encoding() == Encoding::F32 { array.values() } else { &[] };
        self.buffers.push((NonNull::from(values), Some(array)));
    }

    fn start(&self, location: Location, range: &Range<usize>) -> *mut f32 {
        let (buffer, _) = self.buffers[location.slot];
        assert!(range.start <= range.end && location.offset + range.end <= buffer.len());
        buffer.cast::<f32>().as_ptr().wrapping_add(location.offset + range.start)
    }

    /// # Safety
    ///
    /// Nothing may write these elements while the result lives.
    pub unsafe fn source(&self, location: Location, range: Range<usize>) -> Elements<'a> {
        let (_, lent) = self.buffers[location.slot];
        if let Some(array) = lent.filter(|array| array.encoding() != Encoding::F32) {
            return Elements { coded: Some(Coded { array, start: location.offset }), ..Elements::default() };
        }
        // SAFETY: `start` has checked that the range lies in a borrowed buffer.
        let values = unsafe { std::slice::from_raw_parts(self.start(location, &range), range.len()) };
        Elements { values, first: range.start, coded: None }
    }

    /// # Safety
    ///
    /// Nothing else may read or write these elements while the result lives.
    pub unsafe fn target(&self, location: Location, range: Range<usize>) -> &'a mut [f32] {
        let (_, lent) = self.buffers[location.slot];
        assert!(lent.is_none());
        // SAFETY: `start` has checked that the range lies in a buffer, and this one is borrowed for writing.
        unsafe { std::slice::from_raw_parts_mut(self.start(location, &range), range.len()) }
    }
}
