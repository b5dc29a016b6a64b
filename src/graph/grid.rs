//! The layout of a multiresolution hash grid (Müller et al. 2022, arXiv 2201.05989).
//!
//! A level has one entry for each vertex if they fit its table, and otherwise hashes them or repeats a tile. All
//! levels' entries lie in one parameter.

use std::collections::BTreeMap;

use super::{Graph, NodeId, Op};
use crate::base::Array;
use crate::base::bits::BitDepth;

/// Entries are numbered in `f32`, which is exact up to here.
pub(crate) const MOST_ENTRIES: usize = 1 << 24;
/// Finer than this, `f32` has too few digits left for a place within a cell.
const FINEST: usize = 1 << 20;
pub(crate) const MOST_LEVELS: usize = 128;
pub(crate) const MOST_COORDINATES: usize = 4;

/// How a [`HashGrid`](crate::HashGrid) blends the entries around a point.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interpolation {
    /// Linearly along each axis.
    #[default]
    Linear = 0,
    /// By 3t² − 2t³ along each axis, so that the slope has no jumps.
    Smoothstep = 1,
    /// The nearest vertex alone. The point gets a gradient of 0.
    Nearest = 2,
    /// Not at all: the entries at the cell's corners follow each other, with the first coordinate changing slowest.
    /// The point gets a gradient of 0.
    Corners = 3,
}

/// What all levels of a grid have in common.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Lattice {
    pub table_size: usize,
    /// If so, a fine level repeats a tile with this many vertices along each axis, and does not hash.
    pub tile: Option<usize>,
    pub interpolation: Interpolation,
    /// Whether the vertex after the last is the first.
    pub wraps: bool,
    /// Whether the vertices lie in the middle of the cells, as texels do.
    pub centred: bool,
    pub bits: Option<BitDepth>,
}

impl Lattice {
    /// The vertices that an axis has beyond its cells.
    pub fn spare_vertices(&self) -> usize {
        usize::from(!self.wraps && !self.centred)
    }

    /// Those of a level with so many cells along each axis.
    pub fn vertices(&self, cells: &[usize]) -> usize {
        cells.iter().fold(1, |all, &len| all.saturating_mul(len.saturating_add(self.spare_vertices())))
    }

    /// The values that a level gives for a point, from entries with so many features.
    pub fn width(&self, dims: usize, features: usize) -> usize {
        if self.interpolation == Interpolation::Corners { features << dims } else { features }
    }
}

/// One level of a grid.
pub(crate) struct Level {
    /// Along each axis.
    pub cells: Vec<usize>,
    pub first_entry: usize,
}

impl Level {
    /// Reads what [`layout`] gives.
    pub fn all(levels: &Array) -> Vec<Self> {
        let level = |row: &[f32]| {
            let (first, cells) = row.split_last().expect("a level has its first entry");
            Self { cells: cells.iter().map(|&len| len as usize).collect(), first_entry: *first as usize }
        };
        levels.values().chunks(levels.shape()[1]).map(level).collect()
    }
}

/// A row for each level, with its `cells` along each axis and then its first entry; and the count of all entries.
pub(crate) fn layout(dims: usize, cells: &[Vec<usize>], lattice: Lattice) -> Result<(Array, usize), String> {
    let Lattice { table_size, tile, .. } = lattice;
    if !(1..=MOST_COORDINATES).contains(&dims) {
        return Err(format!("a hash grid takes points of 1 to {MOST_COORDINATES} coordinates, not {dims}"));
    }
    let volume = |side: usize| side.saturating_pow(dims as u32);
    if let Some(side) = tile.filter(|&side| volume(side) > table_size) {
        return Err(format!(
            "a tile of {side} vertices along each axis does not fit a table of {table_size}"
        ));
    }
    if !table_size.is_power_of_two() || table_size > MOST_ENTRIES {
        return Err(format!("a hash grid's table size must be a power of two up to 2²⁴, not {table_size}"));
    }
    if !(1..=MOST_LEVELS).contains(&cells.len()) {
        return Err(format!("a hash grid has 1 to {MOST_LEVELS} levels, not {}", cells.len()));
    }
    let mut levels = Vec::new();
    let mut entries = 0;
    for level in cells {
        if level.len() != dims {
            return Err(format!("the grid has {} axes, but its points have {dims} coordinates", level.len()));
        }
        if let Some(resolution) = level.iter().find(|resolution| !(1..=FINEST).contains(resolution)) {
            return Err(format!("a hash grid's resolution must be from 1 to {FINEST}, not {resolution}"));
        }
        levels.extend(level.iter().chain([&entries]).map(|&count| count as f32));
        entries += Some(lattice.vertices(level))
            .filter(|&all| all <= table_size)
            .unwrap_or(tile.map_or(table_size, volume));
    }
    if entries > MOST_ENTRIES {
        return Err(format!("the hash grid has {entries} entries; the limit is {MOST_ENTRIES}"));
    }
    Ok((Array::from_fn([cells.len(), dims + 1], |at| levels[at]), entries))
}

impl Graph {
    /// The parameters that are read only as the tables of grids with these bits.
    pub fn quantised_tables(&self) -> BTreeMap<NodeId, BitDepth> {
        let mut uses = BTreeMap::<NodeId, Option<BitDepth>>::new();
        for node in &self.nodes {
            for (number, &operand) in node.operands.iter().enumerate() {
                let bits =
                    if let (Op::HashGrid(lattice), 1) = (&node.op, number) { lattice.bits } else { None };
                if let Op::Parameter(_) = self.nodes[operand].op {
                    uses.entry(operand)
                        .and_modify(|known| *known = bits.filter(|_| *known == bits))
                        .or_insert(bits);
                }
            }
        }
        uses.into_iter().filter_map(|(node, bits)| Some((node, bits?))).collect()
    }
}
