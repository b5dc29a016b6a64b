//! The small dense matrices in which a thread keeps a tile of attention, and their products.

use std::ops::Range;

use crate::backend::cpu::matrix::{Destination, Matrix, Offsets};
use crate::backend::cpu::places::{Aligned, Elements, LINE};
use crate::backend::cpu::tile::{Ending, Panel, Unit};

/// A matrix in a tensor or in a sheet.
#[derive(Clone, Copy)]
pub(super) struct Strided<'a> {
    pub source: Elements<'a>,
    pub start: isize,
    pub shape: [usize; 2],
    pub strides: [isize; 2],
}

impl<'a> Strided<'a> {
    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    pub fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let [down, along] = self.strides;
        let start = self.start + rows.start as isize * down + columns.start as isize * along;
        Self { start, shape: [rows.len(), columns.len()], ..self }
    }

    pub fn rows(self, rows: Range<usize>) -> Self {
        self.part(rows, 0..self.shape[1])
    }

    fn matrix<'b>(self, tables: &'b mut [Offsets; 2]) -> Matrix<'b>
    where
        'a: 'b,
    {
        Matrix::new(self.source, self.start, filled(tables, self.shape, self.strides), 1)
    }

    /// Copies it to where `to` has a matrix with this start and these strides.
    pub fn store(self, to: &mut Destination, start: isize, strides: [isize; 2]) {
        let [mut own_tables, mut other_tables] = Default::default();
        let tables = filled(&mut other_tables, self.shape, strides);
        to.matrix(start, tables, 1).take(self.matrix(&mut own_tables), false);
    }
}

fn filled([rows, columns]: &mut [Offsets; 2], shape: [usize; 2], strides: [isize; 2]) -> [&Offsets; 2] {
    let [height, width] = shape;
    [rows.fill(&[(height, strides[0])], 0..height), columns.fill(&[(width, strides[1])], 0..width)]
}

/// Each row has room for whole vectors. What lies there past its end has no meaning.
pub(super) struct Sheet<'a> {
    pub values: &'a mut [f32],
    columns: usize,
    own_tables: [Offsets; 2],
    other_tables: [Offsets; 2],
}

impl<'a> Sheet<'a> {
    /// An odd number of cache lines, so that a column is spread over the cache's sets.
    pub const fn pitch(columns: usize) -> usize {
        columns.next_multiple_of(LINE) | LINE
    }

    pub fn over(values: &'a mut [f32], columns: usize) -> Self {
        Self { values, columns, own_tables: Default::default(), other_tables: Default::default() }
    }

    pub fn row(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * Self::pitch(self.columns)..][..self.columns]
    }

    pub fn all(&self) -> Strided<'_> {
        let pitch = Self::pitch(self.columns);
        let shape = [self.values.len() / pitch, self.columns];
        Strided { source: Elements::of(self.values), start: 0, shape, strides: [pitch as isize, 1] }
    }

    /// Copies a matrix to its first rows and columns.
    pub fn load(&mut self, from: Strided) {
        let tables = filled(&mut self.own_tables, from.shape, [Self::pitch(self.columns) as isize, 1]);
        Destination::new(self.values, 0)
            .matrix(0, tables, 1)
            .take(from.matrix(&mut self.other_tables), false);
    }

    /// Sets its first rows and columns to A · B. B must lie in a sheet, from a whole vector on.
    pub fn set_product(&mut self, a: Strided, b: Strided) {
        self.multiply(0, a, b, false);
    }

    /// Likewise adds A · B to its rows from `first` on.
    pub fn add_product(&mut self, first: usize, a: Strided, b: Strided) {
        self.multiply(first, a, b, true);
    }

    fn multiply(&mut self, first: usize, a: Strided, b: Strided, adds: bool) {
        let unit = Unit::here();
        let pitch = Self::pitch(self.columns);
        let tables = filled(&mut self.own_tables, [a.shape[0], 1], [pitch as isize, 0]);
        let a = a.matrix(&mut self.other_tables);
        let mut c = Destination::new(self.values, 0);
        let columns = b.shape[1].next_multiple_of(unit.lanes);
        let widest = unit.lanes * unit.vectors();
        for column in (0..columns).step_by(widest) {
            let width = widest.min(columns - column);
            let values = &b.source.values[b.start as usize + column..];
            let panel = Panel { values, width, pitch: b.strides[0] as usize };
            let c = c.matrix((first * pitch + column) as isize, tables, width);
            unit.multiply(c, a, panel, Ending { adds, finish: None });
        }
    }
}

/// Hands out sheets in memory that a thread keeps.
pub(super) struct Sheets<'a>(std::slice::IterMut<'a, Aligned>);

impl<'a> Sheets<'a> {
    pub fn new(memory: &'a mut Vec<Aligned>, most: usize) -> Self {
        memory.resize_with(memory.len().max(most), Aligned::default);
        Self(memory.iter_mut())
    }

    /// With whatever values it had.
    pub fn take(&mut self, rows: usize, columns: usize) -> Sheet<'a> {
        let memory = self.0.next().expect("the sheets were counted");
        Sheet::over(memory.room(rows * Sheet::pitch(columns)), columns)
    }
}
