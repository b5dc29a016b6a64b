//! Grids of learnt values, which a point's coordinates look up.

use super::{Attribute, Builder, Value};
use crate::base::bits::BitDepth;
use crate::graph::grid::{self, Interpolation, Lattice};
use crate::model::initial::uniform;
use crate::model::onnx::proto::AttributeProto;

/// The settings of a multiresolution hash grid (Müller et al. 2022). Start from [`HashGrid::new`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HashGrid {
    /// The number of grids; 16 by default. Their resolutions grow by a constant factor.
    pub levels: usize,
    /// Cells along each axis of the first grid; 16 by default.
    pub coarsest: usize,
    /// Cells along each axis of the last grid, or of the only one.
    pub finest: usize,
    /// Where the axes differ: the last grid's cells along each. The other grids keep those proportions, rounded up.
    pub axes: Vec<usize>,
    /// Whether each grid has half the cells of the next, rounded down as mip levels are. `coarsest` then plays no part.
    pub halves: bool,
    /// Values in an entry; 2 by default.
    pub features: usize,
    /// The most entries of a level, a power of two; 2¹⁵ by default. A finer level is as `kind` says.
    pub table_size: usize,
    /// `Hashed` by default.
    pub kind: GridKind,
    /// `Linear` by default.
    pub interpolation: Interpolation,
    /// Whether the grid repeats beyond 0 and 1, with no seam.
    pub wraps: bool,
    /// Whether the entries lie in the middle of the cells, as a texture's do, and not at their corners.
    pub centred: bool,
    /// Rounds each value to so many bits (1, 2, 4 or 8) from −1 to 1, in training too, so that an export can pack them.
    pub bits: Option<u32>,
}

/// What a level of a [`HashGrid`] does when it has more vertices than its table has entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GridKind {
    /// It hashes them.
    #[default]
    Hashed,
    /// It has an entry for each all the same. `table_size` plays no part.
    Dense,
    /// It repeats the largest square or cube of vertices that fits the table.
    Tiled,
}

impl HashGrid {
    /// The default grid, up to this resolution.
    pub fn new(finest: usize) -> Self {
        Self {
            levels: 16,
            coarsest: finest.min(16),
            finest,
            axes: Vec::new(),
            halves: false,
            features: 2,
            table_size: 1 << 15,
            kind: GridKind::Hashed,
            interpolation: Interpolation::Linear,
            wraps: false,
            centred: false,
            bits: None,
        }
    }

    /// One that is laid out as a texture of this size is: dense and centred, with `levels` that halve.
    pub fn texture(size: &[usize], levels: usize, features: usize) -> Self {
        let finest = size.iter().copied().max().unwrap_or(0);
        let (kind, axes) = (GridKind::Dense, size.to_vec());
        Self { levels, axes, features, kind, halves: true, centred: true, ..Self::new(finest) }
    }

    fn lattice(&self, dims: usize) -> Result<Lattice, String> {
        let table_size = if self.kind == GridKind::Dense { grid::MOST_ENTRIES } else { self.table_size };
        // The half keeps an exact root from being rounded down.
        let side = (table_size as f64 + 0.5).powf(1.0 / dims as f64) as usize;
        Ok(Lattice {
            table_size,
            tile: (self.kind == GridKind::Tiled).then_some(side),
            interpolation: self.interpolation,
            wraps: self.wraps,
            centred: self.centred,
            bits: self.bits.map(|bits| BitDepth::new(bits.into())).transpose()?,
        })
    }

    /// Each level's cells along each axis.
    fn cells(&self, dims: usize) -> Vec<Vec<usize>> {
        let growth = (self.finest as f64 / self.coarsest as f64).ln() / (self.levels as f64 - 1.0);
        let finest = if self.axes.is_empty() { vec![self.finest; dims] } else { self.axes.clone() };
        let level = |level: usize| {
            if self.halves {
                let half = |len: usize, _| if len > 1 { len / 2 } else { len };
                return finest.iter().map(|&len| (level + 1..self.levels).fold(len, half)).collect();
            }
            let resolution = match self.levels {
                1 => self.finest,
                _ => (self.coarsest as f64 * (growth * level as f64).exp()).round() as usize,
            };
            let share = |&len: &usize| {
                (len as u64).saturating_mul(resolution as u64).div_ceil(self.finest.max(1) as u64)
            };
            finest.iter().map(|len| share(len) as usize).collect()
        };
        (0..self.levels).map(level).collect()
    }

    /// The node's attributes, and the table's entries.
    fn laid_out(&self, dims: usize) -> Result<(Vec<AttributeProto>, usize), String> {
        if self.levels > grid::MOST_LEVELS {
            return Err(format!("a hash grid has 1 to {} levels, not {}", grid::MOST_LEVELS, self.levels));
        }
        let (lattice, cells) = (self.lattice(dims)?, self.cells(dims));
        if self.kind == GridKind::Dense
            && cells.iter().any(|level| lattice.vertices(level) > lattice.table_size)
        {
            let Self { finest, .. } = self;
            return Err(format!(
                "a dense grid of resolution {finest} has more than {} entries",
                lattice.table_size
            ));
        }
        let (_, entries) = grid::layout(dims, &cells, lattice)?;
        let attributes = [
            ("resolutions", Attribute::Ints(cells.concat().into_iter().map(|len| len as i64).collect())),
            ("table_size", Attribute::Int(lattice.table_size as i64)),
            ("tile", Attribute::Int(lattice.tile.unwrap_or(0) as i64)),
            ("interpolation", Attribute::Int(self.interpolation as i64)),
            ("per_axis", Attribute::Int(1)),
            ("wraps", Attribute::Int(self.wraps.into())),
            ("centred", Attribute::Int(self.centred.into())),
            ("bits", Attribute::Int(self.bits.unwrap_or(0).into())),
        ];
        Ok((attributes.iter().map(|(name, value)| value.named(name)).collect(), entries))
    }
}

impl Builder {
    /// Looks up points of 1 to 4 coordinates from 0 to 1; others are moved onto that range. Each level
    /// interpolates its entries, and the result has `levels × features` values. The entries
    /// are the parameter `name.table`, and start uniform within ±10⁻⁴.
    pub fn hash_grid(&mut self, name: &str, x: Value, settings: &HashGrid) -> Value {
        self.grid(name, "HashGrid", &[x], settings)
    }

    /// Like [`hash_grid`](Self::hash_grid), but each point reads only the level that is nearest to its one value of `mip`.
    /// Level 0 is the finest.
    pub fn mip_grid(&mut self, name: &str, x: Value, mip: Value, settings: &HashGrid) -> Value {
        self.grid(name, "MipGrid", &[x, mip], settings)
    }

    fn grid(&mut self, name: &str, operator: &str, inputs: &[Value], settings: &HashGrid) -> Value {
        let (attributes, entries) = match settings.laid_out(self.width(inputs[0])) {
            Ok(laid_out) => laid_out,
            Err(why) => return self.refuse(format!("\"{name}\": {why}")),
        };
        let draw = |random: &mut fastrand::Rng, count| uniform(random, count, 1e-4);
        let table = self.layer_parameter(&format!("{name}.table"), &[entries, settings.features], draw);
        self.node(name, operator, &[&[inputs[0], table], &inputs[1..]].concat(), attributes)
    }
}
