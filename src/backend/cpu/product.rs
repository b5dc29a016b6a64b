//! Matrix products, and so convolutions: C[g, m, n] = Σₖ A[g, m, k] · B[g, k, n].
//!
//! SIMD runs along n. B is copied into panels a few vectors wide, and A is read where it lies, through tables
//! of offsets. So a convolution's windows are never unfolded.

use std::ops::Range;

use rayon::prelude::*;

use super::TASK;
use super::matrix::{Destination, Matrix, Offsets, offset_of};
use super::places::{Aligned, Elements, LINE};
use super::tile::{Panel, Unit};
use crate::program::{Contraction, Instr, Size};

/// The rows of a block, at most, and its elements of B, which should fit the second cache.
pub(super) const ROWS: usize = 96;
const BLOCK: usize = 1 << 17;

const A: usize = 0;
const B: usize = 1;
const C: usize = 2;

/// One of g, m, n and k.
pub(super) struct Side {
    pub axes: Vec<usize>,
    pub size: Size,
    /// For A, B and C: the lengths and strides, at full capacity.
    runs: [Vec<(usize, isize)>; 3],
}

impl Side {
    /// The length and the stride of the innermost run in A, B or C.
    fn inner(&self, of: usize) -> (usize, isize) {
        self.runs[of].last().copied().unwrap_or((1, 0))
    }

    fn contiguous(&self, of: usize) -> usize {
        if let (len, 1) = self.inner(of) { len } else { 1 }
    }
}

pub(super) struct Product {
    /// The numbers of the reads that are A and B, and their offsets.
    pub reads: [usize; 2],
    offsets: [isize; 2],
    pub g: Side,
    pub m: Side,
    pub n: Side,
    pub k: Side,
    /// Whether A runs along n as B does.
    lanewise: bool,
    /// Whether B is a single matrix whose rows are padded to whole vectors.
    b_has_room: bool,
    unit: Unit,
    /// The columns of a panel.
    panel: usize,
}

/// A part of a product. Along n it counts panels.
#[derive(Clone)]
pub(super) struct Portion {
    pub g: Range<usize>,
    pub m: Range<usize>,
    pub n: Range<usize>,
    pub k: Range<usize>,
}

/// What a thread keeps from product to product.
#[derive(Default)]
pub(super) struct Buffers {
    blocks: [Aligned; 3],
    packing: Packing,
    tables: [Offsets; 7],
}

