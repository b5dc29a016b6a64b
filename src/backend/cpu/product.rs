//! Matrix products, and so convolutions: C[g, m, n] = Σₖ A[g, m, k] · B[g, k, n].
//!
//! SIMD runs along n. B is copied into panels a few vectors wide, and A is read where it lies, through tables
//! of offsets. So a convolution's windows are never unfolded. This file lays a product out, and `blocks.rs` runs it.

use std::ops::Range;

use super::finish::Finish;
use super::matrix::offset_of;
use super::places::{Elements, LINE};
use super::tile::Unit;
use crate::program::{Contraction, Instr, Size};

/// The most rows of A that pass a block of B together.
pub(super) const ROWS: usize = 96;

pub(super) const A: usize = 0;
pub(super) const B: usize = 1;
pub(super) const C: usize = 2;

/// One of g, m, n and k.
pub(super) struct Side {
    pub axes: Vec<usize>,
    pub size: Size,
    /// For A, B and C: the lengths and strides, at full capacity.
    pub runs: [Vec<(usize, isize)>; 3],
}

impl Side {
    /// The length and the stride of the innermost run in A, B or C.
    pub fn inner(&self, of: usize) -> (usize, isize) {
        self.runs[of].last().copied().unwrap_or((1, 0))
    }

    pub fn contiguous(&self, of: usize) -> usize {
        if let (len, 1) = self.inner(of) { len } else { 1 }
    }
}

pub(super) struct Product {
    /// The numbers of the reads that are A and B.
    pub reads: [usize; 2],
    /// Those of A, B and C.
    offsets: [isize; 3],
    pub g: Side,
    pub m: Side,
    pub n: Side,
    pub k: Side,
    /// Whether A runs along n as B does.
    pub lanewise: bool,
    /// Whether B is a single matrix whose rows are padded to whole vectors.
    b_has_room: bool,
    /// The rows that share each element of B, at full capacity.
    height: usize,
    pub unit: Unit,
    /// The columns of a panel.
    pub panel: usize,
    pub finish: Option<Finish>,
}

/// A part of a product. Along n it counts panels.
#[derive(Clone)]
pub(super) struct Portion {
    pub g: Range<usize>,
    pub m: Range<usize>,
    pub n: Range<usize>,
    pub k: Range<usize>,
}

impl Product {
    /// The cheapest of the ways to see `instr` as a product. Its reads must have no guards. `is_coded` says that some
    /// operand is not in `f32`.
    pub fn of(instr: &Instr, capacity: usize, is_coded: bool) -> Option<Self> {
        let shape = Contraction::of(instr)?;
        let swapped =
            Contraction { a: shape.b, b: shape.a, m: shape.n.clone(), n: shape.m.clone(), ..shape.clone() };
        let mut ways = Vec::new();
        for shape in [shape, swapped] {
            let runs_along = |&lane: &usize| {
                instr.reads[shape.a].at.strides[lane] == 1
                    && instr.dims[lane] >= LINE
                    && instr.rows_axis != Some(lane)
            };
            if let Some(lane) = shape.g.iter().copied().find(runs_along).filter(|_| !is_coded) {
                let others = shape.g.iter().chain(&shape.n).copied().filter(|&axis| axis != lane);
                let mut g = Vec::from_iter(others);
                g.sort_unstable();
                ways.push(Self::new(
                    instr,
                    Contraction { g, n: vec![lane], ..shape.clone() },
                    true,
                    capacity,
                ));
            }
            ways.push(Self::new(instr, shape, false, capacity));
        }
        ways.into_iter().filter(|way| !way.is_many_scraps(capacity)).min_by_key(|way| way.cycles(capacity))
    }

