//! Where tuning keeps its winners, and a driver its compiled kernels: files for each adapter, in the user's
//! cache folder.

use std::path::PathBuf;
use std::sync::Arc;

use etcetera::base_strategy::{BaseStrategy, choose_native_strategy};

use crate::backend::device::Device;
use crate::backend::gpu::Verdicts;
use crate::backend::gpu::pipeline_cache::PipelineCache;

impl Device {
    /// This adapter's file in the tuning cache, for [`save_tuning`](Self::save_tuning). The cache is the folder
    /// `NILGRAD_CACHE_DIR`, or else `nilgrad` in the user's cache folder, and need not exist yet. `None` where
    /// the system names no such folder.
    pub fn tuning_file(&self) -> Option<PathBuf> {
        self.cache_file("tuning")
    }

    fn cache_file(&self, kind: &str) -> Option<PathBuf> {
        let chosen =
            std::env::var_os("NILGRAD_CACHE_DIR").filter(|value| !value.is_empty()).map(PathBuf::from);
        let folder = chosen.or_else(|| Some(choose_native_strategy().ok()?.cache_dir().join("nilgrad")))?;
        let adapter = format!("{} {}", self.info().backend, self.info().name);
        let words: Vec<&str> =
            adapter.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
        Some(folder.join(format!("{kind}-{}.json", words.join("-"))))
    }

    /// This device, with what the tuning cache holds for it. The verdicts on its driver, and the driver's pipeline
    /// cache if it has one, are kept in the same folder from now on.
    pub fn with_cache(mut self) -> Self {
        if let Some(file) = self.tuning_file() {
            self.load_tuning(&file);
            if let (Some(gpu), Some(folder)) = (&mut self.gpu, file.parent()) {
                gpu.compiled = PipelineCache::open(&gpu.device, folder.to_owned()).map(Arc::new);
            }
        }
        if let (Some(file), Some(gpu)) = (self.cache_file("probes"), &mut self.gpu) {
            gpu.verdicts = Arc::new(Verdicts::kept_in(file));
        }
        self
    }
}
