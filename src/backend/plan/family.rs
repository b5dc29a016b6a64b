//! The families of kernels. Those of one family use the same features of a driver, and so are trusted together.

use std::fmt;

use super::kernel::Kernel;
use super::method::Method;
use super::tiles::Sharing;
use crate::base::Encoding;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum KernelFamily {
    Map,
    Scatter,
    Halves,
    Decoding,
    Fold,
    SharedFold,
    SubgroupFold,
    Product,
    ShuffledProduct,
    StagedProduct,
    MatrixProduct,
    Chain,
    Attention,
}

impl KernelFamily {
    /// The kernel's method gives one, and its tensors may add more.
    pub(super) fn of(kernel: &Kernel, method: &Method) -> impl Iterator<Item = Self> {
        let own = match method {
            Method::Map { .. } => Self::Map,
            Method::Fold(fold) if fold.subgroups => Self::SubgroupFold,
            Method::Fold(fold) if fold.lanes > 1 => Self::SharedFold,
            Method::Fold(_) => Self::Fold,
            Method::Attention => Self::Attention,
            Method::Product(product) => match product.sharing {
                Sharing::None => Self::Product,
                Sharing::Shuffled => Self::ShuffledProduct,
                Sharing::Staged(_) => Self::StagedProduct,
                Sharing::Matrices(_) => Self::MatrixProduct,
            },
        };
        let scatters = kernel.tensors.iter().any(|tensor| tensor.atomic.is_some());
        let has_halves = kernel.tensors.iter().any(|tensor| tensor.half);
        let decodes = kernel.tensors.iter().any(|tensor| tensor.encoding != Encoding::F32);
        [
            Some(own),
            scatters.then_some(Self::Scatter),
            has_halves.then_some(Self::Halves),
            decodes.then_some(Self::Decoding),
        ]
        .into_iter()
        .flatten()
    }

    /// Whether a plan can do without it.
    pub fn has_plainer_form(self) -> bool {
        !matches!(
            self,
            Self::Map | Self::Scatter | Self::Halves | Self::Decoding | Self::Fold | Self::Product
        )
    }
}

impl fmt::Display for KernelFamily {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Map => "element-wise kernels",
            Self::Scatter => "scatters",
            Self::Halves => "kernels with f16",
            Self::Decoding => "the decoding of weights",
            Self::Fold => "plain sums",
            Self::SharedFold => "sums in workgroup memory",
            Self::SubgroupFold => "sums in subgroups",
            Self::Product => "plain products",
            Self::ShuffledProduct => "products in subgroups",
            Self::StagedProduct => "products in workgroup memory",
            Self::MatrixProduct => "products by cooperative matrices",
            Self::Attention => "attention in one kernel",
            Self::Chain => "chains of layers",
        })
    }
}

/// A set of families.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct KernelFamilies(u32);

impl KernelFamilies {
    pub fn contains(self, family: KernelFamily) -> bool {
        self.0 >> family as u32 & 1 == 1
    }
}

impl FromIterator<KernelFamily> for KernelFamilies {
    fn from_iter<T: IntoIterator<Item = KernelFamily>>(families: T) -> Self {
        Self(families.into_iter().fold(0, |bits, family| bits | 1 << family as u32))
    }
}
