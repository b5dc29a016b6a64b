//! Grids as textures, which the hardware filters for an exported function.

use half::f16;
use wgpu::{AddressMode, FilterMode, TextureFormat};

use crate::base::{Array, Error, Result};
use crate::graph::grid::{Interpolation, Lattice, Level};
use crate::graph::{Graph, Input, NodeId, Op};
use crate::program::SlotId;

/// Up to four features of a grid: of one level, or of all as mip levels. It is bound in the weights' group.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GridTexture {
    /// The texture's binding. Its sampler has the next.
    pub binding: u32,
    /// The texels of mip level 0.
    pub size: wgpu::Extent3d,
    /// 2-D or 3-D, as the grid is.
    pub dimension: wgpu::TextureDimension,
    /// How many levels `bytes` has.
    pub mip_levels: u32,
    /// `Rgba8Unorm` for a quantised grid, and otherwise `Rgba16Float`.
    pub format: TextureFormat,
    /// The mip levels one after another, with no padding, as `create_texture_with_data` takes them.
    pub bytes: Vec<u8>,
    /// The sampler's, along every axis.
    pub address_mode: AddressMode,
    /// The sampler's, for magnifying and minifying.
    pub filter: FilterMode,
}

/// A grid that textures can stand for.
pub(super) struct Sampled {
    node: NodeId,
    /// The node of its points, and that of their levels if it has mips.
    pub points: Vec<NodeId>,
    pub table: NodeId,
    entries: Array,
    lattice: Lattice,
    levels: Vec<Level>,
}

/// The part of an exported function that samples.
#[derive(Default)]
pub(super) struct Sampling {
    pub declarations: Vec<String>,
    pub statements: String,
    pub textures: Vec<GridTexture>,
}

impl Sampled {
    /// Fails if there is none, with the reason for the first grid.
    pub fn all(graph: &Graph) -> Result<Vec<Self>> {
        let mut all = Vec::<Self>::new();
        let mut reason = None;
        for (node, named) in graph.nodes.iter().enumerate() {
            let Op::HashGrid(lattice) = named.op else { continue };
            match Self::new(graph, node, lattice, &all) {
                Ok(grid) => all.push(grid),
                Err(why) => _ = reason.get_or_insert(format!("\"{}\" {why}", named.name)),
            }
        }
        let reason = reason.unwrap_or("the model has none".to_owned());
        if all.is_empty() {
            Err(Error::Options(format!("no grid can become a texture: {reason}")))
        } else {
            Ok(all)
        }
    }

