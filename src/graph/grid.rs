//! The layout of a multiresolution hash grid (Müller et al. 2022, arXiv 2201.05989).
//!
//! A level of resolution N has N + 1 vertices along each axis. It has one entry for each vertex if they fit its
//! table, and otherwise hashes them or repeats a tile. All levels' entries lie in one parameter.

use crate::base::Array;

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
}

/// What all levels of a grid have in common.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Lattice {
    pub table_size: usize,
    /// If so, a fine level repeats a tile with this many vertices along each axis, and does not hash.
    pub tile: Option<usize>,
    pub interpolation: Interpolation,
}

/// Each level's resolution and first entry, and the count of all entries.
pub(crate) fn layout(dims: usize, resolutions: &[usize], lattice: Lattice) -> Result<(Array, usize), String> {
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
    if !(1..=MOST_LEVELS).contains(&resolutions.len()) {
        return Err(format!("a hash grid has 1 to {MOST_LEVELS} levels, not {}", resolutions.len()));
    }
    let mut levels = Vec::new();
    let mut entries = 0;
    for &resolution in resolutions {
        if !(1..=FINEST).contains(&resolution) {
            return Err(format!("a hash grid's resolution must be from 1 to {FINEST}, not {resolution}"));
        }
        levels.extend([resolution as f32, entries as f32]);
        entries += Some(volume(resolution + 1))
            .filter(|&all| all <= table_size)
            .unwrap_or(tile.map_or(table_size, volume));
    }
    if entries > MOST_ENTRIES {
        return Err(format!("the hash grid has {entries} entries; the limit is {MOST_ENTRIES}"));
    }
    Ok((Array::from_fn([resolutions.len(), 2], |at| levels[at]), entries))
}