    fn new(instr: &Instr, mut shape: Contraction, lanewise: bool, capacity: usize) -> Self {
        let dims = instr.dims_for(capacity);
        let reads = [shape.a, shape.b];
        let result = instr.result();
        let operands = [&instr.reads[shape.a], &instr.reads[shape.b], &result];
        let as_in = |of: usize| move |&axis: &usize| std::cmp::Reverse(operands[of].at.strides[axis].abs());
        if !instr.extent(shape.k.iter().copied()).batched {
            // The terms go as they lie in B, so that a filter is read once and in order.
            shape.k.sort_by_key(as_in(B));
        } else if !instr.extent(0..instr.kept).batched && !lanewise {
            // A filter's gradient is far smaller than its operands, so those set the order.
            shape.m.sort_by_key(as_in(A));
            shape.n.sort_by_key(as_in(B));
        }
        let [g, m, n, k] = [shape.g, shape.m, shape.n, shape.k].map(|axes| Side {
            runs: operands.map(|read| {
                let runs = read.runs(&dims, axes.iter().copied());
                runs.iter().map(|run| (run.len, read.at.strides[run.axis])).collect()
            }),
            size: instr.extent(axes.iter().copied()),
            axes,
        });
        let unit = Unit::here();
        let columns = n.size.for_rows(capacity);
        let vectors = columns.div_ceil(unit.lanes);
        let even = vectors.div_ceil(vectors.div_ceil(unit.vectors()));
        let panel = unit.lanes * if lanewise { even.min(columns / unit.lanes) } else { even };
        let is_padded = k.inner(B).1 == (vectors * unit.lanes) as isize && operands[B].at.offset == 0;
        let b_has_room = is_padded && !lanewise && !n.size.batched && g.axes.is_empty() && k.size.batched;
        Self {
            b_has_room,
            height: m.size.for_rows(capacity),
            reads,
            offsets: operands.map(|read| read.at.offset),
            g,
            m,
            n,
            k,
            lanewise,
            unit,
            panel,
            finish: None,
        }
    }

    /// Whether it is a stack of products so small that a plain loop is faster, as a grid's sums over its corners are.
    fn is_many_scraps(&self, rows: usize) -> bool {
        let [g, m, n, k] = [&self.g, &self.m, &self.n, &self.k].map(|side| side.size.for_rows(rows));
        g >= 64 && m.saturating_mul(n).saturating_mul(k) <= 64 && !self.lanewise
    }

    /// An estimate, for a core that does two multiplications of 16 lanes in a cycle.
    pub fn cycles(&self, rows: usize) -> usize {
        let [g, m, n, k] = [&self.g, &self.m, &self.n, &self.k].map(|side| side.size.for_rows(rows) as f64);
        let packing = match (self.n.contiguous(B), self.k.contiguous(B)) {
            _ if self.b_serves_as_it_lies() => 0.0,
            (8.., _) => 0.15,
            (_, 4..) => 0.5,
            _ => 2.0,
        };
        let storing = match (self.n.contiguous(C), self.m.contiguous(C)) {
            (8.., _) => 0.1,
            (_, 4..) => 1.0,
            _ => 2.0,
        };
        let copying = if self.copies_a(n as usize) { 0.3 } else { 0.0 };
        // Tiles have 4, 6 or 8 rows.
        let tile_rows = (m / 2.0).ceil().max(2.0) * 2.0;
        let multiplying = tile_rows * (n / 16.0).ceil() * if self.lanewise { 1.0 } else { 0.5 };
        (g * (k * (multiplying + m * copying + n * packing) + m * n * storing + 200.0)) as usize
    }

    pub fn whole(&self, rows: usize) -> Portion {
        let [g, m, n, k] = [&self.g, &self.m, &self.n, &self.k].map(|side| side.size.for_rows(rows));
        Portion { g: 0..g, m: 0..m, n: 0..n.div_ceil(self.panel), k: 0..k }
    }

    /// Where matrix number `g` of A, B or C starts.
    pub fn start(&self, of: usize, g: usize) -> isize {
        self.offsets[of] + offset_of(&self.g.runs[of], g)
    }

    /// Whether C's rows are whole vectors, so that every tile can store its results.
    pub fn writes_in_place(&self) -> bool {
        self.has_whole_vectors() && self.n.contiguous(C) == self.n.size.len
    }

