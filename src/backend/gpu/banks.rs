//! Banks of weights that nothing writes. A device holds each tensor once, for all who use it.
//!
//! A tensor is known by its address on the host. Arrays never change, and a bank keeps its own alive, so the same
//! address means the same values.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use wgpu::BufferUsages as Usage;

use super::Gpu;
use crate::base::mapped::Sources;
use crate::base::{Array, Encoding, Result};
use crate::program::banks::pack;

#[derive(Debug)]
pub(crate) struct SharedBank {
    pub len: usize,
    encoding: Encoding,
    /// Each tensor with its offset.
    tensors: Vec<(usize, Array)>,
    /// Made when a plan first needs it, and so only once that plan is known to fit.
    buffer: OnceLock<wgpu::Buffer>,
}

impl SharedBank {
    pub fn buffer(&self, gpu: &Gpu) -> Result<wgpu::Buffer> {
        if let Some(buffer) = self.buffer.get() {
            return Ok(buffer.clone());
        }
        let filled = self.copy(gpu)?;
        Ok(self.buffer.get_or_init(|| filled).clone())
    }

    /// A new buffer with the bank's values.
    pub fn copy(&self, gpu: &Gpu) -> Result<wgpu::Buffer> {
        let usage = Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST;
        let words = |count: usize| self.encoding.words(count);
        let bytes = 4 * words(self.len).next_multiple_of(4);
        let buffer = gpu.guarded(|| gpu.buffer("nilgrad weights", bytes, usage))?;
        gpu.upload(self.tensors.iter().map(|(offset, tensor)| (&buffer, words(*offset), tensor.stored())))?;
        Sources::of(self.tensors.iter().map(|(_, tensor)| tensor.stored())).require_unchanged()?;
        Ok(buffer)
    }
}

/// A device's banks. Each ends with its last user.
#[derive(Debug, Default)]
pub(crate) struct SharedBanks(Mutex<Vec<Weak<SharedBank>>>);

impl SharedBanks {
    /// A bank and an offset for each tensor: where the device has it already, or else in a new bank. No two get the same
    /// place, and none gets one that `is_taken`, since their user may later give one of them other values.
    pub fn place(
        &self,
        tensors: &[&Array],
        is_taken: impl Fn(&Arc<SharedBank>, usize) -> bool,
    ) -> Vec<(Arc<SharedBank>, usize)> {
        let identity = |tensor: &Array| (tensor.stored().as_ptr(), tensor.count(), tensor.encoding());
        let mut banks = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        banks.retain(|bank| bank.strong_count() > 0);
        let mut present = HashMap::<_, VecDeque<_>>::new();
        for bank in banks.iter().filter_map(Weak::upgrade) {
            for (offset, tensor) in bank.tensors.iter().filter(|(offset, _)| !is_taken(&bank, *offset)) {
                present.entry(identity(tensor)).or_default().push_back((bank.clone(), *offset));
            }
        }
        let found =
            Vec::from_iter(tensors.iter().map(|tensor| present.get_mut(&identity(tensor))?.pop_front()));

        let missing = Vec::from_iter(tensors.iter().zip(&found).filter(|(_, place)| place.is_none()));
        let (sizes, places) = pack(missing.iter().map(|(tensor, _)| (tensor.count(), tensor.encoding())));
        let mut new = Vec::from_iter(sizes.into_iter().map(|(len, encoding)| SharedBank {
            len,
            encoding,
            tensors: Vec::new(),
            buffer: OnceLock::new(),
        }));
        for ((&tensor, _), place) in missing.into_iter().zip(&places) {
            new[place.slot].tensors.push((place.offset, tensor.clone()));
        }
        let new = Vec::from_iter(new.into_iter().map(Arc::new));
        banks.extend(new.iter().map(Arc::downgrade));

        let mut new_places = places.into_iter().map(|place| (new[place.slot].clone(), place.offset));
        found.into_iter().filter_map(|place| place.or_else(|| new_places.next())).collect()
    }
}