    fn new(graph: &Graph, node: NodeId, lattice: Lattice, earlier: &[Self]) -> Result<Self, &'static str> {
        let require = |holds: bool, why| if holds { Ok(()) } else { Err(why) };
        let [x, table, levels, ref mip @ ..] = graph.nodes[node].operands[..] else {
            unreachable!("it has its operands")
        };
        let (Op::Parameter(number), Op::Constant(levels)) = (&graph.nodes[table].op, &graph.nodes[levels].op)
        else {
            return Err("has a table that is computed");
        };
        let levels = Level::all(levels);
        require(
            matches!(graph.nodes[x].shape[..], [1, 2 | 3]),
            "does not take one point of 2 or 3 coordinates",
        )?;
        require(
            levels.iter().all(|level| lattice.vertices(&level.cells) <= lattice.table_size),
            "is not dense",
        )?;
        let is_filter = matches!(lattice.interpolation, Interpolation::Linear | Interpolation::Nearest);
        require(is_filter, "is interpolated in a way that a sampler lacks")?;
        let halves = |pair: &[Level]| {
            pair[0].cells.iter().zip(&pair[1].cells).all(|(&small, &large)| small == (large / 2).max(1))
        };
        let is_chain =
            lattice.centred && levels.windows(2).all(|pair| halves(pair) && pair[0].cells != pair[1].cells);
        require(mip.is_empty() || is_chain, "has mip levels that are not centred, or that do not halve")?;
        let ancestors = graph.ancestors(node);
        require(
            earlier.iter().all(|grid| !ancestors.contains(&grid.node)),
            "takes its points from another grid",
        )?;
        let entries = graph.parameters[*number].values.clone();
        Ok(Self { node, points: [&[x], mip].concat(), table, entries, lattice, levels })
    }

    /// The graph with a further input in place of each of these grids.
    pub fn as_inputs(graph: &Graph, grids: &[Self]) -> Graph {
        let mut graph = graph.clone();
        for &Self { node, .. } in grids {
            graph.nodes[node].op = Op::Input(graph.nodes[node].shape.clone());
            graph.nodes[node].operands.clear();
            graph.inputs.push(Input { node, whole: None, has_rows: true, has_lengths: false });
        }
        graph
    }

    /// The texture for up to four features from `first` on, with these levels, the finest last.
    fn texture(&self, levels: &[Level], first: usize, binding: u32) -> Result<GridTexture> {
        let features = self.entries.shape()[1];
        let mut bytes = Vec::new();
        for level in levels.iter().rev() {
            let entries = self.entries.values().chunks(features).skip(level.first_entry);
            for entry in entries.take(self.lattice.vertices(&level.cells)) {
                for value in (first..first + 4).map(|feature| entry.get(feature).copied().unwrap_or(0.0)) {
                    match (self.lattice.bits, f16::from_f32(value)) {
                        (Some(bits), _) => bytes.push(bits.code(value) * (255 / bits.code(1.0))),
                        (None, half) if half.is_finite() => bytes.extend(half.to_le_bytes()),
                        _ => {
                            return Err(Error::Limit(format!(
                                "a grid has the value {value}, which f16 cannot hold"
                            )));
                        }
                    }
                }
            }
        }
        let cells = &levels[levels.len() - 1].cells;
        let side =
            |axis: usize| cells.get(axis).map_or(1, |len| (len + self.lattice.spare_vertices()) as u32);
        let is_linear = self.lattice.interpolation == Interpolation::Linear;
        Ok(GridTexture {
            binding,
            size: wgpu::Extent3d { width: side(0), height: side(1), depth_or_array_layers: side(2) },
            dimension: if cells.len() == 2 { wgpu::TextureDimension::D2 } else { wgpu::TextureDimension::D3 },
            mip_levels: levels.len() as u32,
            format: self.lattice.bits.map_or(TextureFormat::Rgba16Float, |_| TextureFormat::Rgba8Unorm),
            bytes,
            address_mode: if self.lattice.wraps { AddressMode::Repeat } else { AddressMode::ClampToEdge },
            filter: if is_linear { FilterMode::Linear } else { FilterMode::Nearest },
        })
    }

    /// The texture coordinates of the point in this slot. A sampler has its texels in the middle of equal cells.
    fn coordinates(&self, level: &Level, slot: SlotId) -> String {
        let along = |(axis, &cells): (usize, &usize)| match self.lattice.centred {
            true => format!("slot{slot}[{axis}]"),
            false => format!(
                "(slot{slot}[{axis}] * {cells}.0 + 0.5) / {}.0",
                cells + self.lattice.spare_vertices()
            ),
        };
        format!(
            "vec{}f({})",
            level.cells.len(),
            Vec::from_iter(level.cells.iter().enumerate().map(along)).join(", ")
        )
    }
}

/// Samples each grid at the slots of its [points](Sampled::points), into its slot of `results`. The textures are bound
/// after the weights.
pub(super) fn shader(
    grids: &[Sampled],
    mut points: &[SlotId],
    results: &[SlotId],
    (group, weights): (u32, u32),
) -> Result<Sampling> {
    let mut all = Sampling::default();
    for (grid, result) in grids.iter().zip(results) {
        let own = points.split_off(..grid.points.len()).expect("each point has a slot");
        let mip = own.get(1).map(|slot| format!("{}.0 - slot{slot}[0]", grid.levels.len() - 1));
        let features = grid.entries.shape()[1];
        // A texel's 0 and 1 stand for the first step and the last.
        let rescaled = grid.lattice.bits.map_or(String::new(), |bits| {
            format!(" * {:?} + {:?}", 2.0 * bits.value(bits.code(1.0)), bits.value(0))
        });
        for (at, levels) in grid.levels.chunks(if mip.is_some() { grid.levels.len() } else { 1 }).enumerate()
        {
            for first in (0..features).step_by(4) {
                let n = all.textures.len();
                let binding = weights.saturating_add(1 + 2 * n as u32);
                let dims = levels[0].cells.len();
                all.declarations.extend([
                    format!("@group({group}) @binding({binding}) var texture{n}: texture_{dims}d<f32>;"),
                    format!(
                        "@group({group}) @binding({}) var sampler{n}: sampler;",
                        binding.saturating_add(1)
                    ),
                ]);
                let (place, mip) = (grid.coordinates(&levels[0], own[0]), mip.as_deref().unwrap_or("0.0"));
                all.statements += &format!(
                    "let texel{n} = textureSampleLevel(texture{n}, sampler{n}, {place}, {mip}){rescaled};\n"
                );
                for feature in first..features.min(first + 4) {
                    all.statements += &format!(
                        "slot{result}[{}] = texel{n}[{}];\n",
                        at * features + feature,
                        feature - first
                    );
                }
                all.textures.push(grid.texture(levels, first, binding)?);
            }
        }
    }
    Ok(all)
}
