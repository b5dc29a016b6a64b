//! The element-wise loop after a product, such as a bias and ReLU, which its tiles apply while they are in registers.

use super::matrix::{Matrix, Offsets};
use super::places::Elements;
use super::product::Product;
use super::relay::Relay;
use crate::program::formula::Step;
use crate::program::{Instr, View};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Finish {
    /// It starts from the product's result.
    relay: Relay,
    /// The relay's other operands.
    operands: Vec<FinishOperand>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum FinishOperand {
    /// Its bits, for each column of a tile.
    Constant(Vec<u32>),
    /// The product's read of this number. From `offset` on, it lies as the results do, or as one row of them does.
    Read { number: usize, offset: isize, has_rows: bool },
}

/// Some rows of a panel of C: where their matrix starts, their first column's offset, and the tables of their rows and
/// of a single zero.
pub(super) struct PlaceInC<'a> {
    pub start: isize,
    pub column: isize,
    pub width: usize,
    pub tables: [&'a Offsets; 2],
}

impl Finish {
    /// The relay, and its other operands for the tiles at `place`, which it puts in `room`.
    #[inline]
    pub fn at<'a, 'b>(
        &'a self,
        place: &PlaceInC<'a>,
        sources: &[Elements<'a>],
        room: &'b mut [Matrix<'a>],
    ) -> (&'a Relay, &'b [Matrix<'a>]) {
        let PlaceInC { start, column, width, tables: [c_rows, origin] } = *place;
        for (matrix, operand) in room.iter_mut().zip(&self.operands) {
            let (source, first, rows) = match *operand {
                FinishOperand::Constant(ref bits) => (Elements::of(bytemuck::cast_slice(bits)), 0, origin),
                FinishOperand::Read { number, offset, has_rows: true } => {
                    (sources[number], offset + start + column, c_rows)
                }
                FinishOperand::Read { number, offset, .. } => (sources[number], offset + column, origin),
            };
            *matrix = Matrix::new(source, first, [rows, origin], width);
        }
        (&self.relay, &room[..self.operands.len()])
    }

    /// `map` as the finish of `instr`, which `product` runs. Also gives `instr` with the result and the other reads of
    /// `map`, which says what the two together touch.
    pub fn of(instr: &Instr, product: &Product, map: &Instr) -> Option<(Instr, Self)> {
        // With only one row, a view would not tell how it goes from row to row.
        let kept = &instr.dims_for(2)[..instr.kept];
        let number = map.reads.iter().position(|read| read.tensor == Some(instr.out))?;
        let is_alike = !map.folds() && map.extent(0..map.kept) == instr.extent(0..instr.kept);
        if !(is_alike && map.reads[number].is_in_order(&map.dims) && product.writes_in_place()) {
            return None;
        }
        let steps = &map.formula.steps;
        let start = steps.iter().position(|&step| step == Step::Operand(number))?;
        let relay = Relay::between(steps, start, steps.len() - 1)?;

        let all_rows = instr.result().at.strides;
        let along_row = |axis: usize| if product.n.axes.contains(&axis) { all_rows[axis] } else { 0 };
        let one_row = Vec::from_iter((0..all_rows.len()).map(along_row));
        let mut both = Instr { out: map.out, ..instr.clone() };
        let mut operand_of = |&step: &usize| match steps[step] {
            Step::Constant(bits) => {
                Some(FinishOperand::Constant(vec![(f64::from_bits(bits) as f32).to_bits(); product.panel]))
            }
            Step::Operand(number) => {
                let view = View { dims: map.dims_for(2), read: map.reads[number].clone() };
                let mut read = view.reshaped(kept)?.read;
                read.at.strides.resize(instr.dims.len(), 0);
                let has_rows = read.at.strides == all_rows;
                let is_plain =
                    read.guards.is_empty() && read.tensor.is_some_and(|tensor| tensor != instr.out);
                if !is_plain || !has_rows && read.at.strides != one_row {
                    return None;
                }
                let operand =
                    FinishOperand::Read { number: both.reads.len(), offset: read.at.offset, has_rows };
                both.reads.push(read);
                Some(operand)
            }
            _ => None,
        };
        let operands = relay.operands[1..].iter().map(&mut operand_of).collect::<Option<_>>()?;
        Some((both, Self { relay, operands }))
    }
}
