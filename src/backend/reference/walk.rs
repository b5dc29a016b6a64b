//! Fetches the values that a read gives along a stretch of its loop.

use super::Real;
use crate::program::{Read, steps_inside};

/// A read with its loop's axes in the order in which they are walked.
pub(super) struct PlainWalk<'a, T> {
    source: &'a [T],
    read: Read,
    dims: Vec<usize>,
    in_order: bool,
}

impl<'a, T: Real> PlainWalk<'a, T> {
    /// Walks `axes` of a loop with `dims`, the last fastest.
    pub fn new(source: &'a [T], read: &Read, dims: &[usize], axes: &[usize]) -> Self {
        let runs = read.runs(dims, axes.iter().copied());
        let mut read = read.clone();
        let mut lens = Vec::from_iter(runs.iter().map(|run| run.len));
        for linear in read.linears_mut() {
            linear.strides = runs.iter().map(|run| linear.strides[run.axis]).collect();
        }
        if lens.is_empty() {
            lens.push(1);
            read.linears_mut().for_each(|linear| linear.strides.push(0));
        }
        let in_order = read.tensor.is_some() && read.is_in_order(&lens);
        Self { source, read, dims: lens, in_order }
    }

    /// The values of a stretch, where they lie in memory as they are.
    pub fn borrow(&self, start: usize, len: usize) -> Option<&'a [T]> {
        self.in_order.then(|| &self.source[start..][..len])
    }

    /// Calls `visit` with the number of each of `indices`, and with the address of that step from `start` on,
    /// as many strides further as the index says.
    pub fn each_place(
        &self,
        start: usize,
        indices: &[T],
        stride: usize,
        mut visit: impl FnMut(usize, usize),
    ) {
        let last = self.dims.len() - 1;
        let mut done = 0;
        while done < indices.len() {
            let run = (indices.len() - done).min(self.dims[last] - (start + done) % self.dims[last]);
            let first = self.read.at.at(start + done, &self.dims);
            for (step, &index) in indices[done..][..run].iter().enumerate() {
                let base = first + step as isize * self.read.at.strides[last];
                visit(done + step, base as usize + index.into() as u32 as usize * stride);
            }
            done += run;
        }
    }

    /// Fills `out` with the elements at those places.
    pub fn look_up(&self, start: usize, indices: &[T], stride: usize, out: &mut [T]) {
        let last = self.source.len() - 1;
        self.each_place(start, indices, stride, |step, place| out[step] = self.source[place.min(last)]);
    }

    /// Fills `out` with the values from step `start` on.
    pub fn fetch(&self, mut start: usize, mut out: &mut [T]) {
        let last = self.dims.len() - 1;
        while !out.is_empty() {
            let run;
            (run, out) = out.split_at_mut(out.len().min(self.dims[last] - start % self.dims[last]));
            let mut from = 0;
            let mut to = run.len();
            for (guard, len) in &self.read.guards {
                let inside = steps_inside(guard.at(start, &self.dims), guard.strides[last], *len);
                from = from.max(inside.start);
                to = to.min(inside.end);
            }
            if from > 0 || to < run.len() {
                run.fill(T::ZERO);
            }
            if from < to {
                let stride = self.read.at.strides[last];
                self.copy(
                    self.read.at.at(start, &self.dims) + from as isize * stride,
                    stride,
                    &mut run[from..to],
                );
            }
            start += run.len();
        }
    }

    fn copy(&self, at: isize, stride: isize, out: &mut [T]) {
        let addresses = (0..).map(|step| at + step * stride);
        match (self.read.tensor, stride) {
            (None, _) => out.iter_mut().zip(addresses).for_each(|(to, at)| *to = T::round(at as f64)),
            (_, 0) => out.fill(self.source[at as usize]),
            (_, 1) => out.copy_from_slice(&self.source[at as usize..][..out.len()]),
            _ => out.iter_mut().zip(addresses).for_each(|(to, at)| *to = self.source[at as usize]),
        }
    }
}
