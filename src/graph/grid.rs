//! The layout of a multiresolution hash grid (Müller et al. 2022, arXiv 2201.05989).
//!
//! A level of resolution N has N + 1 vertices along each axis. It has one entry for each vertex if
//! they fit its table, and hashes them otherwise. All levels' entries lie in one parameter.

use crate::base::Array;

/// Entries are numbered in `f32`, which is exact up to here.
const MOST_ENTRIES: usize = 1 << 24;
/// Finer than this, `f32` has too few digits left for a place within a cell.
const FINEST: usize = 1 << 20;
pub(crate) const MOST_LEVELS: usize = 128;

/// Each level's resolution and first entry, and the count of all entries.
pub(crate) fn layout(
    dims: usize,
    resolutions: &[usize],
    table_size: usize,
) -> Result<(Array, usize), String> {
    if !(2..=3).contains(&dims) {
        return Err(format!("a hash grid takes points of 2 or 3 coordinates, not {dims}"));
    }
    if !table_size.is_power_of_two() || table_size > MOST_ENTRIES {
        return Err(format!("a hash grid's table size must be a power of two up to 2²⁴, not {table_size}"));
    }
    if !(1..=MOST_LEVELS).contains(&resolutions.len()) {
        return Err(format!("a hash grid has 1 to {MOST_LEVELS} levels, not {}", resolutions.len()));
    }
    let (mut levels, mut entries) = (Vec::new(), 0);
    for &resolution in resolutions {
        if !(1..=FINEST).contains(&resolution) {
            return Err(format!("a hash grid's resolution must be from 1 to {FINEST}, not {resolution}"));
        }
        levels.extend([resolution as f32, entries as f32]);
        entries += (resolution + 1).saturating_pow(dims as u32).min(table_size);
    }
    if entries > MOST_ENTRIES {
        return Err(format!("the hash grid has {entries} entries; the limit is {MOST_ENTRIES}"));
    }
    Ok((Array::from_fn([resolutions.len(), 2], |at| levels[at]), entries))
}
