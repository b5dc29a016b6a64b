//! Finds the values that a read gives along a stretch of its loop.

use smallvec::SmallVec;

use super::decode::Coded;
use super::formula::BLOCK;
use super::places::{Elements, copy};
use crate::program::{Linear, Read, steps_inside};

/// Along a shorter innermost axis, finding each run would cost more than reading it.
const SHORT_RUN: usize = 8;
/// The most steps of a [`Pattern`].
const PATTERN: usize = 128;

/// A read with its loop's axes in the order in which they are walked. It has two at least.
pub(super) struct Walk {
    read: Read,
    dims: Vec<usize>,
    /// The values repeat after so many steps.
    pub period: usize,
    /// Whether each guard cuts whole rows or whole columns off the last two axes.
    rectangular: bool,
    pattern: Option<Pattern>,
}

/// The addresses along the inner axes, which repeat along the next one.
struct Pattern {
    /// The steps of those axes, and of the next one too.
    len: usize,
    area: usize,
    /// From the start of a repetition, for a block and a repetition more.
    offsets: Vec<isize>,
}

impl Pattern {
    fn new(at: &Linear, dims: &[usize]) -> Self {
        let steps = |from: usize| dims[from..].iter().product::<usize>();
        let inner = (1..dims.len()).find(|&axis| steps(axis) <= PATTERN).unwrap_or(dims.len());
        let len = steps(inner);
        let offset =
            |step: usize| at.at(step % len, dims) - at.offset + (step / len) as isize * at.strides[inner - 1];
        Self { len, area: steps(inner - 1), offsets: (0..BLOCK + len).map(offset).collect() }
    }
}

/// A step of a loop as its index along each axis, which moves on with no division.
struct Cursor<'a> {
    dims: &'a [usize],
    indices: SmallVec<[usize; 8]>,
}

impl<'a> Cursor<'a> {
    #[inline(always)]
    fn at(mut step: usize, dims: &'a [usize]) -> Self {
        let mut indices = SmallVec::from_elem(0, dims.len());
        for (index, &len) in indices.iter_mut().zip(dims).rev() {
            if step < len {
                *index = step;
                break;
            }
            *index = step % len;
            step /= len;
        }
        Self { dims, indices }
    }

    #[inline(always)]
    fn last_two(&self) -> [usize; 2] {
        *self.indices.last_chunk().expect("a walk has two axes")
    }

    #[inline(always)]
    fn value_of(&self, linear: &Linear) -> isize {
        let mut value = linear.offset;
        for (&index, stride) in self.indices.iter().zip(&linear.strides) {
            // Seen through, so short a loop would be made slower by SIMD.
            value += std::hint::black_box(index) as isize * stride;
        }
        value
    }

    /// Goes to the start of a later line of the innermost axis, and no further than the next axis's end.
    #[inline(always)]
    fn pass_lines(&mut self, lines: usize) {
        let (column, outer) = self.indices.split_last_mut().expect("a walk has two axes");
        *column = 0;
        let mut carry = lines;
        for (index, &len) in outer.iter_mut().zip(self.dims).rev() {
            *index += carry;
            if *index < len {
                break;
            }
            *index = 0;
            carry = 1;
        }
    }
}

impl Walk {
    /// Walks `axes` of a loop with `dims`, the last fastest.
    pub fn new(read: &Read, dims: &[usize], axes: &[usize]) -> Self {
        let runs = read.runs(dims, axes.iter().copied());
        let mut read = read.clone();
        let missing = 2_usize.saturating_sub(runs.len());
        for linear in read.linears_mut() {
            linear.strides = std::iter::repeat_n(0, missing)
                .chain(runs.iter().map(|run| linear.strides[run.axis]))
                .collect();
        }
        let dims = Vec::from_iter(std::iter::repeat_n(1, missing).chain(runs.iter().map(|run| run.len)));
        let period =
            (0..dims.len()).skip_while(|&axis| !read.varies_with(axis)).map(|axis| dims[axis]).product();
        let rectangular = read.guards.iter().all(|(guard, _)| last_two(guard).contains(&0));
        let is_short = dims[dims.len() - 1] < SHORT_RUN && period > 1 && read.guards.is_empty();
        let pattern = is_short.then(|| Pattern::new(&read.at, &dims));
        Self { read, dims, period, rectangular, pattern }
    }

    /// The length of the innermost axis.
    pub fn run(&self) -> usize {
        self.dims[self.dims.len() - 1]
    }

