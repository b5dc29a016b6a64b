//! The GPU path: the only module that uses wgpu. It opens a device and plays plans on it.

mod adapters;
mod banks;
mod deferred;
mod encode;
mod frame;
#[cfg(test)]
mod injected;
mod lent;
mod mirror;
pub(crate) mod pipeline_cache;
pub(crate) mod pipelines;
#[cfg_attr(target_family = "wasm", path = "browser.rs")]
#[cfg_attr(not(target_family = "wasm"), path = "native.rs")]
mod platform;
mod player;
mod readback;
mod reading;
mod resident;
mod row_view;
mod submission;
mod timestamps;
mod verdicts;
mod windows;

use std::sync::{Arc, OnceLock};

use crate::backend::budget;
use crate::backend::plan::{AdapterClass, Choices, MIRROR_WIDTH, Matrices, Target};
use crate::base::{Error, Result};
pub use adapters::DeviceInfo;
pub(crate) use adapters::{adapters, describe, find_adapters};
pub(crate) use banks::SharedBank;
pub(crate) use deferred::DeferredWrites;
pub(crate) use encode::Timestamps;
pub(crate) use frame::FrameWork;
pub(crate) use lent::{Recorded, Stretch};
#[cfg(test)]
pub(crate) use platform::shader;
pub(crate) use player::Player;
pub use reading::Reading;
pub use row_view::{AppData, RowView};
pub(crate) use verdicts::Verdicts;
pub(crate) use windows::PortShape;

const LOST: &str = "it was lost";

/// An open wgpu device.
#[derive(Clone, Debug)]
pub(crate) struct Gpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub class: AdapterClass,
    /// The bytes that a plan may count on, where the adapter tells.
    pub budget: Option<usize>,
    /// Whether wgpu adds its bounds checks to the kernels. Only the tests ask for that.
    pub bounds_checks: bool,
    matrices: Option<Matrices>,
    pub choices: Arc<Choices>,
    pub compiled: Option<Arc<pipeline_cache::PipelineCache>>,
    pub banks: Arc<banks::SharedBanks>,
    pub pipelines: Arc<pipelines::Pipelines>,
    pub verdicts: Arc<Verdicts>,
    /// A dispatch of more operations runs in parts.
    pub longest_dispatch: f64,
    tally: Arc<OnceLock<submission::SubmissionCount>>,
    /// The kernel that turns a count of rows on the device into dispatches.
    counter: Arc<OnceLock<wgpu::ComputePipeline>>,
    #[cfg(test)]
    pub injected: injected::Injected,
    /// Whether the device is an app's. Its loss is then told to the app, and not to `fault`.
    pub lent: bool,
    /// The first failure that wgpu reported outside a call of ours.
    fault: Arc<OnceLock<String>>,
}

