//! Large files of weights, which are mapped into memory and not read.
//!
//! Another program can change such a file at any time. So whoever has computed something from one asks its [`Sources`]
//! afterwards whether it is still as it was, and fails if not.

use std::fs::{File, Metadata};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use memmap2::Mmap;
use prost::bytes::Bytes;

use crate::base::file::read_at_most;
use crate::base::{Error, Result};

/// A smaller file is read, and so is safe from any change.
const SMALLEST: u64 = 16 << 20;

struct Mapping {
    map: Mmap,
    file: File,
    path: PathBuf,
    before: Metadata,
    /// Whether some of it could not be read, and has become zeros.
    has_failed: AtomicBool,
}

struct MappedBytes(Arc<Mapping>);

impl AsRef<[u8]> for MappedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.0.map
    }
}

/// Every mapping of this process, with its addresses.
fn mappings() -> MutexGuard<'static, Vec<(Range<usize>, Weak<Mapping>)>> {
    static ALL: Mutex<Vec<(Range<usize>, Weak<Mapping>)>> = Mutex::new(Vec::new());
    ALL.lock().unwrap_or_else(PoisonError::into_inner)
}

fn mapping_at(address: usize) -> Option<Arc<Mapping>> {
    mappings().iter().filter(|(range, _)| range.contains(&address)).find_map(|(_, mapping)| mapping.upgrade())
}

/// The bytes of a file, unless there are more than `limit`.
pub(crate) fn read(path: &Path, limit: u64) -> Result<Bytes> {
    if !path.metadata().is_ok_and(|file| file.is_file() && (SMALLEST..=limit).contains(&file.len())) {
        return Ok(read_at_most(path, |_| limit)?.into());
    }
    let file = File::open(path).map_err(Error::io(path))?;
    let before = file.metadata().map_err(Error::io(path))?;
    #[cfg(unix)]
    faults::survive();
    // SAFETY: the file may change, which no program can prevent. Its bytes are only ever numbers or are parsed with
    // bounds checks, a part that vanishes reads as zeros, and `Sources` then refuses whatever was computed.
    let map = unsafe { Mmap::map(&file) }.map_err(Error::io(path))?;
    let addresses = map.as_ptr().addr()..map.as_ptr().addr() + map.len();
    let mapping =
        Arc::new(Mapping { map, file, path: path.to_owned(), before, has_failed: AtomicBool::new(false) });
    let mut all = mappings();
    all.retain(|(_, known)| known.strong_count() > 0);
    all.push((addresses, Arc::downgrade(&mapping)));
    Ok(Bytes::from_owner(MappedBytes(mapping)))
}

pub(crate) fn is_mapped(bytes: &[u8]) -> bool {
    mapping_at(bytes.as_ptr().addr()).is_some()
}

/// Tells the system that these bytes, if they are mapped, need not stay in this process's memory.
pub(crate) fn let_go(_bytes: &[u8]) {
    #[cfg(unix)]
    if let Some(mapping) = Some(_bytes)
        .filter(|bytes| bytes.len() >= 1 << 16)
        .and_then(|bytes| mapping_at(bytes.as_ptr().addr()))
    {
        let start = _bytes.as_ptr().addr() - mapping.map.as_ptr().addr();
        // SAFETY: the map is only read, so its pages come back from the file as they were.
        unsafe {
            mapping.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, _bytes.len())
        }
        .ok();
    }
}

/// The mapped files that some bytes lie in.
#[derive(Clone, Default)]
pub(crate) struct Sources(Vec<Arc<Mapping>>);

impl Sources {
    pub fn of<'a>(all: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut found = Vec::new();
        for mapping in all.into_iter().filter_map(|bytes| mapping_at(bytes.as_ptr().addr())) {
            if !found.iter().any(|known| Arc::ptr_eq(known, &mapping)) {
                found.push(mapping);
            }
        }
        Self(found)
    }

    pub fn includes(&self, path: &Path) -> bool {
        self.0.iter().any(|mapping| same_file::is_same_file(&mapping.path, path).unwrap_or(false))
    }

    /// A file that has been renamed, removed or replaced by another is still unchanged here.
    pub fn require_unchanged(&self) -> Result<()> {
        for Mapping { file, path, before, has_failed, .. } in self.0.iter().map(Arc::as_ref) {
            let now = file.metadata().map_err(Error::io(path))?;
            let stamp = |metadata: &Metadata| (metadata.len(), metadata.modified().ok());
            if stamp(&now) != stamp(before) || has_failed.load(Ordering::Relaxed) {
                let cause = "it has changed, or could not be read, while its weights were in use; load the model again";
                return Err(Error::io(path)(std::io::Error::other(cause)));
            }
        }
        Ok(())
    }
}

/// Reading beyond the end of a file that has shrunk raises SIGBUS, which would end the process. Windows does not let a
/// mapped file shrink.
#[cfg(unix)]
mod faults {
    use std::ffi::{c_int, c_void};
    use std::sync::OnceLock;
    use std::sync::atomic::Ordering;

    static EARLIER: OnceLock<libc::sigaction> = OnceLock::new();

    pub fn survive() {
        // SAFETY: zeros are a valid `sigaction`, and the handler has the form that SA_SIGINFO asks for.
        EARLIER.get_or_init(|| unsafe {
            let [mut ours, mut earlier] = std::mem::zeroed::<[libc::sigaction; 2]>();
            ours.sa_sigaction = on_fault as *const () as usize;
            ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &ours, &mut earlier);
            earlier
        });
    }

    /// Puts zeros in the place of the file. It can lock the list of mappings, since no thread reads a file while it
    /// holds that.
    extern "C" fn on_fault(signal: c_int, details: *mut libc::siginfo_t, _: *mut c_void) {
        // SAFETY: the system passes valid details, which for this signal have an address.
        if let Some(mapping) = super::mapping_at(unsafe { (*details).si_addr() }.addr()) {
            mapping.has_failed.store(true, Ordering::Relaxed);
            let start = mapping.map.as_ptr().cast_mut().cast();
            let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
            // SAFETY: it replaces exactly the pages of a map that is alive, by others that can be read.
            if unsafe { libc::mmap(start, mapping.map.len(), libc::PROT_READ, flags, -1, 0) } == start {
                return;
            }
        }
        // SAFETY: it puts back what handled the signal before. The fault then comes again, and goes there.
        unsafe { libc::sigaction(signal, EARLIER.wait(), std::ptr::null_mut()) };
    }
}
