//! What a plan is made for: the class of adapter, and what it offers.

use std::fmt;
use std::str::FromStr;

use super::family::{KernelFamilies, KernelFamily};
use crate::base::{Error, Result};

/// The class of adapter that kernels are shaped for. Each class's kernels run on any adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum AdapterClass {
    /// A graphics card: tiles in workgroup memory, and work cut up to fill a large chip.
    Discrete,
    /// A GPU that shares the processor's memory: the same kernels with smaller tiles.
    Integrated,
    /// A driver that runs on the CPU: large tiles in registers, and no barriers.
    Software,
}

impl fmt::Display for AdapterClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Discrete => "discrete",
            Self::Integrated => "integrated",
            Self::Software => "software",
        })
    }
}

impl FromStr for AdapterClass {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        [Self::Discrete, Self::Integrated, Self::Software]
            .into_iter()
            .find(|class| class.to_string() == text)
            .ok_or_else(|| {
                Error::Options(format!(
                    "unknown class of adapter \"{text}\"; the classes are discrete, integrated and software"
                ))
            })
    }
}

impl AdapterClass {
    /// Roughly how many invocations keep such an adapter busy.
    pub(super) fn busy(self) -> usize {
        match self {
            Self::Discrete => 1 << 17,
            Self::Integrated => 1 << 14,
            Self::Software => 64,
        }
    }
}

/// A device's cooperative matrices with f16 operands and f32 sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Matrices {
    /// 8 or 16.
    pub side: usize,
    /// The subgroups that share a tile out: 4 or 8. A workgroup has that many at least.
    pub units: usize,
}

/// What a plan is made for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub class: AdapterClass,
    /// The most rows in one run.
    pub capacity: usize,
    /// The most elements that one binding can cover.
    pub binding_limit: usize,
    /// The most lines of a [mirror](super::mirror), on a driver that gains from one.
    pub mirror_lines: usize,
    /// Whether the device has subgroup operations, and whether its subgroups have exactly 8 lanes.
    pub subgroups: bool,
    pub eight_lanes: bool,
    /// Whether it has f16, and its cooperative matrices for that.
    pub halves: bool,
    pub matrices: Option<Matrices>,
    /// Whether a dispatch may bind a buffer that it writes twice, as arrays of two types. Browsers forbid that.
    pub aliases: bool,
    /// Whether a barrier lets a workgroup's invocations see what the others have written to a buffer.
    pub coherent: bool,
    /// Whether kernels may read their sizes as they run. FXC takes a table that is read in a loop of varying length to
    /// differ between invocations, and then refuses each barrier that depends on a size.
    pub reads_sizes: bool,
    /// The families of kernels that the driver gets wrong.
    pub distrusted: KernelFamilies,
    pub fusion: bool,
    /// Whether kernels have their sizes as literals. Otherwise they serve other lengths too.
    pub specialize: bool,
    /// Runs each product by the entry of this number in `tiles::product_candidates`, in place of the
    /// one estimated to be fastest. A product with fewer candidates keeps the estimate's.
    pub candidate: Option<usize>,
    /// Likewise cuts each product's sum by the entry of this number in `tiles::SPLIT_FACTORS`.
    pub splitting: Option<usize>,
    /// Whether kernels of different code may share a dispatch. Tuning times them apart.
    pub bundling: bool,
    /// Whether narrow layers run in one kernel, in place of what is best for the class.
    pub chaining: Option<bool>,
}

impl Target {
    /// A device with wgpu's default limits and no features.
    pub fn plain(class: AdapterClass) -> Self {
        Self {
            class,
            capacity: 1,
            binding_limit: 1 << 25,
            mirror_lines: 0,
            subgroups: false,
            eight_lanes: false,
            halves: false,
            matrices: None,
            aliases: true,
            coherent: true,
            reads_sizes: true,
            distrusted: KernelFamilies::default(),
            fusion: true,
            specialize: true,
            candidate: None,
            splitting: None,
            bundling: true,
            chaining: None,
        }
    }

    /// The same, with plainer kernels for those that the driver gets wrong.
    pub(super) fn without_distrusted(self) -> Self {
        let trusts = |family| !self.distrusted.contains(family);
        // A software adapter's kernels need no workgroup memory.
        let has_memory = trusts(KernelFamily::StagedProduct) && trusts(KernelFamily::SharedFold);
        Self {
            class: if has_memory { self.class } else { AdapterClass::Software },
            subgroups: self.subgroups && trusts(KernelFamily::SubgroupFold),
            eight_lanes: self.eight_lanes && trusts(KernelFamily::ShuffledProduct),
            matrices: self.matrices.filter(|_| trusts(KernelFamily::MatrixProduct)),
            chaining: if trusts(KernelFamily::Chain) { self.chaining } else { Some(false) },
            ..self
        }
    }

    /// Attention's kernels have barriers too, with which a software adapter takes twenty times as long.
    pub fn takes_shortcuts(&self) -> bool {
        self.fusion
            && !self.distrusted.contains(KernelFamily::Attention)
            && self.class != AdapterClass::Software
    }

    /// A software adapter runs one workgroup for each core, so it has no idle chip to fill.
    pub(super) fn bundles(&self) -> bool {
        self.fusion && self.bundling && self.class != AdapterClass::Software
    }

    pub(super) fn mirrors(&self) -> bool {
        self.class == AdapterClass::Software && self.mirror_lines > 0
    }

    /// A chain lives on workgroup memory and barriers, which are slow on a software adapter.
    pub(super) fn chains(&self) -> bool {
        self.fusion && self.chaining.unwrap_or(self.class != AdapterClass::Software)
    }
}
