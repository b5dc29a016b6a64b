//! Where tuning keeps its winners: one file for each adapter, in the user's cache folder.

use std::path::PathBuf;

use etcetera::base_strategy::{BaseStrategy, choose_native_strategy};

use crate::backend::device::Device;

impl Device {
    /// This adapter's file in the tuning cache, for [`save_tuning`](Self::save_tuning). The cache is the folder
    /// `NILGRAD_CACHE_DIR`, or else `nilgrad` in the user's cache folder, and need not exist yet. `None` where
    /// the system names no such folder.
    pub fn tuning_file(&self) -> Option<PathBuf> {
        let chosen =
            std::env::var_os("NILGRAD_CACHE_DIR").filter(|value| !value.is_empty()).map(PathBuf::from);
        let folder = chosen.or_else(|| Some(choose_native_strategy().ok()?.cache_dir().join("nilgrad")))?;
        let adapter = format!("{} {}", self.info().backend, self.info().name);
        let words: Vec<&str> =
            adapter.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
        Some(folder.join(format!("tuning-{}.json", words.join("-"))))
    }

    /// This device, with what the tuning cache holds for it.
    pub fn with_cached_tuning(mut self) -> Self {
        if let Some(file) = self.tuning_file() {
            self.load_tuning(file);
        }
        self
    }
}
