//! The network of a compressed texture: quantised grids at the picture's resolution and below, under two small layers.
//! It follows Vaidyanathan et al. 2023 (arXiv 2305.17105), with a finest grid of a few bits for every texel.

use crate::base::{Array, Error, Result};
use crate::graph::grid::{Interpolation, MOST_ENTRIES};
use crate::model::Model;
use crate::model::builder::{Builder, HashGrid, Value, scalar};

/// The texels along an entry of each grid.
const SCALES: [usize; 6] = [1, 2, 4, 8, 16, 32];
const MOST_FEATURES: usize = 8;
/// The hidden layers' widths to choose from.
const WIDTHS: [usize; 7] = [64, 48, 32, 24, 16, 8, 4];

/// What a texture's network has to give.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub size: [usize; 2],
    pub levels: usize,
    pub channels: usize,
}

#[derive(Clone, Copy)]
struct Latents {
    scale: usize,
    features: usize,
    bits: usize,
}

/// A mip level's size.
pub(super) fn halved(size: [usize; 2], level: usize) -> [usize; 2] {
    size.map(|len| (len >> level).max(1))
}

impl Extent {
    fn cells(self, scale: usize) -> [usize; 2] {
        self.size.map(|len| len.div_ceil(scale))
    }

    /// Those of a grid at this scale, in all levels. At the scale 1 they are the texels.
    pub fn entries(self, scale: usize) -> usize {
        (0..self.levels).map(|level| halved(self.cells(scale), level).iter().product::<usize>()).sum()
    }

    /// Shares so many bits out. Each grid takes a little over half of what the finer ones leave.
    fn latents(self, mut room: usize) -> Vec<Latents> {
        let mut all = Vec::new();
        for scale in SCALES.into_iter().filter(|&scale| self.entries(scale) <= MOST_ENTRIES) {
            let entries = self.entries(scale);
            // A table is padded to 64 bits.
            let most = room.saturating_sub(64) / entries;
            let share = 0.6 * room as f64 / entries as f64;
            // Several coarse values serve a network better than one fine one.
            let bits = match share {
                ..9.0 => 2,
                ..36.0 => 4,
                _ => 8,
            };
            let features = ((share / bits as f64).round() as usize).min(most / bits).min(MOST_FEATURES);
            if features > 0 && share >= 2.0 {
                room -= (entries * features * bits).next_multiple_of(64);
                all.push(Latents { scale, features, bits });
            }
        }
        all
    }

    /// The best network whose packed weights take up to `bytes`.
    pub fn network(self, bytes: usize, seed: u64) -> Result<Model> {
        let widest = if self.channels > 4 { 64 } else { 32 };
        let mut least = 0;
        for width in WIDTHS.into_iter().filter(|&width| width <= widest) {
            // The layers' size depends on the grids, so they get more room until they fit it.
            let mut layers = 0;
            let latents = loop {
                let latents = self.latents((8 * bytes).saturating_sub(layers));
                let inputs = self.inputs(&latents);
                let shapes = [[inputs, width], [width, width], [width, self.channels]];
                let halves = shapes.map(|[inputs, outputs]| inputs * outputs + outputs.next_multiple_of(4));
                match 16 * halves.iter().sum::<usize>() {
                    needed if needed <= layers => break latents,
                    needed => layers = needed,
                }
            };
            least = layers / 4;
            let share = if width == WIDTHS[WIDTHS.len() - 1] { 0.5 } else { 0.1 };
            if layers as f64 <= share * (8 * bytes) as f64 && !latents.is_empty() {
                return self.build(&latents, width, seed);
            }
        }
        Err(Error::Options(format!(
            "that budget gives {bytes} bytes, which is too few for a network and its grids; it takes about {least} at least"
        )))
    }

