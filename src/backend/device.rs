//! Choosing where to run.

use crate::backend::budget;
use crate::backend::gpu::{self, DeviceInfo, Gpu};
use crate::backend::plan::AdapterClass;
use crate::base::wait::blocking;
use crate::base::{Error, Result};
use crate::program::precision::Precision;

/// Where gradients are computed: a wgpu device, or the CPU path. Clones share the device, and
/// several threads can use it at once.
#[derive(Clone, Debug)]
pub struct Device {
    pub(crate) gpu: Option<Gpu>,
    info: DeviceInfo,
}

#[cfg(target_family = "wasm")]
const NO_ADAPTER: &str = "this browser offers no WebGPU adapter";
#[cfg(not(target_family = "wasm"))]
const NO_ADAPTER: &str = "no Vulkan, Metal or DX12 adapter was found; install the GPU's driver or, \
                          on Linux without a GPU, Mesa's lavapipe (package mesa-vulkan-drivers)";

pub(crate) const NO_GPU: &str = "the CPU path has no encoder and no buffers; use Device::from_wgpu";

impl Device {
    pub(crate) fn require_gpu(&self) -> Result<&Gpu> {
        self.gpu.as_ref().ok_or_else(|| Error::Options(NO_GPU.to_owned()))
    }

    /// Whether it is an app's own.
    pub(crate) fn is_lent(&self) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| gpu.lent)
    }

    /// The best hardware GPU, or else the CPU path, which is faster than a software adapter.
    pub fn auto() -> Result<Self> {
        match Self::hardware() {
            Err(Error::NoDevice(_)) => Ok(Self::cpu()),
            opened => opened,
        }
    }

    /// The best hardware GPU.
    pub fn hardware() -> Result<Self> {
        let best = &blocking(Self::best_adapter())?;
        match gpu::describe(&best.get_info()) {
            info if info.class == Some(AdapterClass::Software) => Err(Error::NoDevice(format!(
                "there is no hardware GPU, only the software adapter {}",
                info.name
            ))),
            _ => Self::open(best),
        }
    }

    /// The best wgpu adapter, even a software one.
    pub fn gpu() -> Result<Self> {
        blocking(Self::gpu_async())
    }

    /// [`Device::gpu`] as a future, for [a browser](crate#in-a-browser).
    pub async fn gpu_async() -> Result<Self> {
        Gpu::open(&Self::best_adapter().await?).await.map(Self::on)
    }

    /// The CPU path, with SIMD on all threads.
    pub fn cpu() -> Self {
        let threads = rayon::current_num_threads();
        let name = format!("CPU ({threads} thread{})", if threads == 1 { "" } else { "s" });
        Self {
            gpu: None,
            info: DeviceInfo { name, backend: "cpu".to_owned(), driver: String::new(), class: None },
        }
    }

    /// The adapter with this number in [`Device::adapters`], or the best whose name contains this text.
    pub fn named(name: &str) -> Result<Self> {
        let adapters = gpu::adapters();
        let found = match name.parse::<usize>() {
            Ok(number) if number < adapters.len() => adapters.get(number),
            // A small number is a place in the list, and not part of "LLVM 15" or "RTX 4090".
            Ok(..100) => None,
            _ => adapters
                .iter()
                .find(|adapter| adapter.get_info().name.to_lowercase().contains(&name.to_lowercase())),
        };
        Self::open(found.ok_or_else(|| {
            let known: Vec<String> = adapters
                .iter()
                .enumerate()
                .map(|(number, a)| format!("{number}: {}", a.get_info().name))
                .collect();
            let known = if known.is_empty() {
                NO_ADAPTER.to_owned()
            } else {
                format!("the adapters are {}", known.join("; "))
            };
            Error::NoDevice(format!("no adapter matches \"{name}\"; {known}"))
        })?)
    }

    /// An app's own device. nilgrad keeps within its limits, needs no features, and leaves its
    /// error handlers alone. Fails if its compute limits are below wgpu's defaults.
    pub fn from_wgpu(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self> {
        Gpu::borrow(device.clone(), queue.clone()).map(Self::on)
    }

    /// The machine's wgpu adapters, best first.
    pub fn adapters() -> Vec<DeviceInfo> {
        gpu::adapters().iter().map(|adapter| gpu::describe(&adapter.get_info())).collect()
    }

    /// What this device is.
    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    pub(crate) fn require(&self, precision: Precision) -> Result<()> {
        let lack = match &self.gpu {
            _ if precision == Precision::F32 => return Ok(()),
            Some(gpu) if gpu.target().halves => return Ok(()),
            Some(_) => format!("{} was opened without it, or has none", self.info.name),
            None => "the CPU path has none".to_owned(),
        };
        Err(Error::Options(format!(
            "mixed precision needs a GPU with f16 (wgpu's SHADER_F16), and {lack}; choose f32, or another device"
        )))
    }

    /// The bytes that a plan may count on, where that is known.
    pub(super) fn budget(&self) -> Option<usize> {
        self.gpu.as_ref().map_or_else(budget::of_host, |gpu| gpu.budget)
    }

    /// The most elements of one tensor.
    pub(crate) fn binding_limit(&self) -> usize {
        self.gpu.as_ref().map_or(usize::MAX, |gpu| gpu.target().binding_limit)
    }

    async fn best_adapter() -> Result<wgpu::Adapter> {
        gpu::find_adapters().await.into_iter().next().ok_or_else(|| Error::NoDevice(NO_ADAPTER.to_owned()))
    }

    fn open(adapter: &wgpu::Adapter) -> Result<Self> {
        blocking(Gpu::open(adapter)).map(Self::on)
    }

    fn on(gpu: Gpu) -> Self {
        Self { info: gpu::describe(&gpu.device.adapter_info()), gpu: Some(gpu) }
    }
}

/// The most elements for one loop over a part of a slot. Half a binding leaves room for its alignment.
pub(crate) fn span_within(binding_limit: usize) -> usize {
    binding_limit / 8 * 4
}
