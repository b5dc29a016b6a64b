//! Takes a part of a product through the caches, a block at a time.
//!
//! A block of B stays in the second cache while the rows of A pass by, [`ROWS`] at a time.

use std::ops::Range;

use super::finish::PlaceInC;
use super::matrix::{Destination, Matrix, Offsets, offset_of};
use super::packing::Packing;
use super::places::{Aligned, Elements, LINE};
use super::product::{A, B, C, Portion, Product, ROWS, pieces};
use super::relay::OPERANDS;
use super::tile::{Ending, Panel};

/// The most elements of B in a block.
const BLOCK: usize = 1 << 17;

/// What a thread keeps from product to product.
#[derive(Default)]
pub(super) struct Buffers {
    b_block: Aligned,
    packing: Packing,
    a: RowsOfA,
    c: RowsOfC,
}

/// The present rows of A, in place or copied.
#[derive(Default)]
struct RowsOfA {
    copy: Aligned,
    rows: Offsets,
    terms: Offsets,
    /// Those two in the copy.
    copied: [Offsets; 2],
}

/// The present rows of C. Results that tiles cannot write in place pass through `dense`.
#[derive(Default)]
struct RowsOfC {
    rows: Offsets,
    columns: Offsets,
    dense: Aligned,
    dense_rows: Offsets,
    dense_columns: Offsets,
    /// A single zero.
    origin: Offsets,
}

/// A product with its operands, for a batch of so many rows.
pub(super) struct Multiplication<'a> {
    pub product: &'a Product,
    pub sources: &'a [Elements<'a>],
    /// What [`Product::pack_all`] has made.
    pub packed: Option<&'a [f32]>,
    pub rows: usize,
    /// Whether it adds to what C holds.
    pub adds: bool,
}