    /// Where the finest grid is coarser than the texels, it gives its corners, and a texel's place among them.
    fn inputs(self, latents: &[Latents]) -> usize {
        let corners =
            latents.first().filter(|finest| finest.scale > 1).map_or(0, |finest| 3 * finest.features + 2);
        latents.iter().map(|grid| grid.features).sum::<usize>() + corners + usize::from(self.levels > 1)
    }

    fn build(self, latents: &[Latents], width: usize, seed: u64) -> Result<Model> {
        let mut b = Builder::new(seed);
        let uv = b.input("uv", &[2]);
        let mip = (self.levels > 1).then(|| {
            let given = b.input("mip", &[1]);
            let [first, last] = [0, self.levels - 1].map(|level| b.constant(scalar(level as f32)));
            let nearest = b.op("Round", &[given], &[]);
            b.op("Clip", &[nearest, first, last], &[])
        });
        // The centre of the texel at `uv`, so that every point of it gets its colour.
        let size = self.for_level(&mut b, mip, |level| halved(self.size, level).map(|len| len as f32));
        let place = b.mul(uv, size);
        let texel = b.op("Floor", &[place], &[]);
        let last = b.with("Sub", size, scalar(1.0));
        let texel = b.op("Min", &[texel, last], &[]);
        let texel = b.relu(texel);
        let centre = b.with("Add", texel, scalar(0.5));

        let mut parts = Vec::from_iter(mip.map(|mip| b.with("Mul", mip, scalar(1.0 / self.levels as f32))));
        for (number, &Latents { scale, features, bits }) in latents.iter().enumerate() {
            let mut grid = HashGrid::texture(&self.cells(scale), self.levels, features);
            grid.bits = Some(bits as u32);
            if scale == 1 {
                grid.interpolation = Interpolation::Nearest;
            } else if number == 0 {
                grid.interpolation = Interpolation::Corners;
                let position = b.with("Mul", centre, scalar(1.0 / scale as f32));
                let cell = b.op("Round", &[position], &[]);
                parts.push(b.sub(position, cell));
            }
            let texel_size =
                |level| halved(self.cells(scale), level).map(|cells| 1.0 / (scale * cells) as f32);
            let texel_size = self.for_level(&mut b, mip, texel_size);
            let point = b.mul(centre, texel_size);
            let name = format!("grid{scale}");
            parts.push(match mip {
                Some(mip) => b.mip_grid(&name, point, mip, &grid),
                None => b.hash_grid(&name, point, &grid),
            });
        }
        let mut h = b.concat(&parts, -1);
        for name in ["fc1", "fc2"] {
            h = b.linear(name, h, width);
            h = b.gelu(h);
        }
        let h = b.linear("fc3", h, self.channels);
        // So the first colours are near grey, and a step of the last layer changes them only a little.
        let h = b.with("Mul", h, scalar(0.25));
        let colour = b.with("Add", h, scalar(0.5));
        b.finish(colour)
    }

    /// Two constants that depend on the mip level.
    fn for_level(self, b: &mut Builder, mip: Option<Value>, pair: impl Fn(usize) -> [f32; 2]) -> Value {
        let pairs = b.constant(Array::from_fn([self.levels, 2], |at| pair(at / 2)[at % 2]));
        let Some(mip) = mip else { return pairs };
        let level = b.op("Cast", &[mip], &[("to", 7.into())]);
        let picked = b.op("Gather", &[pairs, level], &[]);
        b.reshape(picked, &[0, 2])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_4k_material_with_mips_has_no_grid_beyond_the_limit_and_uses_its_budget() {
        let extent = Extent { size: [4096; 2], levels: 13, channels: 9 };
        let room = 8 * extent.entries(1);
        let latents = extent.latents(room);
        assert!(latents.iter().all(|grid| extent.entries(grid.scale) <= MOST_ENTRIES));
        let taken: usize =
            latents.iter().map(|grid| extent.entries(grid.scale) * grid.features * grid.bits).sum();
        assert!(taken <= room && taken > room / 10 * 9, "{taken} of {room}");
    }
}
