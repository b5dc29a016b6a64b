//! Keeps what a driver has compiled in a file, where the driver offers that. It is a cache, so a file that is
//! missing, damaged or cannot be written only costs the time to compile.

use std::hash::Hasher;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::base::file::write_atomically;

/// The cache holds the kernels of every model that was run. At this size it starts again.
const LARGEST_FILE: u64 = 1 << 26;

#[derive(Debug)]
pub(crate) struct PipelineCache {
    pub cache: wgpu::PipelineCache,
    /// Holds a checksum, and then the driver's data.
    file: PathBuf,
    saved: AtomicUsize,
}

impl PipelineCache {
    #[cfg_attr(not(feature = "cache"), allow(dead_code))]
    pub fn open(device: &wgpu::Device, folder: PathBuf) -> Option<Self> {
        let is_offered = device.features().contains(wgpu::Features::PIPELINE_CACHE);
        let file =
            folder.join(wgpu::util::pipeline_cache_key(&device.adapter_info()).filter(|_| is_offered)?);
        let is_usable = file.metadata().is_ok_and(|file| file.is_file() && file.len() <= LARGEST_FILE);
        let bytes = is_usable.then(|| std::fs::read(&file).ok()).flatten().unwrap_or_default();
        let descriptor =
            wgpu::PipelineCacheDescriptor { label: Some("nilgrad"), data: intact(&bytes), fallback: true };
        // SAFETY: by its checksum, the data is what `save` got from `get_data` under this adapter's key.
        let cache = unsafe { device.create_pipeline_cache(&descriptor) };
        Some(Self { saved: cache.get_data()?.len().into(), cache, file })
    }

    /// Writes the file, if the driver has added something.
    pub fn save(&self) -> Option<()> {
        let data = self
            .cache
            .get_data()
            .filter(|data| self.saved.fetch_max(data.len(), Ordering::Relaxed) < data.len())?;
        std::fs::create_dir_all(self.file.parent()?).ok()?;
        write_atomically(&self.file, &[&checksum(&data), &data[..]].concat()).ok()
    }
}

fn checksum(data: &[u8]) -> [u8; 8] {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(data);
    hasher.finish().to_le_bytes()
}

fn intact(bytes: &[u8]) -> Option<&[u8]> {
    bytes.split_first_chunk().filter(|(sum, data)| **sum == checksum(data)).map(|(_, data)| data)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_saved_is_read_back_unless_it_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let device = &crate::tests::gpu().gpu.as_ref().unwrap().device;
        // Only Vulkan has such a cache.
        let Some(cache) = PipelineCache::open(device, folder.path().join("new")) else {
            return assert_ne!(device.adapter_info().backend, wgpu::Backend::Vulkan);
        };
        assert!(cache.save().is_none() && !cache.file.exists());
        cache.saved.store(0, Ordering::Relaxed);
        cache.save().unwrap();
        let mut bytes = std::fs::read(&cache.file).unwrap();
        assert_eq!(intact(&bytes), cache.cache.get_data().as_deref());
        *bytes.last_mut().unwrap() ^= 1;
        assert_eq!(intact(&bytes), None);
        std::fs::write(&cache.file, bytes).unwrap();
        assert!(PipelineCache::open(device, folder.path().join("new")).is_some());
    }
}