impl Gpu {
    /// Opens an adapter with all the limits that it offers.
    pub async fn open(adapter: &wgpu::Adapter) -> Result<Self> {
        use wgpu::Features;
        let matrices = adapters::matrices(adapter).filter(|_| cfg!(feature = "cooperative-matrix"));
        let mut wanted = Features::TIMESTAMP_QUERY
            | Features::SUBGROUP
            | Features::PIPELINE_CACHE
            | Features::SHADER_F16
            | Features::MEMORY_DECORATION_COHERENT;
        wanted.set(Features::EXPERIMENTAL_COOPERATIVE_MATRIX, matrices.is_some());
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("nilgrad"),
            required_features: adapter.features() & wanted,
            // SAFETY: wgpu asks only that its caller accept the risk of faults in an experimental feature. Whoever
            // builds with `cooperative-matrix` has done so, and only products in mixed precision use it.
            experimental_features: matrices
                .map_or_else(Default::default, |_| unsafe { wgpu::ExperimentalFeatures::enabled() }),
            required_limits: adapter.limits(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (device, queue) =
            adapter.request_device(&descriptor).await.map_err(|cause| Error::Device(cause.to_string()))?;
        let budget = budget::of_adapter(adapter, adapters::class(&adapter.get_info()));
        let gpu = Self { lent: false, matrices, budget, ..Self::borrow(device, queue)? };
        let lost = gpu.fault.clone();
        let failed = gpu.fault.clone();
        gpu.device.set_device_lost_callback(move |reason, message| {
            drop(lost.set(format!("{LOST} ({reason:?}) {message}")))
        });
        gpu.device.on_uncaptured_error(Arc::new(move |error| drop(failed.set(error.to_string()))));
        Ok(gpu)
    }

    /// Uses a device as it is, and leaves its handlers alone.
    pub fn borrow(device: wgpu::Device, queue: wgpu::Queue) -> Result<Self> {
        let limits = device.limits();
        for (name, has, needs) in [
            ("max_storage_buffers_per_shader_stage", limits.max_storage_buffers_per_shader_stage, 8),
            ("max_compute_invocations_per_workgroup", limits.max_compute_invocations_per_workgroup, 256),
            ("max_compute_workgroup_size_x", limits.max_compute_workgroup_size_x, 256),
            ("max_compute_workgroup_storage_size", limits.max_compute_workgroup_storage_size, 16384),
            ("max_compute_workgroups_per_dimension", limits.max_compute_workgroups_per_dimension, 65535),
        ] {
            if has < needs {
                return Err(Error::Limit(format!(
                    "the device's {name} is {has}; nilgrad needs wgpu's default, {needs}"
                )));
            }
        }
        let class = adapters::class(&device.adapter_info());
        Ok(Self {
            device,
            queue,
            class,
            budget: None,
            bounds_checks: false,
            choices: Arc::default(),
            matrices: None,
            compiled: None,
            banks: Arc::default(),
            pipelines: Arc::default(),
            verdicts: Arc::default(),
            // Parts must still fill a large chip, and even a slow card does this many within half a second.
            longest_dispatch: if class == AdapterClass::Discrete { 1e11 } else { player::SUBMISSION_COST },
            tally: Arc::default(),
            counter: Arc::default(),
            #[cfg(test)]
            injected: Default::default(),
            lent: true,
            fault: Arc::default(),
        })
    }

    /// What the planner needs to know of this device.
    pub fn target(&self) -> Target {
        let limits = self.device.limits();
        let info = self.device.adapter_info();
        let bytes = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(1 << 31);
        let subgroups = self.device.features().contains(wgpu::Features::SUBGROUP);
        let eight_lanes = subgroups && [info.subgroup_min_size, info.subgroup_max_size] == [8, 8];
        let halves = self.device.features().contains(wgpu::Features::SHADER_F16);
        let matrices = self.matrices;
        let is_browser = info.backend == wgpu::Backend::BrowserWebGpu;
        let has_mirror = info.name.starts_with("llvmpipe")
            && limits.max_storage_textures_per_shader_stage > 0
            && limits.max_texture_dimension_2d as usize >= MIRROR_WIDTH / 4;
        Target {
            mirror_lines: if has_mirror { limits.max_texture_dimension_2d as usize } else { 0 },
            binding_limit: (bytes / 4) as usize,
            subgroups,
            eight_lanes,
            halves,
            matrices,
            aliases: !is_browser,
            coherent: is_browser
                || self.device.features().contains(wgpu::Features::MEMORY_DECORATION_COHERENT),
            // A browser may compile with FXC too, and does not say so.
            reads_sizes: !is_browser && info.backend != wgpu::Backend::Dx12,
            distrusted: self.verdicts.distrusted(),
            ..Target::plain(self.class)
        }
    }

    /// False once it is lost.
    pub fn is_usable(&self) -> bool {
        self.guarded(|| ()).is_ok()
    }

    fn known_fault(&self) -> Option<Error> {
        self.fault.get().cloned().map(Error::Device)
    }

    fn open_scopes(&self) -> [wgpu::ErrorScopeGuard; 3] {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        [Internal, Validation, OutOfMemory].map(|filter| self.device.push_error_scope(filter))
    }

    fn buffer(&self, label: &str, bytes: usize, usage: wgpu::BufferUsages) -> wgpu::Buffer {
        let descriptor = wgpu::BufferDescriptor {
            label: Some(label),
            size: bytes as u64,
            usage,
            mapped_at_creation: false,
        };
        self.device.create_buffer(&descriptor)
    }

    fn encoder(&self) -> wgpu::CommandEncoder {
        self.device.create_command_encoder(&wgpu::CommandEncoderDescriptor { label: Some("nilgrad") })
    }
}

fn lost() -> Error {
    Error::Device(LOST.to_owned())
}