    /// The values of a stretch, if they lie in memory as they are.
    #[inline(always)]
    pub fn borrow<'a>(&self, source: Elements<'a>, start: usize, len: usize) -> Option<&'a [f32]> {
        let Linear { offset, strides } = &self.read.at;
        let plain = self.read.tensor.is_some()
            && self.read.guards.is_empty()
            && strides[strides.len() - 1] == 1
            && source.coded.is_none();
        if plain && self.period == self.run() && start + len <= self.period {
            return Some(source.get(offset + start as isize, len));
        }
        (plain && start % self.run() + len <= self.run())
            .then(|| source.get(self.at(&self.read.at, start), len))
    }

    /// Calls `visit` with the number of each of `indices`, and with the address of that step from `start` on,
    /// as many strides further as the index says.
    #[inline(always)]
    pub fn each_place(
        &self,
        start: usize,
        indices: &[f32],
        stride: usize,
        mut visit: impl FnMut(usize, usize),
    ) {
        self.each_address(start, indices.len(), |step, at| {
            visit(step, at as usize + indices[step] as u32 as usize * stride)
        });
    }

    /// Fills `out` with the values at those addresses, for a block at most.
    #[inline(always)]
    pub fn look_up(
        &self,
        source: Elements,
        start: usize,
        (indices, stride): (&[f32], usize),
        out: &mut [f32],
    ) {
        let Elements { values, first, coded } = source;
        // With the addresses found first, the loop that loads is short, and so waits for many misses of the cache at once.
        let mut places = [0; BLOCK];
        self.each_place(start, indices, stride, |step, place| places[step] = place);
        let wanted = out.iter_mut().zip(&places);
        match coded.map(Coded::reader) {
            Some(mut element) => wanted.for_each(|(to, &place)| *to = element(place)),
            None => wanted.for_each(|(to, &place)| *to = values[(place - first).min(values.len() - 1)]),
        }
    }

    /// Calls `visit` with the number of each of so many steps from `start` on, and with its address.
    #[inline(always)]
    fn each_address(&self, start: usize, len: usize, mut visit: impl FnMut(usize, isize)) {
        let mut done = 0;
        while done < len {
            let step = start + done;
            let area = self.pattern.as_ref().map_or(self.run(), |pattern| pattern.area);
            let steps = done..len.min(done + BLOCK).min(done + area - step % area);
            done = steps.end;
            if let Some(Pattern { len, offsets, .. }) = &self.pattern {
                let first = self.at(&self.read.at, step - step % len);
                steps.zip(&offsets[step % len..]).for_each(|(step, offset)| visit(step, first + offset));
            } else {
                let (first, [_, along]) = (self.at(&self.read.at, step), last_two(&self.read.at));
                steps.zip(0..).for_each(|(step, count)| visit(step, first + count * along));
            }
        }
    }

    /// Fills `out` with the values from step `start` on, a rectangle of the last two axes at a time.
    #[inline(always)]
    pub fn fetch(&self, source: Elements, start: usize, mut out: &mut [f32]) {
        match (&self.pattern, self.read.tensor) {
            (Some(_), None) => return self.each_address(start, out.len(), |step, at| out[step] = at as f32),
            (Some(_), _) if source.coded.is_none() => {
                return self.each_address(start, out.len(), |step, at| out[step] = source.get(at, 1)[0]);
            }
            _ => {}
        }
        let run = self.run();
        let height = self.dims[self.dims.len() - 2];
        let [down, along] = last_two(&self.read.at);
        let mut cursor = Cursor::at(start, &self.dims);
        while !out.is_empty() {
            let [line, column] = cursor.last_two();
            let width = out.len().min(run - column);
            let whole = width == run && self.rectangular;
            let lines = if whole { (out.len() / run).min(height - line) } else { 1 };
            let block;
            (block, out) = out.split_at_mut(lines * width);
            let mut rows = 0..lines;
            let mut columns = 0..width;
            for (guard, len) in &self.read.guards {
                let first = cursor.value_of(guard);
                let [down, along] = last_two(guard);
                let (range, stride) = if along == 0 { (&mut rows, down) } else { (&mut columns, along) };
                let inside = steps_inside(first, stride, *len);
                *range = range.start.max(inside.start)..range.end.min(inside.end);
            }
            if rows.len() < lines || columns.len() < width {
                block.fill(0.0);
            }
            let first = cursor.value_of(&self.read.at) + columns.start as isize * along;
            for row in rows.filter(|_| !columns.is_empty()) {
                let at = first + row as isize * down;
                let to = &mut block[row * width..][columns.clone()];
                let steps = to.iter_mut().zip((0..).map(|step| at + step * along));
                match (self.read.tensor, along) {
                    (None, 0) => to.fill(at as f32),
                    (None, _) => steps.for_each(|(to, at)| *to = at as f32),
                    (_, 1) if let Some(coded) = source.coded => coded.decode(at, to),
                    _ if let Some(mut element) = source.coded.map(Coded::reader) => {
                        steps.for_each(|(to, at)| *to = element(at as usize));
                    }
                    (_, 0) => to.fill(source.get(at, 1)[0]),
                    (_, 1) => copy(source.get(at, to.len()), to),
                    _ => steps.for_each(|(to, at)| *to = source.get(at, 1)[0]),
                }
            }
            cursor.pass_lines(lines);
        }
    }

    #[inline(always)]
    fn at(&self, linear: &Linear, step: usize) -> isize {
        linear.at(step, &self.dims)
    }
}

#[inline(always)]
fn last_two(linear: &Linear) -> [isize; 2] {
    *linear.strides.last_chunk().expect("a walk has two axes")
}