#[derive(Default)]
struct Packing {
    tables: [Offsets; 4],
    decoded: Aligned,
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
            reads,
            offsets: [A, B].map(|of| operands[of].at.offset),
            g,
            m,
            n,
            k,
            lanewise,
            unit,
            panel,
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
            (8.., _) => 0.15,
            (_, 4..) => 0.5,
            _ => 2.0,
        };
        let storing = match (self.n.contiguous(C), self.m.contiguous(C)) {
            (8.., _) => 0.1,
            (_, 4..) => 0.6,
            _ => 2.0,
        };
        let multiplying = (m / 6.0).ceil() * 6.0 * (n / 16.0).ceil() * if self.lanewise { 1.0 } else { 0.5 };
        (g * (k * (multiplying + n * packing) + m * n * storing + 200.0)) as usize
    }

    pub fn whole(&self, rows: usize) -> Portion {
        let [g, m, n, k] = [&self.g, &self.m, &self.n, &self.k].map(|side| side.size.for_rows(rows));
        Portion { g: 0..g, m: 0..m, n: 0..n.div_ceil(self.panel), k: 0..k }
    }

    /// Whether B serves as it lies: its rows are whole vectors, and near each other or used only a few times.
    fn reads_b_in_place(&self, b: Elements) -> bool {
        let whole =
            !self.n.size.batched && self.n.size.len.is_multiple_of(self.unit.lanes) || self.b_has_room;
        let (_, pitch) = self.k.inner(B);
        let is_brief = !self.m.size.batched && self.m.size.len <= 32;
        whole
            && b.coded.is_none()
            && self.n.contiguous(B) == self.n.size.len
            && self.k.runs[B].len() == 1
            && pitch > 0
            && (pitch <= 256 || is_brief)
    }

    /// The elements of all of B's panels.
    pub fn packed_len(&self, rows: usize) -> usize {
        let Portion { g, n, k, .. } = self.whole(rows);
        g.len() * n.len() * self.panel * k.len()
    }

    /// The columns of C that a panel forms, and those that it spans: a whole number of vectors. Where A is read
    /// along them too, the last panel overlaps the one before it, and so stays inside A.
    fn columns(&self, panel: usize, rows: usize) -> (Range<usize>, Range<usize>) {
        let formed = panel * self.panel..self.n.size.for_rows(rows).min((panel + 1) * self.panel);
        let width = formed.len().next_multiple_of(self.unit.lanes);
        let start = if self.lanewise { formed.end - width } else { formed.start };
        (formed, start..start + width)
    }

    /// Copies these terms of some of B's panels.
    fn pack(
        &self,
        b: Elements,
        (g, panels, k): (usize, Range<usize>, Range<usize>),
        rows: usize,
        to: &mut [f32],
        Packing { tables: [from_k, from_n, to_k, to_n], decoded }: &mut Packing,
    ) {
        let len = self.panel * k.len();
        let whole = panels.end.min(self.n.size.for_rows(rows) / self.panel).max(panels.start);
        // The whole panels go together, so that B is read in long stretches. The last one may be narrower.
        for some in [panels.start..whole, whole..panels.end].into_iter().filter(|some| !some.is_empty()) {
            let (formed, span) = self.columns(some.start, rows);
            let to = &mut to[(some.start - panels.start) * len..][..some.len() * k.len() * span.len()];
            if formed != span {
                to.fill(0.0);
            }
            // What is decoded must stay in the cache until it is copied, so it comes a few of its lines at a time.
            let [shares_n, shares_k] = match b.coded {
                None => [1, 1],
                Some(_) if self.n.contiguous(B) > 1 => [1, k.len().div_ceil(LINE)],
                Some(_) => [some.len(), 1],
            };
            for columns in pieces(0..some.len(), shares_n, 1) {
                for terms in pieces(0..k.len(), shares_k, 1) {
                    let count = columns.len() * formed.len();
                    let first = formed.start + columns.start * formed.len();
                    from_k.fill(&self.k.runs[B], k.start + terms.start..k.start + terms.end);
                    from_n.fill(&self.n.runs[B], first..first + count);
                    let offset = self.offsets[B] + offset_of(&self.g.runs[B], g);
                    let (source, offset) = b
                        .coded
                        .map_or((b, offset), |coded| (coded.matrix(offset, [from_k, from_n], decoded), 0));
                    let in_panels = [(columns.len(), len as isize), (formed.len(), 1)];
                    let dense = [to_k.evenly(terms.len(), span.len()), to_n.fill(&in_panels, 0..count)];
                    let start = columns.start * len + terms.start * span.len() + formed.start - span.start;
                    let from = Matrix::new(source, offset, [from_k, from_n], 1);
                    Destination::new(to, 0).matrix(start as isize, dense, 1).take(from, false);
                }
            }
        }
    }

    /// Copies all of B, for parts that share it.
    pub fn pack_all(&self, b: Elements, rows: usize, to: &mut [f32]) {
        if self.reads_b_in_place(b) {
            return;
        }
        let Portion { n, k, .. } = self.whole(rows);
        let len = self.panel * k.len();
        let panels =
            to[..self.packed_len(rows)].par_chunks_mut(len).enumerate().with_min_len(TASK.div_ceil(len));
        panels.for_each_init(Packing::default, |tables, (number, to)| {
            let panel = number % n.len();
            self.pack(b, (number / n.len(), panel..panel + 1, k.clone()), rows, to, tables);
        });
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

    /// Writes a part of C, or adds to it. `packed` is what [`Product::pack_all`] has made.
    pub fn run(
        &self,
        (sources, packed): (&[Elements], Option<&[f32]>),
        (c, add): (&mut Destination, bool),
        part: &Portion,
        rows: usize,
        buffers: &mut Buffers,
    ) {
        let whole = self.whole(rows);
        let [a, b] = self.reads.map(|read| sources[read]);
        let in_place = self.reads_b_in_place(b);
        let grain = a.coded.or(b.coded).map_or(1, |coded| coded.array.encoding().block_len());
        let [a_block, b_block, c_block] = &mut buffers.blocks;
        for g in part.g.clone() {
            for k in pieces(part.k.clone(), part.k.len().div_ceil(self.unit.depth()), grain) {
                for n in pieces(part.n.clone(), part.n.len().div_ceil(BLOCK / (self.panel * k.len())), 1) {
                    let len = self.panel * k.len();
                    let b_block = b_block.room(if packed.is_some() || in_place { 0 } else { n.len() * len });
                    if !b_block.is_empty() {
                        self.pack(b, (g, n.clone(), k.clone()), rows, b_block, &mut buffers.packing);
                    }
                    let panel_of = |panel: usize, width: usize| match packed {
                        _ if in_place => {
                            let pitch = self.k.inner(B).1;
                            let first = self.offsets[B] + offset_of(&self.g.runs[B], g);
                            let at = first + k.start as isize * pitch + (panel * self.panel) as isize;
                            Panel {
                                values: b.get(at, (k.len() - 1) * pitch as usize + width),
                                width,
                                pitch: pitch as usize,
                            }
                        }
                        Some(all) => {
                            let at =
                                (g * whole.n.len() + panel) * self.panel * whole.k.len() + k.start * width;
                            Panel { values: &all[at..], width, pitch: width }
                        }
                        None => Panel { values: &b_block[(panel - n.start) * len..], width, pitch: width },
                    };
                    let block = Portion { g: g..g + 1, m: part.m.clone(), n: n.clone(), k: k.clone() };
                    let c = (&mut *c, add || k.start > part.k.start);
                    self.multiply((a, &panel_of), c, &block, rows, ([a_block, c_block], &mut buffers.tables));
                }
            }
        }
    }

    /// Takes all rows of a part through one block of B.
    fn multiply<'b>(
        &self,
        (a, panel_of): (Elements, &dyn Fn(usize, usize) -> Panel<'b>),
        (c, add): (&mut Destination, bool),
        Portion { g, m, n, k }: &Portion,
        rows: usize,
        ([a_block, c_block], tables): ([&mut Aligned; 2], &mut [Offsets; 7]),
    ) {
        let [a_m, a_k, c_m, c_n, dense_m, dense_n, one] = tables;
        let [a_offset, c_offset] = [A, C].map(|of| offset_of(&self.g.runs[of], g.start));
        // Terms that lie a page or so apart would crowd each other out of the cache.
        let copies_a = !self.lanewise && self.k.inner(A).1.abs() >= 128 && self.m.contiguous(A) >= LINE;
        one.evenly(1, 0);
        for (number, m) in pieces(m.clone(), m.len().div_ceil(ROWS), 24).enumerate() {
            let mut a = a;
            let mut a_offset = a_offset + self.offsets[A];
            a_m.fill(&self.m.runs[A], m.clone());
            c_m.fill(&self.m.runs[C], m.clone());
            if copies_a || a.coded.is_some() || number == 0 {
                a_k.fill(&self.k.runs[A], k.clone());
            }
            if let Some(coded) = a.coded {
                a = coded.matrix(a_offset, [a_m, a_k], a_block);
                a_offset = 0;
            } else if copies_a {
                let pitch = m.len().next_multiple_of(LINE) | LINE;

                let copy = a_block.room(k.len() * pitch);
                let dense = [dense_m.evenly(m.len(), 1), dense_n.evenly(k.len(), pitch)];
                Destination::new(copy, 0)
                    .matrix(0, dense, 1)
                    .take(Matrix::new(a, a_offset, [a_m, a_k], 1), false);
                std::mem::swap(a_m, dense_m);
                std::mem::swap(a_k, dense_n);
                (a, a_offset) = (Elements::of(copy), 0);
            }

            for panel in n.clone() {
                let (formed, span) = self.columns(panel, rows);
                let b = panel_of(panel, span.len());
                let a = match self.lanewise {
                    true => Matrix::new(a, a_offset + span.start as isize, [a_m, a_k], span.len()),
                    false => Matrix::new(a, a_offset, [a_m, a_k], 1),
                };
                if formed == span
                    && formed.start % self.n.contiguous(C) + formed.len() <= self.n.contiguous(C)
                {
                    let offset = c_offset + offset_of(&self.n.runs[C], formed.start);
                    self.unit.multiply(c.matrix(offset, [c_m, one], span.len()), a, b, add);
                    continue;
                }
                let tile = c_block.room(m.len() * span.len());
                let dense = [dense_m.evenly(m.len(), span.len()), dense_n.evenly(formed.len(), 1)];
                self.unit.multiply(
                    Destination::new(tile, 0).matrix(0, [dense[0], one], span.len()),
                    a,
                    b,
                    false,
                );
                let tile = Matrix::new(Elements::of(tile), (formed.start - span.start) as isize, dense, 1);
                c.matrix(c_offset, [c_m, c_n.fill(&self.n.runs[C], formed)], 1).take(tile, add);
            }
        }
    }
}

/// Cuts a range into at most `count` pieces, equal but for the last, whose lengths are multiples of `grain`.
pub(super) fn pieces(range: Range<usize>, count: usize, grain: usize) -> impl Iterator<Item = Range<usize>> {
    let len = range.len().div_ceil(count.max(1)).max(1).next_multiple_of(grain);
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}
