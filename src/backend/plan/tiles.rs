//! The tiles in which a matrix product can run, and the choice among them.

use super::method::{LONGEST_SUM, Split};
use super::{AdapterClass, Target};

/// How the invocations of a workgroup share the operands that they all need.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Sharing {
    /// Each loads its own.
    None,
    /// The eight of a subgroup pass A around in registers. To a software adapter that is one
    /// instruction, where a load is a loop over the lanes.
    Shuffled,
    /// This many steps of k lie in workgroup memory at a time.
    Staged(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ProductMethod {
    /// Results for each invocation, and invocations in a workgroup, along m and n.
    pub tile: [usize; 2],
    pub lanes: [usize; 2],
    pub sharing: Sharing,
    pub split: Split,
}

type Tiling = ([usize; 2], [usize; 2], Sharing);

/// For GPUs. Each stages at most 16 KiB. Integrated ones do without the first two.
const STAGED: [Tiling; 8] = [
    ([8, 8], [16, 16], Sharing::Staged(16)),
    ([8, 8], [16, 8], Sharing::Staged(16)),
    ([8, 4], [8, 16], Sharing::Staged(16)),
    ([4, 4], [16, 16], Sharing::Staged(32)),
    ([4, 4], [8, 8], Sharing::Staged(16)),
    ([4, 4], [32, 2], Sharing::Staged(8)),
    ([4, 4], [2, 32], Sharing::Staged(8)),
    ([4, 4], [4, 16], Sharing::Staged(16)),
];

pub(crate) fn tilings(target: &Target) -> Vec<Tiling> {
    match target.class {
        AdapterClass::Discrete => STAGED.to_vec(),
        AdapterClass::Integrated => STAGED[2..].to_vec(),
        AdapterClass::Software => {
            let tiles = [[4, 4], [8, 4], [4, 8], [8, 8], [16, 16]].into_iter();
            let plain =
                tiles.flat_map(|tile| [[1, 8], [8, 1], [2, 4]].map(|lanes| (tile, lanes, Sharing::None)));
            let shuffled = [[32, 4], [32, 8], [64, 4]].map(|tile| (tile, [1, 8], Sharing::Shuffled));
            plain.chain(shuffled.into_iter().filter(|_| target.eight_lanes)).collect()
        }
    }
}

impl ProductMethod {
    /// For one chunk of a product with sizes [g, m, n, k].
    fn invocations(&self, [g, m, n, _]: [usize; 4]) -> usize {
        let along =
            |len: usize, side: usize| len.div_ceil(self.tile[side] * self.lanes[side]) * self.lanes[side];
        g * along(m, 0) * along(n, 1)
    }

    /// An estimate of the time, in multiplications by one invocation.
    fn cost(&self, class: AdapterClass, sizes: [usize; 4]) -> f64 {
        let Self { tile, lanes, sharing, split } = *self;
        let area = tile[0] * tile[1];
        // One step of k. On lavapipe, loading a value takes as long as 16 multiplications, and
        // newer versions are quicker where all lanes have the same address.
        let loads = |side: usize| tile[side] * if lanes[side] == 1 { 15 } else { 16 };
        let step = match sharing {
            Sharing::None => area + loads(0) + loads(1),
            Sharing::Shuffled => area + loads(0) / 8 + loads(1),
            Sharing::Staged(_) => {
                let fetched = (tile[0] * lanes[0] + tile[1] * lanes[1]) as f64 / (lanes[0] * lanes[1]) as f64;
                area + 2 * (tile[0] + tile[1]) + (16.0 * fetched) as usize
            }
        };
        let storing = area * if split.count > 1 { 48 } else { 16 };
        let invocations = self.invocations(sizes) * split.count;
        let each = (step * split.chunk.min(sizes[3]) + storing) as f64;
        match sharing {
            Sharing::Staged(_) => invocations.max(class.busy() / 4) as f64 * each,
            // A software adapter takes a second to compile a large tile. That is spread over some
            // thousand steps, so that small products get small tiles and start at once.
            _ => {
                invocations.max(16) as f64 * (each + (tile[0] * area / 2) as f64) + (10 * step * step) as f64
            }
        }
    }
}

/// The chunks that keep a long sum's operands within a processor's cache, as far as their partial results
/// stay small. Without them, a wide layer's weight gradient slows down as the batch grows.
fn chunks_for_cache(class: AdapterClass, [g, m, n, k]: [usize; 4]) -> usize {
    const CACHED: usize = 1 << 19;
    const PARTIAL_RESULTS: usize = 1 << 24;
    let fitting = k / (CACHED / m.min(n)).max(512);
    if class == AdapterClass::Software && k > 2 * m.max(n) {
        fitting.min(PARTIAL_RESULTS / (g * m * n))
    } else {
        1
    }
}

/// Every way to run a product with sizes [g, m, n, k] on the target.
pub(crate) fn product_candidates(target: &Target, sizes: [usize; 4]) -> Vec<ProductMethod> {
    let method = |(tile, lanes, sharing): Tiling| {
        let whole = ProductMethod { tile, lanes, sharing, split: Split { count: 1, chunk: sizes[3] } };
        let shortest = if matches!(sharing, Sharing::Staged(_)) { 128 } else { 512 };
        let wanted =
            (target.class.busy() / whole.invocations(sizes)).max(chunks_for_cache(target.class, sizes));
        ProductMethod { split: Split::of(sizes[3], wanted, shortest, LONGEST_SUM), ..whole }
    };
    tilings(target).into_iter().map(method).collect()
}

pub(super) fn choose_product(target: &Target, sizes: [usize; 4]) -> ProductMethod {
    let candidates = product_candidates(target, sizes);
    let cost = |method: &&ProductMethod| method.cost(target.class, sizes);
    let cheapest = || candidates.iter().min_by(|a, b| cost(a).total_cmp(&cost(b)));
    *target
        .candidate
        .and_then(|number| candidates.get(number))
        .or_else(cheapest)
        .expect("there are candidates")
}