impl Multiplication<'_> {
    pub fn run(&self, part: &Portion, c: &mut Destination, buffers: &mut Buffers) {
        let product = self.product;
        let [a, b] = product.reads.map(|read| self.sources[read]);
        let whole = product.whole(self.rows);
        let in_place = product.reads_b_in_place(b);
        let grain = a.coded.or(b.coded).map_or(1, |coded| coded.array.encoding().block_len());
        let depths = || pieces(part.k.clone(), part.k.len().div_ceil(product.unit.depth()), grain);
        let deepest = depths().next().map_or(1, |k| k.len());
        let widths = || pieces(part.n.clone(), part.n.len().div_ceil(BLOCK / (product.panel * deepest)), 1);
        for (g, n) in part.g.clone().flat_map(|g| widths().map(move |n| (g, n))) {
            for k in depths() {
                let len = product.panel * k.len();
                let packs = self.packed.is_none() && !in_place;
                let b_block = buffers.b_block.room(if packs { n.len() * len } else { 0 });
                if packs {
                    product.pack(b, (g, n.clone(), k.clone()), self.rows, b_block, &mut buffers.packing);
                }
                let panel_of = |panel: usize, width: usize| match self.packed {
                    _ if in_place => {
                        let pitch = product.k.inner(B).1;
                        let at =
                            product.start(B, g) + k.start as isize * pitch + (panel * product.panel) as isize;
                        let pitch = pitch as usize;
                        Panel { values: b.get(at, (k.len() - 1) * pitch + width), width, pitch }
                    }
                    Some(all) => {
                        let at =
                            (g * whole.n.len() + panel) * product.panel * whole.k.len() + k.start * width;
                        Panel { values: &all[at..], width, pitch: width }
                    }
                    None => Panel { values: &b_block[(panel - n.start) * len..], width, pitch: width },
                };
                let block = Portion { g: g..g + 1, m: part.m.clone(), n: n.clone(), k: k.clone() };
                self.run_block(&block, &part.k, &panel_of, c, (&mut buffers.a, &mut buffers.c));
            }
        }
    }

    /// Takes the rows of `block` through its panels of B. It has some of these terms.
    fn run_block<'b>(
        &self,
        block: &Portion,
        terms: &Range<usize>,
        panel_of: &dyn Fn(usize, usize) -> Panel<'b>,
        c: &mut Destination,
        (of_a, of_c): (&mut RowsOfA, &mut RowsOfC),
    ) {
        let product = self.product;
        let c_start = product.start(C, block.g.start);
        let is_first = block.k.start == terms.start;
        let is_last = block.k.end == terms.end;
        let adds_to_c = self.adds || !is_first;
        let finish = product.finish.as_ref().filter(|_| is_last);
        // If `dense` can hold all of the block's results, their sums are completed there, and move only once.
        let results = block.m.len() * block.n.len() * product.panel;
        let gathers = block.k != *terms && results <= BLOCK && !product.writes_in_place();
        let dense = of_c.dense.room(if gathers { results } else { ROWS * product.panel });
        let origin = of_c.origin.evenly(1, 0);

        for m in pieces(block.m.clone(), block.m.len().div_ceil(ROWS), 24) {
            let (a, a_start, a_tables) = self.rows_of_a(block, m.clone(), of_a);
            let c_rows = of_c.rows.fill(&product.m.runs[C], m.clone());
            for panel in block.n.clone() {
                let (formed, span) = product.columns(panel, self.rows);
                let width = span.len();
                let b = panel_of(panel, width);
                let a = match product.lanewise {
                    true => Matrix::new(a, a_start + span.start as isize, a_tables, width),
                    false => Matrix::new(a, a_start, a_tables, 1),
                };
                if formed == span && product.lies_together_in_c(&formed) {
                    let column = offset_of(&product.n.runs[C], formed.start);
                    let place = PlaceInC { start: c_start, column, width, tables: [c_rows, origin] };
                    let mut others = [a; OPERANDS];
                    let finish = finish.map(|finish| finish.at(&place, self.sources, &mut others));
                    let ending = Ending { adds: adds_to_c, finish };
                    product.unit.multiply(c.matrix(c_start + column, place.tables, width), a, b, ending);
                    continue;
                }

                let earlier_rows = (panel - block.n.start) * block.m.len() + m.start - block.m.start;
                let sums = &mut dense[if gathers { earlier_rows * product.panel } else { 0 }..];
                let dense_rows = of_c.dense_rows.evenly(m.len(), width);
                let ending = Ending { adds: gathers && !is_first, finish: None };
                let mut in_dense = Destination::new(sums, 0);
                product.unit.multiply(in_dense.matrix(0, [dense_rows, origin], width), a, b, ending);
                if gathers && !is_last {
                    continue;
                }
                let tables = [dense_rows, of_c.dense_columns.evenly(formed.len(), 1)];
                let sums = Matrix::new(Elements::of(sums), (formed.start - span.start) as isize, tables, 1);
                let c_columns = of_c.columns.fill(&product.n.runs[C], formed);
                let adds = if gathers { self.adds } else { adds_to_c };
                c.matrix(c_start, [c_rows, c_columns], 1).take(sums, adds);
            }
        }
    }

    /// Some rows of A for a block: their elements, the start of those, and the tables of their rows and terms.
    fn rows_of_a<'b>(
        &'b self,
        block: &Portion,
        m: Range<usize>,
        RowsOfA { copy, rows, terms, copied }: &'b mut RowsOfA,
    ) -> (Elements<'b>, isize, [&'b Offsets; 2]) {
        let product = self.product;
        let a = self.sources[product.reads[A]];
        let start = product.start(A, block.g.start);
        rows.fill(&product.m.runs[A], m.clone());
        if a.coded.is_some() || m.start == block.m.start {
            terms.fill(&product.k.runs[A], block.k.clone());
        }
        if let Some(coded) = a.coded {
            return (coded.matrix(start, [rows, terms], copy), 0, [rows, terms]);
        }
        if !product.copies_a(block.n.len() * product.panel) {
            return (a, start, [rows, terms]);
        }
        let height = product.unit.height(product.panel);
        let count = m.len().div_ceil(height);
        let pitch = (height * block.k.len()).next_multiple_of(LINE) | LINE;
        let [strip_rows, strip_terms] = copied;
        let strip_rows = strip_rows.fill(&[(count, pitch as isize), (height, 1)], 0..m.len());
        let tables = [strip_rows, strip_terms.evenly(block.k.len(), height)];
        let copy = copy.room(count * pitch);
        Destination::new(copy, 0).matrix(0, tables, 1).take(Matrix::new(a, start, [rows, terms], 1), false);
        (Elements::of(copy), 0, tables)
    }
}
