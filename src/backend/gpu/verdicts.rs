//! How the families of kernels have fared on a device, and the file that keeps that between runs.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::backend::plan::{KernelFamilies, KernelFamily};
use crate::base::file::write_atomically;

/// What is wrong, if anything is.
type Verdict = Option<String>;

#[derive(Debug, Default)]
pub(crate) struct Verdicts {
    settled: Mutex<BTreeMap<KernelFamily, Verdict>>,
    /// It is a cache, so one that is missing, damaged or cannot be written only costs the time to probe.
    file: Option<Mutex<PathBuf>>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn stored(file: &PathBuf) -> BTreeMap<u64, Verdict> {
    serde_json::from_slice(&std::fs::read(file).unwrap_or_default()).unwrap_or_default()
}

impl Verdicts {
    #[cfg(any(feature = "cache", test))]
    pub fn kept_in(file: PathBuf) -> Self {
        Self { settled: Mutex::default(), file: Some(Mutex::new(file)) }
    }

    pub fn has(&self, family: KernelFamily) -> bool {
        locked(&self.settled).contains_key(&family)
    }

    pub fn fault(&self, family: KernelFamily) -> Verdict {
        locked(&self.settled).get(&family).cloned().flatten()
    }

    pub fn distrusted(&self) -> KernelFamilies {
        locked(&self.settled).iter().filter(|(_, fault)| fault.is_some()).map(|(&family, _)| family).collect()
    }

    pub fn settle(&self, family: KernelFamily, fault: Verdict) {
        locked(&self.settled).insert(family, fault);
    }

    /// What an earlier run has found for a probe.
    pub fn recall(&self, probe: u64) -> Option<Verdict> {
        stored(&locked(self.file.as_ref()?)).remove(&probe)
    }

    pub fn remember(&self, probe: u64, fault: &Verdict) {
        let Some(file) = self.file.as_ref().map(locked) else { return };
        let mut all = stored(&file);
        if all.insert(probe, fault.clone()).is_none() {
            file.parent().map(std::fs::create_dir_all);
            write_atomically(&file, serde_json::json!(all).to_string().as_bytes()).ok();
        }
    }
}
