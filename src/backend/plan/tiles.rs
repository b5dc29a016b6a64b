//! The tiles in which a matrix product can run, and the choice among them.

use super::target::{AdapterClass, Matrices, Target};

/// The most terms that one invocation adds in a row. It bounds the rounding error, and keeps far
/// below the 65,535 turns after which lavapipe 22 silently ends a loop.
pub(super) const LONGEST_SUM: usize = 4096;

/// A fold cut into `count` chunks of `chunk` steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Split {
    pub count: usize,
    pub chunk: usize,
}

impl Split {
    /// About `wanted` chunks, each from `shortest` to `longest` steps.
    pub(super) fn of(depth: usize, wanted: usize, shortest: usize, longest: usize) -> Self {
        let count = wanted.min(depth / shortest).max(depth.div_ceil(longest));
        Self::in_multiples(depth, depth.div_ceil(count), 32)
    }

    /// Chunks of `least` steps, or of the next multiple of `unit`.
    fn in_multiples(depth: usize, least: usize, unit: usize) -> Self {
        let chunk = least.next_multiple_of(unit);
        Self { count: depth.div_ceil(chunk), chunk }
    }
}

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
    /// Likewise in f16, from where cooperative matrices multiply them.
    Matrices(Matrices),
}

impl Sharing {
    /// The steps of k that lie in workgroup memory at a time.
    pub fn stage(self) -> Option<usize> {
        match self {
            Self::None | Self::Shuffled => None,
            Self::Staged(stage) => Some(stage),
            Self::Matrices(_) => Some(32),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ProductMethod {
    /// Results for each invocation, and invocations in a workgroup, along m and n.
    pub tile: [usize; 2],
    pub lanes: [usize; 2],
    /// So many sets of those invocations share the terms out. That fills a chip with no second kernel.
    pub slices: usize,
    pub sharing: Sharing,
    pub split: Split,
}

/// The tile, the lanes, the slices and the sharing.
type Tiling = ([usize; 2], [usize; 2], usize, Sharing);

/// For GPUs. Each has 256 invocations, and stages at most two quads of each operand for each. Integrated ones do without
/// the first three.
const STAGED: [Tiling; 10] = [
    ([8, 8], [16, 16], 1, Sharing::Staged(16)),
    ([8, 8], [16, 8], 2, Sharing::Staged(16)),
    ([8, 8], [8, 8], 4, Sharing::Staged(32)),
    ([4, 4], [16, 16], 1, Sharing::Staged(32)),
    ([4, 4], [32, 8], 1, Sharing::Staged(16)),
    ([4, 4], [8, 32], 1, Sharing::Staged(16)),
    ([4, 4], [8, 8], 4, Sharing::Staged(64)),
    ([4, 4], [4, 4], 16, Sharing::Staged(128)),
    ([4, 4], [32, 2], 4, Sharing::Staged(16)),
    ([4, 4], [2, 32], 4, Sharing::Staged(16)),
];

/// What tuning multiplies a product's chunks by.
pub(crate) const SPLIT_FACTORS: [f64; 4] = [0.0, 0.5, 2.0, 4.0];

pub(crate) fn tilings(target: &Target) -> Vec<Tiling> {
    let cooperative = target.matrices.map(|matrices| ([4, 4], [16, 16], 1, Sharing::Matrices(matrices)));
    match target.class {
        AdapterClass::Discrete => STAGED.into_iter().chain(cooperative).collect(),
        AdapterClass::Integrated => STAGED.into_iter().skip(3).chain(cooperative).collect(),
        AdapterClass::Software => {
            let tiles = [[4, 4], [8, 4], [4, 8], [8, 8], [16, 16]].into_iter();
            let plain =
                tiles.flat_map(|tile| [[1, 8], [8, 1], [2, 4]].map(|lanes| (tile, lanes, 1, Sharing::None)));
            let tall = [[8, 4], [16, 4], [16, 8], [32, 4], [32, 8], [64, 4]];
            let shuffled = tall.map(|tile| (tile, [1, 8], 1, Sharing::Shuffled));
            plain.chain(shuffled.into_iter().filter(|_| target.eight_lanes)).collect()
        }
    }
}

impl ProductMethod {
    pub fn threads(&self) -> usize {
        self.lanes[0] * self.lanes[1] * self.slices
    }

    /// The blocks of four results that a workgroup has along m, and along n.
    pub fn blocks(&self) -> [usize; 2] {
        [0, 1].map(|side| self.tile[side] * self.lanes[side] / 4)
    }

    /// The quads of workgroup memory that a stage of A takes, and one of B. Each invocation stores at least one.
    pub fn staged_quads(&self, stage: usize) -> [usize; 2] {
        self.blocks().map(|blocks| (blocks * stage).max(self.threads()))
    }

    /// With its sum of `depth` terms cut into about `wanted` chunks.
    fn cut(self, depth: usize, wanted: usize) -> Self {
        let shortest = self.sharing.stage().map_or(512, |stage| stage.max(64));
        let Split { chunk, .. } = Split::of(depth, wanted, shortest, LONGEST_SUM * self.slices.min(4));
        // Only the sum's last stage may be partly filled.
        Self {
            split: Split::in_multiples(depth, chunk.min(depth), self.sharing.stage().unwrap_or(1)),
            ..self
        }
    }

    /// For one chunk of a product with sizes [g, m, n, k].
    fn invocations(&self, [g, m, n, _]: [usize; 4]) -> usize {
        let along =
            |len: usize, side: usize| len.div_ceil(self.tile[side] * self.lanes[side]) * self.lanes[side];
        g * along(m, 0) * along(n, 1) * self.slices
    }

    /// An estimate of the time, in multiplications by one invocation.
    fn cost(&self, target: &Target, sizes: [usize; 4], can_wait: bool) -> f64 {
        let class = target.class;
        let Self { tile, lanes, slices, sharing, split } = *self;
        let area = tile[0] * tile[1];
        // One step of k. On lavapipe, loading a value from a buffer takes as long as 16 multiplications, and
        // newer versions are quicker where all lanes have the same address.
        let load = |lanes: usize| if target.mirrors() { 4 } else { 15 + usize::from(lanes > 1) };
        let loads = |side: usize| tile[side] * load(lanes[side]);
        let step = match sharing {
            Sharing::None => area + loads(0) + loads(1),
            Sharing::Shuffled => area + load(1) * tile[0].div_ceil(8) + loads(1),
            // What is left is fetching the operands.
            Sharing::Matrices(_) => 12,
            Sharing::Staged(_) => {
                let fetched = (tile[0] * lanes[0] + tile[1] * lanes[1]) as f64 / (lanes[0] * lanes[1]) as f64;
                area + 2 * (tile[0] + tile[1]) + (16.0 * fetched) as usize
            }
        };
        let storing = area * if split.count > 1 { 48 } else { 16 };
        let invocations = self.invocations(sizes) * split.count;
        let each = (step * split.chunk.min(sizes[3]) + storing) as f64;
        match sharing.stage() {
            Some(stage) => {
                let each = step * split.chunk.min(sizes[3]).next_multiple_of(stage) / slices
                    + storing
                    + 2 * area * slices;
                // A large tile hides waiting by itself, and so needs fewer invocations.
                let busy = class.busy() / if area > 16 { 4 } else { 2 };
                // The chunks are added in a dispatch that a weight's gradient shares, and other results wait for.
                let joining = 30.0 * sizes[..3].iter().product::<usize>() as f64 * split.count as f64
                    + if can_wait { 0.0 } else { 800.0 * class.busy() as f64 };
                invocations.max(busy) as f64 * each as f64 + if split.count > 1 { joining } else { 0.0 }
            }
            // A software adapter takes a second to compile a large tile. That is spread over some
            // thousand steps, so that small products get small tiles and start at once.
            None => {
                // With a mirror, `step` no longer counts the code of slow loads.
                let compiling = if target.mirrors() { 400 } else { 10 } * step * step;
                invocations.max(16) as f64 * (each + (tile[0] * area / 2) as f64) + compiling as f64
            }
        }
    }
}

/// The chunks that keep a long sum's operands within a processor's cache, as far as their partial results
/// stay small. Without them, a wide layer's weight gradient slows down as the batch grows.
fn chunks_for_cache([g, m, n, k]: [usize; 4]) -> usize {
    const CACHED: usize = 1 << 19;
    const PARTIAL_RESULTS: usize = 1 << 24;
    let fitting = k / (CACHED / m.min(n)).max(512);
    if k > 2 * m.max(n) { fitting.min(PARTIAL_RESULTS / (g * m * n)) } else { 1 }
}

/// Each tiling of a product with sizes [g, m, n, k], with the chunks that suit it. `can_wait` says that only the
/// parameters' gradients need its result.
pub(crate) fn product_candidates(target: &Target, sizes: [usize; 4], can_wait: bool) -> Vec<ProductMethod> {
    let method = |(mut tile, lanes, slices, sharing): Tiling| {
        // A subgroup's rows need not be a power of two, so a few such tiles share m out evenly.
        if sharing == Sharing::Shuffled {
            tile[0] = sizes[1].div_ceil(sizes[1].div_ceil(tile[0])).next_multiple_of(4);
        }
        let whole =
            ProductMethod { tile, lanes, slices, sharing, split: Split { count: 1, chunk: sizes[3] } };
        let filling = target.class.busy() / whole.invocations(sizes);
        if target.class == AdapterClass::Software {
            return whole.cut(sizes[3], filling.max(chunks_for_cache(sizes)));
        }
        let counts = (0..=filling.max(1).ilog2()).map(|power| whole.cut(sizes[3], 1 << power));
        cheapest(counts, target, sizes, can_wait)
    };
    tilings(target).into_iter().map(method).collect()
}

fn cheapest(
    methods: impl Iterator<Item = ProductMethod>,
    target: &Target,
    sizes: [usize; 4],
    can_wait: bool,
) -> ProductMethod {
    let costs = methods.map(|method| (method.cost(target, sizes, can_wait), method));
    costs.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are candidates").1
}

pub(super) fn choose_product(target: &Target, sizes: [usize; 4], can_wait: bool) -> ProductMethod {
    let candidates = product_candidates(target, sizes, can_wait);
    let chosen = target.candidate.and_then(|number| candidates.get(number).copied());
    let method = chosen.unwrap_or_else(|| cheapest(candidates.into_iter(), target, sizes, can_wait));
    let factor = target.splitting.and_then(|number| SPLIT_FACTORS.get(number));
    factor.map_or(method, |factor| method.cut(sizes[3], (factor * method.split.count as f64) as usize))
}
