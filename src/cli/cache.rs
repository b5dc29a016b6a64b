//! Where `tune` keeps its winners: one file for each adapter, in the user's cache folder.

use std::path::PathBuf;

use nilgrad::DeviceInfo;

/// `None` where the system names no such folder.
pub fn tuning_file(device: &DeviceInfo) -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let system = || match std::env::consts::OS {
        "windows" => variable("LOCALAPPDATA"),
        "macos" => Some(std::env::home_dir()?.join("Library/Caches")),
        _ => variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache"))),
    };
    let folder = variable("NILGRAD_CACHE_DIR").or_else(|| Some(system()?.join("nilgrad")))?;
    let adapter = format!("{} {}", device.backend, device.name);
    let words: Vec<&str> =
        adapter.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    Some(folder.join(format!("tuning-{}.json", words.join("-"))))
}