    /// Whether these columns follow each other in C.
    pub fn lies_together_in_c(&self, columns: &Range<usize>) -> bool {
        let run = self.n.contiguous(C);
        // The first test is the usual case, and spares a division.
        columns.end <= run || columns.start % run + columns.len() <= run
    }

    fn has_whole_vectors(&self) -> bool {
        !self.n.size.batched && self.n.size.len.is_multiple_of(self.unit.lanes)
    }

    /// Whether each tile gets a strip with its own terms of A, when those serve so many columns. Terms that lie far apart
    /// crowd each other out of the cache, and most at a power of two.
    pub fn copies_a(&self, columns: usize) -> bool {
        let stride = self.k.inner(A).1.unsigned_abs();
        let pays = stride >= 128 && (stride.is_multiple_of(128) || columns > 64);
        pays && !self.lanewise && self.m.contiguous(A) >= LINE
    }

    pub fn reads_b_in_place(&self, b: Elements) -> bool {
        b.coded.is_none() && self.b_serves_as_it_lies()
    }

    /// Whether B's rows are whole vectors, and the nearer each other the more they are used.
    fn b_serves_as_it_lies(&self) -> bool {
        let (_, pitch) = self.k.inner(B);
        let farthest = match self.height {
            ..=32 => usize::MAX,
            33..128 => 256,
            _ => self.panel,
        };
        (self.has_whole_vectors() || self.b_has_room)
            && self.n.contiguous(B) == self.n.size.len
            && self.k.runs[B].len() == 1
            && pitch > 0
            && pitch as usize <= farthest
    }

    /// The elements of all of B's panels.
    pub fn packed_len(&self, rows: usize) -> usize {
        let Portion { g, n, k, .. } = self.whole(rows);
        g.len() * n.len() * self.panel * k.len()
    }

    /// The columns of C that a panel forms, and those that it spans: a whole number of vectors. Where A is read
    /// along them too, the last panel overlaps the one before it, and so stays inside A.
    pub fn columns(&self, panel: usize, rows: usize) -> (Range<usize>, Range<usize>) {
        let formed = panel * self.panel..self.n.size.for_rows(rows).min((panel + 1) * self.panel);
        let width = formed.len().next_multiple_of(self.unit.lanes);
        let start = if self.lanewise { formed.end - width } else { formed.start };
        (formed, start..start + width)
    }

    /// Cuts the results into a few parts for each thread, as near to square as they come.
    pub fn parts(&self, rows: usize, wanted: usize) -> Vec<Portion> {
        let whole = self.whole(rows);
        // Stacks that lie side by side in memory stay together.
        let stacks = if self.g.axes.first() < self.m.axes.first() || whole.m.len() < wanted * ROWS {
            whole.g.len().min(wanted)
        } else {
            1
        };
        let wanted = wanted.div_ceil(stacks.max(1));
        // Each part copies its columns of B, which costs several times what reading its rows of A does.
        let cost = |&across: &usize| {
            let m = whole.m.len().div_ceil(wanted / across);
            let n = whole.n.len().div_ceil(across) * self.panel;
            m * n + 16 * n + 6 * m
        };
        let across =
            (1..=wanted).filter(|&across| wanted.is_multiple_of(across)).min_by_key(cost).unwrap_or(1);
        let mut parts = Vec::new();
        for g in pieces(whole.g.clone(), stacks, 1) {
            for m in pieces(whole.m.clone(), wanted / across, 24) {
                parts.extend(pieces(whole.n.clone(), across, 1).map(|n| Portion {
                    g: g.clone(),
                    m: m.clone(),
                    n,
                    k: whole.k.clone(),
                }));
            }
        }
        parts
    }
}

/// Cuts a range into at most `count` pieces, equal but for the last, whose lengths are multiples of `grain`.
pub(super) fn pieces(range: Range<usize>, count: usize, grain: usize) -> impl Iterator<Item = Range<usize>> {
    let len = range.len().div_ceil(count.max(1)).max(1).next_multiple_of(grain);
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}
