//! Kernels that have their methods, on their way to becoming dispatches.

use super::chain;
use super::kernel::Kernel;
use super::method::Method;
use crate::program::TensorId;

/// Equal kernels that can run together, with each one's bound tensors.
pub(super) struct KernelGroup {
    pub kernel: Kernel,
    pub method: Method,
    pub instances: Vec<Vec<TensorId>>,
    pub product: Option<String>,
}

/// What becomes a dispatch.
pub(super) enum Work {
    Kernels(Vec<KernelGroup>),
    Chain(chain::Chain),
}

impl Work {
    /// The tensors in memory, each with whether it is stored.
    pub fn uses(&self) -> Vec<(TensorId, bool)> {
        let mut uses = Vec::new();
        match self {
            Self::Kernels(steps) => {
                for KernelGroup { kernel, instances, .. } in steps {
                    let stored = Vec::from_iter(kernel.bound().map(|local| kernel.tensors[local].stored));
                    uses.extend(
                        instances
                            .iter()
                            .flat_map(|tensors| tensors.iter().copied().zip(stored.iter().copied())),
                    );
                }
            }
            Self::Chain(chain) => {
                for chain::ChainStage { kind, tensors } in &chain.stages {
                    let stored = kind.bound.iter().map(|&(local, _)| kind.kernel.tensors[local].stored);
                    uses.extend(tensors.iter().copied().zip(stored));
                }
            }
        }
        uses
    }

    /// The tensors that it reaches by atomic operations.
    pub fn atomics(&self) -> Vec<TensorId> {
        let Self::Kernels(steps) = self else { return Vec::new() };
        let mut found = Vec::new();
        for KernelGroup { kernel, instances, .. } in steps {
            let place = kernel.bound().position(|local| kernel.tensors[local].atomic.is_some());
            found.extend(instances.iter().filter_map(|tensors| Some(tensors[place?])));
        }
        found
    }
}
